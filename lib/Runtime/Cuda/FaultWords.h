//===- FaultWords.h - Host memory in which kernels report faults ----------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_FAULTWORDS_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_FAULTWORDS_H

#include "Driver.h"

#include <mutex>
#include <vector>

namespace autochunk::rt::cuda {

/// Lends words that any GPU can write. They are never freed, because freeing
/// pinned memory waits for the whole device.
class FaultWords {
  static void giveBack(int32_t *word) {
    std::scoped_lock lock(get().mutex);
    get().idle.push_back(word);
  }

public:
  using Word = Owned<int32_t *, &giveBack>;

  /// The word is zero.
  static Word borrow() {
    constexpr size_t kWordsInPage = 1024;
    auto &[mutex, idle] = get();
    std::scoped_lock lock(mutex);
    if (idle.empty()) {
      void *page = nullptr;
      check(cudaHostAlloc(&page, kWordsInPage * sizeof(int32_t),
                          cudaHostAllocMapped | cudaHostAllocPortable),
            "allocate pinned memory");
      for (size_t i = 0; i < kWordsInPage; ++i)
        idle.push_back(static_cast<int32_t *>(page) + i);
    }
    Word word(idle.back());
    idle.pop_back();
    *word = 0;
    return word;
  }

private:
  static FaultWords &get() {
    static auto &words = *new FaultWords;
    return words;
  }

  std::mutex mutex;
  std::vector<int32_t *> idle;
};

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_FAULTWORDS_H
