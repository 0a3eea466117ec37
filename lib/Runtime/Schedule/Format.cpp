//===- Format.cpp - A schedule as JSON ------------------------------------===//
//
// A record is an object, and a case of a variant is an object of one field,
// which names it. An Affine is its constant, or a list of that and its factors.
//
//===----------------------------------------------------------------------===//

#include "Runtime/System/Json.h"
#include "Schedule.h"

namespace autochunk::rt {
namespace {

template <typename T, template <typename...> class Template>
constexpr bool kIs = false;
template <template <typename...> class Template, typename... Arguments>
constexpr bool kIs<Template<Arguments...>, Template> = true;

class Writer {
public:
  template <typename T>
  void write(const T &value) {
    if constexpr (Record<T>)
      writeRecord(value);
    else if constexpr (NamedEnum<T>)
      writeName(getNames(value)[static_cast<size_t>(value)]);
    else if constexpr (std::is_array_v<T> || kIs<T, std::vector>)
      writeList(value);
    else if constexpr (kIs<T, std::optional>)
      value ? write(*value) : write(nullptr);
    else if constexpr (kIs<T, std::variant>)
      std::visit([&](const auto &held) { writeCase(held); }, value);
    else if constexpr (std::is_same_v<T, int64_t>)
      text += std::to_string(value);
    else
      text += toText(value);
  }

  void write(DType type) { writeName(spell(type)); }

  void write(const Affine &affine) {
    if (affine.factors.empty())
      return write(affine.constant);
    std::vector<int64_t> terms = affine.factors;
    terms.insert(terms.begin(), affine.constant);
    write(terms);
  }

  std::string text;

private:
  void writeName(std::string_view name) {
    text.append("\"").append(name).append("\"");
  }

  void writeRecord(const auto &record) {
    char separator = '{';
    forEachField(record,
                 [&]<typename T>(std::string_view name, const T &field) {
                   if constexpr (kIs<T, std::optional>)
                     if (!field)
                       return;
                   text += std::exchange(separator, ',');
                   writeName(name);
                   text += ':';
                   write(field);
                 });
    text += '}';
  }

  void writeCase(std::monostate) { write(nullptr); }

  template <typename T>
  void writeCase(const T &held) {
    text += '{';
    writeName(T::kName);
    text += ':';
    write(held);
    text += '}';
  }

  /// Each step, buffer and kernel gets a line.
  void writeList(const auto &list) {
    using Element = std::remove_cvref_t<decltype(list[0])>;
    text += '[';
    ++depth;
    for (const Element &element : list) {
      if (&element != &list[0])
        text += ',';
      if constexpr (Record<Element>)
        text.append("\n").append(depth, ' ');
      write(element);
    }
    --depth;
    text += ']';
  }

  size_t depth = 0;
};

class Reader {
public:
  template <typename T>
  void read(const Json &json, T &value) {
    if constexpr (Record<T>)
      readRecord(json, value);
    else if constexpr (NamedEnum<T>)
      readEnum(json, value);
    else if constexpr (std::is_array_v<T> || kIs<T, std::vector>)
      readList(json, value);
    else if constexpr (kIs<T, std::optional>)
      json.is_null() ? value.reset() : read(json, value.emplace());
    else if constexpr (kIs<T, std::variant>)
      readCase(json, value);
    else
      readInteger(json, value);
  }

  void read(const Json &json, bool &value) {
    expect(json.is_boolean(), "true or false");
    value = json.get<bool>();
  }

  void read(const Json &json, double &value) {
    expect(json.is_number(), "a number");
    value = json.get<double>();
  }

  void read(const Json &json, std::string &value) {
    expect(json.is_string(), "a string");
    value = json.get<std::string>();
  }

  void read(const Json &json, DType &value) {
    std::string name;
    read(json, name);
    std::optional<DType> type = parseDType(name, Spelling::Manifest);
    if (!type)
      refuseUnknown(name);
    value = *type;
  }

  void read(const Json &json, Affine &affine) {
    if (!json.is_array() || json.empty())
      return read(json, affine.constant);
    read(json, affine.factors);
    affine.constant = affine.factors.front();
    affine.factors.erase(affine.factors.begin());
  }

private:
  /// A field's name, or a position in a list.
  using Place = std::variant<std::string_view, size_t>;

