//===- Epilogue.cpp - What happens to a product on its way out ------------===//

#include "Epilogue.h"

#include "autochunk/Runtime/Library/Activations.h"

#include <functional>

namespace autochunk::rt::cpu {

Epilogue::Epilogue(const ConvProblem &p, const ConvOperands &o)
    : type(p.type), bias(p.hasBias ? o.bias : nullptr),
      residual(p.hasResidual ? o.residual : nullptr), output(o.output),
      residualPitch(p.getPitches().residual),
      outputPitch(p.getPitches().output), activator(p.getActivator()) {}

Epilogue::Epilogue(const MatmulProblem &p, const MatmulOperands &o)
    : type(p.outputType), bias(p.hasBias ? o.bias : nullptr),
      residual(p.hasResidual ? o.residual : nullptr), output(o.output),
      residualPitch(p.n), outputPitch(p.getSpacing().pitch),
      activator(p.getActivator()) {}

Epilogue::Epilogue(const FilterGradientProblem &p,
                   const FilterGradientOperands &o)
    : type(p.outputType), residual(p.hasAccumulator ? o.accumulator : nullptr),
      output(o.output), residualPitch(getArithmetic(p).depth),
      outputPitch(residualPitch) {}

template <typename Real>
static void activateRow(Real *values, int64_t count, Activator activator) {
  withActivation<Real>(activator, [&](auto function) {
    std::transform(values, values + count, values, function);
  });
}

void activate(float *values, int64_t count, Activator activator) {
  activateRow(values, count, activator);
}

/// Each part of the epilogue is a pass over a row.
template <typename Real>
static void applyInPasses(const Epilogue &e, Block<Real> block) {
  for (int64_t row = block.top; row < block.top + block.rows; ++row) {
    Real *values = block.values + (row - block.top) * block.pitch;
    auto combine = [&](FloatPointer other, auto function) {
      std::transform(values, values + block.columns,
                     viewRow<Real>(other + block.left, block.columns), values,
                     function);
    };
    if (e.bias)
      combine({e.type, e.bias}, std::plus());
    if (e.gate.address) {
      activateRow(values, block.columns, e.activator);
      combine(e.gate + row / e.gateRepeats * e.outputPitch, std::multiplies());
    }
    if (e.residual)
      combine(FloatPointer{e.type, e.residual} + row * e.residualPitch,
              std::plus());
    if (!e.gate.address && e.activator)
      activateRow(values, block.columns, e.activator);
    storeRow(e.type, e.output, row * e.outputPitch + block.left, values,
             block.columns);
  }
}

/// For f32 without a gate.
AUTOCHUNK_VECTORIZED
static void applyInOnePass(const Epilogue &e, Block<float> block) {
  auto finish = [&](auto function) __attribute__((always_inline)) {
    for (int64_t row = block.top; row < block.top + block.rows; ++row) {
      auto at = [&](const void *matrix, int64_t pitch) {
        return matrix ? static_cast<const float *>(matrix) + row * pitch +
                            block.left
                      : nullptr;
      };
      const float *values = block.values + (row - block.top) * block.pitch,
                  *bias = at(e.bias, 0),
                  *residual = at(e.residual, e.residualPitch);
      auto *to = const_cast<float *>(at(e.output, e.outputPitch));
      auto store = [&](auto sum) __attribute__((always_inline)) {
#pragma omp simd
        for (int64_t i = 0; i < block.columns; ++i)
          to[i] = function(sum(i));
      };
      if (bias && residual)
        store([&](int64_t i) { return values[i] + bias[i] + residual[i]; });
      else if (const float *term = bias ? bias : residual)
        store([&](int64_t i) { return values[i] + term[i]; });
      else
        store([&](int64_t i) { return values[i]; });
    }
  };
  withActivation<float>(e.activator, finish);
}

void Epilogue::apply(Block<float> block) const {
  if (type == DType::F32 && !gate.address)
    applyInOnePass(*this, block);
  else
    applyInPasses(*this, block);
}

void Epilogue::apply(Block<double> block) const { applyInPasses(*this, block); }

} // namespace autochunk::rt::cpu
