#include "autochunk/Analysis/Buffers.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

//===----------------------------------------------------------------------===//
// Offsets
//===----------------------------------------------------------------------===//

Interval autochunk::getLoopRange(Value inductionVariable) {
  scf::ForOp loop = scf::getForInductionVarOwner(inductionVariable);
  return {getConstantIntValue(loop.getLowerBound()).value_or(0),
          getConstantIntValue(loop.getUpperBound()).value_or(0)};
}

void LoopOffset::add(const LoopOffset &other, int64_t times) {
  constant += other.constant * times;
  for (auto [variable, factor] : other.factors) {
    factors[variable] += factor * times;
    if (factors[variable] == 0)
      factors.erase(variable);
  }
}

std::pair<int64_t, int64_t> LoopOffset::getRange() const {
  int64_t least = constant, most = constant;
  for (auto [variable, factor] : factors) {
    Interval range = getLoopRange(variable);
    least += factor * (factor > 0 ? range.begin : range.end - 1);
    most += factor * (factor > 0 ? range.end - 1 : range.begin);
  }
  return {least, most};
}

std::optional<LoopOffset> LoopOffset::of(AffineExpr expr, ValueRange operands) {
  if (auto constant = dyn_cast<AffineConstantExpr>(expr))
    return LoopOffset{constant.getValue(), {}};
  if (auto dim = dyn_cast<AffineDimExpr>(expr))
    return of(OpFoldResult(operands[dim.getPosition()]));
  auto binary = dyn_cast<AffineBinaryOpExpr>(expr);
  if (!binary)
    return std::nullopt;
  std::optional<LoopOffset> lhs = of(binary.getLHS(), operands);
  std::optional<LoopOffset> rhs = of(binary.getRHS(), operands);
  if (!lhs || !rhs)
    return std::nullopt;
  if (expr.getKind() == AffineExprKind::Add) {
    lhs->add(*rhs, 1);
    return lhs;
  }
  if (expr.getKind() != AffineExprKind::Mul || !rhs->factors.empty())
    return std::nullopt;
  LoopOffset product;
  product.add(*lhs, rhs->constant);
  return product;
}

std::optional<LoopOffset> LoopOffset::of(OpFoldResult index) {
  LoopOffset offset;
  if (std::optional<int64_t> constant = getConstantIntValue(index)) {
    offset.constant = *constant;
    return offset;
  }
  auto value = cast<Value>(index);
  if (auto apply = value.getDefiningOp<affine::AffineApplyOp>())
    return of(apply.getAffineMap().getResult(0), apply.getOperands());
  if (!scf::getForInductionVarOwner(value))
    return std::nullopt;
  offset.factors[value] = 1;
  return offset;
}

bool Buffer::isExternal() const {
  return isa<BlockArgument>(origin) || origin.getDefiningOp<WeightOp>();
}

//===----------------------------------------------------------------------===//
// Finding the buffers
//===----------------------------------------------------------------------===//

bool autochunk::canBeReadWith(Value value, ArrayRef<int64_t> strides,
                              const Target &target, Operation *except) {
  return llvm::all_of(value.getUses(), [&](OpOperand &use) {
    Operation *user = use.getOwner();
    if (auto view = dyn_cast<ViewOpInterface>(user)) {
      std::optional<Layout> layout = view.getLayout({Shape(strides)});
      return layout &&
             canBeReadWith(user->getResult(0), layout->strides, target);
    }
    if (isa<tensor::ExtractSliceOp>(user))
      return canBeReadWith(user->getResult(0), strides, target);
    auto step = dyn_cast<StepOpInterface>(user);
    return user == except || (step && !isa<TransferOp>(user) &&
                              step.acceptsStrides(use.getOperandNumber(),
                                                  strides, target.device));
  });
}

static bool liesApart(OffsetSizeAndStrideOpInterface a,
                      OffsetSizeAndStrideOpInterface b) {
  return llvm::any_of(
      llvm::zip(a.getStaticOffsets(), a.getStaticSizes(), b.getStaticOffsets(),
                b.getStaticSizes()),
      [](auto dim) {
        auto [first, size, other, otherSize] = dim;
        return ShapedType::isStatic(first) && ShapedType::isStatic(other) &&
               (first + size <= other || other + otherSize <= first);
      });
}

