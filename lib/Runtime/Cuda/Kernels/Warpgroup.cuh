//===- Warpgroup.cuh - Products of half types by four warps ---------------===//
//
// A warpgroup multiplies 64 rows, of which each warp has 16, in the layouts of
// TensorCores.cuh. On sm_90a a product runs beside the code that follows it.
// Elsewhere each warp does its share at once.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_WARPGROUP_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_WARPGROUP_CUH

#include "TensorCores.cuh"

namespace autochunk::rt::cuda {

constexpr int kBoxColumns = 64;

/// A matrix of a half type in shared memory, as tensor cores and the copy
/// engine like it: in boxes of 64 columns, whose vectors are swizzled by row.
template <int Rows, int Columns>
struct alignas(1024) Tile {
  static constexpr int kBoxes = (Columns + kBoxColumns - 1) / kBoxColumns;
  uint4 boxes[kBoxes][Rows][8];

  /// The vector that begins at this element.
  __device__ uint4 *at(unsigned row, unsigned column) {
    return &boxes[column / kBoxColumns][row][column / 8 % 8 ^ row % 8];
  }

  /// What a lane gives loadMatrices for 16 x 16 elements, where `row` is the
  /// first of their rows plus the lane's number modulo 16.
  __device__ uint4 *forLane(unsigned row, int left) {
    unsigned half = threadIdx.x % 32 / 16;
    return &boxes[left / kBoxColumns][row][left / 8 % 8 ^ half ^ row % 8];
  }
};

/// The dynamic shared memory of a kernel, and how much of it to ask for.
template <typename Shared>
__device__ Shared &getShared() {
  extern __shared__ char memory[];
  return *reinterpret_cast<Shared *>(memory +
                                     -sharedAddress(memory) % alignof(Shared));
}
template <typename Shared>
constexpr int kSharedBytes = sizeof(Shared) + alignof(Shared);

/// The shuffle tells the compiler that a warp's lanes agree.
__device__ inline int getWarp() {
  return __shfl_sync(~0u, threadIdx.x / 32, 0);
}

/// Which way a right operand lies: with a row for each column of the result, as
/// keys do, or for each term of the sums, as values do.
enum class RowIs : uint8_t { Column, Term };

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/// Shows this thread's writes to products and to the copy engine.
__device__ inline void publishShared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Products run between these two calls' fence and commit as one batch.
__device__ inline void beginProducts() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ inline void commitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until only the Pending latest batches still run.
template <int Pending>
__device__ void awaitProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Likewise, and the compiler may not move a use of `results` before this.
template <int Pending, int Bands, int Groups>
__device__ void awaitProducts(float (&results)[Bands][Groups][4]) {
  awaitProducts<Pending>();
#pragma unroll
  for (int i = 0; i < 4 * Bands * Groups; ++i)
    asm volatile(
        ""
        : "+f"(results[i / 4 / Groups][i / 4 % Groups][i % 4])::"memory");
}

/// Describes the operand that begins at this element. `top` is a multiple of 8.
template <int Rows, int Columns>
__device__ uint64_t locate(Tile<Rows, Columns> &tile, int top, int left) {
  constexpr uint64_t kEightRows = 64, kBox = 8 * Rows, kSwizzle128 = 1;
  uint32_t low = (sharedAddress(&tile) & 0x3ffff) >> 4 | kBox << 16;
  low += left / kBoxColumns * kBox + top * 8 + left % kBoxColumns / 8;
  return low | kEightRows << 32 | kSwizzle128 << 62;
}

#define AUTOCHUNK_SUMS_32                                                      \
  "%0,%1,%2,%3,%4,%5,%6,%7"                                                    \
  ",%8,%9,%10,%11,%12,%13,%14,%15"
#define AUTOCHUNK_SUMS_64                                                      \
  AUTOCHUNK_SUMS_32                                                            \
  ",%16,%17,%18,%19,%20,%21,%22,%23"                                           \
  ",%24,%25,%26,%27,%28,%29,%30,%31"
#define AUTOCHUNK_SUMS_80 AUTOCHUNK_SUMS_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define AUTOCHUNK_SUMS_96 AUTOCHUNK_SUMS_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define AUTOCHUNK_SUMS_128                                                     \
  AUTOCHUNK_SUMS_96                                                            \
  ",%48,%49,%50,%51,%52,%53,%54,%55"                                           \
  ",%56,%57,%58,%59,%60,%61,%62,%63"
#define AUTOCHUNK_SUMS_256                                                     \
  AUTOCHUNK_SUMS_128                                                           \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76"                       \
  ",%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,%88,%89"                       \
  ",%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102"                    \
  ",%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115"          \
  ",%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define AUTOCHUNK_GROUP(G)                                                     \
  "+f"(sums[G][0]), "+f"(sums[G][1]), "+f"(sums[G][2]), "+f"(sums[G][3])
#define AUTOCHUNK_FOUR(G)                                                      \
  AUTOCHUNK_GROUP(G), AUTOCHUNK_GROUP(G + 1), AUTOCHUNK_GROUP(G + 2),          \
      AUTOCHUNK_GROUP(G + 3)
#define AUTOCHUNK_GROUPS_32 AUTOCHUNK_FOUR(0)
#define AUTOCHUNK_GROUPS_64 AUTOCHUNK_GROUPS_32, AUTOCHUNK_FOUR(4)
#define AUTOCHUNK_GROUPS_80                                                    \
  AUTOCHUNK_GROUPS_64, AUTOCHUNK_GROUP(8), AUTOCHUNK_GROUP(9)
#define AUTOCHUNK_GROUPS_96 AUTOCHUNK_GROUPS_64, AUTOCHUNK_FOUR(8)
#define AUTOCHUNK_GROUPS_128 AUTOCHUNK_GROUPS_96, AUTOCHUNK_FOUR(12)
#define AUTOCHUNK_GROUPS_256                                                   \
  AUTOCHUNK_GROUPS_128, AUTOCHUNK_FOUR(16), AUTOCHUNK_FOUR(20),                \
      AUTOCHUNK_FOUR(24), AUTOCHUNK_FOUR(28)
#define AUTOCHUNK_WGMMA_OF(TYPE, N, ADDS, REST, ...)                           \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #ADDS ", 0;"           \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE \
               " {" AUTOCHUNK_SUMS_##N "}," REST "; }"                         \
               : AUTOCHUNK_GROUPS_##N                                          \
               : "r"(int(adds)), "n"(int(Way == RowIs::Term)), "l"(b),         \
                 __VA_ARGS__)
