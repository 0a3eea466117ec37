//===- Rules.cpp - Each op's dimension rule, and its tiles ----------------===//

#include "Graph/Builder.h"
#include "autochunk/Runtime/Library/Common.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"

#include <numeric>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// Adds a read of `operand` in which each dimension follows the loop of its own
/// number, unless it is broadcast. The caller may then amend it.
static Read &readAligned(Rule &rule, Operation *op, unsigned operand) {
  Read &read = rule.reads.emplace_back(Read{operand});
  for (auto [dim, size] : llvm::enumerate(shapeOf(op->getOperand(operand))))
    read.dims.push_back(size == 1 ? Access::whole(1) : Access::parallel(dim));
  return read;
}

static Rule alignedRule(Operation *op) {
  Rule rule = Rule::forResult(shapeOf(op->getResult(0)));
  for (unsigned operand = 0; operand < op->getNumOperands(); ++operand)
    readAligned(rule, op, operand);
  return rule;
}

/// The rule of an op that is parallel in all but `dim`.
static Rule ruleBlockedAt(Operation *op, int64_t dim) {
  Rule rule = alignedRule(op);
  rule.block(dim);
  for (Read &read : rule.reads)
    read.dims[dim] = Access::whole(shapeOf(op->getOperand(read.operand))[dim]);
  return rule;
}

static IndexMap shifted(int64_t extent, int64_t by) {
  return {.extent = extent, .first = by, .last = by};
}

/// Reads block b of `blocks` equal ones for each index in block b of the loop.
static Access blockwise(Rule &rule, int64_t loop, int64_t blocks,
                        int64_t extent) {
  if (blocks == 1)
    return Access::whole(extent);
  int64_t granule = rule.loops[loop].extent / blocks, size = extent / blocks;
  rule.loops[loop].granule = granule;
  Access access = Access::parallel(loop);
  if (granule > 1)
    access.maps.push_back({.extent = blocks, .divisor = granule});
  if (size > 1)
    access.maps.push_back({.extent = extent, .scale = size, .last = size - 1});
  return access;
}

Rule ConstantOp::getRule() { return alignedRule(*this); }
Rule IotaOp::getRule() { return alignedRule(*this); }
Rule MapOp::getRule() { return alignedRule(*this); }
Rule CastOp::getRule() { return alignedRule(*this); }
Rule AssertOp::getRule() { return alignedRule(*this); }
Rule BroadcastOp::getRule() { return alignedRule(*this); }
Rule ScanOp::getRule() { return ruleBlockedAt(*this, getDim()); }
Rule ArgsortOp::getRule() { return ruleBlockedAt(*this, getDim()); }

Rule FftOp::getRule() {
  int64_t parts = rankOf(*this) - 1;
  Rule rule = ruleBlockedAt(*this, parts - 1);
  rule.block(parts);
  rule.reads[0].dims[parts] = Access::whole(shapeOf(getInput())[parts]);
  return rule;
}

//===----------------------------------------------------------------------===//
// Data movement
//===----------------------------------------------------------------------===//

/// In each group of dimensions, only the outermost can be tiled: its runs are
/// runs of the outermost on the other side too.
Rule ReshapeOp::getRule() {
  ArrayRef<int64_t> from = shapeOf(getInput()), to = shapeOf(*this);
  Rule rule = Rule::forResult(to);
  Read read{0};
  for (int64_t size : from)
    read.dims.push_back(Access::whole(size));
  for (ReshapeGroup group : getReshapeGroups(from, to)) {
    int64_t source = group.from.begin, loop = group.to.begin;
    for (int64_t inner = loop; inner < group.to.end; ++inner)
      rule.block(inner);
    read.dims[source] =
        blockwise(rule, loop, std::gcd(from[source], to[loop]), from[source]);
  }
  rule.reads.push_back(read);
  return rule;
}

Rule TransposeOp::getRule() {
  Rule rule = alignedRule(*this);
  for (auto [loop, dim] : llvm::enumerate(getPermutation()))
    rule.reads[0].dims[dim] = Access::parallel(loop);
  return rule;
}

