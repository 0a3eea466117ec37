//===- Attention.cpp - Recognising attention, however it is written -------===//
//
//   matmul(softmax(select(mask, matmul(q, k') * scale + bias, -inf)), v)
//     =>  attention(q, k, v) biases (bias, select(mask, 0, -inf))
//
// The scores are then never stored. Where this does not match, chunking along
// the heads or queries still bounds them.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

#include "Graph/Evaluator.h"

#include <cmath>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// Whether adding `value` to any plausible score gives just `value`.
static bool swallowsScores(Value value) {
  constexpr double kHuge = -1e30;
  return getUniformValue(value).value_or(0) < kHuge;
}

/// Skips the casts, and the reshapes of batch dimensions, that lead to `value`.
static Value skipTransparent(Value value) {
  while (value.hasOneUse() &&
         isa_and_nonnull<CastOp, ReshapeOp>(value.getDefiningOp())) {
    Value source = value.getDefiningOp()->getOperand(0);
    if (!isa<FloatType>(elementOf(source)) || rankOf(source) < 2 ||
        shapeOf(source).take_back(2) != shapeOf(value).take_back(2))
      break;
    value = source;
  }
  return value;
}

namespace {
/// A term of the scores: `factor * value`, or that where `condition` is
/// `selects` and zero elsewhere. It broadcasts to `shape`.
struct Bias {
  Value value;
  double factor;
  ArrayRef<int64_t> shape;
  Value condition = {};
  bool selects = false;
};

/// The input of a softmax, as scale * product + biases.
struct Scores {
  MatmulOp product;
  double scale = 1;
  SmallVector<Bias> biases = {};
  /// What scales the product by a tensor that is the same for all keys, as in
  /// cosine attention. It scales the queries instead.
  MapOp temperature = {};

  static std::optional<Scores> match(Value value, Scores outer, int depth = 0);
};
} // namespace

static bool isTemperature(Value factor, Value scores) {
  return scores.getDefiningOp<MatmulOp>() &&
         elementOf(factor) == elementOf(scores) && !getUniformValue(factor) &&
         (rankOf(factor) == 0 || shapeOf(factor).back() == 1);
}

std::optional<Scores> Scores::match(Value value, Scores outer, int depth) {
  constexpr int kMaxDepth = 8;
  value = skipTransparent(value);
  if (!value.hasOneUse() || depth > kMaxDepth)
    return std::nullopt;
  outer.product = value.getDefiningOp<MatmulOp>();
  if (outer.product)
    return outer;
  auto map = value.getDefiningOp<MapOp>();
  if (!map)
    return std::nullopt;

  Function function = map.getFunction();
  OperandRange operands =
      map.getInputs().drop_front(function == Function::Select);
  if (operands.size() != 2)
    return std::nullopt;
  for (unsigned side : {0, 1}) {
    Value other = operands[1 - side];
    double factor = getUniformValue(other).value_or(0);
    bool isScale = factor > 0 && std::isfinite(factor);
    Scores inner = outer;
    if (function == Function::Add)
      inner.biases.push_back({other, outer.scale, shapeOf(value)});
    else if (function == Function::Sub && side == 0)
      inner.biases.push_back({other, -outer.scale, shapeOf(value)});
    else if (function == Function::Mul && isScale)
      inner.scale *= factor;
    else if (function == Function::Div && isScale && side == 0)
      inner.scale /= factor;
    else if (function == Function::Select && swallowsScores(other) &&
             outer.biases.empty())
      inner.biases.push_back(
          {other, outer.scale, shapeOf(value), map.getOperand(0), side == 1});
    else if ((function == Function::Mul ||
              (function == Function::Div && side == 0)) &&
             isTemperature(other, operands[side]))
      inner.temperature = map;
    else
      continue;
    if (shapeOf(operands[side]) != shapeOf(value))
      continue;
    if (std::optional<Scores> scores = match(operands[side], inner, depth + 1))
      return scores;
  }
  return std::nullopt;
}

