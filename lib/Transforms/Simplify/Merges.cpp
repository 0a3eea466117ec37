//===- Merges.cpp - Keeping apart the dimensions that a reshape merges ----===//
//
// A chunk of merged rows is a box of their source only if it holds whole runs
// of the inner dimensions. So two long sequences that are flattened for a loss
// would make just two chunks. Here the work is done before the merge instead:
//
//   reduce(exp(reshape(x: [2, 1024, 8000]): [2048, 8000]))
//     =>  reshape(reduce(exp(x)): [2, 1024, 1])
//
// That is done only if the merged dimension can be followed to its end. Where
// an op needs it as one, as attention does its tokens, it may as well merge
// early, and be chunked freely from there on.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

#include "autochunk/Runtime/Library/Matmul.h"
#include "llvm/ADT/MapVector.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

namespace {
/// A dimension of a reshape's result, and the parts of the source in it.
struct Merge {
  int64_t dim;
  Shape factors;
};
} // namespace

/// The outermost merge whose chunks would be few and large.
static std::optional<Merge> findCoarseMerge(ArrayRef<int64_t> from,
                                            ArrayRef<int64_t> to) {
  // The features of attention's heads are not worth keeping apart.
  constexpr int64_t kLeastRun = 64, kLeastFeatures = 257, kRunPerChunk = 4;
  for (auto [source, result] : getReshapeGroups(from, to)) {
    int64_t next = source.begin, unused = 1;
    for (int64_t dim = result.begin; dim < result.end; ++dim) {
      Merge merge{dim, {}};
      for (int64_t missing = to[dim]; missing > 1;) {
        while (unused == 1)
          unused = from[next++];
        int64_t factor = merge.factors.emplace_back(std::min(unused, missing));
        if (std::max(unused, missing) % factor != 0)
          return std::nullopt;
        unused /= factor;
        missing /= factor;
      }
      int64_t chunks = merge.factors.empty() ? 1 : merge.factors.front();
      int64_t run = to[dim] / chunks;
      bool isFeatures = dim > 0 && dim + 1 == std::ssize(to);
      if (run >= (isFeatures ? kLeastFeatures : kLeastRun) &&
          run > kRunPerChunk * chunks)
        return merge;
    }
  }
  return std::nullopt;
}

/// `values`, with `parts` in place of the one at `dim`.
static Shape replaceAt(ArrayRef<int64_t> values, int64_t dim,
                       ArrayRef<int64_t> parts) {
  Shape result(values.take_front(dim));
  llvm::append_range(result, parts);
  llvm::append_range(result, values.drop_front(dim + 1));
  return result;
}

/// Whether `op` sums over the rows of two matrices, as they lie in memory.
static bool isContraction(MatmulOp op) {
  return rankOf(op) == 2 && !op.getBias() && !op.getGate() &&
         op.getActivation() == Activation::None &&
         op.getLhs().getDefiningOp<TransposeOp>() &&
         !op.getRhs().getDefiningOp<TransposeOp>();
}

namespace {
/// All that one use of a merge leads to.
class MergedRegion {
public:
  explicit MergedRegion(Shape factors)
      : factors(std::move(factors)), added(std::ssize(this->factors) - 1) {}

  /// Returns false if some op needs the dimension `dim` of `use` as one.
  bool explore(OpOperand &use, int64_t dim);
  void rewrite();

private:
  std::optional<int64_t> follow(OpOperand &use, int64_t dim) const;
  bool mayEndAt(OpOperand &use, int64_t dim, int64_t largest) const;

  Shape splitShape(ArrayRef<int64_t> shape, int64_t dim) const;
  Value split(Value value, int64_t dim, GraphBuilder &b) const;
  Value buildContraction(MatmulOp op, GraphBuilder &b) const;
  Value buildSplit(Operation *op, int64_t loop, GraphBuilder &b) const;

  Shape factors;
  int64_t added;
  /// The loop of each op that runs along the merged dimension.
  llvm::MapVector<Operation *, int64_t> loops;
};
} // namespace

