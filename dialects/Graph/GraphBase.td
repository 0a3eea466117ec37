//===- GraphBase.td - The graph dialect and its enums ------*- tablegen -*-===//

#ifndef AUTOCHUNK_GRAPH_BASE_TD
#define AUTOCHUNK_GRAPH_BASE_TD

include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Graph_Dialect : Dialect {
  let name = "graph";
  let cppNamespace = "::autochunk::graph";
  let summary = "Neural networks on tensors of static shape";
  let description = [{
    A model is a module with one function, `@main`, and these attributes:

    | attribute | on | meaning |
    |---|---|---|
    | `graph.version` | module | the format version, 1 |
    | `graph.weights` | module | the safetensors file, relative to the model's |
    | `graph.phase` | module | the last that a pass reached: `"simplified"`, `"fused"` or `"chunked"` |
    | `graph.name` | arguments, results | the tensor's name |
    | `graph.host` | arguments, results, `tensor.empty` | it lies on the host |
    | `graph.gradient` | arguments | it is the gradient of a result |
    | `graph.gradient` | results | it is the gradient of an `"input"` or a `"weight"` |

    A model with gradients is a training step: a forward pass, which gives the
    other results from the other arguments, and then a backward pass.

    An op's location is `loc("module.path"("file.py":line:column))`.

    Elements are `f16`, `bf16`, `f32`, `f64`, `i1`, the signed `i8` to `i64`
    and the unsigned `ui8` to `ui64`. Half types compute in `f32`, and only a
    `graph.cast` is sure to round to them.
  }];
  let dependentDialects = [
    "::mlir::affine::AffineDialect", "::mlir::arith::ArithDialect",
    "::mlir::func::FuncDialect", "::mlir::scf::SCFDialect",
    "::mlir::tensor::TensorDialect"
  ];
  let hasOperationAttrVerify = 1;
}

def Graph_Tensor : Type<
    CPred<"::autochunk::graph::isModelTensor($_self)">,
    "a tensor of numbers with a static shape, a rank of at most 16 and at most "
    "2^48 elements", "::mlir::RankedTensorType">;
class Graph_TensorOf<list<Type> elements, string summary>
    : ConfinedType<Graph_Tensor, [RankedTensorOf<elements>.predicate], summary,
                   "::mlir::RankedTensorType">;
def Graph_FloatTensor
    : Graph_TensorOf<[AnyFloat], "a tensor of floats with a static shape">;
def Graph_IndexTensor
    : Graph_TensorOf<[I64], "a tensor of i64 with a static shape">;

// An enum whose cases are given as [C++ name, keyword].
class Graph_Enum<string name, string summary, list<list<string>> cases>
    : I32EnumAttr<name, summary, !foreach(i, !range(cases),
          I32EnumAttrCase<cases[i][0], i, cases[i][1]>)> {
  let cppNamespace = "::autochunk::graph";
}

// Ordered by arity: getArity and isPredicate rely on it.
def Graph_Function : Graph_Enum<"Function", "a scalar function", [
  ["Neg", "neg"], ["Abs", "abs"], ["Sign", "sign"], ["Relu", "relu"],
  ["Not", "not"], ["Floor", "floor"], ["Ceil", "ceil"], ["Round", "round"],
  ["Trunc", "trunc"], ["Exp", "exp"], ["Expm1", "expm1"], ["Log", "log"],
  ["Log1p", "log1p"], ["Sqrt", "sqrt"], ["Rsqrt", "rsqrt"], ["Sin", "sin"],
  ["Cos", "cos"], ["Tan", "tan"], ["Asin", "asin"], ["Acos", "acos"],
  ["Atan", "atan"], ["Sinh", "sinh"], ["Cosh", "cosh"], ["Tanh", "tanh"],
  ["Asinh", "asinh"], ["Acosh", "acosh"], ["Atanh", "atanh"], ["Erf", "erf"],
  ["Erfc", "erfc"], ["Sigmoid", "sigmoid"], ["Silu", "silu"], ["Gelu", "gelu"],
  ["GeluTanh", "gelu_tanh"], ["Lgamma", "lgamma"], ["IsNan", "isnan"],
  ["IsInf", "isinf"],
  ["Eq", "eq"], ["Ne", "ne"], ["Lt", "lt"], ["Le", "le"], ["Gt", "gt"],
  ["Ge", "ge"], ["Add", "add"], ["Sub", "sub"], ["Mul", "mul"], ["Div", "div"],
  ["FloorDiv", "floordiv"], ["Rem", "rem"], ["Mod", "mod"], ["Pow", "pow"],
  ["Max", "max"], ["Min", "min"], ["Atan2", "atan2"], ["Hypot", "hypot"],
  ["CopySign", "copysign"], ["NextAfter", "nextafter"], ["And", "and"],
  ["Or", "or"], ["Xor", "xor"], ["Shl", "shl"], ["Shr", "shr"],
  ["Select", "select"]]>;

def Graph_Reducer : Graph_Enum<"Reducer", "a reduction", [
  ["Sum", "sum"], ["Mean", "mean"], ["Product", "product"], ["Max", "max"],
  ["Min", "min"], ["ArgMax", "argmax"], ["ArgMin", "argmin"],
  ["Moments", "moments"], ["ExpSum", "expsum"]]>;

def Graph_Combiner : Graph_Enum<"Combiner", "a way to combine two values", [
  ["Replace", "replace"], ["Sum", "sum"], ["Product", "product"],
  ["Max", "max"], ["Min", "min"], ["LogAddExp", "logaddexp"]]>;

def Graph_Activation : Graph_Enum<"Activation", "an activation", [
  ["None", "none"], ["Relu", "relu"], ["GeluTanh", "gelu_tanh"],
  ["Gelu", "gelu"], ["Silu", "silu"], ["QuickGelu", "quick_gelu"],
  ["LeakyRelu", "leaky_relu"], ["Relu6", "relu6"],
  ["SquaredRelu", "squared_relu"], ["HardSwish", "hardswish"], ["Mish", "mish"],
  ["Elu", "elu"], ["Sigmoid", "sigmoid"], ["Tanh", "tanh"]]>;

def Graph_PadMode : Graph_Enum<"PadMode", "a padding mode", [
  ["Constant", "constant"], ["Reflect", "reflect"],
  ["Replicate", "replicate"]]>;

def Graph_Interpolation : Graph_Enum<"Interpolation", "an interpolation", [
  ["Nearest", "nearest"], ["Linear", "linear"], ["Cubic", "cubic"]]>;

def Graph_Rounding : Graph_Enum<"Rounding", "a way to round", [
  ["Floor", "floor"], ["Ceil", "ceil"], ["HalfDown", "half_down"],
  ["HalfUp", "half_up"]]>;

def Graph_Home : Graph_Enum<"Home", "the place of a weight", [
  ["Device", "device"], ["Host", "host"], ["Streamed", "streamed"],
  ["Kept", "kept"]]>;

def Graph_Side : Graph_Enum<"Side", "an end of the link", [
  ["Device", "device"], ["Host", "host"]]>;

#endif // AUTOCHUNK_GRAPH_BASE_TD
