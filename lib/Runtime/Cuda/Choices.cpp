//===- Choices.cpp - The winners of earlier tuning runs, on disk ----------===//
//
// The file is a log of "key<tab>name" lines, of which a key's last counts. Each
// is appended by one write, so processes can share the file without a lock.
//
//===----------------------------------------------------------------------===//

#include "Choices.h"
#include "Cache.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <mutex>
#include <unordered_map>

namespace autochunk::rt::cuda {

struct Choices::Table {
  /// Reads what was added to the file since the last time.
  void catchUp() {
    std::ifstream lines(file);
    std::string line;
    if (!std::getline(lines.seekg(lastStart), line) || line != lastLine)
      lines = std::ifstream(file); // It has been removed and begun again.
    std::unordered_map<std::string, std::string> added;
    // A line without its end may still be being written.
    for (std::streamoff start = lines.tellg();
         std::getline(lines, line) && !lines.eof();
         start += std::ssize(line) + 1) {
      lastStart = start;
      lastLine = line;
      if (size_t tab = line.find('\t'); tab != std::string::npos)
        added[line.substr(0, tab)] = line.substr(tab + 1);
    }
    names.merge(added);
  }

  std::mutex mutex;
  Path file;
  std::streamoff lastStart = 0;
  std::string lastLine;
  std::unordered_map<std::string, std::string> names;
};

Choices::Choices(std::string platform) {
  std::ranges::replace_if(
      platform, [](unsigned char c) { return !std::isalnum(c); }, '-');
  Path file = getCacheFolder();
  if (!file.empty())
    file = file / "engines" / (platform + ".tsv");
  markUsed(file);

  // Never destroyed, as a model may be in use while the process exits.
  static auto &tables = *new std::map<std::pair<Path, std::string>, Table>;
  static std::mutex mutex;
  std::scoped_lock lock(mutex);
  auto [found, isNew] = tables.try_emplace({file, platform});
  table = &found->second;
  if (isNew)
    table->file = file;
}

std::string Choices::find(const std::string &key) {
  std::scoped_lock lock(table->mutex);
  if (!table->names.contains(key))
    table->catchUp();
  auto found = table->names.find(key);
  return found == table->names.end() ? "" : found->second;
}

void Choices::remember(const std::string &key, const std::string &name) {
  std::scoped_lock lock(table->mutex);
  table->names[key] = name;
  if (table->file.empty())
    return;
  getCacheFolder(); // Creates it again, if need be.
  std::error_code ignored;
  std::filesystem::create_directory(table->file.parent_path(), ignored);
  int64_t before = getBytesOnDisk(table->file);
  std::ofstream(table->file, std::ios::app) << key + '\t' + name + '\n';
  if (int64_t added = getBytesOnDisk(table->file) - before; added > 0)
    noteAdded(added);
}

} // namespace autochunk::rt::cuda
