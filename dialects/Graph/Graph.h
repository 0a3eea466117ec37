//===- Graph.h - The graph dialect ----------------------------------------===//

#ifndef AUTOCHUNK_GRAPH_GRAPH_H
#define AUTOCHUNK_GRAPH_GRAPH_H

#include "autochunk/Planning/Rule.h"
#include "autochunk/Runtime/Types.h"
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "llvm/Support/Error.h"

#include "Graph/GraphDialect.h.inc"
#include "Graph/GraphEnums.h.inc"

namespace autochunk::graph {

constexpr int64_t kFormatVersion = 1;
constexpr llvm::StringLiteral kVersionAttr = "graph.version";
constexpr llvm::StringLiteral kWeightsAttr = "graph.weights";
constexpr llvm::StringLiteral kNameAttr = "graph.name";
constexpr llvm::StringLiteral kGradientAttr = "graph.gradient";
constexpr llvm::StringLiteral kHostAttr = "graph.host";

constexpr int64_t kMaxRank = 16;
constexpr int64_t kMaxElements = int64_t{1} << 48;
/// Of a graph as it is imported, and of the brackets in its text.
constexpr int64_t kMaxOps = 200'000, kMaxNesting = 256;

/// Refuses what must not reach MLIR's parser: nesting that would overflow its
/// stack, and a newer format, whose ops it would take for mistakes.
llvm::Error checkText(llvm::StringRef text);
llvm::Error checkVersion(uint64_t version);

/// Registers this dialect and those that a model may hold beside it.
void registerDialects(mlir::DialectRegistry &registry);

/// The body of the module's `@main`, or null after an error.
mlir::Block *getMainBody(mlir::ModuleOp module);

/// What a result of a model is the gradient of.
enum class Gradient : uint8_t { None, OfInput, OfWeight };
Gradient getGradient(mlir::Block &body, unsigned result);
/// Whether `value` is an argument that brings the gradient of a result.
bool isGradientArgument(mlir::Value value);
bool isTrainingStep(mlir::Block &body);

/// Whether the argument, weight, transfer or `tensor.empty` that gives `value`
/// puts it on the host.
bool originatesOnHost(mlir::Value value);
bool isReturnedOnHost(mlir::Block &body, unsigned result);

/// Nothing if `element` is not in the runtime's table of types.
std::optional<rt::DType> findDType(mlir::Type element);
/// For the element of a model's tensor.
rt::DType getDType(mlir::Type element);
mlir::Type getElementType(mlir::MLIRContext *context, rt::DType type);

/// Whether a model may hold a tensor of this type.
bool isModelTensor(mlir::Type type);

/// The path of the model's module that `location` names, or "".
llvm::StringRef getModulePath(mlir::Location location);
/// The line of the model's source that it names, such as "unet.py:12", or "".
std::string getSourceLine(mlir::Location location);

inline mlir::RankedTensorType typeOf(mlir::Value value) {
  return mlir::cast<mlir::RankedTensorType>(value.getType());
}
inline llvm::ArrayRef<int64_t> shapeOf(mlir::Value value) {
  return typeOf(value).getShape();
}
inline mlir::Type elementOf(mlir::Value value) {
  return typeOf(value).getElementType();
}
inline int64_t rankOf(mlir::Value value) { return typeOf(value).getRank(); }
inline int64_t sizeOf(mlir::Value value) {
  return typeOf(value).getNumElements();
}
inline int64_t byteWidth(mlir::Type element) {
  return (element.getIntOrFloatBitWidth() + 7) / 8;
}
inline int64_t bytesOf(mlir::Value value) {
  return sizeOf(value) * byteWidth(elementOf(value));
}
inline bool isHalf(mlir::Type element) {
  return element.isF16() || element.isBF16();
}
/// The type in which arithmetic on `element` is done.
inline mlir::Type computeType(mlir::Type element) {
  return isHalf(element) ? mlir::Float32Type::get(element.getContext())
                         : element;
}

unsigned getArity(Function function);
bool isPredicate(Function function);
/// How many statistics `reducer` stacks, or 0 if it gives a plain value.
int64_t getNumStatistics(Reducer reducer);
Shape getReducedShape(Reducer reducer, llvm::ArrayRef<int64_t> shape,
                      llvm::ArrayRef<int64_t> dims);

/// Dimensions of two shapes, as ranges, that hold the same elements.
struct ReshapeGroup {
  Interval from, to;
};
/// The finest such groups. A dimension of size 1 begins none, and lies in one
/// only if it is between larger ones.
llvm::SmallVector<ReshapeGroup> getReshapeGroups(llvm::ArrayRef<int64_t> from,
                                                 llvm::ArrayRef<int64_t> to);

/// Where a tensor's elements lie in a buffer, counted in elements.
struct Layout {
  Shape strides;
  int64_t offset = 0;

  static Layout packed(llvm::ArrayRef<int64_t> shape);
};
/// The value that `value` is a view of, or else itself.
mlir::Value skipViews(mlir::Value value);
/// Where the result of a chain of `views`, the last first, lies in a packed
/// buffer of `shape`; or nothing if no strides describe that.
std::optional<Layout> getLayoutThrough(llvm::ArrayRef<mlir::Operation *> views,
                                       llvm::ArrayRef<int64_t> shape);
bool isPacked(llvm::ArrayRef<int64_t> shape, llvm::ArrayRef<int64_t> strides);

/// The part of an op's work that one iteration of a chunk loop does.
struct Tile {
  /// The op's rule, and the box of its loops in the first such iteration.
  const Rule &rule;
  Box loops;
  /// Maps from the loops' `chunks` indices to where the tile begins: in the
  /// op's loops, and then in each operand.
  llvm::SmallVector<mlir::AffineMap> origins;
  mlir::ValueRange chunks;
  /// Whether the tile covers only part of a reduction. If so, its result has
  /// the compute type and is merged with `accumulator`, if there is one.
  bool isPartial = false;
  mlir::Value accumulator;
};

/// See Library.h.
struct CallSite;
struct LibraryCall;

template <typename ConcreteType>
class Fusible : public mlir::OpTrait::TraitBase<ConcreteType, Fusible> {};

} // namespace autochunk::graph

#include "Graph/GraphInterfaces.h.inc"

#define GET_OP_CLASSES
#include "Graph/GraphOps.h.inc"

#endif // AUTOCHUNK_GRAPH_GRAPH_H
