#include "Segment.h"

#include "llvm/ADT/IntEqClasses.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"

#include <cmath>

using namespace autochunk;
using llvm::ArrayRef;
using llvm::SmallVector;

/// Constants up to this size are always stored, and not made in each iteration.
constexpr int64_t kSmallConstant = 16 << 10;

namespace {
/// Splits the steps of a segment into sweeps along one axis.
class Stager {
public:
  Stager(const Dataflow &dataflow, const Axis &axis, bool storesConstants);

  /// The sweeps in order, without trips, or none if they would compute too much
  /// again. One whose target the axis does not reach must run whole.
  std::vector<Sweep> run();

private:
  bool isInlineConstant(NodeId id) const {
    const Node &node = dataflow[id];
    return node->isConstant && !node.isResult && !axis.reaches(id) &&
           !storesConstants && node->getBytes() > kSmallConstant;
  }
  SmallVector<NodeId> findMembers(ArrayRef<NodeId> targets, int stage) const;
  void addSweeps(ArrayRef<NodeId> targets, int stage);

  const Dataflow &dataflow;
  const Axis &axis;
  bool storesConstants;
  std::vector<int> stages;
  std::vector<bool> isStored;
  std::vector<Sweep> sweeps;
};
} // namespace

/// Even stages hold the steps that run whole, and odd ones the loops.
Stager::Stager(const Dataflow &dataflow, const Axis &axis, bool storesConstants)
    : dataflow(dataflow), axis(axis), storesConstants(storesConstants),
      stages(dataflow.size(), -1), isStored(dataflow.size(), true) {
  for (NodeId id = dataflow.getFirstStep(); id < dataflow.size(); ++id) {
    bool loops = axis.reaches(id);
    isStored[id] = dataflow[id].isResult || (!loops && !isInlineConstant(id));
    int stage = 0;
    for (NodeId operand : dataflow[id].operands) {
      bool isBarrier =
          axis.reaches(operand) && !axis.streams(dataflow, id, operand);
      isStored[operand] = isStored[operand] || isBarrier;
      stage = std::max(stage, stages[operand] + isBarrier);
    }
    stages[id] = stage + (stage % 2 != loops);
  }
}

/// The targets, and all that they need back to what earlier stages have stored.
SmallVector<NodeId> Stager::findMembers(ArrayRef<NodeId> targets,
                                        int stage) const {
  llvm::SmallSetVector<NodeId, 16> members(targets.begin(), targets.end());
  for (size_t i = 0; i < members.size(); ++i)
    for (NodeId operand : dataflow[members[i]].operands)
      if (!isStored[operand] || (stages[operand] == stage && stage % 2 == 1))
        members.insert(operand);
  SmallVector<NodeId> sorted(members.getArrayRef());
  llvm::sort(sorted);
  return sorted;
}

/// Targets that share a member share a loop.
void Stager::addSweeps(ArrayRef<NodeId> targets, int stage) {
  bool loops = stage % 2 == 1;
  SmallVector<NodeId> members =
      loops ? findMembers(targets, stage) : SmallVector<NodeId>(targets);
  auto indexOf = [&](NodeId id) {
    return llvm::lower_bound(members, id) - members.begin();
  };
  llvm::IntEqClasses classes(members.size());
  for (auto [index, member] : llvm::enumerate(members))
    for (NodeId operand : dataflow[member].operands)
      if (loops && llvm::binary_search(members, operand))
        classes.join(index, indexOf(operand));
  llvm::MapVector<unsigned, SmallVector<NodeId>> groups;
  for (NodeId target : targets)
    groups[classes.findLeader(indexOf(target))].push_back(target);
  for (ArrayRef<NodeId> group : llvm::make_second_range(groups)) {
    Sweep &sweep = sweeps.emplace_back();
    sweep.members = findMembers(group, stage);
    for (NodeId target : group)
      sweep.targets.push_back({target});
  }
}

