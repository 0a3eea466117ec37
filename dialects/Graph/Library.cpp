//===- Library.cpp - The call that each library op makes ------------------===//

#include "Graph/Library.h"

#include "Graph/Builder.h"

// A field that is added to a problem must be given a value here.
#pragma GCC diagnostic error "-Wmissing-field-initializers"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

static_assert(static_cast<int>(Activation::Tanh) ==
                      static_cast<int>(rt::Activation::Tanh) &&
                  static_cast<int>(Combiner::LogAddExp) ==
                      static_cast<int>(rt::Combiner::LogAddExp),
              "the dialect's enums are the runtime's");

LibraryCall LibraryCall::of(Operation *step, const CallSite &site) {
  auto op = dyn_cast<LibraryOpInterface>(step);
  if (!op)
    llvm::reportFatalInternalError(step->getName().getStringRef() +
                                   " is a step that describes no library call");
  LibraryCall call{{}, step->getOperands()};
  op.describe(site, call);
  return call;
}

static rt::DType getTypeOf(Value value) { return getDType(elementOf(value)); }

/// The shape of the part of an operand that the tile reads.
static Shape getNeeded(const CallSite &site, unsigned operand) {
  return sizesOf(site.rule.needed(operand, site.loops));
}

/// Gives each dimension of size 1, whose stride means nothing, the stride that
/// it would have around the dimensions after it.
static Shape settleUnitStrides(ArrayRef<int64_t> shape, Shape strides) {
  int64_t span = 1;
  for (int64_t dim = std::ssize(shape) - 1; dim >= 0; --dim) {
    if (shape[dim] == 1)
      strides[dim] = span;
    span = std::max(span, strides[dim] * shape[dim]);
  }
  return strides;
}

static Shape zeroUnitStrides(ArrayRef<int64_t> shape, Shape strides) {
  for (auto [size, stride] : llvm::zip(shape, strides))
    stride *= size != 1;
  return strides;
}

template <typename OpT>
static std::optional<double> getSlopeOf(OpT op) {
  FloatAttr slope = op.getSlopeAttr();
  return slope ? std::optional(slope.getValueAsDouble()) : std::nullopt;
}

static Shape getSettledStrides(Operation *op, const CallSite &site,
                               unsigned operand) {
  return settleUnitStrides(shapeOf(op->getOperand(operand)),
                           site.strides[operand]);
}

//===----------------------------------------------------------------------===//
// Convolutions
//===----------------------------------------------------------------------===//

/// A problem without an epilogue.
template <typename OpT>
static rt::ConvProblem describeWindows(OpT op, const CallSite &site,
                                       ArrayRef<int64_t> filter,
                                       ArrayRef<int64_t> output) {
  Shape input = getNeeded(site, 0);
  rt::ConvProblem problem{.type = getTypeOf(op.getInput()),
                          .rank = static_cast<int32_t>(input.size() - 2),
                          .batch = input.front(),
                          .inChannels = input.back(),
                          .outChannels = output.back(),
                          .groups = input.back() / filter.back(),
                          .input = {},
                          .output = {},
                          .window = {},
                          .strides = {},
                          .dilations = {},
                          .padLow = {},
                          .padHigh = {},
                          .filterStrides = {},
                          .hasBias = false,
                          .hasResidual = false,
                          .activation = rt::Activation::None,
                          .allowTF32 = site.convTF32,
                          .slope = {},
                          .pitches = {}};
  for (int i = 0; i < problem.rank; ++i) {
    Interval padding = site.rule.reads[0].dims[i + 1].getPadding(site.loops);
    problem.input[i] = input[i + 1];
    problem.output[i] = output[i + 1];
    problem.window[i] = filter[i + 1];
    problem.strides[i] = op.getStrides()[i];
    problem.dilations[i] = op.getDilations()[i];
    problem.padLow[i] = padding.begin;
    problem.padHigh[i] = padding.end;
    // Padding that no window reaches changes nothing, but libraries like it
    // even.
    if (problem.output[i] == countWindows(input[i + 1] + 2 * padding.begin,
                                          filter[i + 1], problem.strides[i],
                                          problem.dilations[i]))
      problem.padHigh[i] = padding.begin;
  }
  return problem;
}

