// RUN: autochunk-opt %s --split-input-file --graph-simplify | FileCheck %s

// One token's attention reads its cache in place.
// CHECK-LABEL: @main
// CHECK-NOT:     select
// CHECK:         graph.decode %{{.*}}, %arg1, %arg1 with
// CHECK-SAME:      zero_masked
// CHECK-NOT:     graph.attention
!cache = tensor<3x64x2x8xf32>
!query = tensor<3x1x4x8xf32>
func.func @main(%q: !query, %cache: !cache, %new: tensor<3x1x2x8xf32>,
                %is_new: tensor<1x64x1x1xi1>, %bias: tensor<3x1x1x64xf32>) -> !query {
  %0 = graph.map select %is_new, %new, %cache
      : (tensor<1x64x1x1xi1>, tensor<3x1x2x8xf32>, !cache) -> !cache
  %1 = graph.attention %q, %0, %0 biases %bias scale 0.5 zero_masked
      : (!query, !cache, !cache, tensor<3x1x1x64xf32>) -> !query
  return %1 : !query
}

// -----

// Queries that follow a cache are causal, with a past.
// CHECK-LABEL: @main
// CHECK-NEXT:    graph.attention %arg0, %arg1, %arg1 scale 5.000000e-01 causal past 48 :
!cache = tensor<1x64x2x8xf32>
!query = tensor<1x16x2x8xf32>
func.func @main(%q: !query, %cache: !cache) -> !query {
  %keys = graph.iota dim 3 : tensor<1x1x1x64xi64>
  %rows = graph.iota dim 2 : tensor<1x1x16x1xi64>
  %past = graph.constant dense<48> : tensor<i64>
  %own = graph.map add %rows, %past : (tensor<1x1x16x1xi64>, tensor<i64>) -> tensor<1x1x16x1xi64>
  %sees = graph.map le %keys, %own
      : (tensor<1x1x1x64xi64>, tensor<1x1x16x1xi64>) -> tensor<1x1x16x64xi1>
  %zero = graph.constant dense<0.0> : tensor<f32>
  %none = graph.constant dense<0xFF800000> : tensor<f32>
  %bias = graph.map select %sees, %zero, %none
      : (tensor<1x1x16x64xi1>, tensor<f32>, tensor<f32>) -> tensor<1x1x16x64xf32>
  %0 = graph.attention %q, %cache, %cache biases %bias scale 0.5
      : (!query, !cache, !cache, tensor<1x1x16x64xf32>) -> !query
  return %0 : !query
}