/// The loop of the user that runs along `dim`, if it could be several.
std::optional<int64_t> MergedRegion::follow(OpOperand &use, int64_t dim) const {
  constexpr int64_t kMaxMatmulRank = std::size(rt::MatmulProblem{}.lhsStrides);
  Operation *op = use.getOwner();
  if (!isa<MapOp, CastOp, ViewOpInterface, ConcatOp, PadOp, GatherOp, ReduceOp,
           MatmulOp, RoutedMatmulOp, AttentionOp, ScanOp, ArgsortOp, ScatterOp,
           FftOp>(op) ||
      std::max(rankOf(op->getResult(0)), rankOf(use.get())) + added > kMaxRank)
    return std::nullopt;
  Rule rule = cast<RuleOpInterface>(op).getRule();
  const Access &access = rule.reads[use.getOperandNumber()].dims[dim];
  int loop = access.loop;
  if (loop == Access::kNoLoop || !access.maps.empty() ||
      rule.loops[loop] != Loop{shapeOf(use.get())[dim]})
    return std::nullopt;
  if (auto matmul = dyn_cast<MatmulOp>(op))
    if (rule.reduces(loop) ? !isContraction(matmul)
                           : loop + 1 == rankOf(matmul) ||
                                 rankOf(matmul) + added > kMaxMatmulRank)
      return std::nullopt;
  if ((isa<ScatterOp>(op) && rule.reduces(loop)) ||
      (isa<RoutedMatmulOp>(op) && use.getOperandNumber() == 1) ||
      (isa<AttentionOp>(op) && loop + 3 >= rankOf(use.get())))
    return std::nullopt;
  // A gather may follow part of a larger dimension, or the same one twice.
  if (auto gather = dyn_cast<GatherOp>(op)) {
    const int64_t *followed = llvm::find(gather.getDims(), loop);
    if (followed != gather.getDims().end() &&
        (llvm::count(gather.getDims(), loop) > 1 ||
         shapeOf(gather.getInput())[followed - gather.getDims().begin()] !=
             rule.loops[loop].extent))
      return std::nullopt;
  }
  return loop;
}

/// Whether it does no harm that the dimension is merged for `use`.
bool MergedRegion::mayEndAt(OpOperand &use, int64_t dim,
                            int64_t largest) const {
  constexpr int64_t kSmallShare = 16;
  Operation *op = use.getOwner();
  if (op->hasTrait<OpTrait::IsTerminator>() ||
      sizeOf(use.get()) * kSmallShare <= largest)
    return true;
  return isa<ReshapeOp>(op) &&
         !findCoarseMerge(splitShape(shapeOf(use.get()), dim),
                          shapeOf(op->getResult(0)));
}

bool MergedRegion::explore(OpOperand &first, int64_t firstDim) {
  using Use = std::pair<OpOperand *, int64_t>;
  SmallVector<Use> pending = {{&first, firstDim}}, ends;
  int64_t largest = 0;
  while (!pending.empty()) {
    auto [use, dim] = pending.pop_back_val();
    largest = std::max(largest, sizeOf(use->get()));
    Operation *op = use->getOwner();
    std::optional<int64_t> loop = follow(*use, dim);
    if (!loop && isa<AttentionOp, ConvOp>(op))
      return false;
    if (!loop) {
      ends.emplace_back(use, dim);
      continue;
    }
    if (loops.try_emplace(op, *loop).second && *loop < rankOf(op->getResult(0)))
      for (OpOperand &next : op->getUses())
        pending.emplace_back(&next, *loop);
  }
  return !loops.empty() && llvm::all_of(ends, [&](Use end) {
    return mayEndAt(*end.first, end.second, largest);
  });
}

//===----------------------------------------------------------------------===//
// Rewriting
//===----------------------------------------------------------------------===//

/// A dimension that is broadcast or reduced becomes several of size 1.
Shape MergedRegion::splitShape(ArrayRef<int64_t> shape, int64_t dim) const {
  return replaceAt(shape, dim,
                   shape[dim] == 1 ? Shape(factors.size(), 1) : factors);
}

Value MergedRegion::split(Value value, int64_t dim, GraphBuilder &b) const {
  return rankOf(value) == 0 ? value
                            : b.reshape(value, splitShape(shapeOf(value), dim));
}