static rt::Pitches getPitches(ConvOp op, ArrayRef<Shape> strides) {
  auto getPitch = [](Value images, const Shape &strides) {
    ArrayRef<int64_t> shape = shapeOf(images);
    return std::max(shape.back(), getMergedStride(shape.drop_back(),
                                                  ArrayRef(strides).drop_back())
                                      .value_or(0));
  };
  int64_t output = getPitch(op, strides.back());
  return {getPitch(op.getInput(), strides.front()),
          op.getResidual() ? getPitch(op, strides[op.getBias() ? 3 : 2])
                           : output,
          output};
}

void ConvOp::describe(const CallSite &site, LibraryCall &call) {
  rt::ConvProblem problem =
      describeWindows(*this, site, shapeOf(getFilter()), sizesOf(site.loops));
  problem.hasBias = static_cast<bool>(getBias());
  problem.hasResidual = static_cast<bool>(getResidual());
  problem.activation = static_cast<rt::Activation>(getActivation());
  problem.slope = getSlopeOf(*this);
  if (!site.strides.empty()) {
    llvm::copy(getSettledStrides(*this, site, 1), problem.filterStrides);
    if (rt::Pitches pitches = getPitches(*this, site.strides);
        pitches != problem.getPitches())
      problem.pitches = pitches;
  }
  call = {problem, {getInput(), getFilter(), getBias(), getResidual()}};
  if (Value affine = getAffine()) {
    call.problem = rt::NormedConvProblem{
        problem, static_cast<rt::Activation>(getPrologue()),
        /*isPerImage=*/shapeOf(affine).front() > 1, /*hasMoments=*/false,
        /*hasAccumulator=*/false};
    call.operands.push_back(affine);
  }
}

void FilterGradientOp::describe(const CallSite &site, LibraryCall &call) {
  call.problem = rt::FilterGradientProblem{
      .conv = describeWindows(*this, site, shapeOf(*this), getNeeded(site, 1)),
      .outputType = getTypeOf(*this),
      .hasAccumulator = static_cast<bool>(getAccumulator())};
}

//===----------------------------------------------------------------------===//
// Products
//===----------------------------------------------------------------------===//

/// Of a batch of matrices, whose rows are whole vectors.
static std::optional<rt::Spacing> findSpacing(Value matrices,
                                              ArrayRef<int64_t> strides) {
  ArrayRef<int64_t> shape = shapeOf(matrices), batch = shape.drop_back(2);
  int64_t rows = shape[batch.size()], pitch = strides[batch.size()];
  std::optional<int64_t> stride =
      llvm::product_of(batch) == 1
          ? rows * pitch
          : getMergedStride(batch, strides.drop_back(2));
  int64_t bytes = (pitch | shape.back()) * byteWidth(elementOf(matrices));
  if (strides.back() != 1 || pitch < shape.back() ||
      bytes % rt::cuda::kVectorBytes != 0 || !stride ||
      *stride < rows * pitch || *stride % pitch != 0)
    return std::nullopt;
  return rt::Spacing{pitch, *stride / pitch - rows};
}

bool MatmulOp::writesStrides(ArrayRef<int64_t> strides) {
  return isPacked(shapeOf(*this), strides) ||
         (!getResidual() && !getGate() && findSpacing(*this, strides));
}

static void setMatmulStrides(rt::MatmulProblem &problem, MatmulOp op,
                             ArrayRef<Shape> strides) {
  auto settle = [&](unsigned operand) {
    ArrayRef<int64_t> shape = shapeOf(op.getOperand(operand));
    Shape result = zeroUnitStrides(shape, strides[operand]);
    llvm::copy(settleUnitStrides(shape.take_back(2),
                                 Shape(ArrayRef(result).take_back(2))),
               result.end() - 2);
    return result;
  };
  Shape lhs = settle(0), rhs = settle(1);
  if (!isPacked(shapeOf(op), strides.back()))
    problem.spacing = findSpacing(op, strides.back());

  // A batch of products with one right-hand matrix is one taller product.
  while (problem.batchRank > 0 && problem.getSpacing().gap == 0) {
    int dim = problem.batchRank - 1;
    int64_t size = problem.batch[dim], &rowStride = lhs[dim + 1];
    if (size != 1) {
      int64_t needed = problem.m == 1 ? lhs[dim] : rowStride;
      if (rhs[dim] != 0 || lhs[dim] != problem.m * needed || lhs.back() != 1 ||
          needed < problem.k)
        break;
      rowStride = needed;
    }
    problem.m *= size;
    problem.batch[--problem.batchRank] = 0;
    lhs.erase(lhs.begin() + dim);
    rhs.erase(rhs.begin() + dim);
  }
  llvm::copy(lhs, problem.lhsStrides);
  llvm::copy(rhs, problem.rhsStrides);
}

