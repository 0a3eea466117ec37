//===- PrintLibraryCall.cpp - A step as a problem for the backend ---------===//

#include "Printers.h"

#include "Graph/Library.h"
#include "autochunk/Analysis/Memory.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;
using llvm::formatv;

static std::string spellField(int64_t value) { return std::to_string(value); }
static std::string spellField(int32_t value) { return std::to_string(value); }
static std::string spellField(bool value) { return value ? "true" : "false"; }
static std::string spellField(double value) {
  return formatv("{0:E17}", value);
}

static std::string spellField(rt::DType type) {
  return formatv("DType::{0}", spell(type, rt::Spelling::Enumerator));
}

static std::string spellField(rt::Activation activation) {
  static constexpr StringLiteral kNames[] = {"None", "Relu", "GeluTanh"};
  return formatv("Activation::{0}", kNames[static_cast<int>(activation)]);
}

static std::string spellField(rt::Combiner combiner) {
  static constexpr StringLiteral kNames[] = {"Replace", "Sum", "Product", "Max",
                                             "Min"};
  return formatv("Combiner::{0}", kNames[static_cast<int>(combiner)]);
}

template <typename T, size_t N>
static std::string spellField(const T (&array)[N]) {
  SmallVector<std::string> elements;
  for (const T &element : array)
    elements.push_back(spellField(element));
  while (!elements.empty() &&
         (elements.back() == "0" || elements.back() == "{}"))
    elements.pop_back();
  return "{" + llvm::join(elements, ", ") + "}";
}

namespace {
/// The parts of `context.METHOD(TYPE{FIELDS}, OPERANDS, workspace)`.
struct Call {
  StringRef type, method;
  SmallVector<std::string> fields;
  SmallVector<Value> operands;
  /// Whether the operands and the result form one struct.
  bool groupsOperands = true;
};
} // namespace

#define FIELD(name) ("." #name " = " + spellField(p.name))

static SmallVector<std::string> spellFields(const rt::ConvProblem &p) {
  return {FIELD(type),        FIELD(rank),          FIELD(batch),
          FIELD(inChannels),  FIELD(outChannels),   FIELD(groups),
          FIELD(input),       FIELD(output),        FIELD(window),
          FIELD(strides),     FIELD(dilations),     FIELD(padLow),
          FIELD(padHigh),     FIELD(filterStrides), FIELD(hasBias),
          FIELD(hasResidual), FIELD(activation),    FIELD(allowTF32)};
}

static Call describe(const rt::ConvProblem &p, Operation *step) {
  auto op = cast<ConvOp>(step);
  return {"ConvProblem",
          "conv",
          spellFields(p),
          {op.getInput(), op.getFilter(), op.getBias(), op.getResidual()}};
}

static Call describe(const rt::FilterGradientProblem &p, Operation *step) {
  auto op = cast<FilterGradientOp>(step);
  SmallVector<std::string> fields = spellFields(p.conv);
  fields.front().insert(0, ".conv = {");
  fields.back() += '}';
  fields.append({FIELD(outputType), FIELD(hasAccumulator)});
  return {"FilterGradientProblem",
          "filterGradient",
          fields,
          {op.getInput(), op.getGradient(), op.getAccumulator()}};
}

static Call describe(const rt::MatmulProblem &p, Operation *step) {
  auto op = cast<MatmulOp>(step);
  return {"MatmulProblem",
          "matmul",
          {FIELD(type), FIELD(outputType), FIELD(batchRank), FIELD(batch),
           FIELD(m), FIELD(n), FIELD(k), FIELD(lhsStrides), FIELD(rhsStrides),
           FIELD(hasBias), FIELD(hasResidual), FIELD(activation),
           FIELD(allowTF32)},
          {op.getLhs(), op.getRhs(), op.getBias(), op.getResidual()}};
}

static Call describe(const rt::AttentionProblem &p, Operation *step) {
  SmallVector<Value> operands(step->getOperands());
  operands.resize(3 + std::size(p.biasStrides));
  return {"AttentionProblem",
          "attention",
          {FIELD(type), FIELD(batch), FIELD(heads), FIELD(keyHeads),
           FIELD(queries), FIELD(keys), FIELD(headSize), FIELD(valueSize),
           FIELD(queryStrides), FIELD(keyStrides), FIELD(valueStrides),
           FIELD(numBiases), FIELD(biasStrides), FIELD(scale), FIELD(causal),
           FIELD(zeroMaskedRows), FIELD(allowTF32)},
          operands};
}

static Call describe(const rt::ScanProblem &p, Operation *step) {
  return {
      "ScanProblem",
      "scan",
      {FIELD(type), FIELD(outer), FIELD(length), FIELD(inner), FIELD(combiner)},
      step->getOperands(),
      /*groupsOperands=*/false};
}

static Call describe(const rt::ArgsortProblem &p, Operation *step) {
  return {"ArgsortProblem",
          "argsort",
          {FIELD(type), FIELD(outer), FIELD(length), FIELD(inner),
           FIELD(descending)},
          step->getOperands(),
          /*groupsOperands=*/false};
}

static Call describe(const rt::ScatterProblem &p, Operation *step) {
  return {"ScatterProblem",
          "scatter",
          {FIELD(type), FIELD(outer), FIELD(length), FIELD(updates),
           FIELD(inner), FIELD(combiner)},
          step->getOperands()};
}

#undef FIELD

static std::string spellInitializer(ArrayRef<std::string> fields) {
  constexpr size_t kWidth = 80;
  std::string text = " = {";
  size_t column = kWidth;
  for (const std::string &field : fields) {
    bool wraps = column + field.size() + 2 > kWidth;
    text += (wraps ? "\n    " : " ") + field + ",";
    column = (wraps ? 3 : column) + field.size() + 2;
  }
  return text + "\n};\n";
}

void autochunk::printLibraryCall(Operation *step, ProgramSource &source) {
  Rule rule = cast<RuleOpInterface>(step).getRule();
  SmallVector<Shape> strides;
  for (Value operand : step->getOperands())
    strides.push_back(source.buffers.getView(operand).strides);
  auto problem =
      LibraryCall::of(step, {rule, rule.wholeLoops(), source.target.convTF32,
                             source.target.matmulTF32, strides})
          .problem;

  Call call =
      std::visit([&](const auto &p) { return describe(p, step); }, problem);
  std::string name = source.definitions.define(
      getModulePath(step->getLoc()), call.method,
      ("constexpr " + call.type + " ").str(), spellInitializer(call.fields));
  call.operands.push_back(step->getResult(0));
  std::string pointers = llvm::join(
      llvm::map_range(call.operands,
                      [&](Value v) { return source.spellPointer(v); }),
      ", ");
  source.program.line("context.{0}({1},", call.method, name);
  source.program.line("    {0},",
                      call.groupsOperands ? "{" + pointers + "}" : pointers);
  source.program.line("    {{{0}, {1}});", source.spellWorkspace(step, "void"),
                      getWorkspace(step).bytes);
}
