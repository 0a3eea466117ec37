#include "autochunk/Planning/Limit.h"

#include "autochunk/Support/Sizes.h"
#include "llvm/Support/FormatVariadic.h"

#include <cmath>

using namespace autochunk;
using llvm::StringRef;

llvm::Expected<Limit> Limit::parse(StringRef text) {
  auto refuse = [&](const char *reason) {
    return llvm::createStringError("invalid memory limit '" + text +
                                   "': " + reason);
  };
  std::string lower = text.trim().lower();
  if (text.empty())
    return Limit{};
  if (lower == "min" || lower == "auto")
    return Limit{lower == "min" ? Kind::Min : Kind::Auto};

  std::optional<Quantity> size = Quantity::parse(lower);
  if (!size || (size->unit != "%" && size->getUnitBytes() == 0))
    return refuse("expected a size such as 512MiB or 1.5GB, a share such as "
                  "40%, min or auto");
  const auto &[number, unit] = *size;
  if (number == 0)
    return refuse("it must be above zero");
  if (unit == "%")
    return Limit{.kind = Kind::Share, .share = number / 100};
  if (size->getUnitBytes() == 1 && number != std::floor(number))
    return refuse("bytes are whole; add a unit, such as GiB, or %");
  double bytes = number * size->getUnitBytes();
  if (bytes >= 0x1p62)
    return refuse("it is too large");
  // A decimal fraction of a decimal unit may fall a hair short of its integer.
  return Limit{.kind = Kind::Bytes,
               .bytes = static_cast<int64_t>(bytes + 1e-3),
               .isBare = unit.empty()};
}

llvm::Expected<Limit> Limit::parseForHost(StringRef text) {
  std::optional<Quantity> size = Quantity::parse(text.trim());
  if (size && size->number == 0 && size->getUnitBytes() > 0)
    return Limit{Kind::Bytes};
  std::optional<Limit> limit = llvm::expectedToOptional(parse(text));
  if (!limit || limit->kind == Kind::Share || limit->kind == Kind::Min)
    return llvm::createStringError(
        "invalid limit for the host '" + text +
        "': expected a size such as 32GiB, 0 or auto");
  return *limit;
}

std::string autochunk::formatBytes(int64_t bytes) {
  if (bytes < 1024)
    return llvm::formatv("{0} B", bytes);
  double size = static_cast<double>(bytes) / 1024;
  StringRef prefixes = "KMGT";
  while (size >= 1024 && prefixes.size() > 1) {
    size /= 1024;
    prefixes = prefixes.drop_front();
  }
  return llvm::formatv("{0:F2} {1}iB", size, prefixes.front());
}