/// Gives `value`, whose batch dimensions broadcast to `from`, the two batch
/// dimensions `to`, or size 1 for those along which it stays the same.
static Value regroupBatch(Value value, ArrayRef<int64_t> from,
                          ArrayRef<int64_t> to, GraphBuilder &b) {
  value = b.expandTo(value, std::ssize(from) + 2);
  Shape source(shapeOf(value)), target = {1, 1};
  for (auto [inFrom, inTo] : getReshapeGroups(from, to)) {
    if (llvm::product_of(ArrayRef(source).slice(inFrom.begin, inFrom.size())) ==
        1)
      continue;
    llvm::copy(from.slice(inFrom.begin, inFrom.size()), &source[inFrom.begin]);
    llvm::copy(to.slice(inTo.begin, inTo.size()), &target[inTo.begin]);
  }
  llvm::append_range(target, shapeOf(value).take_back(2));
  return b.reshape(b.broadcast(value, source), target);
}

/// The bias's values in `element`, if that loses nothing.
static Value getNarrowValue(const Bias &bias, Type element) {
  Value value = bias.value;
  if (auto cast = value.getDefiningOp<CastOp>();
      cast && elementOf(value) != element)
    value = cast.getInput();
  bool isExact = elementOf(value) == element ||
                 (bias.condition && (getUniformValue(value) == -INFINITY ||
                                     computeType(element) == elementOf(value)));
  return isExact ? value : Value();
}

static Value buildBias(const Bias &bias, Type element, GraphBuilder &b) {
  Value value = getNarrowValue(bias, element);
  if (bias.condition) {
    // A finite fill stays finite, so that a row that is all masked is uniform.
    Value fill = b.constant(DenseElementsAttr::get(
        RankedTensorType::get({}, element),
        getUniformValue(value) == -INFINITY
            ? APFloat::getInf(cast<FloatType>(element).getFloatSemantics(),
                              true)
            : APFloat::getLargest(cast<FloatType>(element).getFloatSemantics(),
                                  true)));
    Value zero = b.scalar(0, element);
    return b.map(Function::Select, {bias.condition, bias.selects ? fill : zero,
                                    bias.selects ? zero : fill});
  }
  return b.create<MapOp>(shapeOf(value), element, Function::Mul,
                         ValueRange{value, b.scalarFor(bias.factor, value)});
}

static bool isPlain(MatmulOp op) {
  return op->getNumOperands() == 2 && op.getActivation() == Activation::None;
}

/// Splits `select(rows, 0, weights)`, with which ONNX's definition of attention
/// clears fully masked rows, into the weights and the rows. Else gives no rows.
static std::pair<Value, Value> splitClearedRows(Value value) {
  auto select = value.getDefiningOp<MapOp>();
  if (!select || select.getFunction() != Function::Select ||
      !value.hasOneUse() || getUniformValue(select.getOperand(1)) != 0.0 ||
      select.getOperand(2).getType() != value.getType())
    return {value, {}};
  Value rows = select.getOperand(0);
  if (rankOf(rows) > 0 && shapeOf(rows).back() != 1)
    return {value, {}};
  return {select.getOperand(2), rows};
}

