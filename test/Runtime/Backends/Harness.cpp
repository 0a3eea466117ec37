//===- Harness.cpp - Lets Python make single library calls on a backend ---===//
//
// The program here makes one library call. Its one "weight" is the Call itself,
// in host memory; the call's operands are its inputs. See harness.py.
//
//===----------------------------------------------------------------------===//

#include "Runtime/Libraries.h"
#include "autochunk/Runtime/Workspaces.h"

using namespace autochunk::rt;

namespace {

enum class CallKind : int32_t {
  Conv,
  Matmul,
  Attention,
  Scan,
  Argsort,
  Scatter,
  FilterGradient
};

struct Call {
  CallKind kind;
  const void *problem;
  int64_t workspaceBytes;
};

constexpr Arity kArity{/*inputs=*/5, /*weights=*/1, /*outputs=*/1};

template <typename Visit>
auto visitProblem(const Call &call, Visit visit) {
  switch (call.kind) {
  case CallKind::Conv:
    return visit(*static_cast<const ConvProblem *>(call.problem));
  case CallKind::Matmul:
    return visit(*static_cast<const MatmulProblem *>(call.problem));
  case CallKind::Attention:
    return visit(*static_cast<const AttentionProblem *>(call.problem));
  case CallKind::Scan:
    return visit(*static_cast<const ScanProblem *>(call.problem));
  case CallKind::Argsort:
    return visit(*static_cast<const ArgsortProblem *>(call.problem));
  case CallKind::FilterGradient:
    return visit(*static_cast<const FilterGradientProblem *>(call.problem));
  default:
    return visit(*static_cast<const ScatterProblem *>(call.problem));
  }
}

/// Makes the library call of each kind of problem.
struct Caller {
  Context &context;
  const void *const *in;
  void *out;
  Workspace scratch;

  void operator()(const ConvProblem &p) const {
    context.conv(p, {in[0], in[1], in[2], in[3], out}, scratch);
  }
  void operator()(const FilterGradientProblem &p) const {
    context.filterGradient(p, {in[0], in[1], in[2], out}, scratch);
  }
  void operator()(const MatmulProblem &p) const {
    context.matmul(p, {in[0], in[1], in[2], in[3], out}, scratch);
  }
  void operator()(const AttentionProblem &p) const {
    context.attention(p, {in[0], in[1], in[2], {in[3], in[4]}, out}, scratch);
  }
  void operator()(const ScanProblem &p) const {
    context.scan(p, in[0], out, scratch);
  }
  void operator()(const ArgsortProblem &p) const {
    context.argsort(p, in[0], out, scratch);
  }
  void operator()(const ScatterProblem &p) const {
    context.scatter(p, {in[0], in[1], in[2], out}, scratch);
  }
};

void program(Context &context, const Arguments &arguments) {
  const auto &call = *static_cast<const Call *>(arguments.weights[0]);
  context.enterRegion("region");
  context.step("module", "operation");
  visitProblem(call, Caller{context,
                            arguments.inputs,
                            arguments.outputs[0],
                            {arguments.arena, call.workspaceBytes}});
  context.leaveRegion();
}

/// Returns the message of what `action` throws, or null.
template <typename Action>
const char *attempt(Action action) {
  thread_local std::string message;
  try {
    action();
    return nullptr;
  } catch (const std::exception &error) {
    message = error.what();
    return message.c_str();
  }
}

} // namespace

extern "C" {

int64_t getGrant(const Call *call, Device device) {
  return visitProblem(*call,
                      [&](auto &p) { return workspaceBytes(p, device); });
}

const char *createExecutor(Device device, Executor **executor) {
  return attempt([&] {
    *executor = getBackend(device, 0).createExecutor(program, kArity).release();
  });
}

void destroyExecutor(Executor *executor) { delete executor; }

/// Profiles the call if `seconds` is not null.
const char *run(Executor *executor, const void *call, const void *const *inputs,
                void *output, void *workspace, Stream stream, double *seconds) {
  return attempt([&] {
    Profile profile;
    executor->run({inputs, &call, &output, workspace, nullptr}, stream,
                  seconds ? &profile : nullptr, /*options=*/{});
    if (!seconds)
      return;
    if (profile.size() != 1 || profile[0].module != "module" ||
        profile[0].region != "region")
      throw std::runtime_error("the profile does not name the step");
    *seconds = profile[0].seconds;
  });
}
}
