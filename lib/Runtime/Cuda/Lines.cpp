//===- Lines.cpp - Scans, sorts and scatters, which need no plan ----------===//

#include "Kernels/Kernels.h"
#include "Solver.h"

namespace autochunk::rt::cuda {

void run(Solver &solver, const ScanProblem &p, const LineOperands &o,
         Workspace) {
  check(launchScan(p, o.input, o.output, solver.getStream()), "scan");
}

void run(Solver &solver, const ArgsortProblem &p, const LineOperands &o,
         Workspace workspace) {
  check(launchArgsort(p, o.input, o.output, workspace.data, solver.getStream()),
        "sort");
}

void run(Solver &solver, const ScatterProblem &p, const ScatterOperands &o,
         Workspace workspace) {
  check(launchScatter(p, o, workspace.data, solver.isDeterministic(),
                      solver.getStream()),
        "scatter");
}

} // namespace autochunk::rt::cuda
