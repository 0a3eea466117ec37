// RUN: autochunk-opt %s --split-input-file --graph-simplify | FileCheck %s

// ONNX's default rounding of a doubling just repeats each element.
// CHECK-LABEL: func @main
// CHECK-NEXT: graph.resize nearest %arg0 dim 0 scale 5.000000e-01
// CHECK-NEXT: return
func.func @main(%x: tensor<8xf32>) -> tensor<16xf32> {
  %0 = graph.resample nearest %x dim 0 scale 1.0 before 0.5 after -0.5 divisor 2.0 rounding half_down : (tensor<8xf32>) -> tensor<16xf32>
  return %0 : tensor<16xf32>
}

// -----

// Ties that f32 breaks either way still need no gather, so a tile reads a window.
// CHECK-LABEL: func @main
// CHECK-NOT: graph.gather
// CHECK-COUNT-2: graph.resize nearest
// CHECK-NEXT: graph.map select
// CHECK-NEXT: return
func.func @main(%x: tensor<60xf32>) -> tensor<130xf32> {
  %0 = graph.resample nearest %x dim 0 scale 1.0 before 0.0 after 0.0 divisor 2.1666666666666665 : (tensor<60xf32>) -> tensor<130xf32>
  return %0 : tensor<130xf32>
}

// -----

// A stretched filter is a weighted sum of its taps.
// CHECK-LABEL: func @main
// CHECK: graph.gather {{.*}} -> tensor<4x6x5xf32>
// CHECK: graph.reduce sum {{.*}} dims [1] : (tensor<4x6x5xf32>)
func.func @main(%x: tensor<12x5xf32>) -> tensor<4x5xf32> {
  %0 = graph.resample linear %x dim 0 scale 3.0 before 0.5 after -0.5 stretch 3.0 exclude_outside : (tensor<12x5xf32>) -> tensor<4x5xf32>
  return %0 : tensor<4x5xf32>
}