/// Whether `user` may change a tensor in place, or hand it to what does.
static bool mayWrite(Operation *user) {
  return isa<ReshapeOp>(user)
             ? llvm::any_of(user->getUsers(), mayWrite)
             : isa<tensor::InsertSliceOp, scf::ForOp, scf::YieldOp, TransferOp>(
                   user);
}

/// Whether nothing that is yet to be inserted into `whole` touches its `slice`.
static bool staysIntact(OffsetSizeAndStrideOpInterface slice, Value whole) {
  return llvm::all_of(whole.getUses(), [&](OpOperand &use) {
    auto insert = dyn_cast<tensor::InsertSliceOp>(use.getOwner());
    if (insert && &use == &insert.getDestMutable())
      return liesApart(slice, insert) && staysIntact(slice, insert);
    return !mayWrite(use.getOwner());
  });
}

/// Calls `visit` on each use of `value` or a view of it, other than by a view.
static void walkReads(Value value, function_ref<void(OpOperand &)> visit) {
  for (OpOperand &use : value.getUses()) {
    if (isa<ViewOpInterface, tensor::ExtractSliceOp>(use.getOwner()))
      walkReads(use.getOwner()->getResult(0), visit);
    else
      visit(use);
  }
}

/// Likewise, but for the reads of slices that stay intact.
static void walkEndangeredReads(Value value,
                                function_ref<void(OpOperand &)> visit) {
  for (OpOperand &use : value.getUses()) {
    auto slice = dyn_cast<tensor::ExtractSliceOp>(use.getOwner());
    if (!slice && !isa<ViewOpInterface>(use.getOwner()))
      visit(use);
    else if (!slice || !staysIntact(slice, value))
      walkReads(use.getOwner()->getResult(0), visit);
  }
}

namespace autochunk {
class BufferFinder {
public:
  explicit BufferFinder(const Target &target) : target(target) {}

  FailureOr<Buffers> run(Block &body);

private:
  LogicalResult visit(Block &block);
  LogicalResult visitLoop(scf::ForOp loop);
  LogicalResult visitStep(StepOpInterface step);
  LogicalResult visitInsert(tensor::InsertSliceOp insert);
  LogicalResult visitReturn(Operation *op);
  LogicalResult visitTurn(BackwardOp op);
  void visitView(ViewOpInterface op);
  void visitWait(WaitOp wait);

  void addBuffer(Value origin);
  void markUsed(OpOperand &use);
  FailureOr<View> getSlice(Value whole, OffsetSizeAndStrideOpInterface op);
  bool canWriteInto(StepOpInterface step, tensor::InsertSliceOp insert,
                    const View &slice);
  LogicalResult expectLastRead(OpOperand &overwriting);
  void reuseOperand(StepOpInterface step);
  bool isTooEarlyFor(unsigned output, const Buffer &buffer) const;
  void keepGradientsInBackward();

  Target target;
  Buffers result;
  /// The inserts whose source is computed in place.
  DenseSet<Operation *> direct;
};
} // namespace autochunk

void BufferFinder::addBuffer(Value origin) {
  Operation *op = origin.getDefiningOp();
  int position = op ? result.getPosition(op) : 0;
  result.views[origin] = {static_cast<unsigned>(result.buffers.size()),
                          Layout::packed(shapeOf(origin)).strides,
                          {}};
  result.buffers.push_back(
      {origin, position, position, {}, {}, originatesOnHost(origin)});
}

/// What a loop reads from outside itself stays alive until the loop ends.
void BufferFinder::markUsed(OpOperand &use) {
  Buffer &buffer = result.buffers[result.getView(use.get()).buffer];
  Operation *user =
      buffer.origin.getParentBlock()->findAncestorOpInBlock(*use.getOwner());
  if (auto loop = dyn_cast<scf::ForOp>(user))
    user = loop.getBody()->getTerminator();
  buffer.last = std::max(buffer.last, result.getPosition(user));
}

