//===- Buffers.h - The memory behind each tensor of a fused program -------===//
//
// Steps, channels and `tensor.empty` make buffers. Views, slices and the
// tensors that a loop carries only name part of one. A tile that is inserted
// into a carried tensor, or a part into its concatenation, is written there by
// the step that computes it.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_ANALYSIS_BUFFERS_H
#define AUTOCHUNK_ANALYSIS_BUFFERS_H

#include "Graph/Graph.h"
#include "autochunk/Analysis/Target.h"
#include "llvm/ADT/MapVector.h"

namespace autochunk {

/// A constant plus a multiple of each of some loops' induction variables.
struct LoopOffset {
  int64_t constant = 0;
  llvm::SmallMapVector<mlir::Value, int64_t, 2> factors;

  void add(const LoopOffset &other, int64_t times);
  /// The least and the greatest value that it takes.
  std::pair<int64_t, int64_t> getRange() const;

  /// The value of `expr`, if it is linear and `operands` are such offsets.
  static std::optional<LoopOffset> of(mlir::AffineExpr expr,
                                      mlir::ValueRange operands);
  static std::optional<LoopOffset> of(mlir::OpFoldResult index);
};

/// The values that the induction variable of a program's loop takes.
Interval getLoopRange(mlir::Value inductionVariable);

/// Whether all the steps that read `value`, or a view of it, can take it with
/// these strides. Nothing else may use it, but `except`.
bool canBeReadWith(mlir::Value value, llvm::ArrayRef<int64_t> strides,
                   const Target &target, mlir::Operation *except = nullptr);

struct Buffer {
  /// The argument, weight, step, channel or `tensor.empty` that it came from.
  mlir::Value origin;
  /// The positions between which it holds data.
  int first = 0, last = 0;
  /// The result of the program that it is, if any.
  std::optional<unsigned> output;
  /// The buffer that dies in making this one, and whose memory it takes.
  std::optional<unsigned> overwrites;
  bool isOnHost = false;
  /// The position from which no transfer reads or writes it.
  int settled = 0;

  /// Whether it is an input or a weight, which the program only reads.
  bool isExternal() const;
  /// Whether it lies in the host's arena.
  bool isSpill() const { return isOnHost && !isExternal() && !output; }
};

/// Where in a buffer the elements of a tensor are.
struct View {
  unsigned buffer = 0;
  Shape strides;
  LoopOffset offset;
};

class Buffers {
public:
  /// Fails, with an error, on a program that cannot be laid out even with
  /// copies.
  static mlir::FailureOr<Buffers> analyze(mlir::Block &body,
                                          const Target &target);

  /// Uses that need a packed copy of their value before the layout can be used.
  llvm::ArrayRef<mlir::OpOperand *> getMissingCopies() const { return copies; }

  llvm::ArrayRef<Buffer> getBuffers() const { return buffers; }
  const View &getView(mlir::Value value) const { return views.at(value); }
  /// The steps in the order of the text, each once.
  llvm::ArrayRef<mlir::Operation *> getSteps() const { return steps; }
  /// Positions ascend through the text, and into loops.
  int getPosition(mlir::Operation *op) const { return positions.at(op); }
  int getEndPosition() const { return static_cast<int>(positions.size()); }
  /// The position of a training step's `graph.backward`.
  std::optional<int> getTurn() const { return turn; }
  mlir::Block &getBody() const { return *body; }
  bool hasTransfers() const {
    return llvm::any_of(steps, llvm::IsaPred<graph::TransferOp>);
  }

  /// Whether loops fill the buffer `result` while the buffer `input` dies.
  bool canSlide(unsigned result, unsigned input) const;
  /// For two such buffers: how many bytes after the start of `result` the input
  /// must begin, for no write to reach what is still to be read.
  int64_t getLead(unsigned result, unsigned input) const;

private:
  friend class BufferFinder;

  mlir::Block *body = nullptr;
  std::optional<int> turn;
  std::vector<Buffer> buffers;
  llvm::DenseMap<mlir::Value, View> views;
  llvm::DenseMap<mlir::Operation *, int> positions;
  std::vector<mlir::Operation *> steps;
  std::vector<mlir::OpOperand *> copies;
};

} // namespace autochunk

#endif // AUTOCHUNK_ANALYSIS_BUFFERS_H
