//===- Print.cpp - The results as text ------------------------------------===//

#include "Runner.h"

#include <iomanip>

namespace autochunk::run {

using Format = std::string(double);

static std::string withUnit(double value, int decimals, std::string_view unit) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(decimals) << value << unit;
  return text.str();
}

static std::string asBytes(double bytes) {
  constexpr const char *kUnits[] = {" B", " KiB", " MiB", " GiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < std::size(kUnits); ++unit)
    bytes /= 1024;
  return withUnit(bytes, unit == 0 ? 0 : 2, kUnits[unit]);
}
static std::string asTime(double ms) { return withUnit(ms, 3, " ms"); }
static std::string asWork(double flops) {
  return withUnit(flops / 1e9, 3, " GFLOP");
}
static std::string asRate(double rate) { return withUnit(rate, 3, " TFLOP/s"); }
static std::string asRatio(double ratio) { return withUnit(ratio, 2, "x"); }

static constexpr int kLabelWidth = 24, kColumnWidth = 17;

static void printMeasurements(std::ostream &os, const Results &results) {
  struct Row {
    const char *label, *key;
    Format *format;
  };
  constexpr Row kRows[] = {
      {"device time, median", "/time/device_ms", asTime},
      {"dispatch time, median", "/time/dispatch_ms", asTime},
      {"wall time, median", "/time/wall_ms", asTime},
      {"first call", "/time/first_call_ms", asTime},
      {"estimated time", "/time/estimated_ms", asTime},
      {"waiting for transfers", "/link/waiting_ms", asTime},
      {"work", "/flops", asWork},
      {"rate", "/tflops_per_second", asRate},
      {"memory, limit", "/memory/limit_bytes", asBytes},
      {"memory, planned", "/memory/planned_bytes", asBytes},
      {"memory, measured", "/memory/measured_bytes", asBytes},
      {"weights", "/memory/weight_bytes", asBytes},
      {"tensors on the host", "/memory/host_tensor_bytes", asBytes},
      {"host arena and staging", "/memory/host_bytes", asBytes},
      {"uploaded", "/link/upload_bytes", asBytes},
      {"downloaded", "/link/download_bytes", asBytes},
      {"libraries", "/memory/library_bytes", asBytes}};

  auto printCells = [&](const char *label, const auto &...cells) {
    os << std::left << std::setw(kLabelWidth) << label << std::right;
    ((os << std::setw(cells.empty() ? 0 : kColumnWidth) << cells), ...);
    os << '\n';
  };
  using namespace std::string_literals;
  if (results.contains("baseline"))
    printCells("", "model"s, "baseline"s, "ratio"s);
  for (const auto &[label, key, format] : kRows) {
    auto find = [&](const std::string &path) -> std::optional<double> {
      Results::json_pointer pointer(path);
      if (!results.contains(pointer) || !results.at(pointer).is_number())
        return std::nullopt;
      return results.at(pointer).get<double>();
    };
    std::optional<double> ours = find(key), other = find("/baseline"s + key);
    if (ours)
      printCells(label, format(*ours), other ? format(*other) : "",
                 other && *other > 0 ? asRatio(*ours / *other) : "");
  }
  if (results.contains("pinning_refusal"))
    os << "Transfers were staged, which is slower: "
       << results["pinning_refusal"].get<std::string>() << '\n';
  if (results["memory"]["library_bytes"].is_null())
    os << "With no warm-up, the measured memory includes the libraries' share, "
          "which is outside the limit.\n";
}

static std::string text(const Results &value) {
  return value.get<std::string>();
}
static double number(const Results &value) { return value.get<double>(); }

static void printStreams(std::ostream &os, const Results &rows) {
  os << "\nstreams     calls/s  speedup\n";
  for (const Results &row : rows)
    os << std::setw(7) << number(row["streams"]) << std::setw(12)
       << withUnit(number(row["calls_per_second"]), 1, "") << std::setw(9)
       << asRatio(number(row["speedup"])) << '\n';
}

static void printProfile(std::ostream &os, const Results &rows) {
  constexpr size_t kShown = 20;
  os << "\n        time   share   calls  operation         module\n";
  for (size_t i = 0; i < std::min(kShown, rows.size()); ++i) {
    const Results &row = rows[i];
    os << std::setw(12) << asTime(number(row["ms"])) << std::setw(8)
       << withUnit(100 * number(row["share"]), 1, "%") << std::setw(8)
       << row["calls"].get<int64_t>() << "  " << std::left << std::setw(17)
       << text(row["operation"]) << std::right << ' ' << text(row["module"])
       << '\n';
  }
  if (rows.size() > kShown)
    os << "and " << rows.size() - kShown << " more, which --json lists\n";
}

void printResults(std::ostream &os, const Results &results) {
  const Results &device = results["device"];
  os << text(results["model"]) << " on " << text(device["name"]) << " ("
     << text(device["libraries"]) << ")\n";
  printMeasurements(os, results);
  if (results.contains("streams"))
    printStreams(os, results["streams"]);
  if (results.contains("profile")) {
    printProfile(os, results["profile"]);
    os << "The trace is in " << text(results["trace"]) << '\n';
  }
  if (!results["checks"].empty())
    os << '\n';
  for (const Results &check : results["checks"])
    os << std::setprecision(3)
       << (check["passed"].get<bool>() ? "ok" : "MISMATCH") << ": '"
       << text(check["output"]) << "' against " << text(check["against"])
       << ": relative L2 error " << number(check["relative_l2"])
       << " (tolerance " << number(check["tolerance"])
       << "), largest difference " << number(check["max_abs"]) << '\n';
}

} // namespace autochunk::run