void BufferFinder::visitView(ViewOpInterface op) {
  View view = result.getView(op->getOperand(0));
  std::optional<Layout> layout = op.getLayout({view.strides});
  if (!layout) {
    result.copies.push_back(&op->getOpOperand(0));
    addBuffer(op->getResult(0));
    return;
  }
  view.strides = layout->strides;
  view.offset.constant += layout->offset;
  result.views[op->getResult(0)] = view;
}

/// Both ends of a transfer are in use until its wait.
void BufferFinder::visitWait(WaitOp wait) {
  auto settle = [&](Value value) {
    Buffer &buffer = result.buffers[result.getView(value).buffer];
    buffer.settled = result.getPosition(wait);
    buffer.last = std::max(buffer.last, buffer.settled);
  };
  Value pending = wait.getPending();
  settle(pending);
  if (auto transfer = pending.getDefiningOp<TransferOp>())
    return settle(transfer.getSource());
  for (Operation *user : pending.getUsers())
    if (isa<TransferOp>(user) && result.views.contains(user->getResult(0)))
      settle(user->getResult(0));
}

FailureOr<View> BufferFinder::getSlice(Value whole,
                                       OffsetSizeAndStrideOpInterface op) {
  View view = result.getView(whole);
  Value part =
      isa<tensor::InsertSliceOp>(op) ? op->getOperand(0) : op->getResult(0);
  if (!op.hasUnitStride() || !isModelTensor(part.getType()) ||
      rankOf(part) != rankOf(whole))
    return op->emitOpError(
        "must keep the rank, with static sizes and steps of 1");
  for (auto [index, stride, size, extent] : llvm::zip(
           op.getMixedOffsets(), view.strides, shapeOf(part), shapeOf(whole))) {
    std::optional<LoopOffset> offset = LoopOffset::of(index);
    if (!offset)
      return op->emitOpError("has an offset that is not linear in the loops");
    auto [least, most] = offset->getRange();
    if (least < 0 || most + size > extent)
      return op->emitOpError("is out of bounds in some iteration");
    view.offset.add(*offset, stride);
  }
  return view;
}

static bool isSameMemory(const View &a, const View &b) {
  LoopOffset difference = a.offset;
  difference.add(b.offset, -1);
  return a.buffer == b.buffer && difference.constant == 0 &&
         difference.factors.empty();
}

bool BufferFinder::canWriteInto(StepOpInterface step,
                                tensor::InsertSliceOp insert,
                                const View &slice) {
  Value tile = step->getResult(0);
  bool isPackedSlice = isPacked(shapeOf(tile), slice.strides);
  if (!isPackedSlice && !step.writesStrides(slice.strides))
    return false;
  if (!isPackedSlice && !tile.hasOneUse() &&
      !(staysIntact(insert, insert) &&
        canBeReadWith(tile, slice.strides, target, /*except=*/insert)))
    return false;

  // What is overwritten must have been read, or be read by this step in time.
  bool isSafe = true;
  walkEndangeredReads(insert.getDest(), [&](OpOperand &use) {
    Operation *reader = use.getOwner();
    if (reader == insert ||
        result.getPosition(reader) < result.getPosition(step))
      return;
    if (reader != step || !step.canOverwrite(use.getOperandNumber())) {
      isSafe = false;
      return;
    }
    const View &read = result.getView(use.get());
    isSafe &= isSameMemory(read, slice) &&
              (isPackedSlice ? isPacked(shapeOf(use.get()), read.strides)
                             : use.get().getType() == tile.getType() &&
                                   read.strides == slice.strides);
  });
  return isSafe;
}

