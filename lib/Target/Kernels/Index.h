//===- Index.h - Index arithmetic that simplifies itself ------------------===//
//
// A kernel splits its thread's number into coordinates, sends them through
// reshapes and transposes, and joins them into addresses. Most of that cancels,
// and what is left says whether an access can be a vector. MLIR's affine
// expressions cannot do this, as it hinges on each variable's range.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_TARGET_KERNELS_INDEX_H
#define AUTOCHUNK_LIB_TARGET_KERNELS_INDEX_H

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/StringRef.h"

#include <map>
#include <memory>
#include <string>

namespace autochunk {

/// A constant plus multiples of atoms. An atom is a variable, or a digit of
/// another index x: (x / divisor) % modulus.
class Index {
public:
  Index(int64_t constant = 0) : constant(constant) {}
  static Index variable(llvm::StringRef name, int64_t least, int64_t most);

  Index operator+(const Index &other) const;
  Index operator-(const Index &other) const { return *this + other * -1; }
  Index operator*(int64_t factor) const;
  /// These two round down.
  Index operator/(int64_t divisor) const;
  Index operator%(int64_t modulus) const;

  int64_t least() const { return bound(false); }
  int64_t most() const { return bound(true); }
  /// A bound on every value that arises in computing this one.
  int64_t magnitude() const;
  int64_t getConstant() const { return constant; }
  bool isMultipleOf(int64_t factor) const;

  bool dependsOn(llvm::StringRef variable) const;
  /// The multiple of `variable` that is a term of this index, or zero.
  Index getTerm(llvm::StringRef variable) const;
  /// The terms that depend on `variable`, and on no other.
  Index getTermsOf(llvm::StringRef variable) const;
  int64_t getFactor(llvm::StringRef variable) const;

  /// C source, which is the same for indices that were simplified alike.
  std::string str() const;

  /// Gives names to the numbers of an index. With each comes the `str` of what
  /// it belongs to.
  class Speller {
  public:
    /// The constant, and the terms that are to be spelled with it.
    virtual Index getUniformPart(const Index &index) const = 0;
    virtual std::string spellUniform(llvm::StringRef whole,
                                     const Index &part) = 0;
    virtual std::string spellFactor(llvm::StringRef atom, int64_t factor) = 0;
    virtual std::string spellDivisor(llvm::StringRef number,
                                     int64_t divisor) = 0;

  protected:
    ~Speller() = default;
  };
  std::string str(Speller &speller) const;

private:
  struct Atom;
  struct Term {
    std::shared_ptr<const Atom> atom;
    int64_t factor;
  };

  static Index digit(const Index &number, int64_t divisor, int64_t modulus);
  void add(const Term &term);
  void joinDigits();
  /// The terms, the largest factor first. `spell` gives the text of one's
  /// magnitude.
  std::string
  joinTerms(llvm::function_ref<std::string(const Atom &, int64_t)> spell) const;
  int64_t bound(bool upper) const;
  const Atom *asDigit() const;
  /// Splits this into quotient * divisor + rest, term by term.
  std::pair<Index, Index> split(int64_t divisor) const;
  /// Finds a factor of `multiple` that splits this with a rest below it.
  int64_t findRadix(int64_t multiple) const;

  int64_t constant;
  /// By the atom's text.
  std::map<std::string, Term> terms;
};

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TARGET_KERNELS_INDEX_H
