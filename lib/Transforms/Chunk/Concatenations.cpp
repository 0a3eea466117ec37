#include "Concatenations.h"

#include "autochunk/Analysis/Buffers.h"
#include "autochunk/Analysis/CostModel.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// The concatenation that `kernel` ends in, if it does all of that dimension.
static ConcatOp getConcat(KernelOp kernel) {
  auto concat = kernel.getRoot().getDefiningOp<ConcatOp>();
  return concat && sizeOf(kernel) > 0 &&
                 shapeOf(kernel)[concat.getDim()] ==
                     shapeOf(concat)[concat.getDim()]
             ? concat
             : ConcatOp();
}

static void findParts(Value value, uint64_t dim, SmallVector<Value> &parts) {
  if (auto concat = value.getDefiningOp<ConcatOp>();
      concat && concat.getDim() == dim)
    for (Value input : concat.getInputs())
      findParts(input, dim, parts);
  else if (sizeOf(value) > 0)
    parts.push_back(value);
}

/// A copy of `kernel` that computes only `part`, a value of its body.
static KernelOp computeAlone(KernelOp kernel, Value part, const Shape &shape) {
  OpBuilder builder(kernel);
  IRMapping mapping;
  auto alone = cast<KernelOp>(builder.clone(*kernel, mapping));
  Block &body = *alone.getBody();
  body.getTerminator()->setOperand(0, mapping.lookup(part));
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body)))
    if (op.use_empty() && !isa<YieldOp>(op))
      op.erase();

  auto origins = llvm::to_vector(
      alone.getOrigins().value_or(builder.getArrayAttr({})).getValue());
  for (unsigned input = body.getNumArguments(); input-- > 0;) {
    if (!body.getArgument(input).use_empty())
      continue;
    body.eraseArgument(input);
    alone.getInputsMutable().erase(input);
    if (!origins.empty())
      origins.erase(origins.begin() + 1 + input);
  }
  alone.getResult().setType(typeOf(kernel).clone(shape));
  if (alone.getExtents()) {
    alone.setExtents(ArrayRef<int64_t>(shape));
    alone.setOriginsAttr(builder.getArrayAttr(origins));
  }
  return alone;
}

static Shape shift(ArrayRef<int64_t> at, ArrayRef<int64_t> by,
                   int64_t times = 1) {
  Shape result(at);
  for (auto [coordinate, distance] : llvm::zip(result, by))
    coordinate += times * distance;
  return result;
}

/// Whether two tensors are the same slice of a third, in every iteration.
static bool areSameSlices(Value a, Value b) {
  auto x = a.getDefiningOp<tensor::ExtractSliceOp>(),
       y = b.getDefiningOp<tensor::ExtractSliceOp>();
  if (!x || !y || x.getSource() != y.getSource() || a.getType() != b.getType())
    return false;
  return llvm::all_of_zip(x.getMixedOffsets(), y.getMixedOffsets(),
                          [](OpFoldResult first, OpFoldResult second) {
                            LoopOffset difference = *LoopOffset::of(first);
                            difference.add(*LoopOffset::of(second), -1);
                            return difference.constant == 0 &&
                                   difference.factors.empty();
                          });
}

namespace {
/// A tensor, and where it begins.
struct Placed {
  bool overlaps(const Placed &other) const {
    return llvm::all_of(llvm::seq(at.size()), [&](size_t dim) {
      return at[dim] < other.at[dim] + other.shape[dim] &&
             other.at[dim] < at[dim] + shape[dim];
    });
  }

  /// Null for a part that only its concatenation computes.
  Value tensor;
  Shape at, shape;
  /// Unless the step that gives the tensor can write it there: the kernel that
  /// would have, and the value in its body.
  KernelOp concat = {};
  Value computed = {};
};

struct Canvas {
  /// What steps write, and the concatenations that are thereby made.
  SmallVector<Placed> parts, joined;
};

class Joiner {
public:
  Joiner(Block &block, const Target &target) : block(block), target(target) {}

  /// Returns the seconds saved.
  double run();

private:
  /// The number of a canvas, and a position in it.
  using Place = std::pair<size_t, Shape>;

  Value getFirstOfSame(Value tensor);
  Placed findSource(Placed part);
  bool extend(KernelOp kernel);
  bool isClear(Placed part, const Place &origin) const;
  void add(KernelOp kernel, ArrayRef<Placed> parts, const Place &origin);
  bool canLieWith(const Placed &part, ArrayRef<int64_t> strides) const;
  double estimateSaving(const Canvas &canvas) const;
  double realize(Canvas &canvas);

