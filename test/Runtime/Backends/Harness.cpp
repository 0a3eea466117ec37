//===- Harness.cpp - Lets Python make single library calls on a backend ---===//
//
// The program here makes one library call. Its one "weight" is the Call itself,
// in host memory; the call's operands are its inputs. See harness.py.
//
//===----------------------------------------------------------------------===//

#include "Runtime/Backend/Libraries.h"
#include "autochunk/Runtime/Problems.h"

using namespace autochunk::rt;

namespace {

struct Call {
  /// Which case of Problem it is.
  int32_t kind;
  const void *problem;
  int64_t workspaceBytes;
};

/// A second result is given after the operands.
constexpr size_t kInputs = 7;

template <size_t Case = 0>
Problem getProblem(const Call &call) {
  if constexpr (Case + 1 < std::variant_size_v<Problem>)
    if (call.kind != Case)
      return getProblem<Case + 1>(call);
  return *static_cast<const std::variant_alternative_t<Case, Problem> *>(
      call.problem);
}

void program(Context &context, const Arguments &arguments) {
  const auto &call = *static_cast<const Call *>(arguments.weights[0]);
  Problem problem = getProblem(call);
  std::vector<const void *> operands(arguments.inputs.begin(),
                                     arguments.inputs.end());
  operands.insert(operands.begin() +
                      static_cast<int64_t>(countOperands(problem).first),
                  arguments.outputs[0]);
  context.enterRegion("region");
  context.step("module", "operation");
  context.solve(problem, operands.data(),
                {arguments.arena, call.workspaceBytes});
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
  return std::visit([&](const auto &p) { return workspaceBytes(p, device); },
                    getProblem(*call));
}

const char *createExecutor(Device device, Executor **executor) {
  return attempt([&] {
    *executor = getBackend(device, 0).createExecutor(program, {}).release();
  });
}

void destroyExecutor(Executor *executor) { delete executor; }

/// Profiles the call if `seconds` is not null.
const char *run(Executor *executor, const void *call, const void *const *inputs,
                void *output, void *workspace, Stream stream, double *seconds) {
  return attempt([&] {
    Profile profile;
    executor->run({{inputs, kInputs}, {&call, 1}, {&output, 1}, workspace},
                  stream, seconds ? &profile : nullptr, /*options=*/{});
    if (!seconds)
      return;
    if (profile.size() != 1 || profile[0].module != "module" ||
        profile[0].region != "region")
      throw std::runtime_error("the profile does not name the step");
    *seconds = profile[0].seconds;
  });
}
}
