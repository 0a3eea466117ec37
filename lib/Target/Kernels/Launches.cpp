//===- Launches.cpp - A graph.kernel as text and launches -----------------===//
//
// The object computes one vector of neighbouring elements. The launchers of
// Runtime/Kernels, which differ between the targets, spread it over threads.
//
//===----------------------------------------------------------------------===//

#include "Launches.h"

#include "Geometry.h"
#include "Rows.h"
#include "autochunk/Analysis/CostModel.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <numeric>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;
using llvm::formatv;

namespace {
class KernelScheduler : KernelTile {
public:
  KernelScheduler(KernelTile tile, std::vector<rt::Step> &steps)
      : KernelTile(std::move(tile)), steps(steps) {}

  void schedule();

private:
  std::optional<size_t> findTransposedDim(size_t innermost);
  Position spread(int64_t lanes);
  bool isPlainCopy();
  void addCopy();
  void addMap();
  bool leaveToReader();
  void addReduction(ReduceOp reduce);
  void addLaunch(KernelSource source, StringRef kind, StringRef operation,
                 rt::Launch launch);

  std::vector<rt::Step> &steps;
};
} // namespace

void KernelScheduler::addLaunch(KernelSource source, StringRef kind,
                                StringRef operation, rt::Launch launch) {
  StringRef path = getModulePath(kernel.getLoc());
  launch.kernel = state.getKernel(std::move(source), path, kind);
  steps.push_back({path.str(), operation.str(), std::move(launch)});
}

/// The result dimension along which a large input lies in memory, if that is
/// not the result's `innermost`. A matrix that a batch shares counts as large:
/// the cache serves it no faster.
std::optional<size_t> KernelScheduler::findTransposedDim(size_t innermost) {
  constexpr int64_t kLargeMatrix = 1 << 14;
  Position position;
  for (auto [dim, extent, begin] : llvm::enumerate(extents, origin))
    position.push_back(extent == 1
                           ? begin
                           : begin + Index::variable(formatv("d{0}", dim).str(),
                                                     0, extent - 1));
  KernelBody probe(inputs, /*lanes=*/1, state);
  probe.compute(kernel.getRoot(), position);
  int64_t least = std::min(sizeOf(kernel) / 4, kLargeMatrix);
  for (auto [number, input] : llvm::enumerate(kernel.getInputs()))
    for (const Index &address : probe.getReads(number))
      for (size_t dim = 0; dim < innermost; ++dim) {
        std::string variable = formatv("d{0}", dim);
        if (sizeOf(input) >= least &&
            address.getTerm(variable).str() == variable &&
            address.dependsOn(formatv("d{0}", innermost).str()))
          return dim;
      }
  return std::nullopt;
}

/// The position within the tile of each thread's lanes. That is row-major
/// order, unless the kernel transposes. Then neighbouring threads cover a
/// patch, whose rows and columns each fill whole sectors of memory.
Position KernelScheduler::spread(int64_t lanes) {
  constexpr int64_t kPatchRows = 16, kPatchVectors = 2;
  Index element = countElements("i", llvm::product_of(extents), lanes);
  size_t innermost = extents.size() - 1;
  std::optional<size_t> across = lanes > 1 && extents.back() % lanes == 0
                                     ? findTransposedDim(innermost)
                                     : std::nullopt;
  if (!across)
    return delinearize(element, extents);

  int64_t rows = std::gcd(extents[*across], kPatchRows);
  int64_t columns = std::gcd(extents.back(), kPatchVectors * lanes);
  Shape patched = extents;
  patched[*across] /= rows;
  patched.back() /= columns;
  patched.append({rows, columns});
  Position position = delinearize(element, patched);
  Index column = position.pop_back_val(), row = position.pop_back_val();
  position[*across] = position[*across] * rows + row;
  position.back() = position.back() * columns + column;
  return position;
}

void KernelScheduler::addMap() {
  int64_t count = llvm::product_of(extents), lanes = chooseLanes(count);
  // Too few threads to fill a GPU gain nothing by vectors, which have variants.
  constexpr int64_t kFewThreads = 1 << 16;
  if (state.target.isCuda() && count < kFewThreads)
    lanes = 1;
  Position position = spread(lanes);
  for (auto [index, begin] : llvm::zip(position, origin))
    index = index + begin;
  KernelBody body(inputs, lanes, state);
  KernelBody::Expression value = body.compute(kernel.getRoot(), position);
  rt::Address out = body.store(getMemory(kernel, origin), position, value);

  rt::Launch launch{
      0, spreadMap(state.target.device, count / lanes, lanes), {out}, {}};
  appendArguments(body, launch);
  launch.arguments.emplace_back(rt::Affine(count / lanes));
  std::string members =
      spellMembers(body, lanes, count,
                   spellType(elementOf(kernel)).str() + " *out", "Index i");
  addLaunch({getSymbol("map", body), "Map", "", members}, "map", "kernel",
            launch);
}

