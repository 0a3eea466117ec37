// RUN: autochunk-opt %s --target=cuda --graph-simplify -o %t.mlir
// RUN: FileCheck %s < %t.mlir
// RUN: autochunk-opt %s --target=cpu --graph-simplify | FileCheck %s --check-prefix=CPU

// The padded program gives the same result.
// RUN: sed 's/cuda/cpu/' %t.mlir > %t.cpu.mlir
// RUN: autochunk-run %t.cpu.mlir --device=cpu --baseline=%s --iterations=1 --tolerance=1e-3

!x = tensor<1x128x128x20xf16>
!y = tensor<1x128x128x18xf16>
!w = tensor<18x3x3x20xf16>

// CHECK: graph.conv {{.*}} (tensor<1x128x128x24xf16>, tensor<24x3x3x24xf16>) -> tensor<1x128x128x24xf16>
// CHECK: graph.slice
// CPU-NOT: graph.pad
func.func @main(%x: !x, %w: !w) -> !y {
  %y = graph.conv %x, %w strides [1, 1] dilations [1, 1] low [1, 1] high [1, 1] : (!x, !w) -> !y
  return %y : !y
}
