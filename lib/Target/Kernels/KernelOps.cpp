//===- KernelOps.cpp - The code for one element of each fusible op --------===//
//
// An op whose control flow or addressing would differ between the lanes of a
// vector computes each lane by itself. All others stay vectors.
//
//===----------------------------------------------------------------------===//

#include "KernelBody.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;
using llvm::formatv;
using Expression = KernelBody::Expression;

static Index linearize(ArrayRef<Index> position, ArrayRef<int64_t> shape) {
  Index flat;
  for (auto [index, stride] :
       llvm::zip(position, Layout::packed(shape).strides))
    flat = flat + index * stride;
  return flat;
}

static Expression call(const Twine &function, ArrayRef<Expression> arguments) {
  auto texts =
      llvm::map_range(arguments, [](const Expression &e) { return e.text; });
  return {
      formatv("op::{0}({1})", function.str(), llvm::join(texts, ", ")),
      llvm::any_of(arguments, [](const Expression &e) { return e.isVector; })};
}

//===----------------------------------------------------------------------===//
// Sources and arithmetic
//===----------------------------------------------------------------------===//

/// Whether a splat may come from a size, as the divisor of a mean does, and
/// costs nothing as an argument. Plain numbers fold into what uses them.
static bool isWorthLifting(ConstantOp op, Attribute value) {
  auto real = dyn_cast<FloatAttr>(value);
  if (real) {
    if (!real.getValue().isNormal() ||
        real.getValue().getExactLog2Abs() != INT_MIN)
      return false;
  } else {
    APInt size = cast<IntegerAttr>(value).getValue().abs();
    if (!elementOf(op).isSignlessInteger(64) || size.ule(16) ||
        size.ugt(kMaxElements))
      return false;
  }
  return llvm::all_of(op->getUsers(), [&](Operation *user) {
    using enum Function;
    auto map = dyn_cast<MapOp>(user);
    return map && (llvm::is_contained(
                       {Add, Sub, Mul, Min, Max, Eq, Ne, Lt, Le, Gt, Ge},
                       map.getFunction()) ||
                   (real && map.getFunction() == Div));
  });
}

Expression KernelBody::emit(ConstantOp op, const Position &position) {
  auto values = cast<DenseElementsAttr>(op.getValue());
  auto spellElement = [](Attribute a) {
    return spellNumber(cast<TypedAttr>(a));
  };
  if (values.isSplat()) {
    auto splat = values.getSplatValue<Attribute>();
    if (!isWorthLifting(op, splat))
      return {spellElement(splat)};
    if (auto real = dyn_cast<FloatAttr>(splat))
      return {spellReal(op, "value", real.getValueAsDouble(),
                        computeType(elementOf(op)))};
    return {"int64_t(" +
            parameters.addInteger(
                "a constant", cast<IntegerAttr>(splat).getInt(), "int64_t") +
            ")"};
  }
  Index flat = linearize(position, shapeOf(op));
  if (varies(flat))
    return computeEachLane([&] { return emit(op, position); });
  std::string &table = tableNames[op];
  if (table.empty()) {
    table = formatv("table{0}", names++);
    tables.line(
        "static const {0} {1}[] = {{{2}};",
        spellType(computeType(elementOf(op))), table,
        llvm::join(llvm::map_range(values.getValues<Attribute>(), spellElement),
                   ", "));
  }
  return bind({formatv("{0}[{1}]", table, spell(flat))});
}

Expression KernelBody::emit(IotaOp op, const Position &position) {
  const Index &index = position[op.getDim()];
  if (varies(index))
    return computeEachLane([&] { return emit(op, position); });
  return bind(call("cast<" + spellType(elementOf(op)) + ">",
                   {{"Index(" + spell(index) + ")"}}));
}

