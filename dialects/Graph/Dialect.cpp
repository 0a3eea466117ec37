//===- Dialect.cpp - The dialect, its generated code and its folders ------===//

#include "Graph/Graph.h"

#include "Graph/Phase.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

#include "Graph/GraphDialect.cpp.inc"
#include "Graph/GraphEnums.cpp.inc"
#include "Graph/GraphInterfaces.cpp.inc"

#define GET_OP_CLASSES
#include "Graph/GraphOps.cpp.inc"

void GraphDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "Graph/GraphOps.cpp.inc"
      >();
}

LogicalResult GraphDialect::verifyOperationAttribute(Operation *op,
                                                     NamedAttribute attribute) {
  if (attribute.getName() == kWeightsAttr &&
      !isa<StringAttr>(attribute.getValue()))
    return emitError(op->getLoc()) << kWeightsAttr << " must be a file name";
  if (attribute.getName() == kPhaseAttr)
    return verifyPhaseAttr(op, attribute.getValue());
  if (attribute.getName() != kVersionAttr)
    return success();
  auto version = dyn_cast<IntegerAttr>(attribute.getValue());
  if (!version || version.getValue().isNonPositive())
    return emitError(op->getLoc())
           << kVersionAttr << " must be a positive integer";
  if (llvm::Error error = checkVersion(version.getValue().getLimitedValue()))
    return emitError(op->getLoc(), toString(std::move(error)));
  return success();
}

void graph::registerDialects(DialectRegistry &registry) {
  registry.insert<GraphDialect, affine::AffineDialect, arith::ArithDialect,
                  func::FuncDialect, scf::SCFDialect, tensor::TensorDialect>();
}

Block *graph::getMainBody(ModuleOp module) {
  auto main = module.lookupSymbol<func::FuncOp>("main");
  if (!main || !main.getBody().hasOneBlock()) {
    emitError(module.getLoc(), "a model needs a function @main of one block");
    return nullptr;
  }
  for (Type type :
       llvm::concat<const Type>(main.getArgumentTypes(), main.getResultTypes()))
    if (!isModelTensor(type)) {
      emitError(main.getLoc())
          << "@main takes and returns tensors of numbers with a static shape, "
          << "a rank of at most " << kMaxRank
          << " and at most 2^48 elements, not " << type;
      return nullptr;
    }
  Block &body = main.getBody().front();
  for (unsigned result = 0; result < main.getNumResults(); ++result)
    if (main.getResultAttr(result, kGradientAttr) &&
        getGradient(body, result) == Gradient::None) {
      emitError(main.getLoc())
          << "a result's " << kGradientAttr << R"( is "input" or "weight")";
      return nullptr;
    }
  return &body;
}

Gradient graph::getGradient(Block &body, unsigned result) {
  auto of = cast<func::FuncOp>(body.getParentOp())
                .getResultAttrOfType<StringAttr>(result, kGradientAttr);
  if (of && of == "input")
    return Gradient::OfInput;
  return of && of == "weight" ? Gradient::OfWeight : Gradient::None;
}

bool graph::isGradientArgument(Value value) {
  auto argument = dyn_cast<BlockArgument>(value);
  auto main = argument
                  ? dyn_cast<func::FuncOp>(argument.getOwner()->getParentOp())
                  : nullptr;
  return main && main.getArgAttr(argument.getArgNumber(), kGradientAttr);
}

bool graph::isTrainingStep(Block &body) {
  return llvm::any_of(llvm::seq(body.getTerminator()->getNumOperands()),
                      [&](unsigned result) {
                        return getGradient(body, result) != Gradient::None;
                      });
}

bool graph::isModelTensor(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  if (!tensor || !tensor.hasStaticShape() || tensor.getRank() > kMaxRank)
    return false;
  double elements = 1;
  for (int64_t size : tensor.getShape())
    elements *= static_cast<double>(std::max<int64_t>(size, 1));
  return elements <= kMaxElements && findDType(tensor.getElementType());
}

StringRef graph::getModulePath(Location location) {
  auto name = location->findInstanceOf<NameLoc>();
  return name ? name.getName().getValue() : StringRef();
}

std::string graph::getSourceLine(Location location) {
  auto line = location->findInstanceOf<FileLineColLoc>();
  return line ? (line.getFilename().getValue() + ":" + Twine(line.getLine()))
                    .str()
              : "";
}

unsigned graph::getArity(Function function) {
  if (function < Function::Eq)
    return 1;
  return function < Function::Select ? 2 : 3;
}

bool graph::isPredicate(Function function) {
  return function >= Function::IsNan && function <= Function::Ge;
}

