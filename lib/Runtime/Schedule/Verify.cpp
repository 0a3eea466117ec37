//===- Verify.cpp - Checks a schedule against its manifest ----------------===//

#include "Claims.h"
#include "Runtime/System/Error.h"
#include "Schedule.h"

namespace autochunk::rt {
namespace {

/// The least and the greatest of some integers, in a type that cannot overflow.
struct Range {
  long double least, most;
};

enum class Access : uint8_t { Read, Write };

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
      bytes.push_back(buffer.getBytes());
      expect(buffer.offset >= 0 &&
                 buffer.offset % byteWidth(buffer.type) == 0 &&
                 bytes.back() <= getRoom(buffer) - buffer.offset,
             "does not fit in its memory");
    }
    verifyPass(schedule.forward);
    verifyPass(schedule.backward);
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
    case Space::HostArena:
      return manifest.hostArenaBytes;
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

  const Buffer &getBuffer(const Address &address) const {
    return getElement(schedule.buffers, address.buffer, "buffer");
  }

  /// The bytes from `begin` up to `end` of a buffer.
  static Span getSpan(const Buffer &buffer, int64_t begin, int64_t end) {
    constexpr int64_t kSpaces = getNames(Space()).size();
    int64_t number = buffer.space < Space::Arena ? buffer.number : 0;
    return {number * kSpaces + static_cast<int64_t>(buffer.space),
            buffer.offset + begin, buffer.offset + end};
  }

  /// All that `length` bytes from `address` can be, which must lie in its
  /// buffer.
  Span getSpan(const Address &address, long double length) const {
    const Buffer &buffer = getBuffer(address);
    Range offset = getRange(address.offset);
    long double end = offset.most * byteWidth(buffer.type) + length;
    if (offset.least < 0 || end > bytes[address.buffer])
      expect(false, "reaches outside buffer '" + buffer.name + "'");
    return getSpan(buffer,
                   static_cast<int64_t>(offset.least * byteWidth(buffer.type)),
                   static_cast<int64_t>(end));
  }

  void verifyWritable(const Buffer &buffer) const {
    bool isTied = buffer.space == Space::Input &&
                  std::ranges::count(manifest.outputs, buffer.number,
                                     &TensorSlot::tiedTo) > 0;
    if (buffer.space != Space::Arena && buffer.space != Space::HostArena &&
        buffer.space != Space::Output && !isTied)
      expect(false,
             "writes buffer '" + buffer.name + "', which may only be read");
  }

  void verifyClear(const Buffer &buffer, const Span &span,
                   const Claims &claims) const {
    if (std::optional<int64_t> channel = claims.findOverlap(span))
      throw Error(AUTOCHUNK_INVALID_FILE, subject, " uses buffer '",
                  buffer.name, "' before the wait for channel ", *channel);
  }

  /// Checks a use of device memory: of `span`, or else of the whole buffer.
  Span use(const Address &address, Access access,
           std::optional<Span> span = std::nullopt) {
    const Buffer &buffer = getBuffer(address);
    getRange(address.offset);
    if (buffer.isOnHost(manifest))
      expect(false, "uses buffer '" + buffer.name + "', which is on the host");
    Span used = span.value_or(getSpan(buffer, 0, bytes[address.buffer]));
    verifyClear(buffer, used, written);
    if (access == Access::Write) {
      verifyWritable(buffer);
      verifyClear(buffer, used, read);
    }
    while (std::optional<int64_t> channel = released.findOverlap(used))
      released.remove(*channel);
    return used;
  }

  void verify(const Launch &launch) {
    getElement(schedule.kernels, launch.kernel, "kernel");
    const auto &[grid, block] = launch.geometry;
    expect(std::min({grid[0], grid[1], block[0], block[1]}) > 0,
           "has no threads");
    for (const Operand &result : launch.results)
      if (result)
        use(*result, Access::Write);
    for (const Argument &argument : launch.arguments)
      std::visit(
          Overloaded{
              [](std::monostate) {},
              [&](const Address &address) { use(address, Access::Read); },
              [&](const Affine &integer) { getRange(integer); },
              [&](Divisor divisor) {
                expect(divisor.value > 1, "has a divisor below 2");
              },
              [&](Real real) {
                expect(real.type == DType::F32 || real.type == DType::F64,
                       "has a real number that is neither f32 nor f64");
              }},
          argument);
  }

