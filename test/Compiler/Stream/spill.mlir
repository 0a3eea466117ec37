// RUN: autochunk-opt %s --target=cpu --max-memory=400KiB --max-host-memory=8MiB | FileCheck %s
// RUN: not autochunk-compile %s --target=cpu --max-memory=400KiB --max-host-memory=100KiB --plan-only 2>&1 | FileCheck %s --check-prefix=HOST
// RUN: not autochunk-compile %s --target=cpu --max-memory=400KiB --plan-only 2>&1 | FileCheck %s --check-prefix=CPU

// One sort needs whole rows and the next whole columns, so what lies between is
// stored, and only the host has room for it.
// CHECK:      tensor.empty() {graph.host} : tensor<512x512xi64>
// CHECK:      graph.argsort {{.*}} dim 1
// CHECK:      graph.transfer {{.*}} to host via
// CHECK:      graph.wait
// CHECK:      graph.transfer {{.*}} to device via
// CHECK:      graph.argsort {{.*}} dim 0

// HOST: It would fit with 2{{[0-9]+}} bytes (2.{{[0-9]+}} MiB) of the host's memory to spill to, where the limit is 100.00 KiB

// The CPU has one memory, unless it is asked to simulate two.
// CPU-NOT: host
// CPU: 2.00 MiB for the result of the argsort in rows (model.py:3), of shape [512, 512].
// CPU-SAME: It cannot be split along dimension 0, as the argsort in columns (model.py:4) needs all 512 of that at once.
!t = tensor<512x512xi64>
func.func @main(%x: !t) -> tensor<1x512xi64> {
  %0 = graph.argsort %x dim 1 : (!t) -> !t loc("rows"("model.py":3:1))
  %1 = graph.argsort %0 dim 0 : (!t) -> !t loc("columns"("model.py":4:1))
  %2 = graph.reduce max %1 dims [0] : (!t) -> tensor<1x512xi64>
  return %2 : tensor<1x512xi64>
}
