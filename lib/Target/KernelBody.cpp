//===- KernelBody.cpp - Scopes, lanes and memory accesses of a kernel -----===//

#include "KernelBody.h"

#include "autochunk/Runtime/Program.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;
using llvm::formatv;
using Expression = KernelBody::Expression;

Position autochunk::delinearize(const Index &flat, ArrayRef<int64_t> shape) {
  Position position;
  bool isOutermost = true;
  for (auto [size, stride] : llvm::zip(shape, Layout::packed(shape).strides)) {
    if (size == 1)
      position.push_back(0);
    else
      position.push_back(isOutermost ? flat / stride : flat / stride % size);
    isOutermost &= size == 1;
  }
  return position;
}

KernelBody::KernelBody(ArrayRef<KernelMemory> inputs,
                       ArrayRef<std::string> chunks, int64_t lanes,
                       Definitions &definitions)
    : inputs(inputs), chunks(chunks), lanes(lanes), definitions(definitions),
      reads(inputs.size()) {}

Expression KernelBody::compute(Value value, const Position &position) {
  std::pair key(value.getAsOpaquePointer(), std::string());
  for (const Index &index : position)
    key.second += index.str() + ",";
  auto entry = known.find(key);
  if (entry == known.end()) {
    auto argument = dyn_cast<BlockArgument>(value);
    Expression computed = argument ? load(argument.getArgNumber(), position)
                                   : computeOp(value.getDefiningOp(), position);
    entry = known.emplace(key, computed).first;
  }
  if (isInLane && entry->second.isVector)
    return {entry->second.text + ".lanes[lane]"};
  return entry->second;
}

Expression KernelBody::computeOp(Operation *op, const Position &position) {
  return TypeSwitch<Operation *, Expression>(op)
      .Case<ConstantOp, IotaOp, MapOp, CastOp, AssertOp, ReshapeOp, TransposeOp,
            BroadcastOp, SliceOp, ConcatOp, PadOp, GatherOp, ResizeOp, PoolOp>(
          [&](auto op) { return emit(op, position); });
}

Expression KernelBody::computeBroadcast(Value value, const Position &position) {
  Position source;
  for (auto [size, index] : llvm::zip(shapeOf(value), position))
    source.push_back(size == 1 ? 0 : index);
  return compute(value, source);
}

//===----------------------------------------------------------------------===//
// Names and scopes
//===----------------------------------------------------------------------===//

Expression KernelBody::bind(const Expression &value) {
  std::string name = formatv("v{0}", names++);
  code.line("auto {0} = {1};", name, value.text);
  return {name, value.isVector};
}

Index KernelBody::bindIndex(const Twine &text, int64_t extent) {
  std::string name = formatv("j{0}", names++);
  code.line("Index {0} = {1};", name, text.str());
  magnitude = std::max(magnitude, 2 * extent);
  return Index::variable(name, 0, extent - 1);
}

Expression KernelBody::declare(Type element, const Position &position,
                               StringRef initial) {
  bool isVector =
      llvm::any_of(position, [&](const Index &i) { return varies(i); });
  std::string type = spellType(computeType(element)).str();
  if (isVector)
    type = formatv("Vec<{0}, kLanes>", type);
  std::string name = formatv("v{0}", names++);
  code.line("{0} {1}{2}{3};", type, name, initial.empty() ? "" : " = ",
            initial);
  return {name, isVector};
}

void KernelBody::inScope(function_ref<void()> emitBody) {
  llvm::SaveAndRestore outerValues(known);
  emitBody();
}

std::string KernelBody::addParameter(StringRef type, StringRef name,
                                     StringRef argument) {
  for (const KernelParameter &parameter : parameters)
    if (parameter.type == type && parameter.argument == argument)
      return parameter.name;
  parameters.push_back({type.str(), name.str(), argument.str()});
  return name.str();
}

/// The word is a parameter, so that layers still share their kernels.
std::string KernelBody::addFault(Operation *op, std::string cause,
                                 bool isIndex) {
  usesFault = true;
  if (StringRef path = getModulePath(op->getLoc()); !path.empty())
    cause += ", in " + path.str();
  if (std::string line = getSourceLine(op->getLoc()); !line.empty())
    cause += " (" + line + ")";
  auto message = static_cast<int32_t>(definitions.faults.insert(cause));
  std::string word =
      addParameter("Index ", formatv("word{0}", parameters.size()).str(),
                   std::to_string(rt::encodeFault(message, isIndex)));
  return word + ", " +
         addParameter("int32_t *", "fault", "arguments.indexFault");
}

