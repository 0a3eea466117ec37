//===- Onnx.cpp - An ONNX file's signature, and the command line ----------===//

#include "autochunk/Import/Onnx.h"

#include "Importer.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Tools/mlir-translate/Translation.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/WithColor.h"

#include <filesystem>

using namespace llvm;
using namespace autochunk;
using namespace autochunk::importer;
using mlir::ModuleOp;
using mlir::OwningOpRef;
namespace fs = std::filesystem;

/// Whether a dimension's name says only that its size is unknown, and so not
/// that it equals the others of that name.
static bool isPlaceholder(StringRef name) {
  return all_of(name, [](char c) { return isASCII(c) && !isAlpha(c); }) ||
         is_contained({"unk", "unknown", "none", "null", "dynamic", "any"},
                      name.lower());
}

namespace {
/// Gives sizes to the symbolic dimensions of a model's inputs.
class Dimensions {
public:
  explicit Dimensions(ArrayRef<std::string> bindings) {
    for (StringRef binding : bindings) {
      auto [name, text] = binding.rsplit('=');
      int64_t size = 0;
      require(!text.trim().getAsInteger(10, size) && size >= 0,
              "--dim takes NAME=SIZE, not {0}", quote(binding));
      require(sizes.try_emplace(name.trim(), size).first->second == size,
              "--dim gives {0} two sizes", quote(name));
    }
  }

  /// The input's shape, unless one of its dimensions is unbound. Any symbolic
  /// dimension also answers to `input:axis`, which is all that some have.
  std::optional<Shape> bind(const onnx::ValueInfoProto &input) {
    Shape shape;
    const auto &dims = input.type().tensor_type().shape().dim();
    for (auto [axis, dim] : enumerate(dims)) {
      if (dim.has_dim_value() && dim.dim_value() >= 0) {
        shape.push_back(dim.dim_value());
        continue;
      }
      std::string place = formatv("{0}:{1}", input.name(), axis);
      std::string name = dim.dim_param();
      if (sizes.contains(place) ||
          (isPlaceholder(name) && !sizes.contains(name)))
        name = place;
      if (!is_contained(names, name))
        names.push_back(name);
      if (sizes.contains(name))
        shape.push_back(sizes[name]);
    }
    return std::ssize(shape) == dims.size() ? std::optional(shape)
                                            : std::nullopt;
  }

  /// Call once all inputs are bound.
  void complain(Importer &importer) const {
    for (const std::string &name : names)
      if (!sizes.contains(name))
        importer.complain("dimension", name,
                          Refusal("it is unbound; give its size with --dim " +
                                  quote(name + "=SIZE")));
    for (const auto &[name, size] : sizes)
      if (!is_contained(names, name))
        importer.complain("--dim", name,
                          Refusal("no input has this symbolic dimension"));
  }

private:
  std::map<StringRef, int64_t> sizes;
  SmallVector<std::string> names;
};
} // namespace

static void parseModel(StringRef bytes, onnx::ModelProto &model) {
  require(!bytes.empty(), "the file is empty");
  require(isInt<32>(static_cast<int64_t>(bytes.size())),
          "an ONNX file holds 2 GiB at most; the rest must be external data");
  require(!bytes.starts_with("version https://git-lfs"),
          "the file is a Git LFS pointer; run `git lfs pull`");
  require(model.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) &&
              model.has_graph() && model.opset_import_size() > 0,
          "the file is not an ONNX model, or it is truncated");
  require(model.graph().output_size() > 0, "the model has no outputs");
}

/// Gives null if the input has an unbound dimension.
static Tensor declareInput(const onnx::ValueInfoProto &input,
                           Dimensions &dimensions, Graph &graph) {
  if (!input.type().has_tensor_type())
    unsupported("value that is not a tensor");
  std::optional<Shape> shape = dimensions.bind(input);
  DType type = fromOnnxType(input.type().tensor_type().elem_type());
  if (!input.type().tensor_type().has_shape())
    throw Refusal("tensor of unknown rank", Refusal::Cause::Dynamic);
  return shape ? graph.input(input.name(), type, *shape) : Tensor();
}

/// Declared shapes are not checked: exporters often leave stale ones.
static void checkOutput(const onnx::ValueInfoProto &output, Tensor result) {
  if (output.has_type() && !output.type().has_tensor_type())
    unsupported("value that is not a tensor");
  if (int32_t code = output.type().tensor_type().elem_type())
    require(fromOnnxType(code) == result.type(),
            "it is declared as {0}, but computed as {1}",
            getName(fromOnnxType(code)), result);
}

