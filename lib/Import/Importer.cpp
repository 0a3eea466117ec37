//===- Importer.cpp - The walk over an ONNX model's graphs ----------------===//

#include "Importer.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace llvm;
using onnx::AttributeProto;

namespace autochunk::importer {

/// Bounds on inlining, which a recursive function would otherwise never end.
constexpr int kMaxDepth = 64;
constexpr int64_t kMaxNodes = 2'000'000;

namespace {
/// A node needs a value that an earlier complaint has cost us.
struct Skipped : std::exception {};
} // namespace

const std::map<StringRef, Converter> &getConverters() {
  static const auto converters = [] {
    std::map<StringRef, Converter> all;
    for (auto family :
         {getMathConverters, getShapeConverters, getImageConverters,
          getSamplingConverters, getSignalConverters, getLayerConverters})
      for (const Converter &converter : family())
        all.emplace(converter.name, converter);
    return all;
  }();
  return converters;
}

static bool isDefaultDomain(StringRef domain) {
  return domain.empty() || domain == "ai.onnx";
}

static const Converter *findConverter(const onnx::NodeProto &node) {
  auto found = getConverters().find(node.op_type());
  bool isKnown =
      isDefaultDomain(node.domain()) && found != getConverters().end();
  return isKnown ? &found->second : nullptr;
}

template <typename Proto>
static int64_t findOpset(const Proto &proto, int64_t fallback) {
  for (const onnx::OperatorSetIdProto &opset : proto.opset_import())
    if (isDefaultDomain(opset.domain()))
      return opset.version();
  return fallback;
}

static std::string getOperator(const onnx::NodeProto &node) {
  return isDefaultDomain(node.domain()) ? node.op_type()
                                        : node.domain() + "." + node.op_type();
}

/// A node without a name goes by its first output's.
static std::string getName(const onnx::NodeProto &node) {
  return node.name().empty() && node.output_size() ? node.output(0)
                                                   : node.name();
}

template <typename Additions, typename Proto>
static Additions readAdditions(const Proto &proto) {
  Additions additions;
  require(additions.ParseFromString(proto.SerializeAsString()),
          "the function {0} is damaged", quote(proto.name()));
  return additions;
}

SmallVector<const onnx::ValueInfoProto *>
getParameters(const onnx::GraphProto &graph) {
  StringSet<> initialized;
  for (const onnx::TensorProto &tensor : graph.initializer())
    initialized.insert(tensor.name());
  SmallVector<const onnx::ValueInfoProto *> parameters;
  for (const onnx::ValueInfoProto &input : graph.input())
    if (!initialized.contains(input.name()))
      parameters.push_back(&input);
  return parameters;
}

//===----------------------------------------------------------------------===//
// Nodes
//===----------------------------------------------------------------------===//

Tensor Node::input(size_t index) {
  Tensor tensor = optional(index);
  require(static_cast<bool>(tensor), "input {0} is missing", index);
  return tensor;
}

Tensors Node::inputs(size_t first) {
  Tensors tensors;
  for (size_t index = first; index < numInputs(); ++index)
    tensors.push_back(input(index));
  return tensors;
}

int64_t Node::getInt(StringRef name) {
  if (std::optional<int64_t> value = findInt(name))
    return *value;
  refuse("the attribute {0} is missing", name);
}

StringRef Node::getChoice(StringRef name, ArrayRef<StringRef> choices) {
  StringRef choice = findString(name).value_or(choices.front());
  if (!is_contained(choices, choice))
    unsupported("{0} {1}", name, quote(choice));
  return choice;
}

std::optional<DType> Node::findType(StringRef name) {
  int64_t code = getInt(name, 0);
  return code ? std::optional(fromOnnxType(code)) : std::nullopt;
}

std::optional<Shape> Node::findInts(StringRef name, size_t index) {
  if (Tensor list = optional(index))
    return list.toInts();
  return findInts(name);
}

Shape Node::getInts(StringRef name, size_t index) {
  if (std::optional<Shape> list = findInts(name, index))
    return *list;
  refuse("the input {0} is missing", name);
}

class Importer::ProtoNode final : public Node {
public:
  ProtoNode(Importer &importer, const onnx::NodeProto &proto,
            const Scope &scope)
      : importer(importer), proto(proto), scope(scope),
        attributes(getAttributes(proto, scope)), unread(attributes) {
    for (const std::string &name : proto.input()) {
      bool isGiven = scope.isGiven(name);
      operands.push_back(isGiven ? importer.lookUp(name, scope) : Tensor());
      isUnread.push_back(isGiven);
      if (isGiven && !operands.back())
        throw Skipped();
    }
  }

