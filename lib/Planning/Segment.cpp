#include "Segment.h"

#include "Staging.h"

#include <cmath>

using namespace autochunk;

Segment::Segment(Dataflow stretch, Shared<Tilings> &tilings)
    : dataflow(std::move(stretch)), sharedTilings(tilings),
      axes(findAxes(dataflow)) {
  for (const Axis &axis : axes)
    for (bool storesConstants : {true, false})
      if (storesConstants || Staging::hasLargeConstants(dataflow, axis))
        schedules.push_back(
            {axis, storesConstants,
             Staging(dataflow, axis, storesConstants).getLeastCost()});
}

void Segment::findStages(Schedule &schedule) const {
  auto &[axis, storesConstants, least, stages, hostBytes] = schedule;
  std::vector<Sweep> sweeps =
      Staging(dataflow, axis, storesConstants).findSweeps();
  stages.resize(sweeps.size());
  std::vector<bool> isReadLater(dataflow.size());
  for (auto [sweep, stage] :
       llvm::zip(llvm::reverse(sweeps), llvm::reverse(stages))) {
    for (NodeId member : sweep.members)
      for (NodeId operand : dataflow[member].operands)
        if (!isReadLater[operand] && !dataflow[operand].isResult &&
            !sweep.findMember(operand)) {
          isReadLater[operand] = true;
          if (dataflow[operand].getCountedBytes() > 0)
            stage.dying.push_back(operand);
          stage.dyingHostBytes += dataflow[operand].getSpilledBytes();
        }
    stage.members = std::move(sweep.members);
    for (const SweepTarget &target : sweep.targets)
      stage.targets.push_back(target.node);
  }

  least = {least.bytes, stages.empty() ? INFINITY : 0};
  int64_t stored = 0, spilled = 0;
  for (Stage &stage : stages) {
    stage.least.bytes = stored;
    for (NodeId id : stage.members)
      stage.least.seconds += dataflow[id]->wholeCost.seconds;
    for (NodeId id : stage.targets) {
      stored += dataflow[id].getCountedBytes();
      spilled += dataflow[id].getSpilledBytes();
    }
    hostBytes = std::max(hostBytes, spilled);
    spilled -= stage.dyingHostBytes;
    for (NodeId id : stage.dying)
      stored -= dataflow[id]->getBytes();
    least = {std::max(least.bytes, stage.least.bytes),
             least.seconds + stage.least.seconds};
  }
}

Excerpt Segment::getExcerpt(const Stage &stage) const {
  return {dataflow, stage.members, [&](NodeId id) {
            return findSorted(stage.members, id)
                       ? findSorted(stage.targets, id).has_value()
                       : !llvm::is_contained(stage.dying, id);
          }};
}

Tilings &Segment::getTilings(Stage &stage, const Axis &axis) {
  if (stage.tilings)
    return *stage.tilings;
  Excerpt excerpt = getExcerpt(stage);
  Signature signature = excerpt.getSignature();
  std::vector<Axis> usable;
  auto add = [&](const Axis &whole) {
    if (!llvm::all_of(stage.targets,
                      [&](NodeId id) { return whole.reaches(id); }))
      return;
    Axis part = whole.restrictedTo(excerpt);
    if (llvm::is_contained(usable, part))
      return;
    part.sign(signature);
    usable.push_back(std::move(part));
  };
  add(axis);
  if (!usable.empty())
    llvm::for_each(axes, add);
  stage.tilings = &sharedTilings.get(signature, std::move(excerpt.dataflow),
                                     std::move(usable));
  return *stage.tilings;
}

std::optional<Segment::Choice> Segment::choose(Budget budget) {
  auto &[bytes, seconds, sliding, hostBytes] = budget;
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
      double others = choice.cost.seconds - stage.least.seconds;
      auto tiling =
          getTilings(stage, schedule.axis)
              .choose({bytes - stage.least.bytes, seconds - others, sliding});
      if (!tiling)
        break;
      choice.cost = {
          std::max(choice.cost.bytes, stage.least.bytes + tiling->cost.bytes),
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
    sweeps.push_back(getExcerpt(stage).lift(stage.tilings->build(tiling)));
  return sweeps;
}
