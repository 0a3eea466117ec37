/*===- autochunk.h - Run a compiled model -------------------------*- C -*-===*\
|*                                                                            *|
|* The caller supplies the stream and all the memory of a call. Any number of *|
|* threads may run one model at once, each with its own arena and outputs.    *|
|*                                                                            *|
\*===----------------------------------------------------------------------===*/

#ifndef AUTOCHUNK_RUNTIME_AUTOCHUNK_H
#define AUTOCHUNK_RUNTIME_AUTOCHUNK_H

#include <stddef.h>
#include <stdint.h>

#define AUTOCHUNK_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-*,readability-identifier-naming,performance-enum-size)

typedef enum autochunk_status {
  AUTOCHUNK_OK = 0,
  /** A null, misaligned or overlapping pointer, or a wrong count or size. */
  AUTOCHUNK_INVALID_ARGUMENT = 1,
  /** A file cannot be opened, read or written. */
  AUTOCHUNK_IO_ERROR = 2,
  /** A file is truncated, malformed or does not match the model. */
  AUTOCHUNK_INVALID_FILE = 3,
  /** The model has a newer format, or is for another GPU or processor. */
  AUTOCHUNK_INCOMPATIBLE = 4,
  /** A device, driver or library is missing. */
  AUTOCHUNK_UNAVAILABLE = 5,
  /** The host or the device is out of memory. The model stays usable. */
  AUTOCHUNK_OUT_OF_MEMORY = 6,
  /** An index that the model computed or was given lies outside its tensor. */
  AUTOCHUNK_INDEX_OUT_OF_RANGE = 7,
  /** A kernel or a library call failed. */
  AUTOCHUNK_DEVICE_ERROR = 8,
  AUTOCHUNK_INTERNAL_ERROR = 9,
  /** A value broke one of the model's assertions, such as that an integer
   *  divisor is not zero. It is reported as an index out of range is. */
  AUTOCHUNK_ASSERTION_FAILED = 10
} autochunk_status;

typedef enum autochunk_target {
  AUTOCHUNK_CPU = 0,
  AUTOCHUNK_CUDA = 1
} autochunk_target;

/** AUTOCHUNK_F16, _BF16, _F32, _F64, _BOOL, _I8 to _I64 and _U8 to _U64. A bool
 *  is one byte, 0 or 1. */
typedef enum autochunk_dtype {
#define AUTOCHUNK_ELEMENT_TYPE(Id, ID, ...) AUTOCHUNK_##ID,
#include "ElementTypes.def"
} autochunk_dtype;

typedef enum autochunk_role {
  AUTOCHUNK_INPUT = 0,
  AUTOCHUNK_OUTPUT = 1,
  AUTOCHUNK_WEIGHT = 2
} autochunk_role;

enum {
  /** The alignment, in bytes, of each input and weight on the device. */
  AUTOCHUNK_INPUT_ALIGNMENT = 16,
  /** The alignment, in bytes, of the arena and of each output there. */
  AUTOCHUNK_OUTPUT_ALIGNMENT = 256
};

/** The flags of autochunk_model_call. */
enum {
  /** One pass, as in autochunk_model_forward or autochunk_model_backward. */
  AUTOCHUNK_FORWARD = 1,
  AUTOCHUNK_BACKWARD = 2,
  /** Equal calls give equal bits, in this process and in others with the same
   *  kind of GPU and the same libraries. */
  AUTOCHUNK_DETERMINISTIC = 4,
  /** If the program checks indices or values, the call waits for its work and
   *  reports its own fault. No effect on a stream that is capturing. */
  AUTOCHUNK_WAIT_FOR_FAULTS = 8
};

typedef struct autochunk_model autochunk_model;
typedef struct autochunk_pin autochunk_pin;

/** Describes one packed tensor. The model owns what it points to. */
typedef struct autochunk_tensor_info {
  const char *name;
  autochunk_dtype dtype;
  size_t rank;
  const int64_t *shape;
  /** The dimensions from outermost to innermost in memory. Only a weight's can
   *  differ from 0, 1, 2, ... */
  const int64_t *order;
  size_t bytes;
} autochunk_tensor_info;

/** The memory of one call, all the caller's. It must stay valid until the
 *  call's work is done; the arrays of pointers only until autochunk_model_run
 *  returns. A pointer to no bytes may be null.
 *
 *  It lies on the model's device, but for the tensors that are on the host.
 *  Those may be pinned, pageable or mapped from a file, at any alignment. Even
 *  pageable ones are read and written in the order of `stream`, and not when
 *  the call returns: do not change or free any, or read an output, until the
 *  stream has finished the call. */
typedef struct autochunk_call {
  const void *const *inputs;
  size_t num_inputs;
  void *const *outputs;
  size_t num_outputs;
  /** Borrowed weights, each in its `order`; or null for those that
   *  autochunk_model_load_weights read. */
  const void *const *weights;
  size_t num_weights;
  /** Scratch memory. What it holds before and after a call means nothing. */
  void *arena;
  size_t arena_bytes;
  /** A cudaStream_t. Ignored on the CPU. */
  void *stream;
} autochunk_call;

/** The runtime's version, such as "0.1.0". */
AUTOCHUNK_API const char *autochunk_version(void);

/** Explains this thread's latest failure. Valid until its next one. */
AUTOCHUNK_API const char *autochunk_last_error(void);

/** Opens the compiled model in the folder `path`, without its weights. That
 *  runs native code from the folder. `device_index` picks the GPU, and is 0 for
 *  the CPU. The caller owns `*model`, which is null after a failure. */
