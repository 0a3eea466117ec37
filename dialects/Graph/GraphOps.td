//===- GraphOps.td - The operations of the graph dialect ---*- tablegen -*-===//

#ifndef AUTOCHUNK_GRAPH_OPS_TD
#define AUTOCHUNK_GRAPH_OPS_TD

include "Graph/LibraryOps.td"
include "Graph/OpClasses.td"

//===----------------------------------------------------------------------===//
// Sources
//===----------------------------------------------------------------------===//

def Graph_WeightOp : Graph_Op<"weight"> {
  let summary = "A tensor of the model's weights file";
  let description = [{
    With `order`, the result is the stored tensor transposed by that
    permutation, which happens once, when the weights are loaded.

    | `on` | the weight |
    |---|---|
    | `device` | lies there already, outside the limit. This is the default |
    | `host` | is sent in each call, unless the plan keeps it |
    | `streamed` | is sent in each call, as it may have changed |
    | `kept` | has a copy on the device between calls, within the limit |

    Only a weight on the `device` can have an order.
  }];
  let arguments = (ins StrAttr:$key, OptionalAttr<DenseI64ArrayAttr>:$order,
                       DefaultValuedAttr<Graph_Home, "Home::Device">:$home);
  let assemblyFormat = "$key (`order` $order^)? (`on` $home^)?" # ResultType;
}

def Graph_ConstantOp : Graph_Op<"constant", [
    Fusible, Ruled<>, AllTypesMatch<["value", "result"]>]> {
  let summary = "A splat, or a small table that becomes part of the program";
  let arguments = (ins ElementsAttr:$value);
  let assemblyFormat = "attr-dict $value";
}

def Graph_IotaOp : Graph_Op<"iota", [Fusible, Ruled<>]> {
  let summary = "Each element's index along one dimension";
  let arguments = (ins I64Attr:$dim);
  let assemblyFormat = "`dim` $dim" # ResultType;
}

//===----------------------------------------------------------------------===//
// Arithmetic
//===----------------------------------------------------------------------===//

def Graph_MapOp : Graph_Op<"map", [Fusible, Ruled<>]> {
  let summary = "A scalar function, element by element";
  let description = [{
    An operand has rank 0, or the result's rank with size 1 where it is
    broadcast. Operands and result share an element type, except that `f32`
    mixes with a half type, that comparisons, `isnan` and `isinf` give `i1`,
    and that `select` takes an `i1` first.

    `round` breaks ties to even. `max`, `min` and `relu` pass NaN on. On
    integers `div` truncates, and division by zero gives zero. `rem` has the
    dividend's sign and `mod` the divisor's. `not`, `and`, `or` and `xor` are
    bitwise. The functions from `floor` to `isinf`, and from `atan2` to
    `nextafter`, need floats.
  }];
  let arguments = (ins Graph_Function:$function, Variadic<Graph_Tensor>:$inputs);
  let assemblyFormat = "$function $inputs" # Types;
}

def Graph_CastOp : Graph_Op<"cast", [
    Fusible, Ruled<>, SameOperandsAndResultShape]> {
  let summary = "Converts elements as C does; to `i1`, tests for non-zero";
  let arguments = (ins Graph_Tensor:$input);
  let assemblyFormat = "$input" # Types;
  let hasVerifier = 0;
  let hasFolder = 1;
}

def Graph_AssertOp : Op<Graph_Dialect, "assert", [
    Fusible, Ruled<>, AllTypesMatch<["condition", "result"]>]> {
  let summary = "Fails the call unless the condition holds";
  let description = [{
    The call fails with `message`; given `index`, as for an index out of range.
    The result is the condition again, for the kernel that runs the op to store.
    Nothing needs to use it.
  }];
  let arguments = (ins 0DTensorOf<[I1]>:$condition, StrAttr:$message,
                       UnitAttr:$ofIndex);
  let results = (outs 0DTensorOf<[I1]>:$result);
  let assemblyFormat = "$condition `else` (`index` $ofIndex^)? $message "
                       "attr-dict `:` type($result)";
}

//===----------------------------------------------------------------------===//
// Data movement
//===----------------------------------------------------------------------===//

