//===- Lines.cpp - Scans, selections and scatters that can be chunked -----===//
//
// A scan or a selection needs the whole of a line. So a long line is cut into
// runs, which are independent, and what they give is combined afterwards:
//
//   top k of [n]  =>  top k of each of [runs, n / runs], then of [runs * k]
//
// The search sees only a reshape, whose runs it can chunk like any dimension.
// A GPU also gains the parallelism that a few long lines lack.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

#include "autochunk/Runtime/Library/Lines.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

static Shape resized(Value value, int64_t dim, int64_t size) {
  Shape shape(shapeOf(value));
  shape[dim] = size;
  return shape;
}

/// The `dims` of a gather that picks along `dim` alone.
static Shape getDimsAlong(Value input, int64_t dim) {
  Shape dims = llvm::to_vector<5>(llvm::seq(rankOf(input)));
  dims[dim] = -1;
  return dims;
}

/// Reads `input` at `positions` along `dim`, which are in range.
static Value takeAlong(Value input, int64_t dim, Value positions,
                       GraphBuilder &b) {
  return b.create<GatherOp>(shapeOf(positions), elementOf(input), input,
                            positions, getDimsAlong(input, dim),
                            /*clamped=*/true,
                            /*windows=*/nullptr);
}

static Value combine(Combiner combiner, Value old, Value next,
                     GraphBuilder &b) {
  using enum Function;
  switch (combiner) {
  case Combiner::Replace:
    return next;
  case Combiner::Sum:
    return b.add(old, next);
  case Combiner::Product:
    return b.mul(old, next);
  case Combiner::Max:
    return b.map(Max, {old, next});
  case Combiner::Min:
    return b.map(Min, {old, next});
  case Combiner::LogAddExp:
    break;
  }
  // Equal infinities have no difference.
  Value gap = b.map(Select, {b.map(Eq, {old, next}), b.scalarFor(0, next),
                             b.map(Abs, b.sub(old, next))});
  Value most = b.map(Max, {old, next});
  return b.add(most, b.map(Log1p, b.map(Exp, b.map(Neg, gap))));
}

//===----------------------------------------------------------------------===//
// Runs
//===----------------------------------------------------------------------===//

namespace {
/// The dimension `dim` as `count` runs of `length`, padded at its end.
struct Runs {
  /// Each run leaves `kept` elements, and all of those should be about as large
  /// as one run. Nothing if there would be too few.
  static std::optional<Runs> of(Value input, int64_t dim, int64_t kept);

  Value split(Value input, Value fill, GraphBuilder &b) const;
  Value join(Value runs, GraphBuilder &b) const;

  int64_t dim, count, length;
};
} // namespace

/// Other lines are short, or so many that they mostly make chunks enough.
static bool hasFewLongLines(Value input, int64_t dim) {
  constexpr int64_t kLongLine = 2048, kLargeTensor = 1 << 16;
  int64_t size = shapeOf(input)[dim];
  return size >= kLongLine && sizeOf(input) >= kLargeTensor &&
         sizeOf(input) / size <= size;
}

std::optional<Runs> Runs::of(Value input, int64_t dim, int64_t kept) {
  constexpr int64_t kLeastRuns = 4, kAlignment = 8;
  int64_t size = shapeOf(input)[dim];
  auto ideal = static_cast<int64_t>(
      std::sqrt(static_cast<double>(size) / static_cast<double>(4 * kept)));
  if (ideal < kLeastRuns)
    return std::nullopt;
  // Padding costs a copy, and ragged runs slow the products that make them.
  for (int64_t alignment : {kAlignment, int64_t{1}})
    for (int64_t count = ideal * 3 / 2; count >= ideal / 2; --count)
      if (size % (count * alignment) == 0)
        return Runs{dim, count, size / count};
  int64_t length = rt::roundUp(size / ideal, kAlignment);
  return Runs{dim, rt::ceilDiv(size, length), length};
}

Value Runs::split(Value input, Value fill, GraphBuilder &b) const {
  Shape none(rankOf(input), 0), after = none;
  after[dim] = count * length - shapeOf(input)[dim];
  Shape shape = resized(input, dim, length);
  shape.insert(shape.begin() + dim, count);
  return b.reshape(b.pad(input, none, after, PadMode::Constant, fill), shape);
}

Value Runs::join(Value runs, GraphBuilder &b) const {
  Shape shape = resized(runs, dim + 1, count * shapeOf(runs)[dim + 1]);
  shape.erase(shape.begin() + dim);
  return b.reshape(runs, shape);
}

