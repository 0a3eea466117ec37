//===- Solver.h - Finds, times and keeps the plans of library calls -------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_SOLVER_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_SOLVER_H

#include "Choices.h"
#include "Driver.h"
#include "autochunk/Runtime/Problems.h"

#include <any>
#include <bit>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

struct cudnnContext;
struct cublasLtContext;

namespace autochunk::rt::cuda {

/// Enqueues the solution of one problem, on the solver's stream.
template <typename Operands>
using Plan = std::function<void(const Operands &, Workspace)>;

/// From about this many elements of a result on, its size does not affect which
/// plan wins.
constexpr int64_t kOutputsOfManyWaves = int64_t{1} << 25;

/// The plans that compete to solve one problem. Each is named "family#engine".
template <typename Operands>
class Contest {
public:
  struct Entrant {
    /// It means the same for a problem of other sizes.
    std::string engine;
    /// Empty if the engine turns out not to apply.
    Plan<Operands> plan;
  };
  using Builder = std::function<Entrant()>;

  using Test = std::function<bool(const Plan<Operands> &)>;

  /// Admits later plans only if they pass. An earlier winner has already.
  void require(Test test) { this->test = std::move(test); }

  /// Enters the first `limit` plans that build, from the builders that `list`
  /// returns. If an earlier winner is wanted, `list` is called only for its
  /// family, with its engine, and need return no other.
  template <typename List>
  void enterFamily(const std::string &family, size_t limit, List list) {
    bool isOpen = wanted.empty();
    std::string prefix = family + '#';
    if (!isOpen && !wanted.starts_with(prefix))
      return;
    for (const Builder &build :
         list(isOpen ? "" : wanted.substr(prefix.size()))) {
      if (limit == 0)
        break;
      if (auto [engine, plan] = build();
          plan && (!isOpen || !test || test(plan))) {
        names.push_back(prefix + engine);
        plans.push_back(std::move(plan));
        --limit;
      }
    }
  }

  void enter(const std::string &name, Plan<Operands> plan) {
    enterFamily(name, 1, [&](const std::string &) {
      return std::vector<Builder>{[&] { return Entrant{"0", plan}; }};
    });
  }

  /// Whether the wanted plan is one that won at another size.
  bool isBorrowing() const { return borrows; }
  bool wants(const std::string &family) const {
    return wanted.starts_with(family + '#');
  }
  /// Wants the plan that `enter` is given under this name, instead.
  void want(const std::string &name) { wanted = name + "#0"; }

  bool empty() const { return plans.empty(); }
  size_t size() const { return plans.size(); }

private:
  friend class Solver;
  /// The winner of an earlier run, if any.
  std::string wanted;
  bool borrows = false;
  Test test;
  std::vector<std::string> names;
  std::vector<Plan<Operands>> plans;
};

/// What to do about a problem for which no earlier winner will do.
enum class Tuning : uint8_t {
  /// Time its plans, which spoils its output.
  Now,
  /// Throw Untuned, unless it has only one plan.
  Ask,
  /// Take the plan that its library recommends.
  Never
};
struct Untuned : std::exception {};

/// The library handles and the plans of one program. Not thread-safe.
class Solver {
public:
  explicit Solver(std::string platform) : choices(std::move(platform)) {}

  /// Sends later work to `stream`.
  void begin(cudaStream_t stream, Tuning tuning);

  /// Has each later problem take the first plan that works, which unlike the
  /// fastest is the same in every process.
  void setDeterministic(bool value) { deterministic = value; }
  bool isDeterministic() const { return deterministic; }

  cudaStream_t getStream() const { return stream; }
  Tuning getTuning() const { return tuning; }
  cudnnContext *getCudnn();
  cublasLtContext *getCublas();

