"""Records the ATen operators that run on stand-ins, as an FX graph.

A node's `meta` has its stand-in as "val", its "location", and for a placeholder
its "role". Composite operators such as `linear` and `einsum` stay whole unless
they have to be differentiated.
"""

from __future__ import annotations

import bisect
import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import TensorReferenceAnalysis

from autochunk._dialect.graph import Location
from autochunk._state.snapshot import TensorType, is_wrapper
from autochunk._tracing.inference import (
    UNKNOWN_NUMBERS,
    Inference,
    leaves_of,
    storage_of,
    written_by,
)
from autochunk._tracing.known import Known
from autochunk._tracing.overrides import find_override
from autochunk.errors import AutoChunkError

aten = torch.ops.aten
_AUTOCAST_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Role(NamedTuple):
    """Where a placeholder's value comes from."""

    kind: Literal["source", "tangent", "scalar", "literal"]
    #: In that order: an input's position or a weight's key, a result's position, a position on
    #: the tape, and a real tensor.
    key: Any


class _Mode(FakeTensorMode):
    # Without a GPU, PyTorch would give the whole process a mock of one that lives only as long as
    # the tracing thread. The next trace would then crash.
    avoid_device_init = False


def new_mode() -> FakeTensorMode:
    mode = _Mode(allow_fallback_kernels=False, shape_env=ShapeEnv(), static_shapes=True)
    mode.cache_enabled = False  # It is slower than that of `Inference`, and never forgets a size.
    return mode


