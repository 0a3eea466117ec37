"""Makes single library calls on a backend, with tensors on PyTorch's default device as operands.

The structures mirror include/autochunk/Runtime/Library. Each builder returns a
`Call` on random operands, which also knows how PyTorch computes the same result.
"""

import ctypes
import functools
import math
import os
from pathlib import Path

import pytest
import torch
from torch.nn import functional

LIBRARIES = Path(
    os.environ.get("AUTOCHUNK_TEST_LIBRARIES", Path(__file__).parents[3] / "build/lib")
)

f16, bf16, f32, f64 = FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.bool, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8]
SLOPE = 0.3
ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
    "erf gelu": functional.gelu,
    "silu": functional.silu,
    "quick gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "leaky relu": lambda x: functional.leaky_relu(x, SLOPE),
    "relu6": functional.relu6,
    "squared relu": lambda x: x.relu().square(),
    "hardswish": lambda x: x * functional.relu6(x + 3) / 6,
    "mish": functional.mish,
    "elu": functional.elu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
COMBINERS = ["replace", "sum", "prod", "amax", "amin"]
GUARD_BYTES = 4096

# Relative L2 errors: a few roundings to each type.
TOLERANCES = {f16: 1e-3, bf16: 8e-3, f32: 5e-6, f64: 1e-13}
TF32_TOLERANCE = 1e-3


def only_on(device):
    return pytest.mark.parametrize("device", [device], indirect=True)


def each(cases):
    return pytest.mark.parametrize(("args", "options"), cases.values(), ids=cases.keys())


def case(*args, **options):
    return args, options


def optional(ctype, name):
    """The groups of fields of a std::optional: its value, and whether it has one."""
    return (ctype, name), (flag, f"{name}IsSet")


def struct(kind, *groups):
    fields = [(name, ctype) for ctype, names in groups for name in names.split()]
    return type("Problem", (ctypes.Structure,), {"_fields_": fields, "kind": kind})


i32, i64, flag = ctypes.c_int32, ctypes.c_int64, ctypes.c_bool
Conv = struct(
    0,
    (i32, "type rank"),
    (i64, "batch inChannels outChannels groups"),
    (i64 * 3, "input output window strides dilations padLow padHigh"),
    (i64 * 5, "filterStrides"),
    (flag, "hasBias hasResidual"),
    (i32, "activation"),
    (flag, "allowTF32"),
    *optional(ctypes.c_double, "slope"),
    *optional(i64 * 3, "pitches"),
)
Matmul = struct(
    1,
    (i32, "type outputType batchRank"),
    (i64 * 4, "batch"),
    (i64, "m n k"),
    (i64 * 6, "lhsStrides rhsStrides"),
    (flag, "hasBias hasResidual"),
    (i32, "activation"),
    (flag, "allowTF32"),
    *optional(ctypes.c_double, "slope"),
    *optional(i64 * 2, "spacing"),
)
Attention = struct(
    2,
    (i32, "type"),
    (i64, "batch heads keyHeads queries keys headSize valueSize"),
    (i64 * 3, "queryStrides keyStrides valueStrides"),
    (i32, "numBiases"),
    (i64 * 4 * 2, "biasStrides"),
    (ctypes.c_double, "scale"),
    (flag, "causal zeroMaskedRows allowTF32"),
    *optional(i64, "seeing"),
)
Scan = struct(3, (i32, "type"), (i64, "outer length inner"), (i32, "combiner"))
Argsort = struct(
    4, (i32, "type"), (i64, "outer length inner"), (flag, "descending"), *optional(i64, "count")
)
Scatter = struct(
    5,
    (i32, "type"),
    (i64, "outer length updates inner"),
    (i32, "combiner"),
    *optional(flag, "movesRows"),
    *optional(flag, "inOrder"),
)
FilterGradient = struct(6, (Conv, "conv"), (i32, "outputType"), (flag, "hasAccumulator"))
FilterGradient.allowTF32 = property(lambda self: self.conv.allowTF32)
AttentionGradient = struct(10, (Attention, "attention"))
GatedMatmul = struct(11, (Matmul, "product"), (i32, "type"), (i64, "repeats"))
NormedConv = struct(
    12, (Conv, "conv"), (i32, "prologue"), (flag, "isPerImage hasMoments hasAccumulator")
)
AttentionGradient.allowTF32 = NormedConv.allowTF32 = False
GatedMatmul.allowTF32 = property(lambda self: self.product.allowTF32)
Header = struct(None, (i32, "problemKind"), (ctypes.c_void_p, "problem"), (i64, "workspaceBytes"))


