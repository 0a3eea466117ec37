//===- LayerOps.cpp - Norms, attention, recurrence and quantisation -------===//

#include "Node.h"

#include <cmath>

using namespace llvm;

namespace autochunk::importer {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Tensor subtractZeroPoint(Tensor x, Tensor zeroPoint, int64_t axis) {
  x = x.cast(DType::I32);
  if (!zeroPoint)
    return x;
  zeroPoint = zeroPoint.cast(DType::I32);
  return x -
         (zeroPoint.rank() == 1 ? zeroPoint.along(axis, x.rank()) : zeroPoint);
}

Tensor quantize(Tensor x, Tensor zeroPoint) {
  DType type = zeroPoint.type();
  require(!isFloat(type), "the zero point {0} is not an integer", zeroPoint);
  x = x.widen();
  auto [lowest, highest] = getLimits(type);
  return clamp(x.map(Function::Round) + zeroPoint.cast(x.type()), lowest,
               highest)
      .cast(type);
}

namespace {

//===----------------------------------------------------------------------===//
// Norms
//===----------------------------------------------------------------------===//

double getEpsilon(Node &node) { return node.getFloat("epsilon", 1e-5); }

/// Statistics have f32 or more anyway, so only a wish for f64 needs a cast.
Tensor toStashType(Node &node, Tensor x) {
  return node.findType("stash_type") == DType::F64 ? x.cast(DType::F64) : x;
}

Tensor normalize(Node &node, Tensor x, Ints axes, int64_t groups = 0,
                 bool rms = false) {
  mlir::Builder builder(x.graph().context());
  auto ifGrouped = [&](int64_t value) {
    return groups ? builder.getI64IntegerAttr(value) : nullptr;
  };
  return x.graph().create<graph::NormOp>(x.shape(), x.type(), x, axes,
                                         APFloat(getEpsilon(node)),
                                         ifGrouped(groups), ifGrouped(1), rms);
}

/// The mean and the biased variance.
std::pair<Tensor, Tensor> getMoments(Tensor x, Ints axes) {
  Tensor both = x.graph().create<graph::MomentsOp>(
      join({2, graph::getReducedShape(Reducer::Mean, x.shape(), x.axes(axes))}),
      x.widen().type(), x, axes, /*groups=*/nullptr, /*group_dim=*/nullptr);
  return {both.at(0, 0), both.at(0, 1)};
}

Tensors batchNorm(Node &node) {
  Tensor x = node.input(0);
  auto perChannel = [&](size_t index) {
    return node.input(index)
        .withRank(1)
        .cast(x.widen().type())
        .along(x.rank() > 1, x.rank());
  };
  Tensor mean = perChannel(3), variance = perChannel(4);
  double momentum = node.getFloat("momentum", 0.9);
  if (!node.getFlag("spatial", true))
    unsupported("statistics for each position");

  Tensors running;
  if (node.getFlag("training_mode")) {
    std::tie(mean, variance) = getMoments(x, join({0, range(2, x.rank())}));
    for (auto [index, batch] : {std::pair(3, mean), std::pair(4, variance)})
      running.push_back((perChannel(index) * momentum + batch * (1 - momentum))
                            .reshape(node.input(index).shape())
                            .cast(node.input(index).type()));
  }
  Tensors results = {x.graph().create<graph::BatchNormOp>(
      x.shape(), x.type(), x, mean, variance, perChannel(1), perChannel(2),
      APFloat(getEpsilon(node)), /*centred=*/!running.empty())};
  append_range(results, running);
  return results;
}

Tensor instanceNorm(Node &node) {
  Tensor x = node.input(0);
  return normalize(node, x, range(2, x.rank())) *
             node.input(1).along(1, x.rank()) +
         node.input(2).along(1, x.rank());
}

Tensor groupNorm(Node &node) {
  Tensor x = node.input(0);
  int64_t groups = node.getInt("num_groups");
  require(groups > 0, "num_groups is {0}", groups);
  auto perChannel = [&](Tensor values) {
    // Until opset 21, there was a value for each group.
    if (values.withRank(1).size() != x.dim(1))
      values = values.repeat(1, x.dim(1) / groups).merge(0, 2);
    return values.along(1, x.rank());
  };
  Tensor y = normalize(node, toStashType(node, x), range(1, x.rank()), groups);
  return y.cast(x.type()) * perChannel(node.input(1)) +
         perChannel(node.input(2));
}

Shape getTrailingAxes(Node &node, Tensor x) {
  return range(x.axis(node.getInt("axis", -1)), x.rank());
}

Tensors layerNorm(Node &node) {
  Tensor x = node.input(0), stashed = toStashType(node, x);
  Shape axes = getTrailingAxes(node, x);
  Tensor y = normalize(node, stashed, axes).cast(x.type()) * node.input(1);
  if (Tensor bias = node.optional(2))
    y = y + bias;
  auto [mean, variance] = getMoments(stashed, axes);
  DType type = node.findType("stash_type").value_or(DType::F32);
  return {y, mean.cast(type),
          (variance + getEpsilon(node)).map(Function::Rsqrt).cast(type)};
}

Tensor rmsNorm(Node &node) {
  Tensor x = toStashType(node, node.input(0)), scale = node.input(1);
  return normalize(node, x, getTrailingAxes(node, x), /*groups=*/0,
                   /*rms=*/true)
             .cast(scale.type()) *
         scale;
}

//===----------------------------------------------------------------------===//
// Attention
//===----------------------------------------------------------------------===//

/// Swaps [batch, head, token, feature] and [batch, token, head, feature].
Tensor swapHeads(Tensor x) { return x.withRank(4).transpose({0, 2, 1, 3}); }

/// Gives [batch, token, head, feature]. The attribute `heads` says how a tensor
/// of rank 3 divides.
Tensor toTokenMajor(Node &node, Tensor x, StringRef heads) {
  if (x.rank() == 3)
    return x.split(2, {node.getInt(heads), -1});
  node.ignore(heads);
  return swapHeads(x);
}

Tensor fromTokenMajor(Tensor x, int64_t rank) {
  return rank == 3 ? x.merge(2, 4) : swapHeads(x);
}

/// What Attention adds to its scores, [batch, head, query, key], if anything.
Tensor getAttentionBias(Node &node, Tensor query, int64_t keys, int64_t past,
                        bool causal) {
  Graph &graph = node.graph();
  Tensor bias, mask = node.optional(3), lengths = node.optional(6);
  auto allow = [&](Tensor condition) {
    bias = select(condition, bias ? bias : query.scalar(0), -kInfinity);
  };
  if (mask) {
    if (mask.type() == DType::Bool)
      allow(mask);
    else
      bias =
          mask.type() == query.widen().type() ? mask : mask.cast(query.type());
    require(mask.dim(-1) <= keys, "the mask {0} has too many keys", mask);
    bias = bias.pad(-1, 0, keys - mask.dim(-1), -kInfinity);
  }

  Tensor key = graph.iota(keys), row = graph.iota(query.dim(1)).unsqueeze(1);
  if (lengths) {
    lengths = lengths.along(0, 4);
    allow(key < lengths);
  }
  row = lengths ? row + lengths - query.dim(1) : row + past;
  if (causal)
    allow(key <= row);
  if (int64_t size = node.getInt("left_window_size", -1); size >= 0)
    allow(row - key <= size);
  if (int64_t size = node.getInt("right_window_size", -1); size >= 0)
    allow(key - row <= size);
  return bias ? bias.along(4 - bias.rank(), 4) : bias;
}

/// Attention step by step, for the variants that graph.attention lacks. Gives
/// the result, and the scores at the stage that the node asks for.
std::pair<Tensor, Tensor> spellOutAttention(Node &node, Tensor query,
                                            Tensor key, Tensor value,
                                            Tensor bias, double scale) {
  require(key.dim(2) > 0, "the key {0} has no heads", key);
  auto perQueryHead = [&](Tensor x) {
    return swapHeads(x)
        .repeat(2, query.dim(2) / key.dim(2))
        .merge(1, 3)
        .widen();
  };
  Tensor scores =
      matmul(swapHeads(query).widen(), perQueryHead(key).moveAxis(2, 3)) *
      scale;
  Tensors stages = {scores};
  if (double cap = node.getFloat("softcap", 0); cap > 0)
    scores = (scores / cap).map(Function::Tanh) * cap;
  stages.push_back(scores);
  stages.push_back(bias ? scores + bias.widen() : scores);
  bool precise = node.findType("softmax_precision") == DType::F64;
  Tensor weights = stages.back()
                       .cast(precise ? DType::F64 : scores.type())
                       .softmax(3)
                       .cast(scores.type());
  if (bias)
    weights = select(bias.reduce(Reducer::Max, 3) <= -kInfinity, 0, weights);
  stages.push_back(weights);

  int64_t stage = node.getInt("qk_matmul_output_mode", 0);
  require(stage >= 0 && stage < 4, "qk_matmul_output_mode is {0}", stage);
  return {swapHeads(matmul(weights, perQueryHead(value))).cast(query.type()),
          stages[stage].cast(query.type())};
}

Tensors attention(Node &node) {
  Tensor query = toTokenMajor(node, node.input(0), "q_num_heads");
  auto withPast = [&](size_t index, size_t pastIndex) {
    Tensor x = toTokenMajor(node, node.input(index), "kv_num_heads");
    Tensor past = node.optional(pastIndex);
    return past ? concatenate({swapHeads(past), x}, 1) : x;
  };
  Tensor key = withPast(1, 4), value = withPast(2, 5);
  int64_t past = node.optional(4) ? node.input(4).dim(2) : 0;
  double scale = node.getFloat("scale", 1 / std::sqrt(query.dim(3)));
  bool causal = node.getFlag("is_causal");

  Tensor y, scores;
  if (node.getFloat("softcap", 0) > 0 || node.wants(3) ||
      node.findType("softmax_precision") == DType::F64 ||
      value.type() != query.type()) {
    Tensor bias = getAttentionBias(node, query, key.dim(1), past, causal);
    std::tie(y, scores) = spellOutAttention(
        node, query, key, value.cast(query.type()), bias, scale);
  } else {
    node.ignore("qk_matmul_output_mode");
    bool isAligned = past == 0 && !node.optional(6);
    SmallVector<mlir::Value> biases;
    if (Tensor bias = getAttentionBias(node, query, key.dim(1), past,
                                       causal && !isAligned))
      biases.push_back(bias);
    y = node.graph().create<graph::AttentionOp>(
        join({query.shape().drop_back(), value.dim(3)}), query.type(), query,
        key, value, biases, mlir::Value(), APFloat(scale), causal && isAligned,
        /*zero_masked=*/!biases.empty());
  }
  return {fromTokenMajor(y, node.input(0).rank()), swapHeads(key),
          swapHeads(value), scores};
}

Tensor rotaryEmbedding(Node &node) {
  Tensor x = toTokenMajor(node, node.input(0), "num_heads");
  int64_t size = node.getInt("rotary_embedding_dim", 0);
  size = size ? size : x.dim(3);
  // A pair's two elements lie along `side`.
  bool interleaved = node.getFlag("interleaved");
  int64_t side = interleaved ? 4 : 3;
  Tensor pairs =
      x.slice(3, 0, size).split(3, interleaved ? Shape{-1, 2} : Shape{2, -1});
  auto table = [&](size_t index) {
    Tensor cache = node.input(index), ids = node.optional(3);
    return (ids ? cache.take(0, ids) : cache).withRank(3).unsqueeze(2);
  };
  Tensor cos = table(1), sin = table(2);
  Tensor a = pairs.at(side, 0), b = pairs.at(side, 1);
  Tensor rotated = stack({a * cos - b * sin, a * sin + b * cos}, side);
  return fromTokenMajor(
      concatenate({rotated.merge(3, 5), x.slice(3, size, x.dim(3) - size)}, 3),
      node.input(0).rank());
}

//===----------------------------------------------------------------------===//
// Recurrent layers, which are unrolled
//===----------------------------------------------------------------------===//

/// One direction of a recurrent layer.
struct Cell {
  /// The `count` gates from `first` on, of gates side by side.
  Tensor gates(Tensor all, int64_t first, int64_t count = 1) const {
    return all.slice(-1, first * size, count * size);
  }
  /// What the hidden state adds to those gates.
  Tensor recur(Tensor hidden, int64_t first, int64_t count) const {
    Tensor product = matmul(hidden, gates(recurrence, first, count));
    return bias ? product + gates(bias, first, count) : product;
  }
  Tensor activate(size_t which, Tensor x) const {
    return (clip ? clamp(x, -*clip, *clip) : x).map(activations[which]);
  }

