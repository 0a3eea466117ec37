// RUN: autochunk-opt %s --split-input-file --graph-simplify | FileCheck %s
// RUN: autochunk-opt %s --split-input-file --graph-simplify=keep-weight-layout | FileCheck %s --check-prefix=KEEP

// The transposes between two convolutions cancel, and the bias, the residual and
// the activation move into them.
// CHECK-LABEL: @main
// CHECK-DAG:  %[[W:.*]] = graph.weight "w" order [0, 2, 1] : tensor<4x3x4xf32>
// CHECK-DAG:  %[[B:.*]] = graph.weight "b"
// CHECK-DAG:  %[[X:.*]] = graph.transpose %arg0
// CHECK:      %[[H:.*]] = graph.conv %[[X]], %[[W]] bias %[[B]] then relu
// CHECK-NEXT: %[[Y:.*]] = graph.conv %[[H]], %[[W]] residual %[[H]] strides
// CHECK-NEXT: graph.transpose %[[Y]]
// CHECK-NEXT: return
// KEEP-NOT: order
!nchw = tensor<1x4x16xf32>
!nhwc = tensor<1x16x4xf32>
func.func @main(%x: !nchw) -> !nchw {
  %w = graph.weight "w" : tensor<4x4x3xf32>
  %b = graph.weight "b" : tensor<4xf32>
  %f = graph.transpose %w [0, 2, 1] : (tensor<4x4x3xf32>) -> tensor<4x3x4xf32>
  %0 = graph.transpose %x [0, 2, 1] : (!nchw) -> !nhwc
  %1 = graph.conv %0, %f strides [1] dilations [1] low [1] high [1] : (!nhwc, tensor<4x3x4xf32>) -> !nhwc
  %2 = graph.transpose %1 [0, 2, 1] : (!nhwc) -> !nchw
  %3 = graph.reshape %b : (tensor<4xf32>) -> tensor<1x4x1xf32>
  %4 = graph.map add %2, %3 : (!nchw, tensor<1x4x1xf32>) -> !nchw
  %5 = graph.map relu %4 : (!nchw) -> !nchw
  %6 = graph.transpose %5 [0, 2, 1] : (!nchw) -> !nhwc
  %7 = graph.conv %6, %f strides [1] dilations [1] low [1] high [1] : (!nhwc, tensor<4x3x4xf32>) -> !nhwc
  %8 = graph.transpose %7 [0, 2, 1] : (!nhwc) -> !nchw
  %9 = graph.map add %8, %5 : (!nchw, !nchw) -> !nchw
  return %9 : !nchw
}

// -----

// A convolution of an upsampled tensor runs on the small one, with fewer taps.
// CHECK-LABEL: @main
// CHECK-NOT: graph.resize
// CHECK:     graph.conv %arg0, {{.*}} : (tensor<1x64x2xf32>, tensor<8x2x2xf32>) -> tensor<1x65x8xf32>
func.func @main(%x: tensor<1x64x2xf32>, %w: tensor<4x3x2xf32>) -> tensor<1x128x4xf32> {
  %0 = graph.resize nearest %x dim 1 scale 0.5 before 0.0 after 0.0 : (tensor<1x64x2xf32>) -> tensor<1x128x2xf32>
  %1 = graph.conv %0, %w strides [1] dilations [1] low [1] high [1] : (tensor<1x128x2xf32>, tensor<4x3x2xf32>) -> tensor<1x128x4xf32>
  return %1 : tensor<1x128x4xf32>
}

// -----

// A large projection that is only sliced becomes one product for each slice.
// CHECK-LABEL: @main
// CHECK-COUNT-2: graph.matmul {{.*}} -> tensor<8192x128xf32>
// CHECK-NOT:     graph.matmul
func.func @main(%x: tensor<8192x16xf32>, %w: tensor<16x256xf32>) -> tensor<8192x1x128xf32> {
  %0 = graph.matmul %x, %w : (tensor<8192x16xf32>, tensor<16x256xf32>) -> tensor<8192x256xf32>
  %1 = graph.reshape %0 : (tensor<8192x256xf32>) -> tensor<8192x2x128xf32>
  %2 = graph.slice %1 starts [0, 0, 0] steps [1, 1, 1] : (tensor<8192x2x128xf32>) -> tensor<8192x1x128xf32>
  %3 = graph.slice %1 starts [0, 1, 0] steps [1, 1, 1] : (tensor<8192x2x128xf32>) -> tensor<8192x1x128xf32>
  %4 = graph.map mul %2, %3 : (tensor<8192x1x128xf32>, tensor<8192x1x128xf32>) -> tensor<8192x1x128xf32>
  return %4 : tensor<8192x1x128xf32>
}

// -----

// Products are joined before their columns are split into heads.
// CHECK-LABEL: @main
// CHECK:      graph.concat {{.*}} -> tensor<8x32xf32>
// CHECK-NEXT: graph.reshape {{.*}} -> tensor<8x4x8xf32>
func.func @main(%x: tensor<3x16xf32>, %y: tensor<5x16xf32>, %w: tensor<16x32xf32>) -> tensor<8x4x8xf32> {
  %0 = graph.matmul %x, %w : (tensor<3x16xf32>, tensor<16x32xf32>) -> tensor<3x32xf32>
  %1 = graph.matmul %y, %w : (tensor<5x16xf32>, tensor<16x32xf32>) -> tensor<5x32xf32>
  %2 = graph.reshape %0 : (tensor<3x32xf32>) -> tensor<3x4x8xf32>
  %3 = graph.reshape %1 : (tensor<5x32xf32>) -> tensor<5x4x8xf32>
  %4 = graph.concat dim 0 %2, %3 : (tensor<3x4x8xf32>, tensor<5x4x8xf32>) -> tensor<8x4x8xf32>
  return %4 : tensor<8x4x8xf32>
}
