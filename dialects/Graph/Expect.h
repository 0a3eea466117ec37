//===- Expect.h - What the verifiers share --------------------------------===//

#ifndef AUTOCHUNK_GRAPH_EXPECT_H
#define AUTOCHUNK_GRAPH_EXPECT_H

#include "Graph/Builder.h"

namespace autochunk::graph {

/// Bounds the integers in attributes, so that geometry on them cannot overflow.
constexpr int64_t kMaxOffset = kMaxElements;
constexpr int64_t kMaxFactor = int64_t{1} << 24;

inline mlir::LogicalResult expectType(mlir::Operation *op, llvm::StringRef what,
                                      mlir::Value value,
                                      llvm::ArrayRef<int64_t> shape,
                                      mlir::Type element) {
  if (shapeOf(value) == shape && elementOf(value) == element)
    return mlir::success();
  mlir::InFlightDiagnostic error = op->emitOpError("expects its ") << what;
  return error << " to have the shape [" << shape << "] and elements of "
               << element << ", but it is " << value.getType();
}

inline mlir::LogicalResult expectResult(mlir::Operation *op,
                                        llvm::ArrayRef<int64_t> shape,
                                        mlir::Type element = {}) {
  mlir::Value result = op->getResult(0);
  return expectType(op, "result", result, shape,
                    element ? element : elementOf(result));
}

inline mlir::LogicalResult expectDim(mlir::Operation *op, int64_t dim,
                                     mlir::Value value) {
  if (dim >= 0 && dim < rankOf(value))
    return mlir::success();
  return op->emitOpError("names dimension ")
         << dim << " of a tensor of rank " << rankOf(value);
}

inline mlir::LogicalResult expectDims(mlir::Operation *op,
                                      llvm::ArrayRef<int64_t> dims,
                                      mlir::Value value) {
  for (auto [index, dim] : llvm::enumerate(dims)) {
    if (mlir::failed(expectDim(op, dim, value)))
      return mlir::failure();
    if (index > 0 && dim <= dims[index - 1])
      return op->emitOpError("expects its dims in ascending order");
  }
  return mlir::success();
}

inline mlir::LogicalResult expectBroadcast(mlir::Operation *op,
                                           mlir::Value value,
                                           llvm::ArrayRef<int64_t> shape) {
  llvm::ArrayRef<int64_t> from = shapeOf(value);
  if (from.empty() ||
      (from.size() == shape.size() &&
       llvm::all_of_zip(from, shape, [](int64_t size, int64_t wanted) {
         return size == 1 || size == wanted;
       })))
    return mlir::success();
  return op->emitOpError("cannot broadcast ")
         << value.getType() << " to [" << shape << "]";
}

} // namespace autochunk::graph

#endif // AUTOCHUNK_GRAPH_EXPECT_H