/// The keyword, unless C++ or its library has taken it.
static std::string spellKeyword(Function function) {
  StringRef keyword = stringifyFunction(function);
  if (llvm::is_contained(
          {Function::Not, Function::And, Function::Or, Function::Xor},
          function))
    return ("bit_" + keyword).str();
  return keyword.consume_front("is") ? ("is_" + keyword).str() : keyword.str();
}

Expression KernelBody::emit(MapOp op, const Position &position) {
  SmallVector<Expression> arguments;
  for (Value input : op.getInputs())
    arguments.push_back(computeBroadcast(input, position));
  functions.insert(stringifyFunction(op.getFunction()));
  return bind(call(spellKeyword(op.getFunction()), arguments));
}

Expression KernelBody::emit(CastOp op, const Position &position) {
  Expression input = compute(op.getInput(), position);
  if (isHalf(elementOf(op.getInput())) && elementOf(op).isF32())
    return input;
  return bind(call("cast<" + spellType(elementOf(op)) + ">", input));
}

Expression KernelBody::emit(AssertOp op, const Position &position) {
  Expression holds = compute(op.getCondition(), position);
  return bind({formatv("require({0}, {1})", holds.text,
                       addFault(op, op.getMessage().str(), op.getOfIndex()))});
}

//===----------------------------------------------------------------------===//
// Data movement
//===----------------------------------------------------------------------===//

Expression KernelBody::emit(ReshapeOp op, const Position &position) {
  ArrayRef<int64_t> source = shapeOf(op.getInput());
  Position from(source.size());
  for (auto [in, out] : getReshapeGroups(source, shapeOf(op))) {
    Index flat = linearize(ArrayRef(position).slice(out.begin, out.size()),
                           shapeOf(op).slice(out.begin, out.size()));
    llvm::copy(delinearize(flat, source.slice(in.begin, in.size())),
               &from[in.begin]);
  }
  return compute(op.getInput(), from);
}

Expression KernelBody::emit(TransposeOp op, const Position &position) {
  Position from(position.size());
  for (auto [index, dim] : llvm::zip(position, op.getPermutation()))
    from[dim] = index;
  return compute(op.getInput(), from);
}

Expression KernelBody::emit(BroadcastOp op, const Position &position) {
  return computeBroadcast(op.getInput(), position);
}

Expression KernelBody::emit(SliceOp op, const Position &position) {
  Position from;
  for (auto [index, start, step] :
       llvm::zip(position, op.getStarts(), op.getSteps()))
    from.push_back(index * step + start);
  return compute(op.getInput(), from);
}

Expression KernelBody::emit(ConcatOp op, const Position &position) {
  struct Part {
    Value input;
    Interval range;
  };
  const Index &index = position[op.getDim()];
  SmallVector<Part> parts;
  int64_t end = 0;
  for (Value input : op.getInputs()) {
    int64_t begin = std::exchange(end, end + shapeOf(input)[op.getDim()]);
    if (dividesLanes(index, end))
      return computeEachLane([&] { return emit(op, position); });
    if (begin <= index.most() && index.least() < end)
      parts.push_back({input, {begin, end}});
  }
  auto within = [&](const Part &part) {
    Position from = position;
    from[op.getDim()] = index - part.range.begin;
    return from;
  };
  if (parts.size() == 1)
    return compute(parts.front().input, within(parts.front()));

  // Threads that take different branches would wait for their loads in turn, so
  // if they can, they only choose a pointer there.
  bool choosesPointer =
      !parts.empty() && llvm::all_of(parts, [&](const Part &part) {
        return isLoadedAtOnce(part.input, within(part));
      });
  Expression result{formatv("p{0}", names++)};
  if (choosesPointer)
    code.line("const {0} *{1};", spellType(elementOf(op)), result.text);
  else
    result = declare(elementOf(op), position, "");
  // No part is left if an enclosing test never passes in this tile.
  for (const Part &part : parts) {
    std::string test = spellWithin(index, index.least(), part.range.end);
    if (&part == &parts.front())
      code.open("if ({0})", test);
    else if (&part == &parts.back())
      code.reopen("else");
    else
      code.reopen("else if (" + test + ")");
    inScope([&] {
      code.line("{0} = {1};", result.text,
                choosesPointer
                    ? locate(cast<BlockArgument>(part.input).getArgNumber(),
                             within(part))
                    : compute(part.input, within(part)).text);
    });
  }
  if (!parts.empty())
    code.close();
  return choosesPointer
             ? bind({"load<kLanes>(" + result.text + ")", /*isVector=*/true})
             : result;
}

