//===- Hopper.cuh - The barriers and the copy engine of sm_90a ------------===//
//
// Addresses here are 32-bit offsets in shared memory.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_HOPPER_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_HOPPER_CUH

#include "Warpgroup.cuh"

#include <cuda.h>

#include <array>

namespace autochunk::rt::cuda {

/// The same place in the shared memory of another block of the cluster.
__device__ inline uint32_t inBlock(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ inline void syncCluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// An mbarrier. A phase ends once all its arrivals, and all the bytes that they
/// announced, have come.
class Barrier {
public:
  __device__ uint32_t address() const { return sharedAddress(&state); }

  __device__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 "fence.mbarrier_init.release.cluster;" ::"r"(address()),
                 "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address())
                 : "memory");
  }

  /// Arrives at this barrier's twin in another block.
  __device__ void arriveIn(uint32_t rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(
                     inBlock(address(), rank))
                 : "memory");
  }

  __device__ void arriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(
                     address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Waits for the end of a phase, counted from 0. Phase -1 has always ended.
  __device__ void await(int phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(address()),
        "r"(phase & 1)
        : "memory");
  }

private:
  uint64_t state;
};

/// Whether each of some tiles in rotation has arrived, and has been read. The
/// n-th tile lies in stage n % Stages.
template <int Stages>
class Ring {
public:
  __device__ void initialize(int readers) {
    for (int stage = 0; stage < Stages; ++stage) {
      full[stage].initialize(1);
      empty[stage].initialize(readers);
    }
  }

  /// Waits for room, and returns the barrier for the copies of these `bytes`.
  __device__ Barrier &fill(unsigned n, int bytes) {
    return fill(n, bytes, [] {});
  }

  /// Likewise, and calls `write` for what else comes with the tile.
  template <typename Write>
  __device__ Barrier &fill(unsigned n, int bytes, Write write) {
    empty[n % Stages].await(n / Stages - 1);
    write();
    full[n % Stages].arriveExpecting(bytes);
    return full[n % Stages];
  }

  __device__ void await(unsigned n) { full[n % Stages].await(n / Stages); }

  /// Counts this warp as one reader that is done.
  __device__ void release(unsigned n) {
    if (threadIdx.x % 32 == 0)
      empty[n % Stages].arrive();
  }

  /// Likewise in both blocks of a cluster.
  __device__ void releaseInPair(unsigned n) {
    if (threadIdx.x % 32 < 2)
      empty[n % Stages].arriveIn(threadIdx.x % 32);
  }

private:
  Barrier full[Stages], empty[Stages];
};

/// Has some warpgroups take turns, from the first on. It uses the hardware's
/// barriers 1 to Groups.
template <int Groups>
class Turns {
public:
  __device__ explicit Turns(int group) : group(group) {
    if (group == Groups - 1)
      pass();
  }
  __device__ void await() const {
    asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
  }
  __device__ void pass() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + (group + 1) % Groups)
                 : "memory");
  }

private:
  int group;
};

/// A block has some warpgroups that compute, and then one that feeds them tiles
/// and gives them all but a Few of its registers.
template <int Groups, int Few = Groups == 2 ? 40 : 32>
struct Roles {
  static constexpr int kWarps = 4 * Groups, kThreads = 32 * kWarps + 128;

  __device__ static bool isFeeder() { return threadIdx.x >= 32 * kWarps; }
  __device__ static void giveRegisters() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Few));
  }
  __device__ static void takeRegisters() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kMany));
  }

private:
  static constexpr int kAtLaunch = 512 / (Groups + 1) / 8 * 8;
  static constexpr int kMany = (kAtLaunch + (kAtLaunch - Few) / Groups) / 8 * 8;
};

/// Waits for the kernel before, in one that launchEarly has started.
__device__ inline void awaitEarlierKernels() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::
                   : "memory");
}