#define AUTOCHUNK_WGMMA(...)                                                   \
  if constexpr (std::is_same_v<T, __half>)                                     \
    AUTOCHUNK_WGMMA_OF("f16", __VA_ARGS__);                                    \
  else                                                                         \
    AUTOCHUNK_WGMMA_OF("bf16", __VA_ARGS__)
/// The instruction for N columns. The other numbers are those of its inputs.
#define AUTOCHUNK_STEPS(N, ADDS, WAY, B, A0, A1, A2, A3)                       \
  template <typename T, RowIs Way>                                             \
  __device__ void startStep(float (&sums)[N / 8][4], uint64_t a, uint64_t b,   \
                            bool adds) {                                       \
    AUTOCHUNK_WGMMA(N, ADDS, "%" #A0 ", %" #B ", adds, 1, 1, 0, %" #WAY,       \
                    "l"(a));                                                   \
  }                                                                            \
  template <typename T, RowIs Way>                                             \
  __device__ void startStep(float (&sums)[N / 8][4], const uint32_t (&a)[4],   \
                            uint64_t b, bool adds) {                           \
    AUTOCHUNK_WGMMA(N, ADDS,                                                   \
                    "{%" #A0 ",%" #A1 ",%" #A2 ",%" #A3 "}, %" #B              \
                    ", adds, 1, 1, %" #WAY,                                    \
                    "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));               \
  }
AUTOCHUNK_STEPS(32, 16, 17, 18, 19, 20, 21, 22)
AUTOCHUNK_STEPS(64, 32, 33, 34, 35, 36, 37, 38)
AUTOCHUNK_STEPS(80, 40, 41, 42, 43, 44, 45, 46)
AUTOCHUNK_STEPS(96, 48, 49, 50, 51, 52, 53, 54)
AUTOCHUNK_STEPS(128, 64, 65, 66, 67, 68, 69, 70)
AUTOCHUNK_STEPS(256, 128, 129, 130, 131, 132, 133, 134)

/// Starts sums = a * b (+ sums), for the 16 terms from `term` on.
template <typename T, RowIs Way, int Groups, typename A, typename B>
__device__ void startTerms(float (&sums)[Groups][4], const A &a, B &b, int term,
                           bool adds) {
  startStep<T, Way>(
      sums, a, Way == RowIs::Term ? locate(b, term, 0) : locate(b, 0, term),
      adds);
}

/// Starts sums = a * b (+ sums), for the 64 rows of `a` from `top` on.
template <typename T, RowIs Way, int Groups, int Rows, int Terms, typename B>
__device__ void startProduct(float (&sums)[Groups][4], Tile<Rows, Terms> &a,
                             int top, B &b, bool adds) {
#pragma unroll
  for (int term = 0; term < Terms; term += 16)
    startTerms<T, Way>(sums, locate(a, top, term), b, term, adds || term > 0);
}

#else

__device__ inline void publishShared() {}
__device__ inline void beginProducts() {}
__device__ inline void commitProducts() {}
template <int Pending, typename... Results>
__device__ void awaitProducts(Results &...) {}

template <typename T, RowIs Way, int Groups, typename B>
__device__ void startTerms(float (&sums)[Groups][4], const uint32_t (&a)[4],
                           B &b, int term, bool adds) {
#pragma unroll
  for (int group = 0; group < Groups; group += 2) {
    uint32_t r[4];
    constexpr bool kByTerm = Way == RowIs::Term;
    if constexpr (kByTerm)
      loadTransposedMatrices(r, b.forLane(term + threadIdx.x % 16, 8 * group));
    else
      loadMatrices(r, b.forLane(8 * group + threadIdx.x % 16, term));
    for (int i = 0; i < 8 && !adds; ++i)
      sums[group + i / 4][i % 4] = 0;
    multiplyAddOnce<T>(sums[group], a, r[0], r[kByTerm ? 1 : 2]);
    multiplyAddOnce<T>(sums[group + 1], a, r[kByTerm ? 2 : 1], r[3]);
  }
}

template <typename T, RowIs Way, int Groups, int Rows, int Terms, typename B>
__device__ void startProduct(float (&sums)[Groups][4], Tile<Rows, Terms> &a,
                             int top, B &b, bool adds) {
#pragma unroll
  for (int term = 0; term < Terms; term += 16) {
    uint32_t mine[4];
    loadMatrices(
        mine,
        a.forLane(top + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16, term));
    startTerms<T, Way>(sums, mine, b, term, adds || term > 0);
  }
}

#endif

/// sum = combine(sum, its element of the tile), for a warp's 16 rows. This lane
/// names one of them, as in Tile::forLane.
template <typename T, int Groups, typename From, typename Combine>
__device__ void combineWith(float (&sums)[Groups][4], From &tile, unsigned row,
                            Combine combine) {
#pragma unroll
  for (int group = 0; group < Groups; group += 2) {
    uint32_t pairs[4];
    loadMatrices(pairs, tile.forLane(row, 8 * group));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float *to = sums[group + i / 2] + i % 2 * 2;
      float2 elements = unpackHalves<T>(pairs[i]);
      to[0] = combine(to[0], elements.x);
      to[1] = combine(to[1], elements.y);
    }
  }
}

/// A warp's 16 rows of a left operand, in registers.
template <typename T, int Terms>
struct Weights {
  uint32_t steps[Terms / 16][4];

  /// Rounds the result of an earlier product.
  __device__ void pack(const float (&matrix)[1][Terms / 8][4]) {
#pragma unroll
    for (int step = 0; step < Terms / 16; ++step)
      packWeights<T>(steps[step], matrix[0] + 2 * step);
  }

  /// Starts sums += this * b, as a batch of its own.
  template <int Columns>
  __device__ void startAdding(float (&sums)[1][Columns / 8][4],
                              Tile<Terms, Columns> &b) const {
    beginProducts();
#pragma unroll
    for (int step = 0; step < Terms / 16; ++step)
      startTerms<T, RowIs::Term>(sums[0], steps[step], b, 16 * step, true);
    commitProducts();
  }
};

/// Starts scores = a * b', for 64 rows of `a`, as a batch of its own.
template <typename T, int Groups, typename A, typename B>
__device__ void startScores(float (&scores)[1][Groups][4], A &a, int top,
                            B &b) {
  beginProducts();
  startProduct<T, RowIs::Column>(scores[0], a, top, b, /*adds=*/false);
  commitProducts();
}

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_WARPGROUP_CUH
