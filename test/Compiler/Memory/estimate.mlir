// RUN: autochunk-opt %s --target=cpu --graph-fuse --graph-estimate-memory -o /dev/null 2>&1 | FileCheck %s

// The input and the view count for nothing, and the kernel works in place.
// CHECK:      4096 graph.scan in first
// CHECK-NEXT: 4096 graph.kernel in activation
// CHECK-NEXT: 8192 graph.scan in second
// CHECK-NEXT: peak: 8192 bytes
// CHECK-NEXT: at the peak: graph.scan in second
// CHECK:      peak region of 8.00 KiB: second
func.func @main(%x: tensor<1024xf32>) -> tensor<32x32xf32> {
  %0 = graph.scan sum %x dim 0 : tensor<1024xf32> loc("first")
  %1 = graph.map exp %0 : (tensor<1024xf32>) -> tensor<1024xf32> loc("activation")
  %2 = graph.reshape %1 : (tensor<1024xf32>) -> tensor<32x32xf32>
  %3 = graph.scan sum %2 dim 0 : tensor<32x32xf32> loc("second")
  return %3 : tensor<32x32xf32>
}
