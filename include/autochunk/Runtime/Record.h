//===- Record.h - Structs and enums that know their members' names --------===//
//
// Reading, writing, comparing and printing a record are each written once, for
// all records. The names are part of the format of stored models. A field that
// is added to a released record is a std::optional, which is absent from
// earlier files, and is written only where it has a value.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_RUNTIME_RECORD_H
#define AUTOCHUNK_RUNTIME_RECORD_H

#include <array>
#include <cstdint>
#include <string_view>
#include <tuple>
#include <utility>

/// Makes a struct a Record, given all its fields. Leaving one out does not
/// compile.
#define AUTOCHUNK_FIELDS(...)                                                  \
  static constexpr std::string_view kFieldNames = #__VA_ARGS__;                \
  auto getFields() { return std::tie(__VA_ARGS__); }                           \
  auto getFields() const { return std::tie(__VA_ARGS__); }                     \
  void countFields() const { [[maybe_unused]] auto &[__VA_ARGS__] = *this; }

/// Defines an enum, and `getNames(value)`, which gives the names of all cases.
#define AUTOCHUNK_ENUM(Name, ...)                                              \
  enum class Name : int32_t { __VA_ARGS__ };                                   \
  constexpr std::string_view getTypeName(Name) { return #Name; }               \
  constexpr auto getNames(Name) {                                              \
    return splitNames<countNames(#__VA_ARGS__)>(#__VA_ARGS__);                 \
  }

namespace autochunk::rt {

constexpr size_t countNames(std::string_view list) {
  size_t count = 1;
  for (char c : list)
    count += c == ',';
  return count;
}

/// Splits "a, b, c".
template <size_t Count>
constexpr auto splitNames(std::string_view list) {
  std::array<std::string_view, Count> names;
  for (std::string_view &name : names) {
    name = list.substr(0, list.find(','));
    list.remove_prefix(name.size() + (name == list ? 0 : 2));
  }
  return names;
}

template <typename T>
concept Record = requires { T::kFieldNames; };

template <typename T>
concept NamedEnum = requires(T value) { getNames(value); };

/// Calls `visit(name, field)` on each field in turn.
template <Record T, typename Visit>
void forEachField(T &record, Visit &&visit) {
  static constexpr auto kNames =
      splitNames<countNames(T::kFieldNames)>(T::kFieldNames);
  size_t number = 0;
  std::apply([&](auto &...fields) { (visit(kNames[number++], fields), ...); },
             record.getFields());
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_RECORD_H
