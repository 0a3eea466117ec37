#include "Target/Kernels/Index.h"

#include "llvm/Support/MathExtras.h"
#include <gtest/gtest.h>

#include <functional>
#include <random>

using namespace autochunk;

namespace {
/// Evaluates the C source that Index prints, as a C compiler would.
struct Evaluator {
  llvm::StringRef text;
  int64_t i, j;

  int64_t primary() {
    text = text.ltrim();
    if (text.consume_front("-"))
      return -primary();
    if (text.consume_front("i"))
      return i;
    if (text.consume_front("j"))
      return j;
    int64_t value = 0;
    if (text.consume_front("(")) {
      value = sum();
      EXPECT_TRUE(text.consume_front(")"));
    } else {
      EXPECT_FALSE(text.consumeInteger(10, value));
    }
    return value;
  }

  int64_t product() {
    for (int64_t value = primary();;) {
      if (value < 0 && (text.starts_with(" /") || text.starts_with(" %")))
        ADD_FAILURE() << "a kernel cannot divide " << value;
      if (text.consume_front(" *"))
        value *= primary();
      else if (text.consume_front(" /"))
        value /= primary();
      else if (text.consume_front(" %"))
        value %= primary();
      else
        return value;
    }
  }

  int64_t sum() {
    for (int64_t value = product();;) {
      if (text.consume_front(" +"))
        value += product();
      else if (text.consume_front(" -"))
        value -= product();
      else
        return value;
    }
  }
};

/// An index, and plain arithmetic that means the same.
struct Twin {
  Index index;
  std::function<int64_t(int64_t, int64_t)> value;
};
} // namespace

constexpr int64_t kMostI = 47, kMostJ = 3;

static Twin makeRandom(std::mt19937 &random, int depth) {
  if (depth == 0 && random() % 3 == 0)
    return {Index::variable("j", 0, kMostJ),
            [](int64_t, int64_t j) { return j; }};
  if (depth == 0)
    return {Index::variable("i", 0, kMostI),
            [](int64_t i, int64_t) { return i; }};
  constexpr int64_t kFactors[] = {1, 2, 2, 3, 4, 4, 6, 8, 12};
  int64_t k = kFactors[random() % std::size(kFactors)];
  int64_t shift = static_cast<int64_t>(random() % 9) - 4;
  Twin a = makeRandom(random, depth - 1);
  auto then = [f = a.value](auto g) {
    return [=](int64_t i, int64_t j) { return g(f(i, j)); };
  };
  switch (random() % 6) {
  case 0:
    return {a.index / k,
            then([=](int64_t x) { return llvm::divideFloorSigned(x, k); })};
  case 1:
    return {a.index % k, then([=](int64_t x) { return llvm::mod(x, k); })};
  case 2:
    return {a.index * shift + k,
            then([=](int64_t x) { return x * shift + k; })};
  case 3:
    return {a.index / k * k + a.index % k + shift,
            then([=](int64_t x) { return x + shift; })};
  default:
    Twin b = makeRandom(random, depth - 1);
    return {a.index * k + b.index, [=](int64_t i, int64_t j) {
              return a.value(i, j) * k + b.value(i, j);
            }};
  }
}

TEST(Index, SimplifyingKeepsTheValueAndItsBounds) {
  std::mt19937 random(1); // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 3000; ++trial) {
    Twin twin = makeRandom(random, 1 + trial % 5);
    std::string text = twin.index.str();
    int64_t least = twin.index.least(), most = twin.index.most();
    for (int64_t i = 0; i <= kMostI; ++i)
      for (int64_t j = 0; j <= kMostJ; ++j) {
        int64_t expected = twin.value(i, j);
        ASSERT_EQ((Evaluator{text, i, j}.sum()), expected) << text;
        ASSERT_TRUE(least <= expected && expected <= most) << text;
      }
  }
}

namespace {
/// Spells each number as itself, and takes j for a loop's counter.
struct Literal final : Index::Speller {
  Index getUniformPart(const Index &index) const override {
    return index.getTerm("j") + index.getConstant();
  }
  std::string spellUniform(llvm::StringRef, const Index &part) override {
    return "(" + part.str() + ")";
  }
  std::string spellFactor(llvm::StringRef, int64_t factor) override {
    return std::to_string(factor);
  }
  std::string spellDivisor(llvm::StringRef, int64_t divisor) override {
    return std::to_string(divisor);
  }
};
} // namespace

TEST(Index, NamingItsNumbersKeepsTheValue) {
  std::mt19937 random(2); // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 500; ++trial) {
    Twin twin = makeRandom(random, 1 + trial % 5);
    Literal literal;
    std::string text = twin.index.str(literal);
    for (int64_t i = 0; i <= kMostI; ++i)
      for (int64_t j = 0; j <= kMostJ; ++j)
        ASSERT_EQ((Evaluator{text, i, j}.sum()), twin.value(i, j)) << text;
  }
}

TEST(Index, CoordinatesOfAPackedTensorCancel) {
  Index flat = Index::variable("i", 0, 5 * 8 * 3 / 4 - 1) * 4 +
               Index::variable("j", 0, 3);
  Index row = flat / 24, column = flat / 3 % 8, channel = flat % 3;
  EXPECT_EQ((row * 24 + column * 3 + channel).str(), "i * 4 + j");
  EXPECT_FALSE(row.dependsOn("j"));
  EXPECT_TRUE(channel.dependsOn("j"));
}
