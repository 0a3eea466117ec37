//===- PrintKernel.cpp - A graph.kernel as a function object --------------===//
//
// The object computes one vector of neighbouring elements. The launchers of
// Runtime/Kernels, which differ between the targets, spread it over threads.
//
//===----------------------------------------------------------------------===//

#include "KernelBody.h"
#include "Printers.h"

#include "autochunk/Analysis/CostModel.h"

#include <numeric>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;
using llvm::formatv;

namespace {
class KernelPrinter {
public:
  KernelPrinter(KernelOp kernel, ProgramSource &source)
      : kernel(kernel), source(source) {}

  LogicalResult print();

private:
  FailureOr<Position> getOrigin(unsigned number, size_t rank);
  KernelMemory getMemory(Value value, const Position &origin);
  int64_t chooseLanes(int64_t count);
  std::optional<size_t> findTransposedDim(size_t innermost);
  Position spread(int64_t lanes);
  void printMap();
  void printReduction(ReduceOp reduce);
  std::string define(const KernelBody &body, int64_t lanes, int64_t count,
                     StringRef kind, StringRef signature);

  KernelOp kernel;
  ProgramSource &source;
  /// The tile of the kernel's loops: the result's dimensions, then reductions.
  Shape extents;
  Position origin;
  SmallVector<KernelMemory> inputs;
  SmallVector<std::string> chunks;
};
} // namespace

/// The row-major number of an element, given the variable that counts vectors.
static Index countElements(StringRef variable, int64_t count, int64_t lanes) {
  if (count == 1)
    return 0;
  Index vector = Index::variable(variable, 0, count / lanes - 1);
  return lanes == 1 ? vector
                    : vector * lanes + Index::variable(kLane, 0, lanes - 1);
}

FailureOr<Position> KernelPrinter::getOrigin(unsigned number, size_t rank) {
  if (!kernel.getOrigins())
    return Position(rank);
  Position position;
  auto map = cast<AffineMapAttr>((*kernel.getOrigins())[number]).getValue();
  for (AffineExpr expr : map.getResults()) {
    std::optional<LoopOffset> offset = LoopOffset::of(expr, kernel.getChunks());
    if (!offset)
      return kernel.emitOpError(
          "has an origin that is not linear in the loops");
    position.push_back(source.getIndex(*offset));
  }
  return position;
}

KernelMemory KernelPrinter::getMemory(Value value, const Position &origin) {
  const View &view = source.buffers.getView(value);
  KernelMemory memory{source.bufferNames.lookup(view.buffer), elementOf(value),
                      source.getIndex(view.offset), view.strides};
  for (auto [size, stride, begin] :
       llvm::zip(shapeOf(value), memory.strides, origin)) {
    stride *= size != 1;
    memory.offset = memory.offset - begin * stride;
  }
  return memory;
}

/// A GPU thread moves 16 bytes of the narrowest tensor that matters. Tiny
/// kernels stay scalar, which keeps their code small.
int64_t KernelPrinter::chooseLanes(int64_t count) {
  constexpr int64_t kMostLanes = 8, kVectorBytes = 16;
  int64_t work = llvm::product_of(extents);
  int64_t width = byteWidth(elementOf(kernel));
  for (Value input : kernel.getInputs())
    if (4 * sizeOf(input) >= work)
      width = std::min(width, byteWidth(elementOf(input)));
  int64_t lanes = source.target.isCuda() ? kVectorBytes / width : kMostLanes;
  if (work < (source.target.isCuda() ? 4096 : 256))
    return 1;
  return std::gcd(std::min(lanes, kMostLanes), count);
}

/// Defines the struct, and returns an expression that makes one.
std::string KernelPrinter::define(const KernelBody &body, int64_t lanes,
                                  int64_t count, StringRef kind,
                                  StringRef signature) {
  // Launchers step a little past the last index.
  constexpr int64_t kLargestNarrow = (int64_t{1} << 31) - (1 << 20);
  bool isWide = std::max(body.getMagnitude(), count) > kLargestNarrow;
  SourceWriter members(1);
  members.line("using Index = {0};", isWide ? "int64_t" : "int32_t");
  members.line("static constexpr int kLanes = {0};", lanes);
  SmallVector<std::string> arguments;
  for (const KernelParameter &parameter : body.getParameters()) {
    members.line("{0}{1};", parameter.type, parameter.name);
    arguments.push_back(parameter.type == "Index " && !isWide
                            ? "int32_t(" + parameter.argument + ")"
                            : parameter.argument);
  }
  members.blank();
  members.line("AC_INLINE auto operator()({0}) const {{", signature);
  source.checksIndices |= body.checksIndices();
  std::string name = source.definitions.define(
      getModulePath(kernel.getLoc()), kind, "struct ",
      " {\n" + members.str() + body.code.str() + "  }\n};\n");
  return name + "{" + llvm::join(arguments, ", ") + "}";
}

