//===- Masks.cpp - Masks that are functions of indices --------------------===//
//
// Models build their masks by comparing a row of positions with a column of
// positions. The mask is huge, but the positions are small and known, so they
// are evaluated here and the comparison is judged from them.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

#include "Graph/Evaluator.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

constexpr int64_t kMaxPositions = 1 << 21;

/// Only integers count: a kernel may round floats otherwise than at each op.
static const Numbers *getPositions(Evaluator &evaluator, Value value) {
  bool isFit = sizeOf(value) != 0 && isa<IntegerType>(elementOf(value));
  return isFit ? evaluator.evaluate(value) : nullptr;
}

static bool holds(MapOp comparison, Number a, Number b) {
  return applyFunction(comparison.getFunction(), {a, b},
                       elementOf(comparison)) == 1;
}

Value autochunk::foldComparison(MapOp op, GraphBuilder &b) {
  Function function = op.getFunction();
  if (!isPredicate(function) || op.getInputs().size() != 2)
    return {};
  Evaluator evaluator(kMaxPositions);
  const Numbers *lhs = getPositions(evaluator, op.getOperand(0));
  const Numbers *rhs = getPositions(evaluator, op.getOperand(1));
  if (!lhs || !rhs)
    return {};
  auto [leastLeft, mostLeft] = std::ranges::minmax(*lhs);
  auto [leastRight, mostRight] = std::ranges::minmax(*rhs);
  bool outcome = holds(op, leastLeft, mostRight);
  bool overlap = leastLeft <= mostRight && leastRight <= mostLeft;
  bool isDecided =
      function == Function::Eq || function == Function::Ne
          ? !overlap || (leastLeft == mostRight && mostLeft == leastRight)
          : outcome == holds(op, mostLeft, leastRight);
  if (!isDecided)
    return {};
  return b.broadcast(b.scalar(outcome, elementOf(op)), shapeOf(op));
}

std::optional<int64_t> autochunk::matchCausalMask(Value mask, bool isInverted) {
  auto keepsMatrix = [&](Operation *op) {
    Value source = op->getOperand(0);
    return rankOf(source) >= 2 &&
           shapeOf(source).take_back(2) == shapeOf(mask).take_back(2);
  };
  if (rankOf(mask) < 2)
    return std::nullopt;
  Operation *producer = mask.getDefiningOp();
  if (isa_and_nonnull<ReshapeOp, BroadcastOp>(producer) &&
      keepsMatrix(producer))
    return matchCausalMask(producer->getOperand(0), isInverted);
  auto compare = dyn_cast_or_null<MapOp>(producer);
  if (compare && compare.getFunction() == Function::Not)
    return matchCausalMask(compare.getOperand(0), !isInverted);
  if (!compare || compare.getFunction() < Function::Lt ||
      compare.getFunction() > Function::Ge)
    return std::nullopt;

  int64_t keys = shapeOf(mask).back(),
          queries = shapeOf(mask).drop_back().back();
  Value row = compare.getOperand(0), column = compare.getOperand(1);
  bool isSwapped = rankOf(row) == 0 || shapeOf(row).back() != keys;
  if (isSwapped)
    std::swap(row, column);
  if (rankOf(row) == 0 || rankOf(column) == 0 || shapeOf(row).back() != keys ||
      sizeOf(row) != keys || shapeOf(column).back() != 1 ||
      sizeOf(column) != queries ||
      shapeOf(column).drop_back().back() != queries)
    return std::nullopt;
  Evaluator evaluator(kMaxPositions);
  const Numbers *ofKey = getPositions(evaluator, row);
  const Numbers *ofQuery = getPositions(evaluator, column);
  if (!ofKey || !ofQuery || !llvm::is_sorted(*ofKey))
    return std::nullopt;

  // An ordering of sorted positions changes once at most along a row.
  auto sees = [&](int64_t query, int64_t key) {
    Number a = (*ofKey)[key], b = (*ofQuery)[query];
    return holds(compare, isSwapped ? b : a, isSwapped ? a : b) != isInverted;
  };
  int64_t past = 0;
  while (past + 1 < keys && sees(0, past + 1))
    ++past;
  bool isCausal = llvm::all_of(llvm::seq(queries), [&](int64_t query) {
    int64_t own = past + query;
    return sees(query, 0) && sees(query, std::min(own, keys - 1)) &&
           (own + 1 >= keys || !sees(query, own + 1));
  });
  return isCausal ? std::optional(past) : std::nullopt;
}
