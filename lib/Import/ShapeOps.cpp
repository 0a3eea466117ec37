//===- ShapeOps.cpp - Constants, data movement and control flow -----------===//

#include "Node.h"

#include <cmath>

using namespace llvm;

namespace autochunk::importer {
namespace {

//===----------------------------------------------------------------------===//
// Sources
//===----------------------------------------------------------------------===//

/// Reads `index` as Python reads the bound of a slice.
int64_t clampBound(int64_t index, int64_t size, int64_t low, int64_t high) {
  return std::min(std::max(index < 0 ? index + size : index, low), high);
}

Tensor constant(Node &node) {
  for (StringRef name :
       {"value", "value_int", "value_ints", "value_float", "value_floats"})
    if (Tensor value = node.findTensor(name))
      return value;
  unsupported("constant that is sparse, a string or missing");
}

Tensor constantOfShape(Node &node) {
  Tensor value = node.findTensor("value");
  value = value ? value.reshape({}) : node.graph().scalar(DType::F32, 0);
  return value.broadcast(node.input(0).toInts());
}

Tensor shapeOf(Node &node) {
  Tensor x = node.input(0);
  int64_t rank = x.rank();
  int64_t start = clampBound(node.getInt("start", 0), rank, 0, rank);
  int64_t end = clampBound(node.getInt("end", rank), rank, start, rank);
  return node.graph().list(x.shape().slice(start, end - start));
}

Tensor rangeOf(Node &node) {
  Tensor start = node.input(0), delta = node.input(2);
  node.ignore("stash_type");
  Number first = start.toNumber(), limit = node.input(1).toNumber();
  Number count = std::ceil(static_cast<double>(limit - first) /
                           static_cast<double>(delta.toNumber()));
  require(std::isfinite(count) && count < 0x1p62, "the range has no end");
  Tensor index = node.graph()
                     .iota(static_cast<int64_t>(std::max<Number>(count, 0)))
                     .cast(start.widen().type());
  if (!delta.isConstant(1))
    index = index * delta.widen();
  return (first == 0 ? index : index + start.widen()).cast(start.type());
}

Tensor eyeLike(Node &node) {
  Tensor x = node.input(0).withRank(2);
  return equal(x.positions(1) - x.positions(0), node.getInt("k", 0))
      .cast(node.findType("dtype").value_or(x.type()));
}

Tensor trilu(Node &node) {
  Tensor x = node.input(0), k = node.optional(1);
  Tensor diagonal = x.positions(-1) - x.positions(-2);
  k = k ? k : diagonal.scalar(0);
  return select(node.getFlag("upper", true) ? diagonal >= k : diagonal <= k, x,
                0);
}

Tensor oneHot(Node &node) {
  int64_t axis = node.getInt("axis", -1), depth = node.input(1).toInt();
  Tensor index = node.input(0).cast(DType::I64).unsqueeze(axis);
  Tensor classes = node.graph().iota(depth).along(axis, index.rank());
  Tensor values = node.input(2).withRank(1);
  return select(equal(select(index < 0, index + depth, index), classes),
                values.at(0, 1), values.at(0, 0));
}

Tensors dropout(Node &node) {
  Tensor x = node.input(0), ratio = node.optional(1);
  Tensor training = node.optional(2);
  node.ignore("ratio");
  node.ignore("seed");
  if (training && training.toInt() && (!ratio || ratio.toNumber() != 0))
    unsupported("random dropout in training mode");
  DType maskType = node.opset() < 10 ? x.type() : DType::Bool;
  return {x, node.graph().scalar(maskType, 1).broadcast(x.shape())};
}

//===----------------------------------------------------------------------===//
// Views and copies
//===----------------------------------------------------------------------===//

Tensor reshape(Node &node) {
  Tensor x = node.input(0);
  Shape shape = node.getInts("shape", 1);
  bool allowZero = node.getFlag("allowzero");
  for (auto [axis, size] : enumerate(shape))
    if (size == 0 && !allowZero)
      size = x.dim(static_cast<int64_t>(axis));
  return x.reshape(shape);
}

Tensor flatten(Node &node) {
  Tensor x = node.input(0);
  int64_t axis = node.getInt("axis", 1);
  axis = axis == x.rank() ? axis : x.axis(axis);
  return x.merge(axis, x.rank()).merge(0, axis);
}

Tensor squeeze(Node &node) {
  Tensor x = node.input(0);
  if (std::optional<Shape> axes = node.findInts("axes", 1))
    return x.squeeze(*axes);
  Shape shape(x.shape());
  erase(shape, 1);
  return x.reshape(shape);
}

Tensor transpose(Node &node) {
  Tensor x = node.input(0);
  return x.transpose(
      node.findInts("perm").value_or(to_vector(reverse(range(0, x.rank())))));
}

Tensor expand(Node &node) {
  Tensor x = node.input(0);
  return x.broadcast(broadcastShapes(x.shape(), node.input(1).toInts()));
}

Tensor tile(Node &node) {
  Tensor x = node.input(0);
  Shape repeats = node.input(1).toInts();
  require(std::ssize(repeats) == x.rank(), "the repeats {0} do not fit {1}",
          describe(repeats), x);
  for (int64_t axis : range(0, x.rank()))
    if (repeats[axis] != 1)
      x = x.repeat(axis, repeats[axis]).merge(axis, axis + 2);
  return x;
}

Tensors split(Node &node) {
  Tensor x = node.input(0);
  int64_t axis = node.getInt("axis", 0), total = x.dim(axis);
  auto count = static_cast<int64_t>(node.numOutputs());
  require(count > 0 && node.getInt("num_outputs", count) == count,
          "num_outputs is not the number of outputs");
  Shape even(count, divideCeilSigned(total, count));
  even.back() = total - ((count - 1) * even.front());
  Tensors parts;
  int64_t start = 0;
  for (int64_t size : node.findInts("split", 1).value_or(even)) {
    parts.push_back(x.slice(axis, start, size));
    start += size;
  }
  require(start == total, "the parts do not add up to {0}", total);
  return parts;
}

Tensor slice(Node &node) {
  Tensor x = node.input(0);
  Shape starts = node.getInts("starts", 1), ends = node.getInts("ends", 2);
  Shape axes = node.findInts("axes", 3).value_or(range(0, std::ssize(starts)));
  Shape steps = node.findInts("steps", 4).value_or(Shape(starts.size(), 1));
  require(all_equal({starts.size(), ends.size(), axes.size(), steps.size()}),
          "starts, ends, axes and steps differ in length");
  for (auto [start, end, axis, step] : zip(starts, ends, axes, steps)) {
    require(step != 0, "a step is zero");
    int64_t size = x.dim(axis), last = step > 0 ? size : size - 1;
    start = clampBound(start, size, 0, last);
    end = clampBound(end, size, step > 0 ? 0 : -1, last);
    int64_t count = std::max<int64_t>(divideCeilSigned(end - start, step), 0);
    x = x.slice(axis, count ? start : 0, count, count > 1 ? step : 1);
  }
  return x;
}

Tensor pad(Node &node) {
  Tensor x = node.input(0), value = node.optional(2);
  Shape pads = node.getInts("pads", 1);
  Shape axes = node.findInts("axes", 3).value_or(range(0, x.rank()));
  require(pads.size() == 2 * axes.size(), "the pads {0} do not fit {1} axes",
          describe(pads), axes.size());
  StringRef mode =
      node.getChoice("mode", {"constant", "reflect", "edge", "wrap"});
  value = value ? value.reshape({}) : x.scalar(node.getFloat("value", 0));
  for (auto [axis, before, after] :
       zip(axes, pads, Ints(pads).drop_front(axes.size()))) {
    if (mode == "constant") {
      x = x.pad(axis, before, after, value);
      continue;
    }
    // What is cropped is gone before the rest is repeated.
    int64_t low = std::max<int64_t>(before, 0),
            high = std::max<int64_t>(after, 0);
    int64_t size = addSizes({x.dim(axis), before - low, after - high});
    require(size > 0 || (size == 0 && std::max(low, high) == 0),
            "the pads {0} leave nothing to repeat", describe(pads));
    x = x.slice(axis, low - before, size);
    if (std::max(low, high) == 0)
      continue;
    if (mode == "edge") {
      x = x.pad(PadMode::Replicate, axis, low, high, Tensor());
    } else if (mode == "reflect" && std::max(low, high) < size) {
      x = x.pad(PadMode::Reflect, axis, low, high, Tensor());
    } else if (mode == "wrap" && std::max(low, high) <= size) {
      x = concatenate(
          {x.slice(axis, size - low, low), x, x.slice(axis, 0, high)}, axis);
    } else {
      Tensor index = node.graph().iota(addSizes({low, size, high})) - low;
      x = x.take(axis, mode == "wrap" ? map(Function::Mod, index, size)
                                      : reflect(index, 0, size - 1));
    }
  }
  return x;
}

int64_t getBlockSize(Node &node) {
  int64_t block = node.getInt("blocksize");
  require(block > 0 && isInt<32>(block), "the block size is {0}", block);
  return block;
}

Tensor depthToSpace(Node &node) {
  Tensor x = node.input(0).withRank(4);
  int64_t block = getBlockSize(node);
  // Either way, into [batch, channel, row, i, column, j].
  x = node.getChoice("mode", {"DCR", "CRD"}) == "DCR"
          ? x.split(1, {block, block, -1}).transpose({0, 3, 4, 1, 5, 2})
          : x.split(1, {-1, block, block}).transpose({0, 1, 4, 2, 5, 3});
  return x.merge(4, 6).merge(2, 4);
}

Tensor spaceToDepth(Node &node) {
  Tensor x = node.input(0).withRank(4);
  int64_t block = getBlockSize(node);
  x = x.split(3, {-1, block}).split(2, {-1, block});
  x = node.getChoice("mode", {"DCR", "CRD"}) == "DCR"
          ? x.transpose({0, 3, 5, 1, 2, 4})
          : x.transpose({0, 1, 3, 5, 2, 4});
  return x.merge(1, 4);
}

//===----------------------------------------------------------------------===//
// Indexing
//===----------------------------------------------------------------------===//

Tensor gatherND(Node &node) {
  Tensor x = node.input(0), tuples = node.input(1);
  int64_t batch = node.getInt("batch_dims", 0), depth = tuples.dim(-1);
  require(batch >= 0 && batch < tuples.rank() && batch + depth <= x.rank(),
          "the indices {0} do not fit {1}", tuples, x);
  Shape shape =
      join({tuples.shape().drop_back(), x.shape().drop_front(batch + depth)});
  int64_t rank = std::ssize(shape), outer = tuples.rank() - 1;
  Tensors indices;
  for (int64_t i : range(0, depth))
    indices.push_back(tuples.at(-1, i).along(0, rank));
  return x.gather(indices,
                  join({range(0, batch), Shape(depth, -1), range(outer, rank)}),
                  shape);
}

Combiner getCombiner(Node &node) {
  return StringSwitch<Combiner>(
             node.getChoice("reduction", {"none", "add", "mul", "max", "min"}))
      .Case("add", Combiner::Sum)
      .Case("mul", Combiner::Product)
      .Case("max", Combiner::Max)
      .Case("min", Combiner::Min)
      .Default(Combiner::Replace);
}

Tensor scatterElements(Node &node) {
  Tensor x = node.input(0), updates = node.input(2);
  Tensor indices = node.input(1).withRank(x.rank()).cast(DType::I64);
  int64_t axis = x.axis(node.getInt("axis", 0));
  indices.checkIndices(x.dim(axis));
  // Fill the other axes up with indices that are out of range, and so skipped.
  for (int64_t other : range(0, x.rank())) {
    int64_t missing = other == axis ? 0 : x.dim(other) - indices.dim(other);
    require(missing >= 0, "the indices {0} do not fit {1}", indices, x);
    indices = indices.pad(other, 0, missing, x.dim(axis));
    updates = updates.pad(other, 0, missing, 0);
  }
  return x.scatter(getCombiner(node), axis, indices, updates);
}

Tensor scatterND(Node &node) {
  Tensor x = node.input(0), tuples = node.input(1);
  int64_t depth = tuples.dim(-1);
  require(depth <= x.rank(), "the indices {0} do not fit {1}", tuples, x);
  Tensor rows = x.merge(0, depth);
  tuples = tuples.merge(0, tuples.rank() - 1);
  Tensor row = tuples.scalar(0);
  for (int64_t i : range(0, depth)) {
    Tensor index = tuples.at(1, i);
    index.checkIndices(x.dim(i));
    row = row * x.dim(i) + select(index < 0, index + x.dim(i), index);
  }
  row = row.along(0, rows.rank());
  Shape shape = join({tuples.dim(0), rows.shape().drop_front()});
  return rows
      .scatter(getCombiner(node), 0, row.broadcast(shape),
               node.input(2).reshape(shape))
      .reshape(x.shape());
}

Tensor tensorScatter(Node &node) {
  Tensor cache = node.input(0), update = node.input(1);
  int64_t axis = cache.axis(node.getInt("axis", -2));
  Tensor index = update.positions(axis);
  if (Tensor starts = node.optional(2))
    index = index + starts.along(0, update.rank());
  if (node.getChoice("mode", {"linear", "circular"}) == "circular")
    index = map(Function::Mod, index, cache.dim(axis));
  else
    index.checkIndices(cache.dim(axis));
  return cache.scatter(Combiner::Replace, axis, index.broadcast(update.shape()),
                       update);
}

Tensor reverseSequence(Node &node) {
  Tensor x = node.input(0);
  int64_t axis = x.axis(node.getInt("time_axis", 0));
  Tensor length = node.input(1).along(node.getInt("batch_axis", 1), x.rank());
  Tensor time = x.positions(axis);
  Tensor source = select(time < length, length - 1 - time, time);
  return x.takeAlong(axis, source.broadcast(x.shape()));
}

//===----------------------------------------------------------------------===//
// Control flow, which is resolved and unrolled here
//===----------------------------------------------------------------------===//

Tensors branch(Node &node) {
  bool taken = node.input(0).toInt() != 0;
  node.ignore(taken ? "else_branch" : "then_branch");
  return node.call(taken ? "then_branch" : "else_branch", {});
}

/// The state that a loop carries, and the slices that it leaves behind.
struct Unrolled {
  Tensors state;
  SmallVector<Tensors> slices = {};

