//===- Tensors.h - Making and comparing tensors ---------------------------===//

#ifndef AUTOCHUNK_TOOLS_AUTOCHUNK_RUN_TENSORS_H
#define AUTOCHUNK_TOOLS_AUTOCHUNK_RUN_TENSORS_H

#include "Runtime/Model/Manifest.h"

namespace autochunk::run {

/// The path, or "", that `arguments` give each slot. An argument is NAME=FILE,
/// or a FILE for the first slot that has none.
std::vector<std::string> assignFiles(const std::vector<std::string> &arguments,
                                     const std::vector<rt::TensorSlot> &slots,
                                     std::string_view role);

/// Reads a .npy of the slot's type. NumPy has no bf16, so f32 stands in for it.
rt::HostTensor readInput(const std::string &path, const rt::TensorSlot &slot);
/// Reads a .npy of the slot's shape, and of any element type.
rt::HostTensor readExpected(const std::string &path,
                            const rt::TensorSlot &slot);
void writeOutput(const std::string &path, const rt::HostTensor &tensor);

/// The values depend only on the seed and on the slot's name and type.
rt::HostTensor makeInput(const rt::TensorSlot &slot, uint64_t seed,
                         int64_t integerRange);
rt::HostTensor makeWeight(const rt::TensorSlot &slot, uint64_t seed);

/// Both are infinite if a NaN or an infinity is in only one of two tensors.
struct Difference {
  double relativeL2 = 0, maxAbsolute = 0;
};
/// The two have one shape, and any element types.
Difference compare(const rt::HostTensor &actual,
                   const rt::HostTensor &expected);

} // namespace autochunk::run

#endif // AUTOCHUNK_TOOLS_AUTOCHUNK_RUN_TENSORS_H
