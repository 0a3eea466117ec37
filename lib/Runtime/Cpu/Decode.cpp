//===- Decode.cpp - One token's attention over a cache, a head to a job ---===//

#include "Operations.h"
#include "Parallel.h"
#include "Tiles.h"

#include <array>
#include <cmath>

namespace autochunk::rt::cpu {

template <typename Real>
static void attend(const DecodeProblem &p, const DecodeOperands &o,
                   int64_t batch, int64_t head) {
  int64_t keyHead = head / (p.heads / p.keyHeads), row = batch * p.heads + head;
  auto at = [&](const void *tensor) { return FloatPointer{p.type, tensor}; };
  auto read = [&](int64_t key, const void *cache, const int64_t *strides,
                  const void *fresh, int64_t size) {
    return viewRow<Real>(static_cast<const bool *>(o.isNew)[key]
                             ? at(fresh) + (batch * p.keyHeads + keyHead) * size
                             : at(cache) + batch * strides[0] +
                                   key * strides[1] + keyHead * strides[2],
                         size);
  };
  std::array<Real, DecodeProblem::kMaxFeatures> query, sums{};
  loadRow(query.data(), at(o.query) + row * p.headSize, p.headSize);
  FloatPointer bias =
      at(o.bias) + batch * p.biasStrides[0] + head * p.biasStrides[1];

  constexpr int64_t kRun = 256;
  std::array<Real, kRun> biases;
  Real most = -INFINITY, total = 0;
  for (int64_t key = 0; key < p.keys; ++key) {
    if (key % kRun == 0)
      loadRow(biases.data(), bias + key, std::min(kRun, p.keys - key));
    if (biases[key % kRun] == -INFINITY)
      continue;
    const Real *features = read(key, o.key, p.keyStrides, o.newKey, p.headSize);
    Real score = 0;
#pragma omp simd reduction(+ : score)
    for (int64_t i = 0; i < p.headSize; ++i)
      score += query[i] * features[i];
    score = score * static_cast<Real>(p.scale) + biases[key % kRun];
    if (score == -INFINITY)
      continue;
    Real decay = score > most ? std::exp(most - score) : 1;
    most = std::max(most, score);
    Real weight = std::exp(score - most);
    total = total * decay + weight;
    features = read(key, o.value, p.valueStrides, o.newValue, p.valueSize);
    for (int64_t i = 0; i < p.valueSize; ++i)
      sums[i] = sums[i] * decay + weight * features[i];
  }
  if (total != 0 || !p.zeroMaskedRows)
    for (Real &sum : sums)
      sum /= total;
  storeRow(p.type, o.output, row * p.valueSize, sums.data(), p.valueSize);
}

void decode(const DecodeProblem &problem, const DecodeOperands &operands) {
  parallelFor(problem.batch * problem.heads, [&](int64_t job) {
    int64_t batch = job / problem.heads, head = job % problem.heads;
    if (problem.type == DType::F64)
      attend<double>(problem, operands, batch, head);
    else
      attend<float>(problem, operands, batch, head);
  });
}

} // namespace autochunk::rt::cpu
