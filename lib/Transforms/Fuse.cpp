//===- Fuse.cpp - Deciding what is stored, and forming kernels ------------===//
//
//   %c = graph.concat %a, %b            %k = graph.kernel(%a, %b, %mean) {
//   %d = graph.map sub %c, %mean   =>     concat, sub, silu
//   %e = graph.map silu %d              }
//   graph.conv %e, %w                   graph.conv %k, %w
//
// A kernel computes one stored value from other stored values. All that lies
// between is copied into it, so the only decision is which values to store.
//
//===----------------------------------------------------------------------===//

#include "Graph/Builder.h"
#include "Graph/Phase.h"
#include "autochunk/Analysis/Target.h"
#include "autochunk/Transforms/Passes.h"
#include "mlir/Analysis/TopologicalSortUtils.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/Transforms/CSE.h"
#include "llvm/ADT/SetVector.h"

namespace autochunk {
#define GEN_PASS_DEF_FUSEPASS
#include "Transforms/Passes.h.inc"
} // namespace autochunk

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

static bool isFusible(Operation *op) { return op && op->hasTrait<Fusible>(); }
static bool isView(Operation *op) {
  return isa_and_nonnull<ViewOpInterface>(op);
}
static bool goesInKernel(Operation *op) {
  return isFusible(op) || isa<ReduceOp>(op);
}

/// Whether `op` only copies elements, with no arithmetic.
static bool onlyMoves(Operation *op) {
  if (auto resize = dyn_cast<ResizeOp>(op))
    return resize.getInterpolation() == Interpolation::Nearest;
  return isView(op) || isa<ConcatOp, PadOp, ConstantOp>(op);
}

/// How many elements of each operand one element of the result reads.
static int64_t countTaps(Operation *op) {
  if (auto pool = dyn_cast<PoolOp>(op))
    return llvm::product_of(pool.getWindow());
  if (auto resize = dyn_cast<ResizeOp>(op))
    return int64_t{1} << static_cast<int>(resize.getInterpolation());
  return 1;
}

/// Whether `operand` is the same for all lanes of a vector of `result`.
static bool isPerRow(Value operand, Value result) {
  constexpr int64_t kLeastRow = 4;
  return rankOf(operand) == 0 ||
         (shapeOf(operand).back() == 1 && shapeOf(result).back() >= kLeastRow);
}

/// Whether `value` only adds a number, as a modulation's `1 + scale` does.
static bool isShift(Value value) {
  auto map = skipViews(value).getDefiningOp<MapOp>();
  return map && map.getFunction() == Function::Add &&
         llvm::any_of(map.getInputs(), [](Value x) { return rankOf(x) == 0; });
}

/// Whether `view` is what the padding `value` has padded.
static bool isSlicedOff(Value value, Value view) {
  auto pad = value.getDefiningOp<PadOp>();
  return pad && pad.getInput().getType() == view.getType();
}

/// Whether the least change to an operand can change the result by much.
static bool isDiscontinuous(Operation *op) {
  using enum Function;
  if (auto map = dyn_cast<MapOp>(op))
    return isPredicate(map.getFunction()) ||
           llvm::is_contained(
               {Sign, Floor, Ceil, Round, Trunc, FloorDiv, Rem, Mod},
               map.getFunction());
  return isa<CastOp, ReduceOp, PoolOp>(op) &&
         !isa<FloatType>(elementOf(op->getResult(0)));
}

static void eraseUnused(Block &body) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body))) {
    auto kernel = dyn_cast<KernelOp>(op);
    bool asserts = kernel ? kernel.isAssertion() : isa<AssertOp>(op);
    if (op.use_empty() && op.getNumResults() != 0 && !asserts)
      op.erase();
  }
}

namespace {
/// What it takes to compute an element of a value from stored values.
struct Expression {
  llvm::SmallSetVector<Value, 4> leaves;
  /// The ops of the expression as a tree, and those of them that compute.
  int64_t size = 0, arithmetic = 0;
  /// Whether neighbouring elements may come from far apart.
  bool scatters = false;
};

class Fuser {
public:
  Fuser(Block &body, rt::Device device) : body(body), device(device) {}