Expression KernelBody::emit(PadOp op, const Position &position) {
  ArrayRef<int64_t> shape = shapeOf(op.getInput());
  bool fills = op.getMode() == PadMode::Constant;
  Position from;
  SmallVector<size_t> crossing;
  for (auto [dim, index, low, extent] :
       llvm::enumerate(position, op.getLow(), shape)) {
    const Index &inner = from.emplace_back(index - low);
    if (extent == shapeOf(op)[dim] ||
        (inner.least() >= 0 && inner.most() < extent))
      continue;
    if (fills ? dividesLanes(inner, 0) || dividesLanes(inner, extent)
              : varies(inner))
      return computeEachLane([&] { return emit(op, position); });
    crossing.push_back(dim);
  }
  if (!fills)
    for (size_t dim : crossing)
      from[dim] = bindIndex(
          formatv("{0}Index<Index>({1}, {2})",
                  op.getMode() == PadMode::Reflect ? "reflect" : "clamp",
                  spell(from[dim]), spellExtent(from[dim].str(), shape[dim])),
          shape[dim]);
  if (!fills || crossing.empty())
    return compute(op.getInput(), from);

  SmallVector<std::string> tests;
  for (size_t dim : crossing) {
    if (from[dim].most() < 0 || from[dim].least() >= shape[dim])
      return compute(op.getValue(), {});
    tests.push_back(spellWithin(from[dim], 0, shape[dim]));
  }
  Expression result =
      declare(elementOf(op), position, compute(op.getValue(), {}).text);
  code.open("if ({0})", llvm::join(tests, " && "));
  inScope([&] {
    code.line("{0} = {1};", result.text, compute(op.getInput(), from).text);
  });
  code.close();
  return result;
}

Expression KernelBody::emit(GatherOp op, const Position &position) {
  for (Value indices : op.getIndices())
    for (auto [size, index] : llvm::zip(shapeOf(indices), position))
      if (size != 1 && varies(index))
        return computeEachLane([&] { return emit(op, position); });

  Position from;
  auto indices = op.getIndices().begin();
  for (auto [dim, extent] : llvm::zip(op.getDims(), shapeOf(op.getInput()))) {
    if (dim >= 0) {
      from.push_back(position[dim]);
      continue;
    }
    Expression picked = computeBroadcast(*indices++, position);
    std::string end = spellExtent(picked.text, extent);
    std::string inside =
        formatv("clampIndex<int64_t>({0}, {1})", picked.text, end);
    if (!op.getClamped()) {
      std::string cause = formatv(
          "an index is out of range for a dimension of size {0}", extent);
      inside = formatv("checkIndex<Index>({0}, {1}, {2})", picked.text, end,
                       addFault(op, cause, /*isIndex=*/true));
    }
    from.push_back(bindIndex(inside, extent));
  }
  return compute(op.getInput(), from);
}

