//===- Epilogue.h - What happens to a product on its way out --------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CPU_EPILOGUE_H
#define AUTOCHUNK_LIB_RUNTIME_CPU_EPILOGUE_H

#include "Tiles.h"

namespace autochunk::rt::cpu {

/// Some rows and columns of a result.
template <typename Real>
struct Block {
  Real *values;
  int64_t pitch, top, left, rows, columns;
};

/// It runs while the product is still in the cache.
struct Epilogue {
  Epilogue(const ConvProblem &, const ConvOperands &);
  Epilogue(const MatmulProblem &, const MatmulOperands &);
  /// It has a row for each output channel.
  Epilogue(const FilterGradientProblem &, const FilterGradientOperands &);

  /// Finishes and stores a block, which is spoilt. It may lie in the output.
  void apply(Block<float> block) const;
  void apply(Block<double> block) const;

  DType type;
  const void *bias = nullptr, *residual;
  void *output;
  int64_t residualPitch, outputPitch;
  Activator activator = {};
  /// A packed matrix, each row of which serves `gateRepeats` of the result's.
  FloatPointer gate = {};
  int64_t gateRepeats = 1;
};

void activate(float *values, int64_t count, Activator activator);

} // namespace autochunk::rt::cpu

#endif // AUTOCHUNK_LIB_RUNTIME_CPU_EPILOGUE_H
