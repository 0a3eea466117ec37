//===- Lines.cu - Scan, argsort and scatter -------------------------------===//
//
// All three work on the lines along the middle of [outer, length, inner].
//
//===----------------------------------------------------------------------===//

#include "Elements.cuh"

#include <bit>

namespace autochunk::rt::cuda {
namespace {

/// Max and Min propagate NaN.
template <typename T>
__device__ T combine(Combiner combiner, T a, T b) {
  switch (combiner) {
  case Combiner::Sum:
    return T(a + b);
  case Combiner::Product:
    return T(a * b);
  case Combiner::Max:
    return a > b || a != a ? a : b;
  case Combiner::Min:
    return a < b || a != a ? a : b;
  default:
    return b;
  }
}

/// Only a scan has this combiner, so a scatter is spared its code.
template <typename T>
__device__ T accumulate(Combiner combiner, T total, T next) {
  if constexpr (std::is_floating_point_v<T>)
    if (combiner == Combiner::LogAddExp)
      return combine(Combiner::Max, total, next) +
             log1p(exp(total == next ? T(0) : -fabs(total - next)));
  return combine(combiner, total, next);
}

/// The offset of the first element of a line.
__device__ int64_t lineStart(int64_t line, int64_t length, int64_t inner) {
  return line / inner * length * inner + line % inner;
}

/// The threads of a block along y share a line. Each reduces one segment, and
/// then scans it, starting from the totals of the segments before.
template <typename T>
__global__ void scan(ScanProblem p, const T *input, T *output) {
  __shared__ Wide<T> totals[kBlockThreads];
  int64_t line = globalThread(), start = lineStart(line, p.length, p.inner);
  int64_t segment = (p.length + blockDim.y - 1) / blockDim.y;
  int64_t begin = threadIdx.y * segment, end = min(begin + segment, p.length);
  bool active = line < p.outer * p.inner && begin < end;

  Wide<T> running{};
  bool empty = true;
  auto absorb = [&](Wide<T> value) {
    running = empty ? value : accumulate(p.combiner, running, value);
    empty = false;
  };
  if (active && end < p.length) {
#pragma unroll 1
    for (int64_t i = begin; i < end; ++i)
      absorb(Wide<T>(input[start + i * p.inner]));
    totals[threadIdx.y * blockDim.x + threadIdx.x] = running;
  }
  __syncthreads();
  if (!active)
    return;
  empty = true;
#pragma unroll 1
  for (unsigned y = 0; y < threadIdx.y; ++y)
    absorb(totals[y * blockDim.x + threadIdx.x]);
#pragma unroll 1
  for (int64_t i = begin; i < end; ++i) {
    absorb(Wide<T>(input[start + i * p.inner]));
    output[start + i * p.inner] = T(running);
  }
}

/// One pass of a merge sort: joins pairs of sorted runs of positions. Each
/// position finds its place by a binary search of the other run. A null `from`
/// stands for the positions in order.
template <typename T>
__global__ void mergeRuns(ArgsortProblem p, const T *values,
                          const int64_t *from, int64_t *to, int64_t run) {
  int64_t index = globalThread();
  if (index >= p.outer * p.length * p.inner)
    return;
  int64_t slot = index / p.inner % p.length, start = index - slot * p.inner;
  auto positionAt = [&](int64_t i) {
    return from ? from[start + i * p.inner] : i;
  };
  auto precedes = [&](int64_t i, int64_t j) {
    auto a = Wide<T>(values[start + (p.descending ? j : i) * p.inner]);
    auto b = Wide<T>(values[start + (p.descending ? i : j) * p.inner]);
    bool tied = a == b || (a != a && b != b);
    return tied ? i < j : a < b || b != b;
  };

  int64_t position = positionAt(slot), other = ((slot / run) ^ 1) * run;
  int64_t low = other, high = min(other + run, p.length);
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (precedes(positionAt(middle), position))
      low = middle + 1;
    else
      high = middle;
  }
  int64_t merged = slot / (2 * run) * 2 * run + slot % run + low - other;
  to[start + merged * p.inner] = position;
}

/// A number of `sizeof(T)` bytes that is in the order of the values. NaN is the
/// largest, and the two zeros are equal.
template <typename T>
__device__ uint64_t getOrdinal(T value) {
  constexpr uint64_t kSign = uint64_t{1} << (8 * sizeof(T) - 1);
  constexpr uint64_t kAll = kSign | (kSign - 1);
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  if constexpr (std::is_integral_v<T>) {
    return std::is_signed_v<T> ? bits ^ kSign : bits;
  } else {
    if (auto wide = Wide<T>(value); wide != wide)
      return kAll;
    return bits > kSign ? bits ^ kAll : bits | kSign;
  }
}

/// What sorts an element: its value, and then its position. The least is first.
using SortKey = unsigned __int128;

/// A block finds the first `count` positions of one line. It learns the key of
/// the last of them a byte at a time, from histograms, and then ranks the few
/// that are no later.
template <typename T>
__global__ void selectFirst(ArgsortProblem p, int count, int positionBytes,
                            const T *values, int64_t *output) {
  static_assert(kBlockThreads == 256, "a thread for each value of a byte");
  using Count = unsigned long long;
  __shared__ Count histogram[kBlockThreads], before;
  __shared__ SortKey chosen[ArgsortProblem::kMaxCount];
  __shared__ unsigned digit, numChosen;
  values += lineStart(blockIdx.x, p.length, p.inner);
  auto forEachKey = [&](auto visit) {
    uint64_t flip = p.descending ? ~uint64_t{0} >> (64 - 8 * sizeof(T)) : 0;
    for (int64_t i = threadIdx.x; i < p.length; i += kBlockThreads)
      visit(SortKey(getOrdinal(values[i * p.inner]) ^ flip)
                << 8 * positionBytes |
            i);
  };

  // The keys whose bytes above `shift` are below `prefix` are all wanted, and
  // `missing` of those in which they equal it.
  SortKey prefix = 0;
  int shift = 8 * (sizeof(T) + positionBytes);
  for (Count missing = count, equal = p.length; missing < equal;) {
    shift -= 8;
    histogram[threadIdx.x] = 0;
    __syncthreads();
    forEachKey([&](SortKey key) {
      if (key >> shift >> 8 == prefix)
        atomicAdd(&histogram[unsigned(key >> shift) % kBlockThreads], Count{1});
    });
    __syncthreads();
    Count below = 0;
    for (unsigned other = 0; other < threadIdx.x; ++other)
      below += histogram[other];
    if (below < missing && missing <= below + histogram[threadIdx.x]) {
      digit = threadIdx.x;
      before = below;
      numChosen = 0;
    }
    __syncthreads();
    prefix = prefix << 8 | digit;
    missing -= before;
    equal = histogram[digit];
    __syncthreads();
  }

  forEachKey([&](SortKey key) {
    if (key >> shift <= prefix)
      chosen[atomicAdd(&numChosen, 1U)] = key;
  });
  __syncthreads();
  output += lineStart(blockIdx.x, count, p.inner);
  for (int i = threadIdx.x; i < count; i += kBlockThreads) {
    int rank = 0;
    for (int other = 0; other < count; ++other)
      rank += chosen[other] < chosen[i];
    output[rank * p.inner] =
        int64_t(chosen[i] & ((SortKey(1) << 8 * positionBytes) - 1));
  }
}

/// Replaces `*address` by `update(*address)`, atomically. A narrow element is
/// swapped as part of the aligned word around it.
template <typename T, typename Update>
__device__ void updateAtomically(T *address, Update update) {
  using Word = std::conditional_t<
      sizeof(T) <= 2, unsigned short,
      std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>>;
  uintptr_t offset = reinterpret_cast<uintptr_t>(address) % sizeof(Word);
  auto *word =
      reinterpret_cast<Word *>(reinterpret_cast<char *>(address) - offset);
  Word expected, seen = *word;
  do {
    expected = seen;
    Word bits = expected >> 8 * offset;
    T value;
    memcpy(&value, &bits, sizeof(T));
    value = update(value);
    memcpy(&bits, &value, sizeof(T));
    Word change = (bits ^ (expected >> 8 * offset)) << 8 * offset;
    seen = atomicCAS(word, expected, Word(expected ^ change));
  } while (seen != expected);
}

/// The indices of a scatter, which neighbouring lines may share.
struct Indices {
  __device__ int64_t at(const ScatterProblem &p, int64_t line,
                        int64_t update) const {
    int64_t row = line / p.inner * p.updates + update;
    return data[moveRows ? row : row * p.inner + line % p.inner];
  }

