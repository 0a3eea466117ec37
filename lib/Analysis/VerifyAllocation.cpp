//===- VerifyAllocation.cpp - A second opinion on every placement ---------===//

#include "autochunk/Analysis/CostModel.h"
#include "autochunk/Analysis/Memory.h"

#include <map>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

namespace {
struct Claim {
  Operation *op;
  Place place;
  Lifetime lifetime;
  /// The buffer, or null for a workspace.
  const Buffer *buffer;
};

/// Cuts memory into ranges, and knows who has claimed each.
class Claims {
public:
  /// Returns the claims that `claim` overlaps while they are alive. None may
  /// begin later than it does.
  SmallVector<const Claim *> add(const Claim &claim) {
    auto [space, offset] = claim.place;
    auto end = cut({space, offset + claim.lifetime.bytes});
    auto begin = cut({space, offset});
    SmallVector<const Claim *> overlapped;
    for (auto range = begin; range != end;) {
      Owners &owners = range->second;
      llvm::erase_if(owners, [&](const Claim *owner) {
        return owner->lifetime.last < claim.lifetime.first;
      });
      overlapped.append(owners);
      owners.push_back(&claim);
      bool isSame = owners == std::prev(range)->second;
      range = isSame ? ranges.erase(range) : std::next(range);
    }
    return overlapped;
  }

private:
  using Address = std::pair<int64_t, int64_t>;
  using Owners = SmallVector<const Claim *, 2>;

  std::map<Address, Owners>::iterator cut(Address at) {
    return ranges.try_emplace(at, std::prev(ranges.upper_bound(at))->second)
        .first;
  }

  /// Each reaches from its key to the next.
  std::map<Address, Owners> ranges = {{{Place::kHostArena - 1, 0}, {}}};
};
} // namespace

static bool overwritesSafely(const Claim &made, const Claim &dying,
                             const Buffers &buffers) {
  auto step = dyn_cast<StepOpInterface>(made.op);
  if (!step || !made.buffer || !dying.buffer || made.place != dying.place ||
      made.lifetime.bytes != dying.lifetime.bytes ||
      made.lifetime.first != dying.lifetime.last)
    return false;
  return llvm::all_of(step->getOpOperands(), [&](OpOperand &use) {
    if (use.get().getType().isIndex())
      return true;
    const View &view = buffers.getView(use.get());
    return &buffers.getBuffers()[view.buffer] != dying.buffer ||
           (step.canOverwrite(use.getOperandNumber()) &&
            isPacked(shapeOf(use.get()), view.strides));
  });
}

static bool slidesSafely(const Claim &made, const Claim &dying,
                         const Buffers &buffers) {
  if (!made.buffer || !dying.buffer)
    return false;
  unsigned result = made.buffer - buffers.getBuffers().data();
  unsigned input = dying.buffer - buffers.getBuffers().data();
  return buffers.canSlide(result, input) &&
         dying.place.offset - made.place.offset >=
             buffers.getLead(result, input);
}

static LogicalResult verifyPasses(const Buffers &buffers) {
  Block &body = buffers.getBody();
  std::optional<int> turn = buffers.getTurn();
  if (!turn && isTrainingStep(body))
    return emitError(body.getParentOp()->getLoc(),
                     "a training step needs --graph-chunk to order its passes");
  for (Operation *step : turn ? buffers.getSteps() : ArrayRef<Operation *>()) {
    bool isBackward = buffers.getPosition(step) > *turn;
    auto isAbsent = [&](Place place) {
      return place.space >= 0 &&
             (getGradient(body, place.space) != Gradient::None) != isBackward;
    };
    auto liesInAbsentMemory = [&](Value value) {
      if (value.getType().isIndex())
        return false;
      const Buffer &buffer =
          buffers.getBuffers()[buffers.getView(value).buffer];
      return buffer.isExternal()
                 ? !isBackward && isGradientArgument(buffer.origin)
                 : isAbsent(getPlace(buffer).value_or(Place()));
    };
    if (llvm::any_of(step->getOperands(), liesInAbsentMemory) ||
        liesInAbsentMemory(step->getResult(0)) ||
        isAbsent(getWorkspace(step).place))
      return step->emitOpError("uses memory that only the ")
             << (isBackward ? "forward" : "backward") << " pass is given";
  }
  return success();
}

LogicalResult autochunk::verifyAllocation(ModuleOp module,
                                          const Buffers &buffers) {
  Target target = Target::of(module);
  std::optional<int64_t> arenaBytes = getArenaBytes(module);
  if (!arenaBytes)
    return emitError(module.getLoc(), "the program is not allocated");
  if (!buffers.getMissingCopies().empty())
    return buffers.getMissingCopies().front()->getOwner()->emitOpError(
        "cannot use an operand where it lies");

  if (failed(verifyTransfers(buffers)))
    return failure();

  DenseMap<int64_t, int64_t> capacities = {
      {Place::kArena, *arenaBytes},
      {Place::kHostArena, getHostMemory(module).arenaBytes}};
  std::vector<Claim> claims;
  for (const Buffer &buffer : buffers.getBuffers()) {
    if (buffer.isExternal())
      continue;
    Operation *op = buffer.origin.getDefiningOp();
    std::optional<Place> place = getPlace(buffer);
    if (!place)
      return op->emitOpError("has no place");
    if (buffer.output) {
      if (*place != Place{*buffer.output, 0})
        return op->emitOpError("is returned, but lies outside its output");
      capacities[place->space] = bytesOf(buffer.origin);
    }
    claims.push_back({op,
                      *place,
                      {bytesOf(buffer.origin), buffer.first, buffer.last},
                      &buffer});
  }
  for (Operation *step : buffers.getSteps()) {
    auto [place, bytes] = getWorkspace(step);
    if (bytes < CostModel::getWorkspaceBytes(step, target))
      return step->emitOpError("has too small a workspace");
    int position = buffers.getPosition(step);
    claims.push_back({step, place, {bytes, position, position}, nullptr});
  }

  llvm::stable_sort(claims, [](const Claim &a, const Claim &b) {
    return a.lifetime.first < b.lifetime.first;
  });
  Claims earlier;
  for (const Claim &claim : claims) {
    auto [space, offset] = claim.place;
    if (space < Place::kHostArena ||
        space >= buffers.getBody().getTerminator()->getNumOperands() ||
        offset < 0 || offset > capacities.lookup(space) - claim.lifetime.bytes)
      return claim.op->emitOpError("is placed out of bounds");
    bool isOnHost = space < 0 ? space == Place::kHostArena
                              : isReturnedOnHost(buffers.getBody(), space);
    if (isOnHost != (claim.buffer && claim.buffer->isOnHost))
      return claim.op->emitOpError("is placed on the other side of the link");
    if (offset % target.getAlignment() != 0)
      return claim.op->emitOpError("is placed at a misaligned offset");
    for (const Claim *other : earlier.add(claim))
      if (!overwritesSafely(claim, *other, buffers) &&
          !slidesSafely(claim, *other, buffers)) {
        InFlightDiagnostic error =
            claim.op->emitOpError("overlaps memory that is still in use");
        error.attachNote(other->op->getLoc()) << "which was claimed here";
        return error;
      }
  }
  return verifyPasses(buffers);
}
