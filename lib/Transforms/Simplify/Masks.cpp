//===- Masks.cpp - Masks that are functions of indices --------------------===//
//
// Models build their masks by comparing a row of positions with a column of
// positions. The mask is huge, but the positions are small and known, so they
// are evaluated here and the comparison is judged from them.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

#include "llvm/ADT/TypeSwitch.h"

#include <map>
#include <numeric>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

namespace {
using Elements = std::vector<int64_t>;

/// Evaluates small tensors of i64 or i1 that depend on no input or weight.
class Evaluator {
public:
  /// The elements in row-major order, or null if they cannot be known.
  const Elements *evaluate(Value value);

private:
  std::optional<Elements> compute(Operation *op, ArrayRef<const Elements *> in);

  std::map<Operation *, std::optional<Elements>> known;
  int depth = 0;
};
} // namespace

/// Reads `source` in the order of `shape`, as `layout` places it.
static Elements readStrided(const Elements &source, ArrayRef<int64_t> shape,
                            const Layout &layout) {
  Elements result(llvm::product_of(shape));
  for (auto [position, element] : llvm::enumerate(result)) {
    auto rest = static_cast<int64_t>(position);
    int64_t offset = layout.offset;
    for (int64_t dim = std::ssize(shape) - 1; dim >= 0; rest /= shape[dim--])
      offset += rest % shape[dim] * layout.strides[dim];
    element = source[offset];
  }
  return result;
}

static Elements broadcastTo(const Elements &source, Value from, Value to) {
  Layout layout = Layout::packed(shapeOf(from));
  layout.strides.resize(rankOf(to), 0);
  for (auto [stride, size] : llvm::zip(layout.strides, shapeOf(from)))
    stride *= size != 1;
  return readStrided(source, shapeOf(to), layout);
}

static std::optional<int64_t> apply(Function function, int64_t a, int64_t b) {
  auto x = static_cast<uint64_t>(a), y = static_cast<uint64_t>(b);
  switch (function) {
  case Function::Add:
    return x + y;
  case Function::Sub:
    return x - y;
  case Function::Mul:
    return x * y;
  case Function::Eq:
    return a == b;
  case Function::Ne:
    return a != b;
  case Function::Lt:
    return a < b;
  case Function::Le:
    return a <= b;
  case Function::Gt:
    return a > b;
  case Function::Ge:
    return a >= b;
  default:
    return std::nullopt;
  }
}

static std::optional<Elements> computeMap(MapOp op,
                                          ArrayRef<const Elements *> in) {
  if (!apply(op.getFunction(), 0, 0) ||
      !elementOf(op.getOperand(0)).isInteger(64))
    return std::nullopt;
  Elements result = broadcastTo(*in[0], op.getOperand(0), op);
  Elements other = broadcastTo(*in[1], op.getOperand(1), op);
  for (auto [a, b] : llvm::zip(result, other))
    a = apply(op.getFunction(), a, b).value_or(0);
  return result;
}

static std::optional<Elements> computeGather(GatherOp op,
                                             ArrayRef<const Elements *> in) {
  if (op.getIndices().size() != op.getDims().size())
    return std::nullopt;
  Elements result(sizeOf(op), 0);
  for (auto [indices, values, extent] :
       llvm::zip(op.getIndices(), in.drop_front(), shapeOf(op.getInput())))
    for (auto [position, index] :
         llvm::zip(result, broadcastTo(*values, indices, op))) {
      if (index < 0 || index >= extent)
        return std::nullopt;
      position = position * extent + index;
    }
  for (int64_t &element : result)
    element = (*in[0])[element];
  return result;
}

std::optional<Elements> Evaluator::compute(Operation *op,
                                           ArrayRef<const Elements *> in) {
  using Result = std::optional<Elements>;
  Value result = op->getResult(0);
  ArrayRef<int64_t> shape = shapeOf(result);
  auto isVectorAlong = [&](uint64_t dim) {
    return shape[dim] == sizeOf(result);
  };
  return TypeSwitch<Operation *, Result>(op)
      .Case([&](ConstantOp op) {
        Elements elements;
        for (const APInt &value : op.getValue().getValues<APInt>())
          elements.push_back(static_cast<int64_t>(value.getZExtValue()));
        return elements;
      })
      .Case([&](IotaOp op) {
        Elements indices(shape[op.getDim()]);
        std::iota(indices.begin(), indices.end(), 0);
        Layout layout{Shape(shape.size(), 0)};
        layout.strides[op.getDim()] = 1;
        return readStrided(indices, shape, layout);
      })
      .Case([&](ViewOpInterface view) -> Result {
        auto layout =
            view.getLayout(Layout::packed(shapeOf(op->getOperand(0))));
        return layout ? readStrided(*in[0], shape, *layout) : Result();
      })
      .Case([&](CastOp) {
        return elementOf(result).isInteger(64) ? *in[0] : Result();
      })
      .Case([&](MapOp op) { return computeMap(op, in); })
      .Case([&](GatherOp op) { return computeGather(op, in); })
      .Case([&](ConcatOp op) {
        Elements elements;
        for (const Elements *part : in)
          llvm::append_range(elements, *part);
        return isVectorAlong(op.getDim()) ? elements : Result();
      })
      .Case([&](ScanOp op) {
        Elements sums(in[0]->size());
        std::partial_sum(in[0]->begin(), in[0]->end(), sums.begin(),
                         std::plus<uint64_t>());
        return op.getCombiner() == Combiner::Sum &&
                       isVectorAlong(op.getDim()) &&
                       elementOf(result).isInteger(64)
                   ? sums
                   : Result();
      })
      .Default(Result());
}

