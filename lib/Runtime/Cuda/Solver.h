//===- Solver.h - Finds, times and keeps the plans of library calls -------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_SOLVER_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_SOLVER_H

#include "Choices.h"
#include "Driver.h"
#include "autochunk/Runtime/Problems.h"

#include <any>
#include <optional>
#include <span>
#include <utility>
#include <vector>

struct cudnnContext;
struct cublasLtContext;

namespace autochunk::rt::cuda {

/// Enqueues the solution of one problem, on the solver's stream.
template <typename Operands>
using Plan = std::function<void(const Operands &, Workspace)>;

/// Spells out all that a plan depends on, so that equal problems share one.
class Key {
public:
  explicit Key(const char *kind) : text(kind) {}

  template <typename... Values>
  Key &add(const char *label, Values... values) {
    text.append(" ").append(label);
    char separator = '=';
    for (int64_t value : {static_cast<int64_t>(values)...}) {
      text.append(1, separator).append(std::to_string(value));
      separator = ',';
    }
    return *this;
  }

  const std::string &str() const { return text; }

private:
  std::string text;
};

/// The plans that compete to solve one problem.
template <typename Operands>
class Contest {
public:
  /// Gives an empty plan if its engine turns out not to apply.
  using Builder = std::function<Plan<Operands>()>;

  using Test = std::function<bool(const Plan<Operands> &)>;

  /// Admits later plans only if they pass. An earlier winner has already.
  void require(Test test) { this->test = std::move(test); }

  /// Enters the first `limit` plans that build, from the builders that `list`
  /// returns. Neither is called for a plan that is known not to win.
  template <typename List>
  void enterFamily(const std::string &family, size_t limit, List list) {
    if (!wanted.empty() && !wanted.starts_with(family + '#'))
      return;
    size_t rank = 0;
    for (const Builder &build : list()) {
      std::string name = family + '#' + std::to_string(rank++);
      if (limit == 0 || (!wanted.empty() && name != wanted))
        continue;
      if (Plan<Operands> plan = build();
          plan && (!wanted.empty() || !test || test(plan))) {
        names.push_back(name);
        plans.push_back(std::move(plan));
        --limit;
      }
    }
  }

  void enter(const std::string &name, Plan<Operands> plan) {
    enterFamily(name, 1,
                [&] { return std::vector<Builder>{[&] { return plan; }}; });
  }

  bool empty() const { return plans.empty(); }
  size_t size() const { return plans.size(); }

private:
  friend class Solver;
  /// The winner of an earlier run, if any.
  std::string wanted;
  Test test;
  std::vector<std::string> names;
  std::vector<Plan<Operands>> plans;
};

/// The library handles and the plans of one program. Not thread-safe.
class Solver {
public:
  explicit Solver(std::string platform) : choices(std::move(platform)) {}

  /// Sends later work to `stream`. Timing a plan spoils its output, so unless
  /// `tune` is set, a new problem gets the plan that its library recommends.
  void begin(cudaStream_t stream, bool tune);

  /// Has each later problem take the first plan that works, which unlike the
  /// fastest is the same in every process.
  void setDeterministic(bool value) { deterministic = value; }
  bool isDeterministic() const { return deterministic; }

  cudaStream_t getStream() const { return stream; }
  bool isTuning() const { return tune; }
  cudnnContext *getCudnn();
  cublasLtContext *getCublas();

  /// Enqueues the problem that `key` describes. When it is new, `propose` is
  /// given a Contest to fill.
  template <typename Operands, typename Propose>
  void solve(Key key, const Operands &operands, Workspace workspace,
             Propose propose) {
    if (deterministic)
      key.add("deterministic", true);
    const std::string &text = key.add("workspace", workspace.bytes).str();
    auto found = plans.find(text);
    if (found == plans.end()) {
      Contest<Operands> contest;
      contest.wanted = choices.find(text);
      propose(contest);
      if (contest.empty() && !std::exchange(contest.wanted, "").empty())
        propose(contest);
      size_t winner = pick(text, contest.names, [&](size_t i) {
        contest.plans[i](operands, workspace);
      });
      found = plans.emplace(text, std::move(contest.plans[winner])).first;
    }
    std::any_cast<Plan<Operands> &>(found->second)(operands, workspace);
  }

private:
  size_t pick(const std::string &key, std::span<const std::string> names,
              const std::function<void(size_t)> &run);

  cudaStream_t stream = nullptr;
  bool tune = false, deterministic = false, cudnnHasStream = false;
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
    return !operands.bias || !solver.isTuning() ||
           passesOnNaN(solver, type, channels, operands.output,
                       [&](const void *bias) {
                         Operands probe = operands;
                         probe.bias = bias;
                         plan(probe, workspace);
                       });
  };
}

/// Such as "CUDA 13.0, cuDNN 9.19.0, cuBLAS 13.1.0".
std::string describeLibraries();

/// The library calls of rt::Context that need a plan.
void conv(Solver &, const ConvProblem &, const ConvOperands &, Workspace);
void filterGradient(Solver &, const FilterGradientProblem &,
                    const FilterGradientOperands &, Workspace);
void matmul(Solver &, const MatmulProblem &, const MatmulOperands &, Workspace);
void attention(Solver &, const AttentionProblem &, const AttentionOperands &,
               Workspace);

/// Moves a pointer on by some elements, unless it is null.
template <typename Void>
Void *advance(Void *pointer, int64_t elements, DType type) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  return pointer ? static_cast<Byte *>(pointer) + elements * byteWidth(type)
                 : nullptr;
}

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_SOLVER_H
