#include "Rows.h"

#include "Geometry.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <set>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// The tensor of which `value` is a view or a tile.
static Value getWhole(Value value) {
  while (isa_and_nonnull<ViewOpInterface, tensor::ExtractSliceOp>(
      value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

/// Each tensor and address that `body` reads. A read within a vector counts for
/// all of it.
static auto listReads(KernelOp kernel, const KernelBody &body, int64_t lanes) {
  std::set<std::pair<void *, std::string>> reads;
  for (auto [number, input] : llvm::enumerate(kernel.getInputs()))
    for (const Index &address : body.getReads(number)) {
      Index vector = address / lanes;
      reads.emplace(getWhole(input).getAsOpaquePointer(),
                    vector.dependsOn(kLane) || !address.dependsOn(kLane)
                        ? address.str()
                        : "vector " + vector.str());
    }
  return reads;
}

/// The output of the reduction that holds all of `reads`, if there is one, and
/// it depends on nothing but the map's row `i`.
static std::optional<Position> findOutput(ArrayRef<Position> reads,
                                          KernelTile &reduction) {
  size_t rank = reduction.getKept().size();
  if (reads.empty())
    return std::nullopt;
  Position output(ArrayRef(reads.front()).take_back(rank));
  size_t stacks = reads.front().size() - rank;
  for (const Position &read : reads)
    for (auto [dim, index] : llvm::enumerate(read))
      if (dim < stacks ? index.least() != index.most()
                       : index.str() != output[dim - stacks].str())
        return std::nullopt;
  for (auto [dim, index, extent] :
       llvm::enumerate(output, reduction.getKept())) {
    Index within = index - reduction.origin[dim + stacks];
    if (within.str() != within.getTermsOf("i").str() || within.least() < 0 ||
        within.most() >= extent)
      return std::nullopt;
  }
  return output;
}

std::optional<KernelLaunch> autochunk::mapRows(KernelTile &map,
                                               KernelTile &reduction) {
  int64_t rows = llvm::product_of(reduction.getKept());
  int64_t length = llvm::product_of(reduction.getReduced()),
          lanes = map.chooseLanes(length);
  std::optional<rt::Geometry> geometry =
      spreadRows(map.state.target.device, rows, length / lanes, lanes);
  if (!geometry || llvm::product_of(map.extents) != rows * length)
    return std::nullopt;

  Position position = delinearize(countElements("i", rows, 1) * length +
                                      countElements("r", length, lanes),
                                  map.extents);
  for (auto [index, begin] : llvm::zip(position, map.origin))
    index = index + begin;
  KernelBody body(map.inputs, lanes, map.state);
  std::vector<Position> reads;
  body.intercept =
      [&](size_t input,
          const Position &at) -> std::optional<KernelBody::Expression> {
    if (getWhole(map.kernel.getInputs()[input]) != reduction.kernel)
      return std::nullopt;
    reads.push_back(at);
    bool stacks = at.size() > reduction.getKept().size();
    return {
        {llvm::formatv("statistics[{0}]", stacks ? at.front().least() : 0)}};
  };
  rt::Address out = body.store(map.getMemory(map.kernel, map.origin), position,
                               body.compute(map.kernel.getRoot(), position));
  std::optional<Position> output = findOutput(reads, reduction);
  if (!output)
    return std::nullopt;

  KernelBody terms(reduction.inputs, lanes, map.state);
  terms.parameters = body.parameters;
  terms.code.line("return {0};",
                  reduction.computeTerm(terms, *output, lanes).text);
  if (!std::ranges::includes(listReads(map.kernel, body, lanes),
                             listReads(reduction.kernel, terms, lanes)))
    return std::nullopt;

  rt::Launch launch{0, *geometry, {out}, {}};
  appendArguments(terms, launch);
  launch.arguments.insert(launch.arguments.end(),
                          {rt::Affine(rows), rt::Affine(length / lanes)});
  std::string members =
      spellMembers(terms, lanes, std::max(rows * length, body.getMagnitude()),
                   spellType(elementOf(map.kernel)).str() + " *out",
                   "Index i, Index r") +
      spellFunction(body, "Index i, Index r, const auto *statistics");
  return {
      {{getSymbol("rows", body), "MapRows", reduction.spellReducer(), members},
       launch}};
}
