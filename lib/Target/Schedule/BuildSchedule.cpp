//===- BuildSchedule.cpp - From an allocated module to a schedule ---------===//

#include "BuildSchedule.h"

#include "Graph/Library.h"
#include "ScheduleState.h"
#include "Target/Kernels/Launches.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;
using Steps = std::vector<rt::Step>;

static rt::TensorSlot getSlot(std::string name, Value value) {
  auto order = llvm::seq(rankOf(value));
  return {std::move(name),
          {getDType(elementOf(value)), shapeOf(value).vec()},
          {order.begin(), order.end()}};
}

static std::string getName(StringAttr given, StringRef kind, size_t number) {
  return given ? given.str() : kind.str() + std::to_string(number);
}

static void addWeight(WeightOp weight, ScheduleState &state) {
  std::vector<rt::TensorSlot> &weights = state.program.manifest.weights;
  state.addExternal(weight, weight.getKey(), rt::Space::Weight, weights.size());
  rt::TensorSlot &slot =
      weights.emplace_back(getSlot(weight.getKey().str(), weight));
  slot.isOnHost = originatesOnHost(weight);
  if (std::optional<ArrayRef<int64_t>> order = weight.getOrder()) {
    rt::Shape stored(order->size());
    for (auto [dim, size] : llvm::zip(*order, shapeOf(weight)))
      stored[dim] = size;
    slot.type = {slot.type.getElement(), stored};
    slot.order = order->vec();
  }
}

static FailureOr<rt::Call> getCall(Operation *step, ScheduleState &state) {
  Rule rule = cast<RuleOpInterface>(step).getRule();
  SmallVector<Shape> strides;
  for (Value operand : step->getOperands())
    if (!operand.getType().isIndex())
      strides.push_back(state.buffers.getView(operand).strides);
  strides.push_back(state.buffers.getView(step->getResult(0)).strides);
  auto [problem, operands, bindings] =
      LibraryCall::of(step, {rule, rule.wholeLoops(), state.target.convTF32,
                             state.target.matmulTF32, strides});
  operands.resize(rt::countOperands(problem).first);

  rt::Call call{problem, {}, {}, {}, state.getWorkspace(step)};
  for (auto [field, index] : bindings) {
    std::optional<LoopOffset> size = LoopOffset::of(index);
    if (!size || size->getRange().first < 1)
      return step->emitOpError("needs a positive size, linear in the loops");
    *rt::findSize(call.problem, field) = size->getRange().second;
    rt::Affine value(size->constant);
    for (Value loop : state.loops)
      value.factors.push_back(size->factors.lookup(loop));
    call.bindings.push_back({field.str(), std::move(value)});
  }
  for (Value operand : operands)
    call.operands.push_back(state.getAddress(operand));
  for (Value result : step->getResults())
    call.results.push_back(state.getAddress(result));
  call.results.resize(rt::countOperands(problem).second);
  return call;
}

/// The kernel that finds the moments of each channel of `conv`'s images, if it
/// is the next step.
static KernelOp findMomentsAfter(Operation *conv) {
  Operation *next = conv->getNextNode();
  while (
      !isa<StepOpInterface, WaitOp, ChannelOp, scf::ForOp, BackwardOp>(next) &&
      next->getNextNode())
    next = next->getNextNode();
  auto kernel = dyn_cast<KernelOp>(next);
  ReduceOp reduce = kernel ? kernel.getReduction() : nullptr;
  auto widening = reduce ? reduce.getInput().getDefiningOp<CastOp>() : nullptr;
  Value images = conv->getResult(0);
  if (!widening || !isa<BlockArgument>(widening.getInput()) ||
      !elementOf(widening).isF32() || reduce.getReducer() != Reducer::Moments ||
      !llvm::equal(kernel.getInputs(), ValueRange(images)) ||
      !llvm::equal(reduce.getDims(),
                   llvm::seq<int64_t>(1, rankOf(images) - 1)) ||
      sizeOf(kernel) != 3 * shapeOf(images).front() * shapeOf(images).back())
    return {};
  return kernel;
}

/// Has a convolution between norms find the statistics of the next, while its
/// result is at hand. Returns the kernel that this replaces, if any.
static KernelOp takeMoments(Operation *step, rt::Call &call,
                            ScheduleState &state) {
  auto *problem = std::get_if<rt::NormedConvProblem>(&call.problem);
  KernelOp kernel = problem && rt::hasRoomForMoments(*problem)
                        ? findMomentsAfter(step)
                        : nullptr;
  if (kernel) {
    problem->hasMoments = true;
    problem->hasAccumulator = static_cast<bool>(kernel.getAccumulator());
    call.operands.back() = state.getAddress(kernel.getAccumulator());
    call.results.back() = state.getAddress(kernel);
  }
  return kernel;
}

