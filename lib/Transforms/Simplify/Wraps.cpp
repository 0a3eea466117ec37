//===- Wraps.cpp - Padding that wraps around ------------------------------===//
//
// The first rows of a circular padding are the last of its source, so a chunk
// would need the source from end to end. Here those few rows are collected on
// the side, by a scatter that drops all others. That is a reduction over the
// rows, and so is taken a chunk at a time, as a norm's statistics are:
//
//   concat(y[-1:], y, y[:1]), with y = silu(conv(x))
//     =>  concat(e[1:], y, e[:1]), with e = silu(scatter(conv(x)))
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

namespace {
/// `source`, with its `low` last elements before it along `dim`, and its `high`
/// first ones after it.
struct Wrap {
  static std::optional<Wrap> match(ConcatOp op);

  /// Whether each element of `op` depends only on its own place along `dim`.
  bool isParallel(Operation *op) const;
  /// Whether it is computed from more than inputs, and edges already collected.
  bool readsStep(Value value, DenseSet<Value> &seen) const;
  /// The first `high` and the last `low` elements of `value`.
  Value getEdges(Value value, DenseMap<Value, Value> &known,
                 GraphBuilder &b) const;
  Value collect(Value value, ArrayRef<int64_t> shape, GraphBuilder &b) const;

  Value source;
  int64_t dim, size, low = 0, high = 0;
};
} // namespace

std::optional<Wrap> Wrap::match(ConcatOp op) {
  constexpr int64_t kLeastSizePerEdge = 8;
  OperandRange inputs = op.getInputs();
  auto source = llvm::max_element(
      inputs, [](Value a, Value b) { return sizeOf(a) < sizeOf(b); });
  Wrap wrap{*source, static_cast<int64_t>(op.getDim()),
            shapeOf(*source)[op.getDim()]};
  auto takes = [&](Value part, bool isLast, int64_t &count) {
    auto slice = part.getDefiningOp<SliceOp>();
    count = shapeOf(part)[wrap.dim];
    Shape starts(rankOf(op), 0);
    starts[wrap.dim] = isLast ? wrap.size - count : 0;
    return slice && slice.getInput() == wrap.source &&
           slice.getStarts() == ArrayRef(starts) &&
           llvm::count(slice.getSteps(), 1) == rankOf(op);
  };
  int64_t before = source - inputs.begin(), after = inputs.end() - source - 1;
  if (before > 1 || after > 1 || before + after == 0 ||
      (before && !takes(inputs.front(), /*isLast=*/true, wrap.low)) ||
      (after && !takes(inputs.back(), /*isLast=*/false, wrap.high)) ||
      (wrap.low + wrap.high) * kLeastSizePerEdge > wrap.size)
    return std::nullopt;
  return wrap;
}

bool Wrap::isParallel(Operation *op) const {
  if (!isa_and_nonnull<MapOp, CastOp, BroadcastOp, SliceOp, ConcatOp, PadOp>(
          op))
    return false;
  return llvm::all_of(cast<RuleOpInterface>(op).getRule().reads,
                      [&](const Read &read) {
                        return read.dims.empty() || read.dims[dim].maps.empty();
                      });
}

static bool isBroadcastAlong(Value value, int64_t dim) {
  return rankOf(value) == 0 || shapeOf(value)[dim] == 1;
}

static bool isGiven(Value value) {
  while (auto view = value.getDefiningOp<ViewOpInterface>())
    value = view->getOperand(0);
  return isa<BlockArgument>(value) || value.getDefiningOp<WeightOp>();
}

bool Wrap::readsStep(Value value, DenseSet<Value> &seen) const {
  if (isBroadcastAlong(value, dim) || isGiven(value) ||
      !seen.insert(value).second)
    return false;
  Operation *op = value.getDefiningOp();
  if (!isParallel(op))
    return !isa<ScatterOp>(op);
  return llvm::any_of(op->getOperands(),
                      [&](Value operand) { return readsStep(operand, seen); });
}

Value Wrap::collect(Value value, ArrayRef<int64_t> shape,
                    GraphBuilder &b) const {
  Shape line(shape.size(), 1), rows(shapeOf(value));
  line[dim] = size;
  std::fill(rows.begin() + dim + 1, rows.end(), 1);
  Value row = b.iota(line, dim, b.builder.getI64Type());
  auto number = [&](int64_t n) {
    return b.scalarFor(static_cast<double>(n), row);
  };
  // The last rows count from the end, and those between fall out of range.
  Value isLast = b.map(Function::Ge, {row, number(size - low)});
  Value isFirst = b.map(Function::Lt, {row, number(high)});
  Value place = b.map(Function::Select,
                      {isLast, b.sub(row, number(size)),
                       b.map(Function::Select, {isFirst, row, number(size)})});
  return b.create<ScatterOp>(shape, elementOf(value), Combiner::Replace,
                             b.broadcast(b.scalar(0, elementOf(value)), shape),
                             b.broadcast(place, rows), value, dim);
}

/// Pointwise ops are applied to the edges again. So these are collected as
/// early as can be, from a tensor that is stored in any case.
Value Wrap::getEdges(Value value, DenseMap<Value, Value> &known,
                     GraphBuilder &b) const {
  if (isBroadcastAlong(value, dim))
    return value;
  if (Value edges = known.lookup(value))
    return edges;
  Shape shape(shapeOf(value));
  shape[dim] = low + high;
  Operation *op = value.getDefiningOp();
  Value edges;
  if (isGiven(value)) {
    edges = b.concat(
        {b.narrow(value, dim, 0, high), b.narrow(value, dim, size - low, low)},
        dim);
  } else if (isParallel(op)) {
    auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
      return getEdges(operand, known, b);
    });
    Operation *clone = b.builder.clone(*op);
    clone->setOperands(operands);
    edges = clone->getResult(0);
    edges.setType(typeOf(edges).clone(shape));
  } else {
    edges = collect(value, shape, b);
  }
  return known[value] = edges;
}

/// Of an image that wraps in several dimensions, only the outermost is freed.
static Value collectEdges(ConcatOp op, GraphBuilder &b) {
  std::optional<Wrap> wrap = Wrap::match(op);
  DenseSet<Value> seen;
  if (!wrap || !wrap->readsStep(wrap->source, seen) ||
      llvm::any_of(op->getUsers(), [&](Operation *user) {
        auto outer = dyn_cast<ConcatOp>(user);
        return outer && outer.getDim() < op.getDim();
      }))
    return {};
  DenseMap<Value, Value> known;
  Value edges = wrap->getEdges(wrap->source, known, b);
  return b.concat({b.narrow(edges, wrap->dim, wrap->high, wrap->low),
                   wrap->source, b.narrow(edges, wrap->dim, 0, wrap->high)},
                  wrap->dim);
}

void autochunk::addWrapRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, collectEdges);
}
