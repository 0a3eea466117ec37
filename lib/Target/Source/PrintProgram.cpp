//===- PrintProgram.cpp - A schedule as the source of a program -----------===//

#include "Source.h"
#include "Target/Kernels/Parameters.h"
#include "Target/Schedule/Compiled.h"

#include "llvm/ADT/MapVector.h"

using namespace autochunk;
using llvm::formatv;
using llvm::StringRef;
using Texts = std::vector<std::string>;

//===----------------------------------------------------------------------===//
// Kernels and problems
//===----------------------------------------------------------------------===//

static std::string includeKernels(rt::Device device) {
  return formatv("#include \"autochunk/Runtime/Kernels/{0}.h\"\n",
                 device == rt::Device::Cuda ? "Cuda" : "Cpu");
}

std::string KernelSource::define(std::string_view name) const {
  if (body.empty())
    return formatv("AC_KERNEL({0}, {1}<{2}>)\n", name, launcher, reducer);
  return formatv(
      "struct {0}_body {{\n{1}};\nAC_KERNEL({0}, {2}<{3}{4}{0}_body>)\n", name,
      body, launcher, reducer, reducer.empty() ? "" : ", ");
}

std::string KernelSource::getUnit(rt::Device device) const {
  return includeKernels(device) + "using namespace autochunk::kernels;\n" +
         define(symbol);
}

/// Appends the initializer of `value`, in pieces between which a line may
/// break.
template <typename T>
static void spellValue(const T &value, const std::string &prefix,
                       Texts &pieces) {
  if constexpr (rt::Record<T>) {
    std::string opening = prefix + '{';
    forEachField(value, [&](std::string_view name, const auto &field) {
      spellValue(field, formatv("{0}.{1} = ", std::exchange(opening, ""), name),
                 pieces);
    });
    pieces.back() += '}';
  } else if constexpr (std::is_array_v<T>) {
    Texts elements;
    for (const auto &element : value)
      spellValue(element, "", elements);
    while (!elements.empty() &&
           (elements.back() == "0" || elements.back() == "{}"))
      elements.pop_back();
    pieces.push_back(prefix + '{' + llvm::join(elements, ", ") + '}');
  } else if constexpr (rt::NamedEnum<T>) {
    pieces.push_back(formatv("{0}{1}::{2}", prefix, getTypeName(value),
                             getNames(value)[static_cast<size_t>(value)]));
  } else if constexpr (std::is_same_v<T, rt::DType>) {
    pieces.push_back(prefix +
                     "DType::" + spell(value, rt::Spelling::Enumerator));
  } else if constexpr (std::is_same_v<T, double>) {
    pieces.push_back(prefix + spellNumber(value, rt::DType::F64));
  } else if constexpr (requires { value.has_value(); }) {
    if (value)
      spellValue(*value, prefix, pieces);
  } else {
    pieces.push_back(formatv("{0}{1}", prefix, value));
  }
}

/// Writes `start`, the pieces with commas between them, and `end`, in lines
/// of 80.
static void writeWrapped(SourceWriter &out, std::string start,
                         const Texts &pieces, StringRef end) {
  constexpr size_t kWidth = 80;
  std::string line = std::move(start);
  for (const std::string &piece : pieces) {
    std::string text = piece + (&piece == &pieces.back() ? "" : ",");
    if (out.getIndent() + line.size() + text.size() + 1 > kWidth)
      out.line("{0}", std::exchange(line, "    "));
    else if (&piece != &pieces.front())
      line += ' ';
    line += text;
  }
  out.line("{0}{1}", line, end);
}

/// Puts the pieces from `first` on in braces.
static void brace(Texts &pieces, size_t first) {
  pieces[first].insert(0, "{");
  pieces.back() += '}';
}

//===----------------------------------------------------------------------===//
// Steps
//===----------------------------------------------------------------------===//

/// How often each buffer is used, in the order of first use.
using Uses = llvm::MapVector<int64_t, int64_t>;

static void countUses(const rt::Step &step, Uses &uses) {
  auto count = [&](const std::vector<rt::Operand> &operands) {
    for (const rt::Operand &operand : operands)
      if (operand)
        ++uses[operand->buffer];
  };
  std::visit(
      rt::Overloaded{
          [&](const rt::Launch &launch) {
            for (const rt::Argument &argument : launch.arguments)
              if (const auto *address = std::get_if<rt::Address>(&argument))
                ++uses[address->buffer];
            count(launch.results);
          },
          [&](const rt::Call &call) {
            count(call.operands);
            count(call.results);
            if (call.workspace)
              ++uses[*call.workspace];
          },
          [&](const rt::Copy &copy) { count({copy.from, copy.to}); },
          [&](const rt::Transfer &transfer) {
            count({transfer.from, transfer.to});
          },
          [](rt::Wait) {}, [&](rt::Release release) { ++uses[release.buffer]; },
          [&](const rt::Loop &loop) {
            for (const rt::Step &inner : loop.body)
              countUses(inner, uses);
          }},
      step.action);
}