/// A channel's buffer takes one upload while the last is worked on, and holds
/// one download while the next is computed.
static void addTransfer(TransferOp op, ScheduleState &state, Steps &steps) {
  auto add = [&, path = getModulePath(op.getLoc()).str()](const char *name,
                                                          auto action) {
    steps.push_back({path, name, std::move(action)});
  };
  Value via = op.getChannel();
  int64_t channel = state.getChannel(via ? via : op.getResult());
  rt::Address source = state.locate(op.getSource()), result = state.locate(op);
  Strided host = Strided::of(op, state.buffers);
  rt::Transfer transfer{source,
                        result,
                        {host.sizes.begin(), host.sizes.end()},
                        {host.strides.begin(), host.strides.end()},
                        channel};
  if (!via)
    return add(op.isUpload() ? "upload" : "download", transfer);
  if (op.isUpload()) {
    transfer.to = state.locate(via);
    transfer.isEarly = true;
    add("upload", transfer);
    add("wait", rt::Wait{channel});
    add("copy", rt::Copy{transfer.to, result, bytesOf(op)});
    add("release", rt::Release{channel, state.getBuffer(via)});
  } else {
    transfer.from = state.locate(via);
    add("wait", rt::Wait{channel});
    add("copy", rt::Copy{source, transfer.from, bytesOf(op)});
    add("download", transfer);
  }
}

static LogicalResult addSteps(llvm::iterator_range<Block::iterator> ops,
                              ScheduleState &state, Steps &steps) {
  Operation *taken = nullptr;
  for (Operation &op : ops) {
    std::string path = getModulePath(op.getLoc()).str();
    if (auto loop = dyn_cast<scf::ForOp>(op)) {
      Interval range = getLoopRange(loop.getInductionVar());
      Steps body;
      state.loops.push_back(loop.getInductionVar());
      if (failed(addSteps(*loop.getBody(), state, body)))
        return failure();
      state.loops.pop_back();
      steps.push_back(
          {path, "loop", rt::Loop{range.begin, range.end, std::move(body)}});
    } else if (auto wait = dyn_cast<WaitOp>(op)) {
      if (sizeOf(wait.getPending()) > 0)
        steps.push_back(
            {path, "wait", rt::Wait{state.getChannel(wait.getPending())}});
    } else if (!isa<StepOpInterface, ChannelOp>(op) || &op == taken ||
               sizeOf(op.getResult(0)) == 0) {
      continue;
    } else if (auto channel = dyn_cast<ChannelOp>(op)) {
      if (getTransfers(channel).front().isUpload())
        steps.push_back(
            {path, "release",
             rt::Release{state.getChannel(channel), state.getBuffer(channel)}});
    } else if (auto transfer = dyn_cast<TransferOp>(op)) {
      addTransfer(transfer, state, steps);
    } else if (auto kernel = dyn_cast<KernelOp>(op)) {
      if (failed(scheduleKernel(kernel, state, steps)))
        return failure();
    } else {
      FailureOr<rt::Call> call = getCall(&op, state);
      if (failed(call))
        return failure();
      taken = takeMoments(&op, *call, state);
      steps.push_back({path, op.getName().stripDialect().str(), *call});
    }
  }
  return success();
}

static void addSignature(Block &body, ScheduleState &state) {
  auto main = cast<func::FuncOp>(body.getParentOp());
  rt::Manifest &manifest = state.program.manifest;
  for (auto [number, input] : llvm::enumerate(body.getArguments())) {
    std::string name = getName(
        main.getArgAttrOfType<StringAttr>(number, kNameAttr), "input", number);
    state.addExternal(input, name, rt::Space::Input, number);
    rt::TensorSlot &slot = manifest.inputs.emplace_back(getSlot(name, input));
    slot.isGradient = isGradientArgument(input);
    slot.isOnHost = originatesOnHost(input);
  }
  for (auto [number, output] :
       llvm::enumerate(body.getTerminator()->getOperands())) {
    std::string name =
        getName(main.getResultAttrOfType<StringAttr>(number, kNameAttr),
                "output", number);
    rt::TensorSlot &slot = manifest.outputs.emplace_back(getSlot(name, output));
    slot.isGradient = getGradient(body, number) != Gradient::None;
    slot.isOnHost = isReturnedOnHost(body, number);
  }
}

FailureOr<CompiledProgram> autochunk::buildSchedule(ModuleOp module) {
  Block *body = getMainBody(module);
  if (!body)
    return failure();
  Target target = Target::of(module);
  FailureOr<Buffers> buffers = Buffers::analyze(*body, target);
  if (failed(buffers) || failed(verifyAllocation(module, *buffers)))
    return failure();

  ScheduleState state(*buffers, target);
  auto &[manifest, schedule, kernels] = state.program;
  manifest.target.device = target.device;
  manifest.arenaBytes = getArenaBytes(module).value_or(0);
  manifest.hostArenaBytes = getHostMemory(module).arenaBytes;
  manifest.stagingBytes = getHostMemory(module).stagingBytes;
  addSignature(*body, state);
  // A launch may be built ahead of its turn, and of the weights that it reads.
  body->walk([&](WeightOp weight) { addWeight(weight, state); });
  auto turn = llvm::find_if(*body, llvm::IsaPred<BackwardOp>);
  if (failed(addSteps({body->begin(), turn}, state, schedule.forward)) ||
      failed(addSteps({turn, body->end()}, state, schedule.backward)))
    return failure();
  return std::move(state.program);
}