  void advance(ArrayRef<Tensor> results, size_t numOutputs) {
    require(results.size() == numOutputs && numOutputs >= state.size(),
            "the body has the wrong number of outputs");
    state.assign(results.take_front(state.size()));
    slices.resize(numOutputs - state.size());
    for (auto [list, slice] : zip(slices, results.drop_front(state.size())))
      list.push_back(slice);
  }
};

Tensors loop(Node &node) {
  Graph &graph = node.graph();
  Tensor trips = node.optional(0), condition = node.optional(1);
  Tensor proceed = condition ? condition : graph.scalar(DType::Bool, 1);
  Unrolled loop{node.inputs(2)};
  node.ignore("body");
  for (int64_t trip = 0;
       (!trips || trip < trips.toInt()) && (!condition || proceed.toInt());
       ++trip) {
    Tensors arguments = {graph.scalar(DType::I64, trip), proceed};
    append_range(arguments, loop.state);
    Tensors results = node.call("body", arguments);
    require(!results.empty(), "the body has no outputs");
    proceed = results.front();
    loop.advance(ArrayRef(results).drop_front(), node.numOutputs());
  }
  for (const Tensors &list : loop.slices)
    loop.state.push_back(stack(list, 0));
  return loop.state;
}

Tensors scan(Node &node) {
  Tensors inputs = node.inputs();
  auto count = static_cast<size_t>(node.getInt("num_scan_inputs"));
  require(count > 0 && count <= inputs.size(), "num_scan_inputs is wrong");
  auto entry = [&](StringRef name, size_t index) {
    Shape list = node.findInts(name).value_or(Shape());
    return index < list.size() ? list[index] : 0;
  };

  Unrolled loop{Tensors(ArrayRef(inputs).drop_back(count))};
  Tensors sequences;
  for (auto [i, input] : enumerate(ArrayRef(inputs).take_back(count))) {
    Tensor x = input.moveAxis(entry("scan_input_axes", i), 0);
    sequences.push_back(entry("scan_input_directions", i) ? x.flip(0) : x);
    require(x.dim(0) == sequences[0].dim(0), "the sequences differ in length");
  }
  for (int64_t step = 0; step < sequences[0].dim(0); ++step) {
    Tensors arguments = loop.state;
    for (Tensor sequence : sequences)
      arguments.push_back(sequence.at(0, step));
    loop.advance(node.call("body", arguments), node.numOutputs());
  }
  for (auto [i, list] : enumerate(loop.slices)) {
    if (entry("scan_output_directions", i))
      std::reverse(list.begin(), list.end());
    loop.state.push_back(stack(list, entry("scan_output_axes", i)));
  }
  return loop.state;
}

constexpr Converter converters[] = {
    {"Concat",
     [](Node &n) { return concatenate(n.inputs(), n.getInt("axis")); }},
    {"Constant", constant},
    {"ConstantOfShape", constantOfShape},
    {"DepthToSpace", depthToSpace},
    {"Dropout", dropout, /*since=*/7},
    {"Expand", expand},
    {"EyeLike", eyeLike},
    {"Flatten", flatten},
    {"Gather",
     [](Node &n) { return n.input(0).take(n.getInt("axis", 0), n.input(1)); }},
    {"GatherElements",
     [](Node &n) {
       return n.input(0).takeAlong(n.getInt("axis", 0), n.input(1));
     }},
    {"GatherND", gatherND},
    {"Identity", [](Node &n) { return n.input(0); }},
    {"If", branch},
    {"Loop", loop},
    {"OneHot", oneHot},
    {"Pad", pad},
    {"Range", rangeOf},
    {"Reshape", reshape},
    {"ReverseSequence", reverseSequence},
    {"Scan", scan, /*since=*/9},
    {"Scatter", scatterElements},
    {"ScatterElements", scatterElements},
    {"ScatterND", scatterND},
    {"Shape", shapeOf},
    {"Size",
     [](Node &n) { return n.graph().scalar(DType::I64, n.input(0).size()); }},
    {"Slice", slice},
    {"SpaceToDepth", spaceToDepth},
    {"Split", split},
    {"Squeeze", squeeze},
    {"TensorScatter", tensorScatter},
    {"Tile", tile, /*since=*/6},
    {"Transpose", transpose},
    {"Trilu", trilu},
    {"Unsqueeze",
     [](Node &n) { return n.input(0).unsqueeze(n.getInts("axes", 1)); }},
};

} // namespace

ArrayRef<Converter> getShapeConverters() { return converters; }

} // namespace autochunk::importer
