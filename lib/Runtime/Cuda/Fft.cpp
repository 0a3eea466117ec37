//===- Fft.cpp - Fourier transforms, on cuFFT -----------------------------===//

#include "Solver.h"

#include <cufftXt.h>
#include <dlfcn.h>

namespace autochunk::rt::cuda {

/// cuFFT is opened by the first transform, so other models do without it.
static void *findInCufft(const char *symbol) {
  static void *library = [] {
    std::string name = "libcufft.so." + std::to_string(CUFFT_VER_MAJOR);
    if (void *handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL))
      return handle;
    throw Error(AUTOCHUNK_UNAVAILABLE, "a Fourier transform needs cuFFT (`pip ",
                "install nvidia-cufft`): ", dlerror());
  }();
  if (void *function = dlsym(library, symbol))
    return function;
  throw Error(AUTOCHUNK_UNAVAILABLE, "cuFFT lacks ", symbol);
}

#define CUFFT(function)                                                        \
  reinterpret_cast<decltype(&(function))>(findInCufft(#function))

static void check(cufftResult status, std::string_view action) {
  if (status != CUFFT_SUCCESS)
    fail(action, "cuFFT's error " + std::to_string(status),
         status == CUFFT_ALLOC_FAILED);
}

namespace {

/// A plan of cuFFT's, which owns its tables but no workspace.
class Transform {
public:
  explicit Transform(const FftProblem &p)
      : direction(p.inverse ? CUFFT_INVERSE : CUFFT_FORWARD) {
    constexpr std::string_view kAction = "plan a Fourier transform";
    bool isDouble = p.type == DType::F64;
    cudaDataType complex = isDouble ? CUDA_C_64F : CUDA_C_32F,
                 real = isDouble ? CUDA_R_64F : CUDA_R_32F,
                 signal = p.isReal ? real : complex;
    long long length = p.length;
    check(CUFFT(cufftCreate)(&handle.value), kAction);
    check(CUFFT(cufftSetAutoAllocation)(handle.value, 0), kAction);
    check(CUFFT(cufftXtMakePlanMany)(handle.value, 1, &length, nullptr, 1, 1,
                                     p.inverse ? complex : signal, nullptr, 1,
                                     1, p.inverse ? signal : complex, p.lines,
                                     &workBytes, complex),
          kAction);
  }

  int64_t getWorkBytes() const { return static_cast<int64_t>(workBytes); }

  void run(void *input, void *output, void *work, cudaStream_t stream) const {
    constexpr std::string_view kAction = "run a Fourier transform";
    check(CUFFT(cufftSetStream)(handle.value, stream), kAction);
    check(CUFFT(cufftSetWorkArea)(handle.value, work), kAction);
    check(CUFFT(cufftXtExec)(handle.value, input, output, direction), kAction);
  }

private:
  struct Handle {
    Handle() = default;
    Handle(const Handle &) = delete;
    ~Handle() {
      RelaxedCapture relaxed;
      destroy(value);
    }
    decltype(&cufftDestroy) destroy = CUFFT(cufftDestroy);
    cufftHandle value = 0;
  } handle;
  int direction;
  size_t workBytes = 0;
};

/// The bytes of each operand that pass through the workspace: none, or all.
/// cuFFT wants whole complex numbers aligned, and destroys the spectrum from
/// which it makes a real signal.
struct Staging {
  Staging(const FftProblem &p, const LineOperands &o) {
    int64_t width = byteWidth(p.type);
    auto isMisaligned = [&](const void *pointer) {
      return reinterpret_cast<uintptr_t>(pointer) % (2 * width) != 0;
    };
    if (isMisaligned(o.input) || (p.isReal && p.inverse))
      input = p.lines * p.getInputSize() * width;
    if (isMisaligned(o.output))
      output = p.lines * p.getOutputSize() * width;
  }

  int64_t getOutputOffset() const { return roundUp(input, 256); }
  int64_t getBytes() const { return getOutputOffset() + roundUp(output, 256); }

  int64_t input = 0, output = 0;
};

} // namespace

/// For some sizes, cuFFT reads the imaginary parts that ought to be zero.
static void makeSymmetric(const FftProblem &p, void *spectra,
                          cudaStream_t stream) {
  int64_t width = byteWidth(p.type);
  auto clear = [&](int64_t frequency) {
    check(cudaMemset2DAsync(advance(spectra, 2 * frequency + 1, p.type),
                            p.getInputSize() * width, 0, width, p.lines,
                            stream),
          "prepare a spectrum");
  };
  clear(0);
  if (p.length % 2 == 0)
    clear(p.length / 2);
}

static Plan<LineOperands>
planAtOnce(Solver &solver, const FftProblem &p, Staging staging,
           const std::shared_ptr<Transform> &transform) {
  return [=, &solver](const LineOperands &o, Workspace workspace) {
    cudaStream_t stream = solver.getStream();
    auto copy = [&](void *to, const void *from, int64_t bytes) {
      if (bytes > 0)
        check(
            cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream),
            "copy the lines of a Fourier transform");
    };
    auto *memory = static_cast<char *>(workspace.data);
    void *input = staging.input ? memory : const_cast<void *>(o.input);
    void *output =
        staging.output ? memory + staging.getOutputOffset() : o.output;
    copy(input, o.input, staging.input);
    if (p.isReal && p.inverse)
      makeSymmetric(p, input, stream);
    transform->run(input, output, memory + staging.getBytes(), stream);
    copy(o.output, output, staging.output);
  };
}

static Plan<LineOperands> planInPieces(Solver &solver, const FftProblem &p,
                                       int64_t pieces) {
  // An even number of lines keeps the next piece aligned.
  int64_t lines = std::max<int64_t>(ceilDiv(p.lines, pieces) / 2 * 2, 1);
  return [=, &solver](const LineOperands &o, Workspace workspace) {
    for (int64_t first = 0; first < p.lines; first += lines) {
      FftProblem piece = p;
      piece.lines = std::min(lines, p.lines - first);
      run(solver, piece,
          {advance(o.input, first * p.getInputSize(), p.type),
           advance(o.output, first * p.getOutputSize(), p.type)},
          workspace);
    }
  };
}

void run(Solver &solver, const FftProblem &p, const LineOperands &o,
         Workspace workspace) {
  Staging staging(p, o);
  Key key("fft", p.lines * p.length, 0);
  key.add("type", p.type)
      .add("kind", p.inverse, p.isReal)
      .addSizes("length", p.length)
      .addSizes("staged", staging.input, staging.output);
  solver.solve(key, o, workspace, [&](Contest<LineOperands> &contest) {
    // cuFFT fills its tables as it plans, which is best not done in a capture.
    if (solver.getTuning() == Tuning::Ask)
      throw Untuned();
    auto transform = std::make_shared<Transform>(p);
    int64_t needed = staging.getBytes() + transform->getWorkBytes();
    if (needed <= workspace.bytes)
      contest.enter("whole", planAtOnce(solver, p, staging, transform));
    else if (p.lines > 1)
      contest.enter("pieces",
                    planInPieces(solver, p, ceilDiv(needed, workspace.bytes)));
  });
}

} // namespace autochunk::rt::cuda