std::vector<Sweep> Stager::run() {
  constexpr size_t kMostRunsPerStep = 12;
  std::vector<SmallVector<NodeId>> targets(*llvm::max_element(stages) + 1);
  for (NodeId id = dataflow.getFirstStep(); id < dataflow.size(); ++id)
    if (isStored[id])
      targets[stages[id]].push_back(id);
  size_t runs = 0;
  for (auto [stage, ofStage] : llvm::enumerate(targets)) {
    size_t before = sweeps.size();
    addSweeps(ofStage, static_cast<int>(stage));
    for (const Sweep &sweep : ArrayRef(sweeps).drop_front(before))
      runs += sweep.members.size();
    if (runs > kMostRunsPerStep * (dataflow.size() - dataflow.getFirstStep()))
      return {};
  }
  return std::move(sweeps);
}

Segment::Segment(Dataflow stretch)
    : dataflow(std::move(stretch)), axes(findAxes(dataflow)) {
  bool hasLargeConstants = llvm::any_of(dataflow.nodes, [](const Node &node) {
    return !node.isGiven && node->isConstant &&
           node->getBytes() > kSmallConstant;
  });
  for (const Axis &axis : axes) {
    schedules.push_back({axis, /*storesConstants=*/true});
    if (hasLargeConstants)
      schedules.push_back({axis, /*storesConstants=*/false});
  }
}

void Segment::findStages(Schedule &schedule) {
  auto &[axis, storesConstants, least, stages] = schedule;
  std::vector<Sweep> sweeps = Stager(dataflow, axis, storesConstants).run();
  least = {0, sweeps.empty() ? INFINITY : 0};
  std::vector<SmallVector<NodeId, 2>> dying(sweeps.size());
  std::vector<bool> isReadLater(dataflow.size());
  for (auto [sweep, dead] :
       llvm::zip(llvm::reverse(sweeps), llvm::reverse(dying))) {
    for (NodeId member : sweep.members)
      for (NodeId operand : dataflow[member].operands)
        if (!sweep.findMember(operand) && !isReadLater[operand]) {
          isReadLater[operand] = true;
          if (!dataflow[operand].isResult &&
              dataflow[operand].getCountedBytes() > 0)
            dead.push_back(operand);
        }
  }

  stages.reserve(sweeps.size());
  int64_t stored = 0;
  for (auto [sweep, dead] : llvm::zip(sweeps, dying)) {
    int64_t before = stored;
    for (const SweepTarget &target : sweep.targets)
      stored += dataflow[target.node].getCountedBytes();
    for (NodeId id : dead)
      stored -= dataflow[id]->getBytes();
    const Axis *first =
        axis.reaches(sweep.targets.front().node) ? &axis : nullptr;
    stages.push_back(
        {Tilings(dataflow, std::move(sweep), dead, first, axes), before});
    least = {std::max(least.bytes, before),
             least.seconds + stages.back().tilings.getLeastSeconds()};
  }
}

std::optional<Segment::Choice> Segment::choose(Budget budget) {
  auto &[bytes, seconds, sliding] = budget;
  std::optional<Choice> best;
  for (auto [number, schedule] : llvm::enumerate(schedules)) {
    if (schedule.stages.empty() && schedule.mayFit(budget)) {
      findStages(schedule);
      if (!schedule.mayFit(budget))
        schedule.stages = std::vector<Stage>();
    }
    if (!schedule.mayFit(budget))
      continue;
    Choice choice{{0, schedule.least.seconds}, static_cast<unsigned>(number)};
    // The later stages compute the most, and so are the likeliest not to fit.
    for (Stage &stage : llvm::reverse(schedule.stages)) {
      double others = choice.cost.seconds - stage.tilings.getLeastSeconds();
      auto tiling = stage.tilings.choose(
          {bytes - stage.storedBytes, seconds - others, sliding});
      if (!tiling)
        break;
      choice.cost = {
          std::max(choice.cost.bytes, stage.storedBytes + tiling->cost.bytes),
          others + tiling->cost.seconds};
      choice.tilings.push_back(*tiling);
    }
    if (choice.tilings.size() == schedule.stages.size()) {
      std::reverse(choice.tilings.begin(), choice.tilings.end());
      seconds = choice.cost.seconds;
      best = std::move(choice);
    }
  }
  return best;
}

std::vector<Sweep> Segment::build(const Choice &choice) const {
  std::vector<Sweep> sweeps;
  for (auto [stage, tiling] :
       llvm::zip(schedules[choice.schedule].stages, choice.tilings))
    sweeps.push_back(stage.tilings.build(tiling));
  return sweeps;
}