  const int64_t *data;
  bool moveRows;
};

/// A thread applies, in order, one run of the updates of one line.
template <typename T>
__global__ void scatter(ScatterProblem p, Indices indices, const T *updates,
                        T *output, int64_t run) {
  int64_t rest = globalThread(), line = peel(rest, p.outer * p.inner);
  int64_t from = lineStart(line, p.updates, p.inner);
  output += lineStart(line, p.length, p.inner);
#pragma unroll 1
  for (int64_t u = rest * run; u < min((rest + 1) * run, p.updates); ++u) {
    int64_t index = indices.at(p, line, u);
    if (index < -p.length || index >= p.length)
      continue;
    T *element = output + (index < 0 ? index + p.length : index) * p.inner;
    auto value = Wide<T>(updates[from + u * p.inner]);
    auto update = [&](T old) {
      return T(combine(p.combiner, Wide<T>(old), value));
    };
    if (run >= p.updates || p.combiner == Combiner::Replace)
      *element = update(*element);
    else if (std::is_same_v<T, float> && p.combiner == Combiner::Sum)
      atomicAdd(reinterpret_cast<float *>(element), float(value));
    else
      updateAtomically(element, update);
  }
}

constexpr int kLanes = 32;

/// A warp applies all the updates of one line, in order. Of the lanes that meet
/// at an element, the first combines the updates of all.
template <typename T>
__global__ void scatterByWarp(ScatterProblem p, Indices indices,
                              const T *updates, T *output) {
  __shared__ Wide<T> staged[kBlockThreads];
  int64_t line = globalThread() / kLanes;
  if (line >= p.outer * p.inner)
    return;
  int lane = threadIdx.x % kLanes;
  Wide<T> *values = staged + threadIdx.x - lane;
  int64_t from = lineStart(line, p.updates, p.inner);
  output += lineStart(line, p.length, p.inner);
#pragma unroll 1
  for (int64_t u = lane; u - lane < p.updates; u += kLanes) {
    int64_t index = p.length;
    if (u < p.updates) {
      index = indices.at(p, line, u);
      index += index < 0 ? p.length : 0;
      values[lane] = Wide<T>(updates[from + u * p.inner]);
    }
    unsigned peers = __match_any_sync(~0U, static_cast<long long>(index));
    __syncwarp();
    if (index >= 0 && index < p.length && lane == __ffs(peers) - 1) {
      T element = output[index * p.inner];
      for (; peers != 0; peers &= peers - 1)
        element =
            T(combine(p.combiner, Wide<T>(element), values[__ffs(peers) - 1]));
      output[index * p.inner] = element;
    }
    __syncwarp();
  }
}

__global__ void countFromStart(const int64_t *indices, int64_t *places,
                               int64_t count, int64_t length) {
  if (int64_t i = globalThread(); i < count)
    places[i] = indices[i] + (indices[i] < 0 ? length : 0);
}

/// `order` sorts each line's updates by their `places`. A thread that finds the
/// first update of an element applies all of them.
template <typename T>
__global__ void scatterSorted(ScatterProblem p, Indices places, Indices order,
                              const T *updates, T *output) {
  int64_t rest = globalThread(), line = peel(rest, p.outer * p.inner);
  int64_t first = rest;
  auto placeAt = [&](int64_t slot) {
    return places.at(p, line, order.at(p, line, slot));
  };
  if (first >= p.updates)
    return;
  int64_t place = placeAt(first);
  if (place < 0 || place >= p.length ||
      (first > 0 && placeAt(first - 1) == place))
    return;
  // With the end known, the loads of a long run need not wait for each other.
  auto belongs = [&](int64_t slot) {
    return slot < p.updates && placeAt(slot) == place;
  };
  int64_t last = first, step = 1;
  for (; belongs(last + step); step *= 2)
    last += step;
  while (step /= 2)
    last += belongs(last + step) ? step : 0;

  updates += lineStart(line, p.updates, p.inner);
  output += lineStart(line, p.length, p.inner) + place * p.inner;
  auto total = Wide<T>(*output);
#pragma unroll 8
  for (int64_t slot = first; slot <= last; ++slot)
    total = combine(p.combiner, total,
                    Wide<T>(updates[order.at(p, line, slot) * p.inner]));
  *output = T(total);
}

__global__ void fillLengths(int32_t *first, int32_t ofFirst, int32_t *second,
                            int32_t ofSecond, int64_t count) {
  if (int64_t index = globalThread(); index < count) {
    first[index] = ofFirst;
    second[index] = ofSecond;
  }
}

/// Enough threads to occupy a GPU.
constexpr int64_t kManyThreads = 1 << 15;

} // namespace

