"""Captures a training step: a model's forward and backward passes, as one graph."""

import contextlib
import functools
import inspect
import operator
import traceback
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._export.utils import _compiling_state_context
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd import descriptors
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors
from torch._subclasses import FakeTensorMode
from torch.export._trace import _ignore_backend_decomps
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from autochunk import _graph as g
from autochunk._frontend import attention
from autochunk._frontend.capture import (
    Capture,
    Differentiation,
    Source,
    assemble,
    declare_inputs,
    is_table,
    named,
    without_collection,
)
from autochunk._frontend.locations import FrameLocator
from autochunk._frontend.trace import (
    PREFIX,
    Observations,
    TensorsOnly,
    silenced,
    tensor_attributes,
    tracing,
)
from autochunk._frontend.translate import Translator
from autochunk._graph import Location, Value
from autochunk._lowerings.randomness import Randomness
from autochunk._structure import Call
from autochunk.errors import AutoChunkError


class _Recorder(TorchFunctionMode):
    """Notes where the model calls each op. AOTAutograd hands that on to the op's gradient."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._locator = FrameLocator(model)

    def __torch_function__(
        self, function: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.scaled_dot_product_attention:
            function = attention.scaled_dot_product_attention
        if function.__name__ == "__get__":
            return function(*args)
        stack = reversed(list(traceback.walk_stack(inspect.currentframe())))
        with fx_traceback.annotate({"location": self._locator.locate(stack)}):
            return function(*args, **(kwargs or {}))


class _Stateless(nn.Module):
    """A model as a function of its inputs and its own tensors, which `sources` lists."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.seen = Observations()
        self.sources: dict[Source, Tensor] = dict(enumerate(call.tensors))
        held = dict(model.named_parameters()) | tensor_attributes(model)
        first_keys = {id(x): key for key, x in reversed(held.items())}
        self.sources |= {key: x for key, x in held.items() if first_keys[id(x)] == key}
        # In a closure, or AOTAutograd would take the model's tensors itself.
        self._run = functools.partial(
            torch.func.functional_call, TensorsOnly(model, call.structure, self.seen)
        )
        self._recorder = _Recorder(model)
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        given = dict(zip(self.sources, tensors, strict=True))
        held = {f"{PREFIX}.{key}": x for key, x in given.items() if isinstance(key, str)}
        inputs = tuple(x for key, x in given.items() if isinstance(key, int))
        with (
            self._recorder,
            sdpa_kernel(SDPBackend.MATH),  # For attention inside another function of PyTorch's.
            _ignore_backend_decomps(),
            _compiling_state_context(),  # Libraries then skip their checks of tensors' values.
        ):
            results = self._run(held, inputs)
        return [x.clone() for x in results]  # AOTAutograd leaves views out of its graph.

    def _stand_ins(self, channels_last: Collection[str] = ()) -> list[Tensor]:
        stand_ins = []
        for key, x in self.sources.items():
            with self._mode:
                order = [0, *range(2, x.dim()), 1] if key in channels_last else range(x.dim())
                fake = torch.empty_permuted(x.shape, tuple(order), dtype=x.dtype, device=x.device)
            stand_ins.append(fake.requires_grad_(x.requires_grad))
        return stand_ins

    def trace(self) -> fx.GraphModule:
        with (
            contextlib.ExitStack() as stack,
            fx_traceback.preserve_node_meta(),
            aot_config.patch(backward_pass_autocast="off"),
        ):
            return aot_export_joint_with_descriptors(
                stack, self, (*self._stand_ins(),)
            ).graph_module

    def survives_channels_last(self, filters: Collection[str]) -> bool:
        try:
            with self._mode, torch.no_grad(), silenced("torch._subclasses.fake_tensor"):
                self(*self._stand_ins(filters))
        except (RuntimeError, ValueError):
            return False
        return True


