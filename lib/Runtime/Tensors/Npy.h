//===- Npy.h - NumPy's .npy files -----------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_TENSORS_NPY_H
#define AUTOCHUNK_LIB_RUNTIME_TENSORS_NPY_H

#include "Runtime/System/Files.h"
#include "Tensor.h"

namespace autochunk::rt {

/// Takes versions 1 to 3, in C or Fortran order and of either byte order.
HostTensor parseNpy(std::string_view bytes);
HostTensor readNpy(const Path &path);

void writeNpy(const Path &path, const TensorView &tensor);

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_TENSORS_NPY_H
