//===- Report.h - A plan explains itself ----------------------------------===//

#ifndef AUTOCHUNK_REPORT_REPORT_H
#define AUTOCHUNK_REPORT_REPORT_H

#include "llvm/Support/JSON.h"

#include <optional>
#include <string>
#include <vector>

namespace autochunk {

/// One loop nest of a chunked program.
struct RegionReport {
  struct Axis {
    /// The dimension's position in `shape`, or -1 for a product's inner one.
    int64_t dimension;
    int64_t extent, chunk, trips;
    /// The most elements that a chunk computes or reads beyond its own share.
    int64_t halo;
    /// Whether partial results are merged across the chunks.
    bool reduces;
  };
  /// The shape of the tensor in whose terms the axes are given.
  std::vector<int64_t> shape;
  std::vector<Axis> axes;
  std::vector<std::string> modules;
  /// Lines of the model's source, such as "unet.py:12".
  std::vector<std::string> sources;
  /// The modules whose work an earlier step has done before.
  std::vector<std::string> recomputed;
  /// How much less the region needs than it would as a single chunk.
  int64_t bytesSaved;
  double seconds;
  /// The part of `seconds` due to halos, small launches and recomputation.
  double overheadSeconds;
  /// What crosses the link, and whether that takes longer than the work.
  int64_t uploadBytes = 0, downloadBytes = 0;
  bool isLinkBound = false;
};

/// The bytes alive in the course of one call.
struct Timeline {
  /// A step, a whole loop nest, or a time in which the link sets the pace.
  enum class Kind : uint8_t { Step, Loop, Stall };
  struct Span {
    Kind kind;
    double seconds;
    /// On the device at its fullest, and in the host's arena.
    int64_t bytes, hostBytes;
    std::string module;
  };
  struct Tensor {
    int64_t bytes;
    std::string type, module, source;
  };

  std::vector<Span> spans;
  /// What is alive at the peak, the largest first.
  std::vector<Tensor> peak;
};

/// What it takes to choose a limit. It costs many plans, so few reports have
/// it.
struct Survey {
  struct Choice {
    /// The least limit that gets this plan.
    int64_t bytes;
    double seconds;
  };

  Timeline unchunked, planned;
  /// From the unchunked plan down.
  std::vector<Choice> choices;
};

/// The memory figures count all that the limit covers. Times are estimates.
struct Report {
  int64_t peakBytes = 0;
  int64_t unchunkedBytes = 0;
  std::optional<int64_t> limitBytes;
  int64_t arenaBytes = 0;
  int64_t outputBytes = 0;
  /// The most bytes alive at once, which no packing can beat.
  int64_t liveBytes = 0;
  int64_t weightBytes = 0;
  /// The part of `peakBytes` that is weights, kept between calls.
  int64_t keptBytes = 0;
  /// For spills and staging.
  int64_t hostBytes = 0;
  std::optional<int64_t> hostLimitBytes;
  /// What crosses the link in one call, and how long the link alone takes.
  int64_t uploadBytes = 0, downloadBytes = 0;
  double linkSeconds = 0;
  /// The part of `seconds` in which the link sets the pace.
  double stallSeconds = 0;
  /// The gradients of the weights, which like them lie outside the limit.
  int64_t gradientBytes = 0;
  double flops = 0;
  double seconds = 0;
  double unchunkedSeconds = 0;
  std::vector<RegionReport> regions;
  /// Modules that run a second time outside any region, so as not to be stored.
  std::vector<std::string> recomputed;
  std::optional<Survey> survey;

  bool usesLink() const { return uploadBytes + downloadBytes > 0; }

  void print(llvm::raw_ostream &os) const;
  llvm::json::Value toJSON() const;
};

/// Prints one HTML page that needs no other file and runs no script.
void printPage(const Report &report, const Survey &survey,
               llvm::StringRef title, llvm::raw_ostream &os);

} // namespace autochunk

#endif // AUTOCHUNK_REPORT_REPORT_H