/// The order of the views is that in which they cancel those before them.
Value MergedRegion::buildContraction(MatmulOp op, GraphBuilder &b) const {
  Shape rowsFirst = llvm::to_vector<5>(llvm::seq<int64_t>(1, added + 2));
  rowsFirst.push_back(0);
  Value lhs = op.getLhs().getDefiningOp<TransposeOp>()
                  ? split(b.transpose(op.getLhs(), {1, 0}), 0, b)
                  : b.transpose(split(op.getLhs(), 1, b), rowsFirst);
  return b.create<ContractOp>(shapeOf(op), elementOf(op), lhs,
                              split(op.getRhs(), 0, b), op.getResidual());
}

Value MergedRegion::buildSplit(Operation *op, int64_t loop,
                               GraphBuilder &b) const {
  Rule rule = cast<RuleOpInterface>(op).getRule();
  auto matmul = dyn_cast<MatmulOp>(op);
  if (matmul && rule.reduces(loop))
    return buildContraction(matmul, b);
  auto findDim = [&](const Read &read) -> int64_t {
    const Access *found = llvm::find(read.dims, Access::parallel(loop));
    return found == read.dims.end() ? -1 : found - read.dims.begin();
  };
  int64_t firstDim = findDim(rule.reads.front()), resultDim = loop;
  if (rule.reduces(loop))
    resultDim = firstDim + rule.resultRank - rankOf(op->getOperand(0));

  SmallVector<Value> operands;
  for (auto [operand, read] : llvm::zip(op->getOperands(), rule.reads)) {
    int64_t dim = findDim(read);
    bool isTable =
        (isa<GatherOp>(op) && read.operand == 0) || isa<RoutedMatmulOp>(op);
    if (dim >= 0) {
      operands.push_back(split(operand, dim, b));
    } else if (isTable || rankOf(operand) != rule.resultRank) {
      operands.push_back(operand);
    } else {
      // It is broadcast along the loop. So is a matrix that all rows share.
      Shape shape(shapeOf(operand));
      shape.insert(shape.begin() + loop, added, 1);
      operands.push_back(b.reshape(operand, shape));
    }
  }
  Operation *clone = b.builder.clone(*op);
  clone->setOperands(operands);
  // A gather's attribute speaks of its result, and any other's of its input.
  bool isGather = isa<GatherOp>(op);
  int64_t dim = isGather || firstDim < 0 ? loop : firstDim;
  Shape origins = llvm::to_vector<5>(
      llvm::seq(rankOf(isGather ? op->getResult(0) : op->getOperand(0))));
  if (dim < std::ssize(origins))
    renumberDims(clone, replaceAt(origins, dim, Shape(factors.size(), dim)));
  Value result = clone->getResult(0);
  result.setType(typeOf(result).clone(splitShape(shapeOf(result), resultDim)));
  return b.reshape(result, shapeOf(op->getResult(0)));
}

void MergedRegion::rewrite() {
  auto ops = loops.takeVector();
  llvm::sort(ops,
             [](auto x, auto y) { return x.first->isBeforeInBlock(y.first); });
  for (auto [op, loop] : ops) {
    OpBuilder builder(op);
    GraphBuilder b(builder, op->getLoc());
    op->getResult(0).replaceAllUsesWith(buildSplit(op, loop, b));
    op->erase();
  }
}

void autochunk::postponeMerges(Block &body) {
  for (Operation &op : body) {
    auto reshape = dyn_cast<ReshapeOp>(op);
    if (!reshape)
      continue;
    // An earlier merge may have come down to here.
    Value source = reshape.getInput();
    while (auto earlier = source.getDefiningOp<ReshapeOp>())
      source = earlier.getInput();
    reshape.getInputMutable().assign(source);
    std::optional<Merge> merge =
        findCoarseMerge(shapeOf(source), shapeOf(reshape));
    // A rewrite removes some of the uses, and so starts the search again.
    for (auto use = reshape->use_begin(); merge && use != reshape->use_end();) {
      MergedRegion region(merge->factors);
      if (use->getOwner()->use_empty() || !region.explore(*use, merge->dim)) {
        ++use;
        continue;
      }
      region.rewrite();
      use = reshape->use_begin();
    }
  }
}