class Graph_MoveOp<string mnemonic, list<Trait> traits>
    : Graph_Op<mnemonic, !listconcat(
          [Fusible, SameOperandsAndResultElementType], traits)> {
  let hasFolder = 1;
}

def Graph_ReshapeOp : Graph_MoveOp<"reshape", [Ruled<>, View]> {
  let summary = "The same elements in row-major order, in another shape";
  let arguments = (ins Graph_Tensor:$input);
  let assemblyFormat = "$input" # Types;
}

def Graph_TransposeOp : Graph_MoveOp<"transpose", [Ruled<>, View]> {
  let summary = "Result dimension `i` is the operand's `permutation[i]`";
  let arguments = (ins Graph_Tensor:$input, DenseI64ArrayAttr:$permutation);
  let assemblyFormat = "$input $permutation" # Types;
}

def Graph_BroadcastOp : Graph_MoveOp<"broadcast", [Ruled<>, View]> {
  let summary = "Repeats a rank-0 tensor, or the dimensions of size 1";
  let arguments = (ins Graph_Tensor:$input);
  let assemblyFormat = "$input" # Types;
}

def Graph_SliceOp : Graph_MoveOp<"slice", [Ruled<["adaptToTile"]>, View]> {
  let summary = "`result[i] = input[starts + i * steps]`; a step may be negative";
  let arguments = (ins Graph_Tensor:$input, DenseI64ArrayAttr:$starts,
                       DenseI64ArrayAttr:$steps);
  let assemblyFormat = "$input `starts` $starts `steps` $steps" # Types;
}

def Graph_ConcatOp : Graph_MoveOp<"concat", [Ruled<>]> {
  let summary = "Joins tensors along one dimension";
  let arguments = (ins Variadic<Graph_Tensor>:$inputs, I64Attr:$dim);
  let assemblyFormat = "`dim` $dim $inputs" # Types;
}

def Graph_PadOp : Graph_Op<"pad", [
    Fusible, Ruled<>, SameOperandsAndResultElementType]> {
  let summary = "Adds elements before and after each dimension";
  let description = [{
    The mode `constant`, and no other, takes a rank-0 `value`. `reflect` does
    not repeat the edge, and adds fewer elements on a side than there are.
  }];
  let arguments = (ins Graph_PadMode:$mode, Graph_Tensor:$input,
                       Optional<Graph_Tensor>:$value, DenseI64ArrayAttr:$low,
                       DenseI64ArrayAttr:$high);
  let assemblyFormat =
      "$mode $input (`,` $value^)? `low` $low `high` $high" # Types;
}

def Graph_GatherOp : Graph_Op<"gather", [Fusible, Ruled<>]> {
  let summary = "Reads elements at computed positions";
  let description = [{
    `dims` has an entry for each dimension of the input: the result dimension
    that it follows, or -1 if the next tensor of `indices` picks its position.
    Indices broadcast to the result as `graph.map`'s operands do. A negative one
    counts from the end, and one out of range fails the call. With `clamped`,
    each is moved to the nearest position instead, so the op cannot fail.

    Simplifying notes in `windows` where indices that it knows stay, so that a
    tile reads only there. Each tensor of indices has five numbers: a dimension
    of the result or -1, and a scale, a divisor, a first and a last offset. At
    position `i` along that dimension, an index lies between the floors of
    `(i * scale + first) / divisor` and `(i * scale + last) / divisor`.

    ```mlir
    // An embedding: result[b, t, c] = table[ids[b, t, 0], c]
    graph.gather %table[%ids] dims [-1, 2]
        : (tensor<100x8xf32>, tensor<2x5x1xi64>) -> tensor<2x5x8xf32>
    ```
  }];
  let arguments = (ins Graph_Tensor:$input, Variadic<Graph_IndexTensor>:$indices,
                       DenseI64ArrayAttr:$dims, UnitAttr:$clamped,
                       OptionalAttr<DenseI64ArrayAttr>:$windows);
  let assemblyFormat = "$input `[` $indices `]` `dims` $dims "
      "(`clamped` $clamped^)? (`windows` $windows^)?" # Types;
  let extraClassDeclaration = "static constexpr size_t kWindowSize = 5;";
}

