// RUN: autochunk-opt %s --target=cpu --on-host=weights --max-memory=1MiB --graph-allocate | FileCheck %s
// RUN: autochunk-opt %s --target=cpu --on-host=weights --max-memory=100% | FileCheck %s --check-prefix=AMPLE
// RUN: autochunk-opt %s --target=cpu --on-host=weights --max-memory=100KiB | FileCheck %s --check-prefix=SLICED
// RUN: autochunk-compile %s --target=cpu --on-host=weights --max-memory=100KiB --plan-only | FileCheck %s --check-prefix=ONCE

// An allocated program is allocated alike once more.
// RUN: autochunk-opt %s --target=cpu --on-host=weights --max-memory=1MiB --graph-allocate -o %t
// RUN: autochunk-opt %t --graph-allocate | diff - %t

// A slower link makes a slower plan.
// RUN: echo '{"uploadBytesPerSecond": 1e6}' > %t.json
// RUN: autochunk-compile %s --target=cpu --on-host=weights --max-memory=100KiB --machine=%t.json --plan-only | FileCheck %s --check-prefix=SLOW

// RUN: not autochunk-compile %s --target=cpu --on-host=biases --plan-only 2>&1 | FileCheck %s --check-prefix=KIND
// RUN: not autochunk-compile %s --target=cpu --max-host-memory=50% --plan-only 2>&1 | FileCheck %s --check-prefix=SHARE

// The next weight is on its way while a product runs.
// CHECK:      graph.transfer {{.*}} to device
// CHECK:      graph.transfer {{.*}} to device
// CHECK:      graph.wait
// CHECK:      graph.matmul

// One whose changes cannot be seen is never kept.
// AMPLE-DAG:  graph.weight "a" on kept
// AMPLE-DAG:  graph.weight "d" on streamed
// AMPLE-DAG:  graph.weight "e" on kept

// SLICED:     %[[CHANNEL:.*]] = graph.channel
// SLICED:     scf.for
// SLICED:       %[[SLICE:.*]] = tensor.extract_slice
// SLICED:       graph.transfer %[[SLICE]] to device via %[[CHANNEL]]

// ONCE: link 1.25 MiB up, 0 B down
// SLOW: estimated time 13{{[0-9][0-9]}}.
// KIND: 'biases' cannot be on the host
// SHARE: invalid limit for the host '50%'
!x = tensor<16x256xf32>
!w = tensor<256x256xf32>
func.func @main(%x: !x) -> !x {
  %a = graph.weight "a" : !w
  %b = graph.weight "b" : !w
  %c = graph.weight "c" : !w
  %d = graph.weight "d" on streamed : !w
  %e = graph.weight "e" : !w
  %0 = graph.matmul %x, %a : (!x, !w) -> !x
  %1 = graph.matmul %0, %b : (!x, !w) -> !x
  %2 = graph.matmul %1, %c : (!x, !w) -> !x
  %3 = graph.matmul %2, %d : (!x, !w) -> !x
  %4 = graph.matmul %3, %e : (!x, !w) -> !x
  return %4 : !x
}
