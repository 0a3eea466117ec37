//===- Library.h - Library ops in the runtime's terms ---------------------===//

#ifndef AUTOCHUNK_GRAPH_LIBRARY_H
#define AUTOCHUNK_GRAPH_LIBRARY_H

#include "Graph/Graph.h"
#include "autochunk/Runtime/Problems.h"

namespace autochunk::graph {

/// The stride of these dimensions as one, if they lie so.
std::optional<int64_t> getMergedStride(llvm::ArrayRef<int64_t> shape,
                                       llvm::ArrayRef<int64_t> strides);

/// Whether the last two dimensions lie as the libraries want a matrix to.
bool areMatrices(llvm::ArrayRef<int64_t> shape,
                 llvm::ArrayRef<int64_t> strides);

/// One tile of a library op.
struct CallSite {
  const Rule &rule;
  llvm::ArrayRef<Interval> loops;
  bool convTF32, matmulTF32;
  /// Those of each operand that is a tensor, and then of the result. There are
  /// none until buffers have their places.
  llvm::ArrayRef<Shape> strides = {};
};

struct LibraryCall {
  /// Any step but a kernel must be a LibraryOpInterface.
  static LibraryCall of(mlir::Operation *step, const CallSite &site);

  rt::Problem problem;
  /// What it reads, in the order of the problem's Operands. An absent one is
  /// null, or left off the end. They begin as the op's own operands.
  llvm::SmallVector<mlir::Value> operands;
  /// The fields of the problem that an index of the loops around gives.
  llvm::SmallVector<std::pair<llvm::StringRef, mlir::Value>, 1> bindings = {};
};

} // namespace autochunk::graph

#endif // AUTOCHUNK_GRAPH_LIBRARY_H
