//===- LibraryOps.td - The ops that a backend runs ---------*- tablegen -*-===//

#ifndef AUTOCHUNK_GRAPH_LIBRARYOPS_TD
#define AUTOCHUNK_GRAPH_LIBRARYOPS_TD

include "Graph/OpClasses.td"

class Graph_LibraryOp<string mnemonic, list<Trait> traits>
    : Graph_Op<mnemonic, !listconcat(
          [DeclareOpInterfaceMethods<Graph_LibraryOpInterface>], traits)>;

defvar EpilogueArguments = (ins
    Optional<Graph_FloatTensor>:$bias, Optional<Graph_FloatTensor>:$residual,
    DefaultValuedAttr<Graph_Activation, "Activation::None">:$activation,
    OptionalAttr<F64Attr>:$slope);

def Graph_ConvOp : Graph_LibraryOp<"conv", [
    AttrSizedOperandSegments,
    AllElementTypesMatch<["input", "filter", "result"]>, Ruled<["adaptToTile"]>,
    Step<["acceptsStrides", "canOverwrite", "writesStrides"]>]> {
  let summary = "A channels-last convolution in 1, 2 or 3 dimensions";
  let description = [{
    The input is `[batch, spatial..., channels]` and the filter
    `[out channels, window..., channels / groups]`, which implies the number of
    groups. `low` and `high` add zeros. The result is
    `activation(convolution + bias + residual)`, with a bias of rank 1. A
    `leaky_relu` has a `slope`.

    With an `affine`, the input is of a half type and there is one group. What
    is padded and convolved is then `prologue(input * scale + shift)`, with a
    `relu` or a `silu` if any. `affine` is `[batch or 1, 2, channels]` in `f32`,
    and holds the scales and the shifts.
  }];
  let arguments = !con(
      (ins Graph_FloatTensor:$input, Graph_FloatTensor:$filter,
           DenseI64ArrayAttr:$strides, DenseI64ArrayAttr:$dilations,
           DenseI64ArrayAttr:$low, DenseI64ArrayAttr:$high), EpilogueArguments,
      (ins Optional<Graph_FloatTensor>:$affine,
           DefaultValuedAttr<Graph_Activation, "Activation::None">:$prologue));
  let assemblyFormat = "$input `,` $filter (`affine` $affine^)? "
      "(`first` $prologue^)?" # Epilogue # "`strides` $strides "
      "`dilations` $dilations `low` $low `high` $high" # Types;
  let extraClassDeclaration = [{
    int64_t getGroups();
    /// Whether it has one group and a window of 1, and so is a matrix product.
    bool isProduct();
  }];
}

def Graph_ConvTransposeOp : Graph_Op<"conv_transpose", [
    SameOperandsAndResultElementType]> {
  let summary = "A channels-last transposed convolution";
  let description = [{
    The filter is `[channels, window..., out channels / groups]`. Input element
    `i` and tap `t` add to result element `i * strides + t * dilations - low`.
    The result's spatial sizes are free: what falls outside them is dropped.
  }];
  let arguments = (ins Graph_FloatTensor:$input, Graph_FloatTensor:$filter,
                       DenseI64ArrayAttr:$strides, DenseI64ArrayAttr:$dilations,
                       DenseI64ArrayAttr:$low);
  let assemblyFormat = "$input `,` $filter `strides` $strides "
                       "`dilations` $dilations `low` $low" # Types;
}

def Graph_FilterGradientOp : Graph_LibraryOp<"filter_gradient", [
    Ruled<["adaptToTile"]>, Step<["canOverwrite"]>]> {
  let summary = "The gradient of a `graph.conv`'s filter";
  let description = [{
    Takes the convolution's input and the gradient of its result, and sums their
    products over the batch and space. Every window holds an element of the
    input. Half operands may give an `f32` result. An `accumulator` is added.
  }];
  let arguments = (ins Graph_FloatTensor:$input, Graph_FloatTensor:$gradient,
                       Optional<Graph_FloatTensor>:$accumulator,
                       DenseI64ArrayAttr:$strides, DenseI64ArrayAttr:$dilations,
                       DenseI64ArrayAttr:$low);
  let assemblyFormat = "$input `,` $gradient (`into` $accumulator^)? "
      "`strides` $strides `dilations` $dilations `low` $low" # Types;
  let extraClassDeclaration = "int64_t getGroups();";
}