static Value recogniseAttention(MatmulOp op, GraphBuilder &b) {
  auto [weights, cleared] = splitClearedRows(op.getLhs());
  auto softmax = skipTransparent(weights).getDefiningOp<SoftmaxOp>();
  if (!isPlain(op) || !softmax || softmax.getLog() || !softmax->hasOneUse() ||
      rankOf(softmax) < 2 || softmax.getDim() + 1 != shapeOf(softmax).size() ||
      shapeOf(op.getLhs()).drop_back(2) != shapeOf(op).drop_back(2))
    return {};
  std::optional<Scores> scores = Scores::match(softmax.getInput(), {});
  Type element = elementOf(op);
  if (!scores || !isPlain(scores->product) ||
      sizeOf(scores->product.getLhs()) == 0 ||
      elementOf(scores->product.getLhs()) != element ||
      elementOf(op.getRhs()) != element)
    return {};
  for (const Bias &bias : scores->biases)
    if (!getNarrowValue(bias, element) ||
        (bias.condition && element.isF16() &&
         getUniformValue(bias.value) != -INFINITY))
      return {};

  // The last batch dimension of the most finely split scores counts as heads.
  ArrayRef<int64_t> batch = shapeOf(scores->product).drop_back(2);
  ArrayRef<int64_t> finest = batch;
  for (const Bias &bias : scores->biases)
    if (bias.shape.size() - 2 > finest.size())
      finest = bias.shape.drop_back(2);
  int64_t heads = finest.empty() ? 1 : finest.back();
  Shape groups = {llvm::product_of(batch) / heads, heads};

  auto operand = [&](Value value, ArrayRef<int64_t> from,
                     ArrayRef<int64_t> order) {
    Value grouped = regroupBatch(value, from, groups, b);
    Shape shape(shapeOf(grouped));
    llvm::copy(groups, shape.begin());
    return b.transpose(b.broadcast(grouped, shape), order);
  };
  Value query = scores->product.getLhs();
  if (MapOp map = scores->temperature)
    query =
        b.map(map.getFunction(),
              {query, map.getOperand(map.getOperand(0) == scores->product)});
  query = operand(query, batch, {0, 2, 1, 3});
  Value key = operand(scores->product.getRhs(), batch, {0, 3, 1, 2});
  Value value = operand(op.getRhs(), shapeOf(op).drop_back(2), {0, 2, 1, 3});

  SmallVector<Value> biases;
  for (const Bias &bias : llvm::reverse(scores->biases))
    biases.push_back(regroupBatch(buildBias(bias, element, b),
                                  bias.shape.drop_back(2), groups, b));
  while (biases.size() > 2) {
    Value last = biases.pop_back_val();
    biases.back() = b.add(biases.back(), last);
  }
  Shape shape(shapeOf(query));
  shape.back() = shapeOf(value).back();
  Value attention =
      b.create<AttentionOp>(shape, element, query, key, value, biases, Value(),
                            APFloat(scores->scale));
  Value result = b.reshape(b.transpose(attention, {0, 2, 1, 3}), shapeOf(op));
  return cleared
             ? b.map(Function::Select, {cleared, b.scalar(0, element), result})
             : result;
}

/// Whether `mask` is causal. If so it narrows `past`, how many keys come before
/// that of the first query.
static bool absorbMask(Value mask, bool isInverted,
                       std::optional<int64_t> &past) {
  std::optional<int64_t> own = matchCausalMask(mask, isInverted);
  if (own)
    past = std::min(*own, past.value_or(*own));
  return own.has_value();
}

/// Returns what is left of the conjunction `mask` without its causal terms:
/// null if nothing is, or `mask` itself if it has none.
static Value dropCausalTerms(Value mask, ArrayRef<int64_t> matrix,
                             std::optional<int64_t> &past, GraphBuilder &b) {
  if (rankOf(mask) < 2 || shapeOf(mask).take_back(2) != matrix)
    return mask;
  if (absorbMask(mask, /*isInverted=*/false, past))
    return {};
  auto both = mask.getDefiningOp<MapOp>();
  if (!both || both.getFunction() != Function::And)
    return mask;
  Value lhs = dropCausalTerms(both.getOperand(0), matrix, past, b);
  Value rhs = dropCausalTerms(both.getOperand(1), matrix, past, b);
  if (lhs == both.getOperand(0) && rhs == both.getOperand(1))
    return mask;
  if (lhs && rhs)
    return b.map(Function::And, {lhs, rhs});
  return lhs ? lhs : rhs;
}

/// Returns the bias without its causal mask, in the manner of dropCausalTerms.
static Value dropCausalMask(Value bias, ArrayRef<int64_t> matrix,
                            bool isOnlyBias, std::optional<int64_t> &past,
                            GraphBuilder &b) {
  Value source = bias;
  if (auto reshape = bias.getDefiningOp<ReshapeOp>())
    source = reshape.getInput();
  auto select = source.getDefiningOp<MapOp>();
  if (!select || select.getFunction() != Function::Select ||
      rankOf(source) < 2 ||
      shapeOf(bias).take_back(rankOf(source)) != shapeOf(source) ||
      shapeOf(bias).take_back(2) != matrix)
    return bias;
  Value mask = select.getOperand(0);
  bool isInverted = getUniformValue(select.getOperand(1)) != 0.0;
  Value zero = select.getOperand(isInverted ? 2 : 1);
  Value fill = select.getOperand(isInverted ? 1 : 2);
  if (getUniformValue(zero) != 0.0 || !swallowsScores(fill) ||
      rankOf(mask) == 0)
    return bias;
  // With a finite fill, a row that something else masks whole attends to every
  // key, the later ones too.
  bool isInfinite = getUniformValue(fill) == -INFINITY;
  if ((isInfinite || isOnlyBias) && shapeOf(mask).take_back(2) == matrix &&
      absorbMask(mask, isInverted, past))
    return {};
  if (!isInfinite || isInverted)
    return bias;
  Value rest = dropCausalTerms(mask, matrix, past, b);
  if (!rest || rest == mask)
    return rest ? bias : rest;
  rest = b.expandTo(rest, 4);
  return b.create<MapOp>(shapeOf(rest), elementOf(bias), Function::Select,
                         ValueRange{rest, zero, fill});
}

