"""Runs a compiled model on PyTorch's tensors, through the runtime's C API."""

import contextlib
import ctypes
import functools
import math
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from autochunk import _native, _versions
from autochunk._native import host, sharing, sides
from autochunk._native.files import COMPLEX_SUFFIX, as_stored
from autochunk.errors import (
    AutoChunkError,
    DamagedModelError,
    FailedCheckError,
    IndexOutOfRangeError,
)
from autochunk.report import Report, parse_report

_DTYPES = tuple(host.element_types())
# These mirror include/autochunk/Runtime/autochunk.h.
_TARGETS = ("cpu", "cuda")
INPUT_ALIGNMENT, OUTPUT_ALIGNMENT = 16, 256
_INPUT, _OUTPUT, _WEIGHT = range(3)
_PASSES = {"run": 0, "forward": 1, "backward": 2}
_DETERMINISTIC, _WAIT_FOR_FAULTS = 4, 8

Pointers: TypeAlias = "ctypes.Array[c_void_p]"


_ERRORS = {
    2: DamagedModelError,
    3: DamagedModelError,
    6: torch.OutOfMemoryError,
    7: IndexOutOfRangeError,
    10: FailedCheckError,
}


class _TensorInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int),
        ("rank", c_size_t),
        ("shape", POINTER(c_int64)),
        ("order", POINTER(c_int64)),
        ("bytes", c_size_t),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        ("inputs", POINTER(c_void_p)),
        ("num_inputs", c_size_t),
        ("outputs", POINTER(c_void_p)),
        ("num_outputs", c_size_t),
        ("weights", POINTER(c_void_p)),
        ("num_weights", c_size_t),
        ("arena", c_void_p),
        ("arena_bytes", c_size_t),
        ("stream", c_void_p),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    library = _native.open_runtime()
    prototypes: dict[str, tuple[Any, ...]] = {
        "version": (c_char_p,),
        "model_open": (c_int, c_char_p, c_int, POINTER(c_void_p)),
        "model_close": (None, c_void_p),
        "model_target": (c_int, c_void_p),
        "model_arena_bytes": (c_size_t, c_void_p),
        "model_num_tensors": (c_size_t, c_void_p, c_int),
        "model_tensor_info": (c_int, c_void_p, c_int, c_size_t, POINTER(_TensorInfo)),
        "model_tensor_is_on_host": (c_int, c_void_p, c_int, c_size_t),
        "model_host_bytes": (c_size_t, c_void_p),
        "model_release_host_memory": (c_int, c_void_p),
        "model_pinning_refusal": (c_char_p, c_void_p),
        "model_call": (c_int, c_void_p, POINTER(_Call), c_uint),
        "pin_memory": (c_int, c_int, c_int, c_void_p, c_size_t, POINTER(c_void_p)),
        "unpin_memory": (None, c_void_p),
        "describe_machine": (c_int, c_int, c_int, POINTER(c_char_p)),
    }
    for name, (result, *arguments) in prototypes.items():
        function = getattr(library, f"autochunk_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def version() -> str:
    return str(_library().autochunk_version().decode())


def _check(status: int) -> None:
    if status:
        message = _library().autochunk_last_error().decode(errors="replace")
        raise _ERRORS.get(status, AutoChunkError)(message)


def _name_device(device: torch.device) -> tuple[int, int]:
    if device.type == "cuda":
        _versions.check_cuda(torch.version.cuda)
    return _TARGETS.index(device.type), device.index or 0


def describe_device(device: torch.device) -> str:
    """Its name, and the versions of the libraries that its backend has opened."""
    text = c_char_p()
    _check(_library().autochunk_python_describe_device(*_name_device(device), byref(text)))
    return (text.value or b"").decode()


@functools.cache
def describe_machine(device: torch.device) -> str:
    """Its rates, as `--machine` reads them. A GPU is measured once, and then found on disk."""
    _check(_library().autochunk_describe_machine(*_name_device(device), byref(text := c_char_p())))
    return (text.value or b"").decode()


def pin(device: torch.device, address: int, size: int) -> Callable[[], None]:
    """Pins memory of the host's, and returns the function that undoes this."""
    library, handle = _library(), c_void_p()
    _check(library.autochunk_pin_memory(*_name_device(device), address, size, byref(handle)))
    return functools.partial(library.autochunk_unpin_memory, handle)


def pointers_to(tensors: Sequence[Tensor]) -> Pointers:
    return (c_void_p * len(tensors))(*map(Tensor.data_ptr, tensors))


class Lent(NamedTuple):
    """The weights for one call. It must be kept until the call is on its stream."""

    pointers: Pointers
    #: What a backward pass needs to have them again.
    tensors: list[Tensor]
    memory: object = None


class TensorSpec(NamedTuple):
    """A tensor that a program reads or writes."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    #: The dimensions from outermost to innermost in memory; empty if it is row-major.
    order: tuple[int, ...] = ()
    is_on_host: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def transposed(self, order: tuple[int, ...]) -> "TensorSpec":
        """The tensor of which this is the `permute(order)`."""
        shape = tuple(self.shape[order.index(dim)] for dim in range(len(order)))
        return self._replace(shape=shape, order=order) if order else self

    def is_laid_out(self, tensor: Tensor) -> bool:
        """Whether a program can read `tensor` as it lies."""
        in_order = tensor.permute(self.order) if self.order else tensor
        alignment = self.dtype.itemsize if self.is_on_host else INPUT_ALIGNMENT
        is_aligned = sides.address_of(tensor) % alignment == 0
        return in_order.is_contiguous() and is_aligned and not (tensor.is_neg() or tensor.is_conj())

    def copy_of(self, tensor: Tensor, device: torch.device) -> Tensor:
        """`device` is the program's."""
        order, tensor = self.order or tuple(range(len(self.shape))), as_stored(tensor)
        device = sides.HOST if self.is_on_host else device
        copy = torch.empty_permuted(self.shape, order, dtype=self.dtype, device=device)
        if self.is_on_host:
            return copy.copy_(sides.to_host(tensor))
        return sides.put_on_device(copy).copy_(tensor)


def _read_program_files(folder: Path) -> dict[str, bytes]:
    files = {}
    for name in host.program_files():
        with contextlib.suppress(OSError):  # Whatever needs one says that it is missing.
            files[name] = (folder / name).read_bytes()
    return files


#: The arena and the outputs of the latest program to run.
Memory = dict["Program", tuple[Tensor, list[Tensor]]]
_REUSED: ContextVar[Memory | None] = ContextVar("reused", default=None)


@contextlib.contextmanager
def reusing(memory: Memory | None) -> Iterator[None]:
    """Has a program overwrite its last outputs. Its CUDA graph then serves without a capture."""
    token = _REUSED.set(memory)
    try:
        yield
    finally:
        _REUSED.reset(token)


class Program:
    """An open compiled model, without weights. It needs its folder no longer."""

    def __init__(self, folder: Path, device_index: int) -> None:
        self._files = _read_program_files(folder)
        self._handle = c_void_p()
        library = _library()
        _check(library.autochunk_model_open(os.fsencode(folder), device_index, byref(self._handle)))
        self._on_cuda = _TARGETS[library.autochunk_model_target(self._handle)] == "cuda"
        self.device = torch.device("cuda", device_index) if self._on_cuda else torch.device("cpu")
        weakref.finalize(self, library.autochunk_model_close, self._handle).atexit = False
        self.inputs, self.outputs, self.weights = map(self._specs, (_INPUT, _OUTPUT, _WEIGHT))
        self.arena_bytes: int = library.autochunk_model_arena_bytes(self._handle)
        self.report: Report = parse_report(self._files.get("report.json"), folder)
        #: The most that it holds on the host, from a call until `release_host_memory`.
        self.host_bytes: int = library.autochunk_model_host_bytes(self._handle)
        self.uses_host = any(x.is_on_host for x in (*self.inputs, *self.outputs, *self.weights))
        #: Whether any of its tensors is the host's, or a copy of one.
        self.streams = self.uses_host or bool(self.report.kept_bytes)
        self._has_warned = False
        if self._files != _read_program_files(folder):
            raise DamagedModelError(f"{folder} changed while it was being opened")
        #: The values of PyTorch's deterministic flag under which the whole program has run.
        self._tuned_for: set[bool] = set()
        if self._on_cuda:
            sharing.keep_recordings_apart_from_waits()
            sharing.make_room(self.device, 0)  # Before new weights settle in its large blocks.

    def needs_tuning(self) -> bool:
        """Whether the libraries' plans have yet to be chosen, which only a whole run does."""
        return self._on_cuda and torch.are_deterministic_algorithms_enabled() not in self._tuned_for

    def release_host_memory(self) -> None:
        _check(_library().autochunk_model_release_host_memory(self._handle))

    def has_sources(self) -> bool:
        """Whether `write` gives the files too that running does not need."""
        return {"program.mlir", "program.cu" if self._on_cuda else "program.cpp"} <= set(
            self._files
        )

    def write(self, folder: Path) -> None:
        """Writes the program's files, as they were when it was opened."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, contents in self._files.items():
            (folder / name).write_bytes(contents)

    def _specs(self, role: int) -> list[TensorSpec]:
        specs = []
        info = _TensorInfo()
        for i in range(_library().autochunk_model_num_tensors(self._handle, role)):
            _check(_library().autochunk_model_tensor_info(self._handle, role, i, byref(info)))
            shape, order = (tuple(array[: info.rank]) for array in (info.shape, info.order))
            order = () if list(order) == sorted(order) else order
            is_on_host = bool(_library().autochunk_model_tensor_is_on_host(self._handle, role, i))
            name, dtype = info.name.decode(), _DTYPES[info.dtype]
            is_paired = dtype.is_floating_point and shape[-1:] == (2,)
            if name.endswith(COMPLEX_SUFFIX) and is_paired:
                if order and order[-1] != len(order) - 1:
                    raise AutoChunkError(f"the program reads the parts of {name} apart")
                name, dtype = name.removesuffix(COMPLEX_SUFFIX), dtype.to_complex()
                shape, order = shape[:-1], order[:-1]
            specs.append(TensorSpec(name, dtype, shape, order, is_on_host))
        return specs

    def allocate(self, spec: TensorSpec) -> Tensor:
        _, dtype, shape, _, is_on_host = spec
        if self._on_cuda or is_on_host:
            return torch.empty(shape, dtype=dtype, device=sides.HOST if is_on_host else self.device)
        # PyTorch aligns less on the CPU than programs need.
        raw = torch.empty(spec.nbytes + OUTPUT_ALIGNMENT, dtype=torch.uint8, device=self.device)
        skipped = -raw.data_ptr() % OUTPUT_ALIGNMENT // dtype.itemsize
        result = torch.empty(0, dtype=dtype, device=self.device)
        return sides.put_on_device(result.set_(raw.untyped_storage(), skipped, shape, ()))

    def new_arena(self) -> Tensor:
        if self.needs_tuning():
            size = self.report.peak_bytes - self.report.kept_bytes + self.report.gradient_bytes
            sharing.make_room(self.device, size)
        return self.allocate(TensorSpec("", torch.uint8, (self.arena_bytes,)))

    def new_outputs(self, part: slice = slice(None)) -> list[Tensor]:
        return list(map(self.allocate, self.outputs[part]))

    def can_read(self, spec: TensorSpec, x: Tensor) -> bool:
        if self._on_cuda or (self.streams and sides.has_host(self.device)):
            return sides.is_on_host(x) == spec.is_on_host and spec.is_laid_out(x)
        return x.is_cpu and spec.is_laid_out(x)

    def readable(self, tensors: Sequence[Tensor], specs: Sequence[TensorSpec]) -> list[Tensor]:
        """The tensors, which have the shapes and types of the first `specs`, or copies of them."""
        return [
            x if self.can_read(spec, x) else spec.copy_of(x, self.device)
            for x, spec in zip(tensors, specs, strict=False)
        ]

    def run(self, inputs: Sequence[Tensor], weights: Pointers) -> list[Tensor]:
        """The inputs must be `readable`."""
        # Freed on return: the allocator gives it only to later work on this stream.
        memory = {} if (reused := _REUSED.get()) is None else reused
        if self not in memory:
            memory.clear()
            memory[self] = self.new_arena(), self.new_outputs()
        arena, outputs = memory[self]
        self.enqueue("run", inputs, outputs, weights, arena)
        return list(outputs)

    def enqueue(
        self,
        part: Literal["run", "forward", "backward"],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        weights: Pointers,
        arena: Tensor,
    ) -> None:
        """Runs on the current stream, and waits for that if any tensor is on the host.

        Gradients come last. A forward pass is given none, and a backward pass no other outputs.
        """
        absent = len(self.outputs) - len(outputs) if part == "backward" else 0
        call = _Call(
            *((c_void_p * len(self.inputs))(*map(Tensor.data_ptr, inputs)), len(self.inputs)),
            (c_void_p * len(self.outputs))(*[0] * absent, *map(Tensor.data_ptr, outputs)),
            len(self.outputs),
            *(weights, len(weights)),
            *(arena.data_ptr(), self.arena_bytes),
            torch._C._cuda_getCurrentRawStream(self.device.index) if self._on_cuda else None,
        )
        deterministic = torch.are_deterministic_algorithms_enabled()
        flags = _PASSES[part] | _WAIT_FOR_FAULTS | _DETERMINISTIC * deterministic
        must_wait = self._on_cuda and self.uses_host
        if must_wait and torch.cuda.is_current_stream_capturing():
            raise AutoChunkError("a CUDA graph cannot capture a call with tensors on the host")
        try:
            _check(_library().autochunk_model_call(self._handle, byref(call), flags))
        finally:
            if must_wait:
                torch.cuda.current_stream(self.device).synchronize()
        if part == "run":
            self._tuned_for.add(deterministic)
        if self.host_bytes and not self._has_warned:
            self._warn_if_unpinned()

    def _warn_if_unpinned(self) -> None:
        if refusal := _library().autochunk_model_pinning_refusal(self._handle):
            self._has_warned = True
            warnings.warn(f"activations will spill more slowly: {refusal.decode()}", stacklevel=1)