def _lift_constants(graph: fx.GraphModule) -> dict[Value, tuple[str, Tensor]]:
    """Makes a weight of each tensor that the model reaches other than through an attribute."""
    sources = {}
    for node in graph.graph.find_nodes(op="get_attr"):
        tensor = operator.attrgetter(node.target)(graph)
        if not isinstance(tensor, Tensor):
            continue
        if tensor.requires_grad and torch.is_grad_enabled():
            raise AutoChunkError(
                f"the model uses a tensor of shape {list(tensor.shape)} that requires a gradient, "
                "but is neither an input nor a parameter"
            )
        if not is_table(node, tensor):
            value = g.weight(node.target, tensor.shape, tensor.dtype)
            sources[value] = node.target, tensor
            setattr(graph, node.target, value)
    return sources


@without_collection()
def capture_step(model: nn.Module, call: Call) -> Capture:
    """Has the gradient of each tensor that requires one, unless gradients are switched off."""
    inputs = declare_inputs(model, call)
    step = _Stateless(model, call)
    with tracing(model):
        graph = step.trace()

    keys = list(step.sources)
    values = dict(zip(keys, inputs.values(), strict=False))
    sources = _lift_constants(graph)
    for key, x in step.sources.items():
        if isinstance(key, str):
            values[key] = g.weight(key, x.shape, x.dtype)
            sources[values[key]] = key, x

    tangents: dict[int, Value] = {}
    for node in graph.graph.find_nodes(op="placeholder")[len(keys) :]:
        of, example = node.meta["desc"].output, node.meta["val"]
        if not isinstance(of, descriptors.PlainAOTOutput):
            raise AutoChunkError("the model changes in place a tensor that requires a gradient")
        tangents[of.idx] = g.argument(example.shape, example.dtype)

    randomness, nowhere = Randomness(), Location(type(model).__name__)
    translator = Translator(
        lambda node: node.meta.get("custom", {}).get("location", nowhere), randomness
    )
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        produced = translator.translate(graph, [*values.values(), *tangents.values()])

    returned: list[Value] = []
    updates: dict[Source, Value] = {}
    gradients: dict[Source, Value] = {}
    for role, value in zip(graph.graph.output_node().meta["desc"], produced, strict=True):
        if isinstance(role, descriptors.InputMutationAOTOutput):
            assert isinstance(role.mutated_input, descriptors.PlainAOTInput)
            updates[keys[role.mutated_input.idx]] = value
        elif isinstance(role, descriptors.PlainAOTOutput):
            returned.append(value)
        elif value is not None:
            gradients[keys[role.grad_of.idx]] = value

    capture = assemble(
        model,
        translator,
        step.seen,
        inputs,
        sources,
        returned,
        updates,
        step.survives_channels_last,
        list(gradients.values()),
    )
    _add_gradients(capture, values, randomness.seed, tangents if gradients else {}, gradients)
    return capture


def _add_gradients(
    capture: Capture,
    values: Mapping[Source, Value],
    seed: Value,
    tangents: Mapping[int, Value],
    gradients: Mapping[Source, Value],
) -> None:
    function = capture.function
    needed = set(function.needed_for(gradients.values()))
    forward = [*capture.outputs.values(), *function.assertions]
    takes_seed = seed in needed or seed in function.needed_for(forward)
    input_names, output_names = list(capture.inputs), list(capture.outputs)
    capture.inputs = named(
        [*input_names, *["seed"] * takes_seed, *(f"grad.{output_names[i]}" for i in tangents)],
        [*capture.inputs.values(), *[seed] * takes_seed, *tangents.values()],
    )
    function.gradient_arguments = set(tangents.values())

    names = [f"grad.{input_names[key] if isinstance(key, int) else key}" for key in gradients]
    results = [
        g.move_dim(x, 1, -1) if key in capture.filters else x for key, x in gradients.items()
    ]
    capture.outputs = named([*output_names, *names], [*capture.outputs.values(), *results])
    added = list(capture.outputs)[len(output_names) :]
    for name, (key, value) in zip(added, gradients.items(), strict=True):
        function.append(capture.outputs[name], function.locate(value))
        function.gradient_results[name] = "input" if isinstance(key, int) else "weight"
    remembered = [key for key in capture.updates if values[key] in needed]
    capture.differentiation = Differentiation(
        takes_seed, list(tangents), list(gradients), capture.filters, remembered
    )
