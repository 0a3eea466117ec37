//===- Launches.cpp - A graph.kernel as text and launches -----------------===//
//
// The object computes one vector of neighbouring elements. The launchers of
// Runtime/Kernels, which differ between the targets, spread it over threads.
//
//===----------------------------------------------------------------------===//

#include "Launches.h"

#include "Geometry.h"
#include "KernelBody.h"
#include "autochunk/Analysis/CostModel.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <numeric>
#include <set>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;
using llvm::formatv;

namespace {
class KernelScheduler {
public:
  KernelScheduler(KernelOp kernel, ScheduleState &state,
                  std::vector<rt::Step> &steps)
      : kernel(kernel), state(state), steps(steps) {}

  LogicalResult schedule();

private:
  struct Launch {
    KernelSource source;
    rt::Launch launch;
  };

  LogicalResult locate();
  FailureOr<Position> getOrigin(unsigned number, size_t rank);
  KernelMemory getMemory(Value value, const Position &origin);
  int64_t chooseLanes(int64_t count);
  std::optional<size_t> findTransposedDim(size_t innermost);
  Position spread(int64_t lanes);
  bool isPlainCopy();
  void addCopy();
  void addMap();
  ArrayRef<int64_t> getReduced() const;
  KernelBody::Expression computeTerm(KernelBody &body, Position position,
                                     int64_t lanes);
  std::string spellReducer();
  std::optional<Launch> mapRows(KernelScheduler &rows);
  bool leaveToReader();
  void addReduction(ReduceOp reduce);
  void addLaunch(KernelSource source, StringRef kind, StringRef operation,
                 rt::Launch launch);

