//===- Graph.cpp - The function being built, and its known values ---------===//

#include "Tensor.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Verifier.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>

using namespace mlir;

namespace autochunk::importer {

using Numbers = std::vector<Number>;

//===----------------------------------------------------------------------===//
// Evaluation
//===----------------------------------------------------------------------===//

/// Covers the functions that exporters use on sizes.
static std::optional<Number> evaluate(Function function, ArrayRef<Number> x,
                                      bool isBool) {
  Number a = x.front(), b = x.back();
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
  case Function::Select: return a != 0 ? x[1] : b;
  // clang-format on
  case Function::Mod: {
    Number rest = std::fmod(a, b);
    if (rest == 0)
      return std::copysign(rest, b);
    return (rest < 0) == (b < 0) ? rest : rest + b;
  }
  case Function::Not:
    return isBool ? std::optional(1 - a) : std::nullopt;
  case Function::And:
    return isBool ? std::optional(a * b) : std::nullopt;
  case Function::Or:
    return isBool ? std::optional(std::max(a, b)) : std::nullopt;
  case Function::Xor:
    return isBool ? std::optional(std::abs(a - b)) : std::nullopt;
  default:
    return std::nullopt;
  }
}

namespace {
/// Evaluates an op of the kinds that compute shapes, one element at a time.
struct Evaluator {
  using Element = std::optional<Number>;

  /// An operand's element. Dimensions of size 1 broadcast.
  Number read(size_t operand, Ints index) const {
    int64_t offset = 0;
    for (auto [size, i] : zip(graph::shapeOf(op->getOperand(operand)), index))
      offset = (offset * size) + (size == 1 ? 0 : i);
    return operands[operand][offset];
  }

  Element at(graph::IotaOp iota, Shape index) const {
    return index[iota.getDim()];
  }

  Element at(graph::BroadcastOp, const Shape &index) const {
    return read(0, index);
  }

  Element at(graph::CastOp cast, const Shape &index) const {
    Number number = read(0, index);
    return graph::elementOf(cast).isInteger(1) ? number != 0 : number;
  }

  Element at(graph::MapOp map, const Shape &index) const {
    SmallVector<Number> arguments;
    for (size_t i = 0; i < operands.size(); ++i)
      arguments.push_back(read(i, index));
    return evaluate(map.getFunction(), arguments,
                    graph::elementOf(map).isInteger(1));
  }

  Element at(graph::ReshapeOp reshape, const Shape &index) const {
    return operands[0]
                   [linearize(index, computeStrides(graph::shapeOf(reshape)))];
  }

  Element at(graph::TransposeOp transpose, const Shape &index) const {
    return read(0,
                applyPermutation(Ints(index), invertPermutationVector(
                                                  transpose.getPermutation())));
  }

  Element at(graph::SliceOp slice, Shape index) const {
    for (auto [i, start, step] :
         zip(index, slice.getStarts(), slice.getSteps()))
      i = start + (i * step);
    return read(0, index);
  }

  Element at(graph::ConcatOp concat, Shape index) const {
    int64_t &position = index[concat.getDim()];
    for (auto [operand, input] : llvm::enumerate(concat.getInputs())) {
      int64_t size = graph::shapeOf(input)[concat.getDim()];
      if (position < size)
        return read(operand, index);
      position -= size;
    }
    llvm_unreachable("the verifier has added the sizes up");
  }

  Element at(graph::GatherOp gather, const Shape &index) const {
    Shape source;
    size_t next = 1;
    for (auto [dim, size] :
         zip(gather.getDims(), graph::shapeOf(gather.getInput()))) {
      int64_t i =
          dim < 0 ? static_cast<int64_t>(read(next++, index)) : index[dim];
      if (i < -size || i >= size)
        return std::nullopt;
      source.push_back(i < 0 ? i + size : i);
    }
    return read(0, source);
  }

  /// Only reductions of a whole tensor, such as the product of a shape.
  Element at(graph::ReduceOp reduce, const Shape &) const {
    static constexpr std::pair<Reducer, Function> steps[] = {
        {Reducer::Sum, Function::Add},
        {Reducer::Product, Function::Mul},
        {Reducer::Max, Function::Max},
        {Reducer::Min, Function::Min}};
    for (auto [reducer, function] : steps) {
      if (reducer != reduce.getReducer() || graph::sizeOf(reduce) != 1)
        continue;
      Element total = operands[0].front();
      for (Number number : operands[0].drop_front())
        if (total)
          total = evaluate(function, {*total, number}, /*isBool=*/false);
      return total;
    }
    return std::nullopt;
  }

