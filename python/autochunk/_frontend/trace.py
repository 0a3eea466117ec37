"""Traces a model with torch.export, on tensors that have shapes but no data."""

import contextlib
import logging
import operator
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.multiprocessing.reductions import StorageWeakRef

from autochunk._frontend.locations import FrameLocator
from autochunk._structure import TENSOR, Call, Structure, flatten
from autochunk.errors import AutoChunkError, UnsupportedOp, UnsupportedOpError

#: The path of the model within the module that is exported.
PREFIX = "model"
_DATA_DEPENDENT = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)


@dataclass
class Observations:
    """What a traced call did, beyond its ops."""

    result: Structure = TENSOR
    #: The tensor attributes that it changed in a way that the graph does not show.
    hidden_state: set[str] = field(default_factory=set)


def weight_key(target: str | None) -> str:
    return str(target).removeprefix(f"{PREFIX}.")


def tensor_attributes(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".lstrip("."): x
        for path, module in model.named_modules()
        for name, x in (module._buffers | vars(module)).items()
        if isinstance(x, Tensor) and x.layout == torch.strided
    }


def _has_new_values(old: Tensor, new: Tensor | None) -> bool:
    """A mere conversion, as in `self.table = self.table.to(x)`, is not new."""
    if new is None or new is old or (new.dtype, new.device) != (old.dtype, old.device):
        return False
    return StorageWeakRef(new.untyped_storage()) != StorageWeakRef(old.untyped_storage())


class TensorsOnly(nn.Module):
    """Presents a model to torch.export as a function from tensors to tensors."""

    def __init__(self, model: nn.Module, arguments: Structure, seen: Observations) -> None:
        super().__init__()
        self.model = model
        # A closure, because torch.export restores attributes once it is done.
        self.context: Callable[[], tuple[Structure, Observations]] = lambda: (arguments, seen)

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        arguments, seen = self.context()
        args, kwargs = arguments.fill(iter(tensors))
        before = tensor_attributes(self.model)
        outputs: list[Tensor] = []
        seen.result = flatten(self.model(*args, **kwargs), outputs)
        after = tensor_attributes(self.model)
        with torch._C.DisableTorchFunction():
            seen.hidden_state = {k for k, x in before.items() if _has_new_values(x, after.get(k))}

        remaining: list[Tensor] = []
        unchanged = flatten((args, kwargs), remaining) == arguments
        if not unchanged or any(map(operator.is_not, remaining, tensors)):
            raise AutoChunkError(
                "the model changes a list, dictionary or object among its arguments "
                "(a key-value cache?), which a compiled model cannot do"
            )
        return outputs


@contextlib.contextmanager
def _mended_lstms(model: nn.Module) -> Iterator[None]:
    """In PyTorch 2.11, a traced LSTM gives its final states a further dimension of size 1."""

    def mend(_: nn.Module, __: object, result: Any) -> Any:
        return result[0], tuple(x.squeeze(1) if x.dim() == 4 else x for x in result[1])

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if type(module).forward is nn.LSTM.forward:
                hooks.enter_context(module.register_forward_hook(mend, prepend=True))
        yield


@contextlib.contextmanager
def tracing(model: nn.Module) -> Iterator[None]:
    """Goes around any tracing of `model`, to say where it stopped at a tensor's values."""
    try:
        with _mended_lstms(model):
            yield
    except _DATA_DEPENDENT as error:
        where = FrameLocator(model).locate(traceback.walk_tb(error.__traceback__))
        name = str(getattr(error, "func", "control flow"))
        reason = "it depends on a tensor's values, and tracing cannot go on past it"
        op = UnsupportedOp(name, where.module, where.file, where.line, reason)
        raise UnsupportedOpError([op]) from error


def trace(model: nn.Module, call: Call) -> tuple[ExportedProgram, Observations]:
    seen = Observations()
    # Fresh objects, or torch.export would take a tensor that is passed twice for one input.
    inputs = tuple(x.detach() for x in call.tensors)
    # It has no stand-in for a plain attribute, and so really changes one that is changed in place.
    attributes = tensor_attributes(model)
    versions = {key: x._version for key, x in attributes.items() if not x.is_inference()}
    with torch.no_grad(), warnings.catch_warnings(), tracing(model):
        warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
        program = torch.export.export(TensorsOnly(model, call.structure, seen), inputs)
    seen.hidden_state |= {key for key, n in versions.items() if attributes[key]._version != n}
    return program, seen


def functionalize(program: ExportedProgram) -> ExportedProgram:
    """Turns each change in place into a further result."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own internals.
        functional: ExportedProgram = program.run_decompositions({})
    return functional


def survives_channels_last(program: ExportedProgram, filters: Collection[str]) -> bool:
    """Whether the traced model would still run with `filters` restrided.

    Its convolutions then give channels-last results, on which `view` can fail.
    """
    views = (torch.ops.aten.view.default, torch.ops.aten.view_as.default)
    if not any(node.target in views for node in program.graph.nodes):
        return True
    examples = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    with detect_fake_mode(examples) or contextlib.nullcontext(), torch.no_grad():
        for i, spec in enumerate(program.graph_signature.input_specs):
            if weight_key(spec.target) in filters:
                examples[i] = examples[i].movedim(1, -1).contiguous().movedim(-1, 1)
        try:
            with silenced("torch._subclasses.fake_tensor"):
                program.graph_module(*examples)
        except (RuntimeError, ValueError):
            return False
    return True


@contextlib.contextmanager
def silenced(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