/// Lets a kernel set itself up while the one before it still runs.
template <typename Shared, typename Kernel, typename... Arguments>
cudaError_t launchEarly(Kernel kernel, unsigned blocks, unsigned threads,
                        cudaStream_t stream, const Arguments &...arguments) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{blocks, threads, kSharedBytes<Shared>,
                            stream, &early,  1};
  if (allowSharedBytes<kSharedBytes<Shared>, kHopperSharedBytes>(kernel))
    cudaLaunchKernelEx(&config, kernel, arguments...);
  return cudaGetLastError();
}

/// A function of the driver, which is not linked, or null.
inline void *findInDriver(const char *name) {
  void *function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  return function;
}
#define AUTOCHUNK_FROM_DRIVER(name)                                            \
  reinterpret_cast<decltype(&name)>(findInDriver(#name))

/// Describes a tensor of a half type to the copy engine, innermost dimension
/// first. That one is packed. The engine reads zeros past the ends, and does
/// not write there.
template <size_t Rank>
bool describeBoxes(CUtensorMap &map, const void *data,
                   std::array<int64_t, Rank> sizes,
                   std::array<int64_t, Rank - 1> strides,
                   std::array<int, Rank> box) {
  static auto encode = AUTOCHUNK_FROM_DRIVER(cuTensorMapEncodeTiled);
  cuuint64_t extents[Rank], bytes[Rank - 1];
  cuuint32_t sides[Rank], steps[Rank];
  std::ranges::copy(sizes, extents);
  std::ranges::copy(box, sides);
  std::ranges::fill(steps, 1);
  for (size_t i = 0; i + 1 < Rank; ++i)
    bytes[i] = sizes[i + 1] == 1 ? kVectorBytes : 2 * strides[i];
  return encode &&
         encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, Rank,
                const_cast<void *>(data), extents, bytes, sides, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

/// Likewise, where a box is 64 of the first dimension by `rows` of the next.
inline bool describe(CUtensorMap &map, const void *data,
                     std::array<int64_t, 4> sizes,
                     std::array<int64_t, 3> strides, int rows) {
  return describeBoxes<4>(map, data, sizes, strides, {kBoxColumns, rows, 1, 1});
}

/// Describes a convolution's input in two dimensions. A box is 64 channels of
/// one tap, for so many windows in the order of the results.
inline bool describeWindows(CUtensorMap &map, const void *data,
                            const ConvProblem &p, unsigned windows) {
  static auto encode = AUTOCHUNK_FROM_DRIVER(cuTensorMapEncodeIm2col);
  cuuint64_t extents[] = {cuuint64_t(p.inChannels), 0, 0, cuuint64_t(p.batch)};
  cuuint64_t bytes[] = {cuuint64_t(2 * p.getPitches().input), 0, 0};
  cuuint32_t steps[] = {1, 1, 1, 1};
  int first[2], last[2];
  for (int i = 0, dim = 1; i < 2; ++i, --dim) {
    extents[i + 1] = p.input[dim];
    bytes[i + 1] = bytes[i] * p.input[dim];
    steps[i + 1] = p.strides[dim];
    // Where the first and the last window begin, from the image's two ends.
    first[i] = -p.padLow[dim];
    last[i] =
        first[i] + (p.output[dim] - 1) * p.strides[dim] - (p.input[dim] - 1);
  }
  return encode &&
         encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
                const_cast<void *>(data), extents, bytes, first, last,
                kBoxColumns, windows, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

/// Attention's operands, as [feature, token, head, batch].
struct AttentionTensors {
  CUtensorMap query, key, value;

  bool describeAll(const AttentionProblem &p, const AttentionOperands &o,
                   unsigned queries, unsigned keys) {
    auto order = [](const int64_t *s) { return std::array{s[1], s[2], s[0]}; };
    return describe(query, o.query, {p.headSize, p.queries, p.heads, p.batch},
                    order(p.queryStrides), queries) &&
           describe(key, o.key, {p.headSize, p.keys, p.keyHeads, p.batch},
                    order(p.keyStrides), keys) &&
           describe(value, o.value, {p.valueSize, p.keys, p.keyHeads, p.batch},
                    order(p.valueStrides), keys);
  }
};

/// Starts to copy a box, whose bytes count towards `barrier`.
__device__ inline void copyBox(void *to, const CUtensorMap &tensor, int4 at,
                               Barrier &barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::"
               "complete_tx::bytes [%0], [%1, {%2,%3,%4,%5}], [%6];" ::"r"(
                   sharedAddress(to)),
               "l"(&tensor), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
               "r"(barrier.address())
               : "memory");
}

/// Likewise for all the boxes of a tile.
template <int Rows, int Columns>
__device__ void copyTile(Tile<Rows, Columns> &to, const CUtensorMap &tensor,
                         int4 at, Barrier &barrier) {
  for (int box = 0; box < to.kBoxes; ++box, at.x += kBoxColumns)
    copyBox(to.boxes[box], tensor, at, barrier);
}

/// Likewise for a run of whole vectors.
__device__ inline void copyBytes(void *to, const void *from, int bytes,
                                 Barrier &barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::"
               "bytes [%0], [%1], %2, [%3];" ::"r"(sharedAddress(to)),
               "l"(from), "r"(bytes), "r"(barrier.address())
               : "memory");
}

/// Likewise from a tensor of [channel, group, x, y, image].
__device__ inline void copyPixels(void *to, const CUtensorMap &tensor,
                                  int2 channel, int3 at, Barrier &barrier) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::"
               "complete_tx::bytes [%0], [%1, {%2,%3,%4,%5,%6}], [%7];" ::"r"(
                   sharedAddress(to)),
               "l"(&tensor), "r"(channel.x), "r"(channel.y), "r"(at.x),
               "r"(at.y), "r"(at.z), "r"(barrier.address())
               : "memory");
}