cudaError_t launchScan(const ScanProblem &p, const void *input, void *output,
                       cudaStream_t stream) {
  int64_t lines = p.outer * p.inner;
  unsigned segments = std::bit_floor<unsigned>(std::clamp<int64_t>(
      std::min(kManyThreads / lines, p.length / 16), 1, kBlockThreads));
  dim3 block(kBlockThreads / segments, segments);
  return launchForType(p.type, [&]<typename T>(T) {
    scan<<<ceilDiv(lines, block.x), block, 0, stream>>>(
        p, static_cast<const T *>(input), static_cast<T *>(output));
  });
}

cudaError_t launchArgsort(const ArgsortProblem &p, const void *input,
                          void *output, void *workspace, cudaStream_t stream) {
  if (std::optional<int64_t> count = p.count)
    return launchForType(p.type, [&]<typename T>(T) {
      selectFirst<<<p.outer * p.inner, kBlockThreads, 0, stream>>>(
          p, *count, ceilDiv(std::bit_width<uint64_t>(p.length), 8),
          static_cast<const T *>(input), static_cast<int64_t *>(output));
    });
  int passes = std::max<int>(std::bit_width<uint64_t>(p.length - 1), 1);
  unsigned blocks = blocksFor(p.outer * p.length * p.inner);
  return launchForType(p.type, [&]<typename T>(T) {
    const int64_t *from = nullptr;
    for (int pass = 0; pass < passes; ++pass) {
      // The buffers alternate, so that the last pass writes the output.
      auto *to =
          static_cast<int64_t *>((passes - pass) % 2 ? output : workspace);
      mergeRuns<<<blocks, kBlockThreads, 0, stream>>>(
          p, static_cast<const T *>(input), from, to, int64_t{1} << pass);
      from = to;
    }
  });
}

