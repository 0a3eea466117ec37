//===- Iterations.h - Grouping a sweep's iterations by their shapes -------===//
//
// Libraries and kernels want static shapes, but the first and last tiles differ
// from the others, as do all whose halo meets a border. So a loop is split into
// runs of iterations in which every box keeps its size and moves by a fixed
// step. The runs are found by looking at each iteration, not by assuming any.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_TRANSFORMS_CHUNK_ITERATIONS_H
#define AUTOCHUNK_TRANSFORMS_CHUNK_ITERATIONS_H

#include "Program.h"

namespace autochunk {

/// Every box of one iteration. First come those of its uploads. Those of each
/// member are, in order: its loops, what it stores if it is a target, and for
/// each operand what it reads, and then for each view before that operand what
/// the view covers and reads. A move has only the first two.
struct Geometry {
  Geometry(const Program &program, const Dataflow &dataflow, const Sweep &sweep,
           llvm::ArrayRef<int64_t> iteration);

  std::vector<Box> boxes;
  /// All else that decides the code: padding, and whether results accumulate.
  std::vector<int64_t> traits;
};

/// Whether an earlier iteration has begun the reduction of `target`.
bool accumulates(const Dataflow &dataflow, const SweepTarget &target,
                 llvm::ArrayRef<int64_t> iteration);

struct Run {
  Interval trips;
  /// The runs of the next loop in, which are the same in each of these trips.
  std::vector<Run> inner;
};

std::vector<Run> findRuns(const Program &program, const Dataflow &dataflow,
                          const Sweep &sweep);

/// Whether every iteration reads just what it then overwrites with `target`.
bool canOverwriteThroughout(const Dataflow &dataflow, const Sweep &sweep,
                            const SweepTarget &target);

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_CHUNK_ITERATIONS_H