@functools.cache
def library():
    harness = ctypes.CDLL(str(LIBRARIES / "libautochunk_harness.so"))
    harness.getGrant.restype = i64
    harness.createExecutor.restype = harness.run.restype = ctypes.c_char_p
    harness.run.argtypes = [ctypes.c_void_p] * 7
    return harness


def check(message):
    if message:
        raise RuntimeError(message.decode())


class Call:
    """One problem, with its executor and workspace. `reference(*inputs)` is PyTorch's answer."""

    def __init__(self, problem, inputs, output, reference=None):
        self.problem, self.inputs, self.output, self.reference = problem, inputs, output, reference
        self.header = Header(problem.kind, ctypes.addressof(problem))
        device = int(output.is_cuda)
        self.grant(library().getGrant(ctypes.byref(self.header), device))
        self.executor = ctypes.c_void_p()
        check(library().createExecutor(device, ctypes.byref(self.executor)))

    def __del__(self):
        library().destroyExecutor(self.executor)

    def grant(self, size):
        self.header.workspaceBytes = size
        self.workspace = torch.full((size + GUARD_BYTES,), 255, dtype=torch.uint8)
        return self

    def run(self, output=None, seconds=None):
        """Enqueues the call on the current stream."""
        output = self.output if output is None else output
        inputs = (ctypes.c_void_p * 7)(*(None if x is None else x.data_ptr() for x in self.inputs))
        check(
            library().run(
                self.executor,
                ctypes.byref(self.header),
                inputs,
                output.data_ptr(),
                self.workspace.data_ptr(),
                torch.cuda.current_stream().cuda_stream if output.is_cuda else None,
                seconds,
            )
        )
        return output

    def profile(self):
        """Returns the seconds that the backend's own profile gives the call."""
        seconds = ctypes.c_double()
        self.run(seconds=ctypes.byref(seconds))
        return seconds.value

    def compare(self):
        """Returns our result, from poisoned memory, and PyTorch's in f64."""
        expected = self.reference(*(None if x is None else x.double() for x in self.inputs))
        in_place = any(x is self.output for x in self.inputs)
        before = self.output.clone() if in_place else math.nan
        # The tuning run would add to an output that is also an operand.
        self.run()
        self.output[...] = before
        self.workspace.fill_(255)
        self.run()
        assert (self.workspace[-GUARD_BYTES:] == 255).all(), "the workspace was overrun"
        if not self.output.is_contiguous():
            own, whole = ((~x.isnan()).sum() for x in (self.output, self.output._base))
            assert own == whole, "the gaps in the output were written"
        return self.output, expected


def assert_matches(call):
    actual, expected = call.compare()
    assert torch.equal(actual.isnan(), expected.isnan())
    error = (actual - expected).nan_to_num().norm() / expected.nan_to_num().norm()
    assert error < (TF32_TOLERANCE if call.problem.allowTF32 else TOLERANCES[actual.dtype])


def random(shape, dtype, offset=0, scale=1.0):
    """A normal sample that starts `offset` elements past an aligned address."""
    storage = torch.empty(math.prod(shape) + offset, dtype=dtype)
    return storage.normal_(std=scale)[offset:].view(shape)