Expression KernelBody::emit(ResizeOp op, const Position &position) {
  const Index &index = position[op.getDim()];
  int64_t extent = shapeOf(op.getInput())[op.getDim()];
  auto tapAt = [&](const Index &source) {
    Position from = position;
    from[op.getDim()] = source;
    return compute(op.getInput(), from);
  };
  if (std::optional<int64_t> repeats = op.getRepeats())
    return tapAt(index / *repeats);
  if (varies(index))
    return computeEachLane([&] { return emit(op, position); });

  Type real =
      elementOf(op).isF64() ? elementOf(op) : Float32Type::get(op.getContext());
  auto lift = [&](StringRef role, const APFloat &x) {
    return spellReal(op, role, x.convertToDouble(), real);
  };
  std::string sample =
      bind({formatv("Sample<Index, {0}>({1}, {2}, {3}, {4})", spellType(real),
                    spell(index), lift("scale", op.getScale()),
                    lift("before", op.getBefore()),
                    lift("after", op.getAfter()))})
          .text;
  auto tap = [&](int offset) {
    return tapAt(bindIndex(formatv("clampIndex<Index>({0}.index + {1}, {2})",
                                   sample, offset, spellExtent(sample, extent)),
                           extent));
  };
  if (op.getInterpolation() == Interpolation::Nearest)
    return tap(0);

  int reach = op.getInterpolation() == Interpolation::Cubic ? 2 : 1;
  Expression sum;
  for (int offset = 1 - reach; offset <= reach; ++offset) {
    Expression weight{formatv("{0}.{1}Weight({2})", sample,
                              stringifyInterpolation(op.getInterpolation()),
                              offset)};
    Expression term = call("mul", {tap(offset), weight});
    sum = bind(sum.text.empty() ? term : call("add", {sum, term}));
  }
  return sum;
}

//===----------------------------------------------------------------------===//
// Windows
//===----------------------------------------------------------------------===//

/// The least value of the type in which `element` computes.
static std::string spellLowest(Type element) {
  if (isa<FloatType>(element))
    return spellNumber(-INFINITY, getDType(element));
  unsigned width = element.getIntOrFloatBitWidth();
  bool isSigned = !element.isUnsignedInteger() && width > 1;
  return spellNumber(
      IntegerAttr::get(element, isSigned ? APInt::getSignedMinValue(width)
                                         : APInt::getZero(width)));
}

Expression KernelBody::emit(PoolOp op, const Position &position) {
  ArrayRef<int64_t> shape = shapeOf(op.getInput());
  Position from, taps;
  for (auto [dim, index, window] : llvm::enumerate(position, op.getWindow())) {
    taps.push_back(window == 1 ? 0
                               : Index::variable(formatv("t{0}", names++).str(),
                                                 0, window - 1));
    const Index &source = from.emplace_back(
        index * op.getStrides()[dim] + taps.back() * op.getDilations()[dim] -
        op.getLow()[dim]);
    if (dividesLanes(source, 0) || dividesLanes(source, shape[dim]))
      return computeEachLane([&] { return emit(op, position); });
  }

  Type element = elementOf(op.getInput());
  bool sums = op.getReducer() == Reducer::Sum;
  Expression result =
      declare(element, position, sums ? "0" : spellLowest(element));
  Expression winner;
  if (op.getReducer() == Reducer::ArgMax)
    winner = declare(elementOf(op), position, "-1");

  constexpr int64_t kLongestUnrolled = 16;
  int blocks = 0;
  for (auto [tap, window, source, extent] :
       llvm::zip(taps, op.getWindow(), from, shape)) {
    if (window > 1) {
      code.open("for (Index {0} = 0; {0} < {1}; ++{0})", tap.str(),
                window <= kLongestUnrolled ? std::to_string(window)
                                           : spellExtent(tap.str(), window));
      ++blocks;
    }
    if (std::string test = spellWithin(source, 0, extent); !test.empty()) {
      code.open("if ({0})", test);
      ++blocks;
    }
  }
  inScope([&] {
    Expression value = compute(op.getInput(), from);
    if (!winner.text.empty())
      code.line("{0} = op::select(op::bit_or(op::exceeds({1}, {2}), "
                "op::lt({0}, int64_t(0))), int64_t({3}), {0});",
                winner.text, value.text, result.text,
                spell(linearize(taps, op.getWindow())));
    code.line("{0} = {1};", result.text,
              call(sums ? "add" : "max", {result, value}).text);
  });
  while (blocks-- > 0)
    code.close();
  return winner.text.empty() ? result : winner;
}
