//===- Decode.cpp - One token's attention over a cache --------------------===//

#include "Graph/Expect.h"
#include "Graph/Library.h"

// A field that is added to the problem must be given a value here.
#pragma GCC diagnostic error "-Wmissing-field-initializers"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

LogicalResult DecodeOp::verify() {
  if (rankOf(getQuery()) != 3 || rankOf(getValue()) != 4 ||
      rankOf(getBias()) != 3)
    return emitOpError("expects a query and a bias of rank 3, and a cache of "
                       "rank 4");
  ArrayRef<int64_t> query = shapeOf(getQuery()), value = shapeOf(getValue());
  int64_t batch = query[0], keys = value[1], keyHeads = value[2];
  if (sizeOf(getQuery()) == 0 || sizeOf(getValue()) == 0 ||
      query[1] % keyHeads != 0 ||
      std::max(query[2], value[3]) > rt::DecodeProblem::kMaxFeatures)
    return emitOpError("cannot serve the query ")
           << getQuery().getType() << " from " << getValue().getType();
  Type element = elementOf(getQuery());
  auto has = [&](StringRef name, Value operand, ArrayRef<int64_t> shape) {
    return succeeded(expectType(*this, name, operand, shape, element));
  };
  ArrayRef<int64_t> bias = shapeOf(getBias());
  return success(
      has("key", getKey(), {batch, keys, keyHeads, query[2]}) &&
      has("value", getValue(), {batch, keys, keyHeads, value[3]}) &&
      has("new key", getNewKey(), {batch, keyHeads, query[2]}) &&
      has("new value", getNewValue(), {batch, keyHeads, value[3]}) &&
      has("bias", getBias(), {bias[0], bias[1], keys}) &&
      has("result", *this, {batch, query[1], value[3]}) &&
      succeeded(expectBroadcast(*this, getBias(), {batch, query[1], keys})) &&
      succeeded(expectType(*this, "marks", getIsNew(), keys,
                           IntegerType::get(getContext(), 1))));
}

/// All that it makes is small, so only the batch is ever split.
Rule DecodeOp::getRule() {
  Rule rule = Rule::forResult(shapeOf(*this));
  rule.block(1);
  rule.block(2);
  for (auto [number, operand] : llvm::enumerate(getOperands())) {
    ArrayRef<int64_t> shape = shapeOf(operand);
    Read &read = rule.reads.emplace_back(
        Read{static_cast<unsigned>(number),
             llvm::map_to_vector<4>(shape, Access::whole)});
    if (shape.size() > 1 && shape[0] != 1)
      read.dims[0] = Access::parallel(0);
  }
  return rule;
}

bool DecodeOp::acceptsStrides(unsigned operand, ArrayRef<int64_t> strides,
                              rt::Device) {
  ArrayRef<int64_t> shape = shapeOf(getOperand(operand));
  bool isCache = shape.size() == 4;
  return isCache ? strides.back() == 1 || shape.back() == 1
                 : isPacked(shape, strides);
}

void DecodeOp::describe(const CallSite &site, LibraryCall &call) {
  ArrayRef<int64_t> key = shapeOf(getKey());
  rt::DecodeProblem problem{.type = getDType(elementOf(*this)),
                            .batch = site.loops[0].size(),
                            .heads = site.loops[1].size(),
                            .keyHeads = key[2],
                            .keys = key[1],
                            .headSize = key[3],
                            .valueSize = site.loops[2].size(),
                            .keyStrides = {},
                            .valueStrides = {},
                            .biasStrides = {},
                            .scale = getScale().convertToDouble(),
                            .zeroMaskedRows = getZeroMasked()};
  auto copyStrides = [&](OpOperand &operand, MutableArrayRef<int64_t> strides) {
    for (auto [to, size, stride] :
         llvm::zip(strides, shapeOf(operand.get()),
                   site.strides[operand.getOperandNumber()]))
      to = size == 1 ? 0 : stride;
  };
  if (!site.strides.empty()) {
    copyStrides(getKeyMutable(), problem.keyStrides);
    copyStrides(getValueMutable(), problem.valueStrides);
    copyStrides(getBiasMutable(), problem.biasStrides);
  }
  call.problem = problem;
}
