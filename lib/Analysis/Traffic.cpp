#include "autochunk/Analysis/Traffic.h"

#include "autochunk/Analysis/CostModel.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

Strided::Strided(ArrayRef<int64_t> shape, ArrayRef<int64_t> steps) {
  for (auto [size, stride] : llvm::zip(shape, steps)) {
    if (size == 1)
      continue;
    if (!sizes.empty() && strides.back() == size * stride) {
      sizes.back() *= size;
      strides.back() = stride;
    } else {
      sizes.push_back(size);
      strides.push_back(stride);
    }
  }
  if (sizes.empty())
    sizes = strides = {1};
}

static Value getHostSide(TransferOp transfer) {
  return transfer.isUpload() ? transfer.getSource() : transfer.getResult();
}

Strided Strided::of(TransferOp transfer, const Buffers &buffers) {
  return {shapeOf(transfer), buffers.getView(getHostSide(transfer)).strides};
}

SmallVector<TransferOp> autochunk::getTransfers(ChannelOp channel) {
  SmallVector<TransferOp> transfers;
  for (Operation *user : channel->getUsers())
    if (auto transfer = dyn_cast<TransferOp>(user))
      transfers.push_back(transfer);
  llvm::sort(transfers, [](Operation *a, Operation *b) {
    while (!a->getBlock()->findAncestorOpInBlock(*b))
      a = a->getParentOp();
    return a->isBeforeInBlock(a->getBlock()->findAncestorOpInBlock(*b));
  });
  return transfers;
}

size_t Traffic::getLeg(Operation *op) const {
  return legs.at(buffers.getBody().findAncestorOpInBlock(*op));
}

LinkUse Traffic::getUse(TransferOp transfer) const {
  if (sizeOf(transfer) == 0)
    return {};
  Strided host = Strided::of(transfer, buffers);
  int64_t runs =
      sizeOf(transfer) / (host.strides.back() == 1 ? host.sizes.back() : 1);
  Link link = target.getLink();
  return transfer.isUpload() ? link.upload(bytesOf(transfer), runs)
                             : link.download(bytesOf(transfer), runs);
}

void Traffic::addLeg(Operation &op, ArrayRef<int64_t> liveBytes) {
  Leg &leg = itinerary.legs.emplace_back();
  Operation *next = op.getNextNode();
  for (int position = buffers.getPosition(&op);
       position < (next ? buffers.getPosition(next) : buffers.getEndPosition());
       ++position)
    leg.liveBytes = std::max(leg.liveBytes, liveBytes[position]);

  op.walk([&](StepOpInterface step) {
    double times = 1;
    for (Operation *inner = step; inner != &op;) {
      inner = inner->getParentOp();
      times *= static_cast<double>(
          getLoopRange(cast<scf::ForOp>(inner).getInductionVar()).size());
    }
    auto transfer = dyn_cast<TransferOp>(*step);
    if (!transfer) {
      leg.seconds += times * CostModel(step, target).getCost().seconds;
      return;
    }
    total.add(getUse(transfer), times);
    if (!transfer.getChannel())
      return;
    leg.inside.add(getUse(transfer), times);
    leg.seconds += times * CostModel::getCopySeconds(bytesOf(transfer), target);
  });
  // Nothing hides the last download of a loop.
  if (auto wait = dyn_cast<WaitOp>(op))
    if (auto channel = wait.getPending().getDefiningOp<ChannelOp>())
      leg.inside = getUse(getTransfers(channel).back());
  double linkSeconds = target.getLink().getSeconds(leg.inside);
  leg.isLinkBound = linkSeconds > leg.seconds;
  leg.seconds = std::max(leg.seconds, linkSeconds);
}

/// Uploads keep their order, so none passes a loop that has its own. The first
/// through a channel is like one outside.
void Traffic::addCrossings() {
  size_t barrier = 0;
  // For each buffer on the host: its download, or else when loops have filled
  // it.
  DenseMap<unsigned, size_t> downloads, filled;
  auto getBuffer = [&](TransferOp transfer) {
    return buffers.getView(getHostSide(transfer)).buffer;
  };
  auto add = [&](Operation *start, TransferOp transfer, size_t wait) {
    LinkUse use = getUse(transfer);
    unsigned buffer = getBuffer(transfer);
    Crossing crossing{transfer.isUpload(),
                      bytesOf(start->getResult(0)),
                      use.uploadSeconds + use.downloadSeconds,
                      getLeg(start),
                      wait,
                      std::max(barrier, filled.lookup(buffer))};
    if (!crossing.isUpload)
      downloads[buffer] = starts.size();
    else if (downloads.contains(buffer))
      crossing.source = downloads[buffer];
    itinerary.crossings.push_back(crossing);
    starts.push_back(start);
  };

  for (auto [leg, op] : llvm::enumerate(ops)) {
    if (isa<BackwardOp>(op) || itinerary.legs[leg].inside.uploadBytes > 0)
      barrier = leg + 1;
    if (auto transfer = dyn_cast<TransferOp>(op))
      add(op, transfer, leg + 1);
    if (auto channel = dyn_cast<ChannelOp>(op))
      if (TransferOp first = getTransfers(channel).front(); first.isUpload())
        add(op, first, getLeg(first));
    if (auto wait = dyn_cast<WaitOp>(op))
      if (auto channel = wait.getPending().getDefiningOp<ChannelOp>())
        for (TransferOp transfer : getTransfers(channel))
          filled[getBuffer(transfer)] = leg + 1;
  }
}

