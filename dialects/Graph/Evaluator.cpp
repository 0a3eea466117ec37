#include "Graph/Evaluator.h"

#include "llvm/ADT/StringSwitch.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>
#include <numeric>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

using Result = std::optional<Numbers>;
using Operands = ArrayRef<const Numbers *>;

//===----------------------------------------------------------------------===//
// Elements
//===----------------------------------------------------------------------===//

APFloat graph::roundTo(Type element, Number number) {
  APFloat rounded(static_cast<double>(number));
  bool inexact = false;
  rounded.convert(cast<FloatType>(element).getFloatSemantics(),
                  APFloat::rmNearestTiesToEven, &inexact);
  return rounded;
}

static bool isSigned(Type integer) {
  return !integer.isUnsignedInteger() && !integer.isInteger(1);
}

/// Fails where an integer would overflow.
static bool roundAll(Type element, Numbers &numbers) {
  if (isa<FloatType>(element)) {
    for (Number &number : numbers)
      number = roundTo(element, number).convertToDouble();
    return true;
  }
  Number count =
      std::ldexp(Number{1}, static_cast<int>(element.getIntOrFloatBitWidth()));
  Number lowest = isSigned(element) ? -count / 2 : 0;
  for (Number &number : numbers) {
    bool fits = number > lowest - 1 && number < lowest + count; // NaN does not.
    if (!fits)
      return false;
    // This is several times as fast as std::trunc, and drops the sign of -0.
    number = number < 0 ? static_cast<Number>(static_cast<int64_t>(number))
                        : static_cast<Number>(static_cast<uint64_t>(number));
  }
  return true;
}

std::optional<Number> graph::applyFunction(Function function,
                                           ArrayRef<Number> arguments,
                                           Type element) {
  Number a = arguments.front(), b = arguments.back();
  auto ifBool = [&](Number number) {
    return element.isInteger(1) ? std::optional(number) : std::nullopt;
  };
  switch (function) {
    // clang-format off
  case Function::Neg: return -a;
  case Function::Abs: return std::abs(a);
  case Function::Relu: return std::max<Number>(a, 0);
  case Function::Floor: return std::floor(a);
  case Function::Ceil: return std::ceil(a);
  case Function::Round: return std::nearbyint(a);
  case Function::Sqrt: return std::sqrt(a);
  case Function::Eq: return a == b;
  case Function::Ne: return a != b;
  case Function::Lt: return a < b;
  case Function::Le: return a <= b;
  case Function::Gt: return a > b;
  case Function::Ge: return a >= b;
  case Function::Add: return a + b;
  case Function::Sub: return a - b;
  case Function::Mul: return a * b;
  case Function::Div: return a / b;
  case Function::Pow: return std::pow(a, b);
  case Function::Max: return std::isnan(b) ? b : std::max(a, b);
  case Function::Min: return std::isnan(b) ? b : std::min(a, b);
  case Function::Rem: return std::fmod(a, b);
  case Function::Select: return a != 0 ? arguments[1] : b;
  case Function::Not: return ifBool(1 - a);
  case Function::And: return ifBool(a * b);
  case Function::Or: return ifBool(std::max(a, b));
  case Function::Xor: return ifBool(std::abs(a - b));
  // clang-format on
  case Function::Mod: {
    Number rest = std::fmod(a, b);
    if (rest == 0)
      return std::copysign(rest, b);
    return (rest < 0) == (b < 0) ? rest : rest + b;
  }
  default:
    return std::nullopt;
  }
}

//===----------------------------------------------------------------------===//
// Ops
//===----------------------------------------------------------------------===//

/// Reads `source` in the order of `shape`, as `layout` places it.
static Numbers readStrided(const Numbers &source, ArrayRef<int64_t> shape,
                           const Layout &layout) {
  Numbers result(llvm::product_of(shape));
  for (auto [position, element] : llvm::enumerate(result)) {
    auto rest = static_cast<int64_t>(position);
    int64_t offset = layout.offset;
    for (int64_t dim = std::ssize(shape) - 1; dim >= 0; rest /= shape[dim--])
      offset += rest % shape[dim] * layout.strides[dim];
    element = source[offset];
  }
  return result;
}

/// An operand of `op`, broadcast to its result.
static Numbers readOperand(Operation *op, Operands in, unsigned operand) {
  ArrayRef<int64_t> from = shapeOf(op->getOperand(operand));
  Layout layout = Layout::packed(from);
  layout.strides.resize(rankOf(op->getResult(0)), 0);
  for (auto [stride, size] : llvm::zip(layout.strides, from))
    stride *= size != 1;
  return readStrided(*in[operand], shapeOf(op->getResult(0)), layout);
}

static Numbers getPositions(ArrayRef<int64_t> shape, uint64_t dim) {
  Numbers indices(shape[dim]);
  std::iota(indices.begin(), indices.end(), 0);
  Layout layout{Shape(shape.size(), 0)};
  layout.strides[dim] = 1;
  return readStrided(indices, shape, layout);
}

static Result compute(ConstantOp op, Operands) {
  Numbers numbers;
  if (isa<FloatType>(elementOf(op)))
    for (const APFloat &value : op.getValue().getValues<APFloat>())
      numbers.push_back(value.convertToDouble());
  else
    for (const APInt &value : op.getValue().getValues<APInt>())
      numbers.push_back(isSigned(elementOf(op))
                            ? static_cast<Number>(value.getSExtValue())
                            : static_cast<Number>(value.getZExtValue()));
  return numbers;
}

