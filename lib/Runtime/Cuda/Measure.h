//===- Measure.h - Measures a GPU and its link ----------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_MEASURE_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_MEASURE_H

#include "Runtime/Backend/Backend.h"

namespace autochunk::rt::cuda {

/// Of the current device. `platform` names that and the libraries.
Measurement measureMachine(std::string platform);

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_MEASURE_H
