//===- Attention.cpp - Attention, by cuDNN, by streaming or in blocks -----===//

#include "CudnnGraph.h"
#include "Gemm.h"
#include "Kernels/Kernels.h"

#include <bit>
#include <limits>

namespace autochunk::rt::cuda {
namespace {

/// The tiles of one causal attention share a plan, which is told at each launch
/// how many keys the first query sees.
struct TileOperands : AttentionOperands {
  AttentionProblem place(AttentionProblem p) const {
    p.seeing = seeing;
    return p;
  }

  std::optional<int64_t> seeing;
};

/// The bytes to which every token of every head is aligned.
int64_t getAlignment(const AttentionProblem &p, const AttentionOperands &o) {
  int64_t strides = p.headSize | p.valueSize;
  for (int i = 0; i < 3; ++i)
    strides |= p.queryStrides[i] | p.keyStrides[i] | p.valueStrides[i];
  return commonAlignment(o.query, o.key, o.value, o.output,
                         strides * byteWidth(p.type));
}

/// Whether the fastest kernels apply: they want aligned half types. cuDNN does
/// take one bias, but does not treat masked rows as PyTorch does.
bool isPlain(const AttentionProblem &p, const AttentionOperands &o) {
  return byteWidth(p.type) == 2 && p.numBiases == 0 && p.scale > 0 &&
         getAlignment(p, o) == kVectorBytes;
}

constexpr int64_t kMaxCudnnHead = 256;

/// cuDNN compiles a kernel for each problem, so it pays only for large ones. It
/// gains nothing on small heads, where exponentials bound the time.
bool suitsCudnn(const AttentionProblem &p, int64_t minScores = 1 << 26) {
  int64_t features = std::max(p.headSize, p.valueSize);
  // It aligns the last query of a tile with the last key that counts.
  if (p.seeing && p.getDiagonal() + p.queries > p.keys)
    return false;
  return features > 32 && features <= kMaxCudnnHead &&
         p.batch * p.heads * (p.seeing ? p.keys : p.queries) * p.keys >=
             minScores;
}

/// Whether the copy engine can read the tokens. Rows must start on vectors.
bool suitsCopyEngine(const AttentionProblem &p, const AttentionOperands &o) {
  constexpr int64_t kMaxTokens = 1 << 30;
  auto isBroadcast = [](const int64_t *strides) {
    return std::count(strides, strides + 3, 0) > 0;
  };
  return byteWidth(p.type) == 2 && std::max(p.queries, p.keys) < kMaxTokens &&
         getAlignment(p, o) == kVectorBytes &&
         std::ranges::none_of(
             std::array{p.queryStrides, p.keyStrides, p.valueStrides},
             isBroadcast) &&
         getComputeCapability() == 90;
}

/// It reads the bias likewise. With few queries, most of its warps would idle.
bool suitsHopperKernel(const AttentionProblem &p, const AttentionOperands &o) {
  constexpr int64_t kLeastQueries = 65;
  const int64_t *bias = p.biasStrides[0];
  bool isBiasFit =
      p.numBiases == 0 ||
      (p.numBiases == 1 && bias[3] == 1 &&
       commonAlignment(o.biases[0], 2 * (bias[0] | bias[1] | bias[2])) ==
           kVectorBytes);
  return suitsCopyEngine(p, o) && isBiasFit && p.scale > 0 &&
         std::max(p.headSize, p.valueSize) <= kMaxHopperHead &&
         p.queries >= kLeastQueries;
}

bool suitsWideKernel(const AttentionProblem &p) {
  int64_t features = std::max(p.headSize, p.valueSize);
  return features > kMaxCudnnHead && features <= kMaxWideHead && !p.causal &&
         getComputeCapability() == 90;
}

using Tensor = CudnnGraph::Tensor;

/// Hides the keys after each query's own. The `lengths` of a tile are how many
/// queries it has, and how many keys the last of them sees.
Tensor maskCausally(CudnnGraph &graph, Tensor scores,
                    std::span<const Tensor> lengths) {
  constexpr cudnnDataType_t kInteger = CUDNN_DATA_INT32,
                            kBool = CUDNN_DATA_BOOLEAN;
  auto apply = [&](cudnnPointwiseMode_t mode, const Tensor &a, const Tensor &b,
                   cudnnDataType_t precision, cudnnDataType_t type) {
    return graph.apply({.mode = mode, .inputs = {a, b}, .precision = precision},
                       type);
  };
  auto indices = [&](int64_t axis) {
    return graph.apply(
        {CUDNN_POINTWISE_GEN_INDEX,
         {scores},
         1,
         axis,
         lengths.empty() ? std::nullopt : std::optional(kInteger)},
        kInteger);
  };
  auto keep = [&](const Tensor &visible) {
    return graph.apply(
        {CUDNN_POINTWISE_BINARY_SELECT, {scores, graph.scalar(4), visible}});
  };
  if (!lengths.empty()) {
    auto isWithin = [&](int64_t axis) {
      return apply(CUDNN_POINTWISE_CMP_LT, indices(axis), lengths[axis - 2],
                   kInteger, kBool);
    };
    Tensor isQuery = isWithin(2), isKey = isWithin(3);
    scores =
        keep(apply(CUDNN_POINTWISE_LOGICAL_AND, isQuery, isKey, kBool, kBool));
  }
  Tensor last = indices(2);
  if (!lengths.empty()) {
    last = apply(CUDNN_POINTWISE_ADD, last, lengths[1], kInteger, kInteger);
    last = apply(CUDNN_POINTWISE_SUB, last, lengths[0], kInteger, kInteger);
  }
  return keep(apply(CUDNN_POINTWISE_CMP_GE, last, indices(3), kBool, kBool));
}

/// cuDNN recognises attention in this spelling of it.
auto listCudnnPlans(Solver &solver, const AttentionProblem &p,
                    Workspace workspace, const std::string &wanted) {
  CudnnGraph graph(solver, DType::F32);
  auto declare = [&](int64_t heads, int64_t tokens, int64_t features,
                     const int64_t *strides) {
    return graph.operand(p.type, {p.batch, heads, tokens, features},
                         {strides[0], strides[2], strides[1], 1}, kVectorBytes);
  };
  auto perQuery = [&](int64_t columns,
                      std::optional<cudnnDataType_t> type = {}) {
    return graph.temporary(
        {p.batch, p.heads, p.queries, columns},
        {p.heads * p.queries * columns, p.queries * columns, columns, 1}, type);
  };
  int64_t row = p.heads * p.valueSize;
  const int64_t outputStrides[] = {p.queries * row, row, p.valueSize};
  Tensor query = declare(p.heads, p.queries, p.headSize, p.queryStrides);
  Tensor key = graph.operand(
      p.type, {p.batch, p.keyHeads, p.headSize, p.keys},
      {p.keyStrides[0], p.keyStrides[2], 1, p.keyStrides[1]}, kVectorBytes);
  Tensor value = declare(p.keyHeads, p.keys, p.valueSize, p.valueStrides);
  Tensor output = declare(p.heads, p.queries, p.valueSize, outputStrides);

  std::vector<Tensor> lengths;
  CudnnGraph::Lengths ofScores{}, ofOutput{};
  if (p.seeing) {
    while (lengths.size() < 2)
      lengths.push_back(graph.operand(DType::I32, {p.batch, 1, 1, 1},
                                      {1, 1, 1, 1}, kVectorBytes));
    ofScores.rows = ofOutput.rows = lengths[0].descriptor;
    ofScores.columns = ofOutput.depth = lengths[1].descriptor;
  }

  Tensor scores = graph.multiply(query, key, perQuery(p.keys), ofScores);
  scores = graph.apply({CUDNN_POINTWISE_MUL, {scores, graph.scalar(4)}});
  if (p.causal)
    scores = maskCausally(graph, scores, lengths);
  Tensor maxima = graph.reduce(CUDNN_REDUCE_TENSOR_MAX, scores, perQuery(1));
  Tensor weights =
      graph.apply({CUDNN_POINTWISE_EXP,
                   {graph.apply({CUDNN_POINTWISE_SUB, {scores, maxima}})}});
  Tensor totals = graph.reduce(CUDNN_REDUCE_TENSOR_ADD, weights, perQuery(1));
  // The pattern includes each row's log-sum-exp, even if nothing reads it.
  graph.apply({CUDNN_POINTWISE_ADD,
               {maxima, graph.apply({CUDNN_POINTWISE_LOG, {totals}})}});
  weights =
      graph.apply({CUDNN_POINTWISE_DIV, {weights, totals}}, toCudnn(p.type));
  graph.multiply(weights, value, output, ofOutput);

  return graph.listPlans<TileOperands>(
      {.workspaceBytes = workspace.bytes - 2 * lengthsBytes(p),
       .allowTensorCores = true,
       .allowReference = true,
       .allowCompiling = true},
      wanted, [p, &solver](const CudnnGraph::Launch &launch) {
        return [p, launch, &solver](const TileOperands &o, Workspace room) {
          std::vector<const void *> addresses{o.query, o.key, o.value,
                                              o.output};
          if (o.seeing) {
            room.bytes -= 2 * lengthsBytes(p);
            auto *queries = static_cast<int32_t *>(
                advance(room.data, room.bytes, DType::U8));
            int32_t *keys = queries + lengthsBytes(p) / byteWidth(DType::I32);
            check(launchFillLengths(
                      queries, static_cast<int32_t>(p.queries), keys,
                      static_cast<int32_t>(*o.seeing - 1 + p.queries), p.batch,
                      solver.getStream()),
                  "compute attention");
            addresses.insert(addresses.end(), {queries, keys});
          }
          auto scale = static_cast<float>(p.scale);
          float masked = -std::numeric_limits<float>::infinity();
          addresses.push_back(&scale);
          addresses.insert(addresses.end(), p.causal + o.seeing.has_value(),
                           &masked);
          launch(addresses, room);
        };
      });
}

/// Computes the queries and heads at `at`, from one block of keys after
/// another.
void attendToAllKeys(Solver &solver, const AttentionProblem &p,
                     const AttentionOperands &o, BlockPosition at,
                     void *workspace) {
  AttentionBlock block(p);
  auto scratch = [&](int64_t offset) {
    return advance(workspace, offset, DType::U8);
  };
  int64_t sharing = p.heads / p.keyHeads;
  auto locate = [&](const void *data, const int64_t *strides, int64_t token,
                    int64_t head) {
    return advance(
        data, at.batch * strides[0] + token * strides[1] + head * strides[2],
        p.type);
  };
  auto multiply = [&](int64_t n, int64_t k, Gemm::Layout lhs, Gemm::Layout rhs,
                      Gemm::Layout output, const MatmulOperands &operands) {
    gemm(solver,
         {p.type, p.type == DType::F64 ? DType::F64 : DType::F32, at.heads,
          at.queries, n, k, lhs, rhs, output, Activator(), p.allowTF32},
         operands, {workspace, kBookkeepingBytes});
  };
  Gemm::Layout query{std::max(p.queryStrides[1], p.headSize),
                     p.queryStrides[2]};
  Gemm::Layout key{std::max(p.keyStrides[1], p.headSize),
                   sharing > 1 ? 0 : p.keyStrides[2], /*columnMajor=*/true};
  Gemm::Layout value{std::max(p.valueStrides[1], p.valueSize),
                     sharing > 1 ? 0 : p.valueStrides[2]};
  Gemm::Layout scores{block.scorePitch, at.queries * block.scorePitch};
  Gemm::Layout sums{block.sumPitch, at.queries * block.sumPitch};

  int64_t visible =
      p.causal ? std::min(p.keys, at.diagonal + at.query + at.queries) : p.keys;
  for (at.key = 0; at.key < visible; at.key += block.keys) {
    at.keys = std::min(block.keys, visible - at.key);
    multiply(at.keys, p.headSize, query, key, scores,
             {locate(o.query, p.queryStrides, at.query, at.head),
              locate(o.key, p.keyStrides, at.key, at.head / sharing), nullptr,
              nullptr, scratch(block.scores)});
    check(launchOnlineSoftmax(p, o, at, workspace, solver.getStream()),
          "compute attention");
    multiply(p.valueSize, at.keys, scores, value, sums,
             {scratch(block.weights),
              locate(o.value, p.valueStrides, at.key, at.head / sharing),
              nullptr, at.key > 0 ? scratch(block.sums) : nullptr,
              scratch(block.sums)});
  }
  check(launchNormalize(p, o, at, workspace, solver.getStream()),
        "compute attention");
}

/// Solves any problem, with products by cuBLASLt and an online softmax.
void attendInBlocks(Solver &solver, const AttentionProblem &p,
                    const AttentionOperands &o, Workspace workspace) {
  AttentionBlock block(p);
  if (workspace.bytes < block.end)
    throw Error(AUTOCHUNK_INCOMPATIBLE, "attention needs ", block.end,
                " bytes of workspace, but the model grants it ",
                workspace.bytes, "; compile the model again");
  // The heads of a block have their own keys, or all the same ones.
  int64_t group = p.keyHeads == p.heads ? p.heads : p.heads / p.keyHeads;
  BlockPosition at{};
  at.diagonal = p.getDiagonal();
  for (at.batch = 0; at.batch < p.batch; ++at.batch) {
    for (at.head = 0; at.head < p.heads; at.head += at.heads) {
      at.heads = std::min(block.heads, group - at.head % group);
      for (at.query = 0; at.query < p.queries; at.query += block.queries) {
        at.queries = std::min(block.queries, p.queries - at.query);
        attendToAllKeys(solver, p, o, at, workspace.data);
      }
    }
  }
}

Key getKey(const char *call, const AttentionProblem &p) {
  int64_t outputs = p.batch * p.heads * p.queries * p.valueSize;
  Key key(call, std::min(outputs, kOutputsOfManyWaves),
          /*reach=*/canStream(p) ? 16 : 2);
  key.add("type", p.type, p.allowTF32)
      .add("features", p.headSize, p.valueSize)
      .add("softmax", p.numBiases, p.causal, p.zeroMaskedRows)
      .addSizes("size", p.batch, p.heads, p.keyHeads, p.queries, p.keys)
      .addSizes("scale", std::bit_cast<int64_t>(p.scale));
  if (p.seeing)
    key.add("tile", true);
  for (const int64_t *s : {p.queryStrides, p.keyStrides, p.valueStrides})
    key.addSizes("strides", s[0], s[1], s[2]);
  for (const int64_t *s : std::span(p.biasStrides, p.numBiases))
    key.addSizes("bias", s[0], s[1], s[2], s[3]);
  return key;
}

} // namespace

void run(Solver &solver, const AttentionProblem &p, const AttentionOperands &o,
         Workspace workspace) {
  auto propose = [&](Contest<TileOperands> &contest) {
    auto enterKernel = [&](const char *name, auto launch) {
      contest.enter(name, [=, &solver](const TileOperands &o, Workspace) {
        check(launch(o.place(p), o, solver.getStream()), "compute attention");
      });
    };
    bool isHopper = suitsHopperKernel(p, o);
    // Where lengths vary, each is met too seldom to repay a compilation so
    // soon.
    if (contest.isBorrowing() && contest.wants("cudnn") &&
        (isHopper || canStream(p)) && !suitsCudnn(p, /*minScores=*/1 << 29))
      contest.want(isHopper ? "hopper" : "streaming");
    if (isHopper)
      contest.enter("hopper", [p, &solver](const TileOperands &o,
                                           Workspace room) {
        check(launchHopperAttention(o.place(p), o, room, solver.getStream()),
              "compute attention");
      });
    // The first tile, which would be timed, has next to no work.
    if (p.seeing && isHopper)
      return;
    if (isPlain(p, o) && suitsCudnn(p))
      contest.enterFamily("cudnn", 1, [&](const std::string &wanted) {
        return listCudnnPlans(solver, p, workspace, wanted);
      });
    if (p.seeing && !contest.empty())
      return;
    if (canStream(p))
      return enterKernel("streaming", launchStreamingAttention);
    if (!contest.empty())
      return;
    if (isPlain(p, o) && suitsWideKernel(p))
      enterKernel("wide", launchWideAttention);
    contest.enter("blocks",
                  [p, &solver](const TileOperands &o, Workspace room) {
                    attendInBlocks(solver, o.place(p), o, room);
                  });
  };
  Key key = getKey("attention", p);
  key.add("aligned", getAlignment(p, o))
      .add("cudnn", isPlain(p, o) && suitsCudnn(p))
      .add("hopper", suitsHopperKernel(p, o));
  solver.solve(key, TileOperands{o, p.seeing}, workspace, propose);
}

void run(Solver &solver, const AttentionGradientProblem &problem,
         const AttentionGradientOperands &o, Workspace workspace) {
  const AttentionProblem &p = problem.attention;
  bool isHopper = suitsCopyEngine(p, {o.query, o.key, o.value}) &&
                  commonAlignment(o.gradient) == kVectorBytes;
  Key key = getKey("attention gradient", p);
  key.add("hopper", isHopper);
  auto propose = [&](Contest<AttentionGradientOperands> &contest) {
    auto enter = [&](const char *name, auto launch) {
      contest.enter(name, [=, &solver](const AttentionGradientOperands &o,
                                       Workspace room) {
        check(launch(problem, o, room, solver.getStream()),
              "compute attention's gradient");
      });
    };
    if (isHopper)
      enter("hopper", launchHopperAttentionGradient);
    enter("streaming", launchAttentionGradient);
  };
  solver.solve(key, o, workspace, propose);
}

} // namespace autochunk::rt::cuda
