//===- DirectConv.cpp - Convolutions by oneDNN's direct kernels -----------===//
//
// They want the filter in a blocked layout of their own. It is rearranged on
// each call, into one of the thread's tiles, with oneDNN's scratchpad after it.
//
//===----------------------------------------------------------------------===//

#include "Operations.h"
#include "TiledProduct.h"

#include <dnnl.hpp>
#include <string_view>

namespace autochunk::rt::cpu {

using Descriptor = dnnl::memory::desc;
using Dims = dnnl::memory::dims;
using ConvDescriptor = dnnl::convolution_forward::primitive_desc;

static constexpr auto kF32 = dnnl::memory::data_type::f32;

static const dnnl::engine &getEngine() {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

static Descriptor describeActivation(const ConvProblem &problem,
                                     int64_t channels, const int64_t *sizes) {
  using Tag = dnnl::memory::format_tag;
  constexpr Tag kChannelsLast[] = {Tag::nwc, Tag::nhwc, Tag::ndhwc};
  Dims dims = {problem.batch, channels};
  dims.insert(dims.end(), sizes, sizes + problem.rank);
  return {dims, kF32, kChannelsLast[problem.rank - 1]};
}

/// The sizes and strides of [groups, out, in, window...], where oneDNN leaves
/// out a single group.
static std::pair<Dims, Dims> getFilterLayout(const ConvProblem &problem) {
  const int64_t *given = problem.filterStrides;
  Dims dims = {problem.outChannels / problem.groups,
               problem.inChannels / problem.groups};
  Dims strides = {given[0], given[problem.rank + 1]};
  dims.insert(dims.end(), problem.window, problem.window + problem.rank);
  strides.insert(strides.end(), given + 1, given + 1 + problem.rank);
  if (problem.groups > 1) {
    strides.insert(strides.begin(), dims[0] * given[0]);
    dims.insert(dims.begin(), problem.groups);
  }
  return {dims, strides};
}

static ConvDescriptor describeConv(const ConvProblem &problem) {
  using Tag = dnnl::memory::format_tag;
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  if (problem.hasResidual) {
    dnnl::post_ops sum;
    sum.append_sum();
    attributes.set_post_ops(sum);
  }
  auto spatial = [&](const int64_t *values) {
    return Dims(values, values + problem.rank);
  };
  Dims gaps = spatial(problem.dilations);
  for (int64_t &gap : gaps)
    --gap;

  auto create = [&](const auto &...arguments) {
#if DNNL_VERSION_MAJOR >= 3
    return ConvDescriptor(getEngine(), arguments..., attributes);
#else
    return ConvDescriptor(dnnl::convolution_forward::desc(arguments...),
                          attributes, getEngine());
#endif
  };
  return create(
      dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct,
      describeActivation(problem, problem.inChannels, problem.input),
      Descriptor(getFilterLayout(problem).first, kF32, Tag::any),
      problem.hasBias ? Descriptor({problem.outChannels}, kF32, Tag::x)
                      : Descriptor(),
      describeActivation(problem, problem.outChannels, problem.output),
      spatial(problem.strides), gaps, spatial(problem.padLow),
      spatial(problem.padHigh));
}

namespace {

class Kernel final : public DirectConv {
public:
  Kernel(const ConvProblem &problem, const ConvDescriptor &descriptor)
      : problem(problem), descriptor(descriptor), conv(descriptor) {
    auto [dims, strides] = getFilterLayout(problem);
    givenFilter = Descriptor(dims, kF32, strides);
    rearrange = dnnl::reorder(dnnl::reorder::primitive_desc(
        getEngine(), givenFilter, getEngine(), descriptor.weights_desc()));
  }

  static int64_t getScratchBytes(const ConvDescriptor &descriptor) {
    return getScratchpadOffset(descriptor) +
           static_cast<int64_t>(descriptor.scratchpad_desc().get_size());
  }

  static int64_t getScratchpadOffset(const ConvDescriptor &descriptor) {
    auto bytes = static_cast<int64_t>(descriptor.weights_desc().get_size());
    return ceilDiv(bytes, 64) * 64;
  }

  void run(const ConvOperands &operands) const override {
    constexpr int64_t kGrain = 1 << 14;
    auto *output = static_cast<float *>(operands.output);
    const auto *residual = static_cast<const float *>(operands.residual);
    auto count =
        static_cast<int64_t>(descriptor.dst_desc().get_size() / sizeof(float));
    if (problem.hasResidual && residual != output)
      parallelFor(count, kGrain, [&](int64_t begin, int64_t end) {
        std::copy(residual + begin, residual + end, output + begin);
      });

    convolve(operands);

    // oneDNN's own activations would turn a NaN into zero.
    if (!problem.getActivator())
      return;
    Epilogue epilogue(problem, operands);
    epilogue.bias = epilogue.residual = nullptr;
    parallelFor(count, kGrain, [&](int64_t begin, int64_t end) {
      epilogue.apply(Block<float>{output + begin, 0, 0, begin, 1, end - begin});
    });
  }

private:
  void convolve(const ConvOperands &operands) const {
    void *scratch = getTile<float>(
        TileSlot::Rhs, ceilDiv(getScratchBytes(descriptor), sizeof(float)));
    auto wrap = [](const Descriptor &layout, const void *data) {
      return dnnl::memory(layout, getEngine(), const_cast<void *>(data));
    };
    dnnl::stream stream(getEngine());
    dnnl::memory given = wrap(givenFilter, operands.filter);
    dnnl::memory filter = wrap(descriptor.weights_desc(), scratch);
    rearrange.execute(stream, given, filter);
    std::byte *scratchpad =
        static_cast<std::byte *>(scratch) + getScratchpadOffset(descriptor);
    conv.execute(stream,
                 {{DNNL_ARG_SRC, wrap(descriptor.src_desc(), operands.input)},
                  {DNNL_ARG_WEIGHTS, filter},
                  {DNNL_ARG_BIAS, wrap(descriptor.bias_desc(), operands.bias)},
                  {DNNL_ARG_DST, wrap(descriptor.dst_desc(), operands.output)},
                  {DNNL_ARG_SCRATCHPAD,
                   wrap(descriptor.scratchpad_desc(), scratchpad)}});
    stream.wait();
  }

  ConvProblem problem;
  ConvDescriptor descriptor;
  dnnl::convolution_forward conv;
  Descriptor givenFilter;
  dnnl::reorder rearrange;
};

} // namespace

/// oneDNN 2.6 can crash on a window that lies mostly in the padding.
static bool isOrdinary(const ConvProblem &problem) {
  for (int dim = 0; dim < problem.rank; ++dim)
    if (problem.dilations[dim] != 1 ||
        problem.input[dim] < problem.window[dim] ||
        std::max(problem.padLow[dim], problem.padHigh[dim]) >
            problem.window[dim] / 2)
      return false;
  return true;
}

/// Products of gathered patches do as well where they are wide and deep.
static bool isWorthRearranging(const ConvProblem &problem) {
  constexpr int64_t kManyChannels = 256, kLeastPixels = 512;
  int64_t least =
      std::min(problem.inChannels, problem.outChannels) / problem.groups;
  return countOutputPixels(problem) >= kLeastPixels && least <= kManyChannels;
}

std::unique_ptr<DirectConv> DirectConv::create(const ConvProblem &problem) {
  constexpr int64_t kMostScratchBytes = 3 << 20;
  if (problem.type != DType::F32 || !isWorthRearranging(problem) ||
      !isOrdinary(problem) || problem.pitches)
    return nullptr;
  try {
    ConvDescriptor descriptor = describeConv(problem);
    std::string_view name = descriptor.impl_info_str();
    // Kernels compute some offsets in 32 bits.
    bool isSafe = std::max(descriptor.src_desc().get_size(),
                           descriptor.dst_desc().get_size()) <= INT32_MAX;
    if (name.starts_with("ref") || !isSafe ||
        Kernel::getScratchBytes(descriptor) > kMostScratchBytes)
      return nullptr;
    return std::make_unique<Kernel>(problem, descriptor);
  } catch (const dnnl::error &error) {
    if (error.status == dnnl_out_of_memory)
      throw std::bad_alloc();
    return nullptr;
  }
}

} // namespace autochunk::rt::cpu