/// Each run is scanned alone, and then combined with the total of those before.
Value autochunk::scanInRuns(ScanOp op, GraphBuilder &b) {
  auto dim = static_cast<int64_t>(op.getDim());
  std::optional<Runs> runs = Runs::of(op.getInput(), dim, 1);
  if (!runs)
    return {};
  auto scan = [&](Value input, int64_t along) {
    return b.create<ScanOp>(shapeOf(input), elementOf(input), op.getCombiner(),
                            input, along);
  };
  Value wide = b.cast(op.getInput(), computeType(elementOf(op)));
  Value within = scan(runs->split(wide, {}, b), dim + 1);
  Value totals = scan(b.narrow(within, dim + 1, runs->length - 1, 1), dim);
  Shape none(rankOf(totals), 0), before = none;
  before[dim] = 1;
  Value earlier = b.narrow(b.pad(totals, before, none), dim, 0, runs->count);
  Value number = b.iota(shapeOf(earlier), dim, b.builder.getI64Type());
  Value isFirst = b.map(Function::Eq, {number, b.scalarFor(0, number)});
  Value combined = combine(op.getCombiner(), earlier, within, b);
  Value whole =
      runs->join(b.map(Function::Select, {isFirst, within, combined}), b);
  return b.cast(b.narrow(whole, dim, 0, shapeOf(op)[dim]), elementOf(op));
}

bool autochunk::canScanInRuns(ScanOp op) {
  return Runs::of(op.getInput(), op.getDim(), 1).has_value();
}

static Value scanLongLines(ScanOp op, GraphBuilder &b) {
  // Counts along the tokens feed masks, whose chunks would be whole runs.
  constexpr int64_t kMostCounts = 1 << 22;
  if (!hasFewLongLines(op.getInput(), op.getDim()) ||
      (!isa<FloatType>(elementOf(op)) && sizeOf(op) <= kMostCounts))
    return {};
  return scanInRuns(op, b);
}

/// The number that loses to all others. A tie goes to the earlier one.
static Value getLoser(Type element, bool wantsLargest, bool nanWins,
                      GraphBuilder &b) {
  if (isa<FloatType>(element)) {
    double largest = nanWins ? INFINITY : NAN;
    return b.scalar(wantsLargest ? -INFINITY : largest, element);
  }
  unsigned width = element.getIntOrFloatBitWidth();
  bool isSigned = !element.isUnsignedInteger() && width > 1;
  APInt most =
      isSigned ? APInt::getSignedMaxValue(width) : APInt::getMaxValue(width);
  return b.constant(DenseElementsAttr::get(RankedTensorType::get({}, element),
                                           wantsLargest ? ~most : most));
}

/// `select` gives the positions of the winners along a dimension. Those of each
/// run compete again. Returns their values and their positions.
static std::pair<Value, Value>
holdTwoRounds(Value input, Runs runs, Value loser,
              function_ref<Value(Value, int64_t)> select, GraphBuilder &b) {
  int64_t dim = runs.dim;
  Value split = runs.split(input, loser, b), local = select(split, dim + 1);
  // A gather would be fused into a second reduction, which needs all the runs.
  auto finder = local.getDefiningOp<ReduceOp>();
  Reducer extreme = finder && finder.getReducer() == Reducer::ArgMax
                        ? Reducer::Max
                        : Reducer::Min;
  Value values = runs.join(finder ? b.reduce(extreme, split, dim + 1)
                                  : takeAlong(split, dim + 1, local, b),
                           b);
  Value winners = select(values, dim);
  Value kept = b.scalarFor(static_cast<double>(shapeOf(local)[dim + 1]), local);
  Value start = b.mul(b.div(winners, kept),
                      b.scalarFor(static_cast<double>(runs.length), local));
  return {takeAlong(values, dim, winners, b),
          b.add(start, takeAlong(runs.join(local, b), dim, winners, b))};
}

/// Gathers of the winners' values take them from the runs too, and not from the
/// whole line.
static Value selectInRuns(Operation *op, int64_t dim, bool wantsLargest,
                          function_ref<Value(Value, int64_t)> select,
                          GraphBuilder &b) {
  Value input = op->getOperand(0), result = op->getResult(0);
  if (!hasFewLongLines(input, dim))
    return {};
  std::optional<Runs> runs = Runs::of(input, dim, shapeOf(result)[dim]);
  if (!runs)
    return {};
  Value loser = getLoser(elementOf(input), wantsLargest, isa<ReduceOp>(op), b);
  auto [values, positions] = holdTwoRounds(input, *runs, loser, select, b);
  for (Operation *user : result.getUsers())
    if (auto gather = dyn_cast<GatherOp>(user);
        gather && gather.getInput() == input &&
        gather.getDims() == ArrayRef(getDimsAlong(input, dim)) &&
        gather.getType() == values.getType())
      gather.replaceAllUsesWith(values);
  return positions;
}

