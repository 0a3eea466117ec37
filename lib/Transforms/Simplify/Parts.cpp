//===- Parts.cpp - Computing the parts of a tensor one by one -------------===//
//
//   y = matmul(x, w)                       a = matmul(slice(x), w)
//   a, b = slices of y's rows        =>    b = matmul(slice(x), w)
//
// Where only disjoint parts of a tensor are used, each is computed from parts
// of the operands, just before its use, and so on up the graph. Each can then
// have loops of its own: a sample of a batch, the text and the image that
// attend together, or the projections for some of attention's heads.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

namespace {
struct Part {
  Interval range;
  /// The slices that read it, and the earliest of them.
  SmallVector<SliceOp> slices;
  Operation *first;
};
} // namespace

/// The parts along `dim`, the smallest first. None unless they are disjoint.
static SmallVector<Part> findParts(Operation *op, int64_t dim) {
  SmallVector<Part> parts;
  for (Operation *user : op->getUsers()) {
    auto slice = cast<SliceOp>(user);
    int64_t start = slice.getStarts()[dim];
    Interval range{start, start + shapeOf(slice)[dim]};
    Part *part = llvm::find_if(parts, [&](const Part &other) {
      return other.range.begin < range.end && range.begin < other.range.end;
    });
    if (part == parts.end())
      part = &parts.emplace_back(Part{range, {}, user});
    if (slice.getSteps()[dim] != 1 || part->range != range)
      return {};
    part->slices.push_back(slice);
    if (user->isBeforeInBlock(part->first))
      part->first = user;
  }
  llvm::sort(parts, [](const Part &a, const Part &b) {
    return std::pair(a.range.size(), a.range.begin) <
           std::pair(b.range.size(), b.range.begin);
  });
  return parts;
}

static Box getLoops(const Rule &rule, int64_t dim, Interval range) {
  Box loops = rule.wholeLoops();
  loops[dim] = range;
  return loops;
}

/// Whether a part of `op` along `dim` is the same op on parts of its operands.
static bool isUniformAlong(RuleOpInterface op, int64_t dim) {
  // A product of few rows is bound by its launch.
  constexpr int64_t kLeastRows = 64;
  Value result = op->getResult(0);
  bool isParallel = llvm::all_of(op.getRule().reads, [&](const Read &read) {
    return llvm::all_of(read.dims, [&](const Access &access) {
      return access.loop != dim || access.maps.empty();
    });
  });
  return TypeSwitch<Operation *, bool>(op)
      .Case<MapOp, CastOp, TransposeOp, BroadcastOp, ConcatOp, PadOp, GatherOp,
            ResizeOp, PoolOp, ReduceOp, ScanOp, ArgsortOp, RoutedMatmulOp>(
          [&](auto) { return isParallel; })
      .Case([](ReshapeOp) { return true; })
      .Case([&](ConvOp) { return dim == 0; })
      .Case([&](MatmulOp) {
        return dim + 1 < rankOf(result) ||
               sizeOf(result) >= kLeastRows * shapeOf(result).back();
      })
      .Case([&](AttentionOp attention) {
        return !attention.getCausal() || dim != rankOf(result) - 3;
      })
      .Default(false);
}

/// Whether `op` computes no more than that part.
static bool isExact(RuleOpInterface op, int64_t dim, Interval range) {
  Rule rule = op.getRule();
  Box loops = getLoops(rule, dim, range);
  return rule.cover(loops) == loops &&
         (!isa<ReshapeOp>(*op) ||
          volume(rule.needed(0, loops)) == volume(loops));
}

static Value compute(RuleOpInterface op, int64_t dim, Interval range,
                     GraphBuilder &b) {
  Rule rule = op.getRule();
  Box loops = getLoops(rule, dim, range);
  SmallVector<Value> operands = op->getOperands();
  for (auto [number, operand] : llvm::enumerate(operands))
    for (auto [along, part, all] :
         llvm::enumerate(rule.needed(number, loops),
                         rule.needed(number, rule.wholeLoops())))
      if (part != all)
        operand = b.narrow(operand, static_cast<int64_t>(along), part.begin,
                           part.size());
  Operation *clone = b.builder.cloneWithoutRegions(*op);
  clone->setOperands(operands);
  Value result = clone->getResult(0);
  result.setType(typeOf(result).clone(
      sizesOf(ArrayRef(loops).take_front(rule.resultRank))));
  return result;
}

static LogicalResult computeInParts(SliceOp reader, PatternRewriter &rewriter) {
  auto op = reader.getInput().getDefiningOp<RuleOpInterface>();
  if (!op || !llvm::all_of(op->getUsers(), llvm::IsaPred<SliceOp>))
    return failure();
  for (int64_t dim : llvm::seq(rankOf(op->getResult(0)))) {
    SmallVector<Part> parts = findParts(op, dim);
    if (parts.size() < 2 || !isUniformAlong(op, dim) ||
        !llvm::all_of(parts, [&](const Part &part) {
          return isExact(op, dim, part.range);
        }))
      continue;
    // Those of an attention's queries stay together, as they share its keys.
    bool stays = isa<AttentionOp>(*op) && dim == rankOf(reader) - 3;
    for (const Part &part : parts) {
      rewriter.setInsertionPoint(stays ? op : part.first);
      GraphBuilder b(rewriter, op.getLoc());
      Value result = compute(op, dim, part.range, b);
      for (SliceOp slice : part.slices) {
        Shape starts(slice.getStarts());
        starts[dim] = 0;
        rewriter.setInsertionPoint(slice);
        rewriter.replaceOp(
            slice, b.slice(result, starts, shapeOf(slice), slice.getSteps()));
      }
    }
    rewriter.eraseOp(op);
    return success();
  }
  return failure();
}

void autochunk::addPartRewrites(RewritePatternSet &patterns) {
  patterns.add(computeInParts);
}

Value autochunk::attendByHalves(AttentionOp op, GraphBuilder &b) {
  int64_t dim = rankOf(op) - 2, heads = shapeOf(op)[dim],
          keyHeads = shapeOf(op.getKey())[dim];
  // The second half runs beside the first one's result, so it is the smaller.
  int64_t middle = heads - heads / keyHeads * (keyHeads / 2);
  return b.concat(
      {compute(op, dim, {0, middle}, b), compute(op, dim, {middle, heads}, b)},
      dim);
}

void autochunk::computeEachSample(Block &body) {
  Operation *exit = body.getTerminator();
  OpBuilder builder(exit);
  GraphBuilder b(builder, exit->getLoc());
  int64_t results = exit->getNumOperands(),
          batch = shapeOf(exit->getOperand(0)).front();
  // The samples are returned for now, or they would be joined at once.
  SmallVector<Value> samples;
  for (int64_t sample : llvm::seq(batch))
    for (Value result : exit->getOperands())
      samples.push_back(b.narrow(result, 0, sample, 1));
  exit->setOperands(samples);
  rewrite(body, addPartRewrites);

  SmallVector<SmallVector<Value>> parts(results);
  for (auto [number, part] : llvm::enumerate(exit->getOperands()))
    parts[number % results].push_back(part);
  exit->setOperands(llvm::map_to_vector(
      parts, [&](ArrayRef<Value> ofResult) { return b.concat(ofResult, 0); }));
}
