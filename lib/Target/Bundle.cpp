//===- Bundle.cpp - Writing a compiled model's folder ---------------------===//

#include "Bundle.h"

#include "Runtime/ModelFolder.h"

namespace autochunk {

namespace files = rt::files;

void Bundle::write(const rt::Path &folder) {
  auto draft = rt::TemporaryFolder::beside(folder);
  const rt::Path &path = draft.getPath();
  manifest.program = rt::Fingerprint::of(program);
  rt::writeFile(path / files::kManifest, manifest.print());
  rt::writeFile(path / files::kProgram, program);
  rt::writeFile(path / files::getSource(manifest.target.device), source);
  rt::writeFile(path / files::kModule, module);
  rt::writeFile(path / files::kReport, report);
  if (!weights.empty())
    rt::writeSafetensors(path / files::kWeights, weights);
  rt::publishModel(draft, folder);
}

} // namespace autochunk