def Graph_ResizeOp : Graph_Op<"resize", [
    Fusible, Ruled<>, SameOperandsAndResultElementType]> {
  let summary = "Resamples one dimension";
  let description = [{
    Element `i` samples the input at `(i + before) * scale + after`, computed in
    `f32` unless the elements are `f64`. `nearest` takes the floor of that;
    `cubic` has the coefficient -0.75. Taps past an edge read the edge.
  }];
  let arguments = (ins Graph_Interpolation:$interpolation, Graph_Tensor:$input,
                       I64Attr:$dim, F64Attr:$scale, F64Attr:$before,
                       F64Attr:$after);
  let assemblyFormat = "$interpolation $input `dim` $dim `scale` $scale "
                       "`before` $before `after` $after" # Types;
  let extraClassDeclaration = [{
    /// The factor n if the op just repeats each element n times.
    std::optional<int64_t> getRepeats();
  }];
}

def Graph_ResampleOp : Graph_Op<"resample", [
    SameOperandsAndResultElementType]> {
  let summary = "Resamples one dimension, in any of the frameworks' ways";
  let description = [{
    Element `i` samples the input at `(i + before) * scale / divisor + after`.
    Each step of that rounds to `f32`, unless the elements are `f64`, so a front
    end can state its reference's own arithmetic. The scale may be negative.

    `nearest` rounds that position to `f32`, and then by `rounding`; within 1e-6
    of a half counts as a half. `linear` and `cubic`, which is Keys' filter with
    the given `coefficient`, are `stretch` times as wide as usual, to antialias.
    Taps past an edge read the edge, or with `exclude_outside` have no weight.
    The weights are scaled to sum to 1.

    Simplifying leaves `graph.resize` where that will do, or else a weighted sum.
  }];
  let arguments = (ins Graph_Interpolation:$interpolation, Graph_Tensor:$input,
                       I64Attr:$dim, F64Attr:$scale, F64Attr:$before,
                       F64Attr:$after,
                       DefaultValuedAttr<F64Attr, "1.0">:$divisor,
                       DefaultValuedAttr<Graph_Rounding,
                                         "Rounding::Floor">:$rounding,
                       DefaultValuedAttr<F64Attr, "-0.75">:$coefficient,
                       DefaultValuedAttr<F64Attr, "1.0">:$stretch,
                       UnitAttr:$exclude_outside);
  let assemblyFormat = [{
    $interpolation $input `dim` $dim `scale` $scale `before` $before
    `after` $after
    oilist(`divisor` $divisor | `rounding` $rounding |
           `coefficient` $coefficient | `stretch` $stretch |
           `exclude_outside` $exclude_outside)
  }] # Types;
}

class Graph_GridOp<string mnemonic> : Graph_Op<mnemonic, [
    AllElementTypesMatch<["input", "result"]>]> {
  dag GridArguments = (ins
      Graph_Interpolation:$interpolation, Graph_FloatTensor:$input,
      Graph_FloatTensor:$grid, Graph_PadMode:$padding, UnitAttr:$align_corners);
  string Grid = "$interpolation $input `at` $grid `padding` $padding "
                "(`align_corners` $align_corners^)?";
}

def Graph_GridSampleOp : Graph_GridOp<"grid_sample"> {
  let summary = "Samples an image at the points of a grid";
  let description = [{
    The input is `[batch, channel, spatial...]`, the grid
    `[batch, points..., coordinate]` and the result `[batch, channel, points...]`.
    The first coordinate is that of the last dimension. -1 and 1 are the image's
    edges, or with `align_corners` the centres of its outermost elements.
    `constant` padding is zero, and `reflect` has its mirrors at -1 and 1.

    With `slope`, the result is the derivative by that coordinate.
  }];
  let arguments = !con(GridArguments, (ins OptionalAttr<I64Attr>:$slope));
  let assemblyFormat = Grid # " (`slope` $slope^)?" # Types;
}

def Graph_GridSpreadOp : Graph_GridOp<"grid_spread"> {
  let summary = "The transpose of `graph.grid_sample`";
  let description = [{
    Adds each element of the input to those of the result, an image, from which
    it would be sampled, and with the same weights.
  }];
  let arguments = GridArguments;
  let assemblyFormat = Grid # Types;
}

//===----------------------------------------------------------------------===//
// Reductions and windows
//===----------------------------------------------------------------------===//

