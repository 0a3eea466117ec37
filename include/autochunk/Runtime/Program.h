//===- Program.h - What generated code and the runtime agree on -----------===//
//
// A compiled program is a shared library that exports `autochunk_program` and
// links none of ours: all that it needs arrives through a Context. Stored
// models depend on this interface, so it only ever grows at the end.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_RUNTIME_PROGRAM_H
#define AUTOCHUNK_RUNTIME_PROGRAM_H

#include "autochunk/Runtime/Problems.h"

namespace autochunk::rt {

/// The part of a training step that a call runs. Any other program runs whole.
enum class Phase : int32_t { Whole, Forward, Backward };

/// What a kernel writes to Arguments::indexFault. `message` counts from 1 in
/// the manifest's list, and is 0 for none.
constexpr int32_t encodeFault(int32_t message, bool isIndex) {
  return 2 * message + isIndex;
}

/// The memory of one call. Every tensor is packed, and every pointer is aligned
/// to 16 bytes at least; the arena and the outputs to 256.
struct Arguments {
  const void *const *inputs;
  const void *const *weights;
  void *const *outputs;
  void *arena;
  /// One word that the device can write, and that is zero before the call. A
  /// kernel that meets an index out of range sets it and reads a valid element,
  /// and one whose assertion fails sets it and goes on.
  int32_t *indexFault;
  Phase phase = Phase::Whole;
};

/// Runs or enqueues the steps of one call, in order. A step that fails throws.
///
/// Problems have static storage, so a backend may key its plans by address.
class Context {
public:
  /// The cudaStream_t on which to launch kernels; null on the CPU.
  virtual void *stream() = 0;

  /// Says that the next kernel or library call belongs to the model's `module`.
  virtual void step(const char *module, const char *operation) = 0;

  /// Bracket the loops of one chunked region.
  virtual void enterRegion(const char *name) = 0;
  virtual void leaveRegion() = 0;

  /// Reports the cudaError_t of a generated kernel's launch.
  virtual void checkLaunch(int32_t status) = 0;

  virtual void conv(const ConvProblem &, const ConvOperands &, Workspace) = 0;
  virtual void matmul(const MatmulProblem &, const MatmulOperands &,
                      Workspace) = 0;
  virtual void attention(const AttentionProblem &, const AttentionOperands &,
                         Workspace) = 0;
  virtual void scan(const ScanProblem &, const void *input, void *output,
                    Workspace) = 0;
  virtual void argsort(const ArgsortProblem &, const void *input, void *output,
                       Workspace) = 0;
  virtual void scatter(const ScatterProblem &, const ScatterOperands &,
                       Workspace) = 0;
  virtual void filterGradient(const FilterGradientProblem &,
                              const FilterGradientOperands &, Workspace) = 0;

protected:
  ~Context() = default;
};

/// The type of `autochunk_program`. It writes only the arena and the outputs,
/// and assumes nothing of what they hold, so it can be run again at will. Only
/// a backward pass differs: it consumes what the forward pass left in the
/// arena.
using Program = void(Context &, const Arguments &);

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_PROGRAM_H
