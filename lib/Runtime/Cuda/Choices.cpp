//===- Choices.cpp - The winners of earlier tuning runs, on disk ----------===//
//
// The file is a log of "key<tab>name" lines, of which a key's last counts. Each
// is appended by one write, so processes can share the file without a lock.
//
//===----------------------------------------------------------------------===//

#include "Choices.h"
#include "Driver.h"

#include <algorithm>
#include <fstream>

namespace autochunk::rt::cuda {

namespace fs = std::filesystem;

/// Empty if the user has no home.
static fs::path getCacheFolder() {
  if (fs::path folder = getSetting("AUTOCHUNK_CACHE_DIR"); !folder.empty())
    return folder;
  if (fs::path folder = getSetting("XDG_CACHE_HOME"); !folder.empty())
    return folder / "autochunk";
  if (fs::path folder = getSetting("HOME"); !folder.empty())
    return folder / ".cache" / "autochunk";
  return {};
}

Choices::Choices(std::string platform) {
  fs::path folder = getCacheFolder();
  if (folder.empty())
    return;
  std::ranges::replace_if(
      platform, [](unsigned char c) { return !std::isalnum(c); }, '-');
  file = folder / "engines" / (platform + ".tsv");
}

void Choices::catchUp() {
  std::ifstream lines(file);
  lines.seekg(bytesRead);
  // A line without its end may still be being written.
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    bytesRead = lines.tellg();
    if (size_t tab = line.find('\t'); tab != std::string::npos)
      names[line.substr(0, tab)] = line.substr(tab + 1);
  }
}

std::string Choices::find(const std::string &key) {
  catchUp();
  auto found = names.find(key);
  return found == names.end() ? "" : found->second;
}

void Choices::remember(const std::string &key, const std::string &name) {
  names[key] = name;
  if (file.empty())
    return;
  std::error_code ignored;
  fs::create_directories(file.parent_path(), ignored);
  std::ofstream(file, std::ios::app) << key + '\t' + name + '\n';
}

} // namespace autochunk::rt::cuda