  Node &node;
  int64_t direction, size;
  Tensor recurrence, bias;
  ArrayRef<Function> activations;
  std::optional<double> clip;
};

/// Gives the next state from the input's share of the gates.
using Step = Tensors(const Cell &, Tensor fromInput, ArrayRef<Tensor> state);

Tensors stepRnn(const Cell &cell, Tensor fromInput, ArrayRef<Tensor> state) {
  return {cell.activate(0, fromInput + cell.recur(state[0], 0, 1))};
}

Tensors stepGru(const Cell &cell, Tensor fromInput, ArrayRef<Tensor> state) {
  Tensor hidden = state[0];
  Tensor both =
      cell.activate(0, cell.gates(fromInput, 0, 2) + cell.recur(hidden, 0, 2));
  Tensor update = cell.gates(both, 0), reset = cell.gates(both, 1);
  Tensor recalled = cell.node.getFlag("linear_before_reset")
                        ? reset * cell.recur(hidden, 2, 1)
                        : cell.recur(reset * hidden, 2, 1);
  Tensor candidate = cell.activate(1, cell.gates(fromInput, 2) + recalled);
  return {(1 - update) * candidate + update * hidden};
}

Tensors stepLstm(const Cell &cell, Tensor fromInput, ArrayRef<Tensor> state) {
  Tensor all = fromInput + cell.recur(state[0], 0, 4);
  auto gate = [&](int64_t index, Tensor memory) {
    Tensor sum = cell.gates(all, index);
    if (Tensor peepholes = cell.node.optional(7))
      sum = sum + cell.gates(peepholes.at(0, cell.direction), index) * memory;
    return cell.activate(0, sum);
  };
  Tensor input = gate(0, state[1]);
  Tensor forget =
      cell.node.getFlag("input_forget") ? 1 - input : gate(2, state[1]);
  Tensor memory =
      forget * state[1] + input * cell.activate(1, cell.gates(all, 3));
  return {gate(1, memory) * memory.map(cell.activations[2]), memory};
}

SmallVector<Function> getActivations(Node &node, ArrayRef<Function> defaults,
                                     int64_t directions) {
  SmallVector<Function> functions;
  for (StringRef name : node.getStrings("activations")) {
    if (!is_contained({"Relu", "Sigmoid", "Tanh"}, name))
      unsupported("activation {0}", quote(name));
    functions.push_back(*graph::symbolizeFunction(name.lower()));
  }
  if (functions.empty())
    for (int64_t i = 0; i < directions; ++i)
      append_range(functions, defaults);
  require(functions.size() >= directions * defaults.size(),
          "there are too few activations");
  return functions;
}

Tensors unroll(Node &node, Step *step, int64_t numStates,
               ArrayRef<Function> defaults) {
  // Axes are [time or direction, batch, feature], unless the batch is first.
  int64_t outer = node.getFlag("layout");
  Tensor x = node.input(0).withRank(3).moveAxis(outer, 0);
  Tensor weights = node.input(1).withRank(3), biases = node.optional(3);
  Tensor recurrences = node.input(2).withRank(3), lengths = node.optional(4);
  StringRef way =
      node.getChoice("direction", {"forward", "reverse", "bidirectional"});
  int64_t directions = way == "bidirectional" ? 2 : 1;
  SmallVector<Function> functions = getActivations(node, defaults, directions);

  Tensors outputs;
  SmallVector<Tensors> finals(numStates);
  for (int64_t direction : range(0, directions)) {
    Tensor bias = biases ? biases.at(0, direction).split(0, {2, -1}) : biases;
    Cell cell{node,
              direction,
              node.getInt("hidden_size", recurrences.dim(2)),
              recurrences.at(0, direction).transpose({1, 0}),
              bias ? bias.at(0, 1) : bias,
              ArrayRef(functions).drop_front(direction * defaults.size()),
              node.findFloat("clip")};
    require(cell.size == recurrences.dim(2), "hidden_size does not fit {0}",
            recurrences);
    Tensor fromInput = matmul(x, weights.at(0, direction).transpose({1, 0}));
    fromInput = bias ? fromInput + bias.at(0, 0) : fromInput;

    Tensors state, hidden;
    for (int64_t i : range(0, numStates)) {
      Tensor given = node.optional(5 + i);
      state.push_back(given ? given.at(outer, direction)
                            : x.scalar(0).broadcast({x.dim(1), cell.size}));
    }
    bool backward = direction == 1 || way == "reverse";
    for (int64_t i = 0; i < x.dim(0); ++i) {
      int64_t time = backward ? x.dim(0) - 1 - i : i;
      Tensors next = step(cell, fromInput.at(0, time), state);
      hidden.push_back(next[0]);
      if (lengths) {
        Tensor running = lengths.unsqueeze(1) > time;
        hidden.back() = select(running, next[0], 0);
        for (auto [fresh, old] : zip(next, state))
          fresh = select(running, fresh, old);
      }
      state = next;
    }
    if (backward)
      std::reverse(hidden.begin(), hidden.end());
    outputs.push_back(stack(hidden, outer));
    for (auto [list, last] : zip(finals, state))
      list.push_back(last);
  }
  Tensors results = {stack(outputs, outer + 1)};
  for (const Tensors &list : finals)
    results.push_back(stack(list, outer));
  return results;
}

Tensors rnn(Node &node) { return unroll(node, stepRnn, 1, Function::Tanh); }

Tensors gru(Node &node) {
  return unroll(node, stepGru, 1, {Function::Sigmoid, Function::Tanh});
}

Tensors lstm(Node &node) {
  return unroll(node, stepLstm, 2,
                {Function::Sigmoid, Function::Tanh, Function::Tanh});
}

//===----------------------------------------------------------------------===//
// Quantisation
//===----------------------------------------------------------------------===//

/// Broadcasts a scale or zero point that is per tensor, per axis or per block.
Tensor spread(Node &node, Tensor values, Tensor x) {
  int64_t axis = node.getInt("axis", 1), block = node.getInt("block_size", 0);
  if (values.size() == 1)
    return values.reshape({});
  if (block > 0)
    return values.take(axis, node.graph().iota(x.dim(axis)) / block);
  return values.withRank(1).along(axis, x.rank());
}

Tensor quantizeLinear(Node &node) {
  Tensor x = node.input(0), zeroPoint = node.optional(2);
  Tensor scale = spread(node, node.input(1), x);
  DType precision = node.findType("precision").value_or(scale.type());
  DType type = node.findType("output_dtype").value_or(DType::U8);
  node.ignore("saturate");
  Tensor ratio = x.cast(precision).widen() / scale.cast(precision).widen();
  return quantize(ratio.cast(precision), zeroPoint
                                             ? spread(node, zeroPoint, x)
                                             : node.graph().scalar(type, 0));
}

Tensor dequantizeLinear(Node &node) {
  Tensor x = node.input(0), scale = spread(node, node.input(1), x);
  if (Tensor zeroPoint = node.optional(2))
    x = x.cast(DType::I32) - spread(node, zeroPoint, x).cast(DType::I32);
  return (x.cast(scale.widen().type()) * scale.widen())
      .cast(node.findType("output_dtype").value_or(scale.type()));
}

Tensors dynamicQuantizeLinear(Node &node) {
  Tensor x = node.input(0);
  Shape axes = range(0, x.rank());
  Tensor low = min(x.reduce(Reducer::Min, axes).reshape({}), 0);
  Tensor high = max(x.reduce(Reducer::Max, axes).reshape({}), 0);
  Tensor scale = select(equal(high, low), 1, (high - low) / 255);
  Tensor zeroPoint = quantize(-low / scale, node.graph().scalar(DType::U8, 0));
  return {quantize(x / scale, zeroPoint), scale, zeroPoint};
}

Tensor multiplyIntegers(Tensor a, Tensor aZero, Tensor b, Tensor bZero) {
  return matmul(subtractZeroPoint(a, aZero, a.rank() > 1 ? -2 : -1),
                subtractZeroPoint(b, bZero, -1));
}

Tensor matMulInteger(Node &node) {
  return multiplyIntegers(node.input(0), node.optional(2), node.input(1),
                          node.optional(3));
}

Tensor qLinearMatMul(Node &node) {
  Tensor sums = multiplyIntegers(node.input(0), node.input(2), node.input(3),
                                 node.input(5));
  auto perRow = [](Tensor x) {
    return x.rank() == 1 && x.size() > 1 ? x.unsqueeze(1) : x;
  };
  Tensor scale = perRow(node.input(1)).widen() * node.input(4).widen() /
                 perRow(node.input(6)).widen();
  return quantize(sums.cast(scale.type()) * scale, perRow(node.input(7)));
}

constexpr Converter converters[] = {
    {"Attention", attention},
    {"BatchNormalization", batchNorm, /*since=*/7},
    {"DequantizeLinear", dequantizeLinear},
    {"DynamicQuantizeLinear", dynamicQuantizeLinear},
    {"GRU", gru},
    {"GroupNormalization", groupNorm},
    {"InstanceNormalization", instanceNorm},
    {"LSTM", lstm},
    {"LayerNormalization", layerNorm},
    {"MatMulInteger", matMulInteger},
    {"QLinearMatMul", qLinearMatMul},
    {"QuantizeLinear", quantizeLinear},
    {"RMSNormalization", rmsNorm},
    {"RNN", rnn},
    {"RotaryEmbedding", rotaryEmbedding},
};

} // namespace

ArrayRef<Converter> getLayerConverters() { return converters; }

} // namespace autochunk::importer
