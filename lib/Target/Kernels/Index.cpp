#include "Index.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/Support/MathExtras.h"

#include <numeric>

using namespace autochunk;
using llvm::divideFloorSigned;

struct Index::Atom {
  std::string text;
  int64_t least, most;
  /// For a digit only. The modulus is zero if there is none.
  Index number = 0;
  int64_t divisor = 0, modulus = 0;

  bool isDigit() const { return divisor != 0; }
};

Index Index::variable(llvm::StringRef name, int64_t least, int64_t most) {
  Index index;
  index.add({std::make_shared<Atom>(Atom{name.str(), least, most}), 1});
  return index;
}

static std::string parenthesize(const std::string &text) {
  return text.find(' ') == std::string::npos ? text : "(" + text + ")";
}

/// `number` is never negative, so C's division serves.
Index Index::digit(const Index &number, int64_t divisor, int64_t modulus) {
  Atom atom{parenthesize(number.str()),
            number.least() / divisor,
            number.most() / divisor,
            number,
            divisor,
            modulus};
  if (divisor != 1)
    atom.text += " / " + std::to_string(divisor);
  if (modulus != 0) {
    atom.text += " % " + std::to_string(modulus);
    atom.least = 0;
    atom.most = modulus - 1;
  }
  Index index;
  index.add({std::make_shared<Atom>(std::move(atom)), 1});
  return index;
}

void Index::add(const Term &term) {
  auto entry = terms.try_emplace(term.atom->text, Term{term.atom, 0}).first;
  entry->second.factor += term.factor;
  if (entry->second.factor == 0)
    terms.erase(entry);
}

/// x / d % m + m * (x / (d * m) % n) is x / d % (m * n).
void Index::joinDigits() {
  for (const auto &[lowText, low] : terms) {
    int64_t modulus = low.atom->modulus;
    if (modulus == 0)
      continue;
    Index whole = low.atom->number / low.atom->divisor;
    for (const auto &[highText, high] : terms) {
      if (!high.atom->isDigit() || high.factor != low.factor * modulus)
        continue;
      Index above = whole / modulus;
      if (high.atom->modulus != 0)
        above = above % high.atom->modulus;
      if (above.str() != highText)
        continue;
      if (high.atom->modulus != 0)
        whole = whole % (modulus * high.atom->modulus);
      Index rest = *this;
      rest.terms.erase(lowText);
      rest.terms.erase(highText);
      *this = rest + whole * low.factor;
      return;
    }
  }
}

Index Index::operator+(const Index &other) const {
  Index sum = *this;
  sum.constant += other.constant;
  for (const auto &[text, term] : other.terms)
    sum.add(term);
  sum.joinDigits();
  return sum;
}

Index Index::operator*(int64_t factor) const {
  Index product = constant * factor;
  for (const auto &[text, term] : terms)
    product.add({term.atom, term.factor * factor});
  return product;
}

std::pair<Index, Index> Index::split(int64_t divisor) const {
  Index quotient, rest;
  for (const auto &[text, term] : terms) {
    if (term.factor % divisor == 0)
      quotient.add({term.atom, term.factor / divisor});
    else
      rest.add(term);
  }
  // The constant is split so that the rest begins in [0, divisor).
  quotient.constant = divideFloorSigned(constant + rest.least(), divisor);
  rest.constant = constant - quotient.constant * divisor;
  return {quotient, rest};
}

int64_t Index::findRadix(int64_t multiple) const {
  llvm::SmallVector<int64_t> factors;
  for (const auto &[text, term] : terms)
    factors.push_back(std::abs(term.factor));
  llvm::sort(factors, std::greater());
  int64_t radix = multiple;
  for (int64_t factor : factors) {
    radix = std::gcd(radix, factor);
    if (radix > 1 && split(radix).second.most() < radix)
      return radix;
  }
  return 1;
}

const Index::Atom *Index::asDigit() const {
  if (terms.size() != 1 || constant != 0)
    return nullptr;
  const Term &term = terms.begin()->second;
  return term.factor == 1 && term.atom->isDigit() ? term.atom.get() : nullptr;
}

Index Index::operator/(int64_t divisor) const {
  auto [quotient, rest] = split(divisor);
  if (rest.most() < divisor)
    return quotient;
  if (int64_t radix = rest.findRadix(divisor); radix > 1)
    return quotient + rest.split(radix).first / (divisor / radix);
  const Atom *atom = rest.asDigit();
  if (!atom || atom->modulus % divisor != 0)
    return quotient + digit(rest, divisor, 0);
  Index shifted = atom->number / (atom->divisor * divisor);
  return quotient +
         (atom->modulus ? shifted % (atom->modulus / divisor) : shifted);
}

