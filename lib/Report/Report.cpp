#include "autochunk/Report/Report.h"

#include "autochunk/Planning/Limit.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace autochunk;
using llvm::formatv;
namespace json = llvm::json;

static std::string formatSeconds(double seconds) {
  return formatv("{0:F3} ms", seconds * 1e3);
}

static std::string formatModules(llvm::ArrayRef<std::string> modules) {
  constexpr size_t kMostListed = 3;
  if (modules.empty())
    return "the model";
  if (modules.size() <= kMostListed)
    return llvm::join(modules, ", ");
  return formatv("{0} ... {1} ({2} modules)", modules.front(), modules.back(),
                 modules.size());
}

static void printRegion(const RegionReport &region, llvm::raw_ostream &os) {
  os << formatModules(region.modules) << '\n';
  for (const RegionReport::Axis &axis : region.axes) {
    os << "    ";
    if (axis.dimension < 0)
      os << "the inner dimension";
    else
      os << "dimension " << axis.dimension;
    os << formatv(" of [{0}]: {1} in {2} chunks of {3}",
                  llvm::make_range(region.shape.begin(), region.shape.end()),
                  axis.extent, axis.trips, axis.chunk);
    if (axis.halo > 0)
      os << ", halo " << axis.halo;
    os << (axis.reduces ? ", reduced across chunks\n" : "\n");
  }
  if (!region.recomputed.empty())
    os << "    recomputes " << formatModules(region.recomputed) << '\n';
  os << formatv("    saves {0}; takes {1}, of which {2} is overhead\n",
                formatBytes(region.bytesSaved), formatSeconds(region.seconds),
                formatSeconds(region.overheadSeconds));
}

void Report::print(llvm::raw_ostream &os) const {
  os << "peak memory     " << formatBytes(peakBytes) << " (unchunked "
     << formatBytes(unchunkedBytes);
  if (limitBytes)
    os << ", limit " << formatBytes(*limitBytes);
  os << formatv(")\n  arena {0}, outputs {1}, most alive at once {2}\n",
                formatBytes(arenaBytes), formatBytes(outputBytes),
                formatBytes(liveBytes))
     << "weights         " << formatBytes(weightBytes) << '\n';
  if (gradientBytes > 0)
    os << "their gradients " << formatBytes(gradientBytes) << '\n';
  os << formatv("estimated time  {0} (unchunked {1})\n", formatSeconds(seconds),
                formatSeconds(unchunkedSeconds));
  if (!recomputed.empty())
    os << "recomputed      " << formatModules(recomputed) << '\n';
  for (auto [number, region] : llvm::enumerate(regions)) {
    os << "region " << number + 1 << ": ";
    printRegion(region, os);
  }
}

/// Names come from the model, and so need not be valid UTF-8.
static json::Array toJSON(llvm::ArrayRef<std::string> names) {
  json::Array array;
  for (const std::string &name : names)
    array.push_back(json::isUTF8(name) ? name : json::fixUTF8(name));
  return array;
}

static json::Value toJSON(const RegionReport &region) {
  json::Array axes;
  for (const RegionReport::Axis &axis : region.axes)
    axes.push_back(json::Object{{"dimension", axis.dimension},
                                {"extent", axis.extent},
                                {"chunk", axis.chunk},
                                {"trips", axis.trips},
                                {"halo", axis.halo},
                                {"reduces", axis.reduces}});
  return json::Object{{"shape", region.shape},
                      {"axes", std::move(axes)},
                      {"modules", ::toJSON(region.modules)},
                      {"sources", ::toJSON(region.sources)},
                      {"recomputed", ::toJSON(region.recomputed)},
                      {"bytes_saved", region.bytesSaved},
                      {"seconds", region.seconds},
                      {"overhead_seconds", region.overheadSeconds}};
}

json::Value Report::toJSON() const {
  json::Array allRegions;
  for (const RegionReport &region : regions)
    allRegions.push_back(::toJSON(region));
  return json::Object{{"peak_bytes", peakBytes},
                      {"unchunked_bytes", unchunkedBytes},
                      {"limit_bytes", limitBytes},
                      {"arena_bytes", arenaBytes},
                      {"output_bytes", outputBytes},
                      {"live_bytes", liveBytes},
                      {"weight_bytes", weightBytes},
                      {"gradient_bytes", gradientBytes},
                      {"flops", flops},
                      {"seconds", seconds},
                      {"unchunked_seconds", unchunkedSeconds},
                      {"recomputed", ::toJSON(recomputed)},
                      {"regions", std::move(allRegions)}};
}