  Block &block;
  const Target &target;
  /// How many library calls come before each op.
  DenseMap<Operation *, int64_t> times;
  /// Those that have been seen of each tensor.
  DenseMap<Value, SmallVector<Value, 1>> slices;
  std::vector<Canvas> canvases;
  /// The latest of each part and concatenation.
  DenseMap<Value, Place> places;
};
} // namespace

Value Joiner::getFirstOfSame(Value tensor) {
  auto slice = tensor.getDefiningOp<tensor::ExtractSliceOp>();
  if (!slice)
    return tensor;
  auto &seen = slices[slice.getSource()];
  auto *same = llvm::find_if(seen, std::bind_front(areSameSlices, tensor));
  return same != seen.end() ? *same : seen.emplace_back(tensor);
}

bool Joiner::canLieWith(const Placed &part, ArrayRef<int64_t> strides) const {
  return part.concat ||
         (part.tensor.getDefiningOp<StepOpInterface>().writesStrides(strides) &&
          canBeReadWith(part.tensor, strides, target));
}

/// The step's result of which `part` is all or a slice, if that lies in a
/// canvas or could. One that was made long before would keep the canvas
/// waiting.
Placed Joiner::findSource(Placed part) {
  constexpr int64_t kMostCalls = 16;
  auto argument = dyn_cast<BlockArgument>(part.computed);
  Value input =
      argument ? part.concat.getInputs()[argument.getArgNumber()] : Value();
  if (!input || shapeOf(input) != ArrayRef(part.shape))
    return part;
  part.tensor = getFirstOfSame(input);
  Placed source{input, part.at, {}};
  for (tensor::ExtractSliceOp slice;
       (slice = source.tensor.getDefiningOp<tensor::ExtractSliceOp>()) &&
       slice.getOffsets().empty();
       source.tensor = slice.getSource())
    source.at = shift(source.at, slice.getStaticOffsets(), -1);
  source.shape = Shape(shapeOf(source.tensor));
  if (places.contains(source.tensor))
    return source;

  Operation *step = source.tensor.getDefiningOp();
  Shape wider = source.shape;
  uint64_t dim = getConcat(part.concat).getDim();
  wider[dim] += shapeOf(part.concat)[dim] - part.shape[dim];
  return isa_and_nonnull<LibraryOpInterface, KernelOp>(step) &&
                 step->getBlock() == &block &&
                 times[part.concat] - times[step] <= kMostCalls &&
                 canLieWith(source, Layout::packed(wider).strides)
             ? source
             : part;
}

/// As the kernel itself would write them.
static SmallVector<Placed> listParts(KernelOp kernel) {
  uint64_t dim = getConcat(kernel).getDim();
  SmallVector<Value> values;
  findParts(kernel.getRoot(), dim, values);
  SmallVector<Placed> parts;
  Placed part{{}, Shape(rankOf(kernel), 0), Shape(shapeOf(kernel)), kernel};
  for (Value value : values) {
    part.computed = value;
    part.shape[dim] = shapeOf(value)[dim];
    parts.push_back(part);
    part.at[dim] += part.shape[dim];
  }
  return parts;
}

/// Adds a concatenation to the canvas that has some of its parts, if they lie
/// as it needs them and there is room for the rest.
bool Joiner::extend(KernelOp kernel) {
  std::optional<Place> place;
  SmallVector<Placed> missing;
  for (const Placed &part : listParts(kernel)) {
    Placed source = findSource(part);
    auto found = places.find(source.tensor);
    if (found == places.end()) {
      missing.push_back(part);
      continue;
    }
    auto &[canvas, at] = found->second;
    Place implied(canvas, shift(at, source.at, -1));
    if (place.value_or(implied) != implied)
      return false;
    place = implied;
  }
  auto isFree = [&](const Placed &part) { return isClear(part, *place); };
  if (!place || !llvm::all_of(missing, isFree))
    return false;
  add(kernel, missing, *place);
  return true;
}

bool Joiner::isClear(Placed part, const Place &origin) const {
  part.at = shift(part.at, origin.second);
  return llvm::none_of(canvases[origin.first].parts,
                       std::bind_front(&Placed::overlaps, &part));
}

/// A source that has a place already, or would take another part's, is copied.
void Joiner::add(KernelOp kernel, ArrayRef<Placed> parts, const Place &origin) {
  auto &[number, at] = origin;
  for (const Placed &part : parts) {
    Placed source = findSource(part);
    auto isInTheWay = [&](const Placed &other) {
      return &other != &part && other.overlaps(source);
    };
    if (!source.concat &&
        (places.contains(source.tensor) || !isClear(source, origin) ||
         llvm::any_of(parts, isInTheWay)))
      source = part;
    source.at = shift(source.at, at);
    if (source.tensor)
      places[source.tensor] = {number, source.at};
    canvases[number].parts.push_back(source);
  }
  places[kernel] = origin;
  canvases[number].joined.push_back({kernel, at, Shape(shapeOf(kernel))});
}