static Value sortInRuns(ArgsortOp op, GraphBuilder &b) {
  auto dim = static_cast<int64_t>(op.getDim());
  auto select = [&](Value input, int64_t along) {
    return b.create<ArgsortOp>(resized(input, along, shapeOf(op)[dim]),
                               elementOf(op), input, along, op.getDescending());
  };
  return selectInRuns(op, dim, op.getDescending(), select, b);
}

static Value findInRuns(ReduceOp op, GraphBuilder &b) {
  Reducer reducer = op.getReducer();
  if (reducer != Reducer::ArgMax && reducer != Reducer::ArgMin)
    return {};
  auto select = [&](Value input, int64_t along) {
    return b.reduce(reducer, input, along);
  };
  return selectInRuns(op, op.getDims().front(), reducer == Reducer::ArgMax,
                      select, b);
}

void autochunk::cutLongLines(Block &body) {
  for (Operation &op : body) {
    OpBuilder builder(&op);
    GraphBuilder b(builder, op.getLoc());
    if (Value cut = TypeSwitch<Operation *, Value>(&op)
                        .Case([&](ScanOp op) { return scanLongLines(op, b); })
                        .Case([&](ArgsortOp op) { return sortInRuns(op, b); })
                        .Case([&](ReduceOp op) { return findInRuns(op, b); })
                        .Default(Value()))
      op.getResult(0).replaceAllUsesWith(cut);
  }
}

//===----------------------------------------------------------------------===//
// Doing less
//===----------------------------------------------------------------------===//

/// A sort of which only the first few positions are read finds just those.
static Value sortOnlyFirst(SliceOp op, GraphBuilder &b) {
  constexpr int64_t kShortLine = 32;
  auto sort = op.getInput().getDefiningOp<ArgsortOp>();
  if (!sort || !sort->hasOneUse())
    return {};
  auto dim = static_cast<int64_t>(sort.getDim());
  int64_t count = op.getStarts()[dim] + shapeOf(op)[dim];
  if (op.getSteps()[dim] != 1 || count > rt::ArgsortProblem::kMaxCount ||
      shapeOf(sort)[dim] < std::max(2 * count, kShortLine))
    return {};
  Value first = b.create<ArgsortOp>(resized(sort, dim, count), elementOf(sort),
                                    sort.getInput(), dim, sort.getDescending());
  return b.slice(first, op.getStarts(), shapeOf(op), op.getSteps());
}

/// One update to a line, as in the gradient of a loss, is a comparison, which a
/// kernel can fuse.
static Value scatterByComparing(ScatterOp op, GraphBuilder &b) {
  auto dim = static_cast<int64_t>(op.getDim());
  if (shapeOf(op.getUpdates())[dim] != 1)
    return {};
  Value index = op.getIndices(), old = op.getInput(), next = op.getUpdates();
  Shape line(rankOf(op), 1);
  line[dim] = shapeOf(op)[dim];
  Value isNegative = b.map(Function::Lt, {index, b.scalarFor(0, index)});
  Value fromEnd =
      b.add(index, b.scalarFor(static_cast<double>(line[dim]), index));
  index = b.map(Function::Select, {isNegative, fromEnd, index});
  Value isHit =
      b.map(Function::Eq, {b.iota(line, dim, elementOf(index)), index});
  next = combine(op.getCombiner(), old, next, b);
  return mapLike(op, Function::Select, {isHit, next, old}, b);
}

/// Indices that are the same along a row are stored once for it.
static Value scatterRows(ScatterOp op, GraphBuilder &b) {
  auto broadcast = op.getIndices().getDefiningOp<BroadcastOp>();
  if (!broadcast)
    return {};
  Value source = b.expandTo(broadcast.getInput(), rankOf(op));
  Shape shape(shapeOf(broadcast));
  std::fill(shape.begin() + op.getDim() + 1, shape.end(), 1);
  if (llvm::product_of(shape) == sizeOf(broadcast) ||
      llvm::product_of(shapeOf(source).drop_front(op.getDim() + 1)) != 1)
    return {};
  return b.create<ScatterOp>(shapeOf(op), elementOf(op), op.getCombiner(),
                             op.getInput(), b.broadcast(source, shape),
                             op.getUpdates(), op.getDim(), op.getInOrder());
}

void autochunk::addLineRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, sortOnlyFirst);
  addRewrite(patterns, scatterByComparing);
  addRewrite(patterns, scatterRows);
}
