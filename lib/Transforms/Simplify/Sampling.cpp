//===- Sampling.cpp - Resampling and grids, in the ops of kernels ---------===//
//
// Each of these reads a few taps around a position, and weighs them. Where it
// can, graph.resize does that, as its rule lets a tile read just a window.
// Otherwise the taps are gathered, and the sampled dimension is read whole.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

#include <cmath>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// The coefficient of graph.resize's cubic filter, and of the grids'.
constexpr double kUsualCoefficient = -0.75;

namespace {
/// A value with operators, so that formulas read as such.
struct Term : Value {
  Term(Value value, GraphBuilder &b) : Value(value), b(&b) {}

  Term lift(Value value) const { return {value, *b}; }
  Term lift(double number) const { return lift(b->scalarFor(number, *this)); }
  Term map(Function function, auto... others) const {
    return lift(b->map(function, {*this, lift(others)...}));
  }
  Term cast(Type element) const { return lift(b->cast(*this, element)); }
  /// This where `condition` holds, and elsewhere `other`.
  Term where(Value condition, auto other) const {
    return lift(b->map(Function::Select, {condition, *this, lift(other)}));
  }
  Term isWithin(double least, double most) const {
    return map(Function::Ge, least).map(Function::And, map(Function::Le, most));
  }
  /// The nearest index from 0 to `last`. NaN gives 0.
  Term toIndex(double last) const {
    return map(Function::Min, last)
        .where(*this > 0, 0)
        .cast(b->builder.getI64Type());
  }

  Term operator+(auto other) const { return map(Function::Add, other); }
  Term operator-(auto other) const { return map(Function::Sub, other); }
  Term operator*(auto other) const { return map(Function::Mul, other); }
  Term operator/(auto other) const { return map(Function::Div, other); }
  Term operator<(auto other) const { return map(Function::Lt, other); }
  Term operator>(auto other) const { return map(Function::Gt, other); }

  GraphBuilder *b;
};

/// A tap's weight, by its distance `d` from the position.
struct Filter {
  int64_t getRadius() const { return mode == Interpolation::Cubic ? 2 : 1; }

  /// For a distance up to 1.
  Term near(Term d) const {
    if (mode == Interpolation::Linear)
      return d.lift(1) - d;
    return (d * (a + 2) - (a + 3)) * d * d + 1;
  }
  Term nearSlope(Term d) const {
    if (mode == Interpolation::Linear)
      return d.lift(-1);
    return (d * (3 * (a + 2)) - 2 * (a + 3)) * d;
  }
  /// For the cubic filter, and a distance from 1 to 2.
  Term far(Term d) const { return (((d - 5) * d + 8) * d - 4) * a; }
  Term farSlope(Term d) const { return ((d * 3 - 10) * d + 8) * a; }

  Term weigh(Term d) const {
    if (mode == Interpolation::Linear)
      return near(d).map(Function::Max, 0);
    return near(d).where(d < 1, far(d).where(d < 2, 0));
  }

  Interpolation mode;
  double a = kUsualCoefficient;
};

//===----------------------------------------------------------------------===//
// One dimension
//===----------------------------------------------------------------------===//

/// Element `i` samples at `(i + before) * scale / divisor + after`, which then
/// rounds to an index.
struct Positions {
  explicit Positions(ResampleOp op)
      : op(op), before(op.getBefore().convertToDouble()),
        scale(op.getScale().convertToDouble()),
        divisor(op.getDivisor().convertToDouble()),
        after(op.getAfter().convertToDouble()), rounding(op.getRounding()),
        isF64(elementOf(op).isF64()), roundsToF32(isF64) {}

  /// What graph.resize can do: no division, and the floor of `shift` more.
  Positions simplify(double shift = 0) const {
    Positions simple = *this;
    simple.scale /= std::exchange(simple.divisor, 1);
    simple.after += shift;
    simple.rounding = Rounding::Floor;
    simple.roundsToF32 = false;
    return simple;
  }

  /// A position rounds up if its fraction is above this.
  double getThreshold() const {
    constexpr double kThresholds[] = {1, 0, 0.5 + 1e-6, 0.5 - 1e-6};
    return kThresholds[static_cast<int>(rounding)];
  }

