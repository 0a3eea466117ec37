//===- Axis.h - One direction of chunking, followed through a dataflow ----===//

#ifndef AUTOCHUNK_PLANNING_AXIS_H
#define AUTOCHUNK_PLANNING_AXIS_H

#include "Excerpt.h"

#include <numeric>

namespace autochunk {

/// A positive fraction in lowest terms.
struct Ratio {
  int64_t numerator = 1, denominator = 1;

  Ratio times(int64_t up, int64_t down) const {
    int64_t common = std::gcd(numerator * up, denominator * down);
    return {numerator * up / common, denominator * down / common};
  }
  double get() const {
    return static_cast<double>(numerator) / static_cast<double>(denominator);
  }
};

/// For each node, the loop that runs along the axis, if any, and how fast. This
/// only guides the choice of sweeps: no result depends on it.
class Axis {
public:
  using Consumers = std::vector<llvm::SmallVector<NodeId, 4>>;

  /// Spreads out from `loop` of `seed`, to producers before consumers.
  Axis(const Dataflow &dataflow, const Consumers &consumers, NodeId seed,
       int loop);

  /// The same axis through the steps of an excerpt.
  Axis restrictedTo(const Excerpt &excerpt) const;
  void sign(Signature &signature) const;

  bool reaches(NodeId node) const { return loops[node] != Access::kNoLoop; }
  int getLoop(NodeId node) const { return loops[node]; }
  /// How many indices of the node's loop go to one of the seed's.
  Ratio getPitch(NodeId node) const { return pitches[node]; }

  /// Whether a chunk of `consumer` needs only a chunk of its `operand`.
  bool streams(const Dataflow &dataflow, NodeId consumer, NodeId operand) const;

  /// The least step of the seed that moves each of `members`, and what it
  /// reads, by whole granules. Tiles then look alike from one iteration to the
  /// next. It is zero if there is no such step to speak of.
  double getQuantum(const Dataflow &dataflow,
                    llvm::ArrayRef<NodeId> members) const;

  bool operator==(const Axis &other) const { return loops == other.loops; }

private:
  explicit Axis(NodeId nodes) : loops(nodes, Access::kNoLoop), pitches(nodes) {}

  std::vector<int> loops;
  std::vector<Ratio> pitches;
};

/// The distinct axes through the largest step and through the last.
std::vector<Axis> findAxes(const Dataflow &dataflow);

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_AXIS_H