  KernelOp kernel;
  ScheduleState &state;
  std::vector<rt::Step> &steps;
  /// The tile of the kernel's loops: the result's dimensions, then reductions.
  Shape extents;
  Position origin;
  SmallVector<KernelMemory> inputs;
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

FailureOr<Position> KernelScheduler::getOrigin(unsigned number, size_t rank) {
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

KernelMemory KernelScheduler::getMemory(Value value, const Position &origin) {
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
int64_t KernelScheduler::chooseLanes(int64_t count) {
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

static std::string spellFunction(const KernelBody &body, StringRef signature) {
  return formatv("\n  AC_INLINE auto operator()({0}) const {{\n{1}{2}  }\n",
                 signature, body.tables.str(), body.code.str());
}

/// The members of the function object, of which `first` comes before the
/// parameters.
static std::string spellMembers(const KernelBody &body, int64_t lanes,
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

/// What a profiler will call the kernel, such as autochunk_map_sub_mul_silu.
static std::string getSymbol(StringRef kind, const KernelBody &body) {
  constexpr size_t kNamed = 4;
  std::string symbol = "autochunk_" + kind.str();
  for (StringRef function : body.functions.getArrayRef().take_back(kNamed))
    symbol += "_" + function.str();
  return symbol;
}

static void appendArguments(const KernelBody &body, rt::Launch &launch) {
  for (const Parameters::Member &member : body.parameters.getMembers())
    launch.arguments.push_back(member.argument);
}

void KernelScheduler::addLaunch(KernelSource source, StringRef kind,
                                StringRef operation, rt::Launch launch) {
  StringRef path = getModulePath(kernel.getLoc());
  launch.kernel = state.getKernel(std::move(source), path, kind);
  steps.push_back({path.str(), operation.str(), std::move(launch)});
}

/// The result dimension along which a large input lies in memory, if that is
/// not the result's `innermost`.
std::optional<size_t> KernelScheduler::findTransposedDim(size_t innermost) {
  Position position;
  for (auto [dim, extent, begin] : llvm::enumerate(extents, origin))
    position.push_back(extent == 1
                           ? begin
                           : begin + Index::variable(formatv("d{0}", dim).str(),
                                                     0, extent - 1));
  KernelBody probe(inputs, /*lanes=*/1, state);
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

/// The extents of the loops that a reduction runs along.
ArrayRef<int64_t> KernelScheduler::getReduced() const {
  return ArrayRef(extents).drop_front(rankOf(kernel->getResult(0)));
}

/// The term `r` of the reduction for the result at `position`.
KernelBody::Expression KernelScheduler::computeTerm(KernelBody &body,
                                                    Position position,
                                                    int64_t lanes) {
  ReduceOp reduce = kernel.getReduction();
  Index term = countElements("r", llvm::product_of(getReduced()), lanes);
  for (auto [dim, index, begin] :
       llvm::zip(reduce.getDims(), delinearize(term, getReduced()),
                 ArrayRef(origin).drop_front(rankOf(reduce))))
    position[dim] = index + begin;
  return body.compute(reduce.getInput(), position);
}

std::string KernelScheduler::spellReducer() {
  static constexpr StringLiteral kReducers[] = {"Sum",    "",        "Product",
                                                "Max",    "Min",     "ArgMax",
                                                "ArgMin", "Moments", "ExpSum"};
  ReduceOp reduce = kernel.getReduction();
  return formatv("{0}<{1}>", kReducers[static_cast<int>(reduce.getReducer())],
                 spellType(elementOf(reduce.getInput())));
}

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

/// This map and the reduction `rows` as one launch, which finds a row's
/// statistics just before it needs them, as for a norm or a softmax.
///
/// That takes a map each of whose rows reads one statistic. And the reduction
/// may read only what the map does at the same place: nothing else is sure to
/// be still there.
std::optional<KernelScheduler::Launch>
KernelScheduler::mapRows(KernelScheduler &rows) {
  int64_t length = llvm::product_of(rows.getReduced()),
          count = llvm::product_of(extents);
  int64_t lanes = chooseLanes(length);
  size_t stacks =
      getNumStatistics(rows.kernel.getReduction().getReducer()) != 0;
  std::optional<rt::Geometry> geometry =
      spreadRows(state.target.device, count / length, length / lanes, lanes);
  if (count !=
          length * llvm::product_of(ArrayRef(rows.extents)
                                        .drop_back(rows.getReduced().size())
                                        .drop_front(stacks)) ||
      !geometry)
    return std::nullopt;

  Index element = countElements("i", count / length, 1) * length +
                  countElements("r", length, lanes);
  Position position = delinearize(element, extents), row;
  for (auto [index, begin] : llvm::zip(position, origin))
    index = index + begin;
  KernelBody body(inputs, lanes, state);
  bool readsOneRow = true;
  body.intercept =
      [&](size_t input,
          const Position &at) -> std::optional<KernelBody::Expression> {
    if (kernel.getInputs()[input] != rows.kernel)
      return std::nullopt;
    if (row.empty())
      row.assign(at.begin() + stacks, at.end());
    Index statistic = stacks ? at.front() : 0;
    readsOneRow &= statistic.least() == statistic.most() &&
                   llvm::equal(row, llvm::drop_begin(at, stacks),
                               [](const Index &a, const Index &b) {
                                 return a.str() == b.str();
                               });
    return KernelBody::Expression{
        formatv("statistics[{0}]", statistic.least())};
  };
  rt::Address out = body.store(getMemory(kernel, origin), position,
                               body.compute(kernel.getRoot(), position));
  for (auto [dim, index] : llvm::enumerate(row)) {
    Index within = index - rows.origin[dim + stacks];
    readsOneRow &= (within - within.getTermsOf("i")).str() == "0" &&
                   within.least() >= 0 &&
                   within.most() < rows.extents[dim + stacks];
  }
  if (row.empty() || !readsOneRow)
    return std::nullopt;

  KernelBody terms(rows.inputs, lanes, state);
  terms.parameters = body.parameters;
  terms.code.line("return {0};", rows.computeTerm(terms, row, lanes).text);
  if (!std::ranges::includes(listReads(kernel, body, lanes),
                             listReads(rows.kernel, terms, lanes)))
    return std::nullopt;

  rt::Launch launch{0, *geometry, {out}, {}};
  appendArguments(terms, launch);
  launch.arguments.insert(launch.arguments.end(), {rt::Affine(count / length),
                                                   rt::Affine(length / lanes)});
  std::string members =
      spellMembers(terms, lanes, std::max(count, body.getMagnitude()),
                   spellType(elementOf(kernel)).str() + " *out",
                   "Index i, Index r") +
      spellFunction(body, "Index i, Index r, const auto *statistics");
  return Launch{
      {getSymbol("rows", body), "MapRows", rows.spellReducer(), members},
      launch};
}

/// Whether the one kernel that reads this reduction will do it too.
bool KernelScheduler::leaveToReader() {
  auto reader =
      kernel->hasOneUse() ? dyn_cast<KernelOp>(*kernel->user_begin()) : nullptr;
  if (!reader || reader.getReduction() ||
      reader->getBlock() != kernel->getBlock() ||
      state.rowReductions.contains(reader) || kernel.getAccumulator() ||
      !isa<FloatType>(elementOf(kernel)))
    return false;
  KernelScheduler map(reader, state, steps);
  if (failed(map.locate()) || !map.mapRows(*this))
    return false;
  state.rowReductions[reader] = kernel;
  return true;
}

void KernelScheduler::addReduction(ReduceOp reduce) {
  bool stacks = getNumStatistics(reduce.getReducer()) != 0;
  size_t rank = rankOf(reduce);
  ArrayRef<int64_t> kept =
      ArrayRef(extents).take_front(rank).drop_front(stacks);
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

/// Finds the tile of the loops, and where the inputs lie.
LogicalResult KernelScheduler::locate() {
  extents = kernel.getExtents() ? Shape(*kernel.getExtents())
                                : sizesOf(kernel.getRule().wholeLoops());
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
  return success();
}

LogicalResult KernelScheduler::schedule() {
  ReduceOp reduce = kernel.getReduction();
  if (reduce &&
      (reduce.getReducer() == Reducer::Mean ||
       isHalf(elementOf(reduce.getInput())) || sizeOf(reduce.getInput()) == 0))
    return reduce.emitOpError("needs to be simplified first");
  if (failed(locate()))
    return failure();
  if (KernelOp reduction = state.rowReductions.lookup(kernel)) {
    KernelScheduler rows(reduction, state, steps);
    if (failed(rows.locate()))
      return failure();
    auto [source, launch] = mapRows(rows).value();
    addLaunch(source, "rows", "kernel", launch);
  } else if (reduce) {
    addReduction(reduce);
  } else if (isPlainCopy()) {
    addCopy();
  } else {
    addMap();
  }
  return success();
}

LogicalResult autochunk::scheduleKernel(KernelOp kernel, ScheduleState &state,
                                        std::vector<rt::Step> &steps) {
  return KernelScheduler(kernel, state, steps).schedule();
}
