// RUN: autochunk-opt %s --target=cpu --max-memory=1.5MiB | FileCheck %s

!stream = tensor<4096x64xf32>
!hidden = tensor<4096x256xf32>

// The residual stream takes 1 MiB, so the loop's result must replace its input.
// CHECK:     graph.scan
// CHECK:     %[[STREAM:.*]] = graph.reshape
// CHECK-NOT: tensor.empty
// CHECK:     scf.for {{.*}} iter_args(%[[OUT:.*]] = %[[STREAM]])
// CHECK:       %[[FLAT:.*]] = graph.reshape %[[OUT]]
// CHECK:       tensor.extract_slice %[[FLAT]]
// CHECK:       tensor.insert_slice %{{.*}} into %[[OUT]]
func.func @main(%x: tensor<262144xf32>, %a: tensor<64x256xf32>, %b: tensor<256x64xf32>) -> !stream {
  %0 = graph.scan sum %x dim 0 : tensor<262144xf32>
  %1 = graph.reshape %0 : (tensor<262144xf32>) -> !stream
  %2 = graph.matmul %1, %a : (!stream, tensor<64x256xf32>) -> !hidden
  %3 = graph.map silu %2 : (!hidden) -> !hidden
  %4 = graph.matmul %3, %b : (!hidden, tensor<256x64xf32>) -> !stream
  %5 = graph.map add %4, %1 : (!stream, !stream) -> !stream
  return %5 : !stream
}