namespace {
class ProgramPrinter {
public:
  explicit ProgramPrinter(const CompiledProgram &program)
      : schedule(program.schedule), manifest(program.manifest) {
    for (size_t i = 0; i < manifest.values.size(); ++i)
      variables.push_back(formatv("arguments.values[{0}]", i));
  }

  void printPass(StringRef name, const std::vector<rt::Step> &steps) {
    undeclared.clear();
    for (const rt::Step &step : steps)
      countUses(step, undeclared);
    out.open("static void {0}(Context &context, const Arguments &arguments)",
             name);
    print(steps);
    out.close();
    out.blank();
  }

  SourceWriter problems, out;

private:
  std::string spell(const rt::Affine &affine) const {
    Index index = affine.constant;
    for (auto [name, factor] : llvm::zip(variables, affine.factors))
      index = index + Index::variable(name, 0, 0) * factor;
    return index.str();
  }

  std::string spell(const rt::Address &address) const {
    std::string name = schedule.buffers[address.buffer].name,
                offset = spell(address.offset);
    if (offset == "0")
      return name;
    return offset.starts_with('-') ? name + " - " + offset.substr(1)
                                   : name + " + " + offset;
  }

  std::string spell(const rt::Operand &operand) const {
    return operand ? spell(*operand) : "nullptr";
  }
  static std::string spell(std::monostate) { return "nullptr"; }
  static std::string spell(rt::Divisor divisor) {
    return std::to_string(divisor.value);
  }
  static std::string spell(rt::Real real) {
    return spellNumber(real.value, real.type);
  }

  void declare(const rt::Buffer &buffer) {
    constexpr const char *kMemories[] = {"inputs", "weights",   "outputs",
                                         "arena",  "hostArena", "fault"};
    std::string memory = kMemories[static_cast<int>(buffer.space)];
    if (buffer.space < rt::Space::Arena)
      memory += formatv("[{0}]", buffer.number);
    if (buffer.offset != 0)
      memory += formatv(", {0}", buffer.offset);
    out.line("auto *{0} = tensorAt<{1}>(arguments.{2}); // [{3:$[, ]}]",
             buffer.name, rt::spell(buffer.type, rt::Spelling::Cpp), memory,
             llvm::make_range(buffer.shape.begin(), buffer.shape.end()));
  }

  /// Each buffer is declared in the innermost block that has all its uses.
  void print(const std::vector<rt::Step> &steps) {
    for (const rt::Step &step : steps) {
      if (&step != &steps.front())
        out.blank();
      bool isLoop = std::holds_alternative<rt::Loop>(step.action);
      Uses uses;
      countUses(step, uses);
      for (auto [buffer, count] : uses) {
        int64_t &all = undeclared[buffer];
        if (all == 0 || (isLoop && count == all))
          continue;
        declare(schedule.buffers[buffer]);
        all = 0;
      }
      if (!isLoop)
        out.line("context.step({0}, {1});", spellString(step.module),
                 spellString(step.operation));
      std::visit([&](const auto &action) { print(step, action); }, step.action);
    }
  }

  void print(const rt::Step &, const rt::Launch &launch) {
    Texts pieces = {schedule.kernels[launch.kernel].name};
    spellValue(launch.geometry, "", pieces);
    size_t first = pieces.size();
    for (const rt::Operand &result : launch.results)
      pieces.push_back(spell(result));
    for (const rt::Argument &argument : launch.arguments)
      pieces.push_back(std::visit(
          [this](const auto &held) { return this->spell(held); }, argument));
    brace(pieces, first);
    writeWrapped(out, "launch(context, ", pieces, ");");
  }

  /// Returns its name. Equal problems share the one that their first user gave.
  template <typename P>
  std::string define(const P &problem, StringRef path) {
    Texts fields;
    spellValue(problem, "", fields);
    std::string type = std::string(P::kName) + "Problem";
    type[0] = llvm::toUpper(type[0]);
    std::string &name = problemNames[type + llvm::join(fields, "")];
    if (name.empty()) {
      name = namer.take(path, P::kName);
      writeWrapped(problems, formatv("constexpr {0} {1}", type, name), fields,
                   ";");
      problems.blank();
    }
    return name;
  }

  void print(const rt::Step &step, const rt::Call &call) {
    Texts pieces = {std::visit(
        [&](const auto &problem) { return define(problem, step.module); },
        call.problem)};
    if (!call.bindings.empty()) {
      std::string bound = namer.take(step.module, "bound");
      out.line("auto {0} = {1};", bound, std::exchange(pieces[0], bound));
      for (const rt::Binding &binding : call.bindings)
        out.line("{0}.{1} = {2};", bound, binding.field, spell(binding.value));
    }
    for (const auto *operands : {&call.operands, &call.results})
      for (const rt::Operand &operand : *operands)
        pieces.push_back(spell(operand));
    brace(pieces, 1);
    const rt::Buffer *workspace =
        call.workspace ? &schedule.buffers[*call.workspace] : nullptr;
    pieces.push_back(
        workspace
            ? formatv("{{{0}, {1}}", workspace->name, workspace->shape[0]).str()
            : "{}");
    writeWrapped(out, "context.call(", pieces, ");");
  }

