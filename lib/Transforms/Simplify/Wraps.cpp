//===- Wraps.cpp - Circular padding and rolls -----------------------------===//
//
// The first rows of a circular padding are the last of its source, so a chunk
// would need the source from end to end. There are two ways out.
//
// Most ops commute with a shift. So the source is itself computed for a few
// rows past its ends, of which the padding is then a slice. That moves all the
// wrapping up to the input, as a person would:
//
//   conv(wrap(relu(conv(wrap(x, 1))), 1))  =>  conv(relu(conv(wrap(x, 2))))
//
// Where it can move no further, the few rows are collected on the side, by a
// scatter that drops all others. That is a reduction over the rows, and so is
// taken a chunk at a time, as a norm's statistics are:
//
//   concat(y[-1:], y, y[:1]), with y = silu(resize(x))
//     =>  concat(e[1:], y, e[:1]), with e = silu(scatter(resize(x)))
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// A dimension grows by at most one part in so many.
constexpr int64_t kLeastSizePerEdge = 4;

namespace {
/// The `box` of `source`, which passes an end of `dim` and goes on at the
/// other.
struct Wrap {
  static std::optional<Wrap> match(Operation *op);

  Value source;
  int64_t dim;
  Box box;
};
} // namespace

std::optional<Wrap> Wrap::match(Operation *op) {
  auto concat = dyn_cast<ConcatOp>(op);
  if (!concat || sizeOf(concat) == 0)
    return std::nullopt;
  auto trace = [](Value part) -> std::pair<Value, Shape> {
    auto slice = part.getDefiningOp<SliceOp>();
    if (slice && llvm::count(slice.getSteps(), 1) == rankOf(part))
      return {slice.getInput(), Shape(slice.getStarts())};
    return {part, Shape(rankOf(part), 0)};
  };
  auto dim = static_cast<int64_t>(concat.getDim());
  auto [source, starts] = trace(concat.getInputs().front());
  int64_t size = shapeOf(source)[dim];
  Shape next = starts;
  for (Value part : concat.getInputs()) {
    if (trace(part) != std::pair(source, next))
      return std::nullopt;
    next[dim] = (next[dim] + shapeOf(part)[dim]) % size;
  }
  starts[dim] -= 2 * starts[dim] > size ? size : 0;
  Wrap wrap{source, dim, {}};
  for (auto [start, length] : llvm::zip(starts, shapeOf(concat)))
    wrap.box.push_back({start, start + length});
  auto [begin, end] = wrap.box[dim];
  int64_t edges = std::max(end, size) - std::min<int64_t>(begin, 0) - size;
  if (edges == 0 || edges * kLeastSizePerEdge > size)
    return std::nullopt;
  return wrap;
}

std::optional<int64_t> autochunk::findWrappedDim(Operation *op) {
  std::optional<Wrap> wrap = Wrap::match(op);
  return wrap ? std::optional(wrap->dim) : std::nullopt;
}

//===----------------------------------------------------------------------===//
// Computing past the ends
//===----------------------------------------------------------------------===//

namespace {
/// Along each dimension, a tensor is the start of an endless, periodic one. A
/// box of that may lie partly outside the tensor.
class Extender {
public:
  explicit Extender(Block &body) : body(body) {}

  void run();

private:
  struct Extension {
    std::optional<Wrap> wrap;
    /// Zero for a dimension along which the op cannot compute any further.
    Shape periods;
    /// What its users read, and what it computes of that.
    Box wanted, box;
    Value value;
  };

  int64_t getPeriod(Value value, int64_t dim) const;
  int64_t findPeriod(Operation *op, const Rule &rule, int64_t loop) const;
  void findPeriods(RuleOpInterface op);
  SmallVector<std::pair<Value, Box>> getReads(RuleOpInterface op) const;
  void chooseBox(RuleOpInterface op);
  Value take(Value value, ArrayRef<Interval> box, GraphBuilder &b) const;
  void build(RuleOpInterface op);

  Block &body;
  DenseMap<Operation *, Extension> extensions;
};
} // namespace

int64_t Extender::getPeriod(Value value, int64_t dim) const {
  auto found = extensions.find(value.getDefiningOp());
  int64_t period = found == extensions.end() ? 0 : found->second.periods[dim];
  return period ? period : shapeOf(value)[dim];
}