  /// The result's elements, not yet rounded to its type.
  std::optional<Numbers> run() const {
    Value result = op->getResult(0);
    SmallVector<int64_t> strides = computeStrides(graph::shapeOf(result));
    Numbers numbers;
    for (int64_t offset = 0; offset < graph::sizeOf(result); ++offset) {
      Shape index(delinearize(offset, strides));
      Element element =
          TypeSwitch<Operation *, Element>(op)
              .Case<graph::IotaOp, graph::BroadcastOp, graph::CastOp,
                    graph::MapOp, graph::ReshapeOp, graph::TransposeOp,
                    graph::SliceOp, graph::ConcatOp, graph::GatherOp,
                    graph::ReduceOp>([&](auto it) { return at(it, index); })
              .Default([](Operation *) { return Element(); });
      if (!element)
        return std::nullopt;
      numbers.push_back(*element);
    }
    return numbers;
  }

  Operation *op;
  SmallVector<ArrayRef<Number>> operands = {};
};
} // namespace

static APFloat toAPFloat(Number number, Type type) {
  APFloat rounded(static_cast<double>(number));
  bool inexact = false;
  rounded.convert(cast<FloatType>(type).getFloatSemantics(),
                  APFloat::rmNearestTiesToEven, &inexact);
  return rounded;
}

/// Rounds to the type of `tensor`. Fails where an integer would overflow, which
/// is left to run time.
static bool roundLike(Tensor tensor, Numbers &numbers) {
  DType type = tensor.type();
  if (isFloat(type)) {
    for (Number &number : numbers)
      number = toAPFloat(number, graph::elementOf(tensor)).convertToDouble();
    return true;
  }
  auto [lowest, highest] = getLimits(type);
  for (Number &number : numbers) {
    // Adding zero drops the sign of -0.
    number = std::trunc(number) + 0;
    if (std::isnan(number) || number < lowest || number > highest)
      return false;
  }
  return true;
}

const Numbers *Graph::find(Value value) const {
  auto found = known.find(value);
  return found == known.end() ? nullptr : &found->second;
}

void Graph::refuseUnknown(Value value) const {
  SetVector<Value> sources;
  sources.insert(value);
  SmallVector<std::string> names;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (Operation *op = sources[i].getDefiningOp())
      sources.insert_range(op->getOperands());
    else
      names.push_back(
          quote(inputNames[cast<BlockArgument>(sources[i]).getArgNumber()]));
  }
  if (names.empty())
    unsupported("computation of a size, an axis or a condition");
  // The Python backend reads this list.
  unsupported("dynamic size, axis or condition: it depends on the inputs [{0}]",
              llvm::make_range(names.begin(), names.end()));
}

//===----------------------------------------------------------------------===//
// Building
//===----------------------------------------------------------------------===//

/// Bounds the time and memory that unrolling can take.
constexpr int64_t kMaxOps = 1'000'000;

Graph::Graph(MLIRContext &context)
    : body(new Block), ops(&context), builder(ops, ops.getUnknownLoc()) {
  ops.setInsertionPointToEnd(body.get());
}

Type Graph::getElementType(DType type) const {
  return graph::getElementType(context(), type);
}

void Graph::checkShape(Ints shape) {
  if (std::ssize(shape) > graph::kMaxRank)
    unsupported("rank {0}: the most is {1}", shape.size(), graph::kMaxRank);
  countElements(shape);
}

Tensor Graph::adopt(Value value) {
  Tensor tensor(*this, value);
  Operation *op = value.getDefiningOp();
  // An op that folded away has left an older value.
  if (!op || op != &body->back() || find(value))
    return tensor;
  if (++numOps > kMaxOps)
    unsupported("graph of more than {0} operations, once unrolled", kMaxOps);

  std::string complaint;
  ScopedDiagnosticHandler handler(
      context(), [&](Diagnostic &diagnostic) { complaint = diagnostic.str(); });
  if (failed(verify(op)))
    refuse("its inputs or attributes do not fit: {0}", complaint);

  Evaluator evaluator{op};
  for (Value operand : op->getOperands()) {
    const Numbers *numbers = find(operand);
    if (!numbers)
      return tensor;
    evaluator.operands.push_back(*numbers);
  }
  if (tensor.size() == 0)
    known[value] = {};
  else if (tensor.size() <= kMaxKnownElements)
    if (auto numbers = evaluator.run(); numbers && roundLike(tensor, *numbers))
      known[value] = std::move(*numbers);
  return tensor;
}