  void print(const rt::Step &, const rt::Copy &copy) {
    writeWrapped(out, "context.copy(",
                 {spell(copy.to), spell(copy.from), spell(copy.bytes)}, ");");
  }

  void print(const rt::Step &, const rt::Transfer &transfer) {
    const rt::Buffer &target = schedule.buffers[transfer.to.buffer];
    Texts pieces = {std::to_string(transfer.channel), spell(transfer.to),
                    spell(transfer.from),
                    std::to_string(byteWidth(target.type))};
    for (const rt::Shape *list : {&transfer.sizes, &transfer.strides})
      pieces.push_back(formatv("{{{0:$[, ]}}",
                               llvm::make_range(list->begin(), list->end())));
    brace(pieces, 3);
    if (target.isOnHost(manifest))
      return writeWrapped(out, "context.download(", pieces, ");");
    pieces.emplace_back(transfer.isEarly ? "Start::Early" : "Start::InTurn");
    writeWrapped(out, "context.upload(", pieces, ");");
  }

  void print(const rt::Step &, const rt::Wait &wait) {
    out.line("context.wait({0});", wait.channel);
  }

  void print(const rt::Step &, const rt::Release &release) {
    const rt::Buffer &buffer = schedule.buffers[release.buffer];
    out.line("context.release({0}, {1}, {2});", release.channel, buffer.name,
             buffer.getBytes());
  }

  void print(const rt::Step &step, const rt::Loop &loop) {
    size_t depth = variables.size() - manifest.values.size();
    if (depth == 0)
      out.line("context.enterRegion({0});", spellString(step.module));
    out.open("for (int64_t {0} = {1}; {0} < {2}; ++{0})", getChunkName(depth),
             spell(loop.begin), spell(loop.end));
    variables.push_back(getChunkName(depth));
    print(loop.body);
    variables.pop_back();
    out.close();
    if (depth == 0)
      out.line("context.leaveRegion();");
  }

  const rt::Schedule &schedule;
  const rt::Manifest &manifest;
  Texts variables;
  /// The uses in this pass of each buffer, or 0 once it has been declared.
  Uses undeclared;
  Namer namer;
  llvm::StringMap<std::string> problemNames;
};
} // namespace

//===----------------------------------------------------------------------===//
// The file
//===----------------------------------------------------------------------===//

constexpr const char *kIntroduction =
    R"(// Generated by AutoChunk {0}. The arena has {1} bytes.
//
// With AutoChunk built or installed in $PREFIX, build and run this by
//
//   {2} \
//       -I $PREFIX/include -L $PREFIX/lib -lautochunk -o program
//   LD_LIBRARY_PATH=$PREFIX/lib ./program weights.safetensors \
//       inputs.safetensors outputs.safetensors

{3}#include "autochunk/Runtime/Standalone.h"

using namespace autochunk::kernels;

)";

constexpr const char *kTrainingStep =
    R"(static void step(Context &context, const Arguments &arguments) {
  if (arguments.phase != Phase::Backward)
    forward(context, arguments);
  if (arguments.phase != Phase::Forward)
    backward(context, arguments);
}

)";

constexpr const char *kMain = R"cpp(constexpr const char *kManifest = {0};

int main(int argc, char **argv) {{
  return autochunk_main(kManifest, {1}, argc, argv);
}
)cpp";

std::string CompiledProgram::printSource() const {
  rt::Device device = manifest.target.device;
  std::string text =
      formatv(kIntroduction, AUTOCHUNK_VERSION, manifest.arenaBytes,
              device == rt::Device::Cuda
                  ? "nvcc program.cu -std=c++20 -arch=native --fmad=false"
                  : "g++ program.cpp -std=c++20 -O3 -fopenmp-simd "
                    "-ffp-contract=off -fwrapv",
              includeKernels(device));
  for (auto [source, image] : llvm::zip(kernels, schedule.kernels))
    text += source.define(image.name) + '\n';

  ProgramPrinter printer(*this);
  printer.printPass("forward", schedule.forward);
  bool trains = !schedule.backward.empty();
  if (trains)
    printer.printPass("backward", schedule.backward);
  text += "using namespace autochunk::rt;\n\n" + printer.problems.str() +
          printer.out.str() + (trains ? kTrainingStep : "");

  return text + formatv(kMain, spellRawString(manifest.print()),
                        trains ? "step" : "forward")
                    .str();
}
