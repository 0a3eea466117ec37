//===- Profile.cpp - Where the time of one call goes ----------------------===//

#include "Profile.h"

#include <map>

namespace autochunk::run {

Results summarize(const rt::Profile &profile) {
  struct Total {
    const rt::StepProfile *step;
    int64_t calls = 0;
    double seconds = 0;
  };
  std::vector<Total> totals;
  std::map<std::pair<std::string_view, std::string_view>, size_t> positions;
  double whole = 0;
  for (const rt::StepProfile &step : profile) {
    auto [entry, isNew] =
        positions.try_emplace({step.module, step.operation}, totals.size());
    if (isNew)
      totals.push_back({&step});
    ++totals[entry->second].calls;
    totals[entry->second].seconds += step.seconds;
    whole += step.seconds;
  }
  std::ranges::sort(totals, std::greater(), &Total::seconds);

  Results rows = Results::array();
  for (const auto &[step, calls, seconds] : totals)
    rows.push_back({{"module", step->module},
                    {"operation", step->operation},
                    {"calls", calls},
                    {"ms", 1e3 * seconds},
                    {"share", whole > 0 ? seconds / whole : 0}});
  return rows;
}

double getWaitingSeconds(const rt::Profile &profile) {
  double seconds = 0;
  for (const rt::StepProfile &step : profile)
    seconds += step.isWait ? step.seconds : 0;
  return seconds;
}

Results toTrace(const rt::Profile &profile, const std::string &device) {
  // Regions have their own track, as rounding could break their nesting.
  enum Track : uint8_t { Regions = 1, Steps = 2 };
  Results events = Results::array();
  auto addName = [&](const char *kind, Track track, const std::string &name) {
    events.push_back({{"ph", "M"},
                      {"name", kind},
                      {"pid", 1},
                      {"tid", track},
                      {"args", {{"name", name}}}});
  };
  auto addSpan = [&](Track track, const std::string &name,
                     const rt::StepProfile &first,
                     const rt::StepProfile &last) {
    double seconds = last.startSeconds - first.startSeconds + last.seconds;
    events.push_back({{"ph", "X"},
                      {"name", name},
                      {"pid", 1},
                      {"tid", track},
                      {"ts", 1e6 * first.startSeconds},
                      {"dur", 1e6 * seconds}});
  };
  addName("process_name", Regions, device);
  addName("thread_name", Regions, "chunked regions");
  addName("thread_name", Steps, "steps");

  for (size_t i = 0, regionBegin = 0; i < profile.size(); ++i) {
    const rt::StepProfile &step = profile[i];
    addSpan(Steps,
            step.module.empty() ? step.operation
                                : step.module + ": " + step.operation,
            step, step);
    events.back()["cat"] = step.operation;
    if (i + 1 < profile.size() && profile[i + 1].region == step.region)
      continue;
    if (!step.region.empty())
      addSpan(Regions, step.region, profile[regionBegin], step);
    regionBegin = i + 1;
  }
  return {{"displayTimeUnit", "ms"}, {"traceEvents", events}};
}

} // namespace autochunk::run