Tensor Graph::input(StringRef name, DType type, Ints shape) {
  checkShape(shape);
  inputNames.push_back(toUtf8(name));
  return {*this,
          body->addArgument(RankedTensorType::get(shape, getElementType(type)),
                            locate(name))};
}

Tensor Graph::load(StringRef name, const rt::TensorView &stored) {
  DType type = stored.type.getElement();
  Ints shape = stored.type.getShape();
  int64_t size = stored.type.getNumElements();
  if (size <= (type == DType::I64 ? 2 * graph::kMaxRank : 1))
    return constant(type, shape, toNumbers(stored));

  std::string key = toUtf8(name);
  while (weights.contains(key) || key.empty() || key == "__metadata__")
    key += "#" + std::to_string(weights.size());
  weights.emplace(key, stored);
  Tensor weight = create<graph::WeightOp>(shape, type, key,
                                          /*order=*/nullptr);
  if (size <= kMaxKnownElements)
    known[weight] = toNumbers(stored);
  return weight;
}

Tensor Graph::constant(DType type, Ints shape, Numbers numbers) {
  checkShape(shape);
  Type element = getElementType(type);
  SmallVector<Attribute> values;
  for (Number &number : numbers) {
    if (isFloat(type)) {
      APFloat rounded = toAPFloat(number, element);
      values.push_back(FloatAttr::get(element, rounded));
      number = rounded.convertToDouble();
      continue;
    }
    auto [lowest, highest] = getLimits(type);
    number = std::trunc(std::fmin(std::fmax(number, lowest), highest));
    uint64_t bits = number < 0 ? static_cast<int64_t>(number)
                               : static_cast<uint64_t>(number);
    values.push_back(IntegerAttr::get(
        element, APInt(64, bits).trunc(element.getIntOrFloatBitWidth())));
  }
  Tensor tensor = adopt(builder.constant(
      DenseElementsAttr::get(RankedTensorType::get(shape, element), values)));
  known[tensor] = std::move(numbers);
  return tensor;
}

Tensor Graph::list(Ints values) {
  return constant(DType::I64, std::ssize(values),
                  Numbers(values.begin(), values.end()));
}

Tensor Graph::iota(int64_t count) { return positions(count, 0); }

Tensor Graph::positions(Ints shape, int64_t axis) {
  Shape sizes(shape.size(), 1);
  sizes[axis] = shape[axis];
  return create<graph::IotaOp>(sizes, DType::I64, axis);
}

std::pair<OwningOpRef<ModuleOp>, rt::NamedTensors>
Graph::finish(Outputs outputs) {
  Location location = ops.getUnknownLoc();
  SmallVector<Value> results(llvm::make_second_range(outputs));
  func::ReturnOp::create(ops, location, results);

  rt::NamedTensors used;
  for (Operation &op : make_early_inc_range(llvm::reverse(*body))) {
    if (op.use_empty() && !isa<func::ReturnOp>(op))
      op.erase();
    else if (auto weight = dyn_cast<graph::WeightOp>(op))
      used.insert(weights.extract(weight.getKey().str()));
  }

  auto main = func::FuncOp::create(
      location, "main",
      ops.getFunctionType(body->getArgumentTypes(), ValueRange(results)));
  main.getBody().push_back(body.release());
  for (auto [index, name] : enumerate(inputNames))
    main.setArgAttr(index, graph::kNameAttr, ops.getStringAttr(name));
  for (auto [index, output] : enumerate(outputs))
    main.setResultAttr(index, graph::kNameAttr,
                       ops.getStringAttr(toUtf8(output.first)));

  OwningOpRef<ModuleOp> module = ModuleOp::create(location);
  module->push_back(main);
  module.get()->setAttr(graph::kVersionAttr,
                        ops.getI64IntegerAttr(graph::kFormatVersion));
  return {std::move(module), std::move(used)};
}

} // namespace autochunk::importer
