// RUN: autochunk-translate %s --emit-cuda | FileCheck %s

// A warp covers 16 columns of the input and two vectors of each row of the result.
// CHECK: load(&in0[{{.*}} + i / 2 % 16])
// CHECK: store<kLanes>(&out[{{.*}} + i % 2 * 8],
func.func @main(%x: tensor<512x256xf16>) -> tensor<256x512xf16> {
  %0 = graph.transpose %x [1, 0] : (tensor<512x256xf16>) -> tensor<256x512xf16>
  return %0 : tensor<256x512xf16>
}
