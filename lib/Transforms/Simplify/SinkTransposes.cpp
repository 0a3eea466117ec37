//===- SinkTransposes.cpp - One layout for a whole stretch of the graph ---===//
//
// Importers wrap each convolution in transposes, to and from channels-last:
//
//   conv(transpose(relu(transpose(conv(x)))))  =>  conv(relu(conv(x)))
//
// One forward walk rewrites op(transpose(x)) as transpose(op'(x)), so that a
// transpose travels down until the next one cancels it.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// The transpose that gives the operand whose layout `op` should follow: its
/// first largest, unless the program's own input is, whose layout no op chose.
static TransposeOp findLeader(Operation *op) {
  if (isa<MatmulOp>(op))
    return op->getOperand(0).getDefiningOp<TransposeOp>();
  Value leader = op->getOperand(0);
  for (Value operand : op->getOperands())
    if (sizeOf(operand) > sizeOf(leader) ||
        (sizeOf(operand) == sizeOf(leader) && isa<BlockArgument>(leader)))
      leader = operand;
  return leader.getDefiningOp<TransposeOp>();
}

static bool canPermute(Operation *op, ArrayRef<int64_t> permutation) {
  if (auto matmul = dyn_cast<MatmulOp>(op))
    return permutation.back() == std::ssize(permutation) - 1 &&
           llvm::product_of(shapeOf(matmul.getRhs()).drop_back(2)) == 1 &&
           !matmul.getResidual() && !matmul.getGate();
  if (auto pool = dyn_cast<PoolOp>(op)) {
    // A tap's number depends on the order of the window's dimensions.
    SmallVector<int64_t> pooled;
    for (auto [dim, window] : llvm::zip(permutation, pool.getWindow()))
      if (window != 1)
        pooled.push_back(dim);
    return pool.getReducer() != Reducer::ArgMax || llvm::is_sorted(pooled);
  }
  return isa<MapOp, CastOp, SliceOp, ConcatOp, PadOp, ResizeOp, ReduceOp,
             NormOp, SoftmaxOp>(op);
}

static Value sinkThrough(Operation *op, ArrayRef<int64_t> permutation,
                         GraphBuilder &b) {
  SmallVector<int64_t> inverse = invertPermutationVector(permutation);
  SmallVector<Value> operands(op->getOperands());
  for (Value &operand : MutableArrayRef(operands).take_front(
           isa<MatmulOp>(op) ? 1 : operands.size()))
    if (rankOf(operand) != 0)
      operand = b.transpose(operand, inverse);
  Operation *permuted = b.builder.clone(*op);
  permuted->setOperands(operands);
  renumberDims(permuted, inverse);
  Value result = permuted->getResult(0);
  // Statistics are stacked along a further dimension, which stays the first.
  SmallVector<int64_t> order(rankOf(result) - permutation.size(), 0);
  for (int64_t dim : permutation)
    order.push_back(dim + rankOf(result) - std::ssize(permutation));
  result.setType(typeOf(result).clone(
      applyPermutation(shapeOf(result), invertPermutationVector(order))));
  return b.transpose(result, order);
}

/// Reshapes the groups of dimensions in the order in which their outermost
/// members lie in memory. Within a group, some transposing may remain.
static Value sinkThroughReshape(ReshapeOp op, ArrayRef<int64_t> permutation,
                                GraphBuilder &b) {
  ArrayRef<int64_t> from = shapeOf(op.getInput()), to = shapeOf(op);
  SmallVector<ReshapeGroup> groups = getReshapeGroups(from, to);
  auto outermost = [&](ReshapeGroup group) {
    int64_t position = std::ssize(from);
    for (int64_t dim = group.from.begin; dim < group.from.end; ++dim)
      if (from[dim] != 1)
        position = std::min(position, permutation[dim]);
    return position;
  };
  auto liesBefore = [&](ReshapeGroup x, ReshapeGroup y) {
    return outermost(x) < outermost(y);
  };
  // Long rows that the transpose leaves whole are as good a layout as any.
  constexpr int64_t kLongRow = 16;
  bool keepsRows =
      permutation.back() == std::ssize(from) - 1 && from.back() >= kLongRow;
  if (llvm::is_sorted(groups, liesBefore) ||
      (keepsRows && outermost(groups.back()) <
                        outermost(*llvm::max_element(groups, liesBefore))))
    return {};
  llvm::sort(groups, liesBefore);

  // Dimensions of size 1 that lie in no group go first.
  auto ordered = [&](int64_t rank, Interval ReshapeGroup::*side) {
    SmallVector<int64_t> grouped, order;
    for (ReshapeGroup group : groups)
      llvm::append_range(grouped,
                         llvm::seq((group.*side).begin, (group.*side).end));
    for (int64_t dim = 0; dim < rank; ++dim)
      if (!llvm::is_contained(grouped, dim))
        order.push_back(dim);
    llvm::append_range(order, grouped);
    return order;
  };
  SmallVector<int64_t> toOrder = ordered(std::ssize(to), &ReshapeGroup::to);
  Value source = b.transpose(op.getInput(),
                             ordered(std::ssize(from), &ReshapeGroup::from));
  return b.transpose(b.reshape(source, applyPermutation(to, toOrder)),
                     invertPermutationVector(toOrder));
}

void autochunk::sinkTransposes(Block &body) {
  for (Operation &op : llvm::make_early_inc_range(body.without_terminator())) {
    TransposeOp leader = op.getNumOperands() ? findLeader(&op) : nullptr;
    if (!leader)
      continue;
    OpBuilder builder(&op);
    GraphBuilder b(builder, op.getLoc());
    ArrayRef<int64_t> permutation = leader.getPermutation();
    Value replacement;
    if (auto transpose = dyn_cast<TransposeOp>(op))
      replacement = b.transpose(leader, transpose.getPermutation());
    else if (auto reshape = dyn_cast<ReshapeOp>(op))
      replacement = sinkThroughReshape(reshape, permutation, b);
    else if (canPermute(&op, permutation))
      replacement = sinkThrough(&op, permutation, b);
    if (replacement) {
      op.getResult(0).replaceAllUsesWith(replacement);
      op.erase();
    }
  }
}
