// RUN: echo '{"multiprocessors": 128, "bytesPerSecond": 2e11, "cacheBytes": 75e6, "cacheBytesPerSecond": 5e12}' > %t.json
// RUN: autochunk-compile %s --arch=sm_89 --machine=%t.json --plan-only | FileCheck %s --check-prefix=CACHED
// RUN: autochunk-compile %s --arch=sm_90 --plan-only | FileCheck %s --check-prefix=WHOLE
// RUN: autochunk-compile %s --arch=sm_89 --machine=%t.json --max-memory=50% --plan-only | FileCheck %s --check-prefix=CACHED

// With slow memory, a loop whose tensors stay in the cache beats no loop. Its
// chunks are far smaller than a limit asks for.
// CACHED: region 1: widen, narrow
// CACHED-NEXT: in {{[1-9][0-9]+}} chunks
// WHOLE-NOT: region
!x = tensor<1048576x32xf16>
!hidden = tensor<1048576x256xf16>
func.func @main(%x: !x) -> !x {
  %a = graph.weight "a" : tensor<32x256xf16>
  %b = graph.weight "b" : tensor<256x32xf16>
  %0 = graph.matmul %x, %a : (!x, tensor<32x256xf16>) -> !hidden loc("widen")
  %1 = graph.matmul %0, %b : (!hidden, tensor<256x32xf16>) -> !x loc("narrow")
  return %1 : !x
}
