//===- KernelTile.h - What all the ways to launch a kernel share ----------===//

#ifndef AUTOCHUNK_LIB_TARGET_KERNELS_KERNELTILE_H
#define AUTOCHUNK_LIB_TARGET_KERNELS_KERNELTILE_H

#include "KernelBody.h"

namespace autochunk {

/// The part of a kernel's loops that one step runs, and where its inputs lie.
struct KernelTile {
  static mlir::FailureOr<KernelTile> of(graph::KernelOp kernel,
                                        ScheduleState &state);

  KernelMemory getMemory(mlir::Value value, const Position &origin);
  /// For a run of `count` elements.
  int64_t chooseLanes(int64_t count);

  /// Of a reduction: the extents of its outputs, and those that it runs along.
  llvm::ArrayRef<int64_t> getKept();
  llvm::ArrayRef<int64_t> getReduced();
  /// Its term `r` for the output at `position`.
  KernelBody::Expression computeTerm(KernelBody &body, Position position,
                                     int64_t lanes);
  std::string spellReducer();

  graph::KernelOp kernel;
  ScheduleState &state;
  /// The loops are the result's dimensions, and then any reductions.
  Shape extents;
  Position origin = {};
  llvm::SmallVector<KernelMemory> inputs = {};

private:
  mlir::FailureOr<Position> getOrigin(unsigned number, size_t rank);
};

/// The row-major number of an element, given the variable that counts vectors.
Index countElements(llvm::StringRef variable, int64_t count, int64_t lanes);

/// The members of the function object, of which `first` comes before the
/// parameters.
std::string spellMembers(const KernelBody &body, int64_t lanes, int64_t count,
                         llvm::StringRef first, llvm::StringRef signature);
/// The last of them, which runs the body.
std::string spellFunction(const KernelBody &body, llvm::StringRef signature);
/// What a profiler will call the kernel, such as autochunk_map_sub_mul_silu.
std::string getSymbol(llvm::StringRef kind, const KernelBody &body);
void appendArguments(const KernelBody &body, rt::Launch &launch);

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TARGET_KERNELS_KERNELTILE_H
