//===- Version1.cpp - Runs models of format version 1 ---------------------===//
//
// Their program is a shared library. It launches its own kernels, and makes
// library calls through the interface that is frozen here.
//
//===----------------------------------------------------------------------===//

#include "Loading.h"

#include "Runtime/System/SharedLibrary.h"

namespace autochunk::rt {
// Not anonymous: the compiler must assume that the methods below are called.
namespace v1 {

struct Arguments {
  const void *const *inputs;
  const void *const *weights;
  void *const *outputs;
  void *arena;
  int32_t *fault;
  Phase phase;
};

/// Version 1 had the fields that are not optional, as a C struct of them.
template <typename T>
static void readFields(const char *&bytes, T &value) {
  auto align = [&] {
    bytes += -reinterpret_cast<uintptr_t>(bytes) % alignof(T);
  };
  if constexpr (Record<T>) {
    align();
    forEachField(value, [&](std::string_view, auto &field) {
      readFields(bytes, field);
    });
    align();
  } else if constexpr (!requires { value.has_value(); }) {
    align();
    std::memcpy(&value, bytes, sizeof value);
    bytes += sizeof value;
  }
}

/// The order of the virtual methods is the interface.
class Context {
public:
  using Bytes = const char *;
  using Pointers = const void *const *;

  explicit Context(rt::Context &next) : next(next) {}

  virtual void *stream() { return next.stream(); }
  virtual void step(const char *module, const char *operation) {
    next.step(module, operation);
  }
  virtual void enterRegion(const char *name) { next.enterRegion(name); }
  virtual void leaveRegion() { next.leaveRegion(); }
  virtual void checkLaunch(int32_t status) {
    constexpr int32_t kOutOfMemory = 2;
    if (status != 0)
      throw Error(status == kOutOfMemory ? AUTOCHUNK_OUT_OF_MEMORY
                                         : AUTOCHUNK_DEVICE_ERROR,
                  "cannot launch a kernel: CUDA error ", status);
  }
  virtual void conv(Bytes problem, Pointers p, Workspace workspace) {
    call<ConvProblem>(problem, {p[0], p[1], p[2], p[3], toResult(p[4])},
                      workspace);
  }
  virtual void matmul(Bytes problem, Pointers p, Workspace workspace) {
    call<MatmulProblem>(problem, {p[0], p[1], p[2], p[3], toResult(p[4])},
                        workspace);
  }
  virtual void attention(Bytes problem, Pointers p, Workspace workspace) {
    call<AttentionProblem>(
        problem, {p[0], p[1], p[2], {p[3], p[4]}, toResult(p[5])}, workspace);
  }
  virtual void scan(Bytes problem, const void *input, void *output,
                    Workspace workspace) {
    call<ScanProblem>(problem, {input, output}, workspace);
  }
  virtual void argsort(Bytes problem, const void *input, void *output,
                       Workspace workspace) {
    call<ArgsortProblem>(problem, {input, output}, workspace);
  }
  virtual void scatter(Bytes problem, Pointers p, Workspace workspace) {
    call<ScatterProblem>(problem, {p[0], p[1], p[2], toResult(p[3])},
                         workspace);
  }
  virtual void filterGradient(Bytes problem, Pointers p, Workspace workspace) {
    call<FilterGradientProblem>(problem, {p[0], p[1], p[2], toResult(p[3])},
                                workspace);
  }

private:
  static void *toResult(const void *pointer) {
    return const_cast<void *>(pointer);
  }

  template <typename P>
  void call(Bytes bytes, const typename P::Operands &operands,
            Workspace workspace) {
    P problem{};
    readFields(bytes, problem);
    next.call(problem, operands, workspace);
  }

  rt::Context &next;
};

} // namespace v1

Program loadVersion1(const Path &folder, const Manifest &manifest) {
  Path path = folder / files::kVersion1Program;
  std::string code = readChecked(path, manifest.program);
  return blame(path, [&]() -> Program {
    auto library = std::make_shared<SharedLibrary>(code);
    auto *entry =
        reinterpret_cast<void (*)(v1::Context &, const v1::Arguments &)>(
            library->find("autochunk_program"));
    return [library, entry](Context &context, const Arguments &call) {
      v1::Context adapter(context);
      entry(adapter, {call.inputs.data(), call.weights.data(),
                      call.outputs.data(), call.arena, call.fault, call.phase});
    };
  });
}

} // namespace autochunk::rt
