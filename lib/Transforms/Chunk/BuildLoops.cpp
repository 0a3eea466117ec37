//===- BuildLoops.cpp - A plan becomes scf.for loops over slices ----------===//
//
//   %h = graph.kernel(%x)         %e = tensor.empty
//   %y = graph.conv %h, %w   =>   %y = scf.for %i iter_args(%out = %e) {
//                                   %rows = tensor.extract_slice %x[16 * %i -
//                                   1] %h = graph.kernel(%rows) tile ... %t =
//                                   graph.conv %h, %w tensor.insert_slice %t
//                                   into %out[16 * %i]
//                                 }
//
// with one such loop for each run of iterations. What is read of the host is
// uploaded in the outermost loop in which it is the same, or before them all.
//
//===----------------------------------------------------------------------===//

#include "Iterations.h"
#include "TileBuilder.h"

#include "Graph/Builder.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

namespace {
class LoopBuilder : TileBuilder {
public:
  LoopBuilder(const Program &program, const Dataflow &dataflow, Block &body)
      : TileBuilder(program, body), dataflow(dataflow), body(body),
        stored(dataflow.size()) {}

  void build(ArrayRef<Sweep> sweeps);

private:
  Operation *getStep(NodeId id) {
    return program.getValue(dataflow, id).getDefiningOp();
  }
  Value getStored(NodeId id);
  Piece getPiece(NodeId id);
  Operation *cloneWhole(Operation *op, ArrayRef<NodeId> sources);

  void buildPass(ArrayRef<Sweep> sweeps);
  bool beginSweep(Sweep planned);
  void buildWhole();
  void buildLoops();
  Location nameSweep();
  SmallVector<Value> buildTargets();
  SmallVector<Value> buildRuns(ArrayRef<Run> runs, SmallVector<Value> carried);
  std::vector<MovingBox> getMovingBoxes();
  SmallVector<Value> buildIteration(SmallVector<Value> carried);
  Piece buildStep(NodeId member, const MovingBox &loops,
                  ArrayRef<MovingBox> &boxes, bool isPartial,
                  Value accumulator);

  Value transfer(Value source, Side to, NodeId tensor);
  void upload(size_t number, const MovingBox &box);
  void store(NodeId target, Value whole);

  const Dataflow &dataflow;
  Block &body;
  std::vector<Value> stored;

  /// The sweep being built.
  Sweep sweep;
  SmallVector<Upload, 0> uploads;
  /// What the iteration has computed or uploaded so far.
  DenseMap<NodeId, Piece> pieces;
  /// For each tensor on the host that the loops read or write.
  llvm::SmallMapVector<NodeId, Value, 4> channels;
};
} // namespace

/// Inputs and weights appear when they are first needed.
Value LoopBuilder::getStored(NodeId id) {
  if (stored[id])
    return stored[id];
  Value given = program.getValue(dataflow, id);
  auto input = dyn_cast<BlockArgument>(given);
  return stored[id] = input
                          ? Value(body.getArgument(input.getArgNumber()))
                          : builder.clone(*given.getDefiningOp())->getResult(0);
}

Piece LoopBuilder::getPiece(NodeId id) {
  auto piece = pieces.find(id);
  return piece == pieces.end() ? asWhole(getStored(id)) : piece->second;
}

Operation *LoopBuilder::cloneWhole(Operation *op, ArrayRef<NodeId> sources) {
  SmallVector<Value> operands;
  for (auto [use, source] : llvm::zip(op->getOperands(), sources)) {
    Value &operand = operands.emplace_back(getPiece(source).value);
    Program::Views views = Program::getViews(use);
    for (Operation *view : llvm::reverse(views))
      operand = cloneWith(view, operand)->getResult(0);
  }
  return cloneWith(op, operands);
}

//===----------------------------------------------------------------------===//
// Transfers
//===----------------------------------------------------------------------===//

