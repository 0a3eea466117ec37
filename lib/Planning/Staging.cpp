#include "Staging.h"

#include "llvm/ADT/IntEqClasses.h"
#include "llvm/ADT/Sequence.h"

#include <bit>
#include <numeric>

using namespace autochunk;
using llvm::ArrayRef;
using llvm::SmallVector;

/// Stages of steps that run whole alternate with stages of loops.
static bool isLoop(size_t stage) { return stage % 2 == 1; }

/// Small constants are always stored, and not made in each iteration.
static bool isLargeConstant(const Dataflow &dataflow, const Axis &axis,
                            NodeId id) {
  constexpr int64_t kSmallConstant = 16 << 10;
  const Node &node = dataflow[id];
  return node->isConstant && !node.isResult && !axis.reaches(id) &&
         node->getBytes() > kSmallConstant;
}

bool Staging::hasLargeConstants(const Dataflow &dataflow, const Axis &axis) {
  return llvm::any_of(
      llvm::seq(dataflow.getFirstStep(), dataflow.size()),
      [&](NodeId id) { return isLargeConstant(dataflow, axis, id); });
}

Staging::Staging(const Dataflow &dataflow, const Axis &axis,
                 bool storesConstants)
    : dataflow(dataflow), stages(dataflow.size(), -1),
      isStored(dataflow.size(), true) {
  for (NodeId id : llvm::seq(dataflow.getFirstStep(), dataflow.size())) {
    bool loops = axis.reaches(id);
    isStored[id] =
        dataflow[id].isResult ||
        (!loops && (storesConstants || !isLargeConstant(dataflow, axis, id)));
    int stage = 0;
    for (NodeId operand : dataflow[id].operands) {
      bool isBarrier =
          axis.reaches(operand) && !axis.streams(dataflow, id, operand);
      if (isBarrier)
        isStored[operand] = true;
      stage = std::max(stage, stages[operand] + isBarrier);
    }
    stages[id] = stage + (isLoop(stage) != loops);
    numStages = std::max(numStages, stages[id] + 1);
  }
}

/// Numbers the stored steps in the order in which they run. Those of one stage
/// of loops share a number, as their order is not yet known.
std::vector<int> Staging::getTurns() const {
  auto steps = llvm::seq(dataflow.getFirstStep(), dataflow.size());
  SmallVector<int, 64> next(numStages + 1);
  for (NodeId id : steps)
    next[stages[id] + 1] += isStored[id];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<int> turns(dataflow.size());
  for (NodeId id : steps)
    if (isStored[id])
      turns[id] = isLoop(stages[id]) ? next[stages[id]] : next[stages[id]]++;
  return turns;
}

/// A step that is not stored runs in each stage that needs it, and one that is
/// stays alive until the last of them.
SweepCost Staging::getLeastCost() const {
  struct Need {
    /// Stages that are 64 apart share a bit, and so count once.
    uint64_t stages = 0;
    int lastTurn = -1;
  };
  struct Turn {
    /// What it adds to the stored bytes, and what it needs beside them.
    int64_t growth = 0, bytes = 0;
  };
  std::vector<int> turnOf = getTurns();
  std::vector<Need> needs(dataflow.size());
  std::vector<Turn> turns(*llvm::max_element(turnOf) + 1);
  SweepCost least;
  for (NodeId id = dataflow.size(); id-- > 0;) {
    const Node &node = dataflow[id];
    Need need = needs[id];
    int64_t bytes = isStored[id] ? node.getCountedBytes() : 0;
    if (!node.isResult && need.lastTurn >= 0)
      turns[need.lastTurn].growth -= bytes;
    if (node.isGiven)
      continue;
    if (isStored[id]) {
      need = {uint64_t{1} << stages[id] % 64, turnOf[id]};
      Turn &turn = turns[turnOf[id]];
      turn.growth += bytes;
      bool mayOverwrite = llvm::any_of(
          node->operands, std::mem_fn(&Producer::Operand::canOverwrite));
      if (!isLoop(stages[id]))
        turn.bytes =
            node->wholeCost.workspaceBytes + (mayOverwrite ? 0 : bytes);
    }
    least.seconds += std::popcount(need.stages) * node->wholeCost.seconds;
    for (NodeId operand : node.operands)
      needs[operand] = {needs[operand].stages | need.stages,
                        std::max(needs[operand].lastTurn, need.lastTurn)};
  }
  int64_t stored = 0;
  for (Turn turn : turns) {
    least.bytes = std::max(least.bytes, stored + turn.bytes);
    stored += turn.growth;
  }
  return least;
}

