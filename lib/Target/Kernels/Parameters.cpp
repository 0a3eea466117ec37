//===- Parameters.cpp - What a kernel takes as arguments ------------------===//

#include "Parameters.h"

#include "llvm/ADT/Twine.h"

#include <bit>

using namespace autochunk;
using llvm::StringRef;
using llvm::Twine;

std::string autochunk::getChunkName(size_t depth) {
  return "chunk" + std::to_string(depth);
}

bool autochunk::isStructural(int64_t size) {
  return size <= 4 || size == 8 || size == 16;
}

std::string Parameters::add(const Twine &key, std::string type, StringRef stem,
                            rt::Argument argument) {
  std::string &name = names[(stem + type + key).str()];
  if (name.empty()) {
    name = stem.str() + std::to_string(counts[stem]++);
    members.push_back({std::move(type), name, std::move(argument)});
  }
  return name;
}

std::string Parameters::addPointer(StringRef element, int64_t buffer,
                                   const Index &offset) {
  return add(Twine(buffer) + " at " + offset.str(),
             ("const " + element + " *").str(), "in",
             rt::Address{buffer, toAffine(offset)});
}

std::string Parameters::addInteger(const Twine &role, const Index &value,
                                   StringRef type) {
  return add(role + " is " + value.str(), ("Word<" + type + "> ").str(), "n",
             toAffine(value));
}

std::string Parameters::addReal(const Twine &role, rt::Real value) {
  return add(role + " is " + Twine(std::bit_cast<uint64_t>(value.value)),
             std::string("Word<") + spell(value.type, rt::Spelling::Cpp) + "> ",
             "x", value);
}

std::string Parameters::addFault(int64_t buffer) {
  return add("", "int32_t *", "fault", rt::Address{buffer, 0});
}

Index Parameters::getUniformPart(const Index &index) const {
  Index part = index.getConstant();
  for (size_t loop = 0; loop < depth; ++loop)
    part = part + index.getTerm(getChunkName(loop));
  return part;
}

std::string Parameters::spellUniform(StringRef whole, const Index &part) {
  return addInteger("the start of " + whole, part);
}

std::string Parameters::spellFactor(StringRef atom, int64_t factor) {
  return isStructural(factor) ? std::to_string(factor)
                              : addInteger("the stride of " + atom, factor);
}

std::string Parameters::spellDivisor(StringRef number, int64_t divisor) {
  return isStructural(divisor)
             ? std::to_string(divisor)
             : add(number + " by " + Twine(divisor), "Divisor<Index> ", "d",
                   rt::Divisor{divisor});
}

rt::Affine Parameters::toAffine(const Index &index) const {
  rt::Affine affine = index.getConstant();
  for (size_t loop = 0; loop < depth; ++loop)
    affine.factors.push_back(index.getFactor(getChunkName(loop)));
  while (!affine.factors.empty() && affine.factors.back() == 0)
    affine.factors.pop_back();
  return affine;
}
