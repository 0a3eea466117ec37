//===- Parameters.h - What a kernel takes as arguments --------------------===//
//
// Indices are simplified for the real sizes, which decides the vector width and
// which accesses are contiguous. Only as they are spelled do their numbers
// become arguments. So a kernel is right for its own sizes by construction, and
// two sizes share one exactly when they simplify alike.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_TARGET_KERNELS_PARAMETERS_H
#define AUTOCHUNK_LIB_TARGET_KERNELS_PARAMETERS_H

#include "Index.h"

#include "Runtime/Schedule/Schedule.h"
#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringMap.h"

namespace autochunk {

/// The name of the counter of the loop at this depth.
std::string getChunkName(size_t depth);

/// The members of a kernel's struct, and what one launch sets them to.
class Parameters final : public Index::Speller {
public:
  struct Member {
    std::string type, name;
    rt::Argument argument;
  };

  /// The kernel lies in `depth` loops.
  explicit Parameters(size_t depth) : depth(depth) {}

  /// These return a member's name. Uses with one `role` and one value share it.
  /// Others do not, or a chance equality of two sizes would change the text.
  std::string addPointer(llvm::StringRef element, int64_t buffer,
                         const Index &offset);
  std::string addInteger(const llvm::Twine &role, const Index &value,
                         llvm::StringRef type = "Index");
  std::string addReal(const llvm::Twine &role, rt::Real value);
  std::string addFault(int64_t buffer);

  Index getUniformPart(const Index &index) const override;
  std::string spellUniform(llvm::StringRef whole, const Index &part) override;
  std::string spellFactor(llvm::StringRef atom, int64_t factor) override;
  std::string spellDivisor(llvm::StringRef number, int64_t divisor) override;

  /// For an index that is all uniform.
  rt::Affine toAffine(const Index &index) const;

  llvm::ArrayRef<Member> getMembers() const { return members; }

private:
  std::string add(const llvm::Twine &key, std::string type,
                  llvm::StringRef stem, rt::Argument argument);

  size_t depth;
  std::vector<Member> members;
  /// The name for each key, and how many names each stem has.
  llvm::StringMap<std::string> names;
  llvm::StringMap<int> counts;
};

/// Whether a size is one of those that come from a model's structure: a
/// vector's width, a stride of 2, three colours. These stay in a kernel's text.
bool isStructural(int64_t size);

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TARGET_KERNELS_PARAMETERS_H
