//===- Builder.h - Building graphs without spelling out types -------------===//

#ifndef AUTOCHUNK_GRAPH_BUILDER_H
#define AUTOCHUNK_GRAPH_BUILDER_H

#include "Graph/Graph.h"
#include "mlir/IR/Builders.h"

namespace autochunk::graph {

/// Creates ops at one location, infers their result types, and folds those that
/// do nothing. It trusts its arguments: dimensions are in range and not
/// negative, and shapes agree.
class GraphBuilder {
public:
  using Value = mlir::Value;
  using Ints = llvm::ArrayRef<int64_t>;

  GraphBuilder(mlir::OpBuilder &builder, mlir::Location location)
      : builder(builder), location(location) {}

  /// Creates any op of the dialect, given its result and ODS arguments.
  template <typename OpT, typename... Args>
  Value create(Ints shape, mlir::Type element, Args &&...args) {
    return builder.createOrFold<OpT>(
        location, mlir::RankedTensorType::get(shape, element),
        std::forward<Args>(args)...);
  }

  /// A rank-0 constant.
  Value scalar(double value, mlir::Type element);
  /// A rank-0 constant for arithmetic with `peer`: f32 if that is half.
  Value scalarFor(double value, Value peer);
  Value constant(mlir::DenseElementsAttr value);
  Value iota(Ints shape, int64_t dim, mlir::Type element);

  /// Applies `function`, broadcasting as NumPy does. Where f32 mixes with a
  /// half type, the result has the type of the first operand of rank above 0.
  Value map(Function function, llvm::ArrayRef<Value> inputs);
  Value add(Value a, Value b) { return map(Function::Add, {a, b}); }
  Value sub(Value a, Value b) { return map(Function::Sub, {a, b}); }
  Value mul(Value a, Value b) { return map(Function::Mul, {a, b}); }
  Value div(Value a, Value b) { return map(Function::Div, {a, b}); }
  Value cast(Value input, mlir::Type element);

  Value reshape(Value input, Ints shape);
  /// Puts dimensions of size 1 in front, up to `rank`.
  Value expandTo(Value input, int64_t rank);
  Value transpose(Value input, Ints permutation);
  /// Broadcasts as NumPy does.
  Value broadcast(Value input, Ints shape);
  Value slice(Value input, Ints starts, Ints sizes, Ints steps);
  /// Takes `size` elements along `dim`.
  Value narrow(Value input, int64_t dim, int64_t start, int64_t size);
  Value concat(llvm::ArrayRef<Value> inputs, int64_t dim);
  /// Pads with `value`, or with zeros if the mode needs one and has none.
  Value pad(Value input, Ints low, Ints high, PadMode mode = PadMode::Constant,
            Value value = {});

  Value reduce(Reducer reducer, Value input, Ints dims);
  Value conv(Value input, Value filter, Ints strides, Ints dilations, Ints low,
             Ints high);
  /// Multiplies operands of rank 2 or more, broadcasting as NumPy does.
  Value matmul(Value lhs, Value rhs);

  /// A kernel of one input, whose body `buildBody` makes.
  Value kernel(Value input,
               llvm::function_ref<Value(GraphBuilder &, Value)> buildBody);
  /// A kernel that copies `input` into a packed buffer.
  Value copy(Value input);

  mlir::OpBuilder &builder;
  mlir::Location location;
};

/// The shape to which NumPy broadcasts two compatible ones.
Shape broadcastShapes(llvm::ArrayRef<int64_t> a, llvm::ArrayRef<int64_t> b);

/// How many places a window has in a dimension of the `padded` size.
int64_t countWindows(int64_t padded, int64_t window, int64_t stride,
                     int64_t dilation);

} // namespace autochunk::graph

#endif // AUTOCHUNK_GRAPH_BUILDER_H