  void run() {
    unshare();
    findForks();
    storeRemnants();
    for (Operation &op : body)
      if (!goesInKernel(&op))
        for (OpOperand &use : op.getOpOperands())
          storeFor(use);
    reshare();
    for (Operation &op : body)
      if (goesInKernel(&op))
        decide(&op);
    roundHalves();
    for (Operation &op : llvm::make_early_inc_range(body))
      if (stored.contains(&op))
        formKernel(&op);
    eraseUnused(body);
    repeatGenerators();
  }

private:
  void unshare();
  void reshare();
  void findForks();
  void storeRemnants();
  bool accepts(OpOperand &use, Value buffer, ArrayRef<Operation *> views);
  void storeFor(OpOperand &use);
  void storeIfReread(Operation *op, Value operand);
  void decide(Operation *op);
  void roundHalves();
  void formKernel(Operation *root);
  void repeatGenerators();

  bool isInlined(Value value) {
    Operation *op = value.getDefiningOp();
    return isFusible(op) && !stored.contains(op);
  }
  Expression getExpression(Value value);

  Block &body;
  rt::Device device;
  /// The ops whose results get a kernel and a buffer.
  DenseSet<Operation *> stored;
  /// The ops whose results more than one kernel would need.
  DenseSet<Operation *> forks;
  DenseMap<Value, Expression> expressions;
  DenseSet<Value> returned;
};
} // namespace

/// Gives each use a view of its own, so that one use's layout binds no other.
/// Library calls likewise get their own copy of an op that only moves data, so
/// that kernels can go on reading its sources.
void Fuser::unshare() {
  Operation *op = body.getTerminator();
  while ((op = op->getPrevNode())) {
    if (!isFusible(op) || !onlyMoves(op))
      continue;
    Value value = op->getResult(0);
    if (isView(op) || isa<ConstantOp>(op)) {
      for (OpOperand &use : llvm::make_early_inc_range(value.getUses()))
        if (!value.hasOneUse())
          use.set(OpBuilder(use.getOwner()).clone(*op)->getResult(0));
      continue;
    }
    auto isForLibrary = [](OpOperand &use) {
      return !goesInKernel(use.getOwner());
    };
    if (llvm::any_of(value.getUses(), isForLibrary) &&
        !llvm::all_of(value.getUses(), isForLibrary)) {
      OpBuilder builder(op->getContext());
      builder.setInsertionPointAfter(op);
      value.replaceUsesWithIf(builder.clone(*op)->getResult(0), isForLibrary);
    }
  }
}

/// Whether two values are the same views of one tensor.
static bool areSameViews(Value a, Value b) {
  Operation *x = a.getDefiningOp(), *y = b.getDefiningOp();
  return a == b || (isView(x) && isView(y) && x->getName() == y->getName() &&
                    a.getType() == b.getType() &&
                    x->getAttrDictionary() == y->getAttrDictionary() &&
                    areSameViews(x->getOperand(0), y->getOperand(0)));
}

/// Neighbouring library calls that need the same copy, such as the windows from
/// which queries, keys and values are projected, get just one.
void Fuser::reshare() {
  constexpr int64_t kMostCalls = 2;
  Operation *last = nullptr;
  int64_t calls = 0;
  for (Operation &op : body) {
    calls += isa<LibraryOpInterface>(op);
    if (!isa<TransposeOp>(op) || !stored.contains(&op) ||
        returned.contains(op.getResult(0)))
      continue;
    if (last && calls <= kMostCalls &&
        areSameViews(last->getResult(0), op.getResult(0))) {
      op.replaceAllUsesWith(last);
      stored.erase(&op);
    } else {
      last = &op;
    }
    calls = 0;
  }
  eraseUnused(body);
  forks.clear();
  findForks();
}

/// An op all of whose uses lead into one later fork or root is no fork itself,
/// however its paths branch on the way there.
void Fuser::findForks() {
  DenseMap<Operation *, Operation *> owners;
  for (Operation &op : llvm::reverse(body)) {
    owners[&op] = &op;
    if (!isFusible(&op) || op.use_empty())
      continue;
    Operation *owner = owners.lookup(*op.user_begin());
    if (llvm::all_of(op.getUsers(), [&](Operation *user) {
          return owners.lookup(user) == owner;
        }))
      owners[&op] = owner;
    else
      forks.insert(&op);
  }
}

