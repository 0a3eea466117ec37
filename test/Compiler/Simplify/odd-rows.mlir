// RUN: autochunk-opt %s --target=cuda --graph-simplify -o %t.mlir
// RUN: FileCheck %s < %t.mlir
// RUN: autochunk-opt %t.mlir --max-memory=85% --max-host-memory=0 | FileCheck %s --check-prefix=TILE

// The padded program gives the same result, whole and in chunks.
// RUN: sed 's/cuda/cpu/' %t.mlir > %t.cpu.mlir
// RUN: autochunk-run %t.cpu.mlir --device=cpu --baseline=%s --iterations=1 --tolerance=1e-3
// RUN: autochunk-run %t.cpu.mlir --device=cpu --baseline=%s --iterations=1 --tolerance=1e-3 --max-memory=50%

!x = tensor<1x3001x36xf16>
!w = tensor<1x36x3001xf16>
!s = tensor<1x3001x3001xf16>
!b = tensor<1x1x3001x3001xf16>
!q = tensor<1x3001x1x8xf16>

// CHECK: graph.matmul {{.*}} (tensor<1x3001x40xf16>, tensor<1x40x3008xf16>) -> tensor<1x3001x3008xf16>
// CHECK: graph.pad {{.*}} -> tensor<1x1x3001x3008xf16>
// TILE: scf.for
// TILE: graph.matmul {{.*}}x3008xf16>{{$}}
// TILE: graph.kernel{{.*}}x3008xf16> {
// TILE: graph.attention
func.func @main(%x: !x, %w: !w, %q: !q) -> !q {
  %s = graph.matmul %x, %w : (!x, !w) -> !s
  %t = graph.map sin %s : (!s) -> !s
  %b = graph.reshape %t : (!s) -> !b
  %y = graph.attention %q, %q, %q biases %b scale 0.3 : (!q, !q, !q, !b) -> !q
  return %y : !q
}
