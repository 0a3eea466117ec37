//===- Evaluator.h - Values that are known at compile time ----------------===//

#ifndef AUTOCHUNK_GRAPH_EVALUATOR_H
#define AUTOCHUNK_GRAPH_EVALUATOR_H

#include "Graph/Graph.h"

#include <limits>
#include <map>
#include <vector>

namespace autochunk::graph {

/// Holds any element of any type exactly.
using Number = long double;
static_assert(std::numeric_limits<Number>::digits >= 64);
/// A tensor's elements, in row-major order.
using Numbers = std::vector<Number>;

/// The number of the float type `element` that is nearest to `number`.
llvm::APFloat roundTo(mlir::Type element, Number number);
/// Applies `function` without rounding, if it is among those that models use on
/// sizes and positions. `element` is the result's type.
std::optional<Number> applyFunction(Function function,
                                    llvm::ArrayRef<Number> arguments,
                                    mlir::Type element);

/// Evaluates the tensors that depend on no input or weight, each once. What
/// would overflow an integer or fail the call is left to run time. The ops that
/// it has seen must not be changed or erased.
class Evaluator {
public:
  /// Larger tensors are not evaluated.
  explicit Evaluator(int64_t maxElements) : maxElements(maxElements) {}

  /// The elements, or null if they cannot be known.
  const Numbers *evaluate(mlir::Value value);
  /// States the elements of an op's result, such as a weight's.
  void define(mlir::Value value, Numbers numbers) {
    known[value.getDefiningOp()] = std::move(numbers);
  }

private:
  int64_t maxElements;
  int depth = 0;
  std::map<mlir::Operation *, std::optional<Numbers>> known;
};

} // namespace autochunk::graph

#endif // AUTOCHUNK_GRAPH_EVALUATOR_H
