// RUN: autochunk-opt %s --split-input-file --target=cpu --max-memory=30% | FileCheck %s

!wide = tensor<4096x64xf32>

// The tensor is never stored: one sweep takes its statistics, and another makes
// it again.
// CHECK-LABEL: @main
// CHECK: scf.for
// CHECK:   graph.matmul
// CHECK:   graph.reduce moments
// CHECK: scf.for
// CHECK:   graph.matmul
// CHECK:   graph.kernel({{.*}}) into
// CHECK: scf.for
// CHECK:   graph.matmul
// CHECK:   graph.map sub
// CHECK:   graph.matmul
func.func @main(%x: tensor<4096x2xf32>, %a: tensor<2x64xf32>, %b: tensor<64x2xf32>) -> tensor<4096x2xf32> {
  %0 = graph.matmul %x, %a : (tensor<4096x2xf32>, tensor<2x64xf32>) -> !wide
  %1 = graph.norm %0 dims [0, 1] epsilon 1.0e-5 : !wide
  %2 = graph.matmul %1, %b : (!wide, tensor<64x2xf32>) -> tensor<4096x2xf32>
  return %2 : tensor<4096x2xf32>
}

// -----

// A half-precision product that is split along its inner dimension adds up in f32.
// CHECK-LABEL: @main
// CHECK: tensor.empty() : tensor<1x4xf32>
// CHECK: graph.matmul %{{[^ ]*}}, %{{[^ ]*}} : {{.*}} -> tensor<1x4xf32>
// CHECK: graph.matmul {{.*}} residual {{.*}} -> tensor<1x4xf32>
// CHECK: graph.cast {{.*}} -> tensor<1x4xf16>
func.func @main(%x: tensor<1x65521xf16>, %w: tensor<65521x4xf16>) -> tensor<1x4xf16> {
  %0 = graph.map tanh %x : (tensor<1x65521xf16>) -> tensor<1x65521xf16>
  %1 = graph.matmul %0, %w : (tensor<1x65521xf16>, tensor<65521x4xf16>) -> tensor<1x4xf16>
  return %1 : tensor<1x4xf16>
}
