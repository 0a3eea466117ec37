//===- ListMatrices.cu - A batch as arrays of pointers --------------------===//

#include "Elements.cuh"

namespace autochunk::rt::cuda {

/// The widths are those of the operands' and the output's elements.
static __global__ void listMatrices(const __grid_constant__ MatmulProblem p,
                                    MatmulOperands o, int2 widths,
                                    int64_t first, int64_t count,
                                    const void **lists) {
  int64_t thread = globalThread(), rest = first + thread;
  if (thread >= count)
    return;
  int64_t lhs = 0, rhs = 0, output = rest * p.m * p.n * widths.y;
  for (int dim = p.batchRank - 1; dim >= 0; --dim) {
    int64_t index = peel(rest, p.batch[dim]) * widths.x;
    lhs += index * p.lhsStrides[dim];
    rhs += index * p.rhsStrides[dim];
  }
  auto note = [&](int list, const void *operand, int64_t bytes) {
    lists[list * count + thread] = static_cast<const char *>(operand) + bytes;
  };
  note(0, o.lhs, lhs);
  note(1, o.rhs, rhs);
  note(2, o.residual, output);
  note(3, o.output, output);
}

cudaError_t launchListMatrices(const MatmulProblem &p, const MatmulOperands &o,
                               int64_t first, int64_t count, const void **lists,
                               cudaStream_t stream) {
  int2 widths{int(byteWidth(p.type)), int(byteWidth(p.outputType))};
  listMatrices<<<blocksFor(count), kBlockThreads, 0, stream>>>(
      p, o, widths, first, count, lists);
  return cudaGetLastError();
}

} // namespace autochunk::rt::cuda