def Graph_ReduceOp : Graph_Op<"reduce", [Ruled<>]> {
  let summary = "Reduces `dims`, in ascending order, to size 1";
  let description = [{
    `max` and `min` pass NaN on, and are "any" and "all" on `i1`. `argmax` and
    `argmin` take one dimension and give the first such position as `i64`.

    Two reducers give statistics, stacked along a new first dimension:
    `moments` the count, the mean and the sum of squared deviations; `expsum`
    the maximum and the sum of `exp(x - maximum)`.
  }];
  let arguments = (ins Graph_Reducer:$reducer, Graph_Tensor:$input,
                       DenseI64ArrayAttr:$dims);
  let assemblyFormat = "$reducer $input `dims` $dims" # Types;
}

def Graph_PoolOp : Graph_Op<"pool", [Fusible, Ruled<>]> {
  let summary = "The `sum`, `max` or `argmax` of a sliding window";
  let description = [{
    Each array has an entry for every dimension. Element `i` reduces the taps
    `i * strides + t * dilations - low`, for `t` within `window`, that lie in
    the input. `argmax` gives the row-major number of the first largest tap
    within its window, as `i64`.
  }];
  let arguments = (ins Graph_Reducer:$reducer, Graph_Tensor:$input,
                       DenseI64ArrayAttr:$window, DenseI64ArrayAttr:$strides,
                       DenseI64ArrayAttr:$dilations, DenseI64ArrayAttr:$low);
  let assemblyFormat = "$reducer $input `window` $window `strides` $strides "
                       "`dilations` $dilations `low` $low" # Types;
}

def Graph_MomentsOp : Graph_Op<"moments"> {
  let summary = "The mean and the biased variance over `dims`, stacked";
  let description = [{
    With `groups`, the dimension `group_dim`, one of `dims`, falls into that many
    runs, each with its own statistics. With `rms`, which has no groups, the mean
    is taken to be zero. Half types give `f32`.
  }];
  let arguments = (ins Graph_FloatTensor:$input, DenseI64ArrayAttr:$dims,
                       OptionalAttr<I64Attr>:$groups,
                       OptionalAttr<I64Attr>:$group_dim, UnitAttr:$rms);
  let assemblyFormat = "(`rms` $rms^)? $input `dims` $dims (`groups` $groups^ "
                       "`along` $group_dim)?" # Types;
}

def Graph_NormOp : Graph_Op<"norm", [AllTypesMatch<["input", "result"]>]> {
  let summary = "`(x - mean) / sqrt(variance + epsilon)` over `dims`";
  let description = "The statistics are those of `graph.moments`.";
  let arguments = (ins Graph_FloatTensor:$input, DenseI64ArrayAttr:$dims,
                       F64Attr:$epsilon, OptionalAttr<I64Attr>:$groups,
                       OptionalAttr<I64Attr>:$group_dim, UnitAttr:$rms);
  let assemblyFormat = "(`rms` $rms^)? $input `dims` $dims (`groups` $groups^ "
                       "`along` $group_dim)? `epsilon` $epsilon" # ResultType;
}

def Graph_BatchNormOp : Graph_Op<"batch_norm", [
    AllTypesMatch<["input", "result"]>]> {
  let summary = "`(x - mean) / sqrt(variance + epsilon) * weight + bias`";
  let description = [{
    A norm whose statistics are given. The operands after the input broadcast to
    it as `graph.map`'s do, and may be floats of any type.

    It is one product and one sum, which a convolution can take over. With
    `centred`, the mean is subtracted first: that is more accurate where the mean
    is large, as a batch's own may be.
  }];
  let arguments = (ins Graph_FloatTensor:$input, Graph_FloatTensor:$mean,
                       Graph_FloatTensor:$variance, Graph_FloatTensor:$weight,
                       Graph_FloatTensor:$bias, F64Attr:$epsilon,
                       UnitAttr:$centred);
  let assemblyFormat = "(`centred` $centred^)? $input `,` $mean `,` $variance "
                       "`,` $weight `,` $bias `epsilon` $epsilon" # Types;
}

