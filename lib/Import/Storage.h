//===- Storage.h - The elements of a model's tensors ----------------------===//

#ifndef AUTOCHUNK_IMPORT_STORAGE_H
#define AUTOCHUNK_IMPORT_STORAGE_H

#include "Graph/Evaluator.h"
#include "Runtime/Tensors/Safetensors.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/Allocator.h"
#include "llvm/Support/MemoryBuffer.h"

#include <vector>

namespace onnx {
class TensorProto;
} // namespace onnx

namespace autochunk::importer {

using graph::Number;
using rt::DType;
using rt::isFloat;

/// The type with this code of TensorProto.DataType. Refuses those that we lack.
DType fromOnnxType(int64_t code);
/// ONNX's name for the type.
llvm::StringRef getName(DType type);

/// The least and the greatest value of an integer type.
std::pair<Number, Number> getLimits(DType type);

std::vector<Number> toNumbers(const rt::TensorView &tensor);

/// Finds the data of a model's tensors, and keeps it alive.
class Storage {
public:
  explicit Storage(llvm::StringRef modelPath) : modelPath(modelPath) {}

  rt::TensorView read(const onnx::TensorProto &tensor);

private:
  llvm::StringRef readExternal(const onnx::TensorProto &tensor, uint64_t size);
  llvm::StringRef readFields(const onnx::TensorProto &tensor, DType type);
  std::string resolve(llvm::StringRef location) const;

  std::string modelPath;
  llvm::StringMap<std::unique_ptr<llvm::MemoryBuffer>> files;
  llvm::BumpPtrAllocator allocator;
};

} // namespace autochunk::importer

#endif // AUTOCHUNK_IMPORT_STORAGE_H
