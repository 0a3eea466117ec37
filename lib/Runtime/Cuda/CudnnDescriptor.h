//===- CudnnDescriptor.h - Typed access to cuDNN's descriptors ------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_CUDNNDESCRIPTOR_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_CUDNNDESCRIPTOR_H

#include "CudnnGraph.h"

#include <algorithm>

namespace autochunk::rt::cuda::cudnn {

using Raw = cudnnBackendDescriptor_t;
using Attribute = cudnnBackendAttributeName_t;

/// The tag by which cuDNN knows a C++ type.
template <typename T>
constexpr std::nullptr_t kTag = nullptr;
#define AUTOCHUNK_TAG(TYPE, NAME)                                              \
  template <>                                                                  \
  inline constexpr cudnnBackendAttributeType_t kTag<TYPE> = CUDNN_TYPE_##NAME
AUTOCHUNK_TAG(bool, BOOLEAN);
AUTOCHUNK_TAG(int64_t, INT64);
AUTOCHUNK_TAG(float, FLOAT);
AUTOCHUNK_TAG(double, DOUBLE);
AUTOCHUNK_TAG(const void *, VOID_PTR);
AUTOCHUNK_TAG(Raw, BACKEND_DESCRIPTOR);
AUTOCHUNK_TAG(cudnnHandle_t, HANDLE);
AUTOCHUNK_TAG(cudnnDataType_t, DATA_TYPE);
AUTOCHUNK_TAG(cudnnConvolutionMode_t, CONVOLUTION_MODE);
AUTOCHUNK_TAG(cudnnPointwiseMode_t, POINTWISE_MODE);
AUTOCHUNK_TAG(cudnnReduceTensorOp_t, REDUCTION_OPERATOR_TYPE);
AUTOCHUNK_TAG(cudnnBackendHeurMode_t, HEUR_MODE);
AUTOCHUNK_TAG(cudnnBackendNumericalNote_t, NUMERICAL_NOTE);
AUTOCHUNK_TAG(cudnnBackendBehaviorNote_t, BEHAVIOR_NOTE);
AUTOCHUNK_TAG(cudnnBackendKnobType_t, KNOB_TYPE);
#undef AUTOCHUNK_TAG

/// Fills `values` with as many of an attribute's as fit, and returns how many
/// it has.
template <typename T>
int64_t read(Raw descriptor, Attribute name, T *values, size_t capacity) {
  int64_t count = 0;
  check(cudnnBackendGetAttribute(descriptor, name, kTag<T>,
                                 static_cast<int64_t>(capacity), &count,
                                 static_cast<void *>(values)),
        "query cuDNN");
  return count;
}

template <typename T>
T readOne(Raw descriptor, Attribute name) {
  T value{};
  read(descriptor, name, &value, 1);
  return value;
}

/// Whether an engine has any of the `notes`.
template <typename Note>
bool hasNote(Raw engine, Attribute name, std::initializer_list<Note> notes) {
  std::vector<Note> present(32);
  present.resize(read(engine, name, present.data(), present.size()));
  return std::ranges::find_first_of(present, notes) != present.end();
}

class Descriptor {
public:
  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    Raw raw = nullptr;
    check(cudnnBackendCreateDescriptor(type, &raw), "describe work to cuDNN");
    handle.reset(raw);
  }

  Raw get() const { return handle.get(); }

  template <typename T>
  Descriptor &set(Attribute name, const std::vector<T> &values) {
    return set(name, values.data(), values.size());
  }
  template <typename T>
  Descriptor &set(Attribute name, const T &value) {
    return set(name, &value, 1);
  }

  /// Returns whether cuDNN supports what is described.
  bool finalize() {
    cudnnStatus_t status = cudnnBackendFinalize(get());
    if (status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED)
      check(status, "plan with cuDNN");
    return status == CUDNN_STATUS_SUCCESS;
  }

private:
  template <typename T>
  Descriptor &set(Attribute name, const T *values, size_t count) {
    check(cudnnBackendSetAttribute(get(), name, kTag<T>,
                                   static_cast<int64_t>(count),
                                   static_cast<const void *>(values)),
          "describe work to cuDNN");
    return *this;
  }

  Owned<Raw, cudnnBackendDestroyDescriptor> handle;
};

} // namespace autochunk::rt::cuda::cudnn

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_CUDNNDESCRIPTOR_H
