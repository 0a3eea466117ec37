//===- Choices.h - The winners of earlier tuning runs, on disk ------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_CHOICES_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_CHOICES_H

#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace autochunk::rt::cuda {

/// Spells out all that a plan depends on, so that equal problems share one. The
/// problems of a family differ only in their sizes, and the same plans suit
/// them.
class Key {
public:
  /// `work` tells how alike two problems of the family are. One may take the
  /// other's plan if neither has over `reach` times the other's work.
  Key(const char *kind, int64_t work, double reach)
      : family(kind), work(work), reach(reach) {}

  template <typename... Values>
  Key &add(const char *label, Values... values) {
    append(family, label, {static_cast<int64_t>(values)...});
    return *this;
  }
  /// For what may differ within the family.
  template <typename... Values>
  Key &addSizes(const char *label, Values... values) {
    append(sizes, label, {static_cast<int64_t>(values)...});
    return *this;
  }
  int64_t getWork() const { return work; }
  void forbidBorrowing() { reach = 0; }

  std::string str() const {
    return family + " | " + std::to_string(work) + sizes;
  }

private:
  friend class Choices;
  static void append(std::string &text, const char *label,
                     std::initializer_list<int64_t> values);

  std::string family, sizes;
  int64_t work;
  double reach;
};

/// Maps a problem's key to the name of its fastest plan. The file only saves
/// time: if it is missing, damaged or read-only, problems are tuned again.
class Choices {
public:
  /// `platform` names the device and the libraries, on which choices depend.
  explicit Choices(std::string platform);

  struct Suggestions {
    std::vector<std::string> names;
    bool areForOtherSizes = false;
  };

  /// The plans to try before any is timed: the one that this process has used
  /// for the problem, its winner, or else those of the nearest problems in its
  /// family. Other models' winners count as soon as they are known, in this
  /// process or another.
  Suggestions suggest(const Key &key);

  /// Has this process keep to a suggestion, whatever wins nearby later.
  void adopt(const Key &key, const std::string &name);
  void rememberWinner(const Key &key, const std::string &name);

private:
  /// One for each file, so that the models of a process agree whatever happens
  /// to the file.
  struct Table;
  Table *table;
  /// The keys of the winners that were found through this object.
  std::set<std::string> own;
};

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_CHOICES_H
