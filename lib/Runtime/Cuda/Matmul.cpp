//===- Matmul.cpp - Batched products, as few calls of cuBLASLt ------------===//

#include "Gemm.h"
#include "Kernels/Kernels.h"

namespace autochunk::rt::cuda {
namespace {

/// A batch dimension, and its stride in each operand.
struct Axis {
  int64_t size, lhs, rhs, output;
};

/// What one call of cuBLASLt takes. Batches lie along an axis of its grid.
constexpr int64_t kMaxBatch = 65535, kMaxRows = 1 << 30;

Gemm::Layout getLayout(const int64_t *strides, int64_t rows, int64_t columns) {
  if (strides[1] == 1 && (rows == 1 || strides[0] >= columns))
    return {std::max(strides[0], columns)};
  return {std::max(strides[1], rows), 0, true};
}

/// Returns the batch dimensions from the innermost out, with neighbours joined
/// where all strides allow.
std::vector<Axis> getAxes(const MatmulProblem &p) {
  std::vector<Axis> axes;
  int64_t output = (p.m + p.getSpacing().gap) * p.getSpacing().pitch;
  for (int i = p.batchRank - 1; i >= 0; output *= p.batch[i--]) {
    Axis axis{p.batch[i], p.lhsStrides[i], p.rhsStrides[i], output};
    if (axis.size == 1)
      continue;
    if (!axes.empty() && axis.lhs == axes.back().size * axes.back().lhs &&
        axis.rhs == axes.back().size * axes.back().rhs)
      axes.back().size *= axis.size;
    else
      axes.push_back(axis);
  }
  return axes;
}

/// The operands of the element `index` along `axis`.
MatmulOperands step(const Gemm &g, MatmulOperands o, Axis axis, int64_t index) {
  return {advance(o.lhs, index * axis.lhs, g.type),
          advance(o.rhs, index * axis.rhs, g.type), o.bias,
          advance(o.residual, index * axis.output, g.outputType),
          advance(o.output, index * axis.output, g.outputType)};
}

Axis getRows(const Gemm &g) {
  return {g.m, g.lhs.rowStride(), 0, g.output.pitch};
}

/// Computes tiles with aligned rows in the workspace, where they stay in cache
/// until they are copied out. Rows that are not aligned would rule out the fast
/// kernels for the whole product.
void multiplyInStages(Solver &solver, const Gemm &g, const MatmulOperands &o,
                      Workspace workspace) {
  int64_t room =
      (workspace.bytes - kBookkeepingBytes) / byteWidth(g.outputType);
  int64_t maxRows = std::min<int64_t>(2048, room / 1024);
  int64_t rows = roundUp(ceilDiv(g.m, ceilDiv(g.m, maxRows)), 8);
  int64_t columns = room / rows / 256 * 256;
  void *staging = advance(workspace.data, kBookkeepingBytes, DType::U8);
  Axis across{g.n, 0, g.rhs.columnStride(), 1};

  Gemm tile = g;
  tile.activator = {};
  tile.output.pitch = columns;
  for (int64_t top = 0; top < g.m; top += rows) {
    for (int64_t left = 0; left < g.n; left += tile.n) {
      tile.m = std::min(rows, g.m - top);
      tile.n = std::min(columns, g.n - left);
      // The last few columns make a tile of their own.
      tile.n -= tile.n > 8 ? tile.n % 8 : 0;
      MatmulOperands part = step(g, step(g, o, getRows(g), top), across, left);
      gemm(solver, tile,
           {part.lhs, part.rhs, advance(o.bias, left, g.outputType), nullptr,
            staging},
           {workspace.data, kBookkeepingBytes});
      check(launchEpilogue({g.outputType, tile.m, tile.n, columns,
                            g.output.pitch, g.activator, staging,
                            /*bias=*/nullptr, part.residual, part.output},
                           solver.getStream()),
            "finish a product");
    }
  }
}

/// Whether staging would let the product use the fast kernels.
bool canStage(const Gemm &g, const MatmulOperands &o, Workspace workspace) {
  int64_t pitches = (g.lhs.pitch | g.rhs.pitch) * byteWidth(g.type);
  return g.batch == 1 && workspace.bytes >= kMiB &&
         commonAlignment(o.lhs, o.rhs, pitches) == kVectorBytes;
}

/// Calls `visit` with the operands of each element of the `axes`.
void forEachElement(const Gemm &g, const MatmulOperands &operands,
                    std::span<const Axis> axes,
                    const std::function<void(const MatmulOperands &)> &visit) {
  if (axes.empty())
    return visit(operands);
  for (int64_t i = 0; i < axes.back().size; ++i)
    forEachElement(g, step(g, operands, axes.back(), i),
                   axes.first(axes.size() - 1), visit);
}

/// One product of the batch.
Gemm describeOne(const MatmulProblem &p) {
  return {p.type,
          p.outputType,
          1,
          p.m,
          p.n,
          p.k,
          getLayout(p.lhsStrides + p.batchRank, p.m, p.k),
          getLayout(p.rhsStrides + p.batchRank, p.k, p.n),
          {p.getSpacing().pitch},
          p.getActivator(),
          p.allowTF32};
}

/// The tallest such product, and the axes along which it repeats.
std::pair<Gemm, std::vector<Axis>> describe(const MatmulProblem &p) {
  Gemm g = describeOne(p);
  // A batch that shares its right operand may just be more rows.
  std::vector<Axis> axes = getAxes(p);
  if (!axes.empty() && axes[0].rhs == 0 && !g.lhs.columnMajor &&
      axes[0].lhs == g.m * g.lhs.pitch && p.getSpacing().gap == 0) {
    g.m *= axes[0].size;
    axes.erase(axes.begin());
  }
  return {g, axes};
}

Gemm repeat(Gemm g, Axis batch) {
  g.batch = batch.size;
  g.lhs.batchStride = batch.lhs;
  g.rhs.batchStride = batch.rhs;
  g.output.batchStride = batch.output;
  return g;
}

/// The library takes the longest axis, and we loop over the others.
void multiplyInLoops(Solver &solver, const MatmulProblem &p,
                     const MatmulOperands &operands, Workspace workspace) {
  Gemm g;
  std::vector<Axis> axes;
  std::tie(g, axes) = describe(p);
  Axis batch{1, 0, 0, 0};
  if (auto longest = std::ranges::max_element(axes, {}, &Axis::size);
      longest != axes.end()) {
    batch = *longest;
    axes.erase(longest);
  }
  g = repeat(g, batch);

  forEachElement(g, operands, axes, [&](const MatmulOperands &element) {
    for (int64_t first = 0; first < batch.size; first += kMaxBatch) {
      for (int64_t top = 0; top < g.m; top += kMaxRows) {
        Gemm part = g;
        part.batch = std::min(kMaxBatch, batch.size - first);
        part.m = std::min(kMaxRows, g.m - top);
        MatmulOperands o =
            step(g, step(g, element, batch, first), getRows(g), top);
        if (isWorthStaging(p) && canStage(part, o, workspace))
          multiplyInStages(solver, part, o, workspace);
        else
          gemm(solver, part, o, workspace);
      }
    }
  });
}

/// The bytes to which all the matrices of a batch are aligned.
int64_t getAlignment(const MatmulProblem &p, const MatmulOperands &o) {
  int64_t strides = 0;
  for (int dim = 0; dim < p.batchRank; ++dim)
    strides |= p.lhsStrides[dim] | p.rhsStrides[dim];
  return commonAlignment(o.lhs, o.rhs, o.residual, o.output,
                         strides * byteWidth(p.type),
                         p.m * p.n * byteWidth(p.outputType));
}

/// One call for as many matrices as half the workspace can point to.
void multiplyFromLists(Solver &solver, const MatmulProblem &p,
                       const MatmulOperands &o, Workspace workspace) {
  constexpr int64_t kLists = 4;
  Gemm g = describeOne(p);
  g.activator = {};
  g.listedAlignment = getAlignment(p, o);
  int64_t total = product(p.batch, p.batchRank),
          half = workspace.bytes / 512 * 256;
  int64_t most = std::min<int64_t>(kMaxBatch, half / kLists / sizeof(void *));
  auto *lists = static_cast<const void **>(workspace.data);
  for (int64_t first = 0; first < total; first += g.batch) {
    g.batch = std::min(most, total - first);
    check(launchListMatrices(p, o, first, g.batch, lists, solver.getStream()),
          "multiply matrices");
    auto list = [&](int64_t number) {
      return static_cast<void *>(lists + number * g.batch);
    };
    gemm(solver, g,
         {list(0), list(1), nullptr,
          o.residual ? list(o.residual == o.output ? 3 : 2) : nullptr, list(3)},
         {advance(workspace.data, half, DType::U8), half});
  }
  if (o.bias || p.getActivator())
    check(
        launchEpilogue({p.outputType, total * p.m, p.n, p.n, p.n,
                        p.getActivator(), o.output, o.bias, nullptr, o.output},
                       solver.getStream()),
        "finish a product");
}

} // namespace

void run(Solver &solver, const MatmulProblem &p, const MatmulOperands &operands,
         Workspace workspace) {
  MatmulOperands o = operands;
  o.bias = p.hasBias ? o.bias : nullptr;
  o.residual = p.hasResidual ? o.residual : nullptr;
  auto [g, axes] = describe(p);
  if (axes.size() < 2 || p.spacing || workspace.bytes < kBookkeepingBytes)
    return multiplyInLoops(solver, p, o, workspace);

  Key key(
      "batches",
      std::min(product(p.batch, p.batchRank) * p.m * p.n, kOutputsOfManyWaves),
      /*reach=*/2);
  key.add("type", p.type, p.outputType, p.allowTF32)
      .add("epilogue", p.hasBias, p.hasResidual, o.residual == o.output)
      .add("aligned", getAlignment(p, o))
      .add("order", g.lhs.columnMajor, g.rhs.columnMajor)
      .addSizes("size", p.m, g.m, g.n, g.k, g.lhs.pitch, g.rhs.pitch);
  addActivator(key, p.getActivator());
  for (Axis axis : axes)
    key.addSizes("axis", axis.size, axis.lhs, axis.rhs);
  solver.solve(key, o, workspace, [&](Contest<MatmulOperands> &contest) {
    contest.enter("loops",
                  std::bind_front(multiplyInLoops, std::ref(solver), p));
    contest.enter("lists",
                  std::bind_front(multiplyFromLists, std::ref(solver), p));
  });
}

void run(Solver &solver, const GatedMatmulProblem &problem,
         const GatedMatmulOperands &operands, Workspace workspace) {
  auto unfused = [problem, &solver](const GatedMatmulOperands &o,
                                    Workspace room) {
    MatmulProblem p = problem.product;
    p.hasResidual = false;
    p.activation = Activation::None;
    run(solver, p, o.getUngated(), room);
    check(launchEpilogue(
              {p.outputType, product(p.batch, p.batchRank) * p.m, p.n, p.n, p.n,
               problem.product.getActivator(), o.output,
               /*bias=*/nullptr, o.residual, o.output, o.gate, problem.gate},
              solver.getStream()),
          "finish a product");
  };
  GatedMatmulOperands present = operands;
  present.bias = problem.product.hasBias ? operands.bias : nullptr;
  present.residual = problem.product.hasResidual ? operands.residual : nullptr;
  auto [g, axes] = describe(problem.product);
  if (axes.size() > 1)
    return unfused(present, workspace);
  gatedGemm(solver, axes.empty() ? g : repeat(g, axes[0]), problem.gate,
            present, workspace, unfused);
}

} // namespace autochunk::rt::cuda
