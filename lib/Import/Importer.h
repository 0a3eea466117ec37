//===- Importer.h - The walk over an ONNX model's graphs ------------------===//

#ifndef AUTOCHUNK_IMPORT_IMPORTER_H
#define AUTOCHUNK_IMPORT_IMPORTER_H

#include "Additions.pb.h"
#include "Node.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringSet.h"

namespace autochunk::importer {

/// The converters of the default domain's operators, by name.
const std::map<llvm::StringRef, Converter> &getConverters();

/// Converts a model's nodes in order, inlining functions and subgraphs.
///
/// One run finds every problem that it can. A node that is refused leaves null
/// tensors, and of the nodes that depend on it, only the operator is checked.
class Importer {
public:
  Importer(const onnx::ModelProto &model, Storage &storage, Graph &graph);

  /// Converts the main graph. `inputs` are those that have no initializer.
  Tensors run(llvm::ArrayRef<Tensor> inputs);

  /// Notes that the `name` of this `kind`, such as an input, has a problem.
  void complain(llvm::StringRef kind, llvm::StringRef name,
                const Refusal &refusal);
  std::vector<Complaint> getComplaints() const;

private:
  class ProtoNode;
  using Attributes = std::map<llvm::StringRef, const onnx::AttributeProto *>;

  struct Function {
    const onnx::FunctionProto *proto;
    FunctionAdditions additions;
  };

  /// The names that a graph, or one call of a function, can see.
  struct Scope {
    /// Whether a node's input of this name is present.
    bool isGiven(llvm::StringRef name) const {
      return parent ? parent->isGiven(name)
                    : !name.empty() && !omitted.contains(name);
    }

    const Scope *parent = nullptr;
    int64_t opset = 0;
    /// The enclosing function's attributes, and the name of its call.
    Attributes attributes = {};
    std::string prefix = {};
    int depth = 0;
    llvm::StringMap<Tensor> values = {};
    llvm::StringMap<const onnx::TensorProto *> initializers = {};
    /// The function's inputs that the call leaves out.
    llvm::StringSet<> omitted = {};
  };

  Tensors convertGraph(const onnx::GraphProto &proto, const Scope &outer,
                       llvm::ArrayRef<Tensor> arguments);
  void convertNode(const onnx::NodeProto &node, Scope &scope);
  Tensors dispatch(const onnx::NodeProto &node, const Scope &scope,
                   llvm::StringRef name);
  Tensors callFunction(const Function &function, const onnx::NodeProto &call,
                       const Scope &caller, llvm::StringRef name);
  void checkOperators(const onnx::NodeProto &node);

  const Function *findFunction(const onnx::NodeProto &node) const;
  static Attributes getAttributes(const onnx::NodeProto &node,
                                  const Scope &scope);
  Tensor lookUp(llvm::StringRef name, const Scope &scope);
  Tensor load(const onnx::TensorProto &proto, llvm::StringRef name);

  const onnx::ModelProto &model;
  Storage &storage;
  Graph &graph;
  /// By domain, name and overload.
  std::map<std::array<std::string, 3>, Function> functions;
  llvm::DenseMap<const onnx::TensorProto *, Tensor> loaded;
  int64_t numNodes = 0;

  using Problem = std::pair<std::string, std::string>;
  llvm::MapVector<Problem, Complaint, std::map<Problem, unsigned>> complaints;
};

/// The inputs that a caller supplies: those without an initializer.
llvm::SmallVector<const onnx::ValueInfoProto *>
getParameters(const onnx::GraphProto &graph);

} // namespace autochunk::importer

#endif // AUTOCHUNK_IMPORT_IMPORTER_H
