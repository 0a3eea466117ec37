//===- Epilogues.cpp - Pointwise ops that a library call can do for free --===//
//
//   relu((conv(x, w) - mean) * scale + skip)
//     =>  conv(x, w * scale) bias (-mean * scale) residual skip then relu
//
// Scaled filters are computed during each call, so weights exist only once and
// may change between calls.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

#include "autochunk/Analysis/Target.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// The call that gives `value`, perhaps through a reshape of which it is the
/// only use, if nothing but linear terms have been fused into it so far.
template <typename OpT>
static OpT getOpenCall(Value value) {
  if (auto reshape = value.getDefiningOp<ReshapeOp>();
      reshape && reshape.getInput().hasOneUse())
    value = reshape.getInput();
  auto call = value.getDefiningOp<OpT>();
  if constexpr (std::is_same_v<OpT, MatmulOp>)
    if (call && call.getGate())
      return nullptr;
  if (!call || call.getActivation() != Activation::None ||
      !isa<FloatType>(elementOf(value)) ||
      elementOf(value) != elementOf(call->getOperand(0)))
    return nullptr;
  return call;
}

static bool isPerChannel(Value operand, Value result) {
  return rankOf(operand) > 0 && sizeOf(operand) == shapeOf(result).back() &&
         shapeOf(operand).back() == sizeOf(operand);
}

/// Where only cuDNN has a fast kernel, an activation is better left to fuse
/// with what follows.
static bool hasOwnKernel(ConvOp op) {
  constexpr int64_t kLeastChannels = 64, kLeastInSteps = 16, kMostOfImage = 4;
  int64_t channels = shapeOf(op).back();
  // An image's steps along a row will become channels.
  bool takesSteps = llvm::product_of(op.getStrides()) == 1 ||
                    shapeOf(op.getInput()).back() <= kMostOfImage;
  return op.getGroups() == channels || op.isProduct() ||
         (op.getGroups() == 1 && rankOf(op) <= 4 &&
          channels >= (takesSteps ? kLeastInSteps : kLeastChannels));
}

static bool hasOwnKernel(MatmulOp) { return true; }

template <typename OpT>
static bool takes(OpT call, Activation activation) {
  using enum Activation;
  if (activation == Relu || (activation == GeluTanh && isa<MatmulOp>(*call)))
    return true;
  // On the CPU, only these are as fast in a call as in a kernel.
  if (!Target::of(call->template getParentOfType<ModuleOp>()).isCuda() &&
      elementOf(call).isF32())
    return llvm::is_contained({LeakyRelu, Relu6, SquaredRelu, HardSwish},
                              activation);
  return hasRichEpilogue(call) && hasOwnKernel(call);
}

namespace {
template <typename OpT>
struct Epilogue {
  explicit Epilogue(OpT call)
      : call(call), weight(call->getOperand(1)), bias(call.getBias()),
        residual(call.getResidual()) {}

  bool addTerm(Value term, Function sign, GraphBuilder &b);
  bool scaleBy(Value factor, Function function, GraphBuilder &b);
  Value build(GraphBuilder &b);

  OpT call;
  Value weight, bias, residual;
};
} // namespace

template <typename OpT>
bool Epilogue<OpT>::addTerm(Value term, Function sign, GraphBuilder &b) {
  if (isPerChannel(term, call)) {
    term = b.reshape(term, sizeOf(term));
    Value start = bias ? bias : b.scalar(0, elementOf(call));
    bias = b.create<MapOp>(shapeOf(term), elementOf(call), sign,
                           ValueRange{start, term});
    return true;
  }
  if (residual || sign != Function::Add || sizeOf(term) != sizeOf(call) ||
      elementOf(term) != elementOf(call))
    return false;
  // Waiting for a later call would keep this one's larger operand alive.
  auto later = term.getDefiningOp<StepOpInterface>();
  if (later && call->isBeforeInBlock(later) &&
      sizeOf(call->getOperand(0)) > sizeOf(call))
    return false;
  residual = b.reshape(term, shapeOf(call));
  return true;
}