/// Moves `source`, which is a part of `tensor` or is to become one.
Value LoopBuilder::transfer(Value source, Side to, NodeId tensor) {
  Value channel = trips.empty() ? Value() : channels.lookup(tensor);
  if (channel && sizeOf(channel) < sizeOf(source))
    channel.setType(typeOf(channel).clone({sizeOf(source)}));
  Location where = program.getValue(dataflow, tensor).getLoc();
  Value result = TransferOp::create(
      builder, getModulePath(where).empty() ? *location : where,
      source.getType(), to, source, channel);
  if (!channel)
    WaitOp::create(builder, result.getLoc(), result);
  return result;
}

void LoopBuilder::upload(size_t number, const MovingBox &box) {
  NodeId tensor = uploads[number].tensor;
  Value part = extract(asWhole(stored[tensor]), box);
  pieces[tensor] = {transfer(part, Side::Device, tensor), box};
}

/// For a sweep without loops. A later one may overwrite what is stored, so no
/// two tensors can be one.
void LoopBuilder::store(NodeId target, Value whole) {
  const Node &node = dataflow[target];
  if (node->isOnHost)
    whole = transfer(whole, Side::Host, target);
  else if (node->isMove() && (!whole.getDefiningOp<TransferOp>() ||
                              llvm::is_contained(stored, whole)))
    whole = GraphBuilder(builder, whole.getLoc()).copy(whole);
  stored[target] = whole;
}

//===----------------------------------------------------------------------===//
// One iteration
//===----------------------------------------------------------------------===//

/// Boxes move linearly within the run, so one step along each loop tells how.
std::vector<MovingBox> LoopBuilder::getMovingBoxes() {
  Shape first(sweep.trips.size(), 0);
  for (auto [trip, range] : llvm::zip(first, trips))
    trip = range.begin;
  std::vector<MovingBox> boxes;
  for (Box &box : Geometry(program, dataflow, sweep, first).boxes)
    boxes.push_back(
        {box, SmallVector<Shape, 2>(trips.size(), Shape(box.size()))});
  for (auto [loop, range] : llvm::enumerate(trips)) {
    if (range.size() == 1)
      continue;
    Shape second = first;
    ++second[loop];
    Geometry next(program, dataflow, sweep, second);
    for (auto [moving, box] : llvm::zip(boxes, next.boxes))
      for (auto [step, from, to] :
           llvm::zip(moving.steps[loop], moving.first, box))
        step = to.begin - from.begin;
  }
  return boxes;
}

/// Takes those of its operands from the front of `boxes`.
Piece LoopBuilder::buildStep(NodeId member, const MovingBox &loops,
                             ArrayRef<MovingBox> &boxes, bool isPartial,
                             Value accumulator) {
  Operation *step = getStep(member);
  SmallVector<MovingBox> own = {loops};
  SmallVector<Value> operands;
  for (auto [use, source] :
       llvm::zip(step->getOperands(), dataflow[member].operands)) {
    size_t count = 1 + 2 * Program::getViews(use).size();
    operands.push_back(
        buildOperand(use, getPiece(source), boxes.take_front(count)));
    own.push_back(boxes.front());
    boxes = boxes.drop_front(count);
  }
  Piece piece{buildTile(step, operands, own, isPartial, accumulator), loops};
  piece.box.first.truncate(rankOf(piece.value));
  return piece;
}

