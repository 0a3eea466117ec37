#include "autochunk/Analysis/Problems.h"

#include "Graph/Builder.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

static_assert(static_cast<int>(Activation::GeluTanh) ==
                      static_cast<int>(rt::Activation::GeluTanh) &&
                  static_cast<int>(Combiner::Min) ==
                      static_cast<int>(rt::Combiner::Min),
              "the dialect's enums are the runtime's");

rt::DType autochunk::getDType(Type element) {
  using enum rt::DType;
  if (isHalf(element))
    return element.isF16() ? F16 : BF16;
  if (isa<FloatType>(element))
    return element.isF32() ? F32 : F64;
  if (element.isInteger(1))
    return Bool;
  int narrowest = static_cast<int>(element.isUnsignedInteger() ? U8 : I8);
  return static_cast<rt::DType>(narrowest + llvm::Log2_64(byteWidth(element)));
}

namespace {
/// The shapes of one tile of a step.
struct Describer {
  const Rule &rule;
  ArrayRef<Interval> loops;
  const Target &target;

  Shape operand(unsigned number) const {
    return sizesOf(rule.needed(number, loops));
  }
  int64_t outer(int64_t dim) const { return volume(loops.take_front(dim)); }
  int64_t inner(int64_t dim) const { return volume(loops.drop_front(dim + 1)); }

  template <typename OpT>
  rt::ConvProblem describeWindows(OpT op, ArrayRef<int64_t> filter,
                                  ArrayRef<int64_t> output) const;

  Problem operator()(ConvOp op) const;
  Problem operator()(MatmulOp op) const;
  Problem operator()(AttentionOp op) const;

  Problem operator()(FilterGradientOp op) const {
    return rt::FilterGradientProblem{
        describeWindows(op, shapeOf(op), operand(1)), getDType(elementOf(op)),
        static_cast<bool>(op.getAccumulator())};
  }
  Problem operator()(ScanOp op) const {
    return rt::ScanProblem{getDType(elementOf(op)), outer(op.getDim()),
                           loops[op.getDim()].size(), inner(op.getDim()),
                           static_cast<rt::Combiner>(op.getCombiner())};
  }
  Problem operator()(ArgsortOp op) const {
    return rt::ArgsortProblem{getDType(elementOf(op.getInput())),
                              outer(op.getDim()), loops[op.getDim()].size(),
                              inner(op.getDim()), op.getDescending()};
  }
  Problem operator()(ScatterOp op) const {
    return rt::ScatterProblem{
        getDType(elementOf(op)),   outer(op.getDim()),
        loops[op.getDim()].size(), shapeOf(op.getUpdates())[op.getDim()],
        inner(op.getDim()),        static_cast<rt::Combiner>(op.getCombiner())};
  }
};
} // namespace

template <typename OpT>
rt::ConvProblem Describer::describeWindows(OpT op, ArrayRef<int64_t> filter,
                                           ArrayRef<int64_t> output) const {
  Shape input = operand(0);
  rt::ConvProblem problem{};
  problem.type = getDType(elementOf(op.getInput()));
  problem.rank = static_cast<int32_t>(input.size() - 2);
  problem.batch = input.front();
  problem.inChannels = input.back();
  problem.outChannels = output.back();
  problem.groups = input.back() / filter.back();
  for (int i = 0; i < problem.rank; ++i) {
    Interval padding = rule.reads[0].dims[i + 1].getPadding(loops);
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
  problem.allowTF32 = target.convTF32;
  return problem;
}

Problem Describer::operator()(ConvOp op) const {
  rt::ConvProblem problem =
      describeWindows(op, shapeOf(op.getFilter()), sizesOf(loops));
  problem.hasBias = static_cast<bool>(op.getBias());
  problem.hasResidual = static_cast<bool>(op.getResidual());
  problem.activation = static_cast<rt::Activation>(op.getActivation());
  return problem;
}

Problem Describer::operator()(MatmulOp op) const {
  ArrayRef<Interval> batch = loops.drop_back(3);
  rt::MatmulProblem problem{};
  problem.type = getDType(elementOf(op.getLhs()));
  problem.outputType = getDType(elementOf(op));
  problem.batchRank = static_cast<int32_t>(batch.size());
  llvm::copy(sizesOf(batch), problem.batch);
  problem.m = loops[batch.size()].size();
  problem.n = loops[batch.size() + 1].size();
  problem.k = loops.back().size();
  problem.hasBias = static_cast<bool>(op.getBias());
  problem.hasResidual = static_cast<bool>(op.getResidual());
  problem.activation = static_cast<rt::Activation>(op.getActivation());
  problem.allowTF32 = target.matmulTF32;
  return problem;
}

Problem Describer::operator()(AttentionOp op) const {
  Shape key = operand(1);
  rt::AttentionProblem problem{};
  problem.type = getDType(elementOf(op));
  problem.batch = loops[0].size();
  problem.queries = loops[1].size();
  problem.heads = loops[2].size();
  problem.valueSize = loops[3].size();
  problem.keys = key[1];
  problem.keyHeads = key[2];
  problem.headSize = key[3];
  problem.numBiases = static_cast<int32_t>(op.getBiases().size());
  problem.scale = op.getScale().convertToDouble();
  problem.causal = op.getCausal();
  problem.zeroMaskedRows = op.getZeroMasked();
  problem.allowTF32 = target.matmulTF32;
  return problem;
}

Problem autochunk::getProblem(Operation *step, const Rule &rule,
                              ArrayRef<Interval> loops, const Target &target) {
  return TypeSwitch<Operation *, Problem>(step)
      .Case<ConvOp, FilterGradientOp, MatmulOp, AttentionOp, ScanOp, ArgsortOp,
            ScatterOp>(Describer{rule, loops, target});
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

  // A batch of products with one right-hand matrix is one taller product.
  while (problem.batchRank > 0) {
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

void autochunk::setStrides(Problem &problem, Operation *step,
                           ArrayRef<Shape> strides) {
  auto settled = [&](unsigned operand) {
    return settleUnitStrides(shapeOf(step->getOperand(operand)),
                             strides[operand]);
  };
  if (auto *conv = std::get_if<rt::ConvProblem>(&problem)) {
    llvm::copy(settled(1), conv->filterStrides);
  } else if (auto *matmul = std::get_if<rt::MatmulProblem>(&problem)) {
    setMatmulStrides(*matmul, cast<MatmulOp>(step), strides);
  } else if (auto *attention = std::get_if<rt::AttentionProblem>(&problem)) {
    std::copy_n(settled(0).begin(), 3, attention->queryStrides);
    std::copy_n(settled(1).begin(), 3, attention->keyStrides);
    std::copy_n(settled(2).begin(), 3, attention->valueStrides);
    for (int i = 0; i < attention->numBiases; ++i)
      llvm::copy(
          zeroUnitStrides(shapeOf(step->getOperand(3 + i)), strides[3 + i]),
          attention->biasStrides[i]);
  }
}

int64_t autochunk::getReductionSplits(int64_t outputs, int64_t length) {
  constexpr int64_t kLeastPerSplit = 128, kPartials = 1 << 17,
                    kMostSplits = 1024;
  int64_t splits =
      std::min({length / kLeastPerSplit, kPartials / outputs, kMostSplits});
  return splits < 8 ? 1 : splits;
}
