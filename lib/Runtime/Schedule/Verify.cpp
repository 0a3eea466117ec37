//===- Verify.cpp - Checks a schedule against its manifest ----------------===//

#include "Runtime/System/Error.h"
#include "Schedule.h"

namespace autochunk::rt {
namespace {

/// The least and the greatest of some integers, in a type that cannot overflow.
struct Range {
  long double least, most;
};

class Verifier {
public:
  Verifier(const Schedule &schedule, const Manifest &manifest)
      : schedule(schedule), manifest(manifest) {
    for (const RunTimeValue &value : manifest.values)
      variables.push_back({static_cast<long double>(value.least),
                           static_cast<long double>(value.most)});
  }

  void verify() {
    for (const Buffer &buffer : schedule.buffers) {
      subject = "buffer '" + buffer.name + "'";
      bytes.push_back(TensorType(buffer.type, buffer.shape).getBytes());
      expect(buffer.offset >= 0 &&
                 buffer.offset % byteWidth(buffer.type) == 0 &&
                 bytes.back() <= getRoom(buffer) - buffer.offset,
             "does not fit in its memory");
    }
    verify(schedule.forward);
    verify(schedule.backward);
  }

private:
  void expect(bool holds, std::string_view complaint) const {
    if (!holds)
      throw Error(AUTOCHUNK_INVALID_FILE, subject, ' ', complaint);
  }

  const auto &getElement(const auto &list, int64_t number,
                         std::string_view kind) const {
    if (number < 0 || number >= std::ssize(list))
      throw Error(AUTOCHUNK_INVALID_FILE, subject, " names ", kind, ' ', number,
                  ", but there are ", list.size());
    return list[number];
  }

  int64_t getRoom(const Buffer &buffer) const {
    switch (buffer.space) {
    case Space::Input:
      return getElement(manifest.inputs, buffer.number, "input")
          .type.getBytes();
    case Space::Weight:
      return getElement(manifest.weights, buffer.number, "weight")
          .type.getBytes();
    case Space::Output:
      expect(!getElement(manifest.outputs, buffer.number, "output").tiedTo,
             "lies in a tied output, and not in that output's input");
      return manifest.outputs[buffer.number].type.getBytes();
    case Space::Arena:
      return manifest.arenaBytes;
    case Space::Fault:
      return manifest.checksIndices ? sizeof *Arguments::fault : 0;
    }
    return 0;
  }

  Range getRange(const Affine &affine) const {
    expect(affine.factors.size() <= variables.size(),
           "uses a variable that does not exist");
    auto constant = static_cast<long double>(affine.constant);
    Range range{constant, constant};
    for (size_t i = 0; i < affine.factors.size(); ++i) {
      auto [low, high] = variables[i];
      range.least += affine.factors[i] * (affine.factors[i] < 0 ? high : low);
      range.most += affine.factors[i] * (affine.factors[i] < 0 ? low : high);
    }
    expect(-0x1p60L < range.least && range.most < 0x1p60L,
           "has a number that is too large");
    return range;
  }

  void verify(const Address &address) const {
    getElement(schedule.buffers, address.buffer, "buffer");
    getRange(address.offset);
  }

  /// Checks that `length` bytes from `address` lie in its buffer.
  void verifyInside(const Address &address, long double length) const {
    verify(address);
    const Buffer &buffer = schedule.buffers[address.buffer];
    Range offset = getRange(address.offset);
    if (offset.least < 0 ||
        offset.most * byteWidth(buffer.type) + length > bytes[address.buffer])
      expect(false, "reaches outside buffer '" + buffer.name + "'");
  }

  void verifyResult(const Address &address) const {
    verify(address);
    const Buffer &buffer = schedule.buffers[address.buffer];
    bool isTied = buffer.space == Space::Input &&
                  std::ranges::count(manifest.outputs, buffer.number,
                                     &TensorSlot::tiedTo) > 0;
    if (buffer.space != Space::Arena && buffer.space != Space::Output &&
        !isTied)
      expect(false,
             "writes buffer '" + buffer.name + "', which may only be read");
  }

  void verify(const Launch &launch) const {
    getElement(schedule.kernels, launch.kernel, "kernel");
    const auto &[grid, block] = launch.geometry;
    expect(std::min({grid[0], grid[1], block[0], block[1]}) > 0,
           "has no threads");
    for (const Operand &result : launch.results)
      if (result)
        verifyResult(*result);
    for (const Argument &argument : launch.arguments)
      std::visit(
          Overloaded{[](std::monostate) {},
                     [&](const Address &address) { verify(address); },
                     [&](const Affine &integer) { getRange(integer); },
                     [&](Divisor divisor) {
                       expect(divisor.value > 1, "has a divisor below 2");
                     },
                     [&](Real real) {
                       expect(real.type == DType::F32 ||
                                  real.type == DType::F64,
                              "has a real number that is neither f32 nor f64");
                     }},
          argument);
  }

  void verify(const Call &call) const {
    expect(countOperands(call.problem) ==
               std::pair(call.operands.size(), call.results.size()),
           "has the wrong number of operands or results");
    for (const Operand &operand : call.operands)
      if (operand)
        verifyInside(*operand, 1);
    for (const Operand &result : call.results) {
      if (!result)
        continue;
      verifyInside(*result, 1);
      verifyResult(*result);
    }
    if (call.workspace)
      verifyResult({*call.workspace, 0});
    Problem problem = call.problem;
    for (const Binding &binding : call.bindings) {
      const int64_t *size = findSize(problem, binding.field);
      Range range = getRange(binding.value);
      expect(size && range.least > 0 && range.most <= *size,
             "cannot bind '" + binding.field +
                 "' to every value that it may take");
    }
  }

  void verify(const Copy &copy) const {
    Range length = getRange(copy.bytes);
    expect(length.least >= 0, "copies a negative number of bytes");
    verifyInside(copy.from, length.most);
    verifyInside(copy.to, length.most);
    verifyResult(copy.to);
  }

  void verify(const Loop &loop) {
    variables.push_back(
        {getRange(loop.begin).least, getRange(loop.end).most - 1});
    verify(loop.body);
    variables.pop_back();
  }

  void verify(const std::vector<Step> &steps) {
    for (const Step &step : steps) {
      subject = "the " + step.operation + " step" +
                (step.module.empty() ? "" : " of ") + step.module;
      std::visit([&](const auto &action) { verify(action); }, step.action);
    }
  }

  const Schedule &schedule;
  const Manifest &manifest;
  /// What an error is about.
  std::string subject;
  /// Of each buffer.
  std::vector<int64_t> bytes;
  std::vector<Range> variables;
};

} // namespace

void Schedule::verify(const Manifest &manifest) const {
  Verifier(*this, manifest).verify();
}

} // namespace autochunk::rt