LogicalResult BufferFinder::visitStep(StepOpInterface step) {
  result.steps.push_back(step);
  for (OpOperand &use : step->getOpOperands()) {
    if (use.get().getType().isIndex())
      continue;
    markUsed(use);
    if (!step.acceptsStrides(use.getOperandNumber(),
                             result.getView(use.get()).strides, target.device))
      result.copies.push_back(&use);
  }

  Value value = step->getResult(0);
  for (Operation *user : value.getUsers()) {
    auto insert = dyn_cast<tensor::InsertSliceOp>(user);
    if (!insert || insert.getSource() != value ||
        insert->getBlock() != step->getBlock() ||
        !result.views.contains(insert.getDest()))
      continue;
    FailureOr<View> slice = getSlice(insert.getDest(), insert);
    if (failed(slice))
      return failure();
    if (canWriteInto(step, insert, *slice)) {
      result.views[value] = *slice;
      direct.insert(insert);
      return success();
    }
  }
  addBuffer(value);
  return success();
}

LogicalResult BufferFinder::expectLastRead(OpOperand &overwriting) {
  Operation *writer = overwriting.getOwner();
  Value value = overwriting.get();
  while (value.getDefiningOp<ReshapeOp>())
    value = value.getDefiningOp()->getOperand(0);
  bool isLast = !result.buffers[result.getView(value).buffer].isExternal() &&
                value.getParentBlock() == writer->getBlock() &&
                !isa_and_nonnull<ViewOpInterface, tensor::ExtractSliceOp>(
                    value.getDefiningOp());
  walkEndangeredReads(value, [&](OpOperand &use) {
    isLast &= &use == &overwriting ||
              result.getPosition(use.getOwner()) < result.getPosition(writer);
  });
  if (!isLast)
    return writer->emitOpError("would overwrite a tensor that is still needed");
  markUsed(overwriting);
  return success();
}

LogicalResult BufferFinder::visitInsert(tensor::InsertSliceOp insert) {
  if (failed(expectLastRead(insert.getDestMutable())))
    return failure();
  markUsed(insert.getSourceMutable());
  if (!direct.contains(insert))
    result.copies.push_back(&insert.getSourceMutable());
  result.views[insert] = View(result.getView(insert.getDest()));
  return success();
}

LogicalResult BufferFinder::visitLoop(scf::ForOp loop) {
  if (getConstantIntValue(loop.getStep()) != 1 ||
      !getConstantIntValue(loop.getLowerBound()) ||
      getLoopRange(loop.getInductionVar()).size() < 1)
    return loop.emitOpError("needs constant bounds, a trip and a step of 1");
  for (auto [init, carried, final] :
       llvm::zip(loop.getInitArgsMutable(), loop.getRegionIterArgs(),
                 loop.getResults())) {
    if (!result.views.contains(init.get()))
      return loop.emitOpError("may carry only tensors");
    if (failed(expectLastRead(init)))
      return failure();
    View view = result.getView(init.get());
    result.views[carried] = view;
    result.views[final] = view;
  }
  if (failed(visit(*loop.getBody())))
    return failure();
  for (auto [carried, yielded] :
       llvm::zip(loop.getRegionIterArgs(), loop.getYieldedValues()))
    if (!isSameMemory(result.getView(carried), result.getView(yielded)))
      return loop.emitOpError(
          "must update the tensors that it carries in place");
  return success();
}

LogicalResult BufferFinder::visitTurn(BackwardOp op) {
  if (result.turn || op->getBlock() != result.body ||
      !isTrainingStep(*result.body))
    return op.emitOpError("belongs in a training step, once and in no loop");
  result.turn = result.getPosition(op);
  return success();
}

/// The memory of a gradient is not there until the backward pass.
bool BufferFinder::isTooEarlyFor(unsigned output, const Buffer &buffer) const {
  return result.turn && buffer.first < *result.turn &&
         getGradient(*result.body, output) != Gradient::None;
}

LogicalResult BufferFinder::visitReturn(Operation *op) {
  for (OpOperand &use : op->getOpOperands()) {
    markUsed(use);
    const View &view = result.getView(use.get());
    Buffer &buffer = result.buffers[view.buffer];
    if (buffer.isExternal() || buffer.output ||
        isTooEarlyFor(use.getOperandNumber(), buffer) ||
        bytesOf(buffer.origin) != bytesOf(use.get()) ||
        (sizeOf(use.get()) > 0 && !isPacked(shapeOf(use.get()), view.strides)))
      result.copies.push_back(&use);
    else
      buffer.output = use.getOperandNumber();
  }
  return success();
}

