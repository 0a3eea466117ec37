//===- VerifyTransfers.cpp - Nothing touches what is in flight ------------===//

#include "autochunk/Analysis/Memory.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

namespace {
class TransferVerifier {
public:
  explicit TransferVerifier(const Buffers &buffers) : buffers(buffers) {}

  LogicalResult run();

private:
  /// The buffers of a transfer that has started, and what its wait names.
  struct Flight {
    Value pending;
    unsigned source, result;
  };

  unsigned getBuffer(Value value) const {
    return buffers.getView(value).buffer;
  }
  bool isOnHost(Value value) const {
    return buffers.getBuffers()[getBuffer(value)].isOnHost;
  }
  bool isArriving(unsigned buffer) const {
    return std::ranges::count(flights, buffer, &Flight::result) > 0;
  }
  LogicalResult visitStep(Operation *step);
  LogicalResult visitChannel(ChannelOp channel);
  LogicalResult visitEnd(Operation *end);

  const Buffers &buffers;
  std::vector<Flight> flights;
  /// The position of the last step that writes each buffer.
  DenseMap<unsigned, int> lastWrites;
};
} // namespace

LogicalResult TransferVerifier::visitStep(Operation *step) {
  auto transfer = dyn_cast<TransferOp>(step);
  Value channel = transfer ? transfer.getChannel() : Value();
  Value result = step->getResult(0);
  bool uploads = transfer && transfer.isUpload();
  bool isAstray = isOnHost(result) != (transfer && !uploads);
  for (OpOperand &use : step->getOpOperands()) {
    if (use.get().getType().isIndex())
      continue;
    isAstray |= isOnHost(use.get()) != (uploads && use.getOperandNumber() == 0);
    if (isArriving(getBuffer(use.get())))
      return step->emitOpError("reads a tensor before its graph.wait");
  }
  if (isAstray)
    return step->emitOpError("uses a tensor on the other side of the link; "
                             "--graph-chunk adds the transfers");
  for (const Flight &flight : flights)
    if (flight.pending != channel && (flight.source == getBuffer(result) ||
                                      flight.result == getBuffer(result)))
      return step->emitOpError("changes a tensor that is in flight");

  if (transfer && !channel)
    flights.push_back(
        {result, getBuffer(transfer.getSource()), getBuffer(result)});
  else if (transfer && !uploads)
    flights.push_back({channel, getBuffer(channel), getBuffer(result)});
  return success();
}

/// An upload through a channel may begin as soon as that is there.
LogicalResult TransferVerifier::visitChannel(ChannelOp channel) {
  for (TransferOp transfer : getTransfers(channel)) {
    unsigned source = getBuffer(transfer.getSource());
    if (transfer.isUpload() &&
        (lastWrites.lookup(source) > buffers.getPosition(channel) ||
         isArriving(source)))
      return transfer.emitOpError(
          "reads a tensor that is not complete where its channel begins");
  }
  return success();
}

LogicalResult TransferVerifier::visitEnd(Operation *end) {
  if (!flights.empty())
    return flights.front().pending.getDefiningOp()->emitOpError(
        "has no graph.wait before the end of its pass");
  for (OpOperand &use : end->getOpOperands())
    if (isOnHost(use.get()) !=
        isReturnedOnHost(buffers.getBody(), use.getOperandNumber()))
      return end->emitOpError("has a result on the other side of the link; "
                              "--graph-chunk adds the transfers");
  int position = buffers.getPosition(end);
  for (const Buffer &buffer : buffers.getBuffers())
    if (isa<BackwardOp>(end) && buffer.isSpill() && buffer.first < position &&
        position < buffer.last)
      return end->emitOpError("would lose what is in the host's arena");
  return success();
}

LogicalResult TransferVerifier::run() {
  for (Operation *step : buffers.getSteps())
    lastWrites[getBuffer(step->getResult(0))] = buffers.getPosition(step);
  // A loop is checked twice, as its next trip meets what the last has started.
  for (Operation &op : buffers.getBody()) {
    if (auto wait = dyn_cast<WaitOp>(op))
      llvm::erase_if(flights, [&](const Flight &flight) {
        return flight.pending == wait.getPending();
      });
    if (auto channel = dyn_cast<ChannelOp>(op))
      if (failed(visitChannel(channel)))
        return failure();
    if ((isa<BackwardOp>(op) || !op.getNextNode()) && failed(visitEnd(&op)))
      return failure();
    for (int trip = 0; trip < (isa<scf::ForOp>(op) ? 2 : 1); ++trip)
      if (op.walk([&](StepOpInterface step) {
              return WalkResult(visitStep(step));
            }).wasInterrupted())
        return failure();
  }
  return success();
}

LogicalResult autochunk::verifyTransfers(const Buffers &buffers) {
  return TransferVerifier(buffers).run();
}
