#include "Program.h"

#include "autochunk/Analysis/CostModel.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

Program::Views Program::getViews(Value use) {
  Views views;
  while (auto view = use.getDefiningOp<ViewOpInterface>()) {
    views.push_back(view);
    use = view->getOperand(0);
  }
  return views;
}

static bool isAlike(const Producer &a, const Producer &b) {
  auto traits = [](const Producer &p) {
    return std::tie(p.kind, p.partialWidth, p.isConstant, p.isGradient,
                    p.isOnHost, p.writesStrided, p.runsInReader, p.rule,
                    p.operands, p.wholeCost);
  };
  return traits(a) == traits(b);
}

void Program::add(Value value, Producer producer, ArrayRef<NodeId> operands) {
  Type element = elementOf(value);
  producer.isGradient = isGradientArgument(value) || gradients.contains(value);
  if (isGradientArgument(value) ||
      llvm::any_of(operands, [&](NodeId id) { return late.contains(id); })) {
    late.insert(dataflow.size());
    // As any other result, it would be wanted of the forward pass.
    auto kernel = value.getDefiningOp<KernelOp>();
    producer.isGradient |= kernel && kernel.isAssertion();
  }
  producer.shape = Shape(shapeOf(value));
  producer.elementId = static_cast<unsigned>(getDType(element));
  producer.width = byteWidth(element);
  producer.partialWidth = byteWidth(computeType(element));
  Producer &added = producers.emplace_back(std::move(producer));

  SmallVector<const Producer *> &known = classes[value.getType()];
  auto *alike = llvm::find_if(
      known, [&](const Producer *p) { return isAlike(*p, added); });
  added.classId = alike == known.end() ? dataflow.size() : (*alike)->classId;
  if (alike == known.end())
    known.push_back(&added);

  values[&added] = value;
  nodes[value] = dataflow.size();
  dataflow.nodes.push_back({&added, SmallVector<NodeId, 4>(operands),
                            /*isResult=*/false,
                            added.kind != Producer::Kind::Step});
  if (auto goal = goals.find(value); goal != goals.end()) {
    sent[value] = dataflow.size();
    dataflow.nodes.push_back(
        {transport.getMove(added, goal->second), {nodes[value]}});
  }
}

/// That of a tensor in which `value` would have gaps between all its
/// dimensions, as a slice may.
static Shape getLooseShape(Value value) {
  Shape loose(shapeOf(value));
  for (int64_t &size : loose)
    size += size > 1;
  return loose;
}

bool Program::needsPacked(OpOperand &use) const {
  Views views = getViews(use.get());
  std::optional<Layout> layout =
      getLayoutThrough(views, getLooseShape(skipViews(use.get())));
  return !layout || !cast<StepOpInterface>(use.getOwner())
                         .acceptsStrides(use.getOperandNumber(),
                                         layout->strides, target.device);
}

/// A CPU takes as long for a few elements of each row as for a whole vector.
static double getRowWaste(ArrayRef<int64_t> shape, ArrayRef<Interval> loops) {
  constexpr int64_t kLanes = 16;
  while (!shape.empty() && shape.back() == 1)
    shape = shape.drop_back();
  if (shape.empty())
    return 1;
  int64_t row = std::max<int64_t>(loops[shape.size() - 1].size(), 1);
  return static_cast<double>(std::min(std::max(row, kLanes), shape.back())) /
         static_cast<double>(row);
}

/// Whether `step` finds the statistics of many rows, for one kernel that reads
/// those rows too.
static bool runsInReader(Operation *step) {
  constexpr int64_t kManyRows = 1024;
  auto kernel = dyn_cast<KernelOp>(step);
  ReduceOp reduce = kernel ? kernel.getReduction() : nullptr;
  if (!reduce || !kernel->hasOneUse() ||
      !llvm::equal(reduce.getDims(),
                   ArrayRef<int64_t>({rankOf(reduce.getInput()) - 1})))
    return false;
  Value rows = reduce.getInput();
  auto reader = dyn_cast<KernelOp>(*kernel->user_begin());
  return reader && !reader.getReduction() && sizeOf(reader) == sizeOf(rows) &&
         sizeOf(rows) >= kManyRows * shapeOf(rows).back() &&
         llvm::all_of(kernel.getInputs(), [&](Value input) {
           return llvm::is_contained(reader.getInputs(), input);
         });
}

