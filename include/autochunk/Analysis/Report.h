//===- Report.h - A plan explains itself ----------------------------------===//

#ifndef AUTOCHUNK_ANALYSIS_REPORT_H
#define AUTOCHUNK_ANALYSIS_REPORT_H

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
  /// The modules whose work an earlier step has done before.
  std::vector<std::string> recomputed;
  /// How much less the region needs than it would as a single chunk.
  int64_t bytesSaved;
  double seconds;
  /// The part of `seconds` due to halos, small launches and recomputation.
  double overheadSeconds;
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
  /// The gradients of the weights, which like them lie outside the limit.
  int64_t gradientBytes = 0;
  double flops = 0;
  double seconds = 0;
  double unchunkedSeconds = 0;
  std::vector<RegionReport> regions;
  /// Modules that run a second time outside any region, so as not to be stored.
  std::vector<std::string> recomputed;

  void print(llvm::raw_ostream &os) const;
  llvm::json::Value toJSON() const;
};

} // namespace autochunk

#endif // AUTOCHUNK_ANALYSIS_REPORT_H