SmallVector<Value> LoopBuilder::buildIteration(SmallVector<Value> carried) {
  for (auto [target, tensor] : llvm::zip(sweep.targets, carried))
    if (target.overwrites)
      pieces[*target.overwrites] =
          asWhole(GraphBuilder(builder, *location)
                      .reshape(tensor, dataflow[*target.overwrites]->shape));

  Shape iteration;
  for (Interval range : trips)
    iteration.push_back(range.begin);
  Tiles tiles(dataflow, sweep, iteration);
  std::vector<MovingBox> allBoxes = getMovingBoxes();
  ArrayRef<MovingBox> boxes = ArrayRef(allBoxes).drop_front(uploads.size());
  // An upload waits for its first reader.
  llvm::SmallDenseMap<NodeId, size_t> awaited;
  for (auto [number, planned] : llvm::enumerate(uploads))
    if (planned.depth == trips.size() && !trips.empty())
      awaited[planned.tensor] = number;

  SmallVector<std::pair<Piece, Value *>> lateInserts;
  for (NodeId member : sweep.members) {
    const Node &node = dataflow[member];
    for (NodeId operand : node.operands)
      if (auto found = awaited.find(operand); found != awaited.end()) {
        upload(found->second, allBoxes[found->second]);
        awaited.erase(found);
      }
    const SweepTarget *target = sweep.findTarget(member);
    MovingBox loops = boxes.consume_front();
    MovingBox owned = target ? boxes.consume_front() : MovingBox();
    Value *tensor = target && !trips.empty()
                        ? &carried[target - sweep.targets.begin()]
                        : nullptr;
    Value accumulator = target && accumulates(dataflow, *target, iteration)
                            ? extract(asWhole(*tensor), owned)
                            : Value();
    Piece piece = node->isMove() ? getPiece(node.operands.front())
                                 : buildStep(member, loops, boxes,
                                             target && tiles.isPartial(*target),
                                             accumulator);
    pieces[member] = piece;
    if (!target)
      continue;
    Piece share{extract(piece, owned), owned};
    if (!tensor) {
      store(member, share.value);
      continue;
    }
    if (node->isOnHost)
      share.value = transfer(share.value, Side::Host, member);
    // A tensor that is overwritten may still be read later in the iteration.
    if (target->overwrites)
      lateInserts.emplace_back(share, tensor);
    else
      *tensor = insert(share, *tensor);
  }
  for (auto &[share, tensor] : lateInserts)
    *tensor = insert(share, *tensor);
  return carried;
}

//===----------------------------------------------------------------------===//
// Loops
//===----------------------------------------------------------------------===//

SmallVector<Value> LoopBuilder::buildRuns(ArrayRef<Run> runs,
                                          SmallVector<Value> carried) {
  if (runs.empty())
    return buildIteration(carried);
  auto constant = [&](int64_t value) -> Value {
    return arith::ConstantIndexOp::create(builder, *location, value);
  };
  Value begin = constant(0), one = constant(1);
  for (const Run &run : runs) {
    Value end = constant(run.trips.end);
    auto loop =
        scf::ForOp::create(builder, *location, begin, end, one, carried);
    OpBuilder::InsertionGuard guard(builder);
    builder.setInsertionPointToEnd(loop.getBody());
    trips.push_back(run.trips);
    chunks.push_back(loop.getInductionVar());
    for (auto [number, planned] : llvm::enumerate(uploads))
      if (planned.depth == trips.size() && !run.inner.empty())
        upload(number, getMovingBoxes()[number]);
    scf::YieldOp::create(
        builder, *location,
        buildRuns(run.inner, SmallVector<Value>(loop.getRegionIterArgs())));
    trips.pop_back();
    chunks.pop_back();
    carried = loop.getResults();
    begin = end;
  }
  return carried;
}

Location LoopBuilder::nameSweep() {
  Location last = program.getValue(dataflow, sweep.members.back()).getLoc();
  StringRef from =
      getModulePath(program.getValue(dataflow, sweep.members.front()).getLoc());
  StringRef to = getModulePath(last);
  if (from.empty() || to.empty() || from == to)
    return last;
  return NameLoc::get(builder.getStringAttr(from + " to " + to));
}

/// The tensors that the loops fill.
SmallVector<Value> LoopBuilder::buildTargets() {
  Tiles tiles(dataflow, sweep, Shape(sweep.trips.size(), 0));
  SmallVector<Value> carried;
  for (SweepTarget &target : sweep.targets) {
    Value result = program.getValue(dataflow, target.node);
    if (!canOverwriteThroughout(dataflow, sweep, target))
      target.overwrites.reset();
    if (target.overwrites) {
      carried.push_back(
          GraphBuilder(builder, result.getLoc())
              .reshape(stored[*target.overwrites], shapeOf(result)));
      continue;
    }
    auto empty = tensor::EmptyOp::create(
        builder, result.getLoc(), shapeOf(result),
        tiles.isPartial(target) ? computeType(elementOf(result))
                                : elementOf(result));
    if (dataflow[target.node]->isOnHost)
      empty->setAttr(kHostAttr, builder.getUnitAttr());
    carried.push_back(empty);
  }
  return carried;
}

