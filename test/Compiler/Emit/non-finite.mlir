// REQUIRES: nvcc
// RUN: autochunk-compile %s --target=cuda --arch=sm_90 --no-weights -o %t
// RUN: FileCheck %s < %t/program.cu

// CHECK-DAG: float(kInfinity)
// CHECK-DAG: float(kNaN)
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %infinity = graph.constant dense<0x7F800000> : tensor<f32>
  %nan = graph.constant dense<0x7FC00000> : tensor<f32>
  %0 = graph.map eq %x, %infinity : (tensor<4xf32>, tensor<f32>) -> tensor<4xi1>
  %1 = graph.map select %0, %nan, %x : (tensor<4xi1>, tensor<f32>, tensor<4xf32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}
