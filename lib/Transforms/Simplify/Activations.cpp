//===- Activations.cpp - Knowing an activation by its values --------------===//
//
//   x * sigmoid(x)                  is silu
//   select(x > 0, x, x * 0.2)       is leaky_relu, with a slope of 0.2
//   x * min(max(x / 6 + 0.5, 0), 1) is hardswish
//
// Models and exporters spell each in many ways. So an expression of one tensor
// is evaluated, over all of a half type's range and around its own constants,
// and held against each activation that the backends have.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

#include "autochunk/Runtime/Library/Activations.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

static double activate(rt::Activator activator, double x) {
  return rt::withActivation<double>(activator,
                                    [x](auto function) { return function(x); });
}

/// Nothing for a function that could hide much between two samples.
static std::optional<double> apply(Function function, ArrayRef<double> in) {
  switch (function) {
    // clang-format off
  case Function::Neg:      return -in[0];
  case Function::Abs:      return std::abs(in[0]);
  case Function::Exp:      return std::exp(in[0]);
  case Function::Expm1:    return std::expm1(in[0]);
  case Function::Log1p:    return std::log1p(in[0]);
  case Function::Tanh:     return std::tanh(in[0]);
  case Function::Erf:      return std::erf(in[0]);
  case Function::Relu:     return activate({rt::Activation::Relu}, in[0]);
  case Function::Sigmoid:  return activate({rt::Activation::Sigmoid}, in[0]);
  case Function::Silu:     return activate({rt::Activation::Silu}, in[0]);
  case Function::Gelu:     return activate({rt::Activation::Gelu}, in[0]);
  case Function::GeluTanh: return activate({rt::Activation::GeluTanh}, in[0]);
  case Function::Lt:       return in[0] < in[1];
  case Function::Le:       return in[0] <= in[1];
  case Function::Gt:       return in[0] > in[1];
  case Function::Ge:       return in[0] >= in[1];
  case Function::Add:      return in[0] + in[1];
  case Function::Sub:      return in[0] - in[1];
  case Function::Mul:      return in[0] * in[1];
  case Function::Div:      return in[0] / in[1];
  case Function::Pow:      return std::pow(in[0], in[1]);
  case Function::Max:      return std::isnan(in[1]) ? in[1] : std::max(in[0], in[1]);
  case Function::Min:      return std::isnan(in[1]) ? in[1] : std::min(in[0], in[1]);
  case Function::Select:   return in[0] != 0 ? in[1] : in[2];
  default:                 return std::nullopt;
    // clang-format on
  }
}

namespace {
/// Pointwise ops on one tensor and on constants.
class Formula {
public:
  static std::optional<Formula> of(Value result,
                                   function_ref<bool(Value)> isInput);

  double operator()(double x) const;
  bool equals(rt::Activator activator) const;

  Value input;

private:
  struct Term {
    Value value;
    /// With neither, it is the input.
    std::optional<Function> function = {};
    std::optional<double> constant = {};
    SmallVector<size_t, 3> operands = {};
  };
  std::optional<size_t> add(Value value, function_ref<bool(Value)> isInput,
                            int depth);

  /// Each comes after its operands.
  SmallVector<Term> terms;
  /// The ops that compute them.
  SmallPtrSet<Operation *, 16> ops;
};
} // namespace

std::optional<size_t>
Formula::add(Value value, function_ref<bool(Value)> isInput, int depth) {
  constexpr int kDeepest = 12;
  for (auto [number, term] : llvm::enumerate(terms))
    if (term.value == value)
      return number;
  Term term{value, {}, getUniformValue(value)};
  auto map = value.getDefiningOp<MapOp>();
  auto cast = value.getDefiningOp<CastOp>();
  if (!term.constant && !input && isInput(value)) {
    input = value;
  } else if (!term.constant) {
    if (depth == kDeepest ||
        !(map ? apply(map.getFunction(), {1, 1, 1}).has_value()
              : cast && isa<FloatType>(elementOf(cast))))
      return std::nullopt;
    ops.insert(value.getDefiningOp());
    for (Value operand : value.getDefiningOp()->getOperands()) {
      std::optional<size_t> number = add(operand, isInput, depth + 1);
      if (!number || cast)
        return number;
      term.operands.push_back(*number);
    }
    term.function = map.getFunction();
  }
  terms.push_back(term);
  return terms.size() - 1;
}

std::optional<Formula> Formula::of(Value result,
                                   function_ref<bool(Value)> isInput) {
  Formula formula;
  if (!formula.add(result, isInput, 0) || !formula.input ||
      formula.input.getType() != result.getType())
    return std::nullopt;
  auto staysInside = [&](Value value) {
    return value == result ||
           llvm::all_of(value.getUsers(), [&](Operation *user) {
             return formula.ops.contains(user);
           });
  };
  // Rounding to anything narrower than the input would show.
  auto isPrecise = [&](Value value) {
    return elementOf(value) == elementOf(result) ||
           elementOf(value).isInteger(1) || elementOf(value).isF32() ||
           elementOf(value).isF64();
  };
  if (!staysInside(formula.input) ||
      !llvm::all_of(formula.ops, [&](Operation *op) {
        return staysInside(op->getResult(0)) && isPrecise(op->getResult(0));
      }))
    return std::nullopt;
  return formula;
}

double Formula::operator()(double x) const {
  SmallVector<double, 32> values;
  for (const Term &term : terms) {
    auto operands = llvm::map_to_vector<3>(
        term.operands, [&](size_t number) { return values[number]; });
    values.push_back(term.function ? *apply(*term.function, operands)
                                   : term.constant.value_or(x));
  }
  return values.back();
}

bool Formula::equals(rt::Activator activator) const {
  constexpr double kRatio = 1.25;
  // Constants are rounded to the type that computes.
  double tolerance = elementOf(input).isF64() ? 1e-15 : 2e-7;
  auto agreesAt = [&](double x) {
    double wanted = activate(activator, x), got = (*this)(x);
    return std::abs(got - wanted) <=
           tolerance * (std::abs(wanted) + std::min(std::abs(x), 1.0));
  };
  auto agreesAround = [&](double x) { return agreesAt(x) && agreesAt(-x); };
  double sample = 0x1p-24;
  while (sample < 0x1p127) {
    if (!agreesAround(sample))
      return false;
    sample *= sample < 0x1p16 ? kRatio : 16;
  }
  return agreesAt(0) && std::isnan((*this)(NAN)) &&
         llvm::all_of(terms, [&](const Term &term) {
           return !term.constant || agreesAround(*term.constant);
         });
}

std::optional<Activated>
autochunk::matchActivation(Value result, function_ref<bool(Value)> isInput) {
  std::optional<Formula> formula = Formula::of(result, isInput);
  if (!formula)
    return std::nullopt;
  double slope = -(*formula)(-1);
  for (uint32_t kind = 1; kind <= getMaxEnumValForActivation(); ++kind) {
    Activated match{formula->input, static_cast<Activation>(kind), nullptr};
    if (!formula->equals({static_cast<rt::Activation>(kind), slope}))
      continue;
    if (match.activation == Activation::LeakyRelu)
      match.slope = Builder(result.getContext()).getF64FloatAttr(slope);
    return match;
  }
  return std::nullopt;
}
