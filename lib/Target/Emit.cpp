//===- Emit.cpp - The source file of a program: its buffers and loops -----===//

#include "autochunk/Target/Emit.h"

#include "Printers.h"

#include "autochunk/Analysis/Memory.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;
using llvm::formatv;

static std::string spellPlace(Place place, StringRef type) {
  if (place.space == Place::kArena)
    return formatv("tensorAt<{0}>(arena, {1})", type, place.offset);
  return formatv("tensorAt<{0}>(arguments.outputs[{1}], {2})", type,
                 place.space, place.offset);
}

Index ProgramSource::getIndex(const LoopOffset &offset) const {
  Index index = offset.constant;
  for (auto [variable, factor] : offset.factors) {
    Interval range = getLoopRange(variable);
    index = index + (range.size() == 1
                         ? range.begin
                         : Index::variable(chunkNames.lookup(variable),
                                           range.begin, range.end - 1)) *
                        factor;
  }
  return index;
}

std::string ProgramSource::spellPointer(Value value) const {
  if (!value)
    return "nullptr";
  const View &view = buffers.getView(value);
  std::string name = bufferNames.lookup(view.buffer);
  std::string offset = getIndex(view.offset).str();
  return offset == "0" ? name : name + " + " + offset;
}

std::string ProgramSource::spellWorkspace(Operation *step,
                                          StringRef type) const {
  auto [place, bytes] = getWorkspace(step);
  return bytes == 0 ? "nullptr" : spellPlace(place, type);
}

static TensorSignature getSignature(StringRef name, Value value) {
  auto shape = shapeOf(value);
  auto order = llvm::seq(rankOf(value));
  return {name.str(),
          getDType(elementOf(value)),
          {shape.begin(), shape.end()},
          {order.begin(), order.end()}};
}

namespace {
class ProgramPrinter {
public:
  ProgramPrinter(const Buffers &buffers, const Target &target)
      : source(buffers, target) {}

  FailureOr<ProgramSignature> print(func::FuncOp main, raw_ostream &os);

private:
  LogicalResult printBlock(Block &block);
  LogicalResult printLoop(scf::ForOp loop);
  LogicalResult printStep(Operation *step);
  void printTurn(int position);
  void declare(Value value);
  void printDeclaration(unsigned buffer, std::string name,
                        const std::string &value);
  void declareExternal(Value value, StringRef name, StringRef kind,
                       size_t number);
  void declareWeight(WeightOp weight);

  ProgramSource source;
  ProgramSignature signature{};
  /// By buffer.
  llvm::MapVector<unsigned, std::string> declarations;
};
} // namespace

void ProgramPrinter::printDeclaration(unsigned buffer, std::string name,
                                      const std::string &value) {
  source.program.line("{0}",
                      declarations[buffer] = "auto *" + name + " = " + value);
  source.bufferNames[buffer] = std::move(name);
}

/// Names the buffer of `value`, if `value` is what makes it.
void ProgramPrinter::declare(Value value) {
  unsigned number = source.buffers.getView(value).buffer;
  const Buffer &buffer = source.buffers.getBuffers()[number];
  if (buffer.origin != value)
    return;
  printDeclaration(
      number,
      source.definitions.namer.take(getModulePath(value.getLoc()), "out"),
      formatv("{0}; // {1:$[x]}",
              spellPlace(getPlace(buffer).value_or(Place()),
                         spellType(elementOf(value))),
              llvm::make_range(shapeOf(value).begin(), shapeOf(value).end())));
}

void ProgramPrinter::declareExternal(Value value, StringRef name,
                                     StringRef kind, size_t number) {
  if (value.use_empty())
    return;
  printDeclaration(source.buffers.getView(value).buffer,
                   source.definitions.namer.take(name, "data"),
                   formatv("static_cast<const {0} *>(arguments.{1}[{2}]);",
                           spellType(elementOf(value)), kind, number));
}

void ProgramPrinter::declareWeight(WeightOp weight) {
  declareExternal(weight, weight.getKey(), "weights", signature.weights.size());
  TensorSignature &stored =
      signature.weights.emplace_back(getSignature(weight.getKey(), weight));
  if (std::optional<ArrayRef<int64_t>> order = weight.getOrder()) {
    stored.order.assign(order->begin(), order->end());
    for (auto [dim, size] : llvm::zip(*order, shapeOf(weight)))
      stored.shape[dim] = size;
  }
}

LogicalResult ProgramPrinter::printStep(Operation *step) {
  source.program.blank();
  declare(step->getResult(0));
  if (sizeOf(step->getResult(0)) == 0)
    return success();
  auto kernel = dyn_cast<KernelOp>(step);
  StringRef operation = step->getName().stripDialect();
  if (auto reduce =
          kernel ? kernel.getRoot().getDefiningOp<ReduceOp>() : nullptr)
    operation = stringifyReducer(reduce.getReducer());
  source.program.line("context.step({0}, {1});",
                      spellString(getModulePath(step->getLoc())),
                      spellString(operation));
  if (kernel)
    return printKernel(kernel, source);
  printLibraryCall(step, source);
  return success();
}