  Tensors convert(const Converter &converter) {
    require(opset() > 0, "the model imports no opset of the default domain");
    if (opset() < converter.since)
      unsupported("opset {0}: this operator needs {1} or later", opset(),
                  converter.since);
    Tensors results = converter(*this);
    if (!unread.empty())
      unsupported("attribute {0}", quote(unread.begin()->first));
    for (size_t index = 0; index < numInputs(); ++index)
      if (isUnread[index])
        unsupported("input {0}", index);
    results.resize(numOutputs());
    for (size_t index = 0; index < numOutputs(); ++index)
      if (wants(index) && !results[index])
        unsupported("output {0}", index);
    return results;
  }

  Graph &graph() override { return importer.graph; }
  int64_t opset() const override { return scope.opset; }
  size_t numInputs() const override { return operands.size(); }
  size_t numOutputs() const override { return proto.output_size(); }
  bool wants(size_t output) const override {
    return output < numOutputs() &&
           !proto.output(static_cast<int>(output)).empty();
  }

  Tensor optional(size_t index) override {
    if (index >= numInputs())
      return {};
    isUnread[index] = false;
    return operands[index];
  }

  std::optional<int64_t> findInt(StringRef name) override {
    const AttributeProto *it = find(name, AttributeProto::INT);
    return it ? std::optional(it->i()) : std::nullopt;
  }
  std::optional<double> findFloat(StringRef name) override {
    const AttributeProto *it = find(name, AttributeProto::FLOAT);
    return it ? std::optional(it->f()) : std::nullopt;
  }
  std::optional<StringRef> findString(StringRef name) override {
    const AttributeProto *it = find(name, AttributeProto::STRING);
    return it ? std::optional<StringRef>(it->s()) : std::nullopt;
  }
  std::optional<Shape> findInts(StringRef name) override {
    const AttributeProto *it = find(name, AttributeProto::INTS);
    return it ? std::optional(Shape(it->ints().begin(), it->ints().end()))
              : std::nullopt;
  }
  SmallVector<StringRef> getStrings(StringRef name) override {
    const AttributeProto *it = find(name, AttributeProto::STRINGS);
    return it ? to_vector_of<StringRef>(it->strings())
              : SmallVector<StringRef>();
  }

  Tensor findTensor(StringRef name) override {
    const AttributeProto *it = find(name);
    if (!it)
      return {};
    switch (it->type()) {
    case AttributeProto::INT:
      return graph().scalar(DType::I64, it->i());
    case AttributeProto::FLOAT:
      return graph().scalar(DType::F32, it->f());
    case AttributeProto::INTS:
      return graph().list({it->ints().data(), size_t(it->ints_size())});
    case AttributeProto::FLOATS:
      return graph().constant(DType::F32, it->floats_size(),
                              {it->floats().begin(), it->floats().end()});
    default:
      return importer.load(find(name, AttributeProto::TENSOR)->t(),
                           scope.prefix + getName(proto));
    }
  }

  void ignore(StringRef name) override { unread.erase(name); }

