//===- Unplanned.cpp - The calls for which one kernel of ours will do -----===//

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

void run(Solver &solver, const RoutedProblem &p, const RoutedOperands &o,
         Workspace workspace) {
  check(launchRoutedMatmul(p, o, workspace.data, solver.getStream()),
        "multiply by experts");
}

void run(Solver &solver, const DecodeProblem &p, const DecodeOperands &o,
         Workspace workspace) {
  check(launchDecode(p, o, workspace.data, solver.getStream()),
        "attend over a cache");
}

} // namespace autochunk::rt::cuda
