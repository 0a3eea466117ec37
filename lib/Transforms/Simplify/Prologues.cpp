//===- Prologues.cpp - A norm, within the convolution after it ------------===//
//
//   conv(silu((x - mean) * factor + bias), w)
//     =>  conv(x, w) affine [factor, bias - mean * factor] first silu
//
// The normalised tensor is then neither written nor read.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// Whether `factor` is the same for all the pixels of an image.
static bool isPerChannel(Value factor) {
  return rankOf(factor) == 0 ||
         llvm::product_of(shapeOf(factor).drop_front().drop_back()) == 1;
}

/// The operand of `op` that it scales or shifts by channel.
static std::optional<unsigned> findAffineOperand(Operation *op) {
  using enum Function;
  auto map = dyn_cast_or_null<MapOp>(op);
  if (!map || rankOf(map) < 3 ||
      !llvm::is_contained({Add, Sub, Mul, Div}, map.getFunction()))
    return std::nullopt;
  bool commutes = map.getFunction() == Add || map.getFunction() == Mul;
  for (unsigned side = 0; side <= unsigned{commutes}; ++side)
    if (shapeOf(map.getOperand(side)) == shapeOf(map) &&
        isPerChannel(map.getOperand(1 - side)))
      return side;
  return std::nullopt;
}

static Value getTerm(MapOp step) {
  return step.getOperand(findAffineOperand(step) == 0U ? 1 : 0);
}

/// Whether `value` has a buffer in any case. So does a part of several
/// concatenations, as in a dense block, and those are then made in place.
static bool isStored(Value value) {
  auto isInSeveral = [](Value part) {
    return llvm::count_if(part.getUsers(), llvm::IsaPred<ConcatOp>) > 1;
  };
  auto concat = value.getDefiningOp<ConcatOp>();
  return value.getDefiningOp<LibraryOpInterface>() ||
         llvm::any_of(value.getUsers(), llvm::IsaPred<LibraryOpInterface>) ||
         isInSeveral(value) ||
         (concat && llvm::any_of(concat.getInputs(), isInSeveral));
}

/// Whether the fused kernel gains. It has tiles of 256 pixels by up to 128
/// channels, which must be well filled, and with a window must make several
/// waves.
static bool takesPrologue(ConvOp op) {
  constexpr int64_t kLeastInputs = 1 << 23, kLeastPixels = 1 << 17,
                    kLeastChannels = 32, kColumns = 128, kVector = 8,
                    kWidestReach = 5;
  int64_t in = shapeOf(op.getInput()).back(), out = shapeOf(op).back();
  if (op.getAffine() || !isHalf(elementOf(op)) || op.getGroups() != 1 ||
      rankOf(op) > 4 || llvm::product_of(op.getStrides()) != 1 ||
      sizeOf(op.getInput()) < kLeastInputs || in < kLeastChannels ||
      (in | out) % kVector != 0)
    return false;
  // Memory bounds its time, and not the columns that it wastes.
  if (op.isProduct())
    return out >= kLeastChannels / 2 && out <= 2 * kColumns;
  for (auto [dim, dilation] : llvm::enumerate(op.getDilations()))
    if ((shapeOf(op.getFilter())[dim + 1] - 1) * dilation >= kWidestReach)
      return false;
  return out >= kLeastChannels && sizeOf(op) >= kLeastPixels * out &&
         (out <= kColumns || out % kColumns == 0);
}

/// [images, 2, channels], for `steps` that go from the last to the first.
static Value buildAffine(ArrayRef<MapOp> steps, int64_t channels,
                         GraphBuilder &b) {
  Type f32 = b.builder.getF32Type();
  Value scale = b.scalar(1, f32), shift = b.scalar(0, f32);
  for (MapOp step : llvm::reverse(steps)) {
    Value term = getTerm(step);
    if (rankOf(term) > 0)
      term = b.reshape(term, {shapeOf(term).front(), 1, shapeOf(term).back()});
    term = b.cast(term, f32);
    shift = b.map(step.getFunction(), {shift, term});
    if (step.getFunction() == Function::Mul ||
        step.getFunction() == Function::Div)
      scale = b.map(step.getFunction(), {scale, term});
  }
  Shape row = broadcastShapes(shapeOf(shift), {1, 1, channels});
  return b.concat({b.broadcast(scale, row), b.broadcast(shift, row)}, 1);
}

static Value fusePrologue(ConvOp op, GraphBuilder &b) {
  if (!takesPrologue(op) || !op.getInput().hasOneUse())
    return {};
  Value input = op.getInput();
  Activation prologue = Activation::None;
  if (std::optional<Activated> match = matchActivation(
          input,
          [&](Value value) {
            return value != input && findAffineOperand(value.getDefiningOp());
          });
      match && (match->activation == Activation::Relu ||
                match->activation == Activation::Silu)) {
    input = match->input;
    prologue = match->activation;
  }
  SmallVector<MapOp> steps;
  while (std::optional<unsigned> side =
             findAffineOperand(input.getDefiningOp())) {
    if (!steps.empty() && !input.hasOneUse())
      break;
    steps.push_back(input.getDefiningOp<MapOp>());
    input = steps.back().getOperand(*side);
  }
  if (auto cast = input.getDefiningOp<CastOp>();
      cast && elementOf(cast).isF32())
    input = cast.getInput();
  if (steps.empty() || input.getType() != op.getInput().getType() ||
      !isStored(input))
    return {};

  // A tile cannot span images that have scales of their own.
  constexpr int64_t kLeastPerImage = 192;
  auto isPerImage = [](MapOp step) {
    Value term = getTerm(step);
    return rankOf(term) > 0 && shapeOf(term).front() > 1;
  };
  if (llvm::any_of(steps, isPerImage) &&
      llvm::product_of(shapeOf(op).drop_front().drop_back()) < kLeastPerImage)
    return {};

  Value affine = buildAffine(steps, shapeOf(input).back(), b);
  auto fused = cast<ConvOp>(b.builder.clone(*op));
  fused.getInputMutable().assign(input);
  fused.getAffineMutable().assign(affine);
  if (prologue != Activation::None)
    fused.setPrologue(prologue);
  return fused;
}

void autochunk::addPrologueRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, fusePrologue);
}
