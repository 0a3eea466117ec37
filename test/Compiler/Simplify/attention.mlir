// RUN: autochunk-opt %s --split-input-file --graph-simplify | FileCheck %s

!heads = tensor<3x16x8xf32>
!scores = tensor<3x16x16xf32>

// CHECK-LABEL: @main
// CHECK-NOT: graph.iota
// CHECK:     graph.attention %{{[0-9]+}}, %{{[0-9]+}}, %{{[0-9]+}} scale 2.500000e-01 causal :
// CHECK-NOT: graph.matmul
func.func @main(%q: !heads, %k: tensor<3x8x16xf32>, %v: !heads) -> !heads {
  %four = graph.constant dense<4.0> : tensor<f32>
  %never = graph.constant dense<0xFF800000> : tensor<f32>
  %key = graph.iota dim 2 : tensor<1x1x16xi64>
  %query = graph.iota dim 1 : tensor<1x16x1xi64>
  %later = graph.map gt %key, %query : (tensor<1x1x16xi64>, tensor<1x16x1xi64>) -> tensor<1x16x16xi1>
  %0 = graph.matmul %q, %k : (!heads, tensor<3x8x16xf32>) -> !scores
  %1 = graph.map div %0, %four : (!scores, tensor<f32>) -> !scores
  %2 = graph.map select %later, %never, %1 : (tensor<1x16x16xi1>, tensor<f32>, !scores) -> !scores
  %3 = graph.softmax %2 dim 2 : !scores
  %4 = graph.matmul %3, %v : (!scores, !heads) -> !heads
  return %4 : !heads
}

// -----

!tokens = tensor<1x16x3x8xf32>

// A mask that hides each query's own key is not the causal one.
// CHECK-LABEL: @main
// CHECK:     graph.attention {{.*}} biases
// CHECK-NOT: causal
func.func @main(%x: !tokens) -> !tokens {
  %zero = graph.constant dense<0.0> : tensor<f32>
  %never = graph.constant dense<0xFF800000> : tensor<f32>
  %key = graph.iota dim 3 : tensor<1x1x1x16xi64>
  %query = graph.iota dim 2 : tensor<1x1x16x1xi64>
  %0 = graph.map lt %key, %query : (tensor<1x1x1x16xi64>, tensor<1x1x16x1xi64>) -> tensor<1x1x16x16xi1>
  %1 = graph.map select %0, %zero, %never : (tensor<1x1x16x16xi1>, tensor<f32>, tensor<f32>) -> tensor<1x1x16x16xf32>
  %2 = graph.attention %x, %x, %x biases %1 scale 1.0 : (!tokens, !tokens, !tokens, tensor<1x1x16x16xf32>) -> !tokens
  return %2 : !tokens
}

// -----

!tokens = tensor<2x16x3x8xf32>
!column = tensor<2x1x16x1xi64>

// Running totals along the rows show that each holds one document.
// CHECK-LABEL: @main
// CHECK-NOT: biases
func.func @main(%x: !tokens) -> !tokens {
  %zero = graph.constant dense<0.0> : tensor<f32>
  %never = graph.constant dense<0xFF800000> : tensor<f32>
  %origin = graph.constant dense<0> : tensor<i64>
  %position = graph.iota dim 2 : !column
  %begins = graph.map eq %position, %origin : (!column, tensor<i64>) -> tensor<2x1x16x1xi1>
  %steps = graph.cast %begins : (tensor<2x1x16x1xi1>) -> !column
  %query = graph.scan sum %steps dim 2 : !column
  %key = graph.reshape %query : (!column) -> tensor<2x1x1x16xi64>
  %0 = graph.map eq %query, %key : (!column, tensor<2x1x1x16xi64>) -> tensor<2x1x16x16xi1>
  %1 = graph.map select %0, %zero, %never : (tensor<2x1x16x16xi1>, tensor<f32>, tensor<f32>) -> tensor<2x1x16x16xf32>
  %2 = graph.attention %x, %x, %x biases %1 scale 1.0 : (!tokens, !tokens, !tokens, tensor<2x1x16x16xf32>) -> !tokens
  return %2 : !tokens
}

// -----

// Weights that are returned must exist, so their softmax stays.
// CHECK-LABEL: @main
// CHECK-NOT: graph.attention
// CHECK:     graph.reduce expsum
func.func @main(%x: tensor<8x8xf32>) -> (tensor<8x8xf32>, tensor<8x8xf32>) {
  %0 = graph.matmul %x, %x : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  %1 = graph.softmax %0 dim 1 : tensor<8x8xf32>
  %2 = graph.matmul %1, %x : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  return %2, %1 : tensor<8x8xf32>, tensor<8x8xf32>
}