/// If all that is needed of a tensor much later is some slices, such as the
/// last frames that a causal layer carries on, those are stored and the rest
/// can go.
void Fuser::storeRemnants() {
  constexpr int64_t kLeastCalls = 8, kLeastShare = 512;
  int64_t leastBytes = 1 << 14;
  for (Operation &op : body)
    if (isa<LibraryOpInterface>(op))
      leastBytes = std::max(leastBytes, bytesOf(op.getResult(0)) / kLeastShare);
  // Time counts library calls. It has no entry for what depends on none.
  DenseMap<Operation *, int64_t> times;
  int64_t now = 0;
  for (Operation &op : body)
    if (isa<LibraryOpInterface>(op) ||
        llvm::any_of(op.getOperands(), [&](Value operand) {
          return times.contains(operand.getDefiningOp());
        }))
      times[&op] = now += isa<LibraryOpInterface>(op);

  for (Operation *op : llvm::to_vector(llvm::make_pointer_range(body))) {
    if (!times.contains(op) || op->getNumResults() != 1 ||
        bytesOf(op->getResult(0)) < leastBytes)
      continue;
    auto isLate = [&](Operation *user) {
      return times.at(user) > times.at(op) + kLeastCalls;
    };
    SmallVector<Operation *> remnants;
    int64_t needed = 0;
    for (Operation *user : op->getUsers())
      if (isLate(user) ||
          (isa<SliceOp>(user) && llvm::any_of(user->getUsers(), isLate))) {
        remnants.push_back(user);
        needed += sizeOf((isa<SliceOp>(user) ? user : op)->getResult(0));
      }
    if (4 * needed > 3 * sizeOf(op->getResult(0)))
      continue;
    for (Operation *remnant : remnants) {
      remnant->moveAfter(op);
      stored.insert(remnant);
    }
  }
}

/// Whether `use` can read the packed `buffer` through `views`, the last first.
bool Fuser::accepts(OpOperand &use, Value buffer, ArrayRef<Operation *> views) {
  std::optional<Layout> layout = getLayoutThrough(views, shapeOf(buffer));
  if (!layout)
    return false;
  if (auto step = dyn_cast<StepOpInterface>(use.getOwner()))
    return step.acceptsStrides(use.getOperandNumber(), layout->strides, device);
  // A result is the whole of a buffer that the program writes, and no other is.
  Operation *producer = buffer.getDefiningOp();
  return producer && !isa<WeightOp>(producer) &&
         llvm::all_of(views, llvm::IsaPred<ReshapeOp>) &&
         returned.insert(buffer).second;
}

/// Stores what a library call or the return reads: the earliest value on the
/// chain of views to `use` from which the rest can be a matter of strides.
void Fuser::storeFor(OpOperand &use) {
  SmallVector<Operation *> views;
  Value buffer = use.get();
  while (isView(buffer.getDefiningOp())) {
    views.push_back(buffer.getDefiningOp());
    buffer = views.back()->getOperand(0);
  }
  // A padding that is sliced off again is there to align the rows.
  bool isShared = !isInlined(buffer) ||
                  forks.contains(buffer.getDefiningOp()) ||
                  isSlicedOff(buffer, use.get());
  while (true) {
    bool storesTooMuch =
        !isShared && llvm::any_of(views, llvm::IsaPred<SliceOp>);
    if (!storesTooMuch && accepts(use, buffer, views)) {
      if (isFusible(buffer.getDefiningOp()))
        stored.insert(buffer.getDefiningOp());
      return;
    }
    if (views.empty())
      break;
    buffer = views.pop_back_val()->getResult(0);
  }
  // A reshape to the same shape stands for a copy.
  OpBuilder builder(use.getOwner());
  auto copy =
      ReshapeOp::create(builder, buffer.getLoc(), buffer.getType(), buffer);
  use.set(copy);
  stored.insert(copy);
}