def make_epilogue(shape, dtype, bias, residual, activation, offset):
    """Returns bias, residual, output, the problem's flags, and the epilogue in PyTorch."""
    output = random(shape, dtype, offset)
    operands = (
        random(shape[-1:], dtype, offset) if bias else None,
        {None: None, "in place": output}.get(residual) if residual != "apart" else output.clone(),
    )

    def finish(x, *terms):
        for term in terms:
            x = x if term is None else x + term
        return ACTIVATIONS[activation](x)

    flags = (bias, residual is not None, list(ACTIVATIONS).index(activation))
    return operands, output, flags, finish


def conv(dtype, shape, channels, window, *, stride=1, dilation=1, pads=None, groups=1,
         bias=True, residual=None, activation=None, tf32=False, offset=0,
         filter_order=None, gaps=None):  # fmt: skip
    """`shape` is [batch, spatial..., channels]; `pads` has a (low, high) for each spatial.

    `filter_order` lists the filter's dimensions from outermost to innermost in memory. `gaps` are
    the channels that lie unused after each pixel of the input, the residual and the output.
    """
    batch, *sizes, depth = shape
    rank = len(sizes)
    window = (window,) * rank if isinstance(window, int) else window
    pads = pads or [(dilation * (w // 2),) * 2 for w in window]
    outputs = [
        (size + sum(pad) - dilation * (w - 1) - 1) // stride + 1
        for size, pad, w in zip(sizes, pads, window, strict=True)
    ]
    fan_in = math.prod(window) * depth // groups
    weight = random((channels, *window, depth // groups), dtype, offset, fan_in**-0.5)
    if filter_order:
        weight = torch.empty_permuted(weight.shape, filter_order, dtype=dtype).copy_(weight)
    terms, output, flags, finish = make_epilogue(
        (batch, *outputs, channels), dtype, bias, residual, activation, offset
    )

    def reference(x, weight, *terms):
        x, padding = x.movedim(-1, 1), [low for low, _ in pads]
        if any(low != high for low, high in pads):
            x, padding = functional.pad(x, [p for pad in reversed(pads) for p in pad]), 0
        convolve = getattr(functional, f"conv{rank}d")
        y = convolve(x, weight.movedim(-1, 1), None, stride, padding, dilation, groups)
        return finish(y.movedim(1, -1), *terms)

    spatial = (sizes, outputs, window, [stride] * rank, [dilation] * rank, *zip(*pads, strict=True))
    problem = Conv(
        DTYPES.index(dtype), rank, batch, depth, channels, groups,
        *map(tuple, spatial), weight.stride(), *flags, tf32, SLOPE, True,
    )  # fmt: skip
    x, (bias, added) = random(shape, dtype, offset), terms
    if gaps:
        x, output = spread(x, gaps[0]), spread(output, gaps[2])
        added = {None: None, "in place": output}.get(residual, spread(output, gaps[1]))
        problem.pitches = tuple(
            t.stride(-2) for t in (x, output if added is None else added, output)
        )
        problem.pitchesIsSet = True
    return Call(problem, [x, weight, bias, added], output, reference)


def spread(images, gap):
    """A copy with `gap` channels of NaN after each pixel."""
    return functional.pad(images, (0, gap), value=math.nan)[..., : -gap or None]


class NormedCall(Call):
    """Its last input is where its moments go."""

    def compare(self):
        output, expected = super().compare()
        if self.problem.hasMoments:
            *_, accumulator, moments = self.inputs
            pixels = output.double().flatten(1, -2)
            if accumulator is not None:
                pixels = torch.cat([self.earlier, pixels], 1)
            torch.testing.assert_close(moments, find_moments(pixels), rtol=2e-5, atol=2e-5)
        return output, expected


def find_moments(pixels):
    variance, mean = torch.var_mean(pixels, 1, correction=0)
    count = torch.full_like(mean, pixels.shape[1])
    return torch.stack([count, mean, variance * count]).float()


def normed_conv(dtype, shape, *args, prologue="silu", per_image=True, moments=None, **options):
    """Takes the arguments of `conv`. `moments` may be "alone" or "merged"."""
    plain = conv(dtype, shape, *args, **options)
    batch, channels = shape[0], plain.output.shape[-1]
    if plain.inputs[2] is not None:  # Means that are large beside their spread.
        plain.inputs[2][::5] += 30 * (moments is not None)
    affine = random((batch if per_image else 1, 2, shape[-1]), f32)
    earlier = random((batch, 100, channels), f64) + 3
    inputs = [
        *plain.inputs,
        affine,
        find_moments(earlier) if moments == "merged" else None,
        torch.full((3, batch, channels), math.nan) if moments else None,
    ]

    def reference(x, weight, bias, residual, affine, *_):
        scale, shift = affine.view(-1, *[1] * (x.dim() - 2), 2, shape[-1]).unbind(-2)
        x = ACTIVATIONS[prologue](x * scale + shift)
        return plain.reference(x.to(dtype).double(), weight, bias, residual)

    flags = (per_image, moments is not None, moments == "merged")
    problem = NormedConv(plain.problem, list(ACTIVATIONS).index(prologue), *flags)
    call = NormedCall(problem, inputs, plain.output, reference)
    call.earlier = earlier
    return call


def filter_gradient(dtype, *args, output_type=None, accumulator=None, **options):
    """Takes the arguments of `conv`, and ignores those for its epilogue."""
    forward = conv(dtype, *args, **options | {"bias": False, "residual": None, "activation": None})
    x, weight, *_ = forward.inputs
    (_, added), output, _, finish = make_epilogue(
        weight.shape, output_type or dtype, False, accumulator, None, options.get("offset", 0)
    )

    def reference(x, gradient, added):
        filters = weight.double().requires_grad_()
        with torch.enable_grad():
            return finish(
                torch.autograd.grad(forward.reference(x, filters), filters, gradient)[0], added
            )

    problem = FilterGradient(forward.problem, DTYPES.index(output.dtype), added is not None)
    gradient = forward.output.normal_(std=(forward.output[..., 0].numel()) ** -0.5)
    if options.get("tf32"):  # Values that TF32 holds: a short sum does not average out rounding.
        for operand in (x, gradient):
            operand.copy_(operand.half())
    return Call(problem, [x, gradient, added], output, reference)


def matmul(dtype, lhs, rhs, *, transposed="", output_type=None, bias=False, residual=None,
           activation=None, tf32=False, offset=0, skipped=0, gaps=None):  # fmt: skip
    """`lhs` and `rhs` are shapes; those named in `transposed` are stored column-major.

    Some rows of each left matrix are `skipped`. `gaps` are the rows and columns that lie unused
    after each matrix of the output.
    """
    batch = torch.broadcast_shapes(lhs[:-2], rhs[:-2])
    (m, k), n = lhs[-2:], rhs[-1]

    def operand(name, shape, scale):
        if name in transposed:
            matrix = random((*shape[:-2], shape[-1], shape[-2]), dtype, offset, scale).mT
        else:
            matrix = random(shape, dtype, offset, scale)
        return matrix.expand(*batch, -1, -1)

    a, b = operand("lhs", lhs, 1)[..., skipped:, :], operand("rhs", rhs, k**-0.5)
    m -= skipped
    output_type = output_type or dtype
    terms, output, flags, finish = make_epilogue(
        (*batch, m, n), output_type, bias, residual, activation, offset
    )
    problem = Matmul(
        DTYPES.index(dtype), DTYPES.index(output_type), len(batch), tuple(batch),
        m, n, k, a.stride(), b.stride(), *flags, tf32, SLOPE, True,
    )  # fmt: skip
    if gaps:
        output = output.new_full((*batch, m + gaps[0], n + gaps[1]), math.nan)[..., :m, :n]
        problem.spacing, problem.spacingIsSet = (n + gaps[1], gaps[0]), True
    return Call(problem, [a, b, *terms], output, lambda a, b, *terms: finish(a @ b, *terms))


def gated_matmul(dtype, *args, gate, gate_type=None, activation=None, **options):
    """Takes the arguments of `matmul`, and the shape of the gate."""
    plain = matmul(dtype, *args, activation=activation, **options)
    factors = random(gate, gate_type or dtype, options.get("offset", 0))

    def reference(a, b, bias, residual, factors):
        result = plain.reference(a, b, bias) * factors
        return result if residual is None else result + residual

    repeats = plain.output.numel() // factors.numel()
    problem = GatedMatmul(plain.problem, DTYPES.index(factors.dtype), repeats)
    return Call(problem, [*plain.inputs, factors], plain.output, reference)


def attention(dtype, batch, heads, queries, size, *, keys=None, key_heads=None, value_size=None,
              biases=(), scale=None, causal=False, zero_masked=False, tf32=False,
              offset=0, seeing=None):  # fmt: skip
    """Query, key and value are slices of one projection. A bias is a tensor or a shape."""
    keys, key_heads, value_size = keys or queries, key_heads or heads, value_size or size
    scale = size**-0.5 if scale is None else scale
    widths = [heads * size, key_heads * size, key_heads * value_size]
    q, k, v = random((batch, max(queries, keys), sum(widths)), dtype, offset).split(widths, -1)
    q = q[:, :queries].unflatten(-1, (heads, -1))
    k, v = (x[:, :keys].unflatten(-1, (key_heads, -1)) for x in (k, v))
    biases = [random(b, dtype, offset) if isinstance(b, tuple) else b for b in biases]
    biases = [b.expand(batch, heads, queries, keys) for b in biases]

    def reference(q, k, v, *biases):
        k, v = (x.repeat_interleave(heads // key_heads, 2) for x in (k, v))
        scores = sum(biases, torch.einsum("bqhd,bkhd->bhqk", q, k) * scale)
        if causal:
            hidden = torch.ones(queries, keys, dtype=torch.bool).triu(seeing or 1)
            scores = scores.masked_fill(hidden, -math.inf)
        weights = scores.softmax(-1)
        if zero_masked:
            weights = weights.masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
        return torch.einsum("bhqk,bkhd->bqhd", weights, v)

    problem = Attention(
        DTYPES.index(dtype), batch, heads, key_heads, queries, keys, size, value_size,
        *(x.stride()[:3] for x in (q, k, v)), len(biases), tuple(b.stride() for b in biases),
        scale, causal, zero_masked, tf32, seeing or 0, seeing is not None,
    )  # fmt: skip
    output = random((batch, queries, heads, value_size), dtype, offset)
    return Call(problem, [q, k, v, *biases], output, reference)


def attention_gradient(dtype, *args, **options):
    """Takes the arguments of `attention`."""
    forward = attention(dtype, *args, zero_masked=True, **options)
    q, k, v, *biases = forward.inputs
    result = forward.reference(*(x.double() for x in forward.inputs)).to(dtype).contiguous()
    gradient = random(result.shape, dtype, options.get("offset", 0))

    def reference(q, k, v, _, gradient, bias):
        leaves = [x.requires_grad_() for x in (q, k, v)]
        if bias is not None:  # Autograd would give NaN for a row that is all masked.
            is_masked = bias.isneginf().all(-1, keepdim=True)
            gradient = gradient.masked_fill(is_masked.transpose(1, 2), 0)
            bias = bias.masked_fill(is_masked, 0)
        with torch.enable_grad():
            result = forward.reference(*leaves, *[bias] * len(biases))
            of_q, *others = torch.autograd.grad(result, leaves, gradient)
        of_q = of_q.unflatten(2, (k.shape[2], -1)).movedim(3, 1).flatten(1, 2)
        return torch.cat([of_q, *others], 1)

    rows = q.shape[2] // k.shape[2] * q.shape[1] + 2 * k.shape[1]
    output = random((len(q), rows, *k.shape[2:]), dtype)
    inputs = [q, k, v, result, gradient, biases[0] if biases else None]
    return Call(AttentionGradient(forward.problem), inputs, output, reference)
