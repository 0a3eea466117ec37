//===- Tensors.cpp - Making and comparing tensors -------------------------===//

#include "Tensors.h"

#include "Runtime/Tensors/Elements.h"
#include "Runtime/Tensors/Npy.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace autochunk::run {

using namespace rt;

/// Holds any element exactly, 64-bit integers too.
using Exact = long double;

static Exact getElement(const HostTensor &tensor, int64_t index) {
  return visitElement(tensor.type.getElement(), [&]<typename T>(T) -> Exact {
    // A file may hold any byte for true.
    if constexpr (std::is_same_v<T, bool>)
      return tensor.data[index] != std::byte{0};
    else
      return widen(reinterpret_cast<const T *>(tensor.data.data())[index]);
  });
}

template <typename Generator>
static HostTensor generate(const TensorType &type, Generator &&generator) {
  HostTensor tensor(type);
  visitElement(type.getElement(), [&]<typename T>(T) {
    auto *elements = reinterpret_cast<T *>(tensor.data.data());
    for (int64_t i = 0; i < type.getNumElements(); ++i)
      elements[i] = narrow<T>(static_cast<Wide<T>>(generator(i)));
  });
  return tensor;
}

static HostTensor convert(const HostTensor &tensor, DType element) {
  return generate({element, tensor.type.getShape()},
                  [&](int64_t i) { return getElement(tensor, i); });
}

std::vector<std::string> assignFiles(const std::vector<std::string> &arguments,
                                     const std::vector<TensorSlot> &slots,
                                     std::string_view role) {
  std::vector<std::string> paths(slots.size()), unnamed;
  auto fail = [&](const auto &...problem) {
    std::string names;
    for (const TensorSlot &slot : slots)
      names += (names.empty() ? "'" : ", '") + slot.name + "'";
    throw Error(AUTOCHUNK_INVALID_ARGUMENT, problem..., "; the model's ", role,
                "s are: ", names.empty() ? "none" : names);
  };
  for (const std::string &argument : arguments) {
    auto slot = std::ranges::find_if(slots, [&](const TensorSlot &candidate) {
      return argument.starts_with(candidate.name + '=');
    });
    if (slot != slots.end()) {
      std::string &path = paths[slot - slots.begin()];
      if (!path.empty())
        fail("two files are given for '", slot->name, "'");
      path = argument.substr(slot->name.size() + 1);
    } else if (size_t end = argument.find_first_of("=/");
               end != std::string::npos && argument[end] == '=') {
      fail("there is no ", role, " '", argument.substr(0, end), "'");
    } else {
      unnamed.push_back(argument);
    }
  }
  for (const std::string &path : unnamed) {
    auto vacant = std::ranges::find(paths, "");
    if (vacant == paths.end())
      fail("no ", role, " is left for ", path);
    *vacant = path;
  }
  return paths;
}

HostTensor readInput(const std::string &path, const TensorSlot &slot) {
  HostTensor tensor = readNpy(path);
  DType element = slot.type.getElement();
  bool standsIn =
      element == DType::BF16 && tensor.type.getElement() == DType::F32;
  if (tensor.type != slot.type &&
      !(standsIn && tensor.type.getShape() == slot.type.getShape()))
    throw Error(AUTOCHUNK_INVALID_FILE, path, " holds ", tensor.type,
                ", but input '", slot.name, "' is ", slot.type);
  if (standsIn || element == DType::Bool)
    return convert(tensor, element);
  return tensor;
}

HostTensor readExpected(const std::string &path, const TensorSlot &slot) {
  HostTensor tensor = readNpy(path);
  if (tensor.type.getShape() != slot.type.getShape())
    throw Error(AUTOCHUNK_INVALID_FILE, path, " holds ", tensor.type,
                ", but output '", slot.name, "' is ", slot.type);
  return tensor;
}

void writeOutput(const std::string &path, const HostTensor &tensor) {
  if (tensor.type.getElement() == DType::BF16)
    writeNpy(path, convert(tensor, DType::F32).view());
  else
    writeNpy(path, tensor.view());
}

static std::mt19937_64 makeEngine(const TensorSlot &slot, uint64_t seed) {
  std::string key = std::to_string(seed) + ' ' + slot.name;
  std::seed_seq sequence(key.begin(), key.end());
  return std::mt19937_64(sequence);
}

HostTensor makeInput(const TensorSlot &slot, uint64_t seed,
                     int64_t integerRange) {
  std::mt19937_64 engine = makeEngine(slot, seed);
  if (isFloat(slot.type.getElement())) {
    std::normal_distribution<double> normal;
    return generate(slot.type, [&](int64_t) { return normal(engine); });
  }
  int64_t range = slot.type.getElement() == DType::Bool ? 2 : integerRange;
  return generate(slot.type, [&](int64_t) { return engine() % range; });
}

HostTensor makeWeight(const TensorSlot &slot, uint64_t seed) {
  if (!isFloat(slot.type.getElement()))
    return makeInput(slot, seed, /*integerRange=*/2);
  // A vector may be a variance, so it is positive. A matrix or a filter is
  // scaled by its fan-in, so that deep models neither overflow nor vanish.
  const Shape &shape = slot.type.getShape();
  std::uniform_real_distribution<float> uniform(0.25, 1);
  if (shape.size() > 1 && slot.type.getNumElements() > 0) {
    int64_t fanIn = slot.type.getNumElements() / shape[0];
    float bound = 1 / std::sqrt(static_cast<float>(fanIn));
    uniform = std::uniform_real_distribution<float>(-bound, bound);
  }
  std::mt19937_64 engine = makeEngine(slot, seed);
  return generate(slot.type, [&](int64_t) { return uniform(engine); });
}

Difference compare(const HostTensor &actual, const HostTensor &expected) {
  Exact squaredError = 0, squaredNorm = 0, largest = 0;
  for (int64_t i = 0; i < expected.type.getNumElements(); ++i) {
    Exact got = getElement(actual, i), wanted = getElement(expected, i);
    if (std::isfinite(got) && std::isfinite(wanted)) {
      squaredError += (got - wanted) * (got - wanted);
      squaredNorm += wanted * wanted;
      largest = std::max(largest, std::abs(got - wanted));
    } else if (got != wanted && !(std::isnan(got) && std::isnan(wanted))) {
      return {INFINITY, INFINITY};
    }
  }
  Exact ratio = squaredError == 0 ? 0 : squaredError / squaredNorm;
  return {static_cast<double>(std::sqrt(ratio)), static_cast<double>(largest)};
}

} // namespace autochunk::run
