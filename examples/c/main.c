// Runs a compiled model from C, and prints the start of each f32 output.
//
//   run-model FOLDER [INPUT...]
//
// An input file holds a tensor's raw bytes. Inputs without one are zeros.

#include <autochunk/Runtime/autochunk.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

static void require(int condition, const char *message) {
  if (!condition) {
    fprintf(stderr, "run-model: %s\n", message);
    exit(1);
  }
}

static void check(autochunk_status status) {
  if (status != AUTOCHUNK_OK)
    require(0, autochunk_last_error());
}

// Managed memory keeps this example short. An application would use cudaMalloc.
static void *allocate(autochunk_target target, size_t bytes) {
  void *memory = NULL;
  bytes += AUTOCHUNK_OUTPUT_ALIGNMENT - bytes % AUTOCHUNK_OUTPUT_ALIGNMENT;
  if (target == AUTOCHUNK_CPU)
    memory = aligned_alloc(AUTOCHUNK_OUTPUT_ALIGNMENT, bytes);
#ifdef WITH_CUDA
  else
    cudaMallocManaged(&memory, bytes, cudaMemAttachGlobal);
#else
  require(target == AUTOCHUNK_CPU, "this example was built without CUDA");
#endif
  require(memory != NULL, "out of memory");
  return memory;
}

static void release(autochunk_target target, void *memory) {
  if (target == AUTOCHUNK_CPU)
    free(memory);
#ifdef WITH_CUDA
  else
    cudaFree(memory);
#endif
}

static autochunk_tensor_info describe(const autochunk_model *model,
                                      autochunk_role role, size_t index) {
  autochunk_tensor_info info;
  check(autochunk_model_tensor_info(model, role, index, &info));
  return info;
}

// A model may stream some tensors from the host, or to it.
static autochunk_target getPlace(const autochunk_model *model,
                                 autochunk_role role, size_t index) {
  return autochunk_model_tensor_is_on_host(model, role, index)
             ? AUTOCHUNK_CPU
             : autochunk_model_target(model);
}

static void readInput(const char *path, void *memory, size_t bytes) {
  FILE *file = fopen(path, "rb");
  require(file != NULL, "cannot open an input");
  require(fread(memory, 1, bytes, file) == bytes && fgetc(file) == EOF,
          "an input has the wrong size");
  fclose(file);
}

static void printOutput(autochunk_tensor_info info, const float *values) {
  printf("%s:", info.name);
  if (info.dtype == AUTOCHUNK_F32)
    for (size_t i = 0; i < 8 && i < info.bytes / sizeof(float); ++i)
      printf(" %g", values[i]);
  printf(" (%zu bytes)\n", info.bytes);
}

int main(int argc, char **argv) {
  require(argc >= 2, "usage: run-model FOLDER [INPUT...]");
  autochunk_model *model = NULL;
  check(autochunk_model_open(argv[1], /*device_index=*/0, &model));
  check(autochunk_model_load_weights(model, /*path=*/NULL));

  autochunk_target target = autochunk_model_target(model);
  size_t numInputs = autochunk_model_num_tensors(model, AUTOCHUNK_INPUT);
  size_t numOutputs = autochunk_model_num_tensors(model, AUTOCHUNK_OUTPUT);
  void **inputs = calloc(numInputs + numOutputs, sizeof(void *));
  require(inputs != NULL, "out of memory");
  void **outputs = inputs + numInputs;
  for (size_t i = 0; i < numInputs; ++i) {
    size_t bytes = describe(model, AUTOCHUNK_INPUT, i).bytes;
    inputs[i] =
        memset(allocate(getPlace(model, AUTOCHUNK_INPUT, i), bytes), 0, bytes);
    if (i + 2 < (size_t)argc)
      readInput(argv[i + 2], inputs[i], bytes);
  }
  for (size_t i = 0; i < numOutputs; ++i)
    outputs[i] = allocate(getPlace(model, AUTOCHUNK_OUTPUT, i),
                          describe(model, AUTOCHUNK_OUTPUT, i).bytes);

  autochunk_call call = {
      .inputs = (const void *const *)inputs,
      .num_inputs = numInputs,
      .outputs = outputs,
      .num_outputs = numOutputs,
      .arena = allocate(target, autochunk_model_arena_bytes(model)),
      .arena_bytes = autochunk_model_arena_bytes(model),
  };
  check(autochunk_model_run(model, &call));
#ifdef WITH_CUDA
  if (target == AUTOCHUNK_CUDA)
    require(cudaStreamSynchronize(call.stream) == cudaSuccess,
            "the GPU failed");
#endif
  check(autochunk_model_check(model));
  if (autochunk_model_pinning_refusal(model))
    fprintf(stderr, "run-model: transfers are slow: %s\n",
            autochunk_model_pinning_refusal(model));

  for (size_t i = 0; i < numOutputs; ++i)
    printOutput(describe(model, AUTOCHUNK_OUTPUT, i), outputs[i]);

  for (size_t i = 0; i < numInputs; ++i)
    release(getPlace(model, AUTOCHUNK_INPUT, i), inputs[i]);
  for (size_t i = 0; i < numOutputs; ++i)
    release(getPlace(model, AUTOCHUNK_OUTPUT, i), outputs[i]);
  release(target, call.arena);
  free(inputs);
  autochunk_model_close(model);
  return 0;
}
