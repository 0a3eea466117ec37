//===- Geometry.cuh - A convolution as its kernels see it -----------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_GEOMETRY_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_GEOMETRY_CUH

#include "Elements.cuh"

namespace autochunk::rt::cuda {

/// A ConvProblem of rank 3, in which channels count one group's.
struct Geometry {
  int64_t pixels, inPitch, residualPitch, outPitch;
  int inChannels, outChannels, groups, depth;
  int input[3], output[3], window[3], strides[3], dilations[3], padding[3];
  Activator activator;
  /// The bytes, up to a vector's, in which a patch can be read.
  int alignment;
};

inline Geometry getGeometry(const ConvProblem &p, const ConvOperands &o) {
  auto [input, residual, output] = p.getPitches();
  Geometry g{p.batch, input, residual, output};
  g.groups = p.groups;
  g.depth = g.inChannels = p.inChannels / p.groups;
  g.outChannels = p.outChannels / p.groups;
  for (int i = 0, dim = p.rank - 3; i < 3; ++i, ++dim) {
    bool real = dim >= 0;
    g.input[i] = real ? p.input[dim] : 1;
    g.output[i] = real ? p.output[dim] : 1;
    g.window[i] = real ? p.window[dim] : 1;
    g.strides[i] = real ? p.strides[dim] : 1;
    g.dilations[i] = real ? p.dilations[dim] : 1;
    g.padding[i] = real ? p.padLow[dim] : 0;
    g.pixels *= g.output[i];
    g.depth *= g.window[i];
  }
  g.activator = p.getActivator();
  g.alignment = commonAlignment(o.input, o.filter,
                                (g.inChannels | input) * byteWidth(p.type));
  return g;
}

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_GEOMETRY_CUH