/// Returns what is left of a bias of `op`, in the same manner.
template <typename OpT>
static Value simplifyBias(OpT op, Value bias, bool isOnlyBias,
                          std::optional<int64_t> &past, GraphBuilder &b) {
  // One element stays as it is: a broadcast is its canonical form.
  if (auto broadcast = bias.getDefiningOp<BroadcastOp>();
      broadcast && sizeOf(bias) > 1)
    bias = b.expandTo(broadcast.getInput(), 4);
  if (getUniformValue(bias) == 0.0)
    return {};
  return dropCausalMask(bias,
                        {shapeOf(op.getQuery())[1], shapeOf(op.getKey())[1]},
                        isOnlyBias, past, b);
}

static Value simplifyBiasOfGradient(AttentionGradientOp op, GraphBuilder &b) {
  std::optional<int64_t> past;
  if (op.getCausal())
    past = 0;
  Value bias =
      op.getBias() ? simplifyBias(op, op.getBias(), true, past, b) : Value();
  if (bias == op.getBias() || past.value_or(0) != 0)
    return {};
  return b.create<AttentionGradientOp>(
      shapeOf(op), elementOf(op), op.getQuery(), op.getKey(), op.getValue(),
      op.getAttended(), op.getGradient(), bias, op.getScale(),
      past.has_value());
}

static Value simplifyBiases(AttentionOp op, GraphBuilder &b) {
  if (rankOf(op) != 4)
    return {};
  SmallVector<Value> biases;
  std::optional<int64_t> past;
  if (op.getCausal())
    past = op.getPast();
  for (Value bias : op.getBiases())
    if (Value rest =
            simplifyBias(op, bias, op.getBiases().size() == 1, past, b))
      biases.push_back(rest);
  if (llvm::equal(biases, op.getBiases()))
    return {};
  return b.create<AttentionOp>(shapeOf(op), elementOf(op), op.getQuery(),
                               op.getKey(), op.getValue(), biases, Value(),
                               op.getScale(), past.has_value(),
                               op.getZeroMasked(), past.value_or(0));
}

/// If the `[batch, token, head, feature]` tensor repeats each of fewer heads,
/// returns how often, and a way to build those.
static std::pair<int64_t, std::function<Value(GraphBuilder &)>>
findRepeatedHeads(Value value) {
  auto transpose = value.getDefiningOp<TransposeOp>();
  Shape order =
      transpose ? Shape(transpose.getPermutation()) : Shape{0, 1, 2, 3};
  auto reshape =
      (transpose ? transpose.getInput() : value).getDefiningOp<ReshapeOp>();
  auto broadcast =
      reshape ? reshape.getInput().getDefiningOp<BroadcastOp>() : nullptr;
  if (!broadcast || rankOf(broadcast.getInput()) != 5)
    return {1, nullptr};
  int64_t head = order[2], repeats = shapeOf(broadcast)[head + 1];
  Shape fewer(shapeOf(broadcast)), once = fewer;
  fewer.erase(fewer.begin() + head + 1);
  once[head + 1] = 1;
  Shape merged = fewer;
  merged[head] *= repeats;
  if (ArrayRef(once) != shapeOf(broadcast.getInput()) ||
      ArrayRef(merged) != shapeOf(reshape))
    return {1, nullptr};
  return {repeats, [=, source = broadcast.getInput()](GraphBuilder &b) {
            return b.transpose(b.reshape(source, fewer), order);
          }};
}

