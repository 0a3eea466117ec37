//===- TileBuilder.h - Slices and tiles that move with the loops ----------===//

#ifndef AUTOCHUNK_TRANSFORMS_CHUNK_TILEBUILDER_H
#define AUTOCHUNK_TRANSFORMS_CHUNK_TILEBUILDER_H

#include "Program.h"

#include "mlir/IR/Builders.h"

namespace autochunk {

/// A box whose place depends on the induction variables.
struct MovingBox {
  /// Where it is in the first iteration of the run.
  Box first;
  /// For each loop, how far a trip moves it along each dimension. The inner
  /// loops in which it stands still may be left out.
  llvm::SmallVector<Shape, 2> steps = {};

  int64_t getStep(size_t loop, size_t dim) const {
    return loop < steps.size() ? steps[loop][dim] : 0;
  }
};

/// A value that holds one box of a tensor.
struct Piece {
  mlir::Value value;
  MovingBox box;
};

inline Piece asWhole(mlir::Value value) {
  return {value, {wholeBox(graph::shapeOf(value))}};
}

/// Builds ops at the end of a block, inside the loops that it is told of.
class TileBuilder {
protected:
  using Value = mlir::Value;
  using Boxes = llvm::ArrayRef<MovingBox>;

  TileBuilder(const Program &program, mlir::Block &body)
      : program(program), builder(mlir::OpBuilder::atBlockEnd(&body)) {}

  mlir::Operation *cloneWith(mlir::Operation *op, mlir::ValueRange operands);
  Value extract(const Piece &piece, const MovingBox &part);
  Value insert(const Piece &part, Value whole);
  /// `boxes` are the op's loops, and then what it reads of each operand.
  Value buildTile(mlir::Operation *op, mlir::ValueRange operands, Boxes boxes,
                  bool isPartial = false, Value accumulator = {});
  /// Leads from `source` through the views of `use`, with their `boxes`.
  Value buildOperand(Value use, Piece source, Boxes boxes);

  const Program &program;
  mlir::OpBuilder builder;
  /// The enclosing loops: their name, their ranges and their variables.
  std::optional<mlir::Location> location;
  llvm::SmallVector<Interval> trips;
  llvm::SmallVector<Value> chunks;

private:
  mlir::AffineExpr getOffset(const MovingBox &part, const MovingBox &in,
                             size_t dim);
  llvm::SmallVector<mlir::OpFoldResult> getOffsets(const MovingBox &part,
                                                   const MovingBox &in);
};

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_CHUNK_TILEBUILDER_H
