//===- ScheduleState.cpp - What the steps of one schedule share -----------===//

#include "ScheduleState.h"

#include "Target/Kernels/Parameters.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

int64_t ScheduleState::addBuffer(rt::Buffer buffer) {
  program.schedule.buffers.push_back(std::move(buffer));
  return std::ssize(program.schedule.buffers) - 1;
}

int64_t ScheduleState::addBuffer(std::string name, Place place, rt::DType type,
                                 ArrayRef<int64_t> shape) {
  rt::Space space = place.space == Place::kArena       ? rt::Space::Arena
                    : place.space == Place::kHostArena ? rt::Space::HostArena
                                                       : rt::Space::Output;
  return addBuffer({std::move(name), space, std::max<int64_t>(place.space, 0),
                    place.offset, type, shape.vec()});
}

void ScheduleState::addExternal(Value value, StringRef name, rt::Space space,
                                size_t number) {
  if (!value.use_empty())
    bufferNumbers[buffers.getView(value).buffer] = addBuffer(
        {namer.take(name, "data"), space, static_cast<int64_t>(number), 0,
         getDType(elementOf(value)), shapeOf(value).vec()});
}

int64_t ScheduleState::getBuffer(Value value) {
  unsigned number = buffers.getView(value).buffer;
  auto [entry, isNew] = bufferNumbers.try_emplace(number);
  if (isNew) {
    const Buffer &buffer = buffers.getBuffers()[number];
    Operation *op = buffer.origin.getDefiningOp();
    StringRef kind = buffer.isOnHost       ? "host"
                     : isa<ChannelOp>(op)  ? "channel"
                     : isa<TransferOp>(op) ? "in"
                                           : "out";
    entry->second =
        addBuffer(namer.take(getModulePath(op->getLoc()), kind),
                  getPlace(buffer).value_or(Place()),
                  getDType(elementOf(buffer.origin)), shapeOf(buffer.origin));
  }
  return entry->second;
}

std::optional<int64_t> ScheduleState::getWorkspace(Operation *step) {
  auto [place, bytes] = autochunk::getWorkspace(step);
  if (bytes == 0)
    return std::nullopt;
  return addBuffer(namer.take(getModulePath(step->getLoc()), "workspace"),
                   place, rt::DType::U8, bytes);
}

int64_t ScheduleState::getChannel(Value pending) {
  return channelNumbers.try_emplace(pending, channelNumbers.size())
      .first->second;
}

int64_t ScheduleState::getFault() {
  program.manifest.checksIndices = true;
  if (!fault)
    fault = addBuffer({"fault", rt::Space::Fault, 0, 0, rt::DType::I32, {}});
  return *fault;
}

int32_t ScheduleState::getMessage(const std::string &message) {
  auto [entry, isNew] =
      messageNumbers.try_emplace(message, messageNumbers.size() + 1);
  if (isNew)
    program.manifest.faults.push_back(message);
  return entry->second;
}

Index ScheduleState::getIndex(const LoopOffset &offset) const {
  Index index = offset.constant;
  for (auto [variable, factor] : offset.factors) {
    Interval range = getLoopRange(variable);
    std::string name =
        getChunkName(llvm::find(loops, variable) - loops.begin());
    index = index + (range.size() == 1
                         ? range.begin
                         : Index::variable(name, range.begin, range.end - 1)) *
                        factor;
  }
  return index;
}

rt::Operand ScheduleState::getAddress(Value value) {
  return value ? rt::Operand(locate(value)) : std::nullopt;
}

rt::Address ScheduleState::locate(Value value) {
  return {getBuffer(value),
          Parameters(loops.size())
              .toAffine(getIndex(buffers.getView(value).offset))};
}

int64_t ScheduleState::getKernel(KernelSource source, StringRef path,
                                 StringRef kind) {
  auto [entry, isNew] = kernelNumbers.try_emplace(source.define(source.symbol),
                                                  program.kernels.size());
  if (isNew) {
    program.schedule.kernels.push_back(
        {namer.take(path, kind), source.symbol, /*bytes=*/0});
    program.kernels.push_back(std::move(source));
  }
  return entry->second;
}