void LoopBuilder::buildLoops() {
  SmallVector<Value> carried = buildTargets();
  // A channel grows with the transfers that are built.
  auto addChannel = [&](NodeId tensor) {
    channels[tensor] = ChannelOp::create(
        builder, *location,
        RankedTensorType::get({0},
                              elementOf(program.getValue(dataflow, tensor))));
  };
  for (const Upload &planned : uploads)
    if (planned.depth > 0)
      addChannel(planned.tensor);
  for (const SweepTarget &target : sweep.targets)
    if (dataflow[target.node]->isOnHost)
      addChannel(target.node);

  carried = buildRuns(findRuns(program, dataflow, sweep), carried);
  for (auto [tensor, channel] : channels)
    if (sweep.findTarget(tensor))
      WaitOp::create(builder, *location, channel);
  for (auto [target, tensor] : llvm::zip(sweep.targets, carried)) {
    Value result = program.getValue(dataflow, target.node);
    stored[target.node] =
        tensor.getType() == result.getType()
            ? tensor
            : GraphBuilder(builder, result.getLoc())
                  .kernel(tensor, [&](GraphBuilder &b, Value sum) {
                    return b.cast(sum, elementOf(result));
                  });
  }
}

void LoopBuilder::buildWhole() {
  for (NodeId member : sweep.members) {
    const Node &node = dataflow[member];
    Value value =
        node->isMove()
            ? getPiece(node.operands.front()).value
            : cloneWhole(getStep(member), node.operands)->getResult(0);
    pieces[member] = asWhole(value);
    if (sweep.findTarget(member))
      store(member, value);
  }
}

/// Makes the uploads that lie in no loop. Returns whether they are all whole.
bool LoopBuilder::beginSweep(Sweep planned) {
  sweep = std::move(planned);
  location = nameSweep();
  pieces.clear();
  channels.clear();
  bool readsHost = false, hasNoElements = false;
  for (NodeId member : sweep.members) {
    hasNoElements |= dataflow[member]->getBytes() == 0;
    for (NodeId operand : dataflow[member].operands) {
      readsHost |= dataflow[operand]->isOnHost;
      hasNoElements |= dataflow[operand]->getBytes() == 0;
      if (dataflow[operand].isGiven)
        getStored(operand);
    }
  }
  uploads.clear();
  if (readsHost)
    uploads = findUploads(dataflow, sweep,
                          Tiles(dataflow, sweep, Shape(sweep.trips.size(), 0)));
  bool areWhole = true;
  for (auto [number, planned] : llvm::enumerate(uploads)) {
    Box whole = wholeBox(dataflow[planned.tensor]->shape);
    // Tiles are never empty, so they cannot stand for a step that is.
    if (hasNoElements && sweep.trips.empty())
      planned.box = whole;
    areWhole &= planned.box == whole;
    if (planned.depth == 0)
      upload(number, {planned.box});
  }
  return areWhole;
}

void LoopBuilder::buildPass(ArrayRef<Sweep> sweeps) {
  for (const Sweep &planned : sweeps) {
    bool uploadsWhole = beginSweep(planned);
    if (!sweep.trips.empty())
      buildLoops();
    else if (uploadsWhole)
      buildWhole();
    else
      buildIteration({});
  }
  pieces.clear();
}

void LoopBuilder::build(ArrayRef<Sweep> sweeps) {
  // Uploads may move up to the very start.
  for (NodeId id : llvm::seq(dataflow.getFirstStep()))
    if (dataflow[id]->isOnHost)
      getStored(id);
  ArrayRef<Sweep> forward = sweeps.take_until([&](const Sweep &planned) {
    return dataflow[planned.members.front()].isBackward;
  });
  buildPass(forward);
  if (isTrainingStep(program.getBody()))
    BackwardOp::create(builder, body.getParentOp()->getLoc());
  buildPass(sweeps.drop_front(forward.size()));
  cloneWhole(program.getBody().getTerminator(), dataflow.results);
}

void autochunk::buildLoops(const Program &program, const Plan &plan,
                           Block &body) {
  LoopBuilder(program, *plan.dataflow, body).build(plan.sweeps);
}