/// A row that is padded to whole vectors stays so in a tile.
Rule SliceOp::getRule() {
  Rule rule = alignedRule(*this);
  int64_t lanes = rt::cuda::kVectorBytes / byteWidth(elementOf(*this));
  for (auto [dim, extent, size, start, step] : llvm::enumerate(
           shapeOf(getInput()), shapeOf(*this), getStarts(), getSteps())) {
    bool isPadded = dim + 1 == rule.resultRank && start == 0 && step == 1 &&
                    extent == rt::roundUp(size, lanes);
    if (step != 1 || extent != size)
      rule.reads[0].dims[dim] =
          Access::mapped(dim, IndexMap{.extent = extent,
                                       .scale = step,
                                       .first = start,
                                       .last = start,
                                       .domainEnd = isPadded ? size : 0});
  }
  return rule;
}

void SliceOp::adaptToTile(const Tile &) {
  Shape starts;
  for (auto [size, step] : llvm::zip(shapeOf(getInput()), getSteps()))
    starts.push_back(step > 0 ? 0 : size - 1);
  setStarts(starts);
}

Rule ConcatOp::getRule() {
  Rule rule = alignedRule(*this);
  int64_t offset = 0;
  for (auto [read, input] : llvm::zip(rule.reads, getInputs())) {
    int64_t extent = shapeOf(input)[getDim()];
    read.dims[getDim()] = Access::mapped(getDim(), shifted(extent, -offset));
    offset += extent;
  }
  return rule;
}

Rule PadOp::getRule() {
  Rule rule = alignedRule(*this);
  for (auto [dim, extent, low, high] :
       llvm::enumerate(shapeOf(getInput()), getLow(), getHigh())) {
    if (low == 0 && high == 0)
      continue;
    IndexMap map = shifted(extent, -low);
    if (getMode() == PadMode::Reflect)
      map.border = IndexMap::Border::Reflect;
    rule.reads[0].dims[dim] = Access::mapped(dim, map);
  }
  return rule;
}

Rule GatherOp::getRule() {
  Rule rule = alignedRule(*this);
  ArrayRef<int64_t> windows = getWindows().value_or(ArrayRef<int64_t>());
  for (auto [access, extent, loop] :
       llvm::zip(rule.reads[0].dims, shapeOf(getInput()), getDims())) {
    access = loop < 0 ? Access::whole(extent) : Access::parallel(loop);
    if (loop >= 0 || windows.empty())
      continue;
    if (windows[0] >= 0)
      access = Access::mapped(windows[0], IndexMap{.extent = extent,
                                                   .scale = windows[1],
                                                   .first = windows[3],
                                                   .last = windows[4],
                                                   .divisor = windows[2]});
    windows = windows.drop_front(kWindowSize);
  }
  return rule;
}

Rule ResizeOp::getRule() {
  int64_t extent = shapeOf(getInput())[getDim()];
  IndexMap map{.extent = extent};
  if (std::optional<int64_t> repeats = getRepeats()) {
    map.divisor = *repeats;
  } else {
    // The map bounds the op's floating-point coordinate. A ratio of small
    // integers keeps the tiles regular; `slack` covers its error and rounding.
    double scale = getScale().convertToDouble();
    double size = static_cast<double>(shapeOf(*this)[getDim()]);
    auto drift = [&](int64_t divisor) {
      double scaled = scale * static_cast<double>(divisor);
      return std::abs(scaled - std::round(scaled)) * size;
    };
    while (drift(map.divisor) > 0.25 && map.divisor < 4096)
      ++map.divisor;
    auto divisor = static_cast<double>(map.divisor);
    double origin =
        getBefore().convertToDouble() * scale + getAfter().convertToDouble();
    double slack = drift(map.divisor) +
                   (scale * size + std::abs(origin) + 1) * 1e-6 * divisor;
    int64_t tapsAfter = static_cast<int64_t>(getInterpolation());
    int64_t tapsBefore = getInterpolation() == Interpolation::Cubic;
    map.scale = std::llround(scale * divisor);
    map.first = std::llround(std::floor(origin * divisor - slack)) -
                tapsBefore * map.divisor;
    map.last = std::llround(std::floor(origin * divisor + slack)) +
               tapsAfter * map.divisor;
  }
  Rule rule = alignedRule(*this);
  rule.reads[0].dims[getDim()] = Access::mapped(getDim(), map);
  return rule;
}

//===----------------------------------------------------------------------===//
// Reductions and windows
//===----------------------------------------------------------------------===//