/// A part that has no step yet gets one, which takes its share of the time.
double Joiner::estimateSaving(const Canvas &canvas) const {
  int64_t width = byteWidth(elementOf(canvas.joined.front().tensor));
  auto copy = [&](const Placed &placed) {
    return CostModel::getCopySeconds(llvm::product_of(placed.shape) * width,
                                     target);
  };
  double seconds = 0;
  for (const Placed &concat : canvas.joined)
    seconds += copy(concat);
  for (const Placed &part : canvas.parts)
    seconds -= part.concat ? copy(part) : 0;
  return seconds;
}

double Joiner::realize(Canvas &canvas) {
  Shape begin = canvas.parts.front().at, end = begin;
  for (const Placed &part : canvas.parts)
    for (size_t dim = 0; dim < begin.size(); ++dim) {
      begin[dim] = std::min(begin[dim], part.at[dim]);
      end[dim] = std::max(end[dim], part.at[dim] + part.shape[dim]);
    }
  Shape shape = shift(end, begin, -1), strides = Layout::packed(shape).strides;
  double saving = estimateSaving(canvas);
  if (saving <= 0 ||
      !llvm::all_of(
          canvas.parts,
          [&](const Placed &part) { return canLieWith(part, strides); }) ||
      !llvm::all_of(canvas.joined, [&](const Placed &concat) {
        return concat.shape == shape ||
               canBeReadWith(concat.tensor, strides, target);
      }))
    return 0;

  SmallVector<Placed> all = canvas.joined;
  for (Placed part : canvas.parts) {
    if (part.concat)
      part.tensor = computeAlone(part.concat, part.computed, part.shape);
    all.push_back(part);
  }
  llvm::sort(all, [](const Placed &a, const Placed &b) {
    return a.tensor.getDefiningOp()->isBeforeInBlock(b.tensor.getDefiningOp());
  });

  OpBuilder builder(all.front().tensor.getDefiningOp());
  Value last = canvas.joined.back().tensor;
  Value whole =
      tensor::EmptyOp::create(builder, last.getLoc(), shape, elementOf(last));
  auto spell = [&](ArrayRef<int64_t> numbers) {
    return getAsIndexOpFoldResult(builder.getContext(), numbers);
  };
  for (Placed &placed : all) {
    Operation *op = placed.tensor.getDefiningOp();
    builder.setInsertionPointAfter(op);
    auto offsets = spell(shift(placed.at, begin, -1)),
         sizes = spell(placed.shape), steps = spell(Shape(shape.size(), 1));
    if (!llvm::is_contained(
            llvm::map_range(canvas.joined, std::mem_fn(&Placed::tensor)),
            placed.tensor)) {
      whole = tensor::InsertSliceOp::create(
          builder, op->getLoc(), placed.tensor, whole, offsets, sizes, steps);
      continue;
    }
    placed.tensor.replaceAllUsesWith(
        placed.shape == shape
            ? whole
            : tensor::ExtractSliceOp::create(builder, op->getLoc(), whole,
                                             offsets, sizes, steps)
                  .getResult());
  }
  for (const Placed &concat : canvas.joined)
    concat.tensor.getDefiningOp()->erase();
  return saving;
}

double Joiner::run() {
  int64_t calls = 0;
  for (Operation &op : block) {
    op.walk([&](LibraryOpInterface) { ++calls; });
    times[&op] = calls;
    // One that goes into a loop's result is written there already.
    auto kernel = dyn_cast<KernelOp>(op);
    if (!kernel || !getConcat(kernel) ||
        llvm::any_of(op.getUsers(),
                     llvm::IsaPred<tensor::InsertSliceOp, scf::ForOp>) ||
        extend(kernel))
      continue;
    canvases.emplace_back();
    add(kernel, listParts(kernel),
        {canvases.size() - 1, Shape(rankOf(kernel), 0)});
  }
  double seconds = 0;
  for (Canvas &canvas : canvases)
    seconds += realize(canvas);
  return seconds;
}

bool autochunk::hasConcatenations(Block &body) {
  return !isTrainingStep(body) &&
         llvm::any_of(body.getOps<KernelOp>(), [](KernelOp kernel) -> bool {
           return getConcat(kernel);
         });
}

double autochunk::joinInPlace(Block &body, const Target &target) {
  double seconds = Joiner(body, target).run();
  for (scf::ForOp loop : body.getOps<scf::ForOp>())
    seconds +=
        static_cast<double>(getLoopRange(loop.getInductionVar()).size()) *
        joinInPlace(*loop.getBody(), target);
  return seconds;
}