void Program::addStep(StepOpInterface step) {
  Producer producer;
  producer.rule = getRule(step);
  for (Read &read : producer.rule.reads) {
    unsigned operand = read.operand;
    for (Operation *view : getViews(step->getOperand(operand)))
      read = read.through(getRule(view).reads.front());
    read.operand = operand;
  }

  SmallVector<NodeId> operands;
  producer.isConstant = true;
  for (OpOperand &use : step->getOpOperands()) {
    operands.push_back(getSource(use.get()));
    producer.isConstant &= dataflow[operands.back()]->isConstant;
    producer.operands.push_back(
        {step.canOverwrite(use.getOperandNumber()) &&
             llvm::all_of(getViews(use.get()), llvm::IsaPred<ReshapeOp>),
         needsPacked(use)});
  }
  producer.writesStrided = step.writesStrides(
      Layout::packed(getLooseShape(step->getResult(0))).strides);
  producer.runsInReader = runsInReader(step);
  CostModel model(step, target);
  producer.wholeCost = model.getCost();
  for (auto [number, operand] : llvm::enumerate(operands))
    if (int64_t bytes =
            producer.getUploadBytes(number, *dataflow[operand].producer);
        bytes > 0 && dataflow[operand]->kind == Producer::Kind::Weight)
      producer.wholeCost.seconds += transport.link.upload(bytes).uploadSeconds;
  producer.getCost =
      [model, isCuda = target.isCuda(),
       shape = shapeOf(step->getResult(0))](ArrayRef<Interval> loops) {
        StepCost cost = model.getCost(loops);
        cost.seconds *= isCuda ? 1 : getRowWaste(shape, loops);
        return cost;
      };
  add(step->getResult(0), std::move(producer), operands);
}

Program::Program(Block &body, const Target &target, bool keepsWeights)
    : body(body), target(target),
      transport(
          [target](int64_t bytes) {
            return CostModel::getCopySeconds(bytes, target);
          },
          target.getLink(), std::llround(target.getMachine().cacheBytes)) {
  dataflow.transport = &transport;
  for (auto [number, result] :
       llvm::enumerate(body.getTerminator()->getOperands())) {
    Gradient gradient = getGradient(body, number);
    if (isReturnedOnHost(body, number)) {
      goals[skipViews(result)] = gradient == Gradient::None
                                     ? Transport::Goal::Output
                                     : Transport::Goal::Gradient;
      continue;
    }
    if (gradient != Gradient::None)
      gradients.insert(skipViews(result));
    if (gradient == Gradient::OfInput)
      dataflow.heldBytes += bytesOf(result);
  }
  for (Value input : body.getArguments()) {
    Producer producer;
    producer.kind = Producer::Kind::Input;
    producer.isOnHost = originatesOnHost(input);
    if (isGradientArgument(input) && !producer.isOnHost)
      dataflow.heldBytes += bytesOf(input);
    add(input, producer, {});
  }
  for (WeightOp weight : body.getOps<WeightOp>()) {
    Producer producer;
    producer.kind = Producer::Kind::Weight;
    producer.isConstant = true;
    producer.isOnHost = originatesOnHost(weight) &&
                        (!keepsWeights || weight.getHome() != Home::Host);
    add(weight, producer, {});
  }
  for (RuleOpInterface op : body.getOps<RuleOpInterface>()) {
    rules[op] = op.getRule();
    if (auto step = dyn_cast<StepOpInterface>(*op))
      addStep(step);
  }
  for (Value result : body.getTerminator()->getOperands())
    dataflow.results.push_back(
        sent.lookup_or(skipViews(result), getSource(result)));
  for (KernelOp kernel : body.getOps<KernelOp>())
    if (kernel.isAssertion())
      dataflow.results.push_back(getSource(kernel));
  for (NodeId result : dataflow.results)
    dataflow.nodes[result].isResult = true;
}