Rule ReduceOp::getRule() {
  Rule rule = Rule::forResult(shapeOf(*this));
  bool stacks = getNumStatistics(getReducer()) != 0;
  if (stacks)
    rule.block(0);
  Read read{0};
  for (auto [dim, size] : llvm::enumerate(shapeOf(getInput()))) {
    if (!llvm::is_contained(getDims(), dim)) {
      read.dims.push_back(Access::parallel(dim + stacks));
      continue;
    }
    read.dims.push_back(Access::parallel(rule.loops.size()));
    rule.loops.push_back({size});
    // A position alone does not say which of two partial results wins.
    if (getReducer() == Reducer::ArgMax || getReducer() == Reducer::ArgMin)
      rule.block(rule.loops.size() - 1);
  }
  rule.reads.push_back(read);
  return rule;
}

static IndexMap sliding(int64_t extent, int64_t window, int64_t stride,
                        int64_t dilation, int64_t low) {
  return {.extent = extent,
          .scale = stride,
          .first = -low,
          .last = (window - 1) * dilation - low};
}

Rule PoolOp::getRule() {
  Rule rule = alignedRule(*this);
  for (auto [dim, extent, window, stride, dilation, low] :
       llvm::enumerate(shapeOf(getInput()), getWindow(), getStrides(),
                       getDilations(), getLow()))
    if (window != 1 || stride != 1 || low != 0 || extent != shapeOf(*this)[dim])
      rule.reads[0].dims[dim] =
          Access::mapped(dim, sliding(extent, window, stride, dilation, low));
  return rule;
}

//===----------------------------------------------------------------------===//
// Library calls
//===----------------------------------------------------------------------===//

template <typename OpT>
static void readEpilogue(Rule &rule, OpT op) {
  if (op.getBias())
    rule.reads.push_back({2, {Access::parallel(rule.resultRank - 1)}});
  if (op.getResidual())
    readAligned(rule, op, op.getBias() ? 3 : 2);
}

/// Reads the spatial dimension `dim` of a convolution's input, for a `loop`
/// over its windows.
template <typename OpT>
static Access readWindows(const Rule &rule, int64_t loop, OpT op, int64_t dim,
                          int64_t window) {
  IndexMap map =
      sliding(shapeOf(op.getInput())[dim], window, op.getStrides()[dim - 1],
              op.getDilations()[dim - 1], op.getLow()[dim - 1]);
  map.border = IndexMap::Border::Pad;
  map.domainEnd = rule.loops[loop].extent;
  return Access::mapped(loop, map);
}

Rule ConvOp::getRule() {
  ArrayRef<int64_t> input = shapeOf(getInput()), filter = shapeOf(getFilter());
  Rule rule = Rule::forResult(shapeOf(*this));
  int64_t channel = rule.resultRank - 1;
  Read readInput{0, {Access::parallel(0)}};
  Read readFilter{1, {Access::parallel(channel)}};
  for (int64_t dim = 1; dim < channel; ++dim) {
    readInput.dims.push_back(readWindows(rule, dim, *this, dim, filter[dim]));
    readFilter.dims.push_back(Access::whole(filter[dim]));
  }
  readInput.dims.push_back(blockwise(rule, channel, getGroups(), input.back()));
  readFilter.dims.push_back(Access::whole(filter.back()));
  rule.reads = {readInput, readFilter};
  readEpilogue(rule, *this);
  if (Value affine = getAffine())
    rule.reads.push_back(
        {getNumOperands() - 1,
         {shapeOf(affine).front() == 1 ? Access::whole(1) : Access::parallel(0),
          Access::whole(2), Access::whole(input.back())}});
  return rule;
}

/// A tile is padded only where it meets the true border.
void ConvOp::adaptToTile(const Tile &tile) {
  Shape low, high;
  for (size_t dim = 1; dim <= getLow().size(); ++dim) {
    Interval padding = tile.rule.reads[0].dims[dim].getPadding(tile.loops);
    low.push_back(padding.begin);
    high.push_back(padding.end);
  }
  setLow(low);
  setHigh(high);
}

/// The loops are the filter's dimensions, and then the batch and space.
Rule FilterGradientOp::getRule() {
  ArrayRef<int64_t> filter = shapeOf(*this);
  Rule rule = Rule::forResult(filter);
  Read readInput{0}, readGradient{1};
  for (auto [dim, size] : llvm::enumerate(shapeOf(getGradient()).drop_back())) {
    int64_t loop = std::ssize(rule.loops);
    rule.block(dim + 1);
    rule.loops.push_back({size});
    readGradient.dims.push_back(Access::parallel(loop));
    readInput.dims.push_back(
        dim == 0 ? Access::parallel(loop)
                 : readWindows(rule, loop, *this, dim, filter[dim]));
  }
  readInput.dims.push_back(
      blockwise(rule, 0, getGroups(), shapeOf(getInput()).back()));
  readGradient.dims.push_back(Access::parallel(0));
  rule.reads = {readInput, readGradient};
  if (getAccumulator()) {
    readAligned(rule, *this, 2);
    for (int64_t loop = rule.resultRank; loop < std::ssize(rule.loops); ++loop)
      rule.block(loop);
  }
  return rule;
}

