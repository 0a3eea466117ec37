#include "autochunk/Analysis/Target.h"

#include <cmath>

using namespace mlir;
using namespace autochunk;

constexpr StringLiteral kDeviceAttr = "graph.device";
constexpr StringLiteral kConvTF32Attr = "graph.conv_tf32";
constexpr StringLiteral kMatmulTF32Attr = "graph.matmul_tf32";
constexpr StringLiteral kAllocatorAttr = "graph.allocator";
constexpr StringLiteral kMachineAttr = "graph.machine";

Target Target::of(ModuleOp module) {
  auto device = module->getAttrOfType<StringAttr>(kDeviceAttr);
  auto allocator = module->getAttrOfType<DenseI64ArrayAttr>(kAllocatorAttr);
  Target target{device && device == "cpu" ? rt::Device::Cpu : rt::Device::Cuda,
                module->hasAttr(kConvTF32Attr),
                module->hasAttr(kMatmulTF32Attr),
                allocator ? allocator.asArrayRef() : ArrayRef<int64_t>()};
  if (auto rates = module->getAttrOfType<DictionaryAttr>(kMachineAttr))
    rt::forEachField(target.machine.emplace(target.getMachine()),
                     [&](StringRef name, double &value) {
                       auto rate = rates.getAs<FloatAttr>(name);
                       if (rate && std::isnormal(rate.getValueAsDouble()))
                         value = std::abs(rate.getValueAsDouble());
                     });
  return target;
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
  if (allocator.empty())
    module->removeAttr(kAllocatorAttr);
  else
    module->setAttr(kAllocatorAttr, DenseI64ArrayAttr::get(context, allocator));
  if (!machine)
    return;
  NamedAttrList rates;
  rt::forEachField(*machine, [&](StringRef name, double value) {
    rates.append(name, FloatAttr::get(Float64Type::get(context), value));
  });
  module->setAttr(kMachineAttr, rates.getDictionary(context));
}

Link Target::getLink() const {
  rt::Machine rates = getMachine();
  return {rates.uploadBytesPerSecond, rates.downloadBytesPerSecond,
          rates.duplexBytesPerSecond, rates.transferSeconds};
}

/// PyTorch's CUDA allocator rounds to 512 bytes. For a request above 1 MiB it
/// hands out, and counts, a block that is up to 1 MiB larger still.
/// Its settings can add to both.
int64_t Target::getChargedBytes(int64_t bytes) const {
  constexpr int64_t kSmallRequest = 1 << 20;
  if (!isCuda())
    return bytes;
  auto rounded = static_cast<int64_t>(llvm::alignTo(bytes, 512));
  if (allocator.size() > 2 && bytes > 0) {
    ArrayRef<int64_t> divisions = allocator.drop_front(2);
    size_t octave = llvm::Log2_64(std::max<int64_t>(bytes / kSmallRequest, 1));
    if (int64_t parts = divisions[std::min(octave, divisions.size() - 1)];
        parts > 1)
      rounded = static_cast<int64_t>(llvm::alignTo(
          bytes,
          std::max<uint64_t>(llvm::bit_floor<uint64_t>(bytes) / parts, 512)));
    // A new block is a multiple of 2 MiB, and a cached one may be larger.
    if (allocator[0] > 0 && rounded >= allocator[0])
      return rounded +
             std::clamp(allocator[1], 2 * kSmallRequest, int64_t{1} << 48);
  }
  return rounded > kSmallRequest ? rounded + kSmallRequest : rounded;
}