static cudaError_t sortAndScatter(const ScatterProblem &p,
                                  const ScatterOperands &o, void *workspace,
                                  cudaStream_t stream) {
  bool movesRows = p.movesRows.value_or(false);
  ArgsortProblem sort{DType::I64, p.outer, p.updates, movesRows ? 1 : p.inner,
                      /*descending=*/false};
  int64_t count = sort.outer * sort.length * sort.inner;
  int64_t *places = static_cast<int64_t *>(workspace), *order = places + count;
  countFromStart<<<blocksFor(count), kBlockThreads, 0, stream>>>(
      static_cast<const int64_t *>(o.indices), places, count, p.length);
  if (cudaError_t status =
          launchArgsort(sort, places, order, order + count, stream))
    return status;
  return launchForType(p.type, [&]<typename T>(T) {
    scatterSorted<<<blocksFor(p.outer * p.updates * p.inner), kBlockThreads, 0,
                    stream>>>(p, {places, movesRows}, {order, movesRows},
                              static_cast<const T *>(o.updates),
                              static_cast<T *>(o.output));
  });
}

cudaError_t launchScatter(const ScatterProblem &p, const ScatterOperands &o,
                          void *workspace, bool isDeterministic,
                          cudaStream_t stream) {
  int64_t lines = p.outer * p.inner;
  if (o.output != o.input)
    if (cudaError_t status = cudaMemcpyAsync(
            o.output, o.input, lines * p.length * byteWidth(p.type),
            cudaMemcpyDeviceToDevice, stream))
      return status;

  if (workspaceBytes(p, Device::Cuda) > 0)
    return sortAndScatter(p, o, workspace, stream);

  // A thread or a warp to a line gives a repeatable result. Only a few long
  // lines are worth giving that up for.
  constexpr int64_t kRun = 4;
  bool sharesLines = !isDeterministic && hasFewLongLines(p);
  bool byWarp = !sharesLines && lines < kManyThreads && p.updates >= kLanes;
  int64_t run = sharesLines ? kRun : p.updates;
  return launchForType(p.type, [&]<typename T>(T) {
    Indices indices{static_cast<const int64_t *>(o.indices),
                    p.movesRows.value_or(false)};
    auto *updates = static_cast<const T *>(o.updates);
    auto *output = static_cast<T *>(o.output);
    if (byWarp)
      scatterByWarp<<<blocksFor(lines * kLanes), kBlockThreads, 0, stream>>>(
          p, indices, updates, output);
    else
      scatter<<<blocksFor(lines * ceilDiv(p.updates, run)), kBlockThreads, 0,
                stream>>>(p, indices, updates, output, run);
  });
}

cudaError_t launchFillLengths(int32_t *first, int32_t ofFirst, int32_t *second,
                              int32_t ofSecond, int64_t count,
                              cudaStream_t stream) {
  fillLengths<<<blocksFor(count), kBlockThreads, 0, stream>>>(
      first, ofFirst, second, ofSecond, count);
  return cudaGetLastError();
}

} // namespace autochunk::rt::cuda
