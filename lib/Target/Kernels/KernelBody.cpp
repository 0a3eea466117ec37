//===- KernelBody.cpp - Scopes, lanes and memory accesses of a kernel -----===//

#include "KernelBody.h"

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

KernelBody::KernelBody(ArrayRef<KernelMemory> inputs, int64_t lanes,
                       ScheduleState &state)
    : parameters(state.loops.size()), inputs(inputs), lanes(lanes),
      state(state), reads(inputs.size()) {}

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
    return {"laneOf(" + entry->second.text + ", lane)"};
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

/// The word is a parameter, so that layers still share their kernels.
std::string KernelBody::addFault(Operation *op, std::string cause,
                                 bool isIndex) {
  if (StringRef path = getModulePath(op->getLoc()); !path.empty())
    cause += ", in " + path.str();
  if (std::string line = getSourceLine(op->getLoc()); !line.empty())
    cause += " (" + line + ")";
  std::string word = parameters.addInteger(
      "a fault", rt::encodeFault(state.getMessage(cause), isIndex));
  return word + ", " + parameters.addFault(state.getFault());
}

std::string KernelBody::spell(const Index &index) {
  magnitude = std::max(magnitude, index.magnitude());
  return index.str(parameters);
}

std::string KernelBody::spellExtent(const Twine &role, int64_t extent) {
  return parameters.addInteger("the end of " + role, extent);
}

std::string KernelBody::spellReal(Operation *op, StringRef role, double value,
                                  Type type) {
  return formatv(
      "{0}({1})", spellType(type),
      parameters.addReal(formatv("{0} of {1}", role, static_cast<void *>(op)),
                         {getDType(type), value}));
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
  // The bounds take all that is the same for every thread.
  Index uniform = parameters.getUniformPart(first), rest = first - uniform;
  SmallVector<std::string> tests;
  auto test = [&](StringRef relation, const Index &bound) {
    magnitude = std::max(magnitude, bound.magnitude());
    std::string left = spell(rest) + relation.str();
    // A test of the lane alone is decided once the lanes are unrolled.
    bool isOfLane =
        first.str() == (first.getTermsOf(kLane) + first.getConstant()).str() &&
        first.dependsOn(kLane);
    tests.push_back(
        left + (isOfLane ? bound.str() : parameters.addInteger(left, bound)));
  };
  if (index.least() < begin)
    test(" >= ", Index(begin) - uniform);
  if (index.most() >= end)
    test(" < ", Index(end) - uniform);
  return llvm::join(tests, " && ");
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

/// What is the same for all threads goes into the pointer. Tiles that differ
/// only in where they lie then share one kernel.
KernelBody::Address KernelBody::getAddress(const KernelMemory &memory,
                                           const Position &position) const {
  Index index = memory.offset;
  for (auto [coordinate, stride] : llvm::zip(position, memory.strides))
    index = index + coordinate * stride;
  Index lane = index.getTerm(kLane), first = index - lane;
  bool isAlignedVector = varies(index) && lane.str() == kLane &&
                         !varies(first) && first.isMultipleOf(lanes);
  Index base = parameters.getUniformPart(index);
  return {base, (isAlignedVector ? first : index) - base, isAlignedVector};
}

/// Lanes that read a few aligned vectors, in whatever order, each pick their
/// element out of one. Nothing if the address is not of that kind.
std::optional<Expression> KernelBody::loadFromVector(const KernelMemory &memory,
                                                     const Index &address) {
  constexpr int64_t kVectorBytes = 16, kMostVectors = 4;
  Index ofLane = address.getTermsOf(kLane);
  Index first = address - ofLane - address.getConstant();
  int64_t width = std::min(lanes, kVectorBytes / byteWidth(memory.element));
  while (!first.isMultipleOf(width))
    width /= 2;
  int64_t skipped = llvm::mod(address.getConstant() + ofLane.least(), width);
  Index offset = ofLane + (skipped - ofLane.least());
  if (width == 1 || !address.dependsOn(kLane) || first.dependsOn(kLane) ||
      offset.most() >= kMostVectors * width)
    return std::nullopt;
  first = address - offset;
  Index base = parameters.getUniformPart(first);
  Expression element{formatv(
      "loadLane<{0}>(&{1}[{2}], {3})", width,
      parameters.addPointer(spellType(memory.element), memory.buffer, base),
      spell(first - base), offset.str())};
  return isInLane ? bind(element) : computeEachLane([&] { return element; });
}

bool KernelBody::isLoadedAtOnce(Value value, const Position &position) const {
  auto argument = dyn_cast<BlockArgument>(value);
  return argument && !intercept &&
         getAddress(inputs[argument.getArgNumber()], position).isAlignedVector;
}

std::string KernelBody::locate(size_t input, const Position &position) {
  const KernelMemory &memory = inputs[input];
  auto [base, index, isAlignedVector] = getAddress(memory, position);
  if (isAlignedVector)
    reads[input].push_back(base + index + Index::variable(kLane, 0, lanes - 1));
  std::string pointer =
      parameters.addPointer(spellType(memory.element), memory.buffer, base);
  return formatv("&{0}[{1}]", pointer, spell(index));
}

Expression KernelBody::load(size_t input, const Position &position) {
  if (intercept)
    if (std::optional<Expression> element = intercept(input, position))
      return *element;
  auto [base, index, isAlignedVector] = getAddress(inputs[input], position);
  if (isAlignedVector)
    return bind(
        {"load<kLanes>(" + locate(input, position) + ")", /*isVector=*/true});
  reads[input].push_back(base + index);
  if (std::optional<Expression> element =
          loadFromVector(inputs[input], base + index))
    return *element;
  Expression element{"load(" + locate(input, position) + ")"};
  return varies(index) ? computeEachLane([&] { return element; })
                       : bind(element);
}

rt::Address KernelBody::store(const KernelMemory &memory,
                              const Position &position,
                              const Expression &value) {
  auto [base, index, isAlignedVector] = getAddress(memory, position);
  std::string element = formatv("&out[{0}]", spell(index));
  if (isAlignedVector)
    code.line("store<kLanes>({0}, {1});", element, value.text);
  else if (varies(index))
    code.line("AC_FOR_LANES(lane, kLanes) store({0}, laneOf({1}, lane));",
              element, value.text);
  else
    code.line("store({0}, {1});", element, value.text);
  return {memory.buffer, parameters.toAffine(base)};
}