LogicalResult BufferFinder::visit(Block &block) {
  for (Operation &op : block) {
    LogicalResult visited =
        TypeSwitch<Operation *, LogicalResult>(&op)
            .Case([&](StepOpInterface step) { return visitStep(step); })
            .Case([&](scf::ForOp loop) { return visitLoop(loop); })
            .Case([&](tensor::InsertSliceOp op) { return visitInsert(op); })
            .Case([&](BackwardOp op) { return visitTurn(op); })
            .Case([&](ViewOpInterface view) {
              visitView(view);
              return success();
            })
            .Case([&](WaitOp wait) {
              visitWait(wait);
              return success();
            })
            .Case([&](tensor::ExtractSliceOp extract) {
              FailureOr<View> slice = getSlice(extract.getSource(), extract);
              if (succeeded(slice))
                result.views[extract] = *slice;
              return slice;
            })
            .Case<WeightOp, ChannelOp, tensor::EmptyOp>(
                [&](auto op) -> LogicalResult {
                  if (!isModelTensor(op.getType()))
                    return op.emitOpError("needs a static shape");
                  addBuffer(op);
                  return success();
                })
            .Default([&](Operation *op) -> LogicalResult {
              if (op->hasTrait<OpTrait::IsTerminator>())
                return isa<scf::YieldOp>(op) ? success() : visitReturn(op);
              if (op->getNumResults() == 1 && op->getResultTypes()[0].isIndex())
                return success();
              return op->emitOpError("has no place in a fused program");
            });
    if (failed(visited))
      return failure();
  }
  return success();
}

void BufferFinder::reuseOperand(StepOpInterface step) {
  Value value = step->getResult(0);
  Buffer &made = result.buffers[result.getView(value).buffer];
  if (made.origin != value)
    return;
  auto isInPlace = [&](OpOperand &use) {
    return step.canOverwrite(use.getOperandNumber()) &&
           bytesOf(use.get()) == bytesOf(value) &&
           isPacked(shapeOf(use.get()), result.getView(use.get()).strides);
  };
  auto tensors =
      llvm::make_filter_range(step->getOpOperands(), [](OpOperand &use) {
        return !use.get().getType().isIndex();
      });
  for (OpOperand &use : tensors) {
    unsigned number = result.getView(use.get()).buffer;
    const Buffer &read = result.buffers[number];
    if (read.isExternal() || read.last != made.first ||
        bytesOf(read.origin) != bytesOf(value))
      continue;
    if (llvm::all_of(tensors, [&](OpOperand &other) {
          return result.getView(other.get()).buffer != number ||
                 isInPlace(other);
        })) {
      made.overwrites = number;
      return;
    }
  }
}

/// An output also holds the buffers that it overwrites, one after the other.
void BufferFinder::keepGradientsInBackward() {
  for (Buffer &returned : result.buffers)
    for (Buffer *made = &returned; returned.output && made->overwrites;) {
      Buffer &earlier = result.buffers[*made->overwrites];
      if (isTooEarlyFor(*returned.output, earlier))
        made->overwrites.reset();
      else
        made = &earlier;
    }
}

FailureOr<Buffers> BufferFinder::run(Block &body) {
  result.body = &body;
  body.walk<WalkOrder::PreOrder>([&](Operation *op) {
    result.positions.try_emplace(op, result.positions.size());
    return isa<KernelOp>(op) ? WalkResult::skip() : WalkResult::advance();
  });
  for (BlockArgument argument : body.getArguments())
    addBuffer(argument);
  if (failed(visit(body)))
    return failure();
  for (Operation *step : result.steps)
    reuseOperand(cast<StepOpInterface>(step));
  keepGradientsInBackward();
  return std::move(result);
}

FailureOr<Buffers> Buffers::analyze(Block &body, const Target &target) {
  return BufferFinder(target).run(body);
}
