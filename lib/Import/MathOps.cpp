//===- MathOps.cpp - Element-wise operators, reductions and products ------===//

#include "Node.h"

#include "llvm/ADT/StringExtras.h"

using namespace llvm;

namespace autochunk::importer {
namespace {

//===----------------------------------------------------------------------===//
// Element by element
//===----------------------------------------------------------------------===//

template <Function function>
Tensor unary(Node &node) {
  return node.input(0).map(function);
}

template <Function function>
Tensor binary(Node &node) {
  return map(function, node.input(0), node.input(1));
}

template <Function function>
Tensor variadic(Node &node) {
  Tensor result = node.input(0);
  for (Tensor next : node.inputs(1))
    result = map(function, result, next);
  return result;
}

/// Evaluates `formula` in f32 at least, so that its constants are not rounded.
template <Tensor (*formula)(Node &, Tensor)>
Tensor activation(Node &node) {
  Tensor x = node.input(0);
  return formula(node, x.toFloat()).cast(x.type());
}

Tensor elu(Node &node, Tensor x) {
  return select(x < 0, node.getFloat("alpha", 1) * x.map(Function::Expm1), x);
}

Tensor selu(Node &node, Tensor x) {
  double alpha = node.getFloat("alpha", 1.67326319217681884765625);
  double gamma = node.getFloat("gamma", 1.05070102214813232421875);
  return gamma * select(x < 0, alpha * x.map(Function::Expm1), x);
}

Tensor celu(Node &node, Tensor x) {
  double alpha = node.getFloat("alpha", 1);
  return max(x, 0) + min(alpha * (x / alpha).map(Function::Expm1), 0);
}

Tensor leakyRelu(Node &node, Tensor x) {
  return select(x < 0, node.getFloat("alpha", 0.01) * x, x);
}

Tensor thresholdedRelu(Node &node, Tensor x) {
  return select(x > node.getFloat("alpha", 1), x, 0);
}

Tensor hardSigmoid(Node &node, Tensor x) {
  return clamp(node.getFloat("alpha", 0.2) * x + node.getFloat("beta", 0.5), 0,
               1);
}

Tensor hardSwish(Node &, Tensor x) { return x * clamp(x / 6 + 0.5, 0, 1); }

Tensor softsign(Node &, Tensor x) { return x / (x.map(Function::Abs) + 1); }

Tensor softplus(Node &, Tensor x) {
  Tensor tail = (-x.map(Function::Abs)).map(Function::Exp);
  return max(x, 0) + tail.map(Function::Log1p);
}

Tensor mish(Node &node, Tensor x) {
  return x * softplus(node, x).map(Function::Tanh);
}

Tensor swish(Node &node, Tensor x) {
  double alpha = node.getFloat("alpha", 1);
  return alpha == 1 ? x.map(Function::Silu)
                    : x * (alpha * x).map(Function::Sigmoid);
}

Tensor shrink(Node &node, Tensor x) {
  double bias = node.getFloat("bias", 0), bound = node.getFloat("lambd", 0.5);
  return select(x < -bound, x + bias, select(x > bound, x - bias, 0));
}

Tensor gelu(Node &node) {
  bool exact = node.getChoice("approximate", {"none", "tanh"}) == "none";
  return node.input(0).map(exact ? Function::Gelu : Function::GeluTanh);
}

Tensor pRelu(Node &node) {
  Tensor x = node.input(0);
  return select(x < 0, x * node.input(1), x);
}

Tensor clip(Node &node) {
  Tensor x = node.input(0);
  auto limit = [&](Function function, StringRef name, size_t index) {
    if (std::optional<double> bound = node.findFloat(name))
      x = map(function, x, *bound);
    else if (Tensor bound = node.optional(index))
      x = map(function, x, bound);
  };
  limit(Function::Max, "min", 1);
  limit(Function::Min, "max", 2);
  return x;
}

Tensor power(Node &node) {
  Tensor base = node.input(0), exponent = node.input(1);
  if (exponent.isConstant(2) && exponent.rank() <= base.rank())
    return base * base;
  Tensor wide = isFloat(exponent.type()) ? base.toFloat() : base.widen();
  return map(Function::Pow, wide, exponent.cast(wide.type())).cast(base.type());
}

Tensor modulo(Node &node) {
  return map(node.getFlag("fmod") ? Function::Rem : Function::Mod,
             node.input(0), node.input(1));
}

/// A shift that is negative or too wide leaves only the sign's fill.
Tensor bitShift(Node &node) {
  Tensor x = node.input(0), bits = node.input(1);
  int64_t width = 8 * rt::byteWidth(x.type());
  Tensor valid = (bits >= 0) & (bits < width);
  bits = select(valid, bits, 0);
  if (node.getChoice("direction", {"LEFT", "RIGHT"}) == "LEFT")
    return select(valid, map(Function::Shl, x, bits), 0);
  Tensor fill = select(x < 0, x.scalar(-1), 0);
  return select(valid, map(Function::Shr, x, bits), fill);
}

Tensor isInf(Node &node) {
  Tensor x = node.input(0), result = x.map(Function::IsInf);
  if (!node.getFlag("detect_negative", true))
    result = result & (x > 0);
  if (!node.getFlag("detect_positive", true))
    result = result & (x < 0);
  return result;
}

Tensor castTo(Node &node, DType type) {
  // These only concern the 8-bit floats, which we refuse.
  node.ignore("saturate");
  node.ignore("round_mode");
  return node.input(0).cast(type);
}

//===----------------------------------------------------------------------===//
// Reductions
//===----------------------------------------------------------------------===//

/// Finds the axes for `formula`, which keeps them with size 1.
template <Tensor (*formula)(Tensor, Ints)>
Tensor reduction(Node &node) {
  Tensor x = node.input(0);
  Shape axes = x.axes(node.findInts("axes", 1).value_or(Shape()));
  if (!node.getFlag("noop_with_empty_axes") && axes.empty())
    axes = range(0, x.rank());
  Tensor result = formula(x, axes).cast(x.type());
  return node.getFlag("keepdims", true) ? result : result.squeeze(axes);
}

template <Reducer reducer>
Tensor plain(Tensor x, Ints axes) {
  return x.reduce(reducer, axes);
}

Tensor mean(Tensor x, Ints axes) {
  return (isFloat(x.type()) ? x : x.toFloat()).reduce(Reducer::Mean, axes);
}

Tensor sumSquare(Tensor x, Ints axes) {
  x = x.widen();
  return (x * x).sum(axes);
}

Tensor l1(Tensor x, Ints axes) { return x.map(Function::Abs).sum(axes); }

Tensor l2(Tensor x, Ints axes) {
  return sumSquare(x.toFloat(), axes).map(Function::Sqrt);
}

Tensor logSum(Tensor x, Ints axes) {
  return x.toFloat().sum(axes).map(Function::Log);
}

Tensor logSumExp(Tensor x, Ints axes) {
  x = x.toFloat();
  Tensor largest = x.reduce(Reducer::Max, axes);
  Tensor shift = select(largest.map(Function::IsInf), 0, largest);
  return logSum((x - shift).map(Function::Exp), axes) + shift;
}

template <Reducer reducer>
Tensor argReduction(Node &node) {
  Tensor x = node.input(0);
  int64_t axis = x.axis(node.getInt("axis", 0));
  Tensor index = node.getFlag("select_last_index")
                     ? (x.dim(axis) - 1) - x.flip(axis).reduce(reducer, axis)
                     : x.reduce(reducer, axis);
  return node.getFlag("keepdims", true) ? index : index.squeeze(axis);
}

template <Combiner combiner>
Tensor cumulative(Node &node) {
  Tensor x = node.input(0);
  int64_t axis = x.axis(node.input(1).toInt());
  bool reverse = node.getFlag("reverse");
  if (reverse)
    x = x.flip(axis);
  if (node.getFlag("exclusive"))
    x = x.pad(axis, 1, -1, combiner == Combiner::Sum ? 0 : 1);
  x = x.scan(combiner, axis);
  return reverse ? x.flip(axis) : x;
}

Tensors topK(Node &node) {
  Tensor x = node.input(0);
  int64_t axis = x.axis(node.getInt("axis", -1));
  std::optional<int64_t> count = node.findInt("k");
  node.ignore("sorted");
  Tensor order = x.argsort(axis, node.getFlag("largest", true))
                     .slice(axis, 0, count ? *count : node.input(1).toInt());
  return {x.takeAlong(axis, order), order};
}

/// Before opset 13, these operators treat all axes from `axis` on as one.
template <Tensor (*formula)(Tensor, int64_t)>
Tensor softmaxFamily(Node &node) {
  Tensor x = node.input(0);
  int64_t axis = x.axis(node.getInt("axis", node.opset() < 13 ? 1 : -1));
  if (node.opset() >= 13)
    return formula(x, axis);
  return formula(x.merge(axis, x.rank()), axis).reshape(x.shape());
}

template <bool log>
Tensor softmax(Tensor x, int64_t axis) {
  return x.softmax(axis, log);
}

Tensor hardmax(Tensor x, int64_t axis) {
  return equal(x.positions(axis), x.reduce(Reducer::ArgMax, axis))
      .cast(x.type());
}

Tensor lpNormalization(Node &node, Tensor x) {
  int64_t axis = x.axis(node.getInt("axis", -1)), order = node.getInt("p", 2);
  require(order == 1 || order == 2, "p is {0}, not 1 or 2", order);
  Tensor norm = order == 1 ? l1(x, axis) : l2(x, axis);
  return select(equal(norm, 0), 0, x / norm);
}

//===----------------------------------------------------------------------===//
// Products
//===----------------------------------------------------------------------===//

Tensor gemm(Node &node) {
  auto matrix = [&](size_t index, StringRef transposed) {
    Tensor x = node.input(index).withRank(2);
    return node.getFlag(transposed) ? x.transpose({1, 0}) : x;
  };
  auto scale = [](Tensor x, double factor) {
    return factor == 1 ? x : (x.toFloat() * factor).cast(x.type());
  };
  Tensor product = scale(matmul(matrix(0, "transA"), matrix(1, "transB")),
                         node.getFloat("alpha", 1));
  double beta = node.getFloat("beta", 1);
  Tensor addend = node.optional(2);
  return addend && beta != 0 ? product + scale(addend, beta) : product;
}

/// An operand of Einsum. A label is a letter's code or, for the dimensions of
/// an ellipsis, the negative distance from its end. Dimensions of size 1 have
/// been dropped, which takes care of broadcasting.
struct Term {
  Tensor tensor;
  Shape labels;