/// Gives the module, or else adds to `complaints` or throws.
static OwningOpRef<ModuleOp> convert(MemoryBufferRef file,
                                     mlir::MLIRContext &context,
                                     const OnnxImportOptions &options,
                                     std::vector<Complaint> &complaints) {
  onnx::ModelProto model;
  parseModel(file.getBuffer(), model);
  Storage storage(file.getBufferIdentifier());
  Graph graph(context);
  Importer importer(model, storage, graph);
  auto attempt = [&](StringRef kind, StringRef name,
                     function_ref<void()> step) {
    try {
      step();
    } catch (const Refusal &refusal) {
      importer.complain(kind, name, refusal);
    }
  };

  Dimensions dimensions(options.dimensions);
  Tensors inputs;
  for (const onnx::ValueInfoProto *input : getParameters(model.graph())) {
    inputs.emplace_back();
    attempt("input", input->name(),
            [&] { inputs.back() = declareInput(*input, dimensions, graph); });
  }
  dimensions.complain(importer);

  Tensors results;
  attempt("graph", model.graph().name(),
          [&] { results = importer.run(inputs); });
  SmallVector<std::pair<std::string, Tensor>> outputs;
  for (auto [output, result] : zip(model.graph().output(), results)) {
    outputs.emplace_back(output.name(), result);
    if (result)
      attempt("output", output.name(), [&] { checkOutput(output, result); });
  }
  complaints = importer.getComplaints();
  if (!complaints.empty())
    return nullptr;

  auto [module, weights] = graph.finish(outputs);
  if (!options.weightsPath.empty()) {
    rt::writeSafetensors(options.weightsPath, weights);
    module.get()->setAttr(graph::kWeightsAttr,
                          mlir::StringAttr::get(&context, options.weightsPath));
  }
  return std::move(module);
}

static OwningOpRef<ModuleOp> tryToConvert(MemoryBufferRef model,
                                          mlir::MLIRContext &context,
                                          const OnnxImportOptions &options,
                                          std::vector<Complaint> &complaints) {
  context.loadDialect<graph::GraphDialect, mlir::func::FuncDialect>();
  try {
    return convert(model, context, options, complaints);
  } catch (const Refusal &refusal) {
    complaints.push_back({refusal});
  } catch (const TooLarge &error) {
    complaints.push_back({Refusal(error.what(), Refusal::Cause::Unsupported)});
  } catch (const std::exception &exception) {
    complaints.push_back({Refusal(exception.what())});
  }
  return nullptr;
}

OwningOpRef<ModuleOp> autochunk::importOnnx(MemoryBufferRef model,
                                            mlir::MLIRContext &context,
                                            const OnnxImportOptions &options) {
  std::vector<Complaint> complaints;
  auto module = tryToConvert(model, context, options, complaints);
  for (const Complaint &complaint : complaints)
    emitError(mlir::UnknownLoc::get(&context))
        << model.getBufferIdentifier() << ": " << complaint.toText();
  return module;
}

//===----------------------------------------------------------------------===//
// autochunk-translate
//===----------------------------------------------------------------------===//

namespace {
struct Flags {
  cl::list<std::string> dimensions{
      "dim", cl::CommaSeparated, cl::value_desc("name=size"),
      cl::desc("Binds a symbolic dimension of an ONNX model")};
  cl::opt<std::string> weights{
      "weights", cl::value_desc("file"),
      cl::desc("Where --import-onnx writes the weights (default: beside -o)")};
  cl::opt<bool> printJson{
      "json", cl::desc("Also prints why --import-onnx fails as JSON")};
  cl::opt<bool> listOperators{
      "list-onnx-ops",
      cl::desc("Lists the supported ONNX operators, and exits"),
      cl::callback([](const bool &) {
        for (StringRef name : make_first_range(getConverters()))
          outs() << name << '\n';
        outs().flush();
        std::exit(EXIT_SUCCESS);
      })};
};
} // namespace

/// The value of mlir-translate's own `-o`, or "" if that is not a file.
static fs::path getOutputPath() {
  std::string path =
      *static_cast<cl::opt<std::string> *>(cl::getRegisteredOptions()["o"]);
  std::error_code ignored;
  return path == "-" || fs::is_other(path, ignored) ? "" : path;
}

static LogicalResult translate(const Flags &flags, MemoryBufferRef model,
                               raw_ostream &os, mlir::MLIRContext &context) {
  fs::path output = getOutputPath(), weights = flags.weights.getValue();
  if (weights.empty() && !output.empty())
    weights = fs::path(output).replace_extension("safetensors");

  std::vector<Complaint> complaints;
  OwningOpRef<ModuleOp> module = tryToConvert(
      model, context,
      {{flags.dimensions.begin(), flags.dimensions.end()}, weights},
      complaints);
  if (!module) {
    json::Array list;
    for (const Complaint &complaint : complaints) {
      WithColor::error() << model.getBufferIdentifier() << ": "
                         << complaint.toText() << '\n';
      list.push_back(complaint.toJSON());
    }
    if (flags.printJson)
      outs() << json::Value(std::move(list)) << '\n';
    return failure();
  }
  if (!output.empty()) {
    fs::path folder = fs::absolute(output).parent_path().lexically_normal();
    weights =
        fs::absolute(weights).lexically_normal().lexically_relative(folder);
    module.get()->setAttr(graph::kWeightsAttr,
                          mlir::StringAttr::get(&context, weights.string()));
  }
  module->print(os, mlir::OpPrintingFlags().enableDebugInfo().useLocalScope());
  os << '\n';
  return success();
}

void autochunk::registerOnnxImport() {
  static Flags flags;
  static mlir::TranslateRegistration registration(
      "import-onnx", "Imports an ONNX model into the graph dialect",
      [](const std::shared_ptr<SourceMgr> &sources, raw_ostream &os,
         mlir::MLIRContext *context) {
        return translate(flags,
                         *sources->getMemoryBuffer(sources->getMainFileID()),
                         os, *context);
      });
}
