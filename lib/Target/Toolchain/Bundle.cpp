//===- Bundle.cpp - Writing a compiled model's folder ---------------------===//

#include "Bundle.h"

#include "Runtime/Model/ModelFolder.h"

namespace autochunk {

namespace files = rt::files;

void Bundle::write(const rt::Path &folder) {
  auto draft = rt::TemporaryFolder::beside(folder);
  const rt::Path &path = draft.getPath();
  std::string code;
  for (size_t i = 0; i < images.size(); ++i) {
    schedule.kernels[i].bytes = std::ssize(images[i]);
    code += images[i];
  }
  std::string steps = schedule.print();
  manifest.version = rt::Manifest::kVersion;
  manifest.program = rt::Fingerprint::of(steps);
  manifest.kernels = rt::Fingerprint::of(code);
  rt::writeFile(path / files::kManifest, manifest.print());
  rt::writeFile(path / files::kSchedule, steps);
  rt::writeFile(path / files::kKernels, code);
  rt::writeFile(path / files::getSource(manifest.target.device), source);
  rt::writeFile(path / files::kModule, module);
  rt::writeFile(path / files::kReport, report);
  if (!weights.empty())
    rt::writeSafetensors(path / files::kWeights, weights);
  rt::publishModel(draft, folder);
}

} // namespace autochunk
