//===- Graph.cpp - The function being built, and its known values ---------===//

#include "Tensor.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Verifier.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"

#include <cmath>

using namespace mlir;

namespace autochunk::importer {

using graph::Numbers;

void Graph::refuseUnknown(Value value) const {
  SetVector<Value> sources;
  sources.insert(value);
  std::vector<std::string> names;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (Operation *op = sources[i].getDefiningOp())
      sources.insert_range(op->getOperands());
    else
      names.push_back(
          inputNames[cast<BlockArgument>(sources[i]).getArgNumber()]);
  }
  if (names.empty())
    unsupported("computation of a size, an axis or a condition");
  throw Refusal("dynamic size, axis or condition: it depends on the inputs [" +
                    llvm::join(llvm::map_range(names, quote), ", ") + "]",
                Refusal::Cause::Dynamic, names);
}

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
  if (!op || op != &body->back())
    return tensor;
  if (++numOps > kMaxOps)
    unsupported("graph of more than {0} operations, once unrolled", kMaxOps);

  std::string complaint;
  ScopedDiagnosticHandler handler(
      context(), [&](Diagnostic &diagnostic) { complaint = diagnostic.str(); });
  if (failed(verify(op)))
    refuse("its inputs or attributes do not fit: {0}", complaint);

  // Op by op, so that a long chain of them needs no deep recursion.
  find(value);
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
    evaluator.define(weight, toNumbers(stored));
  return weight;
}

Tensor Graph::constant(DType type, Ints shape, Numbers numbers) {
  checkShape(shape);
  Type element = getElementType(type);
  SmallVector<Attribute> values;
  for (Number &number : numbers) {
    if (isFloat(type)) {
      APFloat rounded = graph::roundTo(element, number);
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
  evaluator.define(tensor, std::move(numbers));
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
    if (op.use_empty() && !isa<func::ReturnOp, graph::AssertOp>(op))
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
