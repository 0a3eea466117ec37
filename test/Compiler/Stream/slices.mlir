// RUN: autochunk-opt %s --target=cpu --on-host=weights,inputs,outputs --max-memory=200KiB | FileCheck %s

// The input is larger than the limit. It crosses once for the statistics, and
// again with its halo; the filter crosses before the loops, if at all.
// CHECK:      scf.for
// CHECK:        graph.transfer {{.*}} to device via
// CHECK:        graph.reduce moments
// CHECK:      %[[EMPTY:.*]] = tensor.empty() {graph.host}
// CHECK:      scf.for {{.*}} = %[[EMPTY]]
// CHECK-NOT:    graph.transfer {{.*}} tensor<16x3x16xf32>
// CHECK:        graph.transfer {{.*}} to device via
// CHECK:        graph.conv
// CHECK:        %[[TILE:.*]] = graph.transfer {{.*}} to host via %[[OUT:[0-9]+]]
// CHECK:        tensor.insert_slice %[[TILE]]
// CHECK:      graph.wait %[[OUT]]
// CHECK-NEXT: return
!t = tensor<1x9973x16xf32>
func.func @main(%x: !t) -> !t {
  %w = graph.weight "w" : tensor<16x3x16xf32>
  %0 = graph.norm %x dims [1] epsilon 1.0e-5 : !t
  %1 = graph.conv %0, %w strides [1] dilations [1] low [1] high [1] : (!t, tensor<16x3x16xf32>) -> !t
  return %1 : !t
}
