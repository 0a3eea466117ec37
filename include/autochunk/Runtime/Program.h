//===- Program.h - What a program asks of a backend -----------------------===//
//
// The runtime's walk of a schedule is such a program, and so is the source that
// is printed from one. Nothing that is stored depends on this interface.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_RUNTIME_PROGRAM_H
#define AUTOCHUNK_RUNTIME_PROGRAM_H

#include "autochunk/Runtime/Problems.h"

#include <functional>
#include <span>
#include <vector>

namespace autochunk::rt {

/// The part of a training step that a call runs. Any other program runs whole.
enum class Phase : int32_t { Whole, Forward, Backward };

/// What a kernel writes to Arguments::fault. `message` counts from 1 in the
/// manifest's list, and is 0 for none.
constexpr int32_t encodeFault(int32_t message, bool isIndex) {
  return 2 * message + isIndex;
}

/// One call. Every tensor is packed. On the device every pointer is aligned to
/// 16 bytes at least; the arena and the outputs to 256.
struct Arguments {
  std::span<const void *const> inputs, weights;
  std::span<void *const> outputs;
  void *arena = nullptr;
  /// The numbers that the program knows only now. See Manifest::values.
  std::span<const int64_t> values = {};
  Phase phase = Phase::Whole;
  /// One word that the device can write, and that is zero before the call. A
  /// kernel that meets an index out of range sets it and reads a valid element,
  /// and one whose assertion fails sets it and goes on.
  int32_t *fault = nullptr;
  /// Whether the call only lets a backend time its plans. It then leaves alone
  /// the inputs to which outputs are tied.
  bool isRehearsal = false;
  /// Scratch memory on the host, for one pass.
  void *hostArena = nullptr;
};

/// A generated kernel, loaded.
struct Kernel {
  /// A cudaKernel_t, or a `void (const void *arguments, int64_t begin, int64_t
  /// end)`.
  const void *entry;
  /// Whether it waits for the kernel before it, and so may start while that
  /// runs.
  bool awaitsTurn = false;
};

/// How a kernel is spread over threads. On the CPU `grid[0]` counts its tasks,
/// and `block[0]` is the fewest that are worth a thread.
struct Geometry {
  int64_t grid[2], block[2];

  AUTOCHUNK_FIELDS(grid, block)
};

/// A box of elements on the host, whose copy on the device is packed.
struct Slice {
  int64_t elementBytes;
  /// In elements, outermost first. Strides are positive and descend.
  std::vector<int64_t> sizes, strides;
};

/// When an upload may begin: once the steps before it are done, or as soon as
/// those before its channel's latest release are.
enum class Start : uint8_t { InTurn, Early };

/// Runs or enqueues the steps of one call, in order. A step that fails throws.
class Context {
public:
  /// The cudaStream_t that the steps go to; null on the CPU.
  virtual void *stream() = 0;

  /// Says that what comes next belongs to the model's `module`. These strings
  /// last as long as the program.
  virtual void step(const char *module, const char *operation) = 0;

  /// Bracket the loops of one chunked region.
  virtual void enterRegion(const char *name) = 0;
  virtual void leaveRegion() = 0;

  /// `arguments` points to the kernel's struct.
  virtual void launch(Kernel, const Geometry &, const void *arguments) = 0;
  /// `operands` has a pointer for each member of the problem's Operands.
  virtual void solve(const Problem &, const void *const *operands,
                     Workspace) = 0;
  virtual void copy(void *to, const void *from, int64_t bytes) = 0;

  /// These two start a transfer, which has its channel and its memory to itself
  /// until `wait`. Those of one direction run in order, beside the steps.
  virtual void upload(int64_t channel, void *to, const void *host,
                      const Slice &, Start) = 0;
  virtual void download(int64_t channel, void *host, const void *from,
                        const Slice &) = 0;
  /// Holds back all that follows until the channel's transfer, if any, is done.
  virtual void wait(int64_t channel) = 0;
  /// Gives up what `memory` holds, for an early upload on the channel.
  virtual void release(int64_t channel, void *memory, int64_t bytes) = 0;

  template <typename P>
  void call(const P &problem, const typename P::Operands &operands,
            Workspace workspace) {
    const void *pointers[sizeof operands / sizeof(void *)];
    std::memcpy(static_cast<void *>(pointers), &operands, sizeof operands);
    solve(problem, pointers, workspace);
  }

protected:
  ~Context() = default;
};

/// It writes only the arena and the outputs, and assumes nothing of what they
/// hold, so it can be run again at will. A backward pass differs: it consumes
/// what the forward pass left in the arena. So does an output that is tied to
/// an input.
using Program = std::function<void(Context &, const Arguments &)>;

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_PROGRAM_H
