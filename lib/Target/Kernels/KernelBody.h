//===- KernelBody.h - The statements that compute one element of a kernel -===//

#ifndef AUTOCHUNK_LIB_TARGET_KERNELS_KERNELBODY_H
#define AUTOCHUNK_LIB_TARGET_KERNELS_KERNELBODY_H

#include "Parameters.h"
#include "Target/Schedule/ScheduleState.h"

#include "llvm/ADT/SetVector.h"

namespace autochunk {

/// The variable that tells the elements of a vector apart.
constexpr llvm::StringLiteral kLane = "lane";

/// A position in a whole tensor, whatever tile of it is at hand.
using Position = llvm::SmallVector<Index, 5>;

/// Memory that a kernel reads or writes. The element at a position lies at
/// `buffer + offset + position * strides`.
struct KernelMemory {
  int64_t buffer;
  mlir::Type element;
  Index offset;
  Shape strides;
};

/// Walks back from a value of a kernel's body, carrying the wanted position
/// through each op, and writes the code to compute that element. Where the
/// position involves `kLane`, it computes a vector of them.
class KernelBody {
public:
  /// A C++ expression that is free of side effects.
  struct Expression {
    std::string text;
    bool isVector = false;
  };

  KernelBody(llvm::ArrayRef<KernelMemory> inputs, int64_t lanes,
             ScheduleState &state);

  Expression compute(mlir::Value value, const Position &position);
  /// Returns what the member `out` must be set to.
  rt::Address store(const KernelMemory &memory, const Position &position,
                    const Expression &value);

  /// A bound on the indices that the code computes.
  int64_t getMagnitude() const { return magnitude; }
  /// The addresses that the code reads in the input of this number.
  llvm::ArrayRef<Index> getReads(size_t input) const { return reads[input]; }

  /// If it is set, it may give an input's element in place of a load.
  std::function<std::optional<Expression>(size_t input, const Position &)>
      intercept;
  Parameters parameters;
  /// The tables of constants, and then the statements.
  SourceWriter tables{2}, code{2};
  /// The functions that the code calls, to name the kernel by.
  llvm::SmallSetVector<llvm::StringRef, 4> functions;

private:
  struct Address {
    /// What is the same for all threads, and the rest.
    Index base, index;
    bool isAlignedVector;
  };

  Expression computeOp(mlir::Operation *op, const Position &position);
  Expression load(size_t input, const Position &position);
  std::optional<Expression> loadFromVector(const KernelMemory &memory,
                                           const Index &address);
  /// Whether `value` is an input, and has an aligned vector at this position.
  bool isLoadedAtOnce(mlir::Value value, const Position &position) const;
  /// A pointer to an input's element, or to that vector.
  std::string locate(size_t input, const Position &position);
  Expression emit(graph::ConstantOp op, const Position &position);
  Expression emit(graph::IotaOp op, const Position &position);
  Expression emit(graph::MapOp op, const Position &position);
  Expression emit(graph::CastOp op, const Position &position);
  Expression emit(graph::AssertOp op, const Position &position);
  Expression emit(graph::ReshapeOp op, const Position &position);
  Expression emit(graph::TransposeOp op, const Position &position);
  Expression emit(graph::BroadcastOp op, const Position &position);
  Expression emit(graph::SliceOp op, const Position &position);
  Expression emit(graph::ConcatOp op, const Position &position);
  Expression emit(graph::PadOp op, const Position &position);
  Expression emit(graph::GatherOp op, const Position &position);
  Expression emit(graph::ResizeOp op, const Position &position);
  Expression emit(graph::PoolOp op, const Position &position);

  Expression computeBroadcast(mlir::Value value, const Position &position);
  Expression computeEachLane(llvm::function_ref<Expression()> compute);
  /// Whether some lanes could find `index` below `bound` and others not.
  bool dividesLanes(const Index &index, int64_t bound) const;
  bool varies(const Index &index) const;
  /// A test that `index` lies in [begin, end), empty if it always does.
  std::string spellWithin(const Index &index, int64_t begin, int64_t end);
  std::string spell(const Index &index);
  std::string spellExtent(const llvm::Twine &role, int64_t extent);
  /// An attribute of `op`, in `f32` or `f64`, which may change with the sizes.
  std::string spellReal(mlir::Operation *op, llvm::StringRef role, double value,
                        mlir::Type type);

  Address getAddress(const KernelMemory &memory,
                     const Position &position) const;
  /// The arguments with which a check reports that `op` met `cause`.
  std::string addFault(mlir::Operation *op, std::string cause, bool isIndex);
  Expression bind(const Expression &value);
  Index bindIndex(const llvm::Twine &text, int64_t extent);
  /// Declares a variable that can hold `element` for the lanes of `position`.
  Expression declare(mlir::Type element, const Position &position,
                     llvm::StringRef initial);
  /// Runs `emitBody` in a block, whose values are forgotten after it.
  void inScope(llvm::function_ref<void()> emitBody);

  llvm::ArrayRef<KernelMemory> inputs;
  int64_t lanes;
  ScheduleState &state;

  /// Whether `kLane` is a variable of the code here, not the lanes of a vector.
  bool isInLane = false;
  std::map<std::pair<void *, std::string>, Expression> known;
  llvm::DenseMap<mlir::Operation *, std::string> tableNames;
  std::vector<llvm::SmallVector<Index, 1>> reads;
  int names = 0;
  int64_t magnitude = 0;
};

/// The position in `shape` that has the row-major number `flat`.
Position delinearize(const Index &flat, llvm::ArrayRef<int64_t> shape);

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TARGET_KERNELS_KERNELBODY_H
