// RUN: autochunk-translate %s --emit-cuda | FileCheck %s

// Past 2^31 elements, a kernel counts in 64 bits, even if its vectors are fewer.
// CHECK: using Index = int64_t;
func.func @main(%x: tensor<65536x32769xf16>) -> tensor<65536x32769xf16> {
  %0 = graph.map neg %x : (tensor<65536x32769xf16>) -> tensor<65536x32769xf16>
  return %0 : tensor<65536x32769xf16>
}