  void readAt(Place place, const Json &json, auto &value) {
    constexpr size_t kDeepest = 256;
    expect(path.size() < kDeepest, "less deeply nested");
    path.push_back(place);
    read(json, value);
    path.pop_back();
  }

  template <typename T>
  void readInteger(const Json &json, T &value) {
    expect(json.is_number_unsigned()
               ? std::in_range<T>(json.get<uint64_t>())
               : json.is_number_integer() &&
                     std::in_range<T>(json.get<int64_t>()),
           "an integer");
    value = json.get<T>();
  }

  template <typename T>
  void readEnum(const Json &json, T &value) {
    std::string name;
    read(json, name);
    constexpr auto kNames = getNames(T());
    auto found = std::ranges::find(kNames, name);
    if (found == kNames.end())
      refuseUnknown(name);
    value = static_cast<T>(found - kNames.begin());
  }

  template <typename T>
  void readRecord(const Json &json, T &record) {
    expect(json.is_object(), "an object");
    size_t known = 0;
    forEachField(record,
                 [&]<typename Field>(std::string_view name, Field &field) {
                   if (auto found = json.find(name); found != json.end()) {
                     readAt(name, *found, field);
                     ++known;
                   } else if (!kIs<Field, std::optional>) {
                     throw Error(AUTOCHUNK_INVALID_FILE, describePlace(),
                                 " has no '", name, "'");
                   }
                 });
    if (known == json.size())
      return;
    constexpr auto kNames =
        splitNames<countNames(T::kFieldNames)>(T::kFieldNames);
    for (const auto &item : json.items())
      if (std::ranges::count(kNames, item.key()) == 0)
        refuseUnknown(item.key());
  }

  template <typename T>
  void readList(const Json &json, T &list) {
    expect(json.is_array(), "a list");
    if constexpr (!std::is_array_v<T>)
      list.resize(json.size());
    else if (json.size() != std::size(list))
      expect(false, "a list of " + std::to_string(std::size(list)));
    for (size_t i = 0; i < json.size(); ++i)
      readAt(i, json[i], list[i]);
  }

  template <typename... Cases>
  void readCase(const Json &json, std::variant<Cases...> &value) {
    if ((std::is_same_v<Cases, std::monostate> || ...) && json.is_null())
      return;
    expect(json.is_object() && json.size() == 1, "an object of one field");
    auto tryCase = [&]<typename Case>(std::type_identity<Case>) {
      if constexpr (requires { Case::kName; }) {
        if (json.begin().key() == Case::kName) {
          readAt(Case::kName, json.front(), value.template emplace<Case>());
          return true;
        }
      }
      return false;
    };
    if (!(tryCase(std::type_identity<Cases>()) || ...))
      refuseUnknown(json.begin().key());
  }

  std::string describePlace() const {
    std::string text = "schedule";
    for (const Place &place : path) {
      if (const auto *name = std::get_if<std::string_view>(&place))
        text.append(".").append(*name);
      else
        text += '[' + std::to_string(std::get<size_t>(place)) + ']';
    }
    return text;
  }

  void expect(bool holds, std::string_view what) const {
    if (!holds)
      throw Error(AUTOCHUNK_INVALID_FILE, describePlace(), " must be ", what);
  }

  [[noreturn]] void refuseUnknown(std::string_view name) const {
    throw Error(AUTOCHUNK_INCOMPATIBLE, describePlace(), " has '",
                name.substr(0, 80),
                "', which AutoChunk " AUTOCHUNK_VERSION
                " does not know. Upgrade, or compile the model again");
  }

  std::vector<Place> path;
};

} // namespace

Schedule Schedule::parse(std::string_view text) {
  return readJson(text, [](const Json &root) {
    Schedule schedule;
    Reader().read(root, schedule);
    return schedule;
  });
}

std::string Schedule::print() const {
  Writer writer;
  writer.write(*this);
  return writer.text + '\n';
}

} // namespace autochunk::rt