class Recorder(TorchDispatchMode):
    def __init__(self, inference: Inference | None = None, *, may_draw: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.inference = inference or Inference(new_mode())
        self.graph = fx.Graph()
        self.location = Location("")
        #: Gives the stand-in for a real tensor that reaches an operator; else it is a literal.
        self.stand_in: Callable[[Tensor], Tensor] | None = None
        #: If set, it is asked for the values on which a size or a number depends.
        self.known: Known | None = None
        #: The storages that have been written to.
        self.written: set[Hashable] = set()
        #: Whether an operator has run outside `call`.
        self.has_strays = False
        #: Whether this thread is inside `call`.
        self.is_called = False
        self._may_draw = may_draw
        self._autocasts: list[DispatchKey] = []
        self._nodes: dict[int, tuple[fx.Node, Tensor]] = {}
        #: By storage, the float8 tensor that each has been converted from.
        self._widened: dict[Hashable, Tensor] = {}
        #: By PyTorch's symbol, the tensor that each `item()` has read.
        self._items: dict[Any, tuple[Tensor, Location]] = {}
        #: The location of each call, by the first of autograd's node numbers after it.
        self._origins: list[tuple[int, Location]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with self.inference.mode, self:
            yield

    def placeholder(self, like: TensorType, role: Role) -> Tensor:
        x = self.inference.make(like.shape, like.strides, like.dtype, like.device)
        if like.requires_grad:
            with torch._C.DisableTorchFunction():
                x.requires_grad = True
        self._add("placeholder", "x", (), {}, x).meta["role"] = role
        return x

    def placeholder_like(self, other: Tensor, role: Role | None = None) -> Tensor:
        """It lies in its storage as `other` does in its own."""
        x = self.inference.twin(other)
        self._add("placeholder", "x", (), {}, x).meta["role"] = role
        return x

    def node_of(self, x: Tensor) -> fx.Node:
        if id(x) not in self._nodes:
            raise AutoChunkError(
                f"{self.location.module} uses a tensor without data, which another tracer has left"
            )
        return self._nodes[id(x)][0]

    def call(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Runs one of PyTorch's functions on stand-ins."""
        was_called, self.is_called = self.is_called, True
        self._autocasts = [
            x for name, x in _AUTOCAST_KEYS.items() if torch.is_autocast_enabled(name)
        ]
        try:
            if not torch.is_grad_enabled():
                with torch._C._AutoDispatchBelowAutograd():
                    return function(*args, **kwargs)
            with torch._C._EnablePythonDispatcher():
                return function(*args, **kwargs)
        finally:
            self.is_called, self._autocasts = was_called, []
            self._origins.append((torch._C._autograd._get_sequence_nr(), self.location))

    def assign_data(self, x: Tensor, data: Tensor) -> None:
        """Does `x.data = data`."""
        if is_wrapper(x) or is_wrapper(data):
            raise AutoChunkError(f"{self.location.module} changes a {type(x).__name__}")
        alias = data.detach()
        self._freeze(x)
        x.data = alias
        x.fake_device = alias.device  # type: ignore[attr-defined]
        self._nodes[id(x)] = self.node_of(alias), x

    def add_assertions(self) -> None:
        """Makes an operator of each `torch._check` that had to wait for a tensor's value."""
        assert self.inference.mode.shape_env
        for checks in self.inference.mode.shape_env.deferred_runtime_asserts.values():
            for check in checks:
                symbols = sorted(check.expr.free_symbols, key=str)
                if symbols and all(symbol in self._items for symbol in symbols):
                    self.location = self._items[symbols[0]][1]
                    self.call(self._assert, (check.expr, symbols), {})

    def _assert(self, condition: Any, symbols: Sequence[Any]) -> None:
        types = {x: torch.int64 if x.is_integer else torch.float64 for x in symbols}
        tensors = {x: self._items[x][0].to(dtype) for x, dtype in types.items()}
        holds = sympy_interp(TensorReferenceAnalysis, tensors, condition)
        aten._assert_async.msg(holds, "a torch._check in the model has failed")

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(hasattr(cls, "__tensor_flatten__") for cls in types):
            return self._unwrap(op, args, kwargs or {})
        if op is torch.ops.prim.device.default:
            return torch.device("meta") if self.inference.is_in_kernel else args[0].fake_device
        with torch._C.DisableTorchFunction():
            return self._dispatch(op, args, kwargs or {})

    def _unwrap(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Leaves an operator to a tensor's own class, which runs others on its parts."""
        if any(map(is_wrapper, written_by(op, args, kwargs))):
            raise AutoChunkError(f"{self.location.module} changes a {type(args[0]).__name__}")
        with self:
            return op.decompose(*args, **kwargs)  # Which is NotImplemented unless it is composite.

    def _narrowed(self, x: Tensor, result: Tensor) -> Tensor | None:
        """Layerwise casting widens a float8 weight, and later rounds it back to what it was."""
        if x.itemsize == 1 and x.is_floating_point() and result.is_floating_point():
            if result.itemsize > 1 and result.stride() == x.stride():
                with self:
                    self._widened[storage_of(result)] = aten.alias(x)
        elif (before := self._widened.get(storage_of(x))) is not None:
            is_whole = (x.shape, x.stride()) == (before.shape, before.stride())
            is_alike = (result.dtype, result.device) == (before.dtype, before.device)
            if is_whole and is_alike and self.written.isdisjoint(map(storage_of, (x, before))):
                with self:
                    return aten.alias(before)  # type: ignore[no-any-return]
        return None

    def _dispatch(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        self.has_strays |= not self.is_called
        if op is aten.lift_fresh.default:
            return args[0] if isinstance(args[0], FakeTensor) else self.literal(args[0])
        tensors = [x for x in leaves_of((*args, *kwargs.values())) if isinstance(x, Tensor)]
        if not all(isinstance(x, FakeTensor) for x in tensors):
            args, kwargs = fx.node.map_aggregate((args, kwargs), self._stand_in_if_real)
            return self._dispatch(op, args, kwargs)

        if op._opname in ("to", "_to_copy") and not tensors:  # `vmap` converts a Python number.
            with self:
                return op(torch.tensor(args[0], dtype=_WIDEST[type(args[0])]), *args[1:], **kwargs)
        expansion = find_override(op, args, may_draw=self._may_draw)
        if self._autocasts and self._hides_casts(op, tensors):
            with torch.overrides.enable_reentrant_dispatch(), self:
                return (expansion or op.decompose)(*args, **kwargs)
        if expansion:
            with self:
                return expansion(*args, **kwargs)

        if self.known and (result := self.known.resolve(op, args, kwargs)) is not None:
            return result
        if not self.is_called and (gradient := torch._C._current_autograd_node()):
            index = bisect.bisect(
                self._origins, gradient._sequence_nr(), key=operator.itemgetter(0)
            )
            self.location = self._origins[index][1] if index < len(self._origins) else self.location
        operands = fx.node.map_aggregate((args, kwargs), self.node_if_tensor)
        target = op
        if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
            self._freeze(args[0])
            view = getattr(aten, op._opname[:-1], None)
            target = getattr(view, op._overloadname, op) if "resize" not in op._opname else op
        result = self.inference.run(op, args, kwargs)
        if (
            op._opname in ("to", "_to_copy")
            and (same := self._narrowed(args[0], result)) is not None
        ):
            return same
        if target._schema.is_mutable and op is not aten.detach_.default:
            self.written.update(map(storage_of, written_by(op, args, kwargs)))

        leaves = leaves_of([result])
        if isinstance(result, UNKNOWN_NUMBERS) and op._opname in ("item", "_local_scalar_dense"):
            self._items |= dict.fromkeys(result.node.expr.free_symbols, (args[0], self.location))
        is_effect = tensors and not op._schema.returns
        if is_effect or any(isinstance(x, (Tensor, *UNKNOWN_NUMBERS)) for x in leaves):
            self._add("call_function", target, *operands, result)
        return result

    def _hides_casts(self, op: OpOverload, tensors: Sequence[Tensor]) -> bool:
        """Whether `op` is made of others, for which autocast may have rules that it lacks."""
        has_rule = any(map(op.has_kernel_for_dispatch_key, self._autocasts))
        is_view = any(x.alias_info for x in op._schema.returns)
        return (
            op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
            and not op.has_kernel_for_dispatch_key(DispatchKey.CPU)
            and any(x.is_floating_point() for x in tensors)
            and not (has_rule or is_view or "dropout" in op._opname)
        )

    def _stand_in_if_real(self, x: Any) -> Any:
        is_real = isinstance(x, Tensor) and not isinstance(x, FakeTensor)
        return (self.stand_in or self.literal)(x) if is_real else x

    def node_if_tensor(self, x: Any) -> Any:
        return self.node_of(x) if isinstance(x, Tensor) else x

    def literal(self, real: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            with torch.utils._python_dispatch._disable_current_modes():
                real = real.detach().clone()
            x: Tensor = aten.lift_fresh(real)
        self._add("placeholder", "x", (), {}, x).meta["role"] = Role("literal", real)
        return x

    def _freeze(self, x: Tensor) -> None:
        """Keeps the present sizes of `x` with its node, before they change."""
        self.node_of(x).meta["val"] = self.inference.alias(x)

    def _add(self, kind: str, target: Any, args: Any, kwargs: Any, result: Any) -> fx.Node:
        node = self.graph.create_node(kind, target, args, kwargs, f"v{len(self.graph.nodes)}")
        node.meta.update(val=result, location=self.location)
        if isinstance(result, Tensor):
            self._nodes[id(result)] = node, result
        elif isinstance(result, tuple | list):
            for i, part in enumerate(result):
                if isinstance(part, Tensor):
                    self._add("call_function", operator.getitem, (node, i), {}, part)
        return node
