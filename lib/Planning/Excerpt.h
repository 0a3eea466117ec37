//===- Excerpt.h - Some steps of a dataflow, as one of their own ----------===//
//
// An excerpt numbers its nodes afresh and forgets where it came from. So the
// layers of a transformer give equal excerpts, as do most stretches of any two
// variants and the sweeps that overlapping stretches have in common. What is
// learnt of one then holds for all.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_PLANNING_EXCERPT_H
#define AUTOCHUNK_PLANNING_EXCERPT_H

#include "autochunk/Planning/Sweep.h"
#include "llvm/ADT/StringMap.h"

namespace autochunk {

/// Numbers that are equal just if two things look alike to the planner.
using Signature = std::vector<int32_t>;

struct Excerpt {
  /// `steps` ascend. What else they read is given, and the results are the
  /// nodes of either kind for which `outlasts` holds.
  Excerpt(const Dataflow &whole, llvm::ArrayRef<NodeId> steps,
          llvm::function_ref<bool(NodeId)> outlasts);

  Signature getSignature() const;
  /// Restates a sweep of the excerpt in terms of the whole.
  Sweep lift(Sweep sweep) const;

  Dataflow dataflow;
  /// What each node is called in the whole.
  std::vector<NodeId> origins;
};

/// Holds one `T` for each signature, at an address that stays.
template <typename T>
class Shared {
public:
  /// The `arguments` make it if it is new.
  template <typename... Arguments>
  T &get(const Signature &signature, Arguments &&...arguments) {
    llvm::StringRef bytes(reinterpret_cast<const char *>(signature.data()),
                          signature.size() * sizeof(Signature::value_type));
    return entries.try_emplace(bytes, std::forward<Arguments>(arguments)...)
        .first->second;
  }

private:
  llvm::StringMap<T> entries;
};

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_EXCERPT_H