def Graph_SoftmaxOp : Graph_Op<"softmax", [
    AllTypesMatch<["input", "result"]>]> {
  let summary = "The softmax along `dim`, or with `log` its logarithm";
  let arguments = (ins Graph_FloatTensor:$input, I64Attr:$dim, UnitAttr:$log);
  let assemblyFormat = "(`log` $log^)? $input `dim` $dim" # ResultType;
}

//===----------------------------------------------------------------------===//
// Kernels
//===----------------------------------------------------------------------===//

def Graph_KernelOp : Graph_Op<"kernel", [
    AttrSizedOperandSegments, IsolatedFromAbove, SingleBlock,
    Ruled<["adaptToTile"]>,
    Step<["acceptsStrides", "canOverwrite", "writesStrides"]>]> {
  let summary = "Fused ops that run as one generated kernel";
  let description = [{
    The body holds fusible ops, perhaps ending in a `graph.reduce`. None of its
    values is stored, other than the one that it yields.

    The body always speaks of whole tensors. A kernel that computes one tile has
    the tile's loop `extents`, and `origins`: maps from the `chunks` indices to
    where the tile begins, first in the loops and then in each input. A tile of
    a split reduction merges its result with an `accumulator`.
  }];
  let arguments = (ins Variadic<Graph_Tensor>:$inputs,
                       Optional<Graph_Tensor>:$accumulator,
                       Variadic<Index>:$chunks,
                       OptionalAttr<DenseI64ArrayAttr>:$extents,
                       OptionalAttr<AffineMapArrayAttr>:$origins);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    `(` $inputs `)` (`into` $accumulator^ `:` type($accumulator))?
    (`tile` $extents^ `at` $origins `(` $chunks `)`)? attr-dict
    `:` functional-type($inputs, $result) $bodyRegion
  }];
  let hasVerifier = 0;
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// The value that the body yields.
    ::mlir::Value getRoot();
    /// The reduction that the body ends in, or null.
    ReduceOp getReduction();
    /// Whether it must run even if nothing uses its result.
    bool isAssertion();
  }];
}

def Graph_YieldOp : Op<Graph_Dialect, "yield", [
    Pure, Terminator, HasParent<"KernelOp">]> {
  let summary = "Ends a kernel's body";
  let arguments = (ins Graph_Tensor:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

//===----------------------------------------------------------------------===//
// The link to the host
//===----------------------------------------------------------------------===//

def Graph_TransferOp : Op<Graph_Dialect, "transfer", [
    AllTypesMatch<["source", "result"]>,
    Step<["acceptsStrides", "writesStrides"]>]> {
  let summary = "Copies a tensor across the link";
  let description = [{
    No other step touches the host's memory. The copy only starts here, and runs
    beside the steps that follow: until a `graph.wait` for the result, nothing
    may use that or change the source.

    In a loop it goes `via` a channel instead, so that it can overlap another
    iteration. An upload then gives a result that is ready.
  }];
  let arguments = (ins Graph_Side:$to, Graph_Tensor:$source,
                       Optional<Graph_Tensor>:$channel);
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat = "$source `to` $to (`via` $channel^ `:` type($channel))? "
                       "attr-dict `:` type($result)";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    bool isUpload() { return getTo() == Side::Device; }
  }];
}

def Graph_ChannelOp : Op<Graph_Dialect, "channel"> {
  let summary = "The device's end of the transfers in some loops";
  let description = [{
    Transfers in one direction pass through this buffer one at a time. The next
    upload lands in it while the last is being worked on, and a download leaves
    from it while the next is being computed. The first upload starts here, and
    a `graph.wait` for the channel ends the last download.
  }];
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Graph_WaitOp : Op<Graph_Dialect, "wait"> {
  let summary = "Waits for a transfer, or for the last one of a channel";
  let arguments = (ins Graph_Tensor:$pending);
  let assemblyFormat = "$pending attr-dict `:` type($pending)";
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Training
//===----------------------------------------------------------------------===//

def Graph_BackwardOp : Op<Graph_Dialect, "backward"> {
  let summary = "Where a planned training step turns to its backward pass";
  let description = [{
    A call may stop here, and go on once its caller has the gradients of the
    results. In between, only the arena keeps anything.
  }];
  let assemblyFormat = "attr-dict";
}

#endif // AUTOCHUNK_GRAPH_OPS_TD
