//===- Lines.cpp - Scans, sorts and scatters ------------------------------===//
//
// Each works along the middle dimension of [outer, length, inner], on lines
// that are independent of one another.
//
//===----------------------------------------------------------------------===//

#include "Operations.h"
#include "Parallel.h"
#include "Runtime/Tensors/Elements.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace autochunk::rt::cpu {

/// Calls `visit(outer, inner)` for each line, which costs `length` steps.
static void forEachLine(int64_t outer, int64_t length, int64_t inner,
                        const std::function<void(int64_t, int64_t)> &visit) {
  constexpr int64_t kStepsPerJob = 1 << 14;
  parallelFor(outer * inner, ceilDiv(kStepsPerJob, length),
              [&](int64_t begin, int64_t end) {
                for (int64_t line = begin; line < end; ++line)
                  visit(line / inner, line % inner);
              });
}

/// Integers wrap around, and the maximum or minimum with a NaN is NaN.
template <typename T>
static T combine(Combiner combiner, T old, T next) {
  using Ring = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  switch (combiner) {
  case Combiner::Replace:
    break;
  case Combiner::Sum:
    return static_cast<T>(static_cast<Ring>(old) + static_cast<Ring>(next));
  case Combiner::Product: {
    Ring product = static_cast<Ring>(old) * static_cast<Ring>(next);
    return static_cast<T>(product);
  }
  case Combiner::Max:
    return old > next || std::isnan(old) ? old : next;
  case Combiner::Min:
    return old < next || std::isnan(old) ? old : next;
  }
  return next;
}

void scan(const ScanProblem &problem, const void *input, void *output) {
  visitElement(problem.type, [&]<typename T>(T) {
    // A long sum in f32 would drift; PyTorch also keeps it in f64.
    using Total = std::conditional_t<std::is_integral_v<T>, T, double>;
    forEachLine(
        problem.outer, problem.length, problem.inner,
        [&](int64_t o, int64_t i) {
          Total total{};
          for (int64_t step = 0; step < problem.length; ++step) {
            int64_t at = (o * problem.length + step) * problem.inner + i;
            Total next = widen(static_cast<const T *>(input)[at]);
            total = step == 0 ? next : combine(problem.combiner, total, next);
            static_cast<T *>(output)[at] =
                narrow<T>(static_cast<Wide<T>>(total));
          }
        });
  });
}

/// Whether the element at `lhs` sorts before the one at `rhs`.
template <typename T>
static bool isLess(const void *elements, int64_t lhs, int64_t rhs) {
  auto a = widen(static_cast<const T *>(elements)[lhs]);
  auto b = widen(static_cast<const T *>(elements)[rhs]);
  return a < b || (std::isnan(b) && !std::isnan(a));
}

void argsort(const ArgsortProblem &problem, const void *input, void *output,
             Workspace workspace) {
  auto *less =
      visitElement(problem.type, []<typename T>(T) { return &isLess<T>; });
  const int64_t length = problem.length, inner = problem.inner;
  auto sortLine = [&](int64_t *positions, int64_t first) {
    std::iota(positions, positions + length, 0);
    // Ties go by position: std::stable_sort would allocate.
    std::sort(positions, positions + length, [&](int64_t a, int64_t b) {
      int64_t lhs = first + (problem.descending ? b : a) * inner;
      int64_t rhs = first + (problem.descending ? a : b) * inner;
      return a < b ? !less(input, rhs, lhs) : less(input, lhs, rhs);
    });
  };

  auto *result = static_cast<int64_t *>(output);
  if (inner == 1)
    return forEachLine(problem.outer, length, 1, [&](int64_t o, int64_t) {
      sortLine(result + o * length, o * length);
    });
  auto *positions = static_cast<int64_t *>(workspace.data);
  for (int64_t line = 0; line < problem.outer * inner; ++line) {
    int64_t first = line / inner * length * inner + line % inner;
    sortLine(positions, first);
    for (int64_t step = 0; step < length; ++step)
      result[first + step * inner] = positions[step];
  }
}

void scatter(const ScatterProblem &problem, const ScatterOperands &operands) {
  const int64_t length = problem.length, inner = problem.inner;
  if (operands.output != operands.input)
    std::memcpy(operands.output, operands.input,
                problem.outer * length * inner * byteWidth(problem.type));
  const auto *indices = static_cast<const int64_t *>(operands.indices);
  visitElement(problem.type, [&]<typename T>(T) {
    const auto *updates = static_cast<const T *>(operands.updates);
    auto *output = static_cast<T *>(operands.output);
    forEachLine(
        problem.outer, problem.updates, inner, [&](int64_t o, int64_t i) {
          for (int64_t update = 0; update < problem.updates; ++update) {
            int64_t at = (o * problem.updates + update) * inner + i;
            int64_t index =
                indices[at] < 0 ? indices[at] + length : indices[at];
            if (index < 0 || index >= length)
              continue;
            T &element = output[(o * length + index) * inner + i];
            element = narrow<T>(
                combine(problem.combiner, widen(element), widen(updates[at])));
          }
        });
  });
}

} // namespace autochunk::rt::cpu
