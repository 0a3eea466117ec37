"""Our own definitions of the composite operators for which PyTorch's would not do.

Those choose among libraries by global flags and by device, change tensors that
their schemas call constant, or leave out checks and the dropout between
recurrent layers.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias
from unittest import mock

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.nn import functional

from autochunk._tracing import attention, experts, spectrograms

aten = torch.ops.aten

#: Takes the input's part of the gates, the state, and the weights that act on the state.
_Cell: TypeAlias = Callable[..., Sequence[Tensor]]


def _simple(
    activation: Callable[[Tensor], Tensor], x: Tensor, state: Sequence[Tensor], *weights: Any
) -> list[Tensor]:
    return [activation(x + functional.linear(state[0], *weights))]


def _gru(x: Tensor, state: Sequence[Tensor], *weights: Any) -> list[Tensor]:
    given, held = x.chunk(3, -1), functional.linear(state[0], *weights).chunk(3, -1)
    reset, keep = ((given[i] + held[i]).sigmoid() for i in range(2))
    new = (given[2] + reset * held[2]).tanh()
    return [new + keep * (state[0] - new)]


def _lstm(
    x: Tensor, state: Sequence[Tensor], weight: Tensor, bias: Any, projection: Any = None
) -> list[Tensor]:
    take, keep, new, show = (x + functional.linear(state[0], weight, bias)).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + take.sigmoid() * new.tanh()
    hidden = show.sigmoid() * memory.tanh()
    return [hidden if projection is None else functional.linear(hidden, projection), memory]


def _one_step(
    cell: _Cell, x: Tensor, state: Any, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None
) -> Any:
    is_single = isinstance(state, Tensor)
    state = cell(functional.linear(x, w_x, b_x), [state] if is_single else state, w_h, b_h)
    return state[0] if is_single else tuple(state)


def _recurrent(
    cell: _Cell,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Tensor, ...]:
    initial = [initial] if isinstance(initial, Tensor) else initial
    time, directions = int(is_batch_first), (1, -1)[: 1 + is_bidirectional]
    count = len(weights) // (layers * len(directions))
    finals: list[Sequence[Tensor]] = []
    for layer in range(layers):
        x = functional.dropout(x, dropout, training and layer > 0)
        sequences = []
        for direction in directions:
            w_x, w_h, *rest = weights[len(finals) * count :][:count]
            b_x, b_h, *projection = rest if has_biases else (None, None, *rest)
            state: Sequence[Tensor] = [part[len(finals)] for part in initial]
            outputs = []
            for step in functional.linear(x, w_x, b_x).unbind(time)[::direction]:
                state = cell(step, state, w_h, b_h, *projection)
                outputs.append(state[0])
            sequences.append(torch.stack(outputs[::direction], time))
            finals.append(state)
        x = torch.cat(sequences, -1)
    return x, *map(torch.stack, zip(*finals, strict=True))


def _native_batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> Any:
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, *rest)
    return aten._native_batch_norm_legit(x, weight, bias, mean, variance, *rest)


def _batch_norm(*args: Any) -> Any:
    return _native_batch_norm(*args[:-1])[0]


def _with_running_statistics(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float
) -> Any:
    operands = x, weight, bias, mean, variance
    if not training:
        return aten._native_batch_norm_legit_no_training(*operands, *rest)
    *results, new_mean, new_variance = aten._native_batch_norm_legit_functional(
        *operands, True, *rest
    )
    mean.copy_(new_mean)
    variance.copy_(new_variance)
    return tuple(results)


def _one_hot(x: Tensor, count: int = -1) -> Tensor:
    classes = torch.arange(x.max().item() + 1 if count == -1 else count, device=x.device)
    checked: Tensor = classes.index_select(0, x.flatten()).view(*x.shape, 1)
    return checked.eq(classes).long()


def _bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = functional.linear(y, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result: Tensor = (rows @ x.unsqueeze(-1)).squeeze(-1)
    return result if bias is None else result + bias


def _fft_in_order(op: OpOverload, x: Tensor, dims: Sequence[int], *rest: Any) -> Any:
    """PyTorch infers wrong strides unless the dimensions ascend, in memory too."""
    last = list(range(x.ndim - len(dims), x.ndim))
    return op(x.movedim(tuple(dims), last).contiguous(), last, *rest).movedim(last, tuple(dims))


_CELLS: dict[str, _Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": functools.partial(_simple, torch.tanh),
    "rnn_relu": functools.partial(_simple, torch.relu),
}
_COMPOSITES: dict[OpOverload, Callable[..., Any]] = {
    aten.batch_norm.default: _batch_norm,
    aten.bilinear.default: _bilinear,
    aten.one_hot.default: _one_hot,
    aten.stft.default: spectrograms.stft,
    aten.istft.default: spectrograms.istft,
    **{getattr(aten, k).input: functools.partial(_recurrent, x) for k, x in _CELLS.items()},
    **{
        getattr(aten, f"{k}_cell").default: functools.partial(_one_step, x)
        for k, x in _CELLS.items()
    },
}
_BELOW_AUTOGRAD: dict[OpOverload, Callable[..., Any]] = {
    **_COMPOSITES,
    aten._grouped_mm.default: experts.grouped_mm,
    aten._is_all_true.default: torch.all,
    aten._is_any_true.default: torch.any,
    aten.native_batch_norm.default: _native_batch_norm,
    aten._native_batch_norm_legit.default: _with_running_statistics,
}
#: The Python dispatcher would write these out as indexing, which rounds otherwise than their
#: kernels do, and whose gradient scatters.
_RESAMPLINGS = [
    overload
    for name in (
        *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"),
        *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
        *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    )
    for overload in (getattr(aten, name).default, getattr(aten, name).vec)
]
_ATTENTION = aten.scaled_dot_product_attention.default
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


def find_override(
    op: OpOverload, args: Sequence[Any], *, may_draw: bool
) -> Callable[..., Any] | None:
    """What to record in place of an operator that has passed autograd, or has gone round it."""
    name = op._opname
    if name.removesuffix("_") in _DROPOUTS:
        if not (args[1] and args[2]):
            return lambda x, *_: x
        return op.decompose if may_draw else None
    if op is _ATTENTION and may_draw and len(args) > 4 and args[4]:
        return attention.scaled_dot_product_attention
    if name.startswith("fft_") and op._can_decompose():
        return op.decompose
    if name.startswith("_fft_") and len(dims := list(args[1])) > 1:
        is_in_order = dims == sorted(dims) and args[0].is_contiguous()
        return None if is_in_order else functools.partial(_fft_in_order, op)
    if name == "instance_norm" and args[3] is not None:
        return op.decompose
    return _BELOW_AUTOGRAD.get(op)


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Has this thread's Python dispatcher differentiate our definitions."""
    key, thread = DispatchKey.CompositeImplicitAutograd, threading.get_ident()
    overrides = _COMPOSITES | {_ATTENTION: attention.scaled_dot_product_attention}

    def for_this_thread(op: OpOverload, ours: Callable[..., Any]) -> Callable[..., Any]:
        theirs = op.py_kernels.get(key, functools.partial(op._op_dk, key))

        def either(*args: Any, **kwargs: Any) -> Any:
            is_ours = threading.get_ident() == thread and torch.is_grad_enabled()
            return (ours if is_ours else theirs)(*args, **kwargs)

        return either

    with contextlib.ExitStack() as stack:
        for op, override in overrides.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(
                mock.patch.dict(op.py_kernels, {key: for_this_thread(op, override)})
            )
            op._dispatch_cache.clear()
        for op in _RESAMPLINGS:
            kept = {k: x for k, x in op.py_kernels.items() if k not in (key, DispatchKey.Autograd)}
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, kept, clear=True))
            op._dispatch_cache.clear()
        yield