  template <typename Real>
  Real getPosition(int64_t i) const {
    Real scaled = (Real(i) + Real(before)) * Real(scale);
    return (scaled / Real(divisor)) + Real(after);
  }
  double getIndex(int64_t i) const {
    double position = isF64 ? getPosition<double>(i) : getPosition<float>(i);
    if (roundsToF32)
      position = static_cast<float>(position);
    double whole = std::floor(position);
    return whole + (position - whole > getThreshold());
  }

  /// The positions as a tensor of this rank, along the sampled dimension.
  Term buildPositions(int64_t rank, GraphBuilder &b) const {
    Shape shape(rank, 1);
    shape[op.getDim()] = shapeOf(op)[op.getDim()];
    Type real = isF64 ? b.builder.getF64Type() : b.builder.getF32Type();
    Term i(b.iota(shape, op.getDim(), real), b);
    return (i + before) * scale / divisor + after;
  }
  Term buildIndices(GraphBuilder &b) const {
    Term position = buildPositions(rankOf(op), b);
    if (roundsToF32)
      position = position.cast(b.builder.getF32Type());
    Term whole = position.map(Function::Floor);
    return (whole + 1)
        .where(position - whole > getThreshold(), whole)
        .cast(b.builder.getF64Type());
  }

  /// For simplified positions.
  Term resize(GraphBuilder &b) const {
    return {b.create<ResizeOp>(shapeOf(op), elementOf(op),
                               op.getInterpolation(), op.getInput(),
                               op.getDim(), APFloat(scale), APFloat(before),
                               APFloat(after)),
            b};
  }

  mutable ResampleOp op;
  double before, scale, divisor, after;
  Rounding rounding;
  bool isF64, roundsToF32;
};
} // namespace

/// Reads the input at `indices`, which have the result's dimensions, and after
/// the sampled one perhaps another for the taps.
static Value gatherAlong(ResampleOp op, Term indices, GraphBuilder &b) {
  auto dim = static_cast<int64_t>(op.getDim());
  int64_t added = rankOf(indices) - rankOf(op);
  Shape shape(shapeOf(op)), dims;
  if (added)
    shape.insert(shape.begin() + dim + 1, shapeOf(indices)[dim + 1]);
  for (int64_t from = 0; from < rankOf(op); ++from)
    dims.push_back(from > dim ? from + added : from);
  dims[dim] = -1;
  Value clamped =
      indices.toIndex(static_cast<double>(shapeOf(op.getInput())[dim] - 1));
  return b.create<GatherOp>(shape, elementOf(op), op.getInput(),
                            ValueRange(clamped), dims, /*clamped=*/true,
                            /*windows=*/nullptr);
}

/// The arithmetic of graph.resize may pick other elements at ties, so each way
/// to use it is tried on all of them.
static Value sampleNearest(ResampleOp op, GraphBuilder &b) {
  Positions wanted(op), plain = wanted.simplify();
  auto elements = llvm::seq(shapeOf(op)[op.getDim()]);
  auto isAmong = [&](const Positions &one, const Positions &other) {
    return plain.scale >= 0 && llvm::all_of(elements, [&](int64_t i) {
             double index = wanted.getIndex(i);
             return index == one.getIndex(i) || index == other.getIndex(i);
           });
  };
  if (isAmong(plain, plain))
    return plain.resize(b);

  // Shift the positions as far from whole numbers as they go.
  double least = INFINITY, most = -INFINITY;
  for (int64_t i : elements) {
    double gap = wanted.getIndex(i) - plain.getPosition<double>(i);
    least = std::min(least, gap);
    most = std::max(most, gap);
  }
  double shift = (least + most + 1) / 2;
  if (Positions shifted = wanted.simplify(shift); isAmong(shifted, shifted))
    return shifted.resize(b);

  // Ties that fall either way choose between two neighbours.
  Term indices = wanted.buildIndices(b);
  Positions low = wanted.simplify(shift - 0.5),
            high = wanted.simplify(shift + 0.5);
  if (!isAmong(low, high))
    return gatherAlong(op, indices, b);
  Term isLow = indices.map(Function::Eq, low.buildIndices(b));
  Term lower = low.resize(b);
  return lower.where(isLow, high.resize(b));
}