  bool has(int64_t label) const { return is_contained(labels, label); }
  int64_t find(int64_t label) const {
    return llvm::find(labels, label) - labels.begin();
  }
  Shape sizes(Ints wanted) const {
    return map_to_vector(wanted, [&](int64_t label) {
      return has(label) ? tensor.dim(find(label)) : 1;
    });
  }
  /// The tensor in the order of `wanted`, with size 1 for labels that it lacks.
  Tensor arrange(Ints wanted) const {
    Shape order;
    for (int64_t label : wanted)
      if (has(label))
        order.push_back(find(label));
    return tensor.transpose(order).reshape(sizes(wanted));
  }
  void sumAllBut(Ints kept) {
    Shape axes;
    for (int64_t label : labels)
      if (!is_contained(kept, label))
        axes.push_back(find(label));
    tensor = tensor.sum(axes).squeeze(axes);
    erase_if(labels, [&](int64_t label) { return !is_contained(kept, label); });
  }
};

Shape parseLabels(StringRef text, int64_t ellipsisRank) {
  Shape labels;
  while (!text.empty()) {
    if (text.consume_front("...")) {
      append_range(labels, range(-std::max<int64_t>(ellipsisRank, 0), 0));
      continue;
    }
    require(isAlpha(text[0]), "the equation has a stray {0}",
            quote(text.take_front()));
    labels.push_back(static_cast<unsigned char>(text[0]));
    text = text.drop_front();
  }
  return labels;
}

/// Takes the diagonal where a label repeats.
Term makeTerm(Tensor x, Ints labels) {
  Term term;
  Shape shape;
  for (auto [label, size] : zip(labels, x.shape()))
    if (size != 1 && !term.has(label)) {
      term.labels.push_back(label);
      shape.push_back(size);
    }
  if (countElements(shape) == x.size()) {
    term.tensor = x.reshape(shape);
    return term;
  }
  Tensors indices;
  for (auto [label, size] : zip(labels, x.shape())) {
    require(size == 1 || size == shape[term.find(label)],
            "a repeated label has two sizes in {0}", x);
    indices.push_back(size == 1 ? x.graph().scalar(DType::I64, 0)
                                : x.graph().positions(shape, term.find(label)));
  }
  term.tensor = x.gather(indices, Shape(x.rank(), -1), shape);
  return term;
}

/// Multiplies two terms as batched matrices, keeping the labels in `needed`.
Term contract(Term a, Term b, Ints needed) {
  a.sumAllBut(join({needed, b.labels}));
  b.sumAllBut(join({needed, a.labels}));
  Shape batch, rows, inner, columns;
  for (int64_t label : a.labels) {
    Shape &shared = is_contained(needed, label) ? batch : inner;
    (b.has(label) ? shared : rows).push_back(label);
  }
  copy_if(b.labels, std::back_inserter(columns),
          [&](int64_t label) { return !a.has(label); });
  require(a.sizes(inner) == b.sizes(inner), "{0} and {1} disagree on a size",
          a.tensor, b.tensor);
  auto matrices = [&](const Term &term, Ints first, Ints second) {
    return term.arrange(join({batch, first, second}))
        .reshape(join({term.sizes(batch), countElements(term.sizes(first)),
                       countElements(term.sizes(second))}));
  };
  Tensor lhs = matrices(a, rows, inner), rhs = matrices(b, inner, columns);
  Tensor product = inner.empty() ? lhs * rhs : matmul(lhs, rhs);
  return {
      product.reshape(join({a.sizes(batch), a.sizes(rows), b.sizes(columns)})),
      join({batch, rows, columns})};
}

Tensor einsum(Node &node) {
  std::string equation = node.findString("equation").value_or("").str();
  erase(equation, ' ');
  auto [left, right] = StringRef(equation).split("->");
  SmallVector<StringRef> texts;
  left.split(texts, ',');
  require(texts.size() == node.numInputs(), "{0} does not have {1} operands",
          quote(equation), node.numInputs());

  SmallVector<Term> terms;
  Shape all;
  int64_t ellipsisRank = 0;
  for (auto [text, x] : zip(texts, node.inputs())) {
    int64_t spare = x.rank() - count_if(text, isAlpha);
    Shape labels = parseLabels(text, spare);
    require(std::ssize(labels) == x.rank(), "{0} does not fit {1}", quote(text),
            x);
    ellipsisRank = std::max(ellipsisRank, spare);
    append_range(all, labels);
    terms.push_back(makeTerm(x, labels));
  }

  bool isExplicit = StringRef(equation).contains("->");
  Shape output = parseLabels(isExplicit ? right : "...", ellipsisRank);
  for (int64_t letter = 'A'; letter <= 'z' && !isExplicit; ++letter)
    if (count(all, letter) == 1)
      output.push_back(letter);
  for (int64_t label : output)
    require(is_contained(all, label) && count(output, label) == 1,
            "the output of {0} has a new or repeated label", quote(equation));

  Term result = terms.front();
  for (size_t next = 1; next < terms.size(); ++next) {
    Shape needed = output;
    for (const Term &later : drop_begin(terms, next + 1))
      append_range(needed, later.labels);
    result = contract(result, terms[next], needed);
  }
  result.sumAllBut(output);
  return result.arrange(output);
}

constexpr Converter converters[] = {
    {"Abs", unary<Function::Abs>},
    {"Acos", unary<Function::Acos>},
    {"Acosh", unary<Function::Acosh>},
    {"Add", binary<Function::Add>},
    {"And", binary<Function::And>},
    {"ArgMax", argReduction<Reducer::ArgMax>},
    {"ArgMin", argReduction<Reducer::ArgMin>},
    {"Asin", unary<Function::Asin>},
    {"Asinh", unary<Function::Asinh>},
    {"Atan", unary<Function::Atan>},
    {"Atanh", unary<Function::Atanh>},
    {"BitShift", bitShift},
    {"BitwiseAnd", binary<Function::And>},
    {"BitwiseNot", unary<Function::Not>},
    {"BitwiseOr", binary<Function::Or>},
    {"BitwiseXor", binary<Function::Xor>},
    {"Cast", [](Node &n) { return castTo(n, fromOnnxType(n.getInt("to"))); }},
    {"CastLike", [](Node &n) { return castTo(n, n.input(1).type()); }},
    {"Ceil", unary<Function::Ceil>},
    {"Celu", activation<celu>},
    {"Clip", clip},
    {"Cos", unary<Function::Cos>},
    {"Cosh", unary<Function::Cosh>},
    {"CumProd", cumulative<Combiner::Product>},
    {"CumSum", cumulative<Combiner::Sum>},
    {"Div", binary<Function::Div>},
    {"Einsum", einsum},
    {"Elu", activation<elu>},
    {"Equal", binary<Function::Eq>},
    {"Erf", unary<Function::Erf>},
    {"Exp", unary<Function::Exp>},
    {"Floor", unary<Function::Floor>},
    {"Gelu", gelu},
    {"Gemm", gemm},
    {"Greater", binary<Function::Gt>},
    {"GreaterOrEqual", binary<Function::Ge>},
    {"HardSigmoid", activation<hardSigmoid>},
    {"HardSwish", activation<hardSwish>},
    {"Hardmax", softmaxFamily<hardmax>},
    {"IsInf", isInf},
    {"IsNaN", unary<Function::IsNan>},
    {"LeakyRelu", activation<leakyRelu>},
    {"Less", binary<Function::Lt>},
    {"LessOrEqual", binary<Function::Le>},
    {"Log", unary<Function::Log>},
    {"LogSoftmax", softmaxFamily<softmax<true>>},
    {"LpNormalization", activation<lpNormalization>},
    {"MatMul", [](Node &n) { return matmul(n.input(0), n.input(1)); }},
    {"Max", variadic<Function::Max>},
    {"Mean",
     [](Node &n) { return variadic<Function::Add>(n) / n.numInputs(); }},
    {"Min", variadic<Function::Min>},
    {"Mish", activation<mish>},
    {"Mod", modulo},
    {"Mul", binary<Function::Mul>},
    {"Neg", unary<Function::Neg>},
    {"Not", unary<Function::Not>},
    {"Or", binary<Function::Or>},
    {"PRelu", pRelu, /*since=*/7},
    {"Pow", power},
    {"Reciprocal", [](Node &n) { return 1 / n.input(0); }},
    {"ReduceL1", reduction<l1>},
    {"ReduceL2", reduction<l2>},
    {"ReduceLogSum", reduction<logSum>},
    {"ReduceLogSumExp", reduction<logSumExp>},
    {"ReduceMax", reduction<plain<Reducer::Max>>},
    {"ReduceMean", reduction<mean>},
    {"ReduceMin", reduction<plain<Reducer::Min>>},
    {"ReduceProd", reduction<plain<Reducer::Product>>},
    {"ReduceSum", reduction<plain<Reducer::Sum>>},
    {"ReduceSumSquare", reduction<sumSquare>},
    {"Relu", unary<Function::Relu>},
    {"Round", unary<Function::Round>},
    {"Selu", activation<selu>},
    {"Shrink", activation<shrink>},
    {"Sigmoid", unary<Function::Sigmoid>},
    {"Sign", unary<Function::Sign>},
    {"Sin", unary<Function::Sin>},
    {"Sinh", unary<Function::Sinh>},
    {"Softmax", softmaxFamily<softmax<false>>},
    {"Softplus", activation<softplus>},
    {"Softsign", activation<softsign>},
    {"Sqrt", unary<Function::Sqrt>},
    {"Sub", binary<Function::Sub>},
    {"Sum", variadic<Function::Add>},
    {"SwiGLU", [](Node &n) { return activation<swish>(n) * n.input(1); }},
    {"Swish", activation<swish>},
    {"Tan", unary<Function::Tan>},
    {"Tanh", unary<Function::Tanh>},
    {"ThresholdedRelu", activation<thresholdedRelu>},
    {"TopK", topK},
    {"Where",
     [](Node &n) { return select(n.input(0), n.input(1), n.input(2)); }},
    {"Xor", binary<Function::Xor>},
};

} // namespace

ArrayRef<Converter> getMathConverters() { return converters; }

} // namespace autochunk::importer