/// The rule tells whether the op commutes with a shift, unless it also asks
/// where it is.
int64_t Extender::findPeriod(Operation *op, const Rule &rule,
                             int64_t loop) const {
  auto resize = dyn_cast<ResizeOp>(op);
  auto attention = dyn_cast<AttentionOp>(op);
  auto [extent, granule] = rule.loops[loop];
  if (granule >= extent ||
      (resize && std::cmp_equal(resize.getDim(), loop) &&
       !resize.getRepeats()) ||
      (attention && attention.getCausal() && loop == rankOf(attention) - 3))
    return 0;
  int64_t common = 0;
  for (const Read &read : rule.reads)
    for (auto [dim, access] : llvm::enumerate(read.dims)) {
      if (access.loop != loop)
        continue;
      Interval indices{0, extent};
      for (const IndexMap &map : access.maps) {
        if (map.scale <= 0 || map.padding(indices) != Interval{})
          return 0;
        indices = map.reach(indices);
      }
      int64_t period = getPeriod(op->getOperand(read.operand), dim);
      for (const IndexMap &map : llvm::reverse(access.maps)) {
        if (period * map.divisor % map.scale != 0)
          return 0;
        period = period * map.divisor / map.scale;
      }
      if (int64_t other = std::exchange(common, period);
          other && other != period)
        return 0;
    }
  return common <= extent && common % granule == 0 ? common : 0;
}

void Extender::findPeriods(RuleOpInterface op) {
  ArrayRef<int64_t> shape = shapeOf(op->getResult(0));
  Extension extension{
      Wrap::match(op), {}, wholeBox(shape), wholeBox(shape), {}};
  std::optional<Wrap> &wrap = extension.wrap;
  if (wrap &&
      getPeriod(wrap->source, wrap->dim) != shapeOf(wrap->source)[wrap->dim])
    wrap.reset();
  Rule rule = op.getRule();
  for (int64_t dim : llvm::seq(std::ssize(shape))) {
    int64_t period =
        wrap ? getPeriod(wrap->source, dim) : findPeriod(op, rule, dim);
    extension.periods.push_back(period <= shape[dim] ? period : 0);
  }
  extensions[op] = std::move(extension);
}

/// The box of each operand, or of a wrap's source, that the op's own needs.
SmallVector<std::pair<Value, Box>>
Extender::getReads(RuleOpInterface op) const {
  const Extension &extension = extensions.at(op);
  Box box = extension.box, whole = wholeBox(shapeOf(op->getResult(0)));
  if (const std::optional<Wrap> &wrap = extension.wrap) {
    for (auto [interval, first] : llvm::zip(box, wrap->box))
      interval = {interval.begin + first.begin, interval.end + first.begin};
    return {{wrap->source, box}};
  }
  SmallVector<std::pair<Value, Box>> reads;
  if (box == whole)
    return reads;
  for (Value operand : op->getOperands())
    reads.emplace_back(operand, wholeBox(shapeOf(operand)));
  Rule rule = op.getRule();
  for (const Read &read : rule.reads)
    for (auto [access, interval] :
         llvm::zip(read.dims, reads[read.operand].second)) {
      if (access.loop == Access::kNoLoop || rule.reduces(access.loop) ||
          box[access.loop] == whole[access.loop])
        continue;
      interval = box[access.loop];
      for (const IndexMap &map : access.maps)
        interval = map.reach(interval);
    }
  return reads;
}

void Extender::chooseBox(RuleOpInterface op) {
  Extension &extension = extensions[op];
  auto resize = dyn_cast<ResizeOp>(*op);
  Rule rule = op.getRule();
  for (auto [dim, own, wanted, period] :
       llvm::enumerate(extension.box, extension.wanted, extension.periods)) {
    int64_t granule = resize && resize.getDim() == dim
                          ? resize.getRepeats().value_or(1)
                          : rule.loops[dim].granule;
    if (period == 0)
      continue;
    Interval grown{llvm::divideFloorSigned(wanted.begin, granule) * granule,
                   llvm::divideCeilSigned(wanted.end, granule) * granule};
    if (extension.wrap ||
        (grown.size() - own.size()) * kLeastSizePerEdge <= own.size())
      own = grown;
  }
  for (const auto &[operand, box] : getReads(op))
    if (auto source = extensions.find(operand.getDefiningOp());
        source != extensions.end())
      unite(source->second.wanted, box);
}

