//===- Gathers.cpp - Gathers that stay near their own position ------------===//
//
// A gather may read anywhere, so each of its tiles needs all of the input. But
// many have indices that are known, and that move along with the result: a
// batch's own numbers, overlapping frames and patches, the taps of a
// resampling. Those are evaluated here, and the window that holds them is noted
// on the op.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

#include "Graph/Evaluator.h"

#include <cmath>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

static int64_t getWidth(const IndexMap &map) {
  return llvm::divideCeilSigned(map.last - map.first, map.divisor);
}

/// The narrowest map from the positions along `dim` that holds all `indices`.
static IndexMap fitWindow(const Numbers &indices, ArrayRef<int64_t> shape,
                          int64_t dim, int64_t extent) {
  int64_t size = shape[dim], stride = Layout::packed(shape).strides[dim];
  std::vector<int64_t> least(size, extent), most(size, 0);
  for (auto [flat, number] : llvm::enumerate(indices)) {
    int64_t i = static_cast<int64_t>(flat) / stride % size;
    auto index = static_cast<int64_t>(number);
    least[i] = std::min(least[i], index);
    most[i] = std::max(most[i], index);
  }
  // The slope is taken away from the edges, where indices may be clamped. A
  // ratio of small integers keeps the tiles regular.
  constexpr int64_t kMostDivisor = 64;
  int64_t from = size / 4, to = size - 1 - from, rise = least[to] - least[from];
  IndexMap best{.extent = extent, .scale = 0, .last = extent - 1};
  for (int64_t divisor = 1; divisor <= kMostDivisor; ++divisor) {
    IndexMap map{.extent = extent,
                 .scale = std::llround(static_cast<double>(rise * divisor) /
                                       static_cast<double>(to - from)),
                 .first = std::numeric_limits<int64_t>::max(),
                 .last = std::numeric_limits<int64_t>::min(),
                 .divisor = divisor};
    for (int64_t i = 0; i < size; ++i) {
      map.first =
          std::min(map.first, (least[i] + 1) * divisor - 1 - i * map.scale);
      map.last = std::max(map.last, most[i] * divisor - i * map.scale);
    }
    map.first = std::min(map.first, map.last);
    if (getWidth(map) < getWidth(best))
      best = map;
  }
  return best;
}

/// The five numbers of `graph.gather`'s windows for one tensor of indices.
static Shape findWindow(Value indices, int64_t extent, Evaluator &evaluator) {
  constexpr int64_t kMostScale = 1 << 24;
  Shape window = {-1, 0, 1, 0, 0};
  if (auto broadcast = indices.getDefiningOp<BroadcastOp>())
    indices = broadcast.getInput();
  const Numbers *numbers = evaluator.evaluate(indices);
  if (!numbers || llvm::any_of(*numbers, [&](Number index) {
        return index < 0 || index >= extent;
      }))
    return window;
  int64_t narrowest = (extent + 1) / 2;
  for (auto [dim, size] : llvm::enumerate(shapeOf(indices))) {
    if (size == 1)
      continue;
    IndexMap map = fitWindow(*numbers, shapeOf(indices), dim, extent);
    int64_t width = getWidth(map);
    if (width >= narrowest || std::abs(map.scale) > kMostScale)
      continue;
    narrowest = width;
    window = {static_cast<int64_t>(dim), map.scale, map.divisor, map.first,
              map.last};
  }
  return window;
}

void autochunk::noteGatherWindows(Block &body) {
  constexpr int64_t kMaxIndices = 1 << 20;
  for (GatherOp gather : body.getOps<GatherOp>()) {
    if (gather.getInput().getDefiningOp<WeightOp>())
      continue;
    Evaluator evaluator(kMaxIndices);
    Shape windows;
    bool hasAny = false;
    auto indices = gather.getIndices().begin();
    for (auto [dim, extent] :
         llvm::zip(gather.getDims(), shapeOf(gather.getInput())))
      if (dim < 0) {
        Shape window = findWindow(*indices++, extent, evaluator);
        hasAny |= window.front() >= 0;
        windows.append(window);
      }
    if (hasAny)
      gather.setWindows(ArrayRef(windows));
  }
}
