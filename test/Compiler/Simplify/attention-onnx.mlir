// RUN: autochunk-opt %s --graph-simplify | FileCheck %s

// As ONNX's function body writes it: masked rows are cleared after the softmax,
// and the bias may be one repeated number.

!heads = tensor<3x16x8xf32>
!scores = tensor<3x16x16xf32>

// CHECK-LABEL: @main
// CHECK-NOT: graph.softmax
// CHECK:     graph.attention {{.*}} biases {{.*}} tensor<1x1x1x1xf32>)
// CHECK:     graph.map select
// CHECK-NOT: graph.matmul
func.func @main(%q: !heads, %k: tensor<3x8x16xf32>, %v: !heads,
                %bias: tensor<f32>, %masked: tensor<1x16x1xi1>) -> !heads {
  %zero = graph.constant dense<0.0> : tensor<f32>
  %0 = graph.matmul %q, %k : (!heads, tensor<3x8x16xf32>) -> !scores
  %1 = graph.map add %0, %bias : (!scores, tensor<f32>) -> !scores
  %2 = graph.softmax %1 dim 2 : !scores
  %3 = graph.map select %masked, %zero, %2 : (tensor<1x16x1xi1>, tensor<f32>, !scores) -> !scores
  %4 = graph.matmul %3, %v : (!scores, !heads) -> !heads
  return %4 : !heads
}
