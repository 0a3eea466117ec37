"""AutoChunk as an `onnx.backend.base.Backend`.

    model = autochunk.onnx_backend.prepare(onnx.load("model.onnx"), max_memory="64MiB")
    outputs = model.run({"input_ids": ids})

A compiled program has static shapes. So a model compiles on its first run, and
again for each new set of input shapes, and for each new value of an input that
decides a shape, such as a `Reshape`'s target.
"""

from __future__ import annotations

import functools
import json
import re
import subprocess
import tempfile
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
import onnx.inliner
import torch
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper
from onnx.backend import base

from autochunk import _native
from autochunk._api.load import load_mlir
from autochunk._api.module import CompiledModule
from autochunk._native.options import Budget, MemoryLimit
from autochunk.errors import AutoChunkError, UnsupportedOp, UnsupportedOpError
from autochunk.report import Report

__all__ = [
    "Backend",
    "PreparedModel",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

_Array = NDArray[Any]
_Inputs = Mapping[str, ArrayLike] | Sequence[ArrayLike] | _Array

_BFLOAT16 = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
# Each program holds a copy of the weights. One that is dropped stays in the disk cache.
_MAX_PROGRAMS = 8

# Names of dimensions that say only that a size is unknown, and not that two sizes are equal.
_PLACEHOLDER = re.compile(r"[\W\d_]*|unk|unknown|none|null|dynamic|any", re.IGNORECASE)


class _Complaint(NamedTuple):
    """One reason that the importer gives for refusing a model."""

    message: str
    cause: Literal["invalid", "unsupported", "dynamic"] = "invalid"
    kind: str = ""
    names: str = ""
    reason: str = ""
    #: The inputs whose values would settle a dynamic one.
    inputs: Sequence[str] = ()


class _UnsupportedModelError(UnsupportedOpError):
    def __str__(self) -> str:
        return "\n  ".join(["AutoChunk cannot compile this ONNX model:", *map(str, self.ops)])


def _translate(*arguments: str, folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    command = [str(_native.find("bin/autochunk-translate")), *arguments]
    return subprocess.run(
        command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace", check=False
    )


@functools.cache
def _native_operators() -> frozenset[str]:
    return frozenset(_translate("--list-onnx-ops").stdout.split())


def _walk(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _walk(attribute.g.node)


def _has_function_body(domain: str, name: str) -> bool:
    if not onnx.defs.has(name, domain):
        return False
    schema = onnx.defs.get_schema(name, domain=domain)
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def _add_default_attributes(node: onnx.NodeProto, opset: int) -> None:
    """ONNX's inliner would drop a body's references to them."""
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return
    given = {attribute.name for attribute in node.attribute}
    for name, it in onnx.defs.get_schema(node.op_type, opset, node.domain).attributes.items():
        if name not in given and it.default_value.name:
            node.attribute.append(it.default_value)


def _expand_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replaces the operators that the importer lacks by ONNX's own definitions of them."""
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    tried: set[tuple[str, str]] = set()
    while True:
        missing = {
            (node.domain, node.op_type)
            for node in _walk(model.graph.node)
            if (node.domain or node.op_type not in _native_operators())
            and _has_function_body(node.domain, node.op_type)
        }
        if missing <= tried:
            return model
        tried |= missing
        for node in _walk(model.graph.node):
            if (node.domain, node.op_type) in missing:
                _add_default_attributes(node, opsets.get(node.domain, 1))
        typed = onnx.shape_inference.infer_shapes(model)
        # The inliner wants a type even for an input that is left out, whose name is empty.
        typed.graph.value_info.add(name="").type.SetInParent()
        try:
            model = onnx.inliner.inline_selected_functions(
                typed, sorted(missing), inline_schema_functions=True
            )
        except RuntimeError:
            return model  # The importer will list those operators.


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def _import(model: onnx.ModelProto, folder: Path) -> list[_Complaint]:
    """Writes model.mlir and model.safetensors, or else returns the importer's complaints."""
    # External data lets the model pass protobuf's 2 GiB. Saving appends to that file.
    (folder / "model.data").unlink(missing_ok=True)
    model = _expand_functions(_copy(model))
    for tensor in model.graph.initializer:
        if tensor.HasField("raw_data"):
            onnx.external_data_helper.set_external_data(tensor, "model.data")
    onnx.save(model, folder / "model.onnx")
    result = _translate("--import-onnx", "model.onnx", "-o", "model.mlir", "--json", folder=folder)
    if result.returncode == 0:
        return []
    if result.stdout:
        return [_Complaint(**fields) for fields in json.loads(result.stdout)]
    failure = f"autochunk-translate failed with status {result.returncode}"
    return [_Complaint(result.stderr.strip() or failure)]


def _to_error(complaints: Sequence[_Complaint]) -> AutoChunkError:
    if any(it.cause == "invalid" for it in complaints):
        messages = [it.message for it in complaints]
        return AutoChunkError("\n  ".join(["cannot import the ONNX model:", *messages]))
    return _UnsupportedModelError(
        [
            UnsupportedOp(it.kind or "something", it.names or "the model", "", 0, it.reason)
            for it in complaints
        ]
    )


def _to_torch(array: _Array) -> torch.Tensor:
    if array.dtype == _BFLOAT16:
        return _to_torch(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(array, order="C"))


def _to_numpy(tensor: torch.Tensor) -> _Array:
    if tensor.dtype == torch.bfloat16:
        return _to_numpy(tensor.view(torch.int16)).view(_BFLOAT16)
    return tensor.cpu().numpy()


def _check_input(declared: onnx.ValueInfoProto, given: ArrayLike, sizes: dict[str, int]) -> _Array:
    """Returns `given` as an array. `sizes` collects the symbolic dimensions."""
    expected = declared.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(expected.elem_type)
    array = np.asarray(given) if hasattr(given, "dtype") else np.asarray(given, dtype)
    dims = expected.shape.dim

    def fits(dim: onnx.TensorShapeProto.Dimension, size: int) -> bool:
        if not _PLACEHOLDER.fullmatch(dim.dim_param):
            return sizes.setdefault(dim.dim_param, size) == size
        return not dim.HasField("dim_value") or dim.dim_value < 0 or dim.dim_value == size

    has_shape = len(dims) == array.ndim and all(map(fits, dims, array.shape))
    if array.dtype != dtype or (expected.HasField("shape") and not has_shape):
        shape = ", ".join(
            f"{dim.dim_param}={sizes.get(dim.dim_param, '?')}"
            if not _PLACEHOLDER.fullmatch(dim.dim_param)
            else str(max(dim.dim_value, 0) or "?")
            for dim in dims
        )
        raise AutoChunkError(
            f"the input {declared.name!r} should be {dtype}[{shape}], "
            f"but is {array.dtype}{list(array.shape)}"
        )
    return array


def _specialize(
    model: onnx.ModelProto, inputs: Mapping[str, _Array], constants: set[str]
) -> onnx.ModelProto:
    """Gives each input the shape that it has now, and each of `constants` its value."""
    model = _copy(model)
    graph = model.graph
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in inputs:
            del graph.initializer[index]
    graph.initializer.extend(numpy_helper.from_array(inputs[n], n) for n in sorted(constants))
    for declared in graph.input:
        if (array := inputs.get(declared.name)) is not None:
            element = declared.type.tensor_type.elem_type
            declared.type.CopyFrom(helper.make_tensor_type_proto(element, array.shape))
    return model


class PreparedModel(base.BackendRep):
    """A model that runs on NumPy arrays. `prepare` makes one."""

    def __init__(
        self, model: onnx.ModelProto, device: torch.device, budget: Budget, on_host: bool
    ) -> None:
        self._model = model
        self._device = device
        self._budget = budget
        self._on_host = on_host
        self._constants: set[str] = set()
        self._programs: dict[Hashable, CompiledModule] = {}
        self._outputs = base.namedtupledict("Outputs", [it.name for it in model.graph.output])
        self.report: Report | None = None
        """The plan of the latest run."""

    def run(self, inputs: _Inputs, **kwargs: Any) -> tuple[_Array, ...]:
        """Takes the inputs in order or by name, and returns outputs that answer to both."""
        arrays = self._name_inputs(inputs)
        program = self._programs.pop(self._key(arrays), None)
        if program is None:
            program = self._compile(arrays)
        self._programs[self._key(arrays)] = program
        if len(self._programs) > _MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]

        self.report = program.report
        variables = [array for name, array in arrays.items() if name not in self._constants]
        device = torch.device("cpu") if self._on_host else self._device
        results = program(*(_to_torch(array).to(device) for array in variables))
        return self._outputs(*map(_to_numpy, results if isinstance(results, tuple) else [results]))

    def _name_inputs(self, inputs: _Inputs) -> dict[str, _Array]:
        """Checks the inputs, and puts them in the graph's order."""
        graph = self._model.graph
        defaults = {tensor.name for tensor in graph.initializer}
        required = [it.name for it in graph.input if it.name not in defaults]
        if not isinstance(inputs, Mapping):
            values = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(values) != len(required):
                raise AutoChunkError(f"the model takes {required}, but got {len(values)} inputs")
            inputs = dict(zip(required, values, strict=True))
        if not set(required) <= set(inputs) <= {it.name for it in graph.input}:
            raise AutoChunkError(f"the model takes {required}, but got {list(inputs)}")
        sizes: dict[str, int] = {}
        return {
            it.name: _check_input(it, inputs[it.name], sizes)
            for it in graph.input
            if it.name in inputs
        }

    def _key(self, arrays: Mapping[str, _Array]) -> Hashable:
        return tuple(
            (name, array.shape, array.tobytes() if name in self._constants else None)
            for name, array in arrays.items()
        )

    def _compile(self, arrays: Mapping[str, _Array]) -> CompiledModule:
        """Makes constants of the inputs that the importer asks for, until it succeeds."""
        constants = self._constants & set(arrays)
        with tempfile.TemporaryDirectory(prefix="autochunk-") as name:
            folder = Path(name)
            while complaints := _import(_specialize(self._model, arrays, constants), folder):
                needed = {name for it in complaints for name in it.inputs} & set(arrays)
                if needed <= constants:
                    raise _to_error(complaints)
                constants |= needed
            self._constants |= constants
            weights = folder / "model.safetensors"
            on_host = "weights,inputs,outputs" * self._on_host
            return load_mlir(folder / "model.mlir", weights, self._device, self._budget, on_host)


def _check_support(model: onnx.ModelProto) -> None:
    """Raises for whatever the importer lacks, if no inputs could make up for it."""
    with tempfile.TemporaryDirectory(prefix="autochunk-") as folder:
        complaints = _import(model, Path(folder))
    if lacking := [it for it in complaints if it.cause == "unsupported"]:
        raise _to_error(lacking)


class Backend(base.Backend):
    """Runs ONNX models on "CPU", "CUDA" or "CUDA:1". The module has the same functions."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, index = device.partition(":")
        return kind == "CPU" or (kind == "CUDA" and int(index or 0) < torch.cuda.device_count())

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            _check_support(model)
        except UnsupportedOpError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto,
        device: str = "CPU",
        *,
        max_memory: MemoryLimit = "auto",
        on_host: bool = False,
        max_host_memory: MemoryLimit = "auto",
        **kwargs: Any,
    ) -> PreparedModel:
        """Checks `model`, which compiles under `max_memory` once it has inputs.

        With `on_host`, its weights, inputs and outputs stream, and the limit covers them too.

        Raises:
            UnsupportedOpError: With every operator and type that AutoChunk lacks.
        """
        if not cls.supports_device(device):
            raise AutoChunkError(f"the device {device!r} is not available")
        _check_support(model)
        kind, _, index = device.lower().partition(":")
        target = torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device(kind)
        budget = Budget.of(max_memory, max_host_memory=max_host_memory)
        return PreparedModel(_copy(model), target, budget, on_host)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[_Array, ...]:
        """Runs one node, of the opset `opset_version` or else the newest."""
        names = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in given.items()}
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
                )
                for name, x in arrays.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