void FilterGradientOp::adaptToTile(const Tile &tile) {
  Shape low;
  for (size_t dim = 1; dim <= getLow().size(); ++dim)
    low.push_back(tile.rule.reads[0].dims[dim].getPadding(tile.loops).begin);
  setLow(low);
  if (tile.accumulator)
    getAccumulatorMutable().assign(tile.accumulator);
}

Rule MatmulOp::getRule() {
  Rule rule = Rule::forResult(shapeOf(*this));
  int64_t inner = rule.resultRank;
  rule.loops.push_back({shapeOf(getLhs()).back()});
  if ((getBias() && getResidual()) || getGate() ||
      getActivation() != Activation::None)
    rule.block(inner);
  readAligned(rule, *this, 0).dims[inner - 1] = Access::parallel(inner);
  readAligned(rule, *this, 1).dims[inner - 2] = Access::parallel(inner);
  readEpilogue(rule, *this);
  if (getGate())
    readAligned(rule, *this, getNumOperands() - 1);
  return rule;
}

/// `value` in the element type of `op`, which a partial result may have
/// widened.
static Value widenFor(Operation *op, Value value) {
  Type element = elementOf(op->getResult(0));
  if (elementOf(value) == element)
    return value;
  OpBuilder builder(op);
  return GraphBuilder(builder, op->getLoc())
      .kernel(value,
              [&](GraphBuilder &b, Value x) { return b.cast(x, element); });
}

/// What a partial tile adds to: the tiles before it, or else `initial`, which
/// may be null.
static Value getStart(Operation *op, const Tile &tile, Value initial) {
  if (tile.accumulator)
    return tile.accumulator;
  return initial ? widenFor(op, initial) : initial;
}

/// Partial products add up through the residual. The first takes the bias,
/// which then becomes a residual too, as the sum may have a wider type.
void MatmulOp::adaptToTile(const Tile &tile) {
  if (!tile.isPartial)
    return;
  Value sum = getStart(*this, tile, getResidual());
  if (!sum && getBias()) {
    OpBuilder builder(*this);
    sum = GraphBuilder(builder, getLoc())
              .kernel(getBias(), [&](GraphBuilder &b, Value bias) {
                Value wide = b.cast(bias, elementOf(*this));
                return b.broadcast(b.expandTo(wide, rankOf(*this)),
                                   shapeOf(*this));
              });
  }
  getBiasMutable().clear();
  if (sum)
    getResidualMutable().assign(sum);
}

Rule ContractOp::getRule() {
  Rule rule = Rule::forResult(shapeOf(*this));
  Read rows{0};
  for (int64_t size : shapeOf(getLhs()).drop_back()) {
    rows.dims.push_back(Access::parallel(std::ssize(rule.loops)));
    rule.loops.push_back({size});
  }
  for (unsigned operand : {0, 1})
    rule.reads.emplace_back(Read{operand, rows.dims})
        .dims.push_back(Access::parallel(operand));
  if (getAccumulator())
    readAligned(rule, *this, 2);
  return rule;
}

void ContractOp::adaptToTile(const Tile &tile) {
  if (!tile.isPartial)
    return;
  if (Value sum = getStart(*this, tile, getAccumulator()))
    getAccumulatorMutable().assign(sum);
}

Rule AttentionOp::getRule() {
  int64_t feature = rankOf(*this) - 1, head = feature - 1, query = head - 1;
  ArrayRef<int64_t> key = shapeOf(getKey());
  Rule rule = Rule::forResult(shapeOf(*this));
  rule.block(feature);
  Access keyHeads = blockwise(rule, head, key[head], key[head]);
  for (unsigned operand : {0, 1, 2}) {
    Read &read = readAligned(rule, *this, operand);
    read.dims[feature] = Access::whole(shapeOf(getOperand(operand))[feature]);
    if (operand == 0)
      continue;
    read.dims[query] = Access::whole(key[query]);
    read.dims[head] = keyHeads;
  }
  // A bias has its heads before its queries.
  for (auto [index, bias] : llvm::enumerate(getBiases())) {
    Read &read = readAligned(rule, *this, 3 + index);
    if (shapeOf(bias)[query] != 1)
      read.dims[query] = Access::parallel(head);
    if (shapeOf(bias)[head] != 1)
      read.dims[head] = Access::parallel(query);
    read.dims.back() = Access::whole(shapeOf(bias).back());
  }
  return rule;
}

