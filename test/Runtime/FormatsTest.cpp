//===- FormatsTest.cpp - Tests of the files that we read ------------------===//
//
// NumPy and the safetensors package wrote the files in Inputs.
//
//===----------------------------------------------------------------------===//

#include "Fixture.h"
#include "Runtime/Tensors/Elements.h"
#include "Runtime/Tensors/Npy.h"
#include "Runtime/Tensors/Safetensors.h"

#include <cmath>
#include <numeric>

namespace autochunk::test {
namespace {

using Formats = FolderTest;

template <typename Parse>
void expectEveryPrefixRefused(std::string_view bytes, Parse parse) {
  for (size_t size = 0; size < bytes.size(); ++size)
    EXPECT_THAT([&] { parse(bytes.substr(0, size)); },
                fails(AUTOCHUNK_INVALID_FILE, ""))
        << size << " bytes";
}

std::string makeNpy(const std::string &descr, const std::string &shape,
                    size_t dataBytes) {
  std::string header = "{'descr': " + descr +
                       ", 'fortran_order': False, 'shape': " + shape + "}";
  return std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size()) +
         '\0' + header + std::string(dataBytes, '\0');
}

std::string makeSafetensors(const std::string &shape,
                            const std::string &offsets) {
  std::string header = R"({"w": {"dtype": "F32", "shape": )" + shape +
                       R"(, "data_offsets": )" + offsets + "}}";
  return static_cast<char>(header.size()) + std::string(7, '\0') + header +
         std::string(8, '\0');
}

TEST_F(Formats, NpyInEitherOrder) {
  std::vector<float> counting(24);
  std::iota(counting.begin(), counting.end(), 0);
  for (const char *name : {"c-order.npy", "fortran-big-endian.npy"}) {
    HostTensor tensor = readNpy(getInput(name));
    EXPECT_EQ(tensor.type, TensorType(DType::F32, {2, 3, 4}));
    EXPECT_EQ(toFloats(tensor.view()), counting);
  }
}

TEST_F(Formats, NpyRoundTrip) {
  for (const Shape &shape : {Shape{}, Shape{3}, Shape{2, 0, 5}}) {
    HostTensor tensor({DType::I16, shape});
    std::ranges::fill(tensor.data, std::byte{7});
    writeNpy(folder / "a.npy", tensor.view());
    HostTensor copy = readNpy(folder / "a.npy");
    EXPECT_EQ(copy.type, tensor.type);
    EXPECT_EQ(copy.data, tensor.data);
  }
}

TEST_F(Formats, BadNpy) {
  expectEveryPrefixRefused(read(getInput("c-order.npy")), parseNpy);
  const std::pair<std::string, std::string> cases[] = {
      {makeNpy("'<f4'", "(2,)", 12), "too long"},
      {makeNpy("'<f4'", "(-2,)", 8), "negative"},
      {makeNpy("'<f4'", "(4294967296, 4294967296)", 0), "overflows"},
      {makeNpy("'<f4'", "(0, 4294967296, 4294967296)", 0), "overflows"},
      {makeNpy("'<f4'", "(99999999999999999999,)", 0), "below 2^63"},
      {makeNpy("'|O'", "(1,)", 8), "unsupported element type '|O'"},
      {makeNpy("[('a', '<f4')]", "(1,)", 4), "expected a string"}};
  for (const auto &entry : cases)
    EXPECT_THAT([&] { parseNpy(entry.first); },
                fails(AUTOCHUNK_INVALID_FILE, entry.second));
}

TEST_F(Formats, Safetensors) {
  WeightFiles weights(getInput("weights.safetensors"));
  EXPECT_THAT(toFloats(weights.get("w", {DType::F32, {3, 2}})),
              ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_NO_THROW(weights.get("empty", {DType::I64, {0, 5}}));
  EXPECT_THAT(([&] { weights.get("w", {DType::F16, {3, 2}}); }),
              fails(AUTOCHUNK_INVALID_FILE,
                    "'w' is f32[3, 2], but the model needs f16[3, 2]"));
  EXPECT_THAT(([&] { weights.get("v", {DType::F32, {}}); }),
              fails(AUTOCHUNK_INVALID_FILE, "no tensor 'v'"));
}

TEST_F(Formats, BadSafetensors) {
  expectEveryPrefixRefused(read(getInput("weights.safetensors")),
                           parseSafetensors);
  const std::pair<std::string, std::string> cases[] = {
      {makeSafetensors("[3]", "[0, 8]"), "but has 8 bytes"},
      {makeSafetensors("[2]", "[8, 0]"), "bad offsets"},
      {makeSafetensors("[2]", "[4, 12]"), "truncated"},
      {makeSafetensors("[2]", "[-8, 0]"), "not an integer"},
      {makeSafetensors("[2.5]", "[0, 8]"), "not an integer"},
      {makeSafetensors("2", "[0, 8]"), "malformed JSON"},
      {makeSafetensors("[4611686018427387906]", "[0, 8]"), "overflows"}};
  for (const auto &entry : cases)
    EXPECT_THAT([&] { parseSafetensors(entry.first); },
                fails(AUTOCHUNK_INVALID_FILE, entry.second));
}

TEST_F(Formats, ShardedSafetensors) {
  const TensorType type(DType::F32, {1});
  const float one = 1, two = 2;
  writeSafetensors(folder / "1.safetensors", {{"a", {type, &one}}});
  writeSafetensors(folder / "2.safetensors", {{"b", {type, &two}}});
  const Path index = folder / "model.safetensors.index.json";
  auto open = [&](const std::string &second) {
    writeFile(index,
              "\xEF\xBB\xBF{\"weight_map\": {\"a\": \"1.safetensors\",\r\n"
              "\"b\": \"" +
                  second + "\"}}");
    return WeightFiles(index);
  };
  EXPECT_THAT(toFloats(open("2.safetensors").get("b", type)), ElementsAre(2));
  EXPECT_THAT([&] { open("3.safetensors"); },
              fails(AUTOCHUNK_IO_ERROR, "3.safetensors"));
  EXPECT_THAT([&] { open("a/../../2.safetensors"); },
              fails(AUTOCHUNK_INVALID_FILE, "outside"));
}

TEST_F(Formats, BadManifest) {
  const std::string text = read(getInput("manifest.json"));
  expectEveryPrefixRefused(text.substr(0, text.rfind('}') + 1),
                           Manifest::parse);
  auto parseWith = [&](const char *from, const char *to) {
    return [=] { Manifest::parse(replace(text, from, to)); };
  };
  EXPECT_THAT(parseWith("\"version\": 2", "\"version\": 3"),
              fails(AUTOCHUNK_INCOMPATIBLE, "format version 3"));
  EXPECT_THAT(parseWith("[1, 0]", "[1, 1]"),
              fails(AUTOCHUNK_INVALID_FILE, "not a permutation"));
  EXPECT_THAT(parseWith("arena_bytes", "arena"),
              fails(AUTOCHUNK_INVALID_FILE, "arena_bytes"));
}

TEST_F(Formats, BFloat16RoundsToNearestEven) {
  auto round = [](float value) { return widen(narrow<BFloat16>(value)); };
  EXPECT_EQ(round(257), 256);
  EXPECT_EQ(round(259), 260);
  EXPECT_EQ(round(3.4e38F), INFINITY);
  EXPECT_TRUE(std::isnan(round(std::bit_cast<float>(0x7fffffff))));
}

} // namespace
} // namespace autochunk::test