/// Whether the one kernel that reads this reduction will do it too.
bool KernelScheduler::leaveToReader() {
  // In a loop, it reads a slice with only the statistics that it needs.
  Operation *read = kernel;
  if (read->hasOneUse() && isa<tensor::ExtractSliceOp>(*read->user_begin()))
    read = *read->user_begin();
  auto reader =
      read->hasOneUse() ? dyn_cast<KernelOp>(*read->user_begin()) : nullptr;
  if (!reader || reader.getReduction() ||
      reader->getBlock() != kernel->getBlock() ||
      state.rowLaunches.contains(reader) || kernel.getAccumulator() ||
      !isa<FloatType>(elementOf(kernel)))
    return false;
  FailureOr<KernelTile> map = KernelTile::of(reader, state);
  std::optional<KernelLaunch> both =
      succeeded(map) ? mapRows(*map, *this) : std::nullopt;
  return both && state.rowLaunches.try_emplace(reader, std::move(*both)).second;
}

void KernelScheduler::addReduction(ReduceOp reduce) {
  bool stacks = getNumStatistics(reduce.getReducer()) != 0;
  ArrayRef<int64_t> kept = getKept();
  int64_t outputs = llvm::product_of(kept),
          length = llvm::product_of(getReduced());

  // The lanes follow the innermost dimension, whether it is kept or reduced.
  bool alongRows = true;
  for (auto [dim, size] : llvm::enumerate(shapeOf(reduce.getInput())))
    if (size != 1)
      alongRows = llvm::is_contained(reduce.getDims(), dim);
  if (alongRows && leaveToReader())
    return;
  int64_t lanes = chooseLanes(alongRows ? length : outputs);

  Position position =
      delinearize(countElements("i", outputs, alongRows ? 1 : lanes), kept);
  for (auto [dim, index] : llvm::enumerate(position))
    index = index + origin[dim + stacks];
  KernelBody body(inputs, lanes, state);
  body.code.line("return {0};",
                 computeTerm(body, position, alongRows ? lanes : 1).text);

  std::string reducer = spellReducer();
  StringRef kind = stringifyReducer(reduce.getReducer());
  auto [geometry, splits, merging] = spreadReduction(
      state.target.device,
      {outputs, length, lanes, alongRows, getReductionSplits(outputs, length)});

  // These are the members of a kernels::Reduction.
  rt::Launch job{0,
                 merging,
                 {state.getAddress(kernel), std::nullopt},
                 {std::monostate(), outputs, length, splits}};
  if (std::optional<int64_t> workspace = state.getWorkspace(kernel))
    job.results[1] = {*workspace, 0};
  if (rt::Operand accumulator = state.getAddress(kernel.getAccumulator()))
    job.arguments[0] = *accumulator;

  rt::Launch launch = job;
  launch.geometry = geometry;
  appendArguments(body, launch);
  addLaunch({getSymbol(kind, body), alongRows ? "ReduceRows" : "ReduceColumns",
             reducer,
             spellMembers(body, lanes, std::max(outputs, length), "",
                          "Index i, Index r")},
            kind, kind, launch);
  if (splits > 1)
    addLaunch({"autochunk_merge", "MergeSplits", reducer, ""}, "merge", "merge",
              job);
}

/// Within loops a kernel is better: a GPU starts it while the one before still
/// runs.
bool KernelScheduler::isPlainCopy() {
  auto isWhole = [&](Value value) {
    return isPacked(shapeOf(value), state.buffers.getView(value).strides);
  };
  Value source = kernel.getRoot();
  while (auto reshape = source.getDefiningOp<ReshapeOp>())
    source = reshape.getInput();
  return state.loops.empty() && !kernel.getExtents() &&
         kernel.getInputs().size() == 1 && isa<BlockArgument>(source) &&
         isWhole(kernel.getInputs()[0]) && isWhole(kernel);
}

void KernelScheduler::addCopy() {
  steps.push_back({getModulePath(kernel.getLoc()).str(), "copy",
                   rt::Copy{state.locate(kernel.getInputs()[0]),
                            state.locate(kernel), bytesOf(kernel)}});
}

void KernelScheduler::schedule() {
  if (auto found = state.rowLaunches.find(kernel);
      found != state.rowLaunches.end())
    addLaunch(found->second.source, "rows", "kernel", found->second.launch);
  else if (ReduceOp reduce = kernel.getReduction())
    addReduction(reduce);
  else if (isPlainCopy())
    addCopy();
  else
    addMap();
}

LogicalResult autochunk::scheduleKernel(KernelOp kernel, ScheduleState &state,
                                        std::vector<rt::Step> &steps) {
  ReduceOp reduce = kernel.getReduction();
  if (reduce &&
      (reduce.getReducer() == Reducer::Mean ||
       isHalf(elementOf(reduce.getInput())) || sizeOf(reduce.getInput()) == 0))
    return reduce.emitOpError("needs to be simplified first");
  FailureOr<KernelTile> tile = KernelTile::of(kernel, state);
  if (succeeded(tile))
    KernelScheduler(std::move(*tile), steps).schedule();
  return tile;
}