static Value lowerResample(ResampleOp op, GraphBuilder &b) {
  if (op.getInterpolation() == Interpolation::Nearest)
    return sampleNearest(op, b);
  Filter filter{op.getInterpolation(), op.getCoefficient().convertToDouble()};
  double stretch = op.getStretch().convertToDouble();
  Positions positions(op);
  // Of two taps, the one inside has all the weight either way.
  bool isUsual = filter.mode == Interpolation::Linear ||
                 (filter.a == kUsualCoefficient && !op.getExcludeOutside());
  if (Positions plain = positions.simplify();
      isUsual && stretch == 1 && plain.scale >= 0)
    return plain.resize(b);

  auto dim = static_cast<int64_t>(op.getDim());
  double reach = std::ceil(static_cast<double>(filter.getRadius()) * stretch);
  Term position = positions.buildPositions(rankOf(op) + 1, b);
  Shape row(rankOf(position), 1);
  row[dim + 1] = std::llround(2 * reach);
  Term taps = position.map(Function::Floor) - (reach - 1);
  taps = taps + b.iota(row, dim + 1, elementOf(position));
  Term weights = filter.weigh((taps - position).map(Function::Abs) / stretch);
  if (op.getExcludeOutside()) {
    auto last = static_cast<double>(shapeOf(op.getInput())[dim] - 1);
    weights = weights.where(taps.isWithin(0, last), 0);
  }
  weights = weights / b.reduce(Reducer::Sum, weights, dim + 1);
  Term samples = taps.lift(gatherAlong(op, taps, b)).cast(elementOf(weights));
  // A tap of no weight is not read, lest an infinity there give NaN.
  Term terms = (samples * weights).where(weights.map(Function::Ne, 0), 0);
  Value sum = b.reduce(Reducer::Sum, terms, dim + 1);
  return b.cast(b.reshape(sum, shapeOf(op)), elementOf(op));
}

//===----------------------------------------------------------------------===//
// Grids
//===----------------------------------------------------------------------===//

namespace {
/// One of the elements that each point reads along one dimension.
struct Tap {
  Term index, weight;
  /// Null if it always is.
  Value isInside;

  Term weigh(Term value) const {
    return isInside ? value.where(isInside, 0) * weight : value * weight;
  }
};
using Taps = SmallVector<Tap, 4>;

/// A position, and its derivative by the grid's coordinate.
struct Coordinate {
  Term at, slope;
};
} // namespace

/// Moves positions into the image, whose `edge` lies that far past the centres
/// of its outermost elements.
static Coordinate pad(Coordinate it, PadMode mode, double last, double edge) {
  if (mode == PadMode::Constant)
    return it;
  auto [at, slope] = it;
  if (double span = last + (2 * edge); mode == PadMode::Reflect && span > 0) {
    Term offset = at + edge;
    Term phase = offset.map(Function::Abs).map(Function::Rem, 2 * span);
    Term isForward = phase < span;
    at = phase.where(isForward, phase.lift(2 * span) - phase) - edge;
    slope =
        (slope * -1).where((offset < 0).map(Function::Eq, isForward), slope);
  }
  return {at.map(Function::Max, 0).map(Function::Min, last),
          slope.where((at > 0).map(Function::And, at < last), 0)};
}