AUTOCHUNK_API autochunk_status autochunk_model_open(const char *path,
                                                    int device_index,
                                                    autochunk_model **model);

/** Frees `model`, which may be null, after waiting for the work of its calls.
 * If a graph of the caller's has captured one, the model stays until the first
 *  open or close after that graph's end. */
AUTOCHUNK_API void autochunk_model_close(autochunk_model *model);

/** Gives the model its weights, in place of any loaded before. `path` is a
 *  safetensors file, the JSON index of a sharded one, or null for the model's
 *  own. No call may be in progress.
 *
 *  Weights on the device are copied there. Those on the host stay mapped from
 *  their file, read-only, and so on CUDA pass through the ring. That file may
 * be removed or replaced, but not written to, while the model has them. */
AUTOCHUNK_API autochunk_status
autochunk_model_load_weights(autochunk_model *model, const char *path);

AUTOCHUNK_API autochunk_target
autochunk_model_target(const autochunk_model *model);

AUTOCHUNK_API size_t autochunk_model_arena_bytes(const autochunk_model *model);

AUTOCHUNK_API size_t autochunk_model_num_tensors(const autochunk_model *model,
                                                 autochunk_role role);

AUTOCHUNK_API autochunk_status
autochunk_model_tensor_info(const autochunk_model *model, autochunk_role role,
                            size_t index, autochunk_tensor_info *info);

/** 1 if a call takes the tensor in host memory, and otherwise 0. */
AUTOCHUNK_API int
autochunk_model_tensor_is_on_host(const autochunk_model *model,
                                  autochunk_role role, size_t index);

/** The most host memory that the model takes for itself: an arena for what it
 *  spills, and a pinned ring through which it copies pageable memory. The first
 *  call that needs each allocates it, and calls that need them take turns. */
AUTOCHUNK_API size_t autochunk_model_host_bytes(const autochunk_model *model);

/** Waits for the model's calls, and frees that memory until the next one. It
 *  stays while a graph of the caller's has captured a call. */
AUTOCHUNK_API autochunk_status
autochunk_model_release_host_memory(autochunk_model *model);

/** Null, or why the weights that the model loaded, or its host arena, are not
 *  pinned, so that calls are slower. Valid until this thread asks again. */
AUTOCHUNK_API const char *
autochunk_model_pinning_refusal(const autochunk_model *model);

/** Pins host memory in place, so that transfers run at the full rate of the
 *  link. It must be writable. It may be mapped from a file, overlap other
 *  pins, or be pinned already. CUDA refuses a copy of the caller's own that
 * lies only partly in a pinned range, so pin whole allocations.
 *
 *  AUTOCHUNK_UNAVAILABLE means that pinning was refused. Calls still work, more
 *  slowly. The caller owns `*pin`, which is null after a failure. */
AUTOCHUNK_API autochunk_status autochunk_pin_memory(autochunk_target target,
                                                    int device_index,
                                                    const void *memory,
                                                    size_t bytes,
                                                    autochunk_pin **pin);

/** Frees `pin`, which may be null. Do so after the work of the calls that use
 *  the memory, and before the memory is freed. */
AUTOCHUNK_API void autochunk_unpin_memory(autochunk_pin *pin);

/** Gives the rates of a device and of its link, as the JSON that the tools'
 *  --machine reads. A GPU is measured once, and then found in the disk cache.
 *  `*json` is valid until this thread asks again. */
AUTOCHUNK_API autochunk_status autochunk_describe_machine(
    autochunk_target target, int device_index, const char **json);

/** Runs the model on the CPU, or enqueues it on `call->stream`. It writes only
 *  the arena and the outputs.
 *
 *  On CUDA, an index out of range shows only once the kernel has run. Then
 *  autochunk_model_check reports it, or else the next call, in place of
 *  running. */
AUTOCHUNK_API autochunk_status autochunk_model_run(autochunk_model *model,
                                                   const autochunk_call *call);

/** These run the two passes of a model that was compiled for training, which
 *  autochunk_model_run runs as one. The forward pass ignores the pointers to
 *  gradients, and the backward pass those to the other outputs. It needs the
 * same inputs and weights, and the arena as the forward pass left it, and uses
 * that up.
 *
 *  On CUDA only autochunk_model_run times the libraries' plans, so call it once
 * first. */
AUTOCHUNK_API autochunk_status
autochunk_model_forward(autochunk_model *model, const autochunk_call *call);
AUTOCHUNK_API autochunk_status
autochunk_model_backward(autochunk_model *model, const autochunk_call *call);

/** As autochunk_model_run, but with any of the flags above. */
AUTOCHUNK_API autochunk_status autochunk_model_call(autochunk_model *model,
                                                    const autochunk_call *call,
                                                    unsigned flags);

/** CUDA forbids cudaDeviceSynchronize while another thread records a graph, as
 *  a call with new addresses does. Between these two, no call does so. Any
 *  thread may use them, and the pairs may nest and overlap. */
AUTOCHUNK_API void autochunk_pause_recording(void);
AUTOCHUNK_API void autochunk_resume_recording(void);

/** Reports, once, an index out of range in work that the GPU has finished. It
 *  does not wait: synchronise the stream first. */
AUTOCHUNK_API autochunk_status autochunk_model_check(autochunk_model *model);

// NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size)

#ifdef __cplusplus
}
#endif

#endif /* AUTOCHUNK_RUNTIME_AUTOCHUNK_H */