std::string KernelBody::spell(const Index &index) {
  for (const std::string &chunk : chunks)
    if (index.dependsOn(chunk))
      addParameter("Index ", chunk, chunk);
  magnitude = std::max(magnitude, index.magnitude());
  return index.str();
}

//===----------------------------------------------------------------------===//
// Lanes
//===----------------------------------------------------------------------===//

bool KernelBody::varies(const Index &index) const {
  return !isInLane && index.dependsOn(kLane);
}

Expression KernelBody::computeEachLane(function_ref<Expression()> compute) {
  std::string name = formatv("v{0}", names++);
  code.open("auto {0} = eachLane<kLanes>([&](int lane)", name);
  inScope([&] {
    llvm::SaveAndRestore scalar(isInLane, true);
    code.line("return {0};", compute().text);
  });
  code.close(");");
  return {name, /*isVector=*/true};
}

bool KernelBody::dividesLanes(const Index &index, int64_t bound) const {
  if (!varies(index) || bound <= index.least() || bound > index.most())
    return false;
  Index lane = index.getTerm(kLane), first = index - lane;
  return lane.str() != kLane || varies(first) ||
         !(first - bound).isMultipleOf(lanes);
}

std::string KernelBody::spellWithin(const Index &index, int64_t begin,
                                    int64_t end) {
  Index first = varies(index) ? index - index.getTerm(kLane) : index;
  SmallVector<std::string> tests;
  if (index.least() < begin)
    tests.push_back(formatv("{0} >= {1}", spell(first), begin));
  if (index.most() >= end)
    tests.push_back(formatv("{0} < {1}", spell(first), end));
  return llvm::join(tests, " && ");
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

/// What is the same for all threads goes into the pointer. Tiles that differ
/// only in where they lie then share one kernel.
KernelBody::Address KernelBody::getAddress(const KernelMemory &memory,
                                           const Position &position,
                                           bool isWritten) {
  Index index = memory.offset;
  for (auto [coordinate, stride] : llvm::zip(position, memory.strides))
    index = index + coordinate * stride;
  Index lane = index.getTerm(kLane), first = index - lane;
  bool isAlignedVector = varies(index) && lane.str() == kLane &&
                         !varies(first) && first.isMultipleOf(lanes);

  Index base = index.getConstant();
  for (const std::string &chunk : chunks)
    base = base + index.getTerm(chunk);
  std::string argument = memory.buffer;
  if (base.str() != "0")
    argument += formatv(" + ({0})", base.str());
  std::string pointer = addParameter(
      formatv("{0}{1} *", isWritten ? "" : "const ", spellType(memory.element))
          .str(),
      isWritten ? "out" : formatv("in{0}", parameters.size()).str(), argument);
  return {pointer, (isAlignedVector ? first : index) - base, isAlignedVector};
}

Expression KernelBody::load(size_t input, const Position &position) {
  auto [pointer, index, isAlignedVector] =
      getAddress(inputs[input], position, false);
  reads[input].push_back(index);
  std::string element = formatv("(&{0}[{1}])", pointer, spell(index));
  if (isAlignedVector)
    return bind({"load<kLanes>" + element, /*isVector=*/true});
  if (varies(index))
    return computeEachLane([&] { return Expression{"load" + element}; });
  return bind({"load" + element});
}

void KernelBody::store(const KernelMemory &memory, const Position &position,
                       const Expression &value) {
  auto [pointer, index, isAlignedVector] = getAddress(memory, position, true);
  std::string element = formatv("&{0}[{1}]", pointer, spell(index));
  if (isAlignedVector)
    code.line("store<kLanes>({0}, {1});", element, value.text);
  else if (varies(index))
    code.line("AC_FOR_LANES(lane, kLanes) store({0}, laneOf({1}, lane));",
              element, value.text);
  else
    code.line("store({0}, {1});", element, value.text);
}