def Graph_MatmulOp : Graph_LibraryOp<"matmul", [
    AttrSizedOperandSegments, Ruled<["adaptToTile"]>,
    Step<["acceptsStrides", "canOverwrite", "writesStrides"]>]> {
  let summary = "`[batch..., m, k]` times `[batch..., k, n]`";
  let description = [{
    Operands have one rank, and batch dimensions of size 1 broadcast. The result
    is `activation(product + bias + residual)`, as for `graph.conv`. Half
    operands may give an `f32` result if there is only a residual.

    With a `gate`, the result is `activation(product + bias) * gate + residual`.
    The gate has the result's shape, but for a run of dimensions of size 1 just
    before the last. It may be `f32` beside half operands.
  }];
  let arguments = !con((ins Graph_Tensor:$lhs, Graph_Tensor:$rhs),
                       EpilogueArguments,
                       (ins Optional<Graph_FloatTensor>:$gate));
  let assemblyFormat =
      "$lhs `,` $rhs" # Epilogue # "(`gate` $gate^)?" # Types;
}

def Graph_ContractOp : Graph_LibraryOp<"contract", [
    Ruled<["adaptToTile"]>, Step<["canOverwrite"]>]> {
  let summary = "`[rows..., m]` and `[rows..., n]` to `[m, n]`";
  let description = [{
    Sums the outer products of the rows, as for the gradient of a linear layer's
    weight. Unlike the inner dimension of a `graph.matmul`, the rows have several
    dimensions, and each can be chunked. Half operands may give an `f32` result.
    An `accumulator` is added.
  }];
  let arguments = (ins Graph_FloatTensor:$lhs, Graph_FloatTensor:$rhs,
                       Optional<Graph_FloatTensor>:$accumulator);
  let assemblyFormat = "$lhs `,` $rhs (`into` $accumulator^)?" # Types;
}

def Graph_RoutedMatmulOp : Graph_LibraryOp<"routed_matmul", [
    Ruled<>, Step<["acceptsStrides"]>]> {
  let summary = "Multiplies each row by the matrix of the expert that it chose";
  let description = [{
    The routes are `[batch..., slots, 1]`, and the rhs `[experts, k, n]`. The lhs
    is `[batch..., slots, k]`, or has one row for all the slots. The result is
    `[batch..., slots, n]`, with zeros where a route is not that of an expert.
    Those rows, and the experts that no row chose, cost no arithmetic.
  }];
  let arguments = (ins Graph_FloatTensor:$lhs, Graph_FloatTensor:$rhs,
                       Graph_IndexTensor:$routes);
  let assemblyFormat = "$lhs `,` $rhs `[` $routes `]`" # Types;
}

def Graph_AttentionOp : Graph_LibraryOp<"attention", [
    AttrSizedOperandSegments, AllElementTypesMatch<["query", "result"]>,
    Ruled<["adaptToTile"]>, Step<["acceptsStrides"]>]> {
  let summary = "`softmax(scale * query * key' + biases) * value`";
  let description = [{
    Query, key, value and result are `[batch..., token, head, feature]`; a key
    head may serve several consecutive query heads. Each of up to two biases
    broadcasts to `[batch..., head, query, key]`, along all of the batch or none.
    With `causal`, query `i` sees keys 0 to `i + past`. A row whose scores are all
    `-inf` gives NaN, or with `zero_masked` zeros.

    In a tile of causal queries, the first is `seeing` that many keys, and each
    later one sees one more.

    Until the graph is simplified, a bias of half operands may be `f32`.
  }];
  let arguments = (ins Graph_FloatTensor:$query, Graph_FloatTensor:$key,
                       Graph_FloatTensor:$value,
                       Variadic<Graph_FloatTensor>:$biases,
                       Optional<Index>:$seeing, F64Attr:$scale,
                       UnitAttr:$causal, UnitAttr:$zero_masked,
                       DefaultValuedAttr<I64Attr, "0">:$past);
  let assemblyFormat = "$query `,` $key `,` $value (`biases` $biases^)? "
      "`scale` $scale (`causal` $causal^)? (`past` $past^)? "
      "(`seeing` $seeing^)? (`zero_masked` $zero_masked^)?" # Types;
}

def Graph_DecodeOp : Graph_LibraryOp<"decode", [
    Ruled<>, Step<["acceptsStrides"]>]> {
  let summary = "One token's `graph.attention` over a cache, which stays in place";
  let description = [{
    The cache's key and value are `[batch, key, head, feature]`. The token's own
    stand in for them at the keys that `is_new` marks. Like the query and the
    result, they are `[batch, head, feature]`, with up to 256 features.

    The bias broadcasts to `[batch, head, key]`. A key whose bias is `-inf` need
    not be read, so the time is that of the filled part of the cache.
  }];
  let arguments = (ins Graph_FloatTensor:$query, Graph_FloatTensor:$key,
                       Graph_FloatTensor:$value, Graph_FloatTensor:$new_key,
                       Graph_FloatTensor:$new_value, Graph_Tensor:$is_new,
                       Graph_FloatTensor:$bias, F64Attr:$scale,
                       UnitAttr:$zero_masked);
  let assemblyFormat = "$query `,` $key `,` $value `with` $new_key `,` "
      "$new_value `at` $is_new `bias` $bias `scale` $scale "
      "(`zero_masked` $zero_masked^)?" # Types;
}