  Tensors call(StringRef name, ArrayRef<Tensor> arguments) override {
    const AttributeProto *it = find(name, AttributeProto::GRAPH);
    require(it != nullptr, "the attribute {0} is missing", name);
    Tensors results = importer.convertGraph(it->g(), scope, arguments);
    if (is_contained(results, Tensor()))
      throw Skipped();
    return results;
  }

private:
  const AttributeProto *
  find(StringRef name,
       std::optional<AttributeProto::AttributeType> kind = std::nullopt) {
    auto found = attributes.find(name);
    if (found == attributes.end())
      return nullptr;
    unread.erase(name);
    require(!kind || found->second->type() == *kind,
            "the attribute {0} is of the wrong kind", name);
    return found->second;
  }

  Importer &importer;
  const onnx::NodeProto &proto;
  const Scope &scope;
  Attributes attributes, unread;
  Tensors operands;
  SmallVector<bool> isUnread;
};

Importer::Attributes Importer::getAttributes(const onnx::NodeProto &node,
                                             const Scope &scope) {
  Attributes attributes;
  for (const AttributeProto &attribute : node.attribute()) {
    if (attribute.ref_attr_name().empty()) {
      attributes[attribute.name()] = &attribute;
      continue;
    }
    auto given = scope.attributes.find(attribute.ref_attr_name());
    if (given == scope.attributes.end())
      continue;
    if (given->second->has_g())
      unsupported("graph as a function's attribute");
    attributes[attribute.name()] = given->second;
  }
  return attributes;
}

//===----------------------------------------------------------------------===//
// Graphs and functions
//===----------------------------------------------------------------------===//

Importer::Importer(const onnx::ModelProto &model, Storage &storage,
                   Graph &graph)
    : model(model), storage(storage), graph(graph) {
  for (const onnx::FunctionProto &proto : model.functions()) {
    auto additions = readAdditions<FunctionAdditions>(proto);
    functions[{proto.domain(), proto.name(), additions.overload()}] = {
        &proto, additions};
  }
}

Tensors Importer::run(ArrayRef<Tensor> inputs) {
  return convertGraph(model.graph(), {.opset = findOpset(model, 0)}, inputs);
}

Tensor Importer::load(const onnx::TensorProto &proto, StringRef name) {
  if (!loaded.contains(&proto)) {
    Tensor tensor = graph.load(name, storage.read(proto));
    loaded[&proto] = tensor;
  }
  return loaded[&proto];
}

Tensor Importer::lookUp(StringRef name, const Scope &scope) {
  for (const Scope *at = &scope; at; at = at->parent) {
    if (auto found = at->values.find(name); found != at->values.end())
      return found->second;
    if (const onnx::TensorProto *proto = at->initializers.lookup(name))
      return load(*proto, name);
  }
  refuse("{0} is not defined before its use", quote(name));
}

Tensors Importer::convertGraph(const onnx::GraphProto &proto,
                               const Scope &outer, ArrayRef<Tensor> arguments) {
  Scope scope{&outer, outer.opset, outer.attributes, outer.prefix, outer.depth};
  if (proto.sparse_initializer_size())
    unsupported("sparse initializer");
  for (const onnx::TensorProto &tensor : proto.initializer())
    scope.initializers[tensor.name()] = &tensor;
  auto parameters = getParameters(proto);
  require(parameters.size() == arguments.size(),
          "the graph {0} has {1} inputs, not {2}", quote(proto.name()),
          parameters.size(), arguments.size());
  for (auto [parameter, argument] : zip(parameters, arguments))
    scope.values[parameter->name()] = argument;

  for (const onnx::NodeProto &node : proto.node())
    convertNode(node, scope);
  return map_to_vector(proto.output(), [&](const onnx::ValueInfoProto &output) {
    return lookUp(output.name(), scope);
  });
}

const Importer::Function *
Importer::findFunction(const onnx::NodeProto &node) const {
  if (functions.empty() || findConverter(node))
    return nullptr;
  auto found = functions.find({node.domain(), node.op_type(),
                               readAdditions<NodeAdditions>(node).overload()});
  return found == functions.end() ? nullptr : &found->second;
}

Tensors Importer::callFunction(const Function &function,
                               const onnx::NodeProto &call, const Scope &caller,
                               StringRef name) {
  const onnx::FunctionProto &proto = *function.proto;
  require(call.input_size() <= proto.input_size() &&
              call.output_size() <= proto.output_size(),
          "the function has only {0} inputs and {1} outputs",
          proto.input_size(), proto.output_size());
  Scope scope{nullptr, findOpset(proto, caller.opset),
              getAttributes(call, caller), name.str() + "/", caller.depth + 1};
  for (const AttributeProto &fallback : function.additions.attribute_proto())
    scope.attributes.emplace(fallback.name(), &fallback);
  for (int i = 0; i < proto.input_size(); ++i) {
    if (i < call.input_size() && caller.isGiven(call.input(i)))
      scope.values[proto.input(i)] = lookUp(call.input(i), caller);
    else
      scope.omitted.insert(proto.input(i));
  }

  for (const onnx::NodeProto &node : proto.node())
    convertNode(node, scope);
  Tensors results;
  for (int i = 0; i < call.output_size(); ++i)
    results.push_back(call.output(i).empty() ? Tensor()
                                             : lookUp(proto.output(i), scope));
  return results;
}

/// Checks the operators of a node that cannot be converted, and of its graphs.
void Importer::checkOperators(const onnx::NodeProto &node) {
  if (!findConverter(node) && !findFunction(node))
    complain(getOperator(node), getName(node),
             Refusal("operator", Refusal::Cause::Unsupported));
  for (const AttributeProto &attribute : node.attribute())
    for (const onnx::NodeProto &inner : attribute.g().node())
      checkOperators(inner);
}

Tensors Importer::dispatch(const onnx::NodeProto &node, const Scope &scope,
                           StringRef name) {
  if (const Function *function = findFunction(node))
    return callFunction(*function, node, scope, name);
  const Converter *converter = findConverter(node);
  if (!converter)
    throw Skipped();
  return ProtoNode(*this, node, scope).convert(*converter);
}

void Importer::convertNode(const onnx::NodeProto &node, Scope &scope) {
  if (++numNodes > kMaxNodes || scope.depth > kMaxDepth)
    throw TooLarge(
        formatv("size: once inlined and unrolled, the model has "
                "more than {0} nodes or nests more than {1} functions",
                kMaxNodes, kMaxDepth)
            .str());

  std::string name = scope.prefix + getName(node);
  SaveAndRestore<mlir::Location> location(graph.location(), graph.locate(name));
  Tensors results(node.output_size());
  try {
    results = dispatch(node, scope, name);
    // Passes look for scalars, such as attention's scale, as plain constants.
    for (Tensor &result : results)
      if (result && result.size() == 1 && graph.find(result) &&
          !result.getDefiningOp<graph::ConstantOp>())
        result =
            graph.constant(result.type(), result.shape(), *graph.find(result));
  } catch (const Refusal &refusal) {
    complain(getOperator(node), name, refusal);
  } catch (const Skipped &) {
    checkOperators(node);
  }
  for (auto [output, result] : zip(node.output(), results))
    scope.values[output] = result;
}

//===----------------------------------------------------------------------===//
// Complaints
//===----------------------------------------------------------------------===//

void Importer::complain(StringRef kind, StringRef name,
                        const Refusal &refusal) {
  complaints
      .try_emplace({kind.str(), refusal.what()}, Complaint{refusal, kind.str()})
      .first->second.names.push_back(name.str());
}

std::vector<Complaint> Importer::getComplaints() const {
  auto all = make_second_range(complaints);
  return {all.begin(), all.end()};
}

} // namespace autochunk::importer
