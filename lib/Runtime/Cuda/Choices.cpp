//===- Choices.cpp - The winners of earlier tuning runs, on disk ----------===//
//
// The file is a log of "key<tab>name" lines, of which a key's last counts. Each
// is appended by one write, so processes can share the file without a lock.
//
//===----------------------------------------------------------------------===//

#include "Choices.h"
#include "Runtime/System/Cache.h"

#include <algorithm>
#include <deque>
#include <fstream>
#include <map>
#include <mutex>
#include <unordered_map>

namespace autochunk::rt::cuda {

void Key::append(std::string &text, const char *label,
                 std::initializer_list<int64_t> values) {
  text.append(" ").append(label);
  char separator = '=';
  for (int64_t value : values) {
    text.append(1, separator).append(std::to_string(value));
    separator = ',';
  }
}

struct Choices::Table {
  /// Reads what was added to the file since the last time.
  void catchUp() {
    std::ifstream lines(file);
    std::string line;
    if (!std::getline(lines.seekg(lastStart), line) || line != lastLine)
      lines = std::ifstream(file); // It has been removed and begun again.
    std::map<std::string, std::string> added;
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
  /// In order, so that each family's keys lie together.
  std::map<std::string, std::string> names;

  /// The suggestions that were adopted, by the hashes of their keys. They grow
  /// with the sizes that a server meets, so they are kept small, and at last
  /// the oldest go.
  static constexpr size_t kMostAdopted = 1 << 18;
  std::unordered_map<size_t, const std::string *> adopted;
  std::deque<size_t> adoptions;
  std::set<std::string> adoptedNames;
};

static size_t hash(const std::string &key) {
  return std::hash<std::string>()(key);
}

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

Choices::Suggestions Choices::suggest(const Key &key) {
  std::string text = key.str();
  std::scoped_lock lock(table->mutex);
  if (auto used = table->adopted.find(hash(text)); used != table->adopted.end())
    return {{*used->second}};
  if (!table->names.contains(text))
    table->catchUp();
  if (auto winner = table->names.find(text); winner != table->names.end())
    return {{winner->second}};

  // A model that is being tuned anyway times all but its very nearest problems.
  constexpr double kOwnReach = 1.15;
  std::multimap<double, std::string> near;
  std::string prefix = key.family + " | ";
  for (auto entry = table->names.lower_bound(prefix);
       entry != table->names.end() && entry->first.starts_with(prefix);
       ++entry) {
    double ratio = std::strtod(&entry->first[prefix.size()], nullptr) /
                   static_cast<double>(key.work);
    ratio = std::max(ratio, 1 / ratio);
    if (ratio > 0 && ratio <= key.reach &&
        (ratio <= kOwnReach || !own.contains(entry->first)))
      near.emplace(ratio, entry->second);
  }
  std::vector<std::string> names;
  for (const auto &[ratio, name] : near)
    if (std::ranges::count(names, name) == 0)
      names.push_back(name);
  return {names, /*areForOtherSizes=*/true};
}

void Choices::adopt(const Key &key, const std::string &name) {
  size_t code = hash(key.str());
  std::scoped_lock lock(table->mutex);
  if (table->adopted
          .insert_or_assign(code, &*table->adoptedNames.insert(name).first)
          .second)
    table->adoptions.push_back(code);
  if (table->adoptions.size() > Table::kMostAdopted) {
    table->adopted.erase(table->adoptions.front());
    table->adoptions.pop_front();
  }
}

void Choices::rememberWinner(const Key &problem, const std::string &name) {
  const std::string &key = *own.insert(problem.str()).first;
  std::scoped_lock lock(table->mutex);
  table->adopted.erase(hash(key));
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
