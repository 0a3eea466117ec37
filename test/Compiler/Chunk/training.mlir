// RUN: autochunk-opt %s --target=cpu --max-memory=1GiB | FileCheck %s --check-prefix=AMPLE
// RUN: autochunk-opt %s --target=cpu --max-memory=1.8MiB | autochunk-opt --graph-allocate | FileCheck %s --check-prefix=TIGHT
// RUN: not autochunk-opt %s --graph-simplify --graph-fuse --graph-allocate 2>&1 | FileCheck %s --check-prefix=UNPLANNED

!x = tensor<4096x16xf32>
!w = tensor<16x16xf32>

// AMPLE-COUNT-6: graph.matmul {{.*}} then relu
// AMPLE: graph.backward
// AMPLE-NOT: then relu

// Each activation takes a quarter of a MiB, and not all of them fit.
// TIGHT-COUNT-6: graph.matmul {{.*}} then relu
// TIGHT: graph.backward
// TIGHT: graph.matmul {{.*}} then relu

// UNPLANNED: a training step needs --graph-chunk
func.func @main(%x: !x, %dy: !x {graph.gradient}) -> (!x, !x {graph.gradient = "input"}) {
  %w = graph.weight "w" : !w
  %t = graph.transpose %w [1, 0] : (!w) -> !w
  %y1 = graph.matmul %x, %w then relu : (!x, !w) -> !x
  %y2 = graph.matmul %y1, %w then relu : (!x, !w) -> !x
  %y3 = graph.matmul %y2, %w then relu : (!x, !w) -> !x
  %y4 = graph.matmul %y3, %w then relu : (!x, !w) -> !x
  %y5 = graph.matmul %y4, %w then relu : (!x, !w) -> !x
  %y6 = graph.matmul %y5, %w then relu : (!x, !w) -> !x

  %s6 = graph.map sign %y6 : (!x) -> !x
  %m6 = graph.map mul %dy, %s6 : (!x, !x) -> !x
  %d6 = graph.matmul %m6, %t : (!x, !w) -> !x
  %s5 = graph.map sign %y5 : (!x) -> !x
  %m5 = graph.map mul %d6, %s5 : (!x, !x) -> !x
  %d5 = graph.matmul %m5, %t : (!x, !w) -> !x
  %s4 = graph.map sign %y4 : (!x) -> !x
  %m4 = graph.map mul %d5, %s4 : (!x, !x) -> !x
  %d4 = graph.matmul %m4, %t : (!x, !w) -> !x
  %s3 = graph.map sign %y3 : (!x) -> !x
  %m3 = graph.map mul %d4, %s3 : (!x, !x) -> !x
  %d3 = graph.matmul %m3, %t : (!x, !w) -> !x
  %s2 = graph.map sign %y2 : (!x) -> !x
  %m2 = graph.map mul %d3, %s2 : (!x, !x) -> !x
  %d2 = graph.matmul %m2, %t : (!x, !w) -> !x
  %s1 = graph.map sign %y1 : (!x) -> !x
  %m1 = graph.map mul %d2, %s1 : (!x, !x) -> !x
  %d1 = graph.matmul %m1, %t : (!x, !w) -> !x
  return %y6, %d1 : !x, !x
}