/// The result dimension along which a large input lies in memory, if that is
/// not the result's `innermost`.
std::optional<size_t> KernelPrinter::findTransposedDim(size_t innermost) {
  Position position;
  for (auto [dim, extent, begin] : llvm::enumerate(extents, origin))
    position.push_back(extent == 1
                           ? begin
                           : begin + Index::variable(formatv("d{0}", dim).str(),
                                                     0, extent - 1));
  Definitions unused;
  KernelBody probe(inputs, chunks, /*lanes=*/1, unused);
  probe.compute(kernel.getRoot(), position);
  for (auto [number, input] : llvm::enumerate(kernel.getInputs()))
    for (const Index &address : probe.getReads(number))
      for (size_t dim = 0; dim < innermost; ++dim) {
        std::string variable = formatv("d{0}", dim);
        if (4 * sizeOf(input) >= sizeOf(kernel) &&
            address.getTerm(variable).str() == variable &&
            address.dependsOn(formatv("d{0}", innermost).str()))
          return dim;
      }
  return std::nullopt;
}

/// The position within the tile of each thread's lanes. That is row-major
/// order, unless the kernel transposes. Then neighbouring threads cover a
/// patch, whose rows and columns each fill whole sectors of memory.
Position KernelPrinter::spread(int64_t lanes) {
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

void KernelPrinter::printMap() {
  int64_t count = llvm::product_of(extents), lanes = chooseLanes(count);
  Position position = spread(lanes);
  for (auto [index, begin] : llvm::zip(position, origin))
    index = index + begin;
  KernelBody body(inputs, chunks, lanes, source.definitions);
  KernelBody::Expression value = body.compute(kernel.getRoot(), position);
  body.store(getMemory(kernel, origin), position, value);
  source.program.line("launchMap(context, {0}, {1});", count / lanes,
                      define(body, lanes, count, "map", "Index i"));
}

void KernelPrinter::printReduction(ReduceOp reduce) {
  bool stacks = getNumStatistics(reduce.getReducer()) != 0;
  size_t rank = rankOf(reduce);
  ArrayRef<int64_t> kept =
      ArrayRef(extents).take_front(rank).drop_front(stacks);
  ArrayRef<int64_t> reduced = ArrayRef(extents).drop_front(rank);
  int64_t outputs = llvm::product_of(kept), length = llvm::product_of(reduced);

  // The lanes follow the innermost dimension, whether it is kept or reduced.
  bool alongRows = true;
  for (auto [dim, size] : llvm::enumerate(shapeOf(reduce.getInput())))
    if (size != 1)
      alongRows = llvm::is_contained(reduce.getDims(), dim);
  int64_t lanes = chooseLanes(alongRows ? length : outputs);

  Position position =
      delinearize(countElements("i", outputs, alongRows ? 1 : lanes), kept);
  for (auto [dim, index] : llvm::enumerate(position))
    index = index + origin[dim + stacks];
  for (auto [dim, index, begin] :
       llvm::zip(reduce.getDims(),
                 delinearize(countElements("r", length, alongRows ? lanes : 1),
                             reduced),
                 ArrayRef(origin).drop_front(rank)))
    position[dim] = index + begin;
  KernelBody body(inputs, chunks, lanes, source.definitions);
  body.code.line("return {0};", body.compute(reduce.getInput(), position).text);

  static constexpr StringLiteral kReducers[] = {"Sum",    "",        "Product",
                                                "Max",    "Min",     "ArgMax",
                                                "ArgMin", "Moments", "ExpSum"};
  std::string reducer =
      formatv("{0}<{1}>", kReducers[static_cast<int>(reduce.getReducer())],
              spellType(elementOf(reduce.getInput())));
  std::string object =
      define(body, lanes, std::max(outputs, length),
             stringifyReducer(reduce.getReducer()), "Index i, Index r");
  source.program.line("launchReduce</*AlongRows=*/{0}, {1}>(context,",
                      alongRows, reducer);
  source.program.line("    {{{0}, {1}, {2}, {3}, {4}, {5}},", outputs, length,
                      source.spellPointer(kernel),
                      source.spellPointer(kernel.getAccumulator()),
                      source.spellWorkspace(kernel, reducer),
                      getReductionSplits(outputs, length));
  source.program.line("    {0});", object);
}

LogicalResult KernelPrinter::print() {
  auto reduce = kernel.getRoot().getDefiningOp<ReduceOp>();
  if (reduce &&
      (reduce.getReducer() == Reducer::Mean ||
       isHalf(elementOf(reduce.getInput())) || sizeOf(reduce.getInput()) == 0))
    return reduce.emitOpError("needs to be simplified first");
  extents = kernel.getExtents() ? Shape(*kernel.getExtents())
                                : sizesOf(kernel.getRule().wholeLoops());
  llvm::append_range(chunks, llvm::make_second_range(source.chunkNames));
  FailureOr<Position> ofLoops = getOrigin(0, extents.size());
  if (failed(ofLoops))
    return failure();
  origin = *ofLoops;
  for (auto [number, input] : llvm::enumerate(kernel.getInputs())) {
    FailureOr<Position> ofInput = getOrigin(number + 1, rankOf(input));
    if (failed(ofInput))
      return failure();
    inputs.push_back(getMemory(input, *ofInput));
  }
  if (reduce)
    printReduction(reduce);
  else
    printMap();
  return success();
}

LogicalResult autochunk::printKernel(KernelOp kernel, ProgramSource &source) {
  return KernelPrinter(kernel, source).print();
}