/// Likewise for the windows from the one that begins `at`, and the `tap` that
/// many pixels further.
__device__ inline void copyWindows(void *to, const CUtensorMap &tensor, int4 at,
                                   int2 tap, Barrier &barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::"
      "complete_tx::bytes [%0], [%1, {%2,%3,%4,%5}], [%6], {%7,%8};" ::"r"(
          sharedAddress(to)),
      "l"(&tensor), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
      "r"(barrier.address()), "h"(uint16_t(tap.x)), "h"(uint16_t(tap.y))
      : "memory");
}

/// Starts to copy a box to both blocks of a cluster.
__device__ inline void copyBoxToPair(void *to, const CUtensorMap &tensor,
                                     int4 at, Barrier &barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::"
               "complete_tx::bytes.multicast::cluster "
               "[%0], [%1, {%2,%3,%4,%5}], [%6], %7;" ::"r"(sharedAddress(to)),
               "l"(&tensor), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
               "r"(barrier.address()), "h"(uint16_t{3})
               : "memory");
}

/// Starts to copy a box out of shared memory.
__device__ inline void storeBox(const CUtensorMap &tensor, int4 at,
                                const void *from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group "
               "[%0, {%1,%2,%3,%4}], [%5];"
               "cp.async.bulk.commit_group;" ::"l"(&tensor),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
               "r"(sharedAddress(from))
               : "memory");
}

/// Likewise to a tensor of [channel, group, x, y, image].
__device__ inline void storePixels(const CUtensorMap &tensor, int2 channel,
                                   int3 at, const void *from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group "
               "[%0, {%1,%2,%3,%4,%5}], [%6];"
               "cp.async.bulk.commit_group;" ::"l"(&tensor),
               "r"(channel.x), "r"(channel.y), "r"(at.x), "r"(at.y), "r"(at.z),
               "r"(sharedAddress(from))
               : "memory");
}

/// Waits until the boxes that this thread stores have been read.
__device__ inline void awaitStoredBoxes() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// The inverse of loadMatrices.
__device__ inline void storeMatrices(void *row, const uint32_t (&r)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
          sharedAddress(row)),
      "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
      : "memory");
}

/// Starts to store four floats in another block, towards a barrier there.
__device__ inline void sendFloats(uint32_t to, const float (&x)[4],
                                  uint32_t barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4."
               "f32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(to),
               "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(barrier)
               : "memory");
}

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_HOPPER_CUH