void MatmulOp::describe(const CallSite &site, LibraryCall &call) {
  ArrayRef<Interval> batch = site.loops.drop_back(3);
  rt::MatmulProblem problem{.type = getTypeOf(getLhs()),
                            .outputType = getTypeOf(*this),
                            .batchRank = static_cast<int32_t>(batch.size()),
                            .batch = {},
                            .m = site.loops[batch.size()].size(),
                            .n = site.loops[batch.size() + 1].size(),
                            .k = site.loops.back().size(),
                            .lhsStrides = {},
                            .rhsStrides = {},
                            .hasBias = static_cast<bool>(getBias()),
                            .hasResidual = static_cast<bool>(getResidual()),
                            .activation =
                                static_cast<rt::Activation>(getActivation()),
                            .allowTF32 = site.matmulTF32,
                            .slope = getSlopeOf(*this),
                            .spacing = {}};
  llvm::copy(sizesOf(batch), problem.batch);
  if (!site.strides.empty())
    setMatmulStrides(problem, *this, site.strides);
  call = {problem, {getLhs(), getRhs(), getBias(), getResidual()}};
  if (Value gate = getGate()) {
    int64_t repeats = volume(site.loops.drop_back()) /
                      llvm::product_of(getNeeded(site, getNumOperands() - 1));
    call.problem = rt::GatedMatmulProblem{problem, {getTypeOf(gate), repeats}};
    call.operands.push_back(gate);
  }
}

void ContractOp::describe(const CallSite &site, LibraryCall &call) {
  int64_t m = site.loops[0].size(), n = site.loops[1].size();
  call = {rt::MatmulProblem{.type = getTypeOf(getLhs()),
                            .outputType = getTypeOf(*this),
                            .batchRank = 0,
                            .batch = {},
                            .m = m,
                            .n = n,
                            .k = volume(site.loops.drop_front(2)),
                            .lhsStrides = {1, m},
                            .rhsStrides = {n, 1},
                            .hasBias = false,
                            .hasResidual = static_cast<bool>(getAccumulator()),
                            .activation = rt::Activation::None,
                            .allowTF32 = site.matmulTF32,
                            .slope = {},
                            .spacing = {}},
          {getLhs(), getRhs(), Value(), getAccumulator()}};
}

/// The query, key and value are the first operands of `op`.
static void setAttentionStrides(rt::AttentionProblem &problem, Operation *op,
                                const CallSite &site, unsigned firstBias) {
  // The problem has one batch dimension.
  auto flatten = [&](unsigned operand, auto settle) {
    ArrayRef<int64_t> shape = shapeOf(op->getOperand(operand)),
                      strides = site.strides[operand];
    Shape flat = {llvm::product_of(shape.drop_back(3))};
    Shape steps = {
        getMergedStride(shape.drop_back(3), strides.drop_back(3)).value_or(0)};
    llvm::append_range(flat, shape.take_back(3));
    llvm::append_range(steps, strides.take_back(3));
    return settle(flat, steps);
  };
  unsigned operand = 0;
  for (int64_t *strides :
       {problem.queryStrides, problem.keyStrides, problem.valueStrides})
    std::copy_n(flatten(operand++, settleUnitStrides).begin(), 3, strides);
  for (int32_t bias = 0; bias < problem.numBiases; ++bias)
    llvm::copy(flatten(firstBias + bias, zeroUnitStrides),
               problem.biasStrides[bias]);
}

