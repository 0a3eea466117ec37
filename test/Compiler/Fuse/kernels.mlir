// RUN: autochunk-opt %s --split-input-file --graph-fuse | FileCheck %s

// A concatenation that two kernels read is stored by neither.
// CHECK-LABEL: @main
// CHECK:      graph.kernel(%arg0, %arg1)
// CHECK:        graph.concat
// CHECK-NEXT:   graph.reduce max
// CHECK:      graph.kernel(
// CHECK:        graph.concat
// CHECK-NEXT:   graph.map sub
// CHECK-NOT:  graph.kernel
func.func @main(%a: tensor<64x4xf32>, %b: tensor<64x4xf32>) -> tensor<64x8xf32> {
  %0 = graph.concat dim 1 %a, %b : (tensor<64x4xf32>, tensor<64x4xf32>) -> tensor<64x8xf32>
  %1 = graph.reduce max %0 dims [0] : (tensor<64x8xf32>) -> tensor<1x8xf32>
  %2 = graph.map sub %0, %1 : (tensor<64x8xf32>, tensor<1x8xf32>) -> tensor<64x8xf32>
  return %2 : tensor<64x8xf32>
}

// -----

// A product reads a transpose where it lies; a scan needs a copy.
// CHECK-LABEL: @main
// CHECK:      %[[T:.*]] = graph.transpose %arg0
// CHECK-NEXT: %[[P:.*]] = graph.matmul %[[T]], %arg0
// CHECK-NEXT: %[[C:.*]] = graph.kernel(%[[P]])
// CHECK:      graph.scan sum %[[C]]
func.func @main(%x: tensor<4x8xf32>) -> tensor<8x8xf32> {
  %0 = graph.transpose %x [1, 0] : (tensor<4x8xf32>) -> tensor<8x4xf32>
  %1 = graph.matmul %0, %x : (tensor<8x4xf32>, tensor<4x8xf32>) -> tensor<8x8xf32>
  %2 = graph.transpose %1 [1, 0] : (tensor<8x8xf32>) -> tensor<8x8xf32>
  %3 = graph.scan sum %2 dim 0 : tensor<8x8xf32>
  return %3 : tensor<8x8xf32>
}

// -----

// Each result has a buffer of its own, even if it is an input.
// CHECK-LABEL: @main
// CHECK: %[[A:.*]] = graph.kernel(%arg0)
// CHECK: %[[B:.*]] = graph.kernel(%arg0)
// CHECK: return %[[A]], %[[B]]
func.func @main(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  return %x, %x : tensor<4xf32>, tensor<4xf32>
}

// -----

// What a window reads many times is stored, in its narrower type.
// CHECK-LABEL: @main
// CHECK: %[[E:.*]] = graph.kernel(%arg0) : (tensor<9xf16>) -> tensor<9xf16>
// CHECK: graph.kernel(%[[E]]) : (tensor<9xf16>) -> tensor<7xf32>
func.func @main(%x: tensor<9xf16>) -> tensor<7xf32> {
  %0 = graph.map exp %x : (tensor<9xf16>) -> tensor<9xf16>
  %1 = graph.cast %0 : (tensor<9xf16>) -> tensor<9xf32>
  %2 = graph.pool sum %1 window [3] strides [1] dilations [1] low [0] : (tensor<9xf32>) -> tensor<7xf32>
  return %2 : tensor<7xf32>
}

// -----

// A row of two is too short for its lanes to share a sine.
// CHECK-LABEL: @main
// CHECK: graph.kernel(%arg0) : (tensor<64x1xf32>) -> tensor<64x1xf32>
// CHECK:   graph.map sin
// CHECK: graph.kernel(
func.func @main(%x: tensor<64x1xf32>, %y: tensor<64x2xf32>) -> tensor<64x2xf32> {
  %0 = graph.map sin %x : (tensor<64x1xf32>) -> tensor<64x1xf32>
  %1 = graph.map mul %0, %y : (tensor<64x1xf32>, tensor<64x2xf32>) -> tensor<64x2xf32>
  return %1 : tensor<64x2xf32>
}

// -----

// One sum for each element costs less than a launch.
// CHECK-LABEL: @main
// CHECK:     graph.kernel(
// CHECK-NOT: graph.kernel(
func.func @main(%scale: tensor<1x64xf32>, %x: tensor<512x64xf32>) -> tensor<512x64xf32> {
  %one = graph.constant dense<1.0> : tensor<f32>
  %0 = graph.map add %scale, %one : (tensor<1x64xf32>, tensor<f32>) -> tensor<1x64xf32>
  %1 = graph.map mul %x, %0 : (tensor<512x64xf32>, tensor<1x64xf32>) -> tensor<512x64xf32>
  return %1 : tensor<512x64xf32>
}
