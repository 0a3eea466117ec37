//===- Gates.cpp - Gated units and scaled residuals, within a product -----===//
//
//   silu(matmul(x, v)) * matmul(x, w)  =>  matmul(x, v) then silu gate ...
//   skip + matmul(x, w) * scale        =>  matmul(x, w) residual skip gate
//   scale
//
// Models often do the second in f32, as the epilogue does anyway.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

static Value skipWidening(Value value) {
  auto cast = value.getDefiningOp<CastOp>();
  return cast && isHalf(elementOf(cast.getInput())) && elementOf(cast).isF32()
             ? cast.getInput()
             : value;
}

static Value skipReshape(Value value) {
  auto reshape = value.getDefiningOp<ReshapeOp>();
  return reshape ? reshape.getInput() : value;
}

/// The product of which `value` is the only use, if it has no residual yet.
static MatmulOp findProduct(Value value, Type element) {
  Value narrow = skipWidening(value), source = skipReshape(narrow);
  auto product = source.getDefiningOp<MatmulOp>();
  if (!product || !value.hasOneUse() || !narrow.hasOneUse() ||
      !source.hasOneUse() || !hasRichEpilogue(product) ||
      product.getResidual() || elementOf(product) != element ||
      shapeOf(value).back() != shapeOf(product).back())
    return {};
  return product;
}

/// `factor` as the gate of a product that is seen in `shape`, if it has one row
/// for each run of the product's, and few rows beside that.
static Value asScale(Value factor, ArrayRef<int64_t> shape, MatmulOp product,
                     GraphBuilder &b) {
  constexpr int64_t kLeastRepeats = 16;
  bool isNumber = sizeOf(factor) == 1;
  int64_t size = isNumber ? shape.back() : sizeOf(factor);
  auto takeLeading = [&](ArrayRef<int64_t> whole) {
    Shape part(whole);
    for (int64_t dim = std::ssize(whole) - 2;
         dim >= 0 && llvm::product_of(part) > size; --dim)
      part[dim] = 1;
    return part;
  };
  Shape seen = takeLeading(shape), gate = takeLeading(shapeOf(product));
  if (size * kLeastRepeats > sizeOf(product) ||
      llvm::product_of(gate) != size ||
      (!isNumber && ArrayRef<int64_t>(seen) != shapeOf(factor)))
    return {};
  Value wide = b.cast(factor, computeType(elementOf(product)));
  return b.reshape(b.broadcast(wide, seen), gate);
}

/// A gate that is as large as the product pays if it is stored anyway, and the
/// result would be too.
static bool isWholeGate(Value factor, MapOp op, MatmulOp product) {
  return factor.getType() == op.getType() &&
         elementOf(op) == elementOf(product) &&
         skipReshape(factor).getDefiningOp<LibraryOpInterface>() &&
         llvm::all_of(op->getUsers(),
                      llvm::IsaPred<LibraryOpInterface, ReshapeOp>);
}

/// Before a residual, a gate may be one number. Without, it may be whole.
static MatmulOp gateProduct(MapOp op, Type element, bool hasResidual,
                            GraphBuilder &b) {
  if (op.getFunction() != Function::Mul)
    return {};
  // Of two products, the one with an activation needs our kernel already.
  MatmulOp second = findProduct(op.getOperand(1), element);
  unsigned first = second && second.getActivation() != Activation::None;
  for (unsigned side : {first, 1 - first}) {
    MatmulOp product = findProduct(op.getOperand(side), element);
    if (!product || product.getGate() || sizeOf(product) != sizeOf(op))
      continue;
    Value factor = op.getOperand(1 - side);
    if (!hasResidual && sizeOf(factor) == 1)
      continue;
    Value gate = !hasResidual && isWholeGate(factor, op, product)
                     ? b.reshape(factor, shapeOf(product))
                     : asScale(factor, shapeOf(op), product, b);
    if (!gate)
      continue;
    auto gated = cast<MatmulOp>(b.builder.clone(*product));
    gated.getGateMutable().assign(gate);
    return gated;
  }
  return {};
}

static MatmulOp addResidual(MapOp op, Type element, GraphBuilder &b) {
  if (op.getFunction() != Function::Add)
    return {};
  for (unsigned side : {1, 0}) {
    Value term = op.getOperand(side),
          skip = skipWidening(op.getOperand(1 - side));
    if (skip.getType() != typeOf(op).clone(element) ||
        sizeOf(term) != sizeOf(op) || !term.hasOneUse())
      continue;
    MatmulOp gated = findProduct(term, element);
    if (auto scaled = term.getDefiningOp<MapOp>())
      gated = gateProduct(scaled, element, /*hasResidual=*/true, b);
    else if (gated && gated.getGate() && elementOf(gated.getGate()).isF32())
      gated = cast<MatmulOp>(b.builder.clone(*gated));
    else
      continue;
    if (!gated)
      continue;
    OpBuilder::InsertionGuard guard(b.builder);
    b.builder.setInsertionPoint(gated);
    gated.getResidualMutable().assign(b.reshape(skip, shapeOf(gated)));
    return gated;
  }
  return {};
}

/// What `op` gives, rounded to the half type `element`.
static Value fuseGate(MapOp op, Type element, GraphBuilder &b) {
  if (!isHalf(element))
    return {};
  MatmulOp fused = gateProduct(op, element, /*hasResidual=*/false, b);
  if (!fused)
    fused = addResidual(op, element, b);
  return fused ? b.reshape(fused, shapeOf(op)) : Value();
}

static Value fuseNarrowGate(MapOp op, GraphBuilder &b) {
  return fuseGate(op, elementOf(op), b);
}

static Value fuseWideGate(CastOp op, GraphBuilder &b) {
  auto map = op.getInput().getDefiningOp<MapOp>();
  return map && map->hasOneUse() && elementOf(map).isF32()
             ? fuseGate(map, elementOf(op), b)
             : Value();
}

/// A product with a residual takes a concatenation part by part, each adding to
/// the last, so that the concatenation is never stored. A scale applies to
/// each.
static Value multiplyEachPart(MatmulOp op, GraphBuilder &b) {
  constexpr int64_t kLeastDepth = 512, kVector = 8;
  auto concat = op.getLhs().getDefiningOp<ConcatOp>();
  int64_t inner = rankOf(op) - 1;
  if (!concat || !concat->hasOneUse() || concat.getInputs().size() != 2 ||
      static_cast<int64_t>(concat.getDim()) != inner || !hasRichEpilogue(op) ||
      !op.getResidual() || op.getActivation() != Activation::None ||
      llvm::any_of(concat.getInputs(), [](Value part) {
        return shapeOf(part).back() < kLeastDepth ||
               shapeOf(part).back() % kVector != 0;
      }))
    return {};
  Value sum = op.getResidual(), bias = op.getBias();
  int64_t start = 0;
  for (Value part : concat.getInputs()) {
    int64_t depth = shapeOf(part).back();
    Value rhs = b.narrow(op.getRhs(), inner - 1, start, depth);
    sum = b.create<MatmulOp>(shapeOf(op), elementOf(op), part, rhs,
                             std::exchange(bias, {}), sum, Activation::None,
                             /*slope=*/nullptr, op.getGate());
    start += depth;
  }
  return sum;
}

void autochunk::addGateRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, fuseNarrowGate);
  addRewrite(patterns, fuseWideGate);
  addRewrite(patterns, multiplyEachPart);
}