Expression Fuser::getExpression(Value value) {
  constexpr int64_t kPerPower = 5;
  if (!isInlined(value)) {
    Expression leaf;
    leaf.leaves.insert(value);
    return leaf;
  }
  if (auto known = expressions.find(value); known != expressions.end())
    return known->second;
  Operation *op = value.getDefiningOp();
  Expression expression;
  expression.size = 1;
  expression.arithmetic = !onlyMoves(op) && !isa<CastOp, IotaOp>(op);
  expression.scatters = isa<BroadcastOp, TransposeOp>(op);
  if (auto map = dyn_cast<MapOp>(op); map && map.getFunction() == Function::Pow)
    expression.arithmetic = kPerPower;
  if (isa<PoolOp>(op))
    expression.arithmetic = expression.size = countTaps(op);
  for (Value operand :
       llvm::SmallSetVector<Value, 4>(op->operand_begin(), op->operand_end())) {
    Expression inner = getExpression(operand);
    expression.leaves.set_union(inner.leaves);
    expression.scatters |= inner.scatters;
    expression.size += inner.size * countTaps(op);
    // What is the same along a row is computed once for each vector of it.
    if (!isa<MapOp>(op) || !isPerRow(operand, value) ||
        sizeOf(operand) == sizeOf(value))
      expression.arithmetic += inner.arithmetic * countTaps(op);
  }
  return expressions[value] = expression;
}

/// Stores `operand` if `op` would otherwise compute its elements many times.
void Fuser::storeIfReread(Operation *op, Value operand) {
  constexpr int64_t kLeastRereads = 2, kTableRereads = 256, kCheapPerRow = 4,
                    kIntricate = 8;
  Value result = op->getResult(0);
  if (!isInlined(operand) || isa<ConcatOp, PadOp>(op) ||
      sizeOf(result) * countTaps(op) < kLeastRereads * sizeOf(operand))
    return;
  Expression expression = getExpression(operand);
  // A table that is pieced together takes much index arithmetic to read.
  bool isTable = sizeOf(result) >=
                 (expression.size > kIntricate ? kIntricate : kTableRereads) *
                     sizeOf(operand);
  if (isPerRow(operand, result)
          ? expression.arithmetic > kCheapPerRow
          : expression.arithmetic > (isShift(operand) ? 1 : 0) ||
                (isTable && expression.scatters)) {
    // Each reader has its own reshape of a table that many share.
    if (auto reshape = operand.getDefiningOp<ReshapeOp>();
        reshape &&
        (expression.arithmetic > kCheapPerRow ||
         expression.size > kIntricate) &&
        isInlined(reshape.getInput()) &&
        forks.contains(reshape.getInput().getDefiningOp())) {
      expressions.erase(operand);
      operand = reshape.getInput();
    }
    // A half type is widened as cheaply when it is read.
    auto cast = operand.getDefiningOp<CastOp>();
    if (cast && isHalf(elementOf(cast.getInput())) &&
        isInlined(cast.getInput())) {
      expressions.erase(operand);
      operand = cast.getInput();
    }
    stored.insert(operand.getDefiningOp());
  }
}

void Fuser::decide(Operation *op) {
  constexpr int64_t kMaxSize = 160, kMaxLeaves = 64, kMaxRepeatedArithmetic = 8;
  constexpr int64_t kLargestTable = 1 << 16;
  if (isa<ReduceOp, AssertOp>(op)) {
    stored.insert(op);
    return;
  }
  // A small broadcast is part of a table, which its reader stores as a whole.
  if (!isa<BroadcastOp>(op) || sizeOf(op->getResult(0)) > kLargestTable)
    for (Value operand : op->getOperands())
      storeIfReread(op, operand);
  if (stored.contains(op))
    return;

  Value value = op->getResult(0);
  Expression expression = getExpression(value);
  if (expression.size > kMaxSize ||
      std::ssize(expression.leaves) > kMaxLeaves) {
    stored.insert(op);
    return;
  }
  if (!forks.contains(op) || expression.arithmetic == 0)
    return;
  // Each reader may as well compute the value, if that reads little more.
  int64_t bytes = 0;
  for (Value leaf : expression.leaves)
    bytes += bytesOf(leaf);
  if (4 * bytes > 5 * bytesOf(value) ||
      expression.arithmetic > kMaxRepeatedArithmetic)
    stored.insert(op);
}