Index Index::operator%(int64_t modulus) const {
  Index rest = split(modulus).second;
  if (rest.most() < modulus)
    return rest;
  if (int64_t radix = rest.findRadix(modulus); radix > 1) {
    auto [high, low] = rest.split(radix);
    return high % (modulus / radix) * radix + low;
  }
  const Atom *atom = rest.asDigit();
  if (!atom || atom->modulus % modulus != 0)
    return digit(rest, 1, modulus);
  return atom->divisor == 1 ? atom->number % modulus
                            : digit(atom->number, atom->divisor, modulus);
}

int64_t Index::bound(bool upper) const {
  int64_t sum = constant;
  for (const auto &[text, term] : terms)
    sum += term.factor *
           ((term.factor > 0) == upper ? term.atom->most : term.atom->least);
  return sum;
}

int64_t Index::magnitude() const {
  int64_t sum = std::abs(constant), inner = 0;
  for (const auto &[text, term] : terms) {
    sum += std::abs(term.factor) *
           std::max(std::abs(term.atom->least), std::abs(term.atom->most));
    inner = std::max(inner, term.atom->number.magnitude());
  }
  return std::max(sum, inner);
}

bool Index::isMultipleOf(int64_t factor) const {
  return constant % factor == 0 && llvm::all_of(terms, [&](const auto &entry) {
           return entry.second.factor % factor == 0;
         });
}

bool Index::dependsOn(llvm::StringRef variable) const {
  return llvm::any_of(terms, [&](const auto &entry) {
    return entry.first == variable ||
           entry.second.atom->number.dependsOn(variable);
  });
}

Index Index::getTerm(llvm::StringRef variable) const {
  Index index;
  if (auto entry = terms.find(variable.str()); entry != terms.end())
    index.add(entry->second);
  return index;
}

Index Index::getTermsOf(llvm::StringRef variable) const {
  Index index;
  for (const auto &[text, term] : terms)
    if (const Index &number = term.atom->number;
        term.atom->isDigit()
            ? number.getTermsOf(variable).terms.size() == number.terms.size()
            : text == variable)
      index.add(term);
  return index;
}

int64_t Index::getFactor(llvm::StringRef variable) const {
  auto entry = terms.find(variable.str());
  return entry == terms.end() ? 0 : entry->second.factor;
}

static void appendSigned(std::string &text, bool isNegative,
                         const std::string &magnitude) {
  if (!text.empty())
    text += (isNegative ? " - " : " + ") + magnitude;
  else // In -i / n, the minus would come first, and divisors take no negatives.
    text = isNegative ? "-" + parenthesize(magnitude) : magnitude;
}

std::string Index::joinTerms(
    llvm::function_ref<std::string(const Atom &, int64_t)> spell) const {
  auto ordered = llvm::to_vector(llvm::make_second_range(terms));
  llvm::stable_sort(ordered, [](const Term &a, const Term &b) {
    return a.factor > b.factor;
  });
  std::string text;
  for (const Term &term : ordered)
    appendSigned(text, term.factor < 0,
                 spell(*term.atom, std::abs(term.factor)));
  return text;
}

std::string Index::str() const {
  std::string text = joinTerms([](const Atom &atom, int64_t factor) {
    return factor == 1 ? atom.text : atom.text + " * " + std::to_string(factor);
  });
  if (constant != 0 || text.empty())
    appendSigned(text, constant < 0, std::to_string(std::abs(constant)));
  return text;
}

std::string Index::str(Speller &speller) const {
  Index uniform = speller.getUniformPart(*this);
  std::string text =
      (*this - uniform).joinTerms([&](const Atom &atom, int64_t factor) {
        std::string term = atom.text;
        if (atom.isDigit()) {
          term = parenthesize(atom.number.str(speller));
          std::string number = atom.number.str();
          if (atom.divisor != 1) {
            term += " / " + speller.spellDivisor(number, atom.divisor);
            number += " / " + std::to_string(atom.divisor);
          }
          if (atom.modulus != 0)
            term += " % " + speller.spellDivisor(number, atom.modulus);
        }
        return factor == 1
                   ? term
                   : term + " * " + speller.spellFactor(atom.text, factor);
      });
  if (uniform.constant != 0 || !uniform.terms.empty())
    appendSigned(text, /*isNegative=*/false,
                 speller.spellUniform(str(), uniform));
  return text.empty() ? "0" : text;
}
