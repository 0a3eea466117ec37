//===- Traffic.h - A program's transfers, as an itinerary -----------------===//

#ifndef AUTOCHUNK_ANALYSIS_TRAFFIC_H
#define AUTOCHUNK_ANALYSIS_TRAFFIC_H

#include "autochunk/Analysis/Buffers.h"
#include "autochunk/Planning/Overlap.h"

namespace autochunk {

/// Elements of a strided view, with all dimensions merged that can be.
struct Strided {
  Strided(llvm::ArrayRef<int64_t> shape, llvm::ArrayRef<int64_t> strides);
  /// The host's side of `transfer`.
  static Strided of(graph::TransferOp transfer, const Buffers &buffers);

  /// The outermost first. There is at least one.
  Shape sizes, strides;
};

/// The transfers that go via `channel`, in the order of the text.
llvm::SmallVector<graph::TransferOp> getTransfers(graph::ChannelOp channel);

/// Describes a program to the planner of overlaps, and leads back to the IR.
/// Each transfer outside a loop must stand just before its wait.
class Traffic {
public:
  /// `liveBytes` are those at each position.
  Traffic(const Buffers &buffers, const Target &target,
          llvm::ArrayRef<int64_t> liveBytes);

  double getLinkSeconds() const { return target.getLink().getSeconds(total); }

  /// Moves the ops to where the itinerary now has them. Positions mean nothing
  /// after that.
  void reorder() const;

  Itinerary itinerary;
  /// The op of each leg, and the transfer or channel of each crossing.
  std::vector<mlir::Operation *> ops, starts;
  /// The weights that could be kept, with the room that each would take.
  std::vector<graph::WeightOp> weights;
  std::vector<int64_t> weightBytes;
  /// All that one call sends.
  LinkUse total;

private:
  size_t getLeg(mlir::Operation *op) const;
  LinkUse getUse(graph::TransferOp transfer) const;
  void addLeg(mlir::Operation &op, llvm::ArrayRef<int64_t> liveBytes);
  void addCrossings();
  void boundDownloads();
  void findWeights();

  const Buffers &buffers;
  Target target;
  llvm::DenseMap<mlir::Operation *, size_t> legs;
};

} // namespace autochunk

#endif // AUTOCHUNK_ANALYSIS_TRAFFIC_H
