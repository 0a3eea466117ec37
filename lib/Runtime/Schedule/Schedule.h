//===- Schedule.h - A compiled program, as data ---------------------------===//
//
// The compiler builds a schedule, the runtime walks it, and the source of a
// program is printed from it. It is stored as JSON, with the names that it has
// here.
//
// Steps run in order, on one stream. Transfers run beside them, on a queue for
// each direction. A new kind of memory is a case of Space, and a new kind of
// step is a case of Step::action.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_SCHEDULE_SCHEDULE_H
#define AUTOCHUNK_LIB_RUNTIME_SCHEDULE_SCHEDULE_H

#include "Runtime/Model/Manifest.h"
#include "autochunk/Runtime/Program.h"

#include <memory>

namespace autochunk::rt {

/// A constant plus a multiple of each variable. The variables are the
/// manifest's `values`, and then the counters of the loops around, the
/// outermost first.
struct Affine {
  Affine(int64_t constant = 0) : constant(constant) {}
  bool operator==(const Affine &) const = default;

  int64_t constant;
  /// It may stop short of the last variables.
  std::vector<int64_t> factors;

  static constexpr std::string_view kName = "integer";
};

/// The kinds of memory that a call is given. The manifest says which inputs,
/// weights and outputs lie on the host.
AUTOCHUNK_ENUM(Space, Input, Weight, Output, Arena, HostArena, Fault)

/// A packed tensor. Those whose lives do not meet may overlap.
struct Buffer {
  std::string name;
  Space space;
  /// Which input, weight or output it lies in, and how many bytes into that.
  int64_t number, offset;
  DType type;
  Shape shape;

  bool isOnHost(const Manifest &manifest) const;
  int64_t getBytes() const { return TensorType(type, shape).getBytes(); }

  AUTOCHUNK_FIELDS(name, space, number, offset, type, shape)
};

struct Address {
  bool operator==(const Address &) const = default;

  int64_t buffer;
  /// In elements. A kernel adds its own index, so what it is given may lie
  /// outside.
  Affine offset;

  AUTOCHUNK_FIELDS(buffer, offset)
  static constexpr std::string_view kName = "address";
};

/// An operand that may be absent, as a null pointer.
using Operand = std::optional<Address>;

/// A kernel gets this as a kernels::Reciprocal.
struct Divisor {
  int64_t value;

  AUTOCHUNK_FIELDS(value)
  static constexpr std::string_view kName = "divisor";
};

/// A finite F32 or F64.
struct Real {
  DType type;
  double value;

  AUTOCHUNK_FIELDS(type, value)
  static constexpr std::string_view kName = "real";
};

/// The first kind is a null pointer.
using Argument = std::variant<std::monostate, Address, Affine, Divisor, Real>;

/// Runs a generated kernel, whose struct holds the results and then the
/// arguments.
struct Launch {
  int64_t kernel;
  Geometry geometry;
  std::vector<Operand> results;
  std::vector<Argument> arguments;

  AUTOCHUNK_FIELDS(kernel, geometry, results, arguments)
  static constexpr std::string_view kName = "launch";
};

/// A size of a problem that is known only at run time. The problem holds its
/// greatest value, for which the workspace was granted.
struct Binding {
  std::string field;
  Affine value;

  AUTOCHUNK_FIELDS(field, value)
};

/// Hands a problem to the backend.
struct Call {
  Problem problem;
  std::vector<Binding> bindings;
  /// Together, the members of the problem's Operands.
  std::vector<Operand> operands, results;
  /// A buffer of bytes.
  std::optional<int64_t> workspace;

  AUTOCHUNK_FIELDS(problem, bindings, operands, results, workspace)
  static constexpr std::string_view kName = "call";
};

/// The two ranges are the same, or apart.
struct Copy {
  Address from, to;
  Affine bytes;

  AUTOCHUNK_FIELDS(from, to, bytes)
  static constexpr std::string_view kName = "copy";
};

/// Starts a copy between the host and the device. No other step touches host
/// memory. The copy may begin once the steps before it are done, and is in
/// flight until a Wait for its channel. A channel has at most one transfer in
/// flight, and none at the end of a pass.
struct Transfer {
  /// Exactly one is on the host.
  Address from, to;
  /// Of the host's side, in elements and outermost first. Strides are positive
  /// and descend. The device's side is packed.
  Shape sizes, strides;
  int64_t channel;
  /// Whether it may begin once the steps before its channel's latest Release
  /// are done. Only an upload can be early.
  bool isEarly = false;

  AUTOCHUNK_FIELDS(from, to, sizes, strides, channel, isEarly)
  static constexpr std::string_view kName = "transfer";
};

/// Holds back all later steps and transfers until the transfer that is in
/// flight on the channel, if any, is done.
struct Wait {
  int64_t channel;

  AUTOCHUNK_FIELDS(channel)
  static constexpr std::string_view kName = "wait";
};

/// Gives up what a buffer on the device holds, so that the channel's next
/// transfer can fill it early.
struct Release {
  int64_t channel, buffer;

  AUTOCHUNK_FIELDS(channel, buffer)
  static constexpr std::string_view kName = "release";
};

struct Step;

/// Counts by 1 from `begin` up to `end`. One that lies in no other is a region.
struct Loop {
  Affine begin, end;
  std::vector<Step> body;

  AUTOCHUNK_FIELDS(begin, end, body)
  static constexpr std::string_view kName = "loop";
};

struct Step {
  /// The path of the model's module, and what to call the step in a profile.
  std::string module, operation;
  std::variant<Launch, Call, Copy, Loop, Transfer, Wait, Release> action;

  AUTOCHUNK_FIELDS(module, operation, action)
};

/// The code of the kernels lies in one file, in the order of these.
struct KernelImage {
  /// After the first module that uses it.
  std::string name;
  std::string symbol;
  int64_t bytes;

  AUTOCHUNK_FIELDS(name, symbol, bytes)
};

struct Schedule {
  /// Throws AUTOCHUNK_INVALID_FILE, and names the place, if a field is missing
  /// or has the wrong type; and AUTOCHUNK_INCOMPATIBLE if one is unknown.
  static Schedule parse(std::string_view text);
  std::string print() const;

  /// Throws AUTOCHUNK_INVALID_FILE unless all that the steps name exists, lies
  /// in the memory that the `manifest` describes, and may be written if it is a
  /// result; and unless each transfer has its memory to itself until its Wait.
  /// What a kernel or a library does inside a buffer is taken on trust.
  void verify(const Manifest &manifest) const;

  std::vector<KernelImage> kernels;
  std::vector<Buffer> buffers;
  /// Only a training step has a backward pass.
  std::vector<Step> forward, backward;

  AUTOCHUNK_FIELDS(kernels, buffers, forward, backward)
};

/// Runs one call of a verified schedule, given each of its kernels.
void walk(const Schedule &schedule, const Manifest &manifest,
          std::span<const std::shared_ptr<const Kernel>> kernels,
          Context &context, const Arguments &arguments);

/// The size in `problem` that a Binding of this name sets, or null.
int64_t *findSize(Problem &problem, std::string_view field);

/// Makes one visitor of several lambdas.
template <typename... Lambdas>
struct Overloaded : Lambdas... {
  using Lambdas::operator()...;
};

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_SCHEDULE_SCHEDULE_H