class Staging::MemberFinder {
public:
  explicit MemberFinder(const Staging &staging)
      : staging(staging), dataflow(staging.dataflow),
        positions(dataflow.size(), kAbsent) {}

  /// Adds the sweeps that store `targets`, which are of one stage. Targets that
  /// share a member share a sweep.
  void addSweeps(ArrayRef<NodeId> targets, std::vector<Sweep> &sweeps);

private:
  static constexpr unsigned kAbsent = -1;

  void findMembers(ArrayRef<NodeId> targets);

  const Staging &staging;
  const Dataflow &dataflow;
  std::vector<NodeId> members;
  /// Where each node is among them.
  std::vector<unsigned> positions;
};

/// The targets, and all that they need back to what earlier stages have stored.
void Staging::MemberFinder::findMembers(ArrayRef<NodeId> targets) {
  for (NodeId member : members)
    positions[member] = kAbsent;
  members = targets;
  for (size_t i = 0; i < members.size(); ++i)
    for (NodeId operand : dataflow[members[i]].operands)
      if (!staging.isStored[operand] &&
          std::exchange(positions[operand], 0) == kAbsent)
        members.push_back(operand);
  std::ranges::sort(members);
  for (auto [position, member] : llvm::enumerate(members))
    positions[member] = position;
}

void Staging::MemberFinder::addSweeps(ArrayRef<NodeId> targets,
                                      std::vector<Sweep> &sweeps) {
  findMembers(targets);
  llvm::IntEqClasses classes(members.size());
  for (NodeId member : members)
    for (NodeId operand : dataflow[member].operands)
      if (positions[operand] != kAbsent)
        classes.join(positions[member], positions[operand]);
  classes.compress();

  SmallVector<unsigned> sweepOfClass(classes.getNumClasses(), kAbsent);
  for (NodeId target : targets) {
    unsigned &number = sweepOfClass[classes[positions[target]]];
    if (number == kAbsent) {
      number = sweeps.size();
      sweeps.emplace_back();
    }
    sweeps[number].targets.push_back({target});
  }
  for (NodeId member : members)
    sweeps[sweepOfClass[classes[positions[member]]]].members.push_back(member);
}

std::vector<Sweep> Staging::findSweeps() const {
  constexpr size_t kMostRunsPerStep = 12;
  auto steps = llvm::seq(dataflow.getFirstStep(), dataflow.size());
  std::vector<SmallVector<NodeId>> targets(numStages);
  for (NodeId id : steps)
    if (isStored[id])
      targets[stages[id]].push_back(id);

  std::vector<Sweep> sweeps;
  sweeps.reserve(llvm::count(isStored, true) - dataflow.getFirstStep());
  MemberFinder finder(*this);
  size_t runs = 0;
  for (auto [stage, ofStage] : llvm::enumerate(targets)) {
    size_t before = sweeps.size();
    if (isLoop(stage))
      finder.addSweeps(ofStage, sweeps);
    else
      for (NodeId target : ofStage)
        finder.addSweeps(target, sweeps);
    for (const Sweep &sweep : ArrayRef(sweeps).drop_front(before))
      runs += sweep.members.size();
    if (runs > kMostRunsPerStep * steps.size())
      return {};
  }
  return sweeps;
}
