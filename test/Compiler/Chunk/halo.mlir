// RUN: autochunk-opt %s --target=cpu --max-memory=15% | FileCheck %s
// RUN: autochunk-opt %s --target=cpu --max-memory=100% | FileCheck %s --check-prefix=AMPLE
// RUN: autochunk-compile %s --target=cpu --max-memory=15% --plan-only | FileCheck %s --check-prefix=REPORT

// Only the first and the last chunk are padded, and each convolution by itself.
// CHECK:      scf.for
// CHECK:        graph.conv {{.*}} low [1] high [0]
// CHECK:        graph.conv {{.*}} low [1] high [0]
// CHECK:      scf.for
// CHECK:        affine.apply
// CHECK:        tensor.extract_slice %arg0
// CHECK:        graph.conv {{.*}} low [0] high [0]
// CHECK:        graph.conv {{.*}} low [0] high [0]
// CHECK:        tensor.insert_slice
// CHECK:      scf.for
// CHECK:        graph.conv {{.*}} low [0] high [1]
// CHECK:        graph.conv {{.*}} low [0] high [1]
// CHECK-NOT:  scf.for

// AMPLE-NOT: scf.for

// REPORT:      region 1: widen, narrow
// REPORT-NEXT: dimension 1 of [1, 9973, 2]: 9973 in {{[0-9]+}} chunks of {{[0-9]+}}, halo 2
// REPORT-NEXT: saves
func.func @main(%x: tensor<1x9973x2xf32>) -> tensor<1x9973x2xf32> {
  %a = graph.weight "a" : tensor<64x3x2xf32>
  %b = graph.weight "b" : tensor<2x3x64xf32>
  %0 = graph.conv %x, %a strides [1] dilations [1] low [1] high [1] : (tensor<1x9973x2xf32>, tensor<64x3x2xf32>) -> tensor<1x9973x64xf32> loc("widen")
  %1 = graph.conv %0, %b strides [1] dilations [1] low [1] high [1] : (tensor<1x9973x64xf32>, tensor<2x3x64xf32>) -> tensor<1x9973x2xf32> loc("narrow")
  return %1 : tensor<1x9973x2xf32>
}
