//===- ElementTypes.cpp - The runtime's element types in MLIR -------------===//

#include "Graph/Graph.h"

using namespace mlir;
using namespace autochunk;

static unsigned getWidth(rt::DType type) {
  return type == rt::DType::Bool ? 1 : 8 * byteWidth(type);
}

static IntegerType::SignednessSemantics getSignedness(rt::DType type) {
  return getKind(type) == rt::Kind::Unsigned ? IntegerType::Unsigned
                                             : IntegerType::Signless;
}

template <typename Class>
static Type make(MLIRContext *context, rt::DType type) {
  if constexpr (std::is_same_v<Class, IntegerType>)
    return IntegerType::get(context, getWidth(type), getSignedness(type));
  else
    return Class::get(context);
}

template <typename Class>
static bool matches(Type element, rt::DType type) {
  auto integer = dyn_cast<IntegerType>(element);
  return isa<Class>(element) &&
         (!integer || (integer.getWidth() == getWidth(type) &&
                       integer.getSignedness() == getSignedness(type)));
}

std::optional<rt::DType> graph::findDType(Type element) {
#define AUTOCHUNK_ELEMENT_TYPE(Id, ID, KIND, bytes, Class, ...)                \
  if (matches<Class>(element, rt::DType::Id))                                  \
    return rt::DType::Id;
#include "autochunk/Runtime/ElementTypes.def"
  return std::nullopt;
}

rt::DType graph::getDType(Type element) {
  if (std::optional<rt::DType> type = findDType(element))
    return *type;
  llvm::reportFatalInternalError("a model's tensor has an unknown type");
}

Type graph::getElementType(MLIRContext *context, rt::DType type) {
  static constexpr Type (*kMakers[])(MLIRContext *, rt::DType) = {
#define AUTOCHUNK_ELEMENT_TYPE(Id, ID, KIND, bytes, Class, ...) make<Class>,
#include "autochunk/Runtime/ElementTypes.def"
  };
  return kMakers[static_cast<int>(type)](context, type);
}
