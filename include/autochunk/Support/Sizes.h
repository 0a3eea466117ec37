//===- Sizes.h - Amounts of memory, as users give them --------------------===//
//
// The compiler and the runtime share this, so it needs neither's libraries.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_SUPPORT_SIZES_H
#define AUTOCHUNK_SUPPORT_SIZES_H

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace autochunk {

/// A number and its unit, such as `1.5 GB` or `40%`.
struct Quantity {
  static std::optional<Quantity> parse(std::string_view text) {
    Quantity quantity;
    size_t length =
        std::min(text.find_first_not_of("0123456789."), text.size());
    const char *first = std::to_address(text.begin()), *last = first + length;
    auto [end, error] = std::from_chars(first, last, quantity.number);
    if (error != std::errc() || end != last)
      return std::nullopt;
    for (unsigned char c : text.substr(length))
      if (!quantity.unit.empty() || !std::isspace(c))
        quantity.unit += static_cast<char>(std::tolower(c));
    return quantity;
  }

  /// The bytes in one unit, or 0 if it is not a unit of memory.
  double getUnitBytes() const {
    if (unit.empty() || unit == "b")
      return 1;
    size_t prefix = std::string_view("kmgt").find(unit.front());
    std::string rest = unit.substr(1);
    if (prefix == std::string::npos ||
        !(rest.empty() || rest == "b" || rest == "ib"))
      return 0;
    return std::pow(rest == "b" ? 1000.0 : 1024.0, prefix + 1);
  }

  double number = 0;
  /// In lower case.
  std::string unit;
};

/// What `auto` stands for on a device with `freeBytes`.
constexpr int64_t getAutomaticLimit(int64_t freeBytes) {
  return freeBytes - freeBytes / 20;
}

} // namespace autochunk

#endif // AUTOCHUNK_SUPPORT_SIZES_H