  void verify(const Call &call) {
    expect(countOperands(call.problem) ==
               std::pair(call.operands.size(), call.results.size()),
           "has the wrong number of operands or results");
    for (auto [operands, access] : {std::pair(&call.operands, Access::Read),
                                    std::pair(&call.results, Access::Write)})
      for (const Operand &operand : *operands)
        if (operand) {
          getSpan(*operand, 1);
          use(*operand, access);
        }
    if (call.workspace)
      use({*call.workspace, 0}, Access::Write);
    Problem problem = call.problem;
    for (const Binding &binding : call.bindings) {
      const int64_t *size = findSize(problem, binding.field);
      Range range = getRange(binding.value);
      expect(size && range.least > 0 && range.most <= *size,
             "cannot bind '" + binding.field +
                 "' to every value that it may take");
    }
  }

  void verify(const Copy &copy) {
    Range length = getRange(copy.bytes);
    expect(length.least >= 0, "copies a negative number of bytes");
    use(copy.from, Access::Read, getSpan(copy.from, length.most));
    use(copy.to, Access::Write, getSpan(copy.to, length.most));
  }

  /// The elements that a transfer moves, and how far they reach on the host.
  std::pair<long double, long double> measure(const Transfer &transfer) const {
    expect(transfer.sizes.size() == transfer.strides.size() &&
               transfer.sizes.size() <= kMaxRank,
           "does not have a stride for each size");
    long double elements = 1, reach = 1;
    for (size_t i = transfer.sizes.size(); i-- > 0;) {
      long double size = transfer.sizes[i], stride = transfer.strides[i];
      expect(size > 0, "moves no elements");
      expect(stride > 0 && (size == 1 || stride >= reach),
             "has strides that do not descend, or rows that overlap");
      elements *= size;
      reach += (size - 1) * stride;
    }
    return {elements, reach};
  }

  void verifyChannel(int64_t channel) {
    constexpr int64_t kChannels = 1 << 20;
    expect(0 <= channel && channel < kChannels, "has a channel out of range");
    ++channelSteps;
  }

  void verify(const Transfer &transfer) {
    int64_t channel = transfer.channel;
    verifyChannel(channel);
    if (written.getAll().contains(channel))
      throw Error(AUTOCHUNK_INVALID_FILE, subject, " starts before the wait ",
                  "for the last transfer on channel ", channel);
    const Buffer &from = getBuffer(transfer.from), &to = getBuffer(transfer.to);
    bool isUpload = from.isOnHost(manifest);
    expect(isUpload != to.isOnHost(manifest),
           "is not between the host and the device");
    int64_t width = byteWidth(to.type);
    expect(width == byteWidth(from.type), "changes the size of its elements");
    auto [elements, reach] = measure(transfer);
    Span source = getSpan(transfer.from, (isUpload ? reach : elements) * width),
         target = getSpan(transfer.to, (isUpload ? elements : reach) * width);

    if (transfer.isEarly) {
      auto release = released.getAll().find(channel);
      expect(release != released.getAll().end() &&
                 release->second.contains(target),
             "is early, but its target is not released and then left alone");
    }
    if (isUpload) {
      verifyClear(from, source, written);
      use(transfer.to, Access::Write, target);
    } else {
      // Downloads run in order, so their targets may interleave.
      use(transfer.from, Access::Read, source);
      verifyWritable(to);
      verifyClear(to, target, read);
    }
    read.set(channel, source);
    written.set(channel, target);
  }

  void verify(const Wait &wait) {
    verifyChannel(wait.channel);
    read.remove(wait.channel);
    written.remove(wait.channel);
  }

  void verify(const Release &release) {
    verifyChannel(release.channel);
    released.set(release.channel, use({release.buffer, 0}, Access::Write));
  }

  void verify(const Loop &loop) {
    Range begin = getRange(loop.begin), end = getRange(loop.end);
    variables.push_back({begin.least, end.most - 1});
    int64_t before = channelSteps;
    verify(loop.body);
    if (channelSteps > before) {
      constexpr size_t kDeepest = 12;
      subject = "a loop with transfers";
      expect(begin.most < end.least, "may not run");
      expect(variables.size() - manifest.values.size() <= kDeepest,
             "is nested too deeply");
    }
    // Each later iteration starts from the claims that the first one leaves.
    if (channelSteps > before && end.most - begin.least > 1)
      verify(loop.body);
    variables.pop_back();
  }

  void verifyPass(const std::vector<Step> &steps) {
    released = {};
    verify(steps);
    if (!written.getAll().empty())
      throw Error(AUTOCHUNK_INVALID_FILE, "the transfer on channel ",
                  written.getAll().begin()->first, " is never waited for");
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
  /// What the transfers in flight read and write, and what has been released
  /// and not used since.
  Claims read, written, released;
  /// How many steps have named a channel.
  int64_t channelSteps = 0;
};

} // namespace

void Schedule::verify(const Manifest &manifest) const {
  Verifier(*this, manifest).verify();
}

} // namespace autochunk::rt
