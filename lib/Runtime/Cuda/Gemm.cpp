//===- Gemm.cpp - One call of cuBLASLt ------------------------------------===//
//
// cuBLASLt's epilogues need a column-major result. A row-major matrix is its
// own transpose in column-major order, so we ask for output' = rhs' * lhs'.
//
//===----------------------------------------------------------------------===//

#include "Gemm.h"
#include "Kernels/Kernels.h"

#include <bit>

namespace autochunk::rt::cuda {

void check(cublasStatus_t status, std::string_view action) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail(action, cublasLtGetStatusString(status),
         status == CUBLAS_STATUS_ALLOC_FAILED);
}

namespace {

constexpr int kAlgorithmsToTime = 6;

cudaDataType_t toCublas(DType type) {
  switch (type) {
  case DType::F16:
    return CUDA_R_16F;
  case DType::BF16:
    return CUDA_R_16BF;
  case DType::F64:
    return CUDA_R_64F;
  default:
    return CUDA_R_32F;
  }
}

template <typename Setter, typename Descriptor, typename Name, typename T>
void set(Setter setter, Descriptor &descriptor, Name name, const T &value) {
  check(setter(&descriptor, name, static_cast<const void *>(&value), sizeof(T)),
        "describe a product");
}

/// The descriptors of a Gemm. They are plain data, and need no destruction.
struct Description {
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t lhs, rhs, residual, output;