void AttentionOp::describe(const CallSite &site, LibraryCall &call) {
  Shape key(ArrayRef(getNeeded(site, 1)).take_back(3));
  ArrayRef<Interval> loops = site.loops.take_back(3);
  rt::AttentionProblem problem{.type = getTypeOf(*this),
                               .batch = volume(site.loops.drop_back(3)),
                               .heads = loops[1].size(),
                               .keyHeads = key[1],
                               .queries = loops[0].size(),
                               .keys = key[0],
                               .headSize = key[2],
                               .valueSize = loops[2].size(),
                               .queryStrides = {},
                               .keyStrides = {},
                               .valueStrides = {},
                               .numBiases =
                                   static_cast<int32_t>(getBiases().size()),
                               .biasStrides = {},
                               .scale = getScale().convertToDouble(),
                               .causal = getCausal(),
                               .zeroMaskedRows = getZeroMasked(),
                               .allowTF32 = site.matmulTF32,
                               .seeing = {}};
  // Until it is bound, a tile sees as many keys as the average one does.
  int64_t others = shapeOf(*this).take_back(3).front() - problem.queries;
  if (getSeeing() || getPast() || (getCausal() && others > 0))
    problem.seeing = getPast() + others / 2 + 1;
  if (getSeeing())
    call.bindings.emplace_back("seeing", call.operands.pop_back_val());
  if (!site.strides.empty())
    setAttentionStrides(problem, *this, site, /*firstBias=*/3);
  call.problem = problem;
}

void AttentionGradientOp::describe(const CallSite &site, LibraryCall &call) {
  Shape query = getNeeded(site, 0), key = getNeeded(site, 1);
  rt::AttentionProblem problem{.type = getTypeOf(*this),
                               .batch = query[0],
                               .heads = query[2],
                               .keyHeads = key[2],
                               .queries = query[1],
                               .keys = key[1],
                               .headSize = key[3],
                               .valueSize = key[3],
                               .queryStrides = {},
                               .keyStrides = {},
                               .valueStrides = {},
                               .numBiases = getBias() ? 1 : 0,
                               .biasStrides = {},
                               .scale = getScale().convertToDouble(),
                               .causal = getCausal(),
                               .zeroMaskedRows = true,
                               .allowTF32 = false,
                               .seeing = {}};
  if (!site.strides.empty())
    setAttentionStrides(problem, *this, site, /*firstBias=*/5);
  call.problem = rt::AttentionGradientProblem{problem};
}

//===----------------------------------------------------------------------===//
// Lines
//===----------------------------------------------------------------------===//

/// Sees a tile as [outer, length, inner], around the dimension `dim`.
static std::array<int64_t, 3> getLines(const CallSite &site, int64_t dim) {
  ArrayRef<Interval> result = site.loops.take_front(site.rule.resultRank);
  return {volume(result.take_front(dim)), result[dim].size(),
          volume(result.drop_front(dim + 1))};
}

void ScanOp::describe(const CallSite &site, LibraryCall &call) {
  auto [outer, length, inner] = getLines(site, getDim());
  call.problem = rt::ScanProblem{getTypeOf(*this), outer, length, inner,
                                 static_cast<rt::Combiner>(getCombiner())};
}

void ArgsortOp::describe(const CallSite &site, LibraryCall &call) {
  auto [outer, count, inner] = getLines(site, getDim());
  int64_t length = shapeOf(getInput())[getDim()];
  call.problem =
      rt::ArgsortProblem{getTypeOf(getInput()),
                         outer,
                         length,
                         inner,
                         getDescending(),
                         count < length ? std::optional(count) : std::nullopt};
}

void FftOp::describe(const CallSite &site, LibraryCall &call) {
  ArrayRef<int64_t> signal =
      shapeOf(getInverse() ? Value(getResult()) : getInput()).take_back(2);
  call.problem = rt::FftProblem{.type = getTypeOf(*this),
                                .lines = volume(site.loops.drop_back(2)),
                                .length = signal[0],
                                .inverse = getInverse(),
                                .isReal = signal[1] == 1};
}

void ScatterOp::describe(const CallSite &site, LibraryCall &call) {
  auto [outer, length, inner] = getLines(site, getDim());
  bool movesRows = sizeOf(getIndices()) != sizeOf(getUpdates());
  call.problem =
      rt::ScatterProblem{getTypeOf(*this),
                         outer,
                         length,
                         site.loops.back().size(),
                         inner,
                         static_cast<rt::Combiner>(getCombiner()),
                         movesRows ? std::optional(true) : std::nullopt,
                         getInOrder() ? std::optional(true) : std::nullopt};
}
