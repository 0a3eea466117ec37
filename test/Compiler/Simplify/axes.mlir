// RUN: autochunk-opt %s --split-input-file --graph-simplify | FileCheck %s

// Rows that merge a batch with its tokens stay apart, up to a weight's gradient.
// CHECK-LABEL: func.func @main(%arg0: tensor<2x100x8xf32>
// CHECK: graph.map exp {{.*}} -> tensor<2x100x8xf32>
// CHECK: graph.contract {{.*}} (tensor<2x100x8xf32>, tensor<2x100x8xf32>) -> tensor<8x8xf32>
func.func @main(%x: tensor<2x100x8xf32>) -> tensor<8x8xf32> {
  %rows = graph.reshape %x : (tensor<2x100x8xf32>) -> tensor<200x8xf32>
  %e = graph.map exp %rows : (tensor<200x8xf32>) -> tensor<200x8xf32>
  %t = graph.transpose %e [1, 0] : (tensor<200x8xf32>) -> tensor<8x200xf32>
  %y = graph.matmul %t, %rows : (tensor<8x200xf32>, tensor<200x8xf32>) -> tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}

// -----

// Attention needs its tokens as one, so they merge early.
// CHECK-LABEL: func.func @main(%arg0: tensor<2x100x4xf32>
// CHECK: graph.map exp {{.*}} -> tensor<1x200x1x4xf32>
func.func @main(%x: tensor<2x100x4xf32>) -> tensor<1x200x1x4xf32> {
  %tokens = graph.reshape %x : (tensor<2x100x4xf32>) -> tensor<1x200x1x4xf32>
  %e = graph.map exp %tokens : (tensor<1x200x1x4xf32>) -> tensor<1x200x1x4xf32>
  %y = graph.attention %e, %e, %e scale 1.0 : (tensor<1x200x1x4xf32>, tensor<1x200x1x4xf32>, tensor<1x200x1x4xf32>) -> tensor<1x200x1x4xf32>
  return %y : tensor<1x200x1x4xf32>
}

// -----

// Keys that are repeated for each query head are read once.
// CHECK-LABEL: func.func @main(%arg0: tensor<1x9x6x4xf32>
// CHECK: graph.attention {{.*}} (tensor<1x9x6x4xf32>, tensor<1x9x2x4xf32>, tensor<1x9x2x4xf32>)
func.func @main(%q: tensor<1x9x6x4xf32>, %k: tensor<1x2x1x9x4xf32>) -> tensor<1x9x6x4xf32> {
  %copies = graph.broadcast %k : (tensor<1x2x1x9x4xf32>) -> tensor<1x2x3x9x4xf32>
  %heads = graph.reshape %copies : (tensor<1x2x3x9x4xf32>) -> tensor<1x6x9x4xf32>
  %t = graph.transpose %heads [0, 2, 1, 3] : (tensor<1x6x9x4xf32>) -> tensor<1x9x6x4xf32>
  %y = graph.attention %q, %t, %t scale 1.0 : (tensor<1x9x6x4xf32>, tensor<1x9x6x4xf32>, tensor<1x9x6x4xf32>) -> tensor<1x9x6x4xf32>
  return %y : tensor<1x9x6x4xf32>
}

// -----

// CHECK-LABEL: func.func @main(%arg0: tensor<1x8x5x5xf32>
// CHECK: graph.reduce moments {{.*}} -> tensor<3x1x8x1x1xf32>
func.func @main(%x: tensor<1x8x5x5xf32>) -> tensor<1x8x5x5xf32> {
  %groups = graph.reshape %x : (tensor<1x8x5x5xf32>) -> tensor<1x2x100xf32>
  %n = graph.norm %groups dims [2] epsilon 1.0e-5 : tensor<1x2x100xf32>
  %y = graph.reshape %n : (tensor<1x2x100xf32>) -> tensor<1x8x5x5xf32>
  return %y : tensor<1x8x5x5xf32>
}