  Description(const Gemm &g, bool hasBias, Activation activation) {
    bool wide = g.type == DType::F64;
    bool tf32 = g.type == DType::F32 && g.allowTF32;
    cublasComputeType_t narrow =
        tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    check(cublasLtMatmulDescInit(&operation, wide ? CUBLAS_COMPUTE_64F : narrow,
                                 wide ? CUDA_R_64F : CUDA_R_32F),
          "describe a product");
    auto setter = cublasLtMatmulDescSetAttribute;
    set(setter, operation, CUBLASLT_MATMUL_DESC_TRANSA,
        g.rhs.columnMajor ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(setter, operation, CUBLASLT_MATMUL_DESC_TRANSB,
        g.lhs.columnMajor ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(setter, operation, CUBLASLT_MATMUL_DESC_EPILOGUE,
        getEpilogue(hasBias, activation));
    describe(lhs, g.type, g.batch, g.m, g.k, g.lhs);
    describe(rhs, g.type, g.batch, g.k, g.n, g.rhs);
    describe(residual, g.outputType, g.batch, g.m, g.n, g.getResidual());
    describe(output, g.outputType, g.batch, g.m, g.n, g.output);
    if (g.listedAlignment)
      for (auto *matrix : {&lhs, &rhs, &residual, &output})
        set(cublasLtMatrixLayoutSetAttribute, *matrix,
            CUBLASLT_MATRIX_LAYOUT_BATCH_MODE,
            uint32_t{CUBLASLT_BATCH_MODE_POINTER_ARRAY});
  }

  void setBias(const void *bias) {
    set(cublasLtMatmulDescSetAttribute, operation,
        CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }

private:
  static cublasLtEpilogue_t getEpilogue(bool hasBias, Activation activation) {
    if (activation == Activation::Relu)
      return hasBias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
    if (activation == Activation::GeluTanh)
      return hasBias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
    return hasBias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  }

  static void describe(cublasLtMatrixLayoutOpaque_t &matrix, DType type,
                       int64_t batch, int64_t rows, int64_t columns,
                       Gemm::Layout layout) {
    if (!layout.columnMajor)
      std::swap(rows, columns);
    check(cublasLtMatrixLayoutInit(&matrix, toCublas(type), rows, columns,
                                   layout.pitch),
          "describe a matrix");
    auto setter = cublasLtMatrixLayoutSetAttribute;
    set(setter, matrix, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
        static_cast<int32_t>(batch));
    set(setter, matrix, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
        layout.batchStride);
  }
};

/// The bytes to which every row of each operand is aligned.
struct Alignments {
  uint32_t lhs, rhs, output;

  Alignments(const Gemm &g, const MatmulOperands &o)
      : lhs(of(g.type, g.lhs, o.lhs, g.listedAlignment)),
        rhs(of(g.type, g.rhs, o.rhs, g.listedAlignment)),
        output(of(g.outputType, g.output, o.output, o.residual, o.bias,
                  g.listedAlignment,
                  g.residualPitch * byteWidth(g.outputType))) {}

private:
  template <typename... Pointers>
  static uint32_t of(DType type, Gemm::Layout layout, Pointers... pointers) {
    return commonAlignment(
        (layout.pitch | layout.batchStride) * byteWidth(type), pointers...);
  }
};

std::vector<cublasLtMatmulHeuristicResult_t>
findAlgorithms(Solver &solver, Description &d, Alignments alignments,
               Workspace workspace) {
  cublasLtMatmulPreferenceOpaque_t preference;
  check(cublasLtMatmulPreferenceInit(&preference), "describe a product");
  auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
    set(cublasLtMatmulPreferenceSetAttribute, preference, name, value);
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace.bytes);
  // A split reduction must not round its parts to a half type.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignments.rhs);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignments.lhs);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignments.output);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignments.output);

  std::vector<cublasLtMatmulHeuristicResult_t> results(kAlgorithmsToTime);
  int count = 0;
  cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      solver.getCublas(), &d.operation, &d.rhs, &d.lhs, &d.residual, &d.output,
      &preference, kAlgorithmsToTime, results.data(), &count);
  if (status == CUBLAS_STATUS_ALLOC_FAILED)
    check(status, "plan a product");
  results.resize(status == CUBLAS_STATUS_SUCCESS ? count : 0);
  return results;
}

template <typename Scale>
void launch(Solver &solver, Description d,
            const cublasLtMatmulAlgo_t &algorithm, const MatmulOperands &o,
            Workspace workspace) {
  if (o.bias)
    d.setBias(o.bias);
  Scale alpha = 1, beta = o.residual ? 1 : 0;
  check(cublasLtMatmul(solver.getCublas(), &d.operation, &alpha, o.rhs, &d.rhs,
                       o.lhs, &d.lhs, &beta, o.residual ? o.residual : o.output,
                       &d.residual, o.output, &d.output, &algorithm,
                       workspace.data, workspace.bytes, solver.getStream()),
        "multiply matrices");
}

/// Its number, tile, stages and so on.
std::string getName(const cublasLtMatmulAlgo_t &algorithm) {
  std::string name;
  for (auto attribute :
       {CUBLASLT_ALGO_CONFIG_ID, CUBLASLT_ALGO_CONFIG_TILE_ID,
        CUBLASLT_ALGO_CONFIG_STAGES_ID, CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
        CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION,
        CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID}) {
    uint64_t value = 0;
    size_t bytes = 0;
    cublasLtMatmulAlgoConfigGetAttribute(&algorithm, attribute, nullptr, 0,
                                         &bytes);
    check(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, attribute, &value,
                                               std::min(bytes, sizeof value),
                                               &bytes),
          "name an algorithm");
    name += (name.empty() ? "" : ",") + std::to_string(value);
  }
  return name;
}

/// Plans that do the whole Gemm in one library call. The library knows which
/// tiles suit these sizes, so if it does not suggest the `wanted` one, its
/// first will do.
auto listLibraryPlans(Solver &solver, const Gemm &g, const MatmulOperands &o,
                      Workspace workspace, const std::string &wanted) {
  Description description(g, o.bias != nullptr, g.activator.kind);
  if (o.bias)
    description.setBias(o.bias);
  auto run = g.type == DType::F64 ? launch<double> : launch<float>;
  auto results =
      findAlgorithms(solver, description, Alignments(g, o), workspace);
  if (!wanted.empty() && !results.empty()) {
    auto found = std::ranges::find(results, wanted, [](const auto &result) {
      return getName(result.algo);
    });
    if (found != results.end())
      results = {*found};
    else // A ReLU would have to be tested.
      results.resize(g.activator.kind == Activation::Relu ? 0 : 1);
  }
  std::vector<Contest<MatmulOperands>::Builder> builders;
  for (const auto &result : results) {
    Contest<MatmulOperands>::Entrant entrant{
        getName(result.algo),
        std::bind_front(run, std::ref(solver), description, result.algo)};
    builders.emplace_back([entrant] { return entrant; });
  }
  return builders;
}

/// The library's GELU uses the hardware's tanh, which is good to about 11 bits.
/// Its ReLU can be tested only through a bias.
bool canFuseActivation(const Gemm &g, const MatmulOperands &o) {
  if (g.activator.kind == Activation::GeluTanh)
    return byteWidth(g.type) == 2 || (g.type == DType::F32 && g.allowTF32);
  return !g.activator || (g.activator.kind == Activation::Relu && o.bias);
}

/// Leaves the activation to a kernel of ours, or if there is none the bias. The
/// library adds what it can, before the sums are rounded.
void multiplyThenFinish(Solver &solver, const Gemm &g, const MatmulOperands &o,
                        Workspace workspace) {
  Gemm plain = g;
  plain.activator = {};
  const void *early = g.activator ? o.bias : nullptr;
  gemm(solver, plain, {o.lhs, o.rhs, early, o.residual, o.output}, workspace);

  int64_t pitch = g.output.pitch;
  int64_t together = g.output.batchStride == g.m * pitch ? g.batch : 1;
  for (int64_t i = 0; i < g.batch; i += together) {
    void *output = advance(o.output, i * g.output.batchStride, g.outputType);
    check(launchEpilogue({g.outputType, together * g.m, g.n, pitch, pitch,
                          g.activator, output, early ? nullptr : o.bias,
                          nullptr, output},
                         solver.getStream()),
          "finish a product");
  }
}

/// Whether our kernels apply, and have enough tiles to compete.
bool suitsHopperKernels(const Gemm &g, Alignments aligned) {
  constexpr int64_t kLeastOutputs = 1 << 18, kLongestSide = 1 << 30;
  bool sharesRhs =
      g.batch == 1 || (g.rhs.batchStride == 0 && g.lhs.batchStride > 0);
  return byteWidth(g.outputType) == 2 && sharesRhs && !g.listedAlignment &&
         !g.lhs.columnMajor && g.batch * g.m * g.n >= kLeastOutputs &&
         g.n % 8 == 0 && std::max({g.batch * g.m, g.n, g.k}) <= kLongestSide &&
         std::min({aligned.lhs, aligned.rhs, aligned.output}) == kVectorBytes &&
         getComputeCapability() == 90;
}

template <typename Operands>
void enterHopperKernels(Contest<Operands> &contest, Solver &solver,
                        const Gemm &g, Gate gate = {}) {
  for (auto [name, launch] : kHopperGemms)
    contest.enter(name, [=, &solver](const Operands &o, Workspace) {
      HopperGemm call{o.lhs,
                      o.rhs,
                      g.k,
                      g.lhs.pitch,
                      g.rhs.pitch,
                      g.rhs.columnMajor,
                      {g.outputType, g.m, g.n, /*inputPitch=*/0, g.output.pitch,
                       g.activator,
                       /*input=*/nullptr, o.bias, o.residual, o.output,
                       /*gate=*/nullptr, gate, g.getResidual().pitch},
                      {g.batch, g.lhs.batchStride, g.output.batchStride}};
      if constexpr (requires { o.gate; })
        call.epilogue.gate = o.gate;
      check(launch(call, solver.getStream()), "multiply matrices");
    });
}

Key getKey(const Gemm &g, const MatmulOperands &operands,
           Alignments alignments) {
  // A batch is of activations, as in attention, whose every side may vary.
  auto classify = [&](uint64_t side) {
    return g.batch > 1 ? std::bit_ceil(side) : side;
  };
  Key key("gemm", std::min(g.batch * g.m * g.n, kOutputsOfManyWaves),
          /*reach=*/64);
  key.add("type", g.type, g.outputType, g.allowTF32)
      .add("matrix", classify(g.n), classify(g.k))
      .add("order", g.lhs.columnMajor, g.rhs.columnMajor)
      .addSizes("size", g.batch, g.m, g.n, g.k)
      .addSizes("lhs", g.lhs.pitch, g.lhs.batchStride)
      .addSizes("rhs", g.rhs.pitch, g.rhs.batchStride)
      .addSizes("output", g.output.pitch, g.output.batchStride, g.residualPitch)
      .add("epilogue", operands.bias != nullptr, operands.residual != nullptr,
           operands.residual == operands.output)
      .add("aligned", alignments.lhs, alignments.rhs, alignments.output);
  addActivator(key, g.activator);
  if (g.listedAlignment)
    key.add("listed", true);
  return key;
}

} // namespace

