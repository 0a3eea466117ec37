//===- Windows.cpp - What a convolution and its gradient share ------------===//

#include "Windows.h"
#include "Kernels/Kernels.h"

namespace autochunk::rt::cuda {

/// Many engines address a tensor with 32 bits.
constexpr int64_t kMaxTensorBytes = (int64_t{1} << 31) - 1;

/// Restates a problem in the form that most engines take.
static ConvProblem simplify(ConvProblem p) {
  for (int i = 0; i < p.rank; ++i) {
    // With a stride, different padding at the end can give the same windows.
    int64_t room = p.input[i] + 2 * p.padLow[i] - p.getReach(i);
    if (room >= 0 && room / p.strides[i] + 1 == p.output[i])
      p.padHigh[i] = p.padLow[i];
  }
  // Windows that tile the last dimension are single pixels with more channels.
  int last = p.rank - 1;
  if (p.groups == 1 && !p.pitches && p.window[last] == p.strides[last] &&
      p.dilations[last] == 1 && p.padLow[last] == 0 &&
      p.input[last] == p.output[last] * p.window[last]) {
    p.inChannels *= p.window[last];
    p.input[last] = p.output[last];
    p.window[last] = p.strides[last] = 1;
    p.padHigh[last] = 0;
  }
  // A line is an image of one row.
  if (p.rank == 1) {
    p.rank = 2;
    for (int64_t *sizes : {p.input, p.output, p.window, p.strides, p.dilations})
      sizes[1] = std::exchange(sizes[0], 1);
    for (int64_t *padding : {p.padLow, p.padHigh})
      padding[1] = std::exchange(padding[0], 0);
  }
  return p;
}

void forEachPart(const ConvProblem &whole, const PartVisitor &visit) {
  auto fits = [](const ConvProblem &p) {
    auto [input, residual, output] = p.getPitches();
    return std::max(countInputPixels(p) * input,
                    countOutputPixels(p) * std::max(residual, output)) *
               byteWidth(p.type) <=
           kMaxTensorBytes;
  };
  splitConv({whole}, fits, [&](const ConvPart &part) {
    const ConvProblem &p = part.problem;
    for (int i = 0; i < p.rank; ++i)
      if (p.input[i] + p.padLow[i] + p.padHigh[i] > INT32_MAX)
        throw Error(AUTOCHUNK_INVALID_ARGUMENT,
                    "only the first spatial dimension of a convolution can "
                    "have 2^31 positions or more");
    visit(simplify(p), part);
  });
}

bool isProduct(const ConvProblem &p) {
  return p.groups == 1 && product(p.window, p.rank) == 1 &&
         product(p.strides, p.rank) == 1;
}

bool isDepthwise(const ConvProblem &p) {
  return p.groups > 1 && p.groups == p.inChannels;
}

/// After the few engines that are made for a depthwise problem come those that
/// launch a kernel for each channel, and take a thousand times as long.
size_t countEnginesToTime(const ConvProblem &p) {
  return isDepthwise(p) ? 3 : 8;
}

bool suitsTensorCores(const ConvProblem &p, int64_t alignment) {
  auto [input, residual, output] = p.getPitches();
  int64_t rows = (p.inChannels | p.outChannels | input | residual | output) *
                 byteWidth(p.type);
  return (p.type == DType::F32 ? p.allowTF32 : p.type != DType::F64) &&
         p.groups == 1 && commonAlignment(alignment, rows) == kVectorBytes;
}

Key describeWindows(const char *kind, const ConvProblem &p) {
  int64_t outputs = p.batch * product(p.output, p.rank) * p.outChannels;
  Key key(kind, std::min(outputs, kOutputsOfManyWaves), /*reach=*/2);
  key.add("type", p.type, p.allowTF32)
      .add("channels", p.inChannels, p.outChannels, p.groups)
      .addSizes("batch", p.batch);
  for (int i = 0; i < p.rank; ++i)
    key.add("window", p.window[i], p.strides[i], p.dilations[i],
            p.padLow[i] == p.padHigh[i])
        .addSizes("axis", p.input[i], p.padLow[i], p.padHigh[i]);
  return key;
}

Key describeConv(const char *kind, const ConvProblem &p,
                 const ConvOperands &o) {
  auto [input, residual, output] = p.getPitches();
  Key key = describeWindows(kind, p);
  key.add("epilogue", p.hasBias, p.hasResidual, o.residual == o.output)
      .add("aligned", commonAlignment(o.input), commonAlignment(o.filter),
           commonAlignment(o.bias), commonAlignment(o.residual),
           commonAlignment(o.output))
      .add("gaps", input - p.inChannels, residual - p.outChannels,
           output - p.outChannels);
  addActivator(key, p.getActivator());
  return key;
}

bool suitsPatchKernel(const ConvProblem &p, const ConvOperands &o) {
  constexpr int64_t kLeastChannels = 16, kLeastOutputs = 1 << 18;
  auto [input, residual, output] = p.getPitches();
  int64_t channels = p.inChannels / p.groups | p.outChannels / p.groups |
                     input | residual | output;
  // Longer steps leave most of a tile empty. Groups have no better kernel.
  return byteWidth(p.type) == 2 && p.rank <= 2 &&
         (p.groups > 1 || product(p.strides, p.rank) <= 2) &&
         std::min(p.inChannels, p.outChannels) >= kLeastChannels &&
         countOutputPixels(p) * p.outChannels >= kLeastOutputs &&
         commonAlignment(o.input, o.filter, o.bias, o.residual, o.output,
                         2 * channels) == kVectorBytes &&
         getComputeCapability() == 90 && HopperPatches{{p}, {}}.fits();
}

CudnnGraph::Window getWindow(const ConvProblem &p) {
  auto spatial = [&](const int64_t *sizes) {
    return Sizes(sizes, sizes + p.rank);
  };
  return {spatial(p.strides), spatial(p.dilations), spatial(p.padLow),
          spatial(p.padHigh)};
}

CudnnGraph::Tensor declareImages(CudnnGraph &graph, const ConvProblem &p,
                                 const void *address, int64_t count,
                                 int64_t channels, const int64_t *extents) {
  Sizes sizes(extents, extents + p.rank);
  sizes.insert(sizes.begin(), {count, channels});
  Sizes strides(sizes.size(), 1);
  strides[0] = channels;
  for (size_t i = sizes.size() - 1; i >= 2; strides[0] *= sizes[i--])
    strides[i] = strides[0];
  return graph.operand(p.type, sizes, strides, commonAlignment(address));
}

} // namespace autochunk::rt::cuda