int64_t graph::getNumStatistics(Reducer reducer) {
  if (reducer == Reducer::Moments)
    return 3;
  return reducer == Reducer::ExpSum ? 2 : 0;
}

Shape graph::getReducedShape(Reducer reducer, ArrayRef<int64_t> shape,
                             ArrayRef<int64_t> dims) {
  Shape reduced(shape);
  for (int64_t dim : dims)
    reduced[dim] = 1;
  if (int64_t statistics = getNumStatistics(reducer))
    reduced.insert(reduced.begin(), statistics);
  return reduced;
}

bool ConvOp::isProduct() {
  return getGroups() == 1 &&
         llvm::product_of(shapeOf(getFilter()).drop_front().drop_back()) == 1;
}

int64_t ConvOp::getGroups() {
  return shapeOf(getInput()).back() / shapeOf(getFilter()).back();
}

int64_t FilterGradientOp::getGroups() {
  return shapeOf(getInput()).back() / shapeOf(*this).back();
}

std::optional<int64_t> ResizeOp::getRepeats() {
  int64_t from = shapeOf(getInput())[getDim()], to = shapeOf(*this)[getDim()];
  if (getInterpolation() != Interpolation::Nearest || to % from != 0)
    return std::nullopt;
  // Rounding in f32 can move a sample across an element's edge, so each edge is
  // tried as the op would compute it.
  int64_t repeats = to / from;
  auto sample = [&](int64_t index) {
    float shifted = static_cast<float>(index) +
                    static_cast<float>(getBefore().convertToDouble());
    float scaled = shifted * static_cast<float>(getScale().convertToDouble());
    float position = scaled + static_cast<float>(getAfter().convertToDouble());
    return static_cast<int64_t>(
        std::clamp(std::floor(position), 0.0F, static_cast<float>(from - 1)));
  };
  for (int64_t i = 0; i < from; ++i)
    if (sample(i * repeats) != i || sample((i + 1) * repeats - 1) != i)
      return std::nullopt;
  return repeats;
}

Value KernelOp::getRoot() { return getBody()->getTerminator()->getOperand(0); }

ReduceOp KernelOp::getReduction() {
  return getRoot().getDefiningOp<ReduceOp>();
}

bool KernelOp::isAssertion() { return getRoot().getDefiningOp<AssertOp>(); }

//===----------------------------------------------------------------------===//
// Folders
//===----------------------------------------------------------------------===//

/// Folds an op that is the identity if it keeps the type, and that makes a
/// producer of its own kind needless.
template <typename OpT>
static OpFoldResult foldAbsorbing(OpT op) {
  if (op.getInput().getType() == op.getType())
    return op.getInput();
  auto producer = op.getInput().template getDefiningOp<OpT>();
  if (!producer)
    return {};
  if (producer.getInput().getType() == op.getType())
    return producer.getInput();
  op.getInputMutable().assign(producer.getInput());
  return op.getResult();
}

OpFoldResult ReshapeOp::fold(FoldAdaptor) { return foldAbsorbing(*this); }

OpFoldResult BroadcastOp::fold(FoldAdaptor) { return foldAbsorbing(*this); }

OpFoldResult CastOp::fold(FoldAdaptor) {
  return getInput().getType() == getType() ? getInput() : OpFoldResult();
}

OpFoldResult TransposeOp::fold(FoldAdaptor) {
  if (isIdentityPermutation(getPermutation()))
    return getInput();
  auto producer = getInput().getDefiningOp<TransposeOp>();
  if (!producer)
    return {};
  SmallVector<int64_t> composed =
      applyPermutation(producer.getPermutation(), getPermutation());
  if (isIdentityPermutation(composed))
    return producer.getInput();
  setPermutation(composed);
  getInputMutable().assign(producer.getInput());
  return getResult();
}

OpFoldResult SliceOp::fold(FoldAdaptor) {
  bool forward = llvm::all_of(getSteps(), [](int64_t s) { return s > 0; });
  if (forward && getInput().getType() == getType())
    return getInput();
  auto producer = getInput().getDefiningOp<SliceOp>();
  if (!producer)
    return {};
  Shape starts(producer.getStarts()), steps(producer.getSteps());
  for (auto [start, step, innerStart, innerStep] :
       llvm::zip(starts, steps, getStarts(), getSteps())) {
    start += innerStart * step;
    step *= innerStep;
  }
  setStarts(starts);
  setSteps(steps);
  getInputMutable().assign(producer.getInput());
  return getResult();
}

OpFoldResult ConcatOp::fold(FoldAdaptor) {
  return getInputs().size() == 1 ? getInputs().front() : OpFoldResult();
}
