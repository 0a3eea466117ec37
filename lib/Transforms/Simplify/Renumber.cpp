//===- Renumber.cpp - An op's attributes, for other dimensions ------------===//

#include "Rewrites.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

void autochunk::renumberDims(Operation *op, ArrayRef<int64_t> origins) {
  // For an attribute with a value for each dimension.
  auto spread = [&](ArrayRef<int64_t> values) {
    return llvm::map_to_vector(origins,
                               [&](int64_t old) { return values[old]; });
  };
  // For one that lists dimensions.
  auto rename = [&](ArrayRef<int64_t> dims) {
    Shape renamed;
    for (int64_t old : dims) {
      if (old < 0)
        renamed.push_back(old);
      for (int64_t dim : llvm::seq(std::ssize(origins)))
        if (origins[dim] == old)
          renamed.push_back(dim);
    }
    return renamed;
  };
  TypeSwitch<Operation *>(op)
      .Case<ConcatOp, ResizeOp, SoftmaxOp, ScanOp, ArgsortOp, ScatterOp>(
          [&](auto op) { op.setDim(rename(op.getDim()).front()); })
      .Case<ReduceOp, NormOp>([&](auto op) {
        Shape dims = rename(op.getDims());
        llvm::sort(dims);
        op.setDims(dims);
      })
      .Case([&](GatherOp op) {
        op.setDims(rename(op.getDims()));
        op.removeWindowsAttr();
      })
      .Case([&](TransposeOp op) {
        op.setPermutation(rename(op.getPermutation()));
      })
      .Case([&](SliceOp op) {
        op.setStarts(spread(op.getStarts()));
        op.setSteps(spread(op.getSteps()));
      })
      .Case([&](PadOp op) {
        op.setLow(spread(op.getLow()));
        op.setHigh(spread(op.getHigh()));
      })
      .Case([&](PoolOp op) {
        op.setWindow(spread(op.getWindow()));
        op.setStrides(spread(op.getStrides()));
        op.setDilations(spread(op.getDilations()));
        op.setLow(spread(op.getLow()));
      });
  if (auto norm = dyn_cast<NormOp>(op))
    if (std::optional<uint64_t> dim = norm.getGroupDim())
      norm.setGroupDim(rename(*dim).front());
}
