//===- KernelBody.h - The statements that compute one element of a kernel -===//

#ifndef AUTOCHUNK_TARGET_KERNELBODY_H
#define AUTOCHUNK_TARGET_KERNELBODY_H

#include "Index.h"
#include "Source.h"

#include "llvm/ADT/SetVector.h"

namespace autochunk {

/// The variable that tells the elements of a vector apart.
constexpr llvm::StringLiteral kLane = "lane";

/// A position in a whole tensor, whatever tile of it is at hand.
using Position = llvm::SmallVector<Index, 5>;

/// Memory that a kernel reads or writes. The element at a position lies at
/// `buffer + offset + position * strides`.
struct KernelMemory {
  std::string buffer;
  mlir::Type element;
  Index offset;
  Shape strides;
};

/// A member of the kernel's struct, and what the launch sets it to.
struct KernelParameter {
  std::string type, name, argument;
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

  /// `chunks` names the loop variables that may occur in positions and offsets.
  KernelBody(llvm::ArrayRef<KernelMemory> inputs,
             llvm::ArrayRef<std::string> chunks, int64_t lanes,
             Definitions &definitions);

  Expression compute(mlir::Value value, const Position &position);
  void store(const KernelMemory &memory, const Position &position,
             const Expression &value);

  llvm::ArrayRef<KernelParameter> getParameters() const { return parameters; }
  /// A bound on the indices that the code computes.
  int64_t getMagnitude() const { return magnitude; }
  /// The addresses that the code reads in the input of this number.
  llvm::ArrayRef<Index> getReads(size_t input) const { return reads[input]; }
  bool checksIndices() const { return usesFault; }

  SourceWriter code{2};

private:
  struct Address {
    std::string pointer;
    Index index;
    bool isAlignedVector;
  };

  Expression computeOp(mlir::Operation *op, const Position &position);
  Expression load(size_t input, const Position &position);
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

  Address getAddress(const KernelMemory &memory, const Position &position,
                     bool isWritten);
  std::string addParameter(llvm::StringRef type, llvm::StringRef name,
                           llvm::StringRef argument);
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
  llvm::ArrayRef<std::string> chunks;
  int64_t lanes;
  Definitions &definitions;

  /// Whether `kLane` is a variable of the code here, not the lanes of a vector.
  bool isInLane = false;
  std::map<std::pair<void *, std::string>, Expression> known;
  llvm::SmallVector<KernelParameter> parameters;
  std::vector<llvm::SmallVector<Index, 1>> reads;
  int names = 0;
  int64_t magnitude = 0;
  bool usesFault = false;
};

/// The position in `shape` that has the row-major number `flat`.
Position delinearize(const Index &flat, llvm::ArrayRef<int64_t> shape);

} // namespace autochunk

#endif // AUTOCHUNK_TARGET_KERNELBODY_H
