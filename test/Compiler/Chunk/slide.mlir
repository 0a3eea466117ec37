// RUN: autochunk-opt %s --target=cpu --max-memory=1.2MiB --graph-allocate | FileCheck %s

!stream = tensor<1x16384x16xf32>
!filter = tensor<16x3x16xf32>

// The scan and argmax need their tensors whole, and each takes 1 MiB. So the
// loops write one over the other, behind what is still to be read.
// CHECK: graph.scan {{.*}} array<i64: -1, {{[1-9][0-9]*}}>
// CHECK: tensor.empty() {graph.place = array<i64: -1, 0>}
func.func @main(%x: !stream, %w: !filter) -> tensor<1x1x16xi64> {
  %0 = graph.scan sum %x dim 1 : !stream
  %1 = graph.map silu %0 : (!stream) -> !stream
  %2 = graph.map add %0, %1 : (!stream, !stream) -> !stream
  %3 = graph.conv %2, %w strides [1] dilations [1] low [1] high [1] : (!stream, !filter) -> !stream
  %4 = graph.reduce argmax %3 dims [1] : (!stream) -> tensor<1x1x16xi64>
  return %4 : tensor<1x1x16xi64>
}