static Result compute(IotaOp op, Operands) {
  return getPositions(shapeOf(op), op.getDim());
}

static Result compute(ViewOpInterface op, Operands in) {
  auto layout = op.getLayout(Layout::packed(shapeOf(op->getOperand(0))));
  return layout ? readStrided(*in[0], shapeOf(op->getResult(0)), *layout)
                : Result();
}

static Result compute(CastOp op, Operands in) {
  Numbers numbers = *in[0];
  if (elementOf(op).isInteger(1))
    for (Number &number : numbers)
      number = number != 0;
  return numbers;
}

static Result compute(MapOp op, Operands in) {
  SmallVector<Numbers> operands;
  for (unsigned operand = 0; operand < in.size(); ++operand)
    operands.push_back(readOperand(op, in, operand));
  Numbers numbers(sizeOf(op));
  SmallVector<Number> arguments(in.size());
  for (auto [position, number] : llvm::enumerate(numbers)) {
    for (auto [argument, operand] : llvm::zip(arguments, operands))
      argument = operand[position];
    auto result = applyFunction(op.getFunction(), arguments, elementOf(op));
    if (!result)
      return std::nullopt;
    number = *result;
  }
  return numbers;
}

static Result compute(ConcatOp op, Operands in) {
  int64_t rows = llvm::product_of(shapeOf(op).take_front(op.getDim()));
  Numbers numbers;
  for (int64_t row = 0; row < rows; ++row)
    for (const Numbers *part : in) {
      int64_t length = std::ssize(*part) / rows;
      llvm::append_range(numbers, ArrayRef(*part).slice(row * length, length));
    }
  return numbers;
}

static Result compute(GatherOp op, Operands in) {
  Numbers numbers(sizeOf(op), 0);
  unsigned operand = 1;
  for (auto [dim, extent] : llvm::zip(op.getDims(), shapeOf(op.getInput()))) {
    Numbers indices = dim < 0 ? readOperand(op, in, operand++)
                              : getPositions(shapeOf(op), dim);
    for (auto [offset, index] : llvm::zip(numbers, indices)) {
      if (op.getClamped())
        index = std::clamp<Number>(index, 0, extent - 1);
      if (index < 0)
        index += extent;
      if (index < 0 || index >= extent)
        return std::nullopt;
      offset = offset * extent + index;
    }
  }
  for (Number &number : numbers)
    number = (*in[0])[static_cast<size_t>(number)];
  return numbers;
}

/// The running totals of `numbers`, by the reducer or combiner named `keyword`,
/// along lines of `length` elements that are `stride` apart.
static Result accumulate(StringRef keyword, Numbers numbers, Type element,
                         int64_t length, int64_t stride) {
  auto function = llvm::StringSwitch<std::optional<Function>>(keyword)
                      .Case("sum", Function::Add)
                      .Case("product", Function::Mul)
                      .Case("max", Function::Max)
                      .Case("min", Function::Min)
                      .Default(std::nullopt);
  if (!function || numbers.empty())
    return std::nullopt;
  for (int64_t i = 0; i < std::ssize(numbers); ++i)
    if (i / stride % length != 0)
      numbers[i] =
          applyFunction(*function, {numbers[i - stride], numbers[i]}, element)
              .value_or(NAN);
  return numbers;
}

static Result compute(ScanOp op, Operands in) {
  return accumulate(stringifyCombiner(op.getCombiner()), *in[0], elementOf(op),
                    shapeOf(op)[op.getDim()],
                    Layout::packed(shapeOf(op)).strides[op.getDim()]);
}

/// Only of a whole tensor, such as the product of a shape.
static Result compute(ReduceOp op, Operands in) {
  Result totals = accumulate(stringifyReducer(op.getReducer()), *in[0],
                             elementOf(op), std::ssize(*in[0]), 1);
  return totals && sizeOf(op) == 1 ? Numbers{totals->back()} : Result();
}

const Numbers *Evaluator::evaluate(Value value) {
  constexpr int kMaxDepth = 64;
  Operation *op = value.getDefiningOp();
  if (!op || depth > kMaxDepth)
    return nullptr;
  auto [entry, isNew] = known.try_emplace(op);
  Result &numbers = entry->second;
  if (!isNew || sizeOf(value) > maxElements)
    return numbers ? &*numbers : nullptr;

  SmallVector<const Numbers *> in;
  ++depth;
  bool hasOperands = llvm::all_of(op->getOperands(), [&](Value operand) {
    return in.emplace_back(evaluate(operand)) != nullptr;
  });
  --depth;
  if (!hasOperands)
    return nullptr;
  if (sizeOf(value) == 0)
    return &numbers.emplace();
  numbers = TypeSwitch<Operation *, Result>(op)
                .Case<ConstantOp, IotaOp, ViewOpInterface, CastOp, MapOp,
                      ConcatOp, GatherOp, ScanOp, ReduceOp>(
                    [&](auto typed) { return compute(typed, in); })
                .Default(Result());
  bool onlyMoves = isa<ViewOpInterface, ConcatOp, GatherOp>(op);
  if (numbers && !onlyMoves && !roundAll(elementOf(value), *numbers))
    numbers.reset();
  return numbers ? &*numbers : nullptr;
}
