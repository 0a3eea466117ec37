#include "KernelTile.h"

#include <numeric>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;
using llvm::formatv;

FailureOr<KernelTile> KernelTile::of(KernelOp kernel, ScheduleState &state) {
  KernelTile tile{kernel, state,
                  kernel.getExtents() ? Shape(*kernel.getExtents())
                                      : sizesOf(kernel.getRule().wholeLoops())};
  FailureOr<Position> ofLoops = tile.getOrigin(0, tile.extents.size());
  if (failed(ofLoops))
    return failure();
  tile.origin = *ofLoops;
  for (auto [number, input] : llvm::enumerate(kernel.getInputs())) {
    FailureOr<Position> ofInput = tile.getOrigin(number + 1, rankOf(input));
    if (failed(ofInput))
      return failure();
    tile.inputs.push_back(tile.getMemory(input, *ofInput));
  }
  return tile;
}

Index autochunk::countElements(StringRef variable, int64_t count,
                               int64_t lanes) {
  if (count == 1)
    return 0;
  Index vector = Index::variable(variable, 0, count / lanes - 1);
  return lanes == 1 ? vector
                    : vector * lanes + Index::variable(kLane, 0, lanes - 1);
}

FailureOr<Position> KernelTile::getOrigin(unsigned number, size_t rank) {
  if (!kernel.getOrigins())
    return Position(rank);
  Position position;
  auto map = cast<AffineMapAttr>((*kernel.getOrigins())[number]).getValue();
  for (AffineExpr expr : map.getResults()) {
    std::optional<LoopOffset> offset = LoopOffset::of(expr, kernel.getChunks());
    if (!offset)
      return kernel.emitOpError(
          "has an origin that is not linear in the loops");
    position.push_back(state.getIndex(*offset));
  }
  return position;
}

KernelMemory KernelTile::getMemory(Value value, const Position &origin) {
  const View &view = state.buffers.getView(value);
  KernelMemory memory{state.getBuffer(value), elementOf(value),
                      state.getIndex(view.offset), view.strides};
  for (auto [size, stride, begin] :
       llvm::zip(shapeOf(value), memory.strides, origin)) {
    stride *= size != 1;
    memory.offset = memory.offset - begin * stride;
  }
  return memory;
}

/// A GPU thread moves 16 bytes of the narrowest tensor that matters. Tiny
/// kernels stay scalar, which keeps their code small, and small ones have no
/// width between, which keeps their variants few.
int64_t KernelTile::chooseLanes(int64_t count) {
  constexpr int64_t kMostLanes = 8, kVectorBytes = 16, kSmall = 1 << 15;
  int64_t work = llvm::product_of(extents);
  int64_t width = byteWidth(elementOf(kernel));
  for (Value input : kernel.getInputs())
    if (4 * sizeOf(input) >= work)
      width = std::min(width, byteWidth(elementOf(input)));
  int64_t lanes = state.target.isCuda() ? kVectorBytes / width : kMostLanes;
  if (work < (state.target.isCuda() ? 4096 : 256))
    return 1;
  lanes = std::min(lanes, kMostLanes);
  return count % lanes != 0 && work < kSmall ? 1 : std::gcd(lanes, count);
}

std::string autochunk::spellFunction(const KernelBody &body,
                                     StringRef signature) {
  return formatv("\n  AC_INLINE auto operator()({0}) const {{\n{1}{2}  }\n",
                 signature, body.tables.str(), body.code.str());
}

std::string autochunk::spellMembers(const KernelBody &body, int64_t lanes,
                                    int64_t count, StringRef first,
                                    StringRef signature) {
  // Launchers step a little past the last index.
  constexpr int64_t kLargestNarrow = (int64_t{1} << 31) - (1 << 20);
  bool isWide = std::max(body.getMagnitude(), count) > kLargestNarrow;
  SourceWriter members(1);
  members.line("using Index = {0};", isWide ? "int64_t" : "int32_t");
  members.line("static constexpr int kLanes = {0};", lanes);
  if (!first.empty())
    members.line("{0};", first);
  for (const Parameters::Member &member : body.parameters.getMembers())
    members.line("{0}{1};", member.type, member.name);
  return members.str() + spellFunction(body, signature);
}

std::string autochunk::getSymbol(StringRef kind, const KernelBody &body) {
  constexpr size_t kNamed = 4;
  std::string symbol = "autochunk_" + kind.str();
  for (StringRef function : body.functions.getArrayRef().take_back(kNamed))
    symbol += "_" + function.str();
  return symbol;
}

void autochunk::appendArguments(const KernelBody &body, rt::Launch &launch) {
  for (const Parameters::Member &member : body.parameters.getMembers())
    launch.arguments.push_back(member.argument);
}

ArrayRef<int64_t> KernelTile::getKept() {
  bool stacks = getNumStatistics(kernel.getReduction().getReducer()) != 0;
  return ArrayRef(extents).take_front(rankOf(kernel)).drop_front(stacks);
}

ArrayRef<int64_t> KernelTile::getReduced() {
  return ArrayRef(extents).drop_front(rankOf(kernel));
}

KernelBody::Expression
KernelTile::computeTerm(KernelBody &body, Position position, int64_t lanes) {
  ReduceOp reduce = kernel.getReduction();
  Index term = countElements("r", llvm::product_of(getReduced()), lanes);
  for (auto [dim, index, begin] :
       llvm::zip(reduce.getDims(), delinearize(term, getReduced()),
                 ArrayRef(origin).drop_front(rankOf(reduce))))
    position[dim] = index + begin;
  return body.compute(reduce.getInput(), position);
}

std::string KernelTile::spellReducer() {
  static constexpr StringLiteral kReducers[] = {"Sum",    "",        "Product",
                                                "Max",    "Min",     "ArgMax",
                                                "ArgMin", "Moments", "ExpSum"};
  ReduceOp reduce = kernel.getReduction();
  return formatv("{0}<{1}>", kReducers[static_cast<int>(reduce.getReducer())],
                 spellType(elementOf(reduce.getInput())));
}