const Elements *Evaluator::evaluate(Value value) {
  constexpr int64_t kMaxSize = 1 << 21;
  constexpr int kMaxDepth = 64;
  Operation *op = value.getDefiningOp();
  Type element = elementOf(value);
  if (!op || sizeOf(value) == 0 || sizeOf(value) > kMaxSize ||
      depth > kMaxDepth ||
      !(element.isSignlessInteger(64) || element.isInteger(1)))
    return nullptr;
  auto [entry, isNew] = known.try_emplace(op);
  std::optional<Elements> &elements = entry->second;
  if (isNew) {
    ++depth;
    auto inputs = llvm::map_to_vector(
        op->getOperands(), [&](Value operand) { return evaluate(operand); });
    --depth;
    if (!llvm::is_contained(inputs, nullptr))
      elements = compute(op, inputs);
  }
  return elements ? &*elements : nullptr;
}

Value autochunk::foldComparison(MapOp op, GraphBuilder &b) {
  Function function = op.getFunction();
  if (!isPredicate(function) || op.getInputs().size() != 2)
    return {};
  Evaluator evaluator;
  const Elements *lhs = evaluator.evaluate(op.getOperand(0));
  const Elements *rhs = evaluator.evaluate(op.getOperand(1));
  if (!lhs || !rhs)
    return {};
  auto [leastLeft, mostLeft] = std::ranges::minmax(*lhs);
  auto [leastRight, mostRight] = std::ranges::minmax(*rhs);
  std::optional<int64_t> outcome = apply(function, leastLeft, mostRight);
  bool overlap = leastLeft <= mostRight && leastRight <= mostLeft;
  bool isDecided =
      function == Function::Eq || function == Function::Ne
          ? !overlap || (leastLeft == mostRight && mostLeft == leastRight)
          : outcome == apply(function, mostLeft, leastRight);
  if (!isDecided || !outcome)
    return {};
  return b.broadcast(b.scalar(static_cast<double>(*outcome), elementOf(op)),
                     shapeOf(op));
}

bool autochunk::isCausalMask(Value mask, bool isInverted) {
  auto keepsMatrix = [&](Operation *op) {
    Value source = op->getOperand(0);
    return rankOf(source) >= 2 &&
           shapeOf(source).take_back(2) == shapeOf(mask).take_back(2);
  };
  if (rankOf(mask) < 2)
    return false;
  Operation *producer = mask.getDefiningOp();
  if (isa_and_nonnull<ReshapeOp, BroadcastOp>(producer) &&
      keepsMatrix(producer))
    return isCausalMask(producer->getOperand(0), isInverted);
  auto compare = dyn_cast_or_null<MapOp>(producer);
  if (compare && compare.getFunction() == Function::Not)
    return isCausalMask(compare.getOperand(0), !isInverted);
  if (!compare || compare.getFunction() < Function::Lt ||
      compare.getFunction() > Function::Ge)
    return false;

  int64_t keys = shapeOf(mask).back(),
          queries = shapeOf(mask).drop_back().back();
  Value row = compare.getOperand(0), column = compare.getOperand(1);
  bool isSwapped = rankOf(row) == 0 || shapeOf(row).back() != keys;
  if (isSwapped)
    std::swap(row, column);
  if (rankOf(row) == 0 || rankOf(column) == 0 || shapeOf(row).back() != keys ||
      sizeOf(row) != keys || shapeOf(column).back() != 1 ||
      sizeOf(column) != queries ||
      shapeOf(column).drop_back().back() != queries)
    return false;
  Evaluator evaluator;
  const Elements *ofKey = evaluator.evaluate(row);
  const Elements *ofQuery = evaluator.evaluate(column);
  if (!ofKey || !ofQuery || !llvm::is_sorted(*ofKey))
    return false;

  // An ordering of sorted positions changes once at most along a row.
  auto sees = [&](int64_t query, int64_t key) {
    int64_t a = (*ofKey)[key], b = (*ofQuery)[query];
    return apply(compare.getFunction(), isSwapped ? b : a, isSwapped ? a : b) !=
           static_cast<int64_t>(isInverted);
  };
  return llvm::all_of(llvm::seq(queries), [&](int64_t query) {
    return sees(query, 0) && sees(query, std::min(query, keys - 1)) &&
           (query + 1 >= keys || !sees(query, query + 1));
  });
}
