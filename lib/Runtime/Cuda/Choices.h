//===- Choices.h - The winners of earlier tuning runs, on disk ------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_CHOICES_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_CHOICES_H

#include <string>

namespace autochunk::rt::cuda {

/// Maps a problem's key to the name of its fastest plan. The file only saves
/// time: if it is missing, damaged or read-only, problems are tuned again.
class Choices {
public:
  /// `platform` names the device and the libraries, on which choices depend.
  explicit Choices(std::string platform);

  /// Empty if there is none. Other models' choices count as soon as they are
  /// made, in this process or another.
  std::string find(const std::string &key);
  void remember(const std::string &key, const std::string &name);

private:
  /// One for each file, so that the models of a process agree whatever happens
  /// to the file.
  struct Table;
  Table *table;
};

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_CHOICES_H
