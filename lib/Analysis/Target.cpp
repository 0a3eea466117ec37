#include "autochunk/Analysis/Target.h"

using namespace mlir;
using namespace autochunk;

constexpr StringLiteral kDeviceAttr = "graph.device";
constexpr StringLiteral kConvTF32Attr = "graph.conv_tf32";
constexpr StringLiteral kMatmulTF32Attr = "graph.matmul_tf32";

Target Target::of(ModuleOp module) {
  auto device = module->getAttrOfType<StringAttr>(kDeviceAttr);
  return {device && device == "cpu" ? rt::Device::Cpu : rt::Device::Cuda,
          module->hasAttr(kConvTF32Attr), module->hasAttr(kMatmulTF32Attr)};
}

void Target::attachTo(ModuleOp module) const {
  MLIRContext *context = module.getContext();
  module->setAttr(kDeviceAttr,
                  StringAttr::get(context, isCuda() ? "cuda" : "cpu"));
  for (auto [name, isSet] : {std::pair(kConvTF32Attr, convTF32),
                             std::pair(kMatmulTF32Attr, matmulTF32)}) {
    if (isSet && isCuda())
      module->setAttr(name, UnitAttr::get(context));
    else
      module->removeAttr(name);
  }
}

/// PyTorch's CUDA allocator rounds to 512 bytes. For a request above 1 MiB it
/// hands out, and counts, a block that is up to 1 MiB larger still.
int64_t Target::getChargedBytes(int64_t bytes) const {
  constexpr int64_t kSmallRequest = 1 << 20;
  if (!isCuda())
    return bytes;
  auto rounded = static_cast<int64_t>(llvm::alignTo(bytes, 512));
  return rounded > kSmallRequest ? rounded + kSmallRequest : rounded;
}