/// Models repeat their keys for each query head as soon as there is a mask.
static Value shareKeyHeads(AttentionOp op, GraphBuilder &b) {
  if (rankOf(op) != 4)
    return {};
  auto [ofKey, buildKey] = findRepeatedHeads(op.getKey());
  auto [ofValue, buildValue] = findRepeatedHeads(op.getValue());
  if (ofKey <= 1 || ofKey != ofValue)
    return {};
  Value key = buildKey(b), value = buildValue(b);
  auto shared = cast<AttentionOp>(b.builder.clone(*op));
  shared.getKeyMutable().assign(key);
  shared.getValueMutable().assign(value);
  return shared;
}

/// If `value` is a view of a tensor times a positive number, returns that view
/// of the tensor, and multiplies `scale` by the number.
static Value takeFactor(Value value, double &scale, GraphBuilder &b) {
  Operation *op = value.getDefiningOp();
  if (!op || !value.hasOneUse())
    return {};
  if (isa<ReshapeOp, TransposeOp>(op)) {
    Value source = takeFactor(op->getOperand(0), scale, b);
    Operation *view = source ? b.builder.clone(*op) : nullptr;
    if (view)
      view->setOperand(0, source);
    return view ? view->getResult(0) : Value();
  }
  auto map = dyn_cast<MapOp>(op);
  if (!map || map.getOperand(0).getType() != value.getType() ||
      !llvm::is_contained({Function::Mul, Function::Div}, map.getFunction()))
    return {};
  double number = getUniformValue(map.getOperand(1)).value_or(0);
  if (!std::isnormal(static_cast<float>(number)) || number < 0)
    return {};
  scale *= map.getFunction() == Function::Mul ? number : 1 / number;
  return map.getOperand(0);
}

/// Many models scale their queries or keys, in place of their scores.
static Value absorbScale(AttentionOp op, GraphBuilder &b) {
  for (unsigned operand : {0, 1}) {
    double scale = op.getScale().convertToDouble();
    if (Value unscaled = takeFactor(op.getOperand(operand), scale, b)) {
      auto scaled = cast<AttentionOp>(b.builder.clone(*op));
      scaled.setOperand(operand, unscaled);
      scaled.setScale(APFloat(scale));
      return scaled;
    }
  }
  return {};
}

/// Whether a cast to `element` plainly loses nothing, as that of a mask.
static bool fitsIn(Type element, Value value, int depth = 0) {
  constexpr int kMaxDepth = 8;
  if (elementOf(value) == element)
    return true;
  if (std::optional<double> number = getUniformValue(value))
    return roundTo(element, *number).convertToDouble() == *number;
  Operation *op = value.getDefiningOp();
  auto map = dyn_cast_or_null<MapOp>(op);
  bool selects = map && map.getFunction() == Function::Select;
  return depth < kMaxDepth &&
         (selects || isa_and_nonnull<ViewOpInterface, CastOp, PadOp>(op)) &&
         llvm::all_of(
             op->getOperands().drop_front(selects),
             [&](Value from) { return fitsIn(element, from, depth + 1); });
}

/// The libraries take operands of one type: the biases', if they need it.
static Value unifyTypes(AttentionOp op, GraphBuilder &b) {
  Type element = elementOf(op);
  if (llvm::all_of(op.getBiases(),
                   [&](Value bias) { return elementOf(bias) == element; }))
    return {};
  if (!llvm::all_of(op.getBiases(),
                    [&](Value bias) { return fitsIn(element, bias); }))
    element = computeType(element);
  auto operands = llvm::map_to_vector(op.getOperands(), [&](Value operand) {
    return b.cast(operand, element);
  });
  return b.cast(
      b.create<AttentionOp>(shapeOf(op), element, operands, op->getAttrs()),
      elementOf(op));
}

void autochunk::addAttentionRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, foldComparison);
  addRewrite(patterns, recogniseAttention);
  addRewrite(patterns, simplifyBiases);
  addRewrite(patterns, simplifyBiasOfGradient);
  addRewrite(patterns, shareKeyHeads);
  addRewrite(patterns, absorbScale);
  addRewrite(patterns, unifyTypes);
}