/// A download must end before its source is changed or its result is used.
void Traffic::boundDownloads() {
  size_t passEnd = ops.size() - 1;
  DenseMap<unsigned, size_t> nextTouch;
  auto getBuffer = [&](Value value) { return buffers.getView(value).buffer; };
  auto crossing = itinerary.crossings.rbegin();
  for (size_t leg = ops.size(); leg-- > 0;) {
    if (crossing != itinerary.crossings.rend() && crossing->start == leg) {
      if (!crossing->isUpload) {
        auto download = cast<TransferOp>(ops[leg]);
        crossing->bound = passEnd;
        for (Value value : {download.getSource(), download.getResult()})
          crossing->bound = std::min(
              crossing->bound, nextTouch.lookup_or(getBuffer(value), passEnd));
      }
      ++crossing;
    }
    if (isa<BackwardOp>(ops[leg]))
      passEnd = leg;
    if (auto channel = dyn_cast<ChannelOp>(ops[leg]))
      for (TransferOp transfer : getTransfers(channel))
        nextTouch[getBuffer(getHostSide(transfer))] = leg;
    ops[leg]->walk([&](StepOpInterface step) {
      unsigned written = getBuffer(step->getResult(0));
      nextTouch[written] = leg;
      if (auto overwritten = buffers.getBuffers()[written].overwrites)
        nextTouch[*overwritten] = leg;
      if (auto transfer = dyn_cast<TransferOp>(*step))
        nextTouch[getBuffer(getHostSide(transfer))] = leg;
    });
  }
}

/// A weight that is sent in a loop, or in pieces, cannot simply take the place
/// of its uploads.
void Traffic::findWeights() {
  auto getWeight = [&](TransferOp transfer) {
    unsigned buffer = buffers.getView(transfer.getSource()).buffer;
    return buffers.getBuffers()[buffer].origin.getDefiningOp<WeightOp>();
  };
  DenseSet<Operation *> sliced;
  for (Operation *step : buffers.getSteps())
    if (auto transfer = dyn_cast<TransferOp>(step))
      if (transfer.getChannel() ||
          !isPacked(shapeOf(transfer),
                    buffers.getView(transfer.getSource()).strides))
        sliced.insert(getWeight(transfer));

  DenseMap<Operation *, size_t> numbers;
  for (auto [crossing, start] : llvm::zip(itinerary.crossings, starts)) {
    auto transfer = dyn_cast<TransferOp>(start);
    WeightOp weight = transfer ? getWeight(transfer) : WeightOp();
    if (!weight || weight.getHome() != Home::Host || sizeOf(weight) == 0 ||
        sliced.contains(weight))
      continue;
    auto [entry, isNew] = numbers.try_emplace(weight, weights.size());
    crossing.weight = entry->second;
    if (isNew) {
      weights.push_back(weight);
      weightBytes.push_back(Target::getKeptBytes(bytesOf(weight)));
    }
  }
}

Traffic::Traffic(const Buffers &buffers, const Target &target,
                 ArrayRef<int64_t> liveBytes)
    : buffers(buffers), target(target) {
  for (Operation &op : buffers.getBody()) {
    legs[&op] = ops.size();
    ops.push_back(&op);
    addLeg(op, liveBytes);
  }
  addCrossings();
  boundDownloads();
  findWeights();
}

void Traffic::reorder() const {
  // Before a leg's own op come the waits that were put off, and then the
  // starts.
  enum Rank : uint8_t { Wait, Start, Own };
  using Key = std::pair<size_t, Rank>;
  auto keys = llvm::map_to_vector(llvm::seq(ops.size()),
                                  [](size_t leg) { return Key(leg, Own); });
  for (auto [crossing, start] : llvm::zip(itinerary.crossings, starts)) {
    if (!crossing.isUpload) {
      keys[getLeg(start) + 1] = {crossing.wait, Wait};
      continue;
    }
    Key key{crossing.start, Start};
    for (Operation *op = start; op && key < keys[getLeg(op)];
         op = op->getNumOperands() ? op->getOperand(0).getDefiningOp()
                                   : nullptr)
      keys[getLeg(op)] = key;
  }
  auto order = llvm::to_vector(llvm::seq(ops.size()));
  llvm::stable_sort(order,
                    [&](size_t a, size_t b) { return keys[a] < keys[b]; });
  Block &body = buffers.getBody();
  for (size_t leg : order)
    ops[leg]->moveBefore(&body, body.end());
}