LogicalResult ProgramPrinter::printLoop(scf::ForOp loop) {
  bool isOutermost = source.chunkNames.empty();
  std::string name = formatv("chunk{0}", source.chunkNames.size());
  Interval range = getLoopRange(loop.getInductionVar());
  if (isOutermost) {
    source.program.blank();
    source.program.line("context.enterRegion({0});",
                        spellString(getModulePath(loop.getLoc())));
  }
  source.program.open("for (int64_t {0} = {1}; {0} < {2}; ++{0})", name,
                      range.begin, range.end);
  source.chunkNames[loop.getInductionVar()] = name;
  LogicalResult printed = printBlock(*loop.getBody());
  source.chunkNames.pop_back();
  source.program.close();
  if (isOutermost)
    source.program.line("context.leaveRegion();");
  return printed;
}

/// Opens the backward pass, and names again what it takes over.
void ProgramPrinter::printTurn(int position) {
  source.program.close();
  source.program.blank();
  source.program.open("if (arguments.phase != Phase::Forward)");
  for (const auto &[number, declaration] : declarations) {
    const Buffer &buffer = source.buffers.getBuffers()[number];
    if (buffer.last > position && !buffer.output &&
        !isa<BlockArgument>(buffer.origin))
      source.program.line("{0}", declaration);
  }
}

LogicalResult ProgramPrinter::printBlock(Block &block) {
  for (Operation &op : block) {
    if (isa<StepOpInterface>(op)) {
      if (failed(printStep(&op)))
        return failure();
    } else if (auto loop = dyn_cast<scf::ForOp>(op)) {
      if (failed(printLoop(loop)))
        return failure();
    } else if (auto weight = dyn_cast<WeightOp>(op)) {
      declareWeight(weight);
    } else if (isa<BackwardOp>(op)) {
      printTurn(source.buffers.getPosition(&op));
    } else if (op.getNumResults() == 1 && !op.getResultTypes()[0].isIndex()) {
      declare(op.getResult(0));
    }
  }
  return success();
}

static std::string getName(StringAttr given, StringRef kind, size_t number) {
  return given ? given.str() : formatv("{0}{1}", kind, number).str();
}

FailureOr<ProgramSignature> ProgramPrinter::print(func::FuncOp main,
                                                  raw_ostream &os) {
  Block &body = main.getBody().front();
  source.program.open(
      "AC_PROGRAM(Context &context, const Arguments &arguments)");
  source.program.line("[[maybe_unused]] void *arena = arguments.arena;");
  for (auto [number, input] : llvm::enumerate(body.getArguments())) {
    std::string name = getName(
        main.getArgAttrOfType<StringAttr>(number, kNameAttr), "input", number);
    signature.inputs.push_back(getSignature(name, input));
    signature.inputs.back().isGradient = isGradientArgument(input);
    declareExternal(input, name, "inputs", number);
  }
  bool hasPhases = source.buffers.getTurn().has_value();
  if (hasPhases)
    source.program.open("if (arguments.phase != Phase::Backward)");
  if (failed(printBlock(body)))
    return failure();
  if (hasPhases)
    source.program.close();
  source.program.close();
  for (auto [number, output] :
       llvm::enumerate(body.getTerminator()->getOperands())) {
    signature.outputs.push_back(getSignature(
        getName(main.getResultAttrOfType<StringAttr>(number, kNameAttr),
                "output", number),
        output));
    signature.outputs.back().isGradient =
        getGradient(body, number) != Gradient::None;
  }
  signature.device = source.target.device;
  signature.arenaBytes =
      getArenaBytes(main->getParentOfType<ModuleOp>()).value_or(0);
  signature.checksIndices = source.checksIndices;
  llvm::append_range(signature.faults, source.definitions.faults);

  os << "// Generated by AutoChunk " AUTOCHUNK_VERSION ". The arena has "
     << signature.arenaBytes << " bytes.\n\n"
     << "#include \"autochunk/Runtime/Kernels/"
     << (source.target.isCuda() ? "Cuda" : "Cpu") << ".h\"\n\n"
     << "using namespace autochunk::kernels;\n"
     << "using namespace autochunk::rt;\n\n"
     << "namespace {\n\n"
     << source.definitions.str() << "} // namespace\n\n"
     << source.program.str();
  return signature;
}

FailureOr<ProgramSignature> autochunk::emitProgram(ModuleOp module,
                                                   raw_ostream &os) {
  Block *body = getMainBody(module);
  if (!body)
    return failure();
  Target target = Target::of(module);
  FailureOr<Buffers> buffers = Buffers::analyze(*body, target);
  if (failed(buffers) || failed(verifyAllocation(module, *buffers)))
    return failure();
  return ProgramPrinter(*buffers, target)
      .print(cast<func::FuncOp>(body->getParentOp()), os);
}
