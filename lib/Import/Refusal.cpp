#include "Refusal.h"

#include "llvm/ADT/StringExtras.h"

using namespace llvm;

namespace autochunk::importer {

std::string toUtf8(StringRef name) {
  return json::isUTF8(name) ? name.str() : json::fixUTF8(name);
}

std::string quote(StringRef name) {
  return formatv("{0}", json::Value(toUtf8(name)));
}

static std::string listNames(ArrayRef<std::string> names) {
  ArrayRef<std::string> shown = names.take_front(3);
  std::string list = join(map_range(shown, quote), ", ");
  if (names.size() > shown.size())
    list += formatv(" and {0} more", names.size() - shown.size());
  return list;
}

std::string Complaint::toText() const {
  if (names.empty())
    return refusal.what();
  return formatv("{0} {1}: {2}",
                 StringRef(quote(kind)).drop_front().drop_back(),
                 listNames(names), refusal.what());
}

json::Value Complaint::toJSON() const {
  constexpr const char *kCauses[] = {"invalid", "unsupported", "dynamic"};
  return json::Object{
      {"cause", kCauses[to_underlying(refusal.cause)]},
      {"kind", toUtf8(kind)},
      {"names", listNames(names)},
      {"reason", toUtf8(refusal.what())},
      {"inputs", json::Array(map_range(refusal.inputs, toUtf8))},
      {"message", toUtf8(toText())}};
}

std::string describe(Ints values) {
  return formatv("[{0}]", make_range(values.begin(), values.end()));
}

int64_t countElements(Ints shape) {
  // A size of zero excuses no other size.
  int64_t count = 1;
  for (int64_t size : shape) {
    if (size < 0 || size > kMaxSize / count)
      refuse("the shape {0} is {1}", describe(shape),
             size < 0 ? "negative" : "too large");
    count *= std::max<int64_t>(size, 1);
  }
  return is_contained(shape, 0) ? 0 : count;
}

int64_t addSizes(Ints sizes) {
  int64_t sum = 0;
  for (int64_t size : sizes) {
    require(size >= -kMaxSize && size <= kMaxSize, "the size {0} is too large",
            size);
    sum += size;
  }
  return sum;
}

} // namespace autochunk::importer
