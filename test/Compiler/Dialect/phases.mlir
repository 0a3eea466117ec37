// RUN: autochunk-opt %s --split-input-file --verify-diagnostics --graph-simplify --graph-fuse --graph-chunk | FileCheck %s

// CHECK: graph.phase = "fused"
// CHECK: graph.kernel
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = graph.softmax %x dim 0 : tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// Nothing but its stamp says that this is fused. Simplifying would merge the
// step that a plan computes twice.
// CHECK: graph.phase = "fused"
// CHECK-COUNT-2: graph.scan
module attributes {graph.phase = "fused"} {
  func.func @main(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
    %0 = graph.scan sum %x dim 0 : tensor<8xf32>
    %1 = graph.scan sum %x dim 0 : tensor<8xf32>
    return %0, %1 : tensor<8xf32>, tensor<8xf32>
  }
}

// -----

module attributes {graph.phase = "simplified"} {
  func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
    // expected-error @+1 {{has no place in a model that is simplified}}
    %0 = graph.softmax %x dim 0 : tensor<8xf32>
    return %0 : tensor<8xf32>
  }
}

// -----

module attributes {graph.phase = "fused"} {
  func.func @main() -> tensor<8xf32> {
    // expected-error @+1 {{has no place in a model that is fused}}
    %0 = tensor.empty() : tensor<8xf32>
    return %0 : tensor<8xf32>
  }
}

// -----

// expected-error @+1 {{as one of imported, simplified, fused, chunked}}
module attributes {graph.phase = "done"} {}