  /// Enqueues the problem that `key` describes. When it is new, `propose` is
  /// given a Contest to fill.
  template <typename Operands, typename Propose>
  void solve(Key key, const Operands &operands, Workspace workspace,
             Propose propose) {
    if (deterministic)
      key.add("deterministic", true).forbidBorrowing();
    std::string text = key.addSizes("workspace", workspace.bytes).str();
    bool isOutermost = !std::exchange(isSolving, true);
    auto leave = [isOutermost](bool *flag) { *flag = !isOutermost; };
    std::unique_ptr<bool, decltype(leave)> scope(&isSolving, leave);
    if (auto found = plans.find(text); found != plans.end()) {
      // Nothing needs the results of a tuning run, so it skips its long
      // repeats.
      if (tuning != Tuning::Now || !isOutermost ||
          key.getWork() < kOutputsOfManyWaves)
        std::any_cast<Plan<Operands> &>(found->second)(operands, workspace);
      return;
    }

    Choices::Suggestions suggested = choices.suggest(key);
    for (const std::string &name : suggested.names) {
      Contest<Operands> contest;
      contest.wanted = name;
      contest.borrows = suggested.areForOtherSizes;
      propose(contest);
      if (!contest.empty() &&
          attempt(name, [&] { contest.plans[0](operands, workspace); })) {
        log(text, ": ", contest.names[0], ", untimed");
        choices.adopt(key, contest.names[0]);
        plans.emplace(text, std::move(contest.plans[0]));
        return;
      }
    }

    Contest<Operands> contest;
    propose(contest);
    size_t winner = pick(key, contest.names, [&](size_t i) {
      contest.plans[i](operands, workspace);
    });
    plans.emplace(text, contest.plans[winner]);
    contest.plans[winner](operands, workspace);
  }

private:
  /// Whether `run` succeeds: an engine may refuse its operands only once it
  /// sees them.
  static bool attempt(const std::string &name,
                      const std::function<void()> &run);
  size_t pick(const Key &key, std::span<const std::string> names,
              const std::function<void(size_t)> &run);

  cudaStream_t stream = nullptr;
  Tuning tuning = Tuning::Never;
  bool deterministic = false, cudnnHasStream = false;
  /// Whether a plan is running, which may solve problems of its own.
  bool isSolving = false;
  Choices choices;
  std::shared_ptr<cudnnContext> cudnn;
  cublasLtContext *cublas = nullptr;
  std::unordered_map<std::string, std::any> plans;
};

/// Whether `run`, given a bias of NaN, writes NaN to the start of `output`.
bool passesOnNaN(Solver &, DType type, int64_t channels, const void *output,
                 const std::function<void(const void *bias)> &run);

/// A test for plans that end in a ReLU, which some engines let turn NaN to
/// zero.
template <typename Operands>
auto keepsNaN(Solver &solver, DType type, int64_t channels,
              const Operands &operands, Workspace workspace) {
  return [=, &solver](const Plan<Operands> &plan) {
    if (operands.bias && solver.getTuning() == Tuning::Ask)
      throw Untuned();
    return !operands.bias || solver.getTuning() == Tuning::Never ||
           passesOnNaN(solver, type, channels, operands.output,
                       [&](const void *bias) {
                         Operands probe = operands;
                         probe.bias = bias;
                         plan(probe, workspace);
                       });
  };
}

inline void addActivator(Key &key, Activator activator) {
  key.add("activation", activator.kind)
      .addSizes("slope", std::bit_cast<int64_t>(activator.slope));
}

/// Such as "CUDA 13.0, cuDNN 9.19.0, cuBLAS 13.1.0".
std::string describeLibraries();

/// The library calls.
void run(Solver &, const ScanProblem &, const LineOperands &, Workspace);
void run(Solver &, const ArgsortProblem &, const LineOperands &, Workspace);
void run(Solver &, const FftProblem &, const LineOperands &, Workspace);
void run(Solver &, const ScatterProblem &, const ScatterOperands &, Workspace);
void run(Solver &, const RoutedProblem &, const RoutedOperands &, Workspace);
void run(Solver &, const DecodeProblem &, const DecodeOperands &, Workspace);
void run(Solver &, const ConvProblem &, const ConvOperands &, Workspace);
void run(Solver &, const NormedConvProblem &, const NormedConvOperands &,
         Workspace);
void run(Solver &, const FilterGradientProblem &,
         const FilterGradientOperands &, Workspace);
void run(Solver &, const MatmulProblem &, const MatmulOperands &, Workspace);
void run(Solver &, const GatedMatmulProblem &, const GatedMatmulOperands &,
         Workspace);
void run(Solver &, const AttentionProblem &, const AttentionOperands &,
         Workspace);
void run(Solver &, const AttentionGradientProblem &,
         const AttentionGradientOperands &, Workspace);

/// Moves a pointer on by some elements, unless it is null.
template <typename Void>
Void *advance(Void *pointer, int64_t elements, DType type) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  return pointer ? static_cast<Byte *>(pointer) + elements * byteWidth(type)
                 : nullptr;
}

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_SOLVER_H
