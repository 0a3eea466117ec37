//===- ModelFolder.cpp - Putting a compiled model's folder in its place ---===//

#include "ModelFolder.h"

#include "Manifest.h"

#include <algorithm>
#include <array>

namespace autochunk::rt {

namespace fs = std::filesystem;

std::span<const std::string_view> getProgramFiles() {
  static constexpr std::array kNames = {files::kManifest,
                                        files::kSchedule,
                                        files::kKernels,
                                        files::kVersion1Program,
                                        files::kReport,
                                        files::kModule,
                                        files::getSource(Device::Cpu),
                                        files::getSource(Device::Cuda)};
  return kNames;
}

/// The first thing under `folder`, which is `depth` below a model's, that no
/// model has. Python adds python.json, and programs in shapes/<number>/.
static Path findStranger(const Path &folder, int depth = 0) {
  for (const Path &path : listFolder(folder)) {
    std::string name = path.filename();
    if (std::error_code gone; fs::is_directory(path, gone)) {
      bool isNumber = name.find_first_not_of("0123456789") == std::string::npos;
      bool isOurs = depth == 0 ? name == "shapes" : depth == 1 && isNumber;
      if (!isOurs)
        return path;
      if (Path stranger = findStranger(path, depth + 1); !stranger.empty())
        return stranger;
    } else if (!gone) {
      bool isProgram =
          depth != 1 && std::ranges::count(getProgramFiles(), name);
      bool isCommon =
          depth == 0 && (name == files::kWeights || name == "python.json");
      if (!isProgram && !isCommon)
        return path;
    }
  }
  return {};
}

void checkReplaceable(const Path &folder) {
  auto refuse = [&](const auto &...reason) {
    throw FileError(EEXIST, AUTOCHUNK_INVALID_ARGUMENT, "will not replace ",
                    folder.string(),
                    ", which is not a compiled model: ", reason...);
  };
  if (!fs::exists(folder))
    return;
  if (!fs::is_directory(folder))
    refuse("it is a file");
  if (fs::is_empty(folder))
    return;
  if (Path stranger = findStranger(folder); !stranger.empty())
    refuse("it holds ", stranger.lexically_relative(folder).string());
  if (!fs::exists(folder / files::kManifest))
    refuse("it has no ", files::kManifest);
  // A damaged model may be replaced, so the manifest need not parse.
  if (!fs::exists(folder / files::kSchedule) &&
      !fs::exists(folder / files::kVersion1Program) &&
      MappedFile(folder / files::kManifest)
              .getBytes()
              .find("autochunk-model") == std::string_view::npos)
    refuse("its ", files::kManifest, " is another program's");
}

void publishModel(const TemporaryFolder &draft, const Path &folder) {
  checkReplaceable(folder);
  draft.moveTo(folder);
}

} // namespace autochunk::rt
