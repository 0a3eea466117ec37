//===- Distances.cpp - Lookups by the distance between two tokens ---------===//
//
//   table[bucket(j - i)]   =>   row = table[bucket(iota - (n - 1))]
//                               row[j - i + (n - 1)]
//
// A relative bias has n * m elements for each head, but only n + m - 1 values.
// From those, any part of it is made as fast as it is written.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

#include "Graph/Evaluator.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

static Shape getLongDims(Value value) {
  return llvm::filter_to_vector<5>(llvm::seq(rankOf(value)), [&](int64_t dim) {
    return shapeOf(value)[dim] != 1;
  });
}

/// The first of `positions`, if they count up along one dimension.
static std::optional<Number> getFirstPosition(Value positions) {
  constexpr int64_t kMaxPositions = 1 << 21;
  Evaluator evaluator(kMaxPositions);
  const Numbers *numbers = evaluator.evaluate(positions);
  if (!numbers || getLongDims(positions).size() != 1)
    return std::nullopt;
  auto skips = [](Number a, Number b) { return b != a + 1; };
  if (std::ranges::adjacent_find(*numbers, skips) != numbers->end())
    return std::nullopt;
  return numbers->front();
}

namespace {
/// Finds the rows of matrices whose element (i, j) depends on j - i alone. A
/// matrix may have more dimensions, of size 1.
class Diagonals {
public:
  Diagonals(int64_t rows, int64_t columns) : rows(rows), columns(columns) {}

  bool isConstantAlongThem(Value matrix) {
    constexpr size_t kMostOps = 256;
    if (sizeOf(matrix) == 1 || built.contains(matrix))
      return true;
    built[matrix] = {};
    Shape dims = getLongDims(matrix);
    Operation *op = matrix.getDefiningOp();
    if (built.size() > kMostOps || dims.size() != 2 ||
        shapeOf(matrix)[dims[0]] != rows ||
        shapeOf(matrix)[dims[1]] != columns ||
        !isa_and_nonnull<MapOp, CastOp, ReshapeOp>(op))
      return false;
    return matchDistance(op) || llvm::all_of(op->getOperands(), [&](Value x) {
             return isConstantAlongThem(x);
           });
  }

  /// An element for each diagonal, from the lowest.
  Value build(Value matrix, GraphBuilder &b) {
    if (sizeOf(matrix) == 1)
      return b.reshape(matrix, {});
    if (Value known = built.lookup(matrix))
      return known;
    return built[matrix] = build(matrix.getDefiningOp(), b);
  }

private:
  /// The element on diagonal `d` is `sign * d + offset`.
  struct Distance {
    double sign, offset;
  };

  std::optional<Distance> matchDistance(Operation *op) const {
    auto map = dyn_cast<MapOp>(op);
    if (!map || map.getFunction() != Function::Sub ||
        !elementOf(map).isSignlessInteger(64))
      return std::nullopt;
    Value left = map.getOperand(0), right = map.getOperand(1);
    std::optional<Number> a = getFirstPosition(left),
                          b = getFirstPosition(right);
    if (!a || !b || std::abs(*a - *b) > kMaxElements)
      return std::nullopt;
    double sign = getLongDims(left) > getLongDims(right) ? 1 : -1;
    return Distance{sign, static_cast<double>(*a - *b - sign * (rows - 1))};
  }

  Value build(Operation *op, GraphBuilder &b) {
    Type element = elementOf(op->getResult(0));
    Shape shape = {rows + columns - 1};
    if (std::optional<Distance> distance = matchDistance(op))
      return b.add(
          b.mul(b.iota(shape, 0, element), b.scalar(distance->sign, element)),
          b.scalar(distance->offset, element));
    auto inputs = llvm::map_to_vector(op->getOperands(),
                                      [&](Value x) { return build(x, b); });
    auto map = dyn_cast<MapOp>(op);
    return map ? b.create<MapOp>(shape, element, map.getFunction(), inputs)
               : b.cast(inputs.front(), element);
  }

  int64_t rows, columns;
  DenseMap<Value, Value> built;
};
} // namespace

static Value lookUpEachDistanceOnce(GatherOp op, GraphBuilder &b) {
  constexpr int64_t kLeastTokens = 64;
  if (op.getIndices().size() != 1)
    return {};
  Value indices = op.getIndices().front();
  Shape dims = getLongDims(indices);
  if (dims.size() != 2 || llvm::any_of(op.getDims(), [&](int64_t dim) {
        return llvm::is_contained(dims, dim);
      }))
    return {};
  int64_t rank = rankOf(op), rows = shapeOf(op)[dims[0]],
          columns = shapeOf(op)[dims[1]], count = rows + columns - 1;
  Diagonals diagonals(rows, columns);
  // Such a table may have a place for each distance already.
  int64_t entries = shapeOf(
      op.getInput())[llvm::find(op.getDims(), -1) - op.getDims().begin()];
  if (std::min(rows, columns) < kLeastTokens || entries == count ||
      rank == kMaxRank || !diagonals.isConstantAlongThem(indices))
    return {};

  // The distances get a last dimension, so that neighbours lie side by side.
  Shape shape(shapeOf(op));
  shape[dims[0]] = shape[dims[1]] = 1;
  shape.push_back(count);
  Value row =
      b.create<GatherOp>(shape, elementOf(op), op.getInput(),
                         b.expandTo(diagonals.build(indices, b), rank + 1),
                         op.getDims(), op.getClamped(), nullptr);

  Shape kept, followed;
  for (auto [dim, size] : llvm::enumerate(shape))
    if (size != 1) {
      kept.push_back(size);
      followed.push_back(static_cast<int64_t>(dim));
    }
  followed.back() = -1;
  auto positions = [&](int64_t dim) {
    Shape line(rank, 1);
    line[dim] = shapeOf(op)[dim];
    return b.iota(line, dim, b.builder.getI64Type());
  };
  Value last = b.scalar(static_cast<double>(rows - 1), b.builder.getI64Type());
  Value diagonal = b.add(b.sub(positions(dims[1]), positions(dims[0])), last);
  return b.create<GatherOp>(shapeOf(op), elementOf(op), b.reshape(row, kept),
                            diagonal, followed, /*clamped=*/true, nullptr);
}

void autochunk::addDistanceRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, lookUpEachDistanceOnce);
}