/// What is not computed of the box is repeated from the other end.
Value Extender::take(Value value, ArrayRef<Interval> box,
                     GraphBuilder &b) const {
  Value taken = value;
  Box held = wholeBox(shapeOf(value));
  if (auto found = extensions.find(value.getDefiningOp());
      found != extensions.end() && found->second.value)
    std::tie(taken, held) = std::tie(found->second.value, found->second.box);
  Shape starts(box.size());
  for (int64_t dim : llvm::reverse(llvm::seq(std::ssize(box)))) {
    int64_t period = getPeriod(value, dim);
    int64_t begin = std::min(box[dim].begin, held[dim].begin);
    int64_t end = std::max(box[dim].end, held[dim].end);
    SmallVector<Value> parts;
    for (int64_t i = begin; i < end; i += shapeOf(parts.back())[dim]) {
      int64_t at = llvm::mod(i - held[dim].begin, period);
      parts.push_back(
          i == held[dim].begin
              ? taken
              : b.narrow(taken, dim, at, std::min(period - at, end - i)));
    }
    taken = parts.size() > 1 ? b.concat(parts, dim) : taken;
    starts[dim] = box[dim].begin - begin;
  }
  return b.slice(taken, starts, sizesOf(box), Shape(box.size(), 1));
}

void Extender::build(RuleOpInterface op) {
  OpBuilder builder(op);
  GraphBuilder b(builder, op.getLoc());
  auto operands = llvm::map_to_vector(getReads(op), [&](const auto &read) {
    return take(read.first, read.second, b);
  });
  Extension &extension = extensions[op];
  if (operands.empty() || extension.wrap) {
    extension.value = operands.empty() ? Value() : operands.front();
    return;
  }
  Operation *clone = builder.clone(*op);
  clone->setOperands(operands);
  if (auto slice = dyn_cast<SliceOp>(clone)) {
    Shape starts(slice.getStarts());
    for (auto [start, own, size] :
         llvm::zip(starts, extension.box, shapeOf(slice)))
      start = own.size() == size ? start : 0;
    slice.setStarts(starts);
  }
  extension.value = clone->getResult(0);
  extension.value.setType(
      typeOf(extension.value).clone(sizesOf(extension.box)));
}

void Extender::run() {
  auto ops = llvm::to_vector(body.getOps<RuleOpInterface>());
  for (RuleOpInterface op : ops)
    findPeriods(op);
  for (RuleOpInterface op : llvm::reverse(ops))
    chooseBox(op);
  for (RuleOpInterface op : ops)
    build(op);
  for (RuleOpInterface op : ops) {
    OpBuilder builder(op);
    GraphBuilder b(builder, op.getLoc());
    Value result = op->getResult(0);
    if (extensions[op].value)
      result.replaceAllUsesWith(take(result, wholeBox(shapeOf(result)), b));
  }
}

void autochunk::computePastEnds(Block &body) { Extender(body).run(); }

//===----------------------------------------------------------------------===//
// Collecting the edges
//===----------------------------------------------------------------------===//

namespace {
/// The `low` last elements along `dim`, and the `high` first ones.
struct Edges {
  /// Whether each element of `op` depends only on its own place along `dim`.
  bool isParallel(Operation *op) const;
  /// Whether it is computed from more than inputs, and edges already collected.
  bool readsStep(Value value, DenseSet<Value> &seen) const;
  /// The first `high` and the last `low` elements of `value`.
  Value take(Value value, DenseMap<Value, Value> &known, GraphBuilder &b) const;
  Value collect(Value value, ArrayRef<int64_t> shape, GraphBuilder &b) const;

  int64_t dim, size, low, high;
};
} // namespace

bool Edges::isParallel(Operation *op) const {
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
  value = skipViews(value);
  return isa<BlockArgument>(value) || value.getDefiningOp<WeightOp>();
}

bool Edges::readsStep(Value value, DenseSet<Value> &seen) const {
  if (isBroadcastAlong(value, dim) || isGiven(value) ||
      !seen.insert(value).second)
    return false;
  Operation *op = value.getDefiningOp();
  if (!isParallel(op))
    return !isa<ScatterOp>(op);
  return llvm::any_of(op->getOperands(),
                      [&](Value operand) { return readsStep(operand, seen); });
}

Value Edges::collect(Value value, ArrayRef<int64_t> shape,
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
Value Edges::take(Value value, DenseMap<Value, Value> &known,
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
      return take(operand, known, b);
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

static Value collectEdges(ConcatOp op, GraphBuilder &b) {
  std::optional<Wrap> wrap = Wrap::match(op);
  if (!wrap || !llvm::is_contained(op.getInputs(), wrap->source))
    return {};
  auto &[source, dim, box] = *wrap;
  int64_t size = shapeOf(source)[dim];
  Edges edges{dim, size, -box[dim].begin, box[dim].end - size};
  if (DenseSet<Value> seen; !edges.readsStep(source, seen))
    return {};
  DenseMap<Value, Value> known;
  Value both = edges.take(source, known, b);
  return b.concat({b.narrow(both, dim, edges.high, edges.low), source,
                   b.narrow(both, dim, 0, edges.high)},
                  dim);
}

void autochunk::addWrapRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, collectEdges);
}