void gemm(Solver &solver, const Gemm &g, const MatmulOperands &operands,
          Workspace workspace) {
  Alignments alignments(g, operands);
  Key key = getKey(g, operands, alignments);
  // Our kernels gain on the library's only through their epilogue.
  bool triesOurs =
      (operands.residual || g.activator) && suitsHopperKernels(g, alignments);
  if (triesOurs)
    key.add("hopper", true);

  solver.solve(key, operands, workspace, [&](Contest<MatmulOperands> &contest) {
    if (g.activator.kind == Activation::Relu)
      contest.require(keepsNaN(solver, g.outputType, g.n, operands, workspace));
    if (canFuseActivation(g, operands))
      contest.enterFamily(
          "cublas", kAlgorithmsToTime, [&](const std::string &wanted) {
            return listLibraryPlans(solver, g, operands, workspace, wanted);
          });
    if (contest.empty() && (operands.bias || g.activator))
      contest.enter("unfused",
                    std::bind_front(multiplyThenFinish, std::ref(solver), g));
    if (triesOurs)
      enterHopperKernels(contest, solver, g);
  });
}

void gatedGemm(Solver &solver, const Gemm &g, Gate gate,
               const GatedMatmulOperands &o, Workspace workspace,
               const Plan<GatedMatmulOperands> &unfused) {
  Alignments alignments(g, o.getUngated());
  if (!suitsHopperKernels(g, alignments) ||
      commonAlignment(o.gate) != kVectorBytes ||
      (gate.type != DType::F32 && (gate.repeats > 1 || o.residual)))
    return unfused(o, workspace);
  Key key = getKey(g, o.getUngated(), alignments);
  key.add("gate", gate.type).addSizes("repeats", gate.repeats);
  solver.solve(key, o, workspace, [&](Contest<GatedMatmulOperands> &contest) {
    contest.enter("unfused", unfused);
    enterHopperKernels(contest, solver, g, gate);
  });
}

} // namespace autochunk::rt::cuda
