//===- Page.cpp - A report as one HTML page -------------------------------===//

#include "autochunk/Planning/Limit.h"
#include "autochunk/Report/Report.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Format.h"
#include "llvm/Support/FormatVariadic.h"

#include <cmath>

using namespace autochunk;
using llvm::ArrayRef;
using llvm::formatv;
using llvm::raw_ostream;
using llvm::StringRef;

constexpr StringRef kHead = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2730; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; margin-bottom: .2rem } h2 { font-size: 1.15rem; margin: 1.8rem 0 .4rem }
p { margin: .3rem 0; color: #4a5863 } b { color: #1d2730 }
table { border-collapse: collapse; width: 100%; font-size: 13px }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem; border-bottom: 1px solid #dde3e8; overflow-wrap: anywhere }
td:first-child, td:nth-child(n+4):not(:last-child) { white-space: nowrap } summary { cursor: pointer; color: #0b6e99 }
svg { width: 100%; display: block } text { font-size: 12px; fill: #4a5863 }
.grid { stroke: #dde3e8 } .unchunked { fill: #c9d1d8 } .step { fill: #0b6e99 } .loop { fill: #3fa98a } .stall { fill: #e8833a }
rect { shape-rendering: crispEdges } rect:hover, circle:hover { fill: #1d2730 }
.limit { stroke: #c0392b; stroke-width: 1.5; stroke-dasharray: 6 4 } .note { fill: #c0392b }
polyline { fill: none; stroke: #0b6e99; stroke-width: 2 }
</style>
)";

/// Everything that comes from the model goes through this.
static std::string escape(StringRef text) {
  std::string escaped;
  llvm::raw_string_ostream os(escaped);
  llvm::printHTMLEscaped(
      llvm::json::isUTF8(text) ? text.str() : llvm::json::fixUTF8(text), os);
  return escaped;
}

static std::string formatTime(double seconds) {
  return formatv("{0:F2} ms", seconds * 1e3);
}

/// The name of the largest unit that `bytes` is at least ten of, and its size.
static std::pair<StringRef, double> chooseUnit(double bytes) {
  std::pair<StringRef, double> unit("B", 1);
  for (StringRef name : {"KiB", "MiB", "GiB"})
    if (bytes >= 10 * 1024 * unit.second)
      unit = {name, 1024 * unit.second};
  return unit;
}

//===----------------------------------------------------------------------===//
// Charts
//===----------------------------------------------------------------------===//

namespace {
/// A linear axis from zero.
struct Scale {
  static Scale ofBytes(int64_t most) {
    auto [name, size] = chooseUnit(static_cast<double>(most));
    return {static_cast<double>(std::max<int64_t>(most, 1)), name, size};
  }
  static Scale ofSeconds(double most) {
    return {std::max(most, 1e-6), "ms", 1e-3};
  }

  double getShare(double value) const { return value / (1.08 * most); }

  /// Calls `visit` with round values, and their labels.
  void forEachTick(llvm::function_ref<void(double, std::string)> visit) const {
    double rough = most / unitSize / 6;
    double step = std::pow(10, std::floor(std::log10(rough)));
    step *= rough > 5 * step ? 10 : rough > 2 * step ? 5 : rough > step ? 2 : 1;
    int decimals = std::max(0, static_cast<int>(-std::floor(std::log10(step))));
    for (int i = 0; getShare(i * step * unitSize) <= 1; ++i) {
      std::string label;
      llvm::raw_string_ostream(label)
          << llvm::format("%.*f ", decimals, i * step) << unit;
      visit(i * step * unitSize, label);
    }
  }

  double most;
  StringRef unit;
  double unitSize;
};

/// An SVG element, which is open for as long as this lives.
class Chart {
public:
  Chart(raw_ostream &os, Scale across, Scale up, int height)
      : os(os), across(across), up(up), bottom(height - 24) {
    os << formatv(R"(<svg viewBox="0 0 {0} {1}" role="img">)", kWidth, height)
       << '\n';
    up.forEachTick([&](double value, const std::string &label) {
      drawLine("grid", kLeft, y(value), kRight, y(value));
      drawText("end", kLeft - 8, y(value) + 4, label);
    });
    across.forEachTick([&](double value, const std::string &label) {
      drawText("middle", x(value), bottom + 17, label);
    });
  }
  Chart(const Chart &) = delete;
  ~Chart() { os << "</svg>\n"; }

  double x(double value) const {
    return kLeft + across.getShare(value) * (kRight - kLeft);
  }
  double y(double value) const {
    return bottom - up.getShare(value) * (bottom - kTop);
  }

  void drawText(StringRef anchor, double x, double y, StringRef text,
                StringRef style = "") {
    os << formatv(
              R"(<text class="{4}" text-anchor="{0}" x="{1:F1}" y="{2:F1}">{3}</text>)",
              anchor, x, y, text, style)
       << '\n';
  }
  void drawLine(StringRef style, double x1, double y1, double x2, double y2) {
    os << formatv(
              R"(<line class="{0}" x1="{1:F1}" y1="{2:F1}" x2="{3:F1}" y2="{4:F1}"/>)",
              style, x1, y1, x2, y2)
       << '\n';
  }

  static constexpr int kWidth = 960;
  static constexpr double kLeft = 80, kRight = kWidth - 30, kTop = 18;

private:
  raw_ostream &os;
  Scale across, up;
  double bottom;
};
} // namespace

static double getSeconds(const Timeline &timeline) {
  double seconds = 0;
  for (const Timeline::Span &span : timeline.spans)
    seconds += span.seconds;
  return seconds;
}

/// Draws a bar of these `bytes` for each span, in its kind's style or in
/// `style`.
static void drawSpans(const Chart &chart, const Timeline &timeline,
                      int64_t Timeline::Span::*bytes, StringRef style,
                      raw_ostream &os) {
  constexpr StringRef kStyles[] = {"step", "loop", "stall"};
  double now = 0;
  for (const Timeline::Span &span : timeline.spans) {
    double left = chart.x(now), top = chart.y(static_cast<double>(span.*bytes));
    now += span.seconds;
    os << formatv(
        R"(<rect class="{0}" x="{1:F2}" y="{2:F1}" width="{3:F2}" height="{4:F1}">)"
        "<title>{5}: {6}, {7}</title></rect>\n",
        style.empty() ? kStyles[llvm::to_underlying(span.kind)] : style, left,
        top, chart.x(now) - left + 0.02, chart.y(0) - top, escape(span.module),
        formatBytes(span.*bytes), formatTime(span.seconds));
  }
}

static Scale getTimeScale(const Survey &survey) {
  return Scale::ofSeconds(
      std::max(getSeconds(survey.unchunked), getSeconds(survey.planned)));
}

static void printLink(const Report &report, const Survey &survey,
                      raw_ostream &os) {
  os << formatv(
      "<h2>The host and the link</h2>\n<p>A call sends <b>{0}</b> up "
      "and <b>{1}</b> down, which takes the link {2}. It sets the "
      "pace for <b>{3}</b>, in orange; compute does for the rest. "
      "Spills and staging take <b>{4}</b> of the host's memory.</p>\n",
      formatBytes(report.uploadBytes), formatBytes(report.downloadBytes),
      formatTime(report.linkSeconds), formatTime(report.stallSeconds),
      formatBytes(report.hostBytes));
  if (llvm::none_of(survey.planned.spans, [](const Timeline::Span &span) {
        return span.hostBytes > 0;
      }))
    return;
  Chart chart(os, getTimeScale(survey), Scale::ofBytes(report.hostBytes),
              /*height=*/170);
  drawSpans(chart, survey.planned, &Timeline::Span::hostBytes, "", os);
}

static void printTimelines(const Report &report, const Survey &survey,
                           raw_ostream &os) {
  os << "<h2>Memory during a call</h2>\n<p>Grey is the model with no limit. "
        "This plan is blue, and green where it runs in chunks. Point at a bar "
        "for its module.</p>\n";
  Chart chart(os, getTimeScale(survey),
              Scale::ofBytes(std::max(report.unchunkedBytes, report.peakBytes)),
              /*height=*/290);
  drawSpans(chart, survey.unchunked, &Timeline::Span::bytes, "unchunked", os);
  drawSpans(chart, survey.planned, &Timeline::Span::bytes, "", os);
  if (int64_t limit = report.limitBytes.value_or(INT64_MAX);
      limit <= report.unchunkedBytes) {
    double y = chart.y(static_cast<double>(limit));
    chart.drawLine("limit", Chart::kLeft, y, Chart::kRight, y);
    chart.drawText("start", Chart::kLeft + 4, y - 6,
                   "limit " + formatBytes(limit), "note");
  }
}

/// A limit to type, of at least `bytes`.
static std::string spellLimit(int64_t bytes) {
  auto [name, size] = chooseUnit(static_cast<double>(bytes) / 10);
  return formatv("{0}{1}",
                 std::llround(std::ceil(static_cast<double>(bytes) / size)),
                 name);
}

static void drawChoices(const Report &report, ArrayRef<Survey::Choice> choices,
                        raw_ostream &os) {
  Chart chart(
      os, Scale::ofBytes(report.unchunkedBytes),
      Scale::ofSeconds(std::max(choices.back().seconds, report.seconds)),
      /*height=*/230);
  os << R"(<polyline points=")";
  for (auto [bytes, seconds] : choices)
    os << formatv("{0:F1},{1:F1} ", chart.x(static_cast<double>(bytes)),
                  chart.y(seconds));
  os << "\"/>\n";
  bool isMarked = false;
  for (auto [bytes, seconds] : llvm::reverse(choices)) {
    double x = chart.x(static_cast<double>(bytes)), y = chart.y(seconds);
    bool isChosen = seconds == report.seconds && !std::exchange(isMarked, true);
    os << formatv(R"(<circle class="{0}" cx="{1:F1}" cy="{2:F1}" r="{3}">)"
                  "<title>{4}: {5}</title></circle>\n",
                  isChosen ? "note" : "step", x, y, isChosen ? 6 : 4,
                  spellLimit(bytes), formatTime(seconds));
    if (isChosen)
      chart.drawText("middle", x, y - 12, "this plan", "note");
  }
}

//===----------------------------------------------------------------------===//
// Tables
//===----------------------------------------------------------------------===//

static void printRow(StringRef tag, ArrayRef<std::string> cells,
                     raw_ostream &os) {
  os << "<tr>";
  for (const std::string &cell : cells)
    os << formatv("<{0}>{1}</{0}>", tag, cell);
  os << "</tr>\n";
}

/// Names, folded away if there are many.
static std::string listNames(ArrayRef<std::string> names) {
  std::string all = llvm::join(llvm::map_range(names, escape), "<br>");
  if (names.size() <= 2)
    return all;
  return formatv("<details><summary>{0} and {1} more</summary>{2}</details>",
                 escape(names.front()), names.size() - 1, all);
}

static void printChoices(const Report &report, const Survey &survey,
                         raw_ostream &os) {
  os << "<h2>Estimated time against the limit</h2>\n";
  drawChoices(report, survey.choices, os);
  os << "<details><summary>As a table</summary><table>\n";
  printRow("th", {"limit", "estimated time", "against no limit"}, os);
  for (auto [bytes, seconds] : survey.choices)
    printRow("td",
             {spellLimit(bytes), formatTime(seconds),
              formatv("{0:F2}x",
                      seconds > 0 ? seconds / report.unchunkedSeconds : 1)},
             os);
  os << "</table></details>\n";
}

static void printPeak(StringRef heading, ArrayRef<Timeline::Tensor> tensors,
                      raw_ostream &os) {
  constexpr size_t kMostListed = 8;
  os << "<h2>" << heading << "</h2>\n<table>\n";
  printRow("th", {"size", "tensor", "module", "source"}, os);
  for (const auto &[bytes, type, module, source] :
       tensors.take_front(kMostListed))
    printRow("td",
             {formatBytes(bytes), escape(type), escape(module), escape(source)},
             os);
  if (tensors.size() > kMostListed) {
    int64_t bytes = 0;
    for (const Timeline::Tensor &tensor : tensors.drop_front(kMostListed))
      bytes += tensor.bytes;
    printRow("td",
             {formatBytes(bytes),
              formatv("{0} more", tensors.size() - kMostListed), "", ""},
             os);
  }
  os << "</table>\n";
}

static void printRegions(const Report &report, raw_ostream &os) {
  if (!report.recomputed.empty())
    os << "<h2>Computed again, so as not to be stored</h2>\n"
       << listNames(report.recomputed) << '\n';
  if (report.regions.empty())
    return;
  os << "<h2>Chunked regions</h2>\n<table>\n";
  printRow("th", {"chunks", "modules", "source", "saves", "time"}, os);
  for (const RegionReport &region : report.regions) {
    std::string chunks = formatv(
        "[{0}]", llvm::make_range(region.shape.begin(), region.shape.end()));
    for (const RegionReport::Axis &axis : region.axes) {
      chunks +=
          formatv("<br>{0} in {1} of {2}", axis.extent, axis.trips, axis.chunk);
      if (axis.halo > 0)
        chunks += formatv(", halo {0}", axis.halo);
    }
    std::string time = formatTime(region.seconds);
    if (!region.recomputed.empty())
      time += ", with recomputation";
    if (region.uploadBytes + region.downloadBytes > 0)
      time += formatv("<br>{0} up, {1} down<br>bound by {2}",
                      formatBytes(region.uploadBytes),
                      formatBytes(region.downloadBytes),
                      region.isLinkBound ? "the link" : "compute");
    printRow("td",
             {chunks, listNames(region.modules), listNames(region.sources),
              formatBytes(region.bytesSaved), time},
             os);
  }
  os << "</table>\n";
}

void autochunk::printPage(const Report &report, const Survey &survey,
                          StringRef title, raw_ostream &os) {
  os << kHead << formatv("<title>{0}</title>\n<h1>{0}</h1>\n", escape(title))
     << formatv("<p>This plan takes <b>{0}</b> and an estimated <b>{1}</b>. "
                "With no limit the model takes {2} and {3}. The weights are "
                "{4}{5}.</p>\n",
                formatBytes(report.peakBytes), formatTime(report.seconds),
                formatBytes(report.unchunkedBytes),
                formatTime(report.unchunkedSeconds),
                formatBytes(report.weightBytes),
                report.keptBytes > 0 ? ", of which this plan keeps " +
                                           formatBytes(report.keptBytes)
                : report.usesLink()  ? ""
                                     : " more");
  printTimelines(report, survey, os);
  if (report.usesLink())
    printLink(report, survey, os);
  printChoices(report, survey, os);
  printPeak("Alive at the peak, with no limit", survey.unchunked.peak, os);
  if (report.peakBytes < report.unchunkedBytes) {
    printPeak("Alive at the peak of this plan", survey.planned.peak, os);
    os << "<p>A loop's result may share memory with the input that it uses up, "
          "so these can "
          "add up to more than the peak.</p>\n";
  }
  printRegions(report, os);
  os << "</html>\n";
}
