//===- Node.h - An ONNX node as its converter sees it ---------------------===//

#ifndef AUTOCHUNK_IMPORT_NODE_H
#define AUTOCHUNK_IMPORT_NODE_H

#include "Tensor.h"

#include <optional>

namespace autochunk::importer {

using Tensors = llvm::SmallVector<Tensor>;

/// The importer notes what a converter reads, and refuses a node with an input
/// or attribute left over. So a variant of an operator that its converter does
/// not know, from an older or a newer opset, cannot give a wrong result.
class Node {
public:
  virtual Graph &graph() = 0;
  virtual int64_t opset() const = 0;
  virtual size_t numInputs() const = 0;
  virtual size_t numOutputs() const = 0;
  /// Whether the node names this output.
  virtual bool wants(size_t output) const = 0;

  /// An input, or null if it is left out.
  virtual Tensor optional(size_t index) = 0;
  Tensor input(size_t index);
  Tensors inputs(size_t first = 0);

  /// An attribute, if the node has it. One of another kind is refused.
  virtual std::optional<int64_t> findInt(llvm::StringRef name) = 0;
  virtual std::optional<double> findFloat(llvm::StringRef name) = 0;
  virtual std::optional<llvm::StringRef> findString(llvm::StringRef name) = 0;
  virtual std::optional<Shape> findInts(llvm::StringRef name) = 0;
  virtual llvm::SmallVector<llvm::StringRef>
  getStrings(llvm::StringRef name) = 0;
  /// An attribute that is a tensor, a number or a list of numbers, or null.
  virtual Tensor findTensor(llvm::StringRef name) = 0;
  /// Accepts an attribute that has no bearing on the result.
  virtual void ignore(llvm::StringRef name) = 0;

  int64_t getInt(llvm::StringRef name);
  int64_t getInt(llvm::StringRef name, int64_t fallback) {
    return findInt(name).value_or(fallback);
  }
  bool getFlag(llvm::StringRef name, bool fallback = false) {
    return getInt(name, fallback) != 0;
  }
  double getFloat(llvm::StringRef name, double fallback) {
    return findFloat(name).value_or(fallback);
  }
  /// A string attribute that must be one of `choices`; by default the first.
  llvm::StringRef getChoice(llvm::StringRef name,
                            llvm::ArrayRef<llvm::StringRef> choices);
  std::optional<DType> findType(llvm::StringRef name);

  /// A list that was the attribute `name` until it became the input `index`.
  std::optional<Shape> findInts(llvm::StringRef name, size_t index);
  Shape getInts(llvm::StringRef name, size_t index);

  /// Inlines the subgraph in the attribute `name`.
  virtual Tensors call(llvm::StringRef name,
                       llvm::ArrayRef<Tensor> arguments) = 0;

protected:
  ~Node() = default;
};

/// Turns the nodes of one operator into graph ops.
struct Converter {
  constexpr Converter(llvm::StringLiteral name, Tensor (*single)(Node &),
                      int64_t since = 1)
      : name(name), single(single), since(since) {}
  constexpr Converter(llvm::StringLiteral name, Tensors (*multiple)(Node &),
                      int64_t since = 1)
      : name(name), multiple(multiple), since(since) {}

  Tensors operator()(Node &node) const {
    return single ? Tensors{single(node)} : multiple(node);
  }

  llvm::StringLiteral name;
  Tensor (*single)(Node &) = nullptr;
  Tensors (*multiple)(Node &) = nullptr;
  /// Before this opset, the same attributes and inputs meant something else.
  int64_t since;
};

llvm::ArrayRef<Converter> getMathConverters();
llvm::ArrayRef<Converter> getShapeConverters();
llvm::ArrayRef<Converter> getImageConverters();
llvm::ArrayRef<Converter> getSamplingConverters();
llvm::ArrayRef<Converter> getSignalConverters();
llvm::ArrayRef<Converter> getLayerConverters();

/// Gives i32. The zero point may be null, and one of rank 1 lies along `axis`.
Tensor subtractZeroPoint(Tensor x, Tensor zeroPoint, int64_t axis);
/// Rounds, adds the zero point and saturates to its type.
Tensor quantize(Tensor x, Tensor zeroPoint);

} // namespace autochunk::importer

#endif // AUTOCHUNK_IMPORT_NODE_H
