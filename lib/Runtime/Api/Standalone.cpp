//===- Standalone.cpp - The main function of a printed program ------------===//

#include "autochunk/Runtime/Standalone.h"

#include "Runtime/Model/Model.h"
#include "Runtime/Tensors/Safetensors.h"

#include <iostream>

using namespace autochunk::rt;

static void runOnFiles(Model &model, const Path &inputFile,
                       const Path &outputFile) {
  const Manifest &manifest = model.getManifest();
  Backend &backend = model.getBackend();
  WeightFiles given(inputFile);
  std::vector<HostTensor> results = allocateTensors(manifest.outputs);
  SlotBuffers inputs(backend, manifest.inputs),
      outputs(backend, manifest.outputs);
  DeviceBuffers arena(backend, {&manifest.arenaBytes, 1});
  for (size_t i = 0; const TensorSlot &slot : manifest.inputs)
    inputs.put(i++, given.get(slot.name, slot.type).data);
  outputs.collectIn(results);

  model.run({inputs.getPointers().data(), manifest.inputs.size(),
             outputs.getPointers().data(), manifest.outputs.size(),
             /*weights=*/nullptr, 0, arena.getPointers()[0],
             static_cast<size_t>(manifest.arenaBytes), /*stream=*/nullptr});
  backend.synchronize(nullptr);
  model.check();

  outputs.fetch();
  NamedTensors named;
  for (size_t i = 0; const TensorSlot &slot : manifest.outputs)
    named.emplace(slot.name, results[i++].view());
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
