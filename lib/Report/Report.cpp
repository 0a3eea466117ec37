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

static std::string formatTraffic(int64_t uploadBytes, int64_t downloadBytes) {
  return formatv("{0} up, {1} down", formatBytes(uploadBytes),
                 formatBytes(downloadBytes));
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
  if (region.uploadBytes + region.downloadBytes > 0)
    os << "    sends "
       << formatTraffic(region.uploadBytes, region.downloadBytes)
       << (region.isLinkBound ? "; bound by the link\n"
                              : "; bound by compute\n");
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
     << "weights         " << formatBytes(weightBytes);
  if (keptBytes > 0)
    os << ", of which " << formatBytes(keptBytes) << " are kept on the device";
  os << '\n';
  if (gradientBytes > 0)
    os << "their gradients " << formatBytes(gradientBytes) << '\n';
  if (usesLink())
    os << "host memory     " << formatBytes(hostBytes)
       << " for spills and staging\n"
       << formatv("link            {0}, in {1}; it sets the pace for {2}\n",
                  formatTraffic(uploadBytes, downloadBytes),
                  formatSeconds(linkSeconds), formatSeconds(stallSeconds));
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
                      {"overhead_seconds", region.overheadSeconds},
                      {"upload_bytes", region.uploadBytes},
                      {"download_bytes", region.downloadBytes},
                      {"link_bound", region.isLinkBound}};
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
                      {"kept_bytes", keptBytes},
                      {"host_bytes", hostBytes},
                      {"host_limit_bytes", hostLimitBytes},
                      {"upload_bytes", uploadBytes},
                      {"download_bytes", downloadBytes},
                      {"link_seconds", linkSeconds},
                      {"stall_seconds", stallSeconds},
                      {"gradient_bytes", gradientBytes},
                      {"flops", flops},
                      {"seconds", seconds},
                      {"unchunked_seconds", unchunkedSeconds},
                      {"recomputed", ::toJSON(recomputed)},
                      {"regions", std::move(allRegions)}};
}
