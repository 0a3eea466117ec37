//===- Npy.cpp - NumPy's .npy files ---------------------------------------===//
//
// A file is a magic string, a version, the length of the header, the header and
// the data. The header is a Python literal:
//
//   {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
//
//===----------------------------------------------------------------------===//

#include "Npy.h"

#include <algorithm>
#include <array>
#include <charconv>

#include <numeric>

namespace autochunk::rt {

static constexpr std::string_view kMagic = "\x93NUMPY";

namespace {

struct Header {
  TensorType type;
  bool fortranOrder, bigEndian;
};

class HeaderParser {
public:
  explicit HeaderParser(std::string_view text) : rest(text) {}

  Header parse() {
    std::optional<std::string_view> descr;
    std::optional<bool> fortranOrder;
    std::optional<Shape> shape;
    parseList("{", "}", [&] {
      std::string_view key = parseString();
      expect(":");
      if (key == "descr")
        descr = parseString();
      else if (key == "fortran_order")
        fortranOrder = parseBool();
      else if (key == "shape")
        shape = parseShape();
      else
        fail("'descr', 'fortran_order' or 'shape'");
    });
    if (!descr || !fortranOrder || !shape)
      fail("all of 'descr', 'fortran_order' and 'shape'");

    bool hasOrder = descr->find_first_of("<>|=") == 0;
    auto element = parseDType(descr->substr(hasOrder ? 1 : 0), Spelling::Npy);
    if (!element)
      throw Error(AUTOCHUNK_INVALID_FILE, "unsupported element type '",
                  descr->substr(0, 20), "'");
    return {{*element, *shape}, *fortranOrder, descr->starts_with('>')};
  }

private:
  [[noreturn]] static void fail(std::string_view expected) {
    throw Error(AUTOCHUNK_INVALID_FILE, "malformed .npy header: expected ",
                expected);
  }

  bool consume(std::string_view token) {
    rest.remove_prefix(
        std::min(rest.find_first_not_of(" \t\r\n"), rest.size()));
    if (!rest.starts_with(token))
      return false;
    rest.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!consume(token))
      fail(token);
  }

  template <typename ParseItem>
  void parseList(std::string_view open, std::string_view close,
                 ParseItem &&parseItem) {
    expect(open);
    while (!consume(close)) {
      parseItem();
      if (!consume(","))
        return expect(close);
    }
  }

  std::string_view parseString() {
    char quote = consume("'") ? '\'' : consume("\"") ? '"' : '\0';
    size_t end = rest.find(quote);
    if (quote == '\0' || end == std::string_view::npos)
      fail("a string");
    std::string_view text = rest.substr(0, end);
    rest.remove_prefix(end + 1);
    return text;
  }

  bool parseBool() {
    if (consume("True"))
      return true;
    expect("False");
    return false;
  }

  Shape parseShape() {
    Shape shape;
    parseList("(", ")", [&] {
      auto [end, error] = std::from_chars(
          rest.data(), rest.data() + rest.size(), shape.emplace_back());
      if (error != std::errc())
        fail("a size below 2^63");
      rest.remove_prefix(end - rest.data());
      consume("L"); // Python 2's long integers.
    });
    return shape;
  }

  std::string_view rest;
};

} // namespace

static std::string_view takeHeaderBytes(std::string_view &bytes, size_t count) {
  if (bytes.size() < count)
    throw Error(AUTOCHUNK_INVALID_FILE, "truncated in the .npy header");
  std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

static Header takeHeader(std::string_view &bytes) {
  if (!bytes.starts_with(kMagic))
    throw Error(AUTOCHUNK_INVALID_FILE, "not a .npy file");
  bytes.remove_prefix(kMagic.size());
  int version = static_cast<uint8_t>(takeHeaderBytes(bytes, 2)[0]);
  if (version < 1 || version > 3)
    throw Error(AUTOCHUNK_INVALID_FILE, "unsupported .npy version ", version);
  std::string_view field = takeHeaderBytes(bytes, version == 1 ? 2 : 4);
  uint32_t length = 0;
  field.copy(reinterpret_cast<char *>(&length), sizeof length);
  return HeaderParser(takeHeaderBytes(bytes, length)).parse();
}

HostTensor parseNpy(std::string_view bytes) {
  auto [type, fortranOrder, bigEndian] = takeHeader(bytes);
  if (std::cmp_not_equal(bytes.size(), type.getBytes()))
    throw Error(AUTOCHUNK_INVALID_FILE,
                std::cmp_less(bytes.size(), type.getBytes()) ? "truncated: "
                                                             : "too long: ",
                type, " takes ", type.getBytes(), " bytes, but the file has ",
                bytes.size());

  Shape stored = type.getShape();
  Shape order(stored.size());
  std::iota(order.begin(), order.end(), 0);
  if (fortranOrder) {
    std::ranges::reverse(stored);
    std::ranges::reverse(order);
  }
  const void *elements = bytes.data();
  HostTensor tensor = transpose({{type.getElement(), stored}, elements}, order);
  if (bigEndian) {
    int64_t width = byteWidth(type.getElement());
    for (auto it = tensor.data.begin(); it != tensor.data.end(); it += width)
      std::reverse(it, it + width);
  }
  return tensor;
}

HostTensor readNpy(const Path &path) {
  MappedFile file(path);
  return blame(path, [&] { return parseNpy(file.getBytes()); });
}

void writeNpy(const Path &path, const TensorView &tensor) {
  std::string header = "{'descr': '<";
  header += spell(tensor.type.getElement(), Spelling::Npy);
  header += "', 'fortran_order': False, 'shape': (";
  for (int64_t size : tensor.type.getShape())
    header += std::to_string(size) + ", ";
  header += ")}";
  // The data starts at a multiple of 64 bytes.
  header.append(-(kMagic.size() + 4 + header.size() + 1) % 64, ' ');
  header += '\n';

  const std::string versionAndLength = {1, 0, static_cast<char>(header.size()),
                                        static_cast<char>(header.size() >> 8)};
  std::string_view data(static_cast<const char *>(tensor.data),
                        tensor.type.getBytes());
  writeFile(path, std::array<std::string_view, 4>{kMagic, versionAndLength,
                                                  header, data});
}

} // namespace autochunk::rt
