//===- Tensor.h - NumPy's vocabulary, for building graphs -----------------===//
//
// Converters compute with Tensors, and each operation appends graph ops. Unlike
// GraphBuilder, these functions trust nothing: an axis may count from the end,
// and whatever does not fit is refused.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_IMPORT_TENSOR_H
#define AUTOCHUNK_IMPORT_TENSOR_H

#include "Graph/Builder.h"
#include "Refusal.h"
#include "Storage.h"

namespace autochunk::importer {

using graph::Combiner;
using graph::Function;
using graph::Interpolation;
using graph::PadMode;
using graph::Reducer;

class Graph;
struct Operand;

class Tensor : public mlir::Value {
public:
  Tensor() = default;
  Tensor(Graph &graph, mlir::Value value) : Value(value), owner(&graph) {}

  Graph &graph() const { return *owner; }
  DType type() const;
  Ints shape() const { return graph::shapeOf(*this); }
  int64_t rank() const { return std::ssize(shape()); }
  int64_t size() const { return graph::sizeOf(*this); }
  int64_t dim(int64_t index) const { return shape()[axis(index)]; }
  /// The axis, counted from the front.
  int64_t axis(int64_t index) const;
  /// Distinct axes, counted from the front and sorted.
  Shape axes(Ints indices) const;
  /// This tensor, if it has that rank.
  Tensor withRank(int64_t expected) const;

  /// The elements, which must be known at import.
  llvm::ArrayRef<Number> toNumbers() const;
  Number toNumber() const;
  Shape toInts() const;
  int64_t toInt() const { return reshape({}).toInts().front(); }
  /// Whether this is one element that is known to equal `number`.
  bool isConstant(Number number) const;

  /// A rank-0 constant of this tensor's type.
  Tensor scalar(Number number) const;
  /// Each element's index along the axis. The other axes have size 1.
  Tensor positions(int64_t index) const;

  Tensor map(Function function) const;
  Tensor cast(DType to) const;
  /// Casts half types to f32.
  Tensor widen() const;
  /// Also casts integers to f64.
  Tensor toFloat() const;

  /// One size may be -1.
  Tensor reshape(Ints sizes) const;
  /// Makes one axis of those from `begin` up to `end`, which may be none.
  Tensor merge(int64_t begin, int64_t end) const;
  Tensor split(int64_t index, Ints sizes) const;
  Tensor squeeze(Ints indices) const;
  Tensor unsqueeze(Ints indices) const;
  /// Adds axes of size 1, so that the first lies at `index` of `newRank` axes.
  Tensor along(int64_t index, int64_t newRank) const;
  Tensor transpose(Ints order) const;
  Tensor moveAxis(int64_t from, int64_t to) const;
  Tensor broadcast(Ints sizes) const;
  /// Inserts an axis along which the tensor repeats.
  Tensor repeat(int64_t index, int64_t count) const;
  Tensor slice(int64_t index, int64_t start, int64_t count,
               int64_t step = 1) const;
  /// The slice at one position, without that axis.
  Tensor at(int64_t index, int64_t position) const;
  Tensor flip(int64_t index) const;
  /// Negative padding removes elements.
  Tensor pad(int64_t index, int64_t low, int64_t high, Operand value) const;
  Tensor pad(PadMode mode, int64_t index, int64_t low, int64_t high,
             Tensor value) const;

  /// As graph.gather, with a result of the shape `sizes`.
  Tensor gather(llvm::ArrayRef<Tensor> indices, Ints dims, Ints sizes) const;
  Tensor take(int64_t index, Tensor indices) const;
  Tensor takeAlong(int64_t index, Tensor indices) const;
  /// Makes a call fail unless these are indices into `extent` elements, counted
  /// from either end.
  void checkIndices(int64_t extent) const;
  /// Skips the indices that are out of range.
  Tensor scatter(Combiner combiner, int64_t index, Tensor indices,
                 Tensor updates) const;

  /// Keeps the axes, with size 1.
  Tensor reduce(Reducer reducer, Ints indices) const;
  Tensor sum(Ints indices) const { return reduce(Reducer::Sum, indices); }
  Tensor scan(Combiner combiner, int64_t index) const;
  Tensor argsort(int64_t index, bool descending) const;
  Tensor softmax(int64_t index, bool log = false) const;

private:
  Graph *owner = nullptr;
};

/// The function being built. It verifies each new op, and evaluates those on
/// small constants, which is how shape computations become static shapes.
class Graph {
public:
  /// Larger tensors are not evaluated.
  static constexpr int64_t kMaxKnownElements = 1024;

  explicit Graph(mlir::MLIRContext &context);