/// Kernels keep half types in f32. A value is rounded as if it were stored
/// where that shows: if several kernels compute it, or it would not equal its
/// own stored maximum; and on the way to a comparison or the like.
void Fuser::roundHalves() {
  DenseSet<Operation *> decisive;
  for (Operation &op : llvm::reverse(body))
    if (isDiscontinuous(&op) || decisive.contains(&op))
      for (Value operand : op.getOperands())
        if (isInlined(operand))
          decisive.insert(operand.getDefiningOp());

  for (Operation &op : body) {
    bool shows =
        forks.contains(&op) || (decisive.contains(&op) && !onlyMoves(&op));
    if (!shows || stored.contains(&op) || isa<CastOp>(op))
      continue;
    Value value = op.getResult(0);
    if (!isHalf(elementOf(value)) || getExpression(value).arithmetic == 0)
      continue;
    OpBuilder builder(op.getNextNode());
    GraphBuilder b(builder, op.getLoc());
    Value wide = b.cast(value, builder.getF32Type());
    value.replaceAllUsesExcept(b.cast(wide, elementOf(value)),
                               wide.getDefiningOp());
  }
}

void Fuser::formKernel(Operation *root) {
  SetVector<Operation *> members;
  SetVector<Value> inputs;
  members.insert(root);
  for (size_t i = 0; i < members.size(); ++i)
    for (Value operand : members[i]->getOperands()) {
      if (isFusible(operand.getDefiningOp()))
        members.insert(operand.getDefiningOp());
      else
        inputs.insert(operand);
    }
  SmallVector<Operation *> ordered = members.takeVector();
  computeTopologicalSorting(ordered);

  OpBuilder builder(root);
  Value result = root->getResult(0);
  auto kernel = KernelOp::create(builder, root->getLoc(), result.getType(),
                                 inputs.getArrayRef(), Value(), ValueRange(),
                                 nullptr, nullptr);
  Block *block = builder.createBlock(&kernel.getBodyRegion());
  IRMapping mapping;
  for (Value input : inputs)
    mapping.map(input, block->addArgument(input.getType(), input.getLoc()));
  for (Operation *member : ordered)
    builder.clone(*member, mapping);
  YieldOp::create(builder, root->getLoc(), mapping.lookup(result));
  IRRewriter rewriter(builder);
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, kernel);
  rewriter.replaceOp(root, kernel);
}

/// A tensor that is made from almost nothing, such as a mask, is made again for
/// each library call, so that it does not stay alive between them.
void Fuser::repeatGenerators() {
  constexpr int64_t kLeastGrowth = 64;
  for (KernelOp kernel : llvm::to_vector(body.getOps<KernelOp>())) {
    int64_t bytes = 0;
    for (Value input : kernel.getInputs())
      bytes += bytesOf(input);
    if (bytes * kLeastGrowth > bytesOf(kernel))
      continue;
    for (OpOperand &use : llvm::make_early_inc_range(kernel->getUses())) {
      Operation *reader = use.getOwner();
      if (isa<SliceOp>(reader))
        reader = *reader->user_begin();
      if (isa<AttentionOp>(reader) && !kernel->hasOneUse())
        use.set(OpBuilder(use.getOwner()).clone(*kernel)->getResult(0));
    }
  }
}

namespace {
struct Fuse : autochunk::impl::FusePassBase<Fuse> {
  void runOnOperation() override {
    Block *body = getMainBody(getOperation());
    if (!body)
      return signalPassFailure();
    if (getPhase(getOperation()) >= Phase::Fused)
      return markAllAnalysesPreserved();
    if (failed(verifyPhase(getOperation(), Phase::Simplified)))
      return signalPassFailure();
    eraseUnused(*body);
    Fuser(*body, Target::of(getOperation()).device).run();
    setPhase(getOperation(), Phase::Fused);
  }
};
} // namespace
