//===- Walk.cpp - Runs a schedule, on either target -----------------------===//

#include "Schedule.h"
#include "autochunk/Runtime/Kernels/Interface.h"

#include <numeric>

namespace autochunk::rt {

int64_t *findSize(Problem &problem, std::string_view field) {
  int64_t *found = nullptr;
  auto consider = [&]<typename T>(std::string_view name, T &value) {
    if constexpr (std::is_same_v<T, int64_t>)
      if (name == field)
        found = &value;
    if constexpr (std::is_same_v<T, std::optional<int64_t>>)
      if (name == field && value)
        found = &*value;
  };
  std::visit([&](auto &record) { forEachField(record, consider); }, problem);
  return found;
}

bool Buffer::isOnHost(const Manifest &manifest) const {
  switch (space) {
  case Space::Input:
    return manifest.inputs[number].isOnHost;
  case Space::Weight:
    return manifest.weights[number].isOnHost;
  case Space::Output:
    return manifest.outputs[number].isOnHost;
  default:
    return space == Space::HostArena;
  }
}

namespace {

class Walker {
public:
  Walker(const Schedule &schedule, const Manifest &manifest,
         std::span<const std::shared_ptr<const Kernel>> kernels,
         Context &context, const Arguments &arguments)
      : schedule(schedule), manifest(manifest), kernels(kernels),
        context(context), arguments(arguments),
        variables(arguments.values.begin(), arguments.values.end()) {}

  void run(const std::vector<Step> &steps) {
    for (const Step &step : steps)
      std::visit([&](const auto &action) { run(step, action); }, step.action);
  }

private:
  int64_t evaluate(const Affine &affine) const {
    return std::inner_product(affine.factors.begin(), affine.factors.end(),
                              variables.begin(), affine.constant);
  }

  const void *getMemory(const Buffer &buffer) const {
    switch (buffer.space) {
    case Space::Input:
      return arguments.inputs[buffer.number];
    case Space::Weight:
      return arguments.weights[buffer.number];
    case Space::Output:
      return arguments.outputs[buffer.number];
    case Space::Arena:
      return arguments.arena;
    case Space::HostArena:
      return arguments.hostArena;
    case Space::Fault:
      return arguments.fault;
    }
    return nullptr;
  }

  void *locate(const Address &address) const {
    const Buffer &buffer = schedule.buffers[address.buffer];
    // A pointer to no bytes may be null, so the sum is not one of pointers.
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<void *>(
        reinterpret_cast<uintptr_t>(getMemory(buffer)) + buffer.offset +
        evaluate(address.offset) * byteWidth(buffer.type));
  }

  void *locate(const Operand &operand) const {
    return operand ? locate(*operand) : nullptr;
  }

  /// Announces a step with these results, or returns false if it is left out.
  bool begin(const Step &step, std::span<const Operand> results) {
    if (arguments.isRehearsal &&
        std::ranges::any_of(results, [&](const Operand &result) {
          return result &&
                 schedule.buffers[result->buffer].space == Space::Input;
        }))
      return false;
    context.step(step.module.c_str(), step.operation.c_str());
    return true;
  }

  template <typename T>
  void addWords(T value) {
    size_t first = words.size();
    words.resize(first + ceilDiv(sizeof value, sizeof words[0]));
    std::memcpy(&words[first], static_cast<const void *>(&value), sizeof value);
  }

  void run(const Step &step, const Launch &launch) {
    if (!begin(step, launch.results))
      return;
    words.clear();
    for (const Operand &result : launch.results)
      addWords(locate(result));
    for (const Argument &argument : launch.arguments)
      std::visit(
          Overloaded{
              [&](std::monostate) { addWords(int64_t{0}); },
              [&](const Address &address) { addWords(locate(address)); },
              [&](const Affine &integer) { addWords(evaluate(integer)); },
              [&](Divisor divisor) {
                addWords(kernels::Reciprocal::of(divisor.value));
              },
              [&](Real real) {
                if (real.type == DType::F32)
                  addWords(static_cast<float>(real.value));
                else
                  addWords(real.value);
              }},
          argument);
    addWords(int64_t{0}); // The struct may end in an empty one.
    context.launch(*kernels[launch.kernel], launch.geometry, words.data());
  }

  void run(const Step &step, const Call &call) {
    if (!begin(step, call.results))
      return;
    Problem problem = call.problem;
    for (const Binding &binding : call.bindings)
      *findSize(problem, binding.field) = evaluate(binding.value);
    pointers.clear();
    for (const auto *operands : {&call.operands, &call.results})
      for (const Operand &operand : *operands)
        pointers.push_back(locate(operand));
    Workspace workspace{nullptr, 0};
    if (call.workspace) {
      const Buffer &buffer = schedule.buffers[*call.workspace];
      workspace = {
          locate(Address{*call.workspace, 0}),
          product(buffer.shape.data(), static_cast<int>(buffer.shape.size()))};
    }
    context.solve(problem, pointers.data(), workspace);
  }

  void run(const Step &step, const Copy &copy) {
    Operand result = copy.to;
    void *to = locate(copy.to), *from = locate(copy.from);
    int64_t bytes = evaluate(copy.bytes);
    if (to != from && bytes > 0 && begin(step, {&result, 1}))
      context.copy(to, from, bytes);
  }

  void run(const Step &step, const Transfer &transfer) {
    Operand result = transfer.to;
    if (!begin(step, {&result, 1}))
      return;
    const Buffer &target = schedule.buffers[transfer.to.buffer];
    void *to = locate(transfer.to), *from = locate(transfer.from);
    Slice slice{byteWidth(target.type), transfer.sizes, transfer.strides};
    if (target.isOnHost(manifest))
      context.download(transfer.channel, to, from, slice);
    else
      context.upload(transfer.channel, to, from, slice,
                     transfer.isEarly ? Start::Early : Start::InTurn);
  }

  void run(const Step &step, const Wait &wait) {
    begin(step, {});
    context.wait(wait.channel);
  }

  void run(const Step &step, const Release &release) {
    Operand result = Address{release.buffer, 0};
    if (begin(step, {&result, 1}))
      context.release(release.channel, locate(result),
                      schedule.buffers[release.buffer].getBytes());
  }

  void run(const Step &step, const Loop &loop) {
    bool isRegion = variables.size() == arguments.values.size();
    if (isRegion)
      context.enterRegion(step.module.c_str());
    int64_t end = evaluate(loop.end);
    for (variables.push_back(evaluate(loop.begin)); variables.back() < end;
         ++variables.back())
      run(loop.body);
    variables.pop_back();
    if (isRegion)
      context.leaveRegion();
  }

  const Schedule &schedule;
  const Manifest &manifest;
  std::span<const std::shared_ptr<const Kernel>> kernels;
  Context &context;
  const Arguments &arguments;
  std::vector<int64_t> variables;
  /// For the step at hand.
  std::vector<uint64_t> words;
  std::vector<const void *> pointers;
};

} // namespace

void walk(const Schedule &schedule, const Manifest &manifest,
          std::span<const std::shared_ptr<const Kernel>> kernels,
          Context &context, const Arguments &arguments) {
  Walker walker(schedule, manifest, kernels, context, arguments);
  if (arguments.phase != Phase::Backward)
    walker.run(schedule.forward);
  if (arguments.phase != Phase::Forward)
    walker.run(schedule.backward);
}

} // namespace autochunk::rt