def Graph_AttentionGradientOp : Graph_LibraryOp<"attention_gradient", [
    SameOperandsAndResultElementType, Ruled<>, Step<["acceptsStrides"]>]> {
  let summary = "The gradients of a `graph.attention`'s query, key and value";
  let description = [{
    Takes those three, what the attention gave, and the gradient of that. All
    have one batch dimension and the same 128 features at most, and are not `f64`.
    The scale is positive, and a row that the bias masks whole has no effect.

    The result is `[batch, row, key head, feature]`. Its rows are the queries of
    each query head that a key head serves, then the keys, and then the values.
  }];
  let arguments = (ins Graph_FloatTensor:$query, Graph_FloatTensor:$key,
                       Graph_FloatTensor:$value, Graph_FloatTensor:$attended,
                       Graph_FloatTensor:$gradient,
                       Optional<Graph_FloatTensor>:$bias, F64Attr:$scale,
                       UnitAttr:$causal);
  let assemblyFormat = "$query `,` $key `,` $value `gave` $attended `,` "
      "$gradient (`bias` $bias^)? `scale` $scale (`causal` $causal^)?" # Types;
}

def Graph_ScanOp : Graph_LibraryOp<"scan", [
    AllTypesMatch<["input", "result"]>, Ruled<>, Step<>]> {
  let summary = "The running `sum`, `product`, `max` or `min` along `dim`";
  let description = "Floats may also be combined by `logaddexp`.";
  let arguments = (ins Graph_Combiner:$combiner, Graph_Tensor:$input,
                       I64Attr:$dim);
  let assemblyFormat = "$combiner $input `dim` $dim" # ResultType;
}

def Graph_ArgsortOp : Graph_LibraryOp<"argsort", [Ruled<>, Step<>]> {
  let summary = "The positions that stably sort `dim`; NaN is the largest";
  let description = [{
    The result may be just the first of them, up to 1,024, which are then found
    without sorting the rest.
  }];
  let arguments = (ins Graph_Tensor:$input, I64Attr:$dim, UnitAttr:$descending);
  let results = (outs Graph_IndexTensor:$result);
  let assemblyFormat = "$input `dim` $dim (`descending` $descending^)?" # Types;
}

def Graph_FftOp : Graph_LibraryOp<"fft", [
    SameOperandsAndResultElementType, Ruled<>, Step<>]> {
  let summary = "The discrete Fourier transform of each line, with no scaling";
  let description = [{
    A complex signal is `[batch..., n, 2]`, of `f32` or `f64`, and so is its
    spectrum. A real signal is `[batch..., n, 1]`, and its spectrum
    `[batch..., n / 2 + 1, 2]`.

    With `inverse`, it takes a spectrum and gives `n` times its signal. For a
    real signal, it ignores the imaginary parts that symmetry makes zero.
  }];
  let arguments = (ins Graph_FloatTensor:$input, UnitAttr:$inverse);
  let assemblyFormat = "(`inverse` $inverse^)? $input" # Types;
}

def Graph_ScatterOp : Graph_LibraryOp<"scatter", [
    AllTypesMatch<["input", "result"]>,
    AllElementTypesMatch<["input", "updates"]>, Ruled<["adaptToTile"]>,
    Step<["canOverwrite"]>]> {
  let summary = "Combines `updates` into the input at `indices` along `dim`";
  let description = [{
    The updates have the input's shape, but for `dim`. So have the indices, or
    else size 1 in all the dimensions after `dim`, to move whole rows. A negative
    index counts from the end, and one out of range is skipped.

    With `in_order`, the updates of an element are applied in a fixed order even
    in a call that is not deterministic.
  }];
  let arguments = (ins Graph_Combiner:$combiner, Graph_Tensor:$input,
                       Graph_IndexTensor:$indices, Graph_Tensor:$updates,
                       I64Attr:$dim, UnitAttr:$in_order);
  let assemblyFormat = "$combiner $input `[` $indices `]` `,` $updates "
      "`dim` $dim (`in_order` $in_order^)?" # Types;
}

#endif // AUTOCHUNK_GRAPH_LIBRARYOPS_TD
