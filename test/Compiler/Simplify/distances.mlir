// RUN: autochunk-opt %s --graph-simplify | FileCheck %s

// The table is read once for each of the 100 + 80 - 1 distances.
// CHECK: graph.map abs {{.*}} -> tensor<179xi64>
// CHECK: graph.gather %arg0{{.*}} -> tensor<1x1x4x179xf32>
// CHECK: graph.gather {{.*}} clamped {{.*}}(tensor<4x179xf32>, tensor<100x80x1xi64>)
func.func @main(%table: tensor<128x4xf32>) -> tensor<100x80x4xf32> {
  %i = graph.iota dim 0 : tensor<100x1x1xi64>
  %j = graph.iota dim 1 : tensor<1x80x1xi64>
  %0 = graph.map sub %j, %i : (tensor<1x80x1xi64>, tensor<100x1x1xi64>) -> tensor<100x80x1xi64>
  %1 = graph.map abs %0 : (tensor<100x80x1xi64>) -> tensor<100x80x1xi64>
  %2 = graph.gather %table[%1] dims [-1, 2] : (tensor<128x4xf32>, tensor<100x80x1xi64>) -> tensor<100x80x4xf32>
  return %2 : tensor<100x80x4xf32>
}
