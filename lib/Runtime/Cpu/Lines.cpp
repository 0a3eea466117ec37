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
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>

namespace autochunk::rt::cpu {

/// A thread takes so many neighbouring lines together, where it can.
static constexpr int64_t kMostLines = 64;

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
  case Combiner::LogAddExp:
    if constexpr (std::is_floating_point_v<T>)
      return combine(Combiner::Max, old, next) +
             std::log1p(std::exp(old == next ? 0 : -std::abs(old - next)));
  }
  return next;
}

void scan(const ScanProblem &problem, const void *input, void *output) {
  const int64_t length = problem.length, inner = problem.inner;
  visitElement(problem.type, [&]<typename T>(T) {
    // A long sum in f32 would drift; PyTorch also keeps it in f64.
    using Total = std::conditional_t<std::is_integral_v<T>, T, double>;
    auto scanLines = [&](int64_t o, int64_t group) {
      const int64_t i = group * kMostLines,
                    count = std::min(kMostLines, inner - i);
      std::array<Total, kMostLines> totals{};
      for (int64_t step = 0; step < length; ++step) {
        const int64_t at = (o * length + step) * inner + i;
        const T *from = static_cast<const T *>(input) + at;
        T *to = static_cast<T *>(output) + at;
        const Combiner combiner =
            step == 0 ? Combiner::Replace : problem.combiner;
        for (int64_t line = 0; line < count; ++line) {
          totals[line] =
              combine<Total>(combiner, totals[line], widen(from[line]));
          to[line] = narrow<T>(static_cast<Wide<T>>(totals[line]));
        }
      }
    };
    forEachLine(problem.outer, length * std::min(inner, kMostLines),
                ceilDiv(inner, kMostLines), scanLines);
  });
}

/// Whether the element at `lhs` sorts before the one at `rhs`.
template <typename T>
static bool isLess(const void *elements, int64_t lhs, int64_t rhs) {
  auto a = widen(static_cast<const T *>(elements)[lhs]);
  auto b = widen(static_cast<const T *>(elements)[rhs]);
  return a < b || (std::isnan(b) && !std::isnan(a));
}

/// Keeps the best positions so far in a heap, with the worst of them on top.
/// Most elements are then dropped after one comparison.
template <typename T>
static void selectFirst(const ArgsortProblem &problem, int64_t count,
                        const T *input, int64_t *output) {
  const int64_t length = problem.length, inner = problem.inner;
  forEachLine(problem.outer, length, inner, [&](int64_t o, int64_t i) {
    const T *line = input + o * length * inner + i;
    auto beats = [&](int64_t a, int64_t b) {
      return problem.descending ? isLess<T>(line, b * inner, a * inner)
                                : isLess<T>(line, a * inner, b * inner);
    };
    auto precedes = [&](int64_t a, int64_t b) {
      return a < b ? !beats(b, a) : beats(a, b);
    };
    std::array<int64_t, ArgsortProblem::kMaxCount> room;
    std::span heap(room.data(), count);
    std::iota(heap.begin(), heap.end(), 0);
    std::ranges::make_heap(heap, precedes);
    auto worst = widen(line[heap.front() * inner]);
    for (int64_t position = count; position < length; ++position) {
      auto value = widen(line[position * inner]);
      if ((problem.descending ? value <= worst : value >= worst) ||
          !beats(position, heap.front()))
        continue;
      std::ranges::pop_heap(heap, precedes);
      heap.back() = position;
      std::ranges::push_heap(heap, precedes);
      worst = widen(line[heap.front() * inner]);
    }
    std::ranges::sort_heap(heap, precedes);
    for (int64_t rank = 0; rank < count; ++rank)
      output[(o * count + rank) * inner + i] = heap[rank];
  });
}

void argsort(const ArgsortProblem &problem, const void *input, void *output,
             Workspace workspace) {
  if (std::optional<int64_t> count = problem.count)
    return visitElement(problem.type, [&]<typename T>(T) {
      selectFirst(problem, *count, static_cast<const T *>(input),
                  static_cast<int64_t *>(output));
    });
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
  const bool movesRows = problem.movesRows.value_or(false);
  const int64_t lines = movesRows ? std::min(inner, kMostLines) : 1;
  visitElement(problem.type, [&]<typename T>(T) {
    auto scatterLines = [&](int64_t o, int64_t group) {
      const int64_t i = group * lines, count = std::min(lines, inner - i);
      for (int64_t row = o * problem.updates; row < (o + 1) * problem.updates;
           ++row) {
        int64_t index = indices[movesRows ? row : row * inner + i];
        index += index < 0 ? length : 0;
        if (index < 0 || index >= length)
          continue;
        const T *from =
            static_cast<const T *>(operands.updates) + row * inner + i;
        T *to = static_cast<T *>(operands.output) +
                (o * length + index) * inner + i;
        std::transform(to, to + count, from, to,
                       [combiner = problem.combiner](T old, T next) {
                         return narrow<T>(
                             combine(combiner, widen(old), widen(next)));
                       });
      }
    };
    forEachLine(problem.outer, problem.updates * lines, ceilDiv(inner, lines),
                scatterLines);
  });
}

} // namespace autochunk::rt::cpu