/// Each tile of causal queries is given all the keys, and told how many it
/// sees. So all have the same shapes, and share one loop body.
void AttentionOp::adaptToTile(const Tile &tile) {
  int64_t query = rankOf(*this) - 3;
  if (!getCausal() || tile.loops[query].size() == tile.rule.loops[query].extent)
    return;
  OpBuilder builder(*this);
  AffineExpr before = tile.origins.front().getResult(query) + getPast();
  AffineMap seeing = AffineMap::get(tile.chunks.size(), 0, before + 1);
  getSeeingMutable().assign(
      affine::AffineApplyOp::create(builder, getLoc(), seeing, tile.chunks));
}

/// Each tile has all the tokens of some key heads.
Rule AttentionGradientOp::getRule() {
  Rule rule = ruleBlockedAt(*this, 1);
  rule.block(3);
  for (Read &read : rule.reads) {
    ArrayRef<int64_t> shape = shapeOf(getOperand(read.operand));
    read.dims[2] = Access::whole(shape[2]);
    read.dims[3] = Access::whole(shape[3]);
    // A bias has its heads before its queries.
    int head = read.operand == 5 ? 1 : 2;
    if (shape[head] > 1)
      read.dims[head] = blockwise(rule, 2, rule.loops[2].extent, shape[head]);
  }
  return rule;
}

/// The updates are a reduction: each tile applies its own to the whole of
/// `dim`.
Rule ScatterOp::getRule() {
  Rule rule = ruleBlockedAt(*this, getDim());
  rule.loops.push_back({shapeOf(getUpdates())[getDim()]});
  for (Read &read : llvm::drop_begin(rule.reads))
    read.dims[getDim()] = Access::parallel(rule.resultRank);
  return rule;
}

void ScatterOp::adaptToTile(const Tile &tile) {
  if (!tile.isPartial)
    return;
  getInputMutable().assign(getStart(*this, tile, getInput()));
  getUpdatesMutable().assign(widenFor(*this, getUpdates()));
}

//===----------------------------------------------------------------------===//
// Kernels
//===----------------------------------------------------------------------===//

/// Composes the rules of the body, from the root back to the arguments. Only a
/// reduction keeps its granules: other ops are computed element by element.
Rule KernelOp::getRule() {
  assert(!getExtents() && "a tile cannot be tiled again");
  Rule rule = Rule::forResult(shapeOf(getRoot()));
  DenseMap<Value, SmallVector<Read, 1>> reads;
  ReduceOp reduce = getReduction();
  if (reduce) {
    rule = reduce.getRule();
    reads[reduce.getInput()].push_back(rule.reads.pop_back_val());
  } else {
    Read &identity = reads[getRoot()].emplace_back(Read{0});
    for (unsigned dim = 0; dim < rule.resultRank; ++dim)
      identity.dims.push_back(Access::parallel(dim));
  }

  for (Operation &op : llvm::reverse(getBody()->without_terminator())) {
    if (&op == reduce)
      continue;
    Rule inner = cast<RuleOpInterface>(op).getRule();
    for (const Read &outer : reads.lookup(op.getResult(0)))
      for (const Read &innerRead : inner.reads) {
        Read composed = outer.through(innerRead);
        composed.operand = 0;
        auto &known = reads[op.getOperand(innerRead.operand)];
        if (!llvm::is_contained(known, composed))
          known.push_back(composed);
      }
  }
  for (BlockArgument argument : getBody()->getArguments()) {
    for (const Read &read : reads[argument])
      rule.reads.push_back({argument.getArgNumber(), read.dims});
    // An input that is never read still needs some box.
    if (reads[argument].empty())
      rule.reads.push_back(
          {argument.getArgNumber(),
           llvm::map_to_vector<4>(shapeOf(argument), Access::whole)});
  }
  return rule;
}

void KernelOp::adaptToTile(const Tile &tile) {
  setExtents(ArrayRef<int64_t>(sizesOf(tile.loops)));
  setOriginsAttr(
      mlir::Builder(getContext()).getAffineMapArrayAttr(tile.origins));
  if (tile.accumulator)
    getAccumulatorMutable().assign(tile.accumulator);
  getChunksMutable().assign(tile.chunks);
}