template <typename OpT>
bool Epilogue<OpT>::scaleBy(Value factor, Function function, GraphBuilder &b) {
  // A number must leave the filter within a half type's range.
  constexpr double kLargest = 16;
  double number = std::abs(getUniformValue(factor).value_or(0));
  bool isMild =
      sizeOf(factor) == 1 && number <= kLargest && number >= 1 / kLargest;
  // Scaling the filter pays if it is smaller than the result.
  if (!std::is_same_v<OpT, ConvOp> || residual ||
      !(isPerChannel(factor, call) || isMild) || sizeOf(weight) > sizeOf(call))
    return false;
  Shape column(rankOf(weight), 1);
  column.front() = sizeOf(factor);
  weight = mapLike(weight, function, {weight, b.reshape(factor, column)}, b);
  if (bias)
    bias =
        mapLike(bias, function, {bias, b.reshape(factor, sizeOf(factor))}, b);
  return true;
}

template <typename OpT>
Value Epilogue<OpT>::build(GraphBuilder &b) {
  auto fused = cast<OpT>(b.builder.clone(*call));
  fused->setOperand(1, weight);
  if (bias)
    fused.getBiasMutable().assign(bias);
  if (residual)
    fused.getResidualMutable().assign(residual);
  return fused;
}

template <typename OpT>
static Value fuseInto(MapOp op, unsigned operand, GraphBuilder &b) {
  Value input = op.getInputs()[operand];
  OpT call = getOpenCall<OpT>(input);
  if (!call || !input.hasOneUse() || input.getType() != op.getType())
    return {};
  Epilogue<OpT> epilogue(call);
  Function function = op.getFunction();
  Value other = op.getInputs()[op.getInputs().size() - 1 - operand];
  // A row of the reshaped result need not be a row of the call's.
  if (sizeOf(other) != sizeOf(op) && shapeOf(op).back() != shapeOf(call).back())
    return {};
  if (function == Function::Add ||
      (function == Function::Sub && operand == 0)) {
    if (!epilogue.addTerm(other, function, b))
      return {};
  } else if (function == Function::Mul ||
             (function == Function::Div && operand == 0)) {
    if (!epilogue.scaleBy(other, function, b))
      return {};
  } else {
    return {};
  }
  return b.reshape(epilogue.build(b), shapeOf(op));
}

template <typename OpT>
static std::optional<Activated> matchTaken(Value result) {
  std::optional<Activated> match = matchActivation(
      result, [](Value value) -> bool { return getOpenCall<OpT>(value); });
  return match && takes(getOpenCall<OpT>(match->input), match->activation)
             ? match
             : std::nullopt;
}

template <typename OpT>
static Value fuseActivation(Value result, GraphBuilder &b) {
  std::optional<Activated> match = matchTaken<OpT>(result);
  // A ReLU may be only the start of one.
  if (!match || llvm::any_of(result.getUsers(), [](Operation *user) {
        return isa<MapOp>(user) && matchTaken<OpT>(user->getResult(0));
      }))
    return {};
  OpT call = getOpenCall<OpT>(match->input);
  auto fused = cast<OpT>(b.builder.clone(*call));
  fused.setActivation(match->activation);
  fused.setSlopeAttr(match->slope);
  return b.reshape(fused, shapeOf(result));
}

template <typename LastOp>
static Value fuseActivationUpTo(LastOp op, GraphBuilder &b) {
  if (Value fused = fuseActivation<ConvOp>(op, b))
    return fused;
  return fuseActivation<MatmulOp>(op, b);
}

static Value fuseEpilogue(MapOp op, GraphBuilder &b) {
  // Of two calls, the later takes the earlier's result as its residual.
  Operation *first = op.getInputs().front().getDefiningOp();
  Operation *last = op.getInputs().back().getDefiningOp();
  auto operands = llvm::to_vector(llvm::seq<unsigned>(op.getInputs().size()));
  if (first && last && first->isBeforeInBlock(last))
    std::reverse(operands.begin(), operands.end());
  for (unsigned operand : operands) {
    if (Value fused = fuseInto<ConvOp>(op, operand, b))
      return fused;
    if (Value fused = fuseInto<MatmulOp>(op, operand, b))
      return fused;
  }
  return {};
}

void autochunk::addEpilogueRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, fuseEpilogue);
  addRewrite(patterns, fuseActivationUpTo<MapOp>);
  addRewrite(patterns, fuseActivationUpTo<CastOp>);
}