/// The taps along the spatial dimension `dim`, as `[batch, 1, points...]`. With
/// `isSlope`, their weights are the derivatives by that coordinate.
template <typename OpT>
static Taps getTaps(OpT op, Value image, int64_t dim, bool isSlope,
                    GraphBuilder &b) {
  Shape shape(shapeOf(op.getGrid()).drop_back());
  shape.insert(shape.begin() + 1, 1);
  Value coordinate = b.narrow(op.getGrid(), rankOf(op.getGrid()) - 1,
                              rankOf(image) - 1 - dim, 1);
  Type real = computeType(elementOf(op));
  Term grid = Term(b.reshape(coordinate, shape), b).cast(real);

  auto last = static_cast<double>(shapeOf(image)[dim] - 1);
  double edge = op.getAlignCorners() ? 0 : 0.5, factor = (last / 2) + edge;
  Coordinate position{(grid + 1) * factor - edge, grid.lift(factor)};
  Filter filter{op.getInterpolation()};
  bool padsEachTap = filter.mode == Interpolation::Cubic;
  if (!padsEachTap)
    position = pad(position, op.getPadding(), last, edge);

  Taps taps;
  auto addTap = [&](Term at, Term weight) {
    if (padsEachTap)
      at = pad({at, position.slope}, op.getPadding(), last, edge).at;
    bool hasZeros = op.getPadding() == PadMode::Constant;
    taps.push_back({at.toIndex(last), weight,
                    hasZeros ? Value(at.isWithin(0, last)) : Value()});
  };
  if (filter.mode == Interpolation::Nearest) {
    addTap(position.at.map(Function::Round), grid.lift(isSlope ? 0 : 1));
    return taps;
  }
  Term whole = position.at.map(Function::Floor), fraction = position.at - whole;
  for (int64_t tap = 1 - filter.getRadius(); tap <= filter.getRadius(); ++tap) {
    auto offset = static_cast<double>(tap);
    Term d = tap > 0 ? grid.lift(offset) - fraction : fraction - offset;
    bool isNear = tap == 0 || tap == 1;
    if (isSlope)
      addTap(whole + offset,
             (isNear ? filter.nearSlope(d) : filter.farSlope(d)) *
                 (tap > 0 ? -1 : 1) * position.slope);
    else
      addTap(whole + offset, isNear ? filter.near(d) : filter.far(d));
  }
  return taps;
}

/// Sums over the taps of the dimensions after those of `indices`.
static Term sumTaps(GridSampleOp op, ArrayRef<Taps> taps,
                    SmallVector<Value> indices, GraphBuilder &b) {
  if (indices.size() == taps.size()) {
    Shape dims = {0, 1};
    dims.append(indices.size(), -1);
    Value samples =
        b.create<GatherOp>(shapeOf(op), elementOf(op), op.getInput(), indices,
                           dims, /*clamped=*/true, /*windows=*/nullptr);
    return Term(samples, b).cast(computeType(elementOf(op)));
  }
  Value sum;
  for (const Tap &tap : taps[indices.size()]) {
    indices.push_back(tap.index);
    Term term = tap.weigh(sumTaps(op, taps, indices, b));
    indices.pop_back();
    sum = sum ? b.add(sum, term) : term;
  }
  return {sum, b};
}

static Value lowerGridSample(GridSampleOp op, GraphBuilder &b) {
  SmallVector<Taps> taps;
  int64_t rank = rankOf(op.getInput());
  for (int64_t dim = 2; dim < rank; ++dim)
    taps.push_back(
        getTaps(op, op.getInput(), dim, op.getSlope() == rank - 1 - dim, b));
  return sumTaps(op, taps, {}, b).cast(elementOf(op));
}

/// Scatters once for each tap, into an image with one spatial dimension.
static Value lowerGridSpread(GridSpreadOp op, GraphBuilder &b) {
  struct Share {
    Term index, values;
  };
  Type real = computeType(elementOf(op));
  SmallVector<Share> shares = {{Term(b.scalar(0, b.builder.getI64Type()), b),
                                Term(op.getInput(), b).cast(real)}};
  for (int64_t dim = 2; dim < rankOf(op); ++dim) {
    Taps taps = getTaps(op, op, dim, /*isSlope=*/false, b);
    for (const Share &share : std::exchange(shares, {}))
      for (const Tap &tap : taps)
        shares.push_back(
            {share.index * static_cast<double>(shapeOf(op)[dim]) + tap.index,
             tap.weigh(share.values)});
  }
  auto flatten = [&](Value value, ArrayRef<int64_t> shape) {
    return b.reshape(
        b.broadcast(value, shape),
        {shape[0], shape[1], llvm::product_of(shape.drop_front(2))});
  };
  Value image = flatten(b.scalar(0, real), shapeOf(op));
  for (auto [index, values] : shares) {
    Value indices = flatten(index, shapeOf(values));
    image = b.create<ScatterOp>(shapeOf(image), real, Combiner::Sum, image,
                                indices, flatten(values, shapeOf(values)), 2);
  }
  return b.cast(b.reshape(image, shapeOf(op)), elementOf(op));
}

void autochunk::addSamplingRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, lowerResample);
  addRewrite(patterns, lowerGridSample);
  addRewrite(patterns, lowerGridSpread);
}
