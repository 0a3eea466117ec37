//===- Window.h - A convolution's window, at one output pixel -------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CPU_WINDOW_H
#define AUTOCHUNK_LIB_RUNTIME_CPU_WINDOW_H

#include "autochunk/Runtime/Problems.h"

#include <array>

namespace autochunk::rt::cpu {

class Window {
public:
  /// Spatial coordinates. Those past the problem's rank are zero.
  using Point = std::array<int64_t, 3>;

  /// `index` counts output pixels, across the whole batch.
  Window(const ConvProblem &problem, int64_t index)
      : problem(&problem), image(index),
        pixel(split(problem, image, problem.output)) {}

  static Point getTap(const ConvProblem &problem, int64_t index) {
    return split(problem, index, problem.window);
  }

  /// Where `tap` lies in the filter.
  static int64_t getFilterOffset(const ConvProblem &problem, const Point &tap) {
    int64_t offset = 0;
    for (int dim = 0; dim < problem.rank; ++dim)
      offset += tap[dim] * problem.filterStrides[dim + 1];
    return offset;
  }

  /// The index of the input pixel under `tap`, or -1 in the padding.
  int64_t getSource(const Point &tap) const {
    int64_t source = image;
    for (int dim = 0; dim < problem->rank; ++dim) {
      int64_t at = pixel[dim] * problem->strides[dim] +
                   tap[dim] * problem->dilations[dim] - problem->padLow[dim];
      if (at < 0 || at >= problem->input[dim])
        return -1;
      source = source * problem->input[dim] + at;
    }
    return source;
  }

  /// How many pixels from this one on have the same taps in the padding: all of
  /// the row that has none there, or else just this.
  int64_t countAlike() const {
    int dim = problem->rank - 1;
    int64_t first = pixel[dim] * problem->strides[dim] - problem->padLow[dim],
            room = problem->input[dim] - first - problem->getReach(dim);
    return first < 0 || room < 0 ? 1
                                 : std::min(room / problem->strides[dim] + 1,
                                            problem->output[dim] - pixel[dim]);
  }

  /// Moves to the next output pixel.
  void advance() {
    for (int dim = problem->rank - 1; dim >= 0; --dim) {
      if (++pixel[dim] < problem->output[dim])
        return;
      pixel[dim] = 0;
    }
    ++image;
  }

private:
  /// Splits `index` into coordinates within `sizes`, and leaves the rest in it.
  static Point split(const ConvProblem &problem, int64_t &index,
                     const int64_t *sizes) {
    Point point{};
    for (int dim = problem.rank - 1; dim >= 0; --dim) {
      point[dim] = index % sizes[dim];
      index /= sizes[dim];
    }
    return point;
  }

  const ConvProblem *problem;
  int64_t image;
  Point pixel;
};

} // namespace autochunk::rt::cpu

#endif // AUTOCHUNK_LIB_RUNTIME_CPU_WINDOW_H
