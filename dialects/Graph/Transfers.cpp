//===- Transfers.cpp - What lies on the host, and the ops that move it ----===//

#include "Graph/Graph.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

bool graph::originatesOnHost(Value value) {
  if (auto argument = dyn_cast<BlockArgument>(value)) {
    auto main = dyn_cast<func::FuncOp>(argument.getOwner()->getParentOp());
    return main && main.getArgAttr(argument.getArgNumber(), kHostAttr);
  }
  Operation *op = value.getDefiningOp();
  if (auto weight = dyn_cast<WeightOp>(op))
    return weight.getHome() == Home::Host || weight.getHome() == Home::Streamed;
  if (auto transfer = dyn_cast<TransferOp>(op))
    return !transfer.isUpload();
  return !isa<StepOpInterface, ChannelOp>(op) &&
         op->hasAttrOfType<UnitAttr>(kHostAttr);
}

bool graph::isReturnedOnHost(Block &body, unsigned result) {
  return cast<func::FuncOp>(body.getParentOp())
             .getResultAttr(result, kHostAttr) != nullptr;
}

/// The host's side may be any box of a packed tensor.
bool TransferOp::acceptsStrides(unsigned operand, ArrayRef<int64_t> strides,
                                rt::Device) {
  ArrayRef<int64_t> shape = shapeOf(getOperand(operand));
  if (!isUpload() || operand != 0)
    return isPacked(shape, strides);
  int64_t span = 1;
  for (auto [size, stride] :
       llvm::zip(llvm::reverse(shape), llvm::reverse(strides))) {
    if (size > 1 && stride < span)
      return false;
    span += (size - 1) * stride;
  }
  return true;
}

bool TransferOp::writesStrides(ArrayRef<int64_t> strides) {
  return !isUpload() || isPacked(shapeOf(*this), strides);
}

static bool isInLoop(Operation *op) {
  return !isa<func::FuncOp>(op->getParentOp());
}

LogicalResult TransferOp::verify() {
  Value channel = getChannel();
  if (isInLoop(*this) != static_cast<bool>(channel))
    return emitOpError("needs a channel in a loop, and has none outside");
  if (!channel)
    return success();
  if (!channel.getDefiningOp<ChannelOp>() ||
      elementOf(channel) != elementOf(*this) || sizeOf(channel) < sizeOf(*this))
    return emitOpError("needs a graph.channel that can hold its elements");
  return success();
}

LogicalResult ChannelOp::verify() {
  SmallVector<Side> sides;
  for (Operation *user : getResult().getUsers()) {
    auto transfer = dyn_cast<TransferOp>(user);
    if (transfer && transfer.getSource() != getResult())
      sides.push_back(transfer.getTo());
    else if (!isa<WaitOp>(user))
      return emitOpError("holds nothing that a step could read");
  }
  if (isInLoop(*this) || sides.empty() || !llvm::all_equal(sides))
    return emitOpError("stands before loops, for transfers in one direction");
  return success();
}

LogicalResult WaitOp::verify() {
  if (isInLoop(*this) ||
      !isa_and_nonnull<TransferOp, ChannelOp>(getPending().getDefiningOp()))
    return emitOpError("waits for a transfer or a channel, outside any loop");
  return success();
}
