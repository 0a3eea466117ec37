//===- Standalone.cpp - The main function of a printed program ------------===//

#include "autochunk/Runtime/Standalone.h"

#include "Runtime/Model/Model.h"
#include "Runtime/Tensors/Safetensors.h"

#include <deque>
#include <iostream>

using namespace autochunk::rt;

static void runOnFiles(Model &model, const Path &inputFile,
                       const Path &outputFile) {
  const Manifest &manifest = model.getManifest();
  Backend &backend = model.getBackend();
  DeviceBuffers inputs(backend, getSizes(manifest.inputs));
  DeviceBuffers outputs(backend, getSizes(manifest.outputs));
  DeviceBuffers arena(backend, {&manifest.arenaBytes, 1});
  WeightFiles given(inputFile);
  for (size_t i = 0; const TensorSlot &slot : manifest.inputs)
    if (void *to = inputs.getPointers()[i++]; slot.type.getBytes() > 0)
      backend.upload(to, given.get(slot.name, slot.type).data,
                     slot.type.getBytes());

  model.run({inputs.getPointers().data(), manifest.inputs.size(),
             outputs.getPointers().data(), manifest.outputs.size(),
             /*weights=*/nullptr, 0, arena.getPointers()[0],
             static_cast<size_t>(manifest.arenaBytes), /*stream=*/nullptr});
  backend.synchronize(nullptr);
  model.check();

  std::deque<HostTensor> results;
  NamedTensors named;
  for (size_t i = 0; const TensorSlot &slot : manifest.outputs) {
    HostTensor &result = results.emplace_back(slot.type);
    if (void *from = outputs.getPointers()[i++]; !result.data.empty())
      backend.download(result.data.data(), from, slot.type.getBytes());
    named.emplace(slot.name, result.view());
  }
  writeSafetensors(outputFile, named);
}

int autochunk_main(const char *manifest,
                   void (*program)(Context &, const Arguments &), int argc,
                   char **argv) {
  if (argc != 4) {
    std::cerr << "usage: " << argv[0] << " WEIGHTS INPUTS OUTPUTS\n"
              << "Each is a safetensors file. The last is written.\n";
    return 1;
  }
  try {
    Model model(Manifest::parse(manifest), program);
    if (!model.getManifest().weights.empty())
      model.loadWeights(Path(argv[1]));
    runOnFiles(model, argv[2], argv[3]);
    return 0;
  } catch (const std::exception &error) {
    std::cerr << argv[0] << ": error: " << error.what() << '\n';
    return 1;
  }
}