  mlir::MLIRContext *context() const { return ops.getContext(); }
  mlir::Type getElementType(DType type) const;
  /// The location of new ops.
  mlir::Location &location() { return builder.location; }
  mlir::Location locate(llvm::StringRef name) {
    return mlir::NameLoc::get(ops.getStringAttr(toUtf8(name)));
  }

  Tensor input(llvm::StringRef name, DType type, Ints shape);
  /// A constant if the tensor is likely to describe a shape, or else a weight.
  Tensor load(llvm::StringRef name, const rt::TensorView &stored);
  /// Integers saturate.
  Tensor constant(DType type, Ints shape, std::vector<Number> numbers);
  Tensor scalar(DType type, Number number) {
    return constant(type, {}, {number});
  }
  Tensor list(Ints values);
  Tensor iota(int64_t count);
  Tensor positions(Ints shape, int64_t axis);

  /// Creates any op, given its result and its ODS arguments.
  template <typename OpT, typename... Arguments>
  Tensor create(Ints shape, DType type, Arguments &&...arguments) {
    checkShape(shape);
    return adopt(builder.create<OpT>(shape, getElementType(type),
                                     std::forward<Arguments>(arguments)...));
  }

  /// The elements of `value`, if they are known.
  const graph::Numbers *find(mlir::Value value) {
    return evaluator.evaluate(value);
  }
  /// Refuses, and names the inputs for whose sake `value` is not known.
  [[noreturn]] void refuseUnknown(mlir::Value value) const;

  using Outputs = llvm::ArrayRef<std::pair<std::string, Tensor>>;
  /// Gives the module, less the ops and weights that no output needs.
  std::pair<mlir::OwningOpRef<mlir::ModuleOp>, rt::NamedTensors>
  finish(Outputs outputs);

private:
  static void checkShape(Ints shape);
  Tensor adopt(mlir::Value value);

  std::unique_ptr<mlir::Block> body;
  mlir::OpBuilder ops;
  graph::GraphBuilder builder;
  int64_t numOps = 0;
  llvm::SmallVector<std::string> inputNames;
  rt::NamedTensors weights;
  graph::Evaluator evaluator{kMaxKnownElements};
};

/// A tensor, or a number that takes the type of the other operand.
struct Operand {
  Operand(Tensor tensor) : tensor(tensor) {}
  template <typename T>
    requires std::is_arithmetic_v<T>
  Operand(T number) : number(static_cast<Number>(number)) {}

  Tensor like(Tensor peer) const {
    return tensor ? tensor : peer.scalar(number);
  }

  Tensor tensor;
  Number number = 0;
};

Tensor map(Function function, Operand a, Operand b);
Tensor select(Tensor condition, Operand a, Operand b);

inline Tensor operator-(Tensor a) { return a.map(Function::Neg); }
// clang-format off
inline Tensor operator+(Operand a, Operand b) { return map(Function::Add, a, b); }
inline Tensor operator-(Operand a, Operand b) { return map(Function::Sub, a, b); }
inline Tensor operator*(Operand a, Operand b) { return map(Function::Mul, a, b); }
inline Tensor operator/(Operand a, Operand b) { return map(Function::Div, a, b); }
inline Tensor operator&(Operand a, Operand b) { return map(Function::And, a, b); }
inline Tensor operator<(Operand a, Operand b) { return map(Function::Lt, a, b); }
inline Tensor operator>(Operand a, Operand b) { return map(Function::Gt, a, b); }
inline Tensor operator<=(Operand a, Operand b) { return map(Function::Le, a, b); }
inline Tensor operator>=(Operand a, Operand b) { return map(Function::Ge, a, b); }
// clang-format on
inline Tensor equal(Operand a, Operand b) { return map(Function::Eq, a, b); }
inline Tensor max(Operand a, Operand b) { return map(Function::Max, a, b); }
inline Tensor min(Operand a, Operand b) { return map(Function::Min, a, b); }
inline Tensor clamp(Tensor x, Operand low, Operand high) {
  return min(max(x, low), high);
}
/// Folds values back into a range, as between two mirrors.
Tensor reflect(Tensor x, Number low, Number high);

Tensor concatenate(llvm::ArrayRef<Tensor> parts, int64_t axis);
Tensor stack(llvm::ArrayRef<Tensor> parts, int64_t axis);
Tensor matmul(Tensor a, Tensor b);

Shape broadcastShapes(Ints a, Ints b);
Shape range(int64_t begin, int64_t end);
Shape join(std::initializer_list<Ints> parts);

} // namespace autochunk::importer

/// Prints `float[2, 3]`.
template <>
struct llvm::format_provider<autochunk::importer::Tensor> {
  static void format(const autochunk::importer::Tensor &tensor, raw_ostream &os,
                     StringRef) {
    os << autochunk::importer::getName(tensor.type())
       << autochunk::importer::describe(tensor.shape());
  }
};

#endif // AUTOCHUNK_IMPORT_TENSOR_H
