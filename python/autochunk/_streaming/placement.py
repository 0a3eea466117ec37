"""Decides, for a model that is compiled for a `device`, where each tensor of its graph lies.

A program reads each tensor where it is and as it is laid out, so nothing is moved, restrided,
or copied on the device outside the plan.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from autochunk import _versions
from autochunk._dialect import graph as g
from autochunk._dialect.graph import Value
from autochunk._dialect.printer import Storage
from autochunk._native import sides
from autochunk._native.runtime import INPUT_ALIGNMENT
from autochunk._streaming.watcher import Watcher
from autochunk._tracing.script import Recording, Source
from autochunk._tracing.trace import Trace
from autochunk._translation.capture import Capture
from autochunk.errors import AutoChunkError

Device: TypeAlias = torch.device | str | int | None


def find_device(device: Device) -> torch.device | None:
    """Checks the `device` option. None stands for that of the inputs."""
    if device is None:
        return None
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"there is no device {device!r}: {error}") from error
    if device.type == "cpu":
        return sides.HOST
    if device.type != "cuda":
        raise ValueError(f"the device is {device}; AutoChunk runs on cpu and cuda")
    _versions.check_cuda(torch.version.cuda)
    if (device.index or 0) >= torch.cuda.device_count():
        count = torch.cuda.device_count()
        raise AutoChunkError(f"the device is {device}, but PyTorch sees {count} GPUs")
    torch.cuda.init()  # Only then does its allocator tell its settings.
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


class Place(NamedTuple):
    """Where a tensor lies, and how."""

    is_on_host: bool
    #: As in a `TensorSpec`. None if it has gaps or repeats, so that a call packs it on the host.
    order: tuple[int, ...] | None = ()

    @staticmethod
    def of(x: Tensor) -> Place:
        is_on_host = sides.is_on_host(x)
        order: tuple[int, ...] = ()
        is_aligned = is_on_host or sides.address_of(x) % INPUT_ALIGNMENT == 0
        is_plain = is_aligned and not (x.is_neg() or x.is_conj())
        if not x.is_contiguous():
            order = tuple(sorted(range(x.ndim), key=x.stride, reverse=True))
            is_plain &= x.permute(order).is_contiguous()
        return Place(is_on_host, order if is_plain else None)

    @property
    def is_read_from_host(self) -> bool:
        return self.is_on_host or self.order is None


class Placement(NamedTuple):
    """What a call's program depends on, beyond the devices of its tensors."""

    inputs: tuple[Place, ...]
    #: Otherwise it takes row-major tensors, as a program in a file does.
    follows_strides: bool = True

    @staticmethod
    def of(inputs: Sequence[Tensor]) -> Placement:
        return Placement(tuple(map(Place.of, inputs)))

    def for_a_file(self) -> Placement:
        return Placement(tuple([Place(x.is_on_host) for x in self.inputs]), follows_strides=False)

    def place_of(self, weight: Tensor) -> Place:
        return Place.of(weight) if self.follows_strides else Place(sides.is_on_host(weight))


class Layout:
    """A placement, worked out for one graph."""

    def __init__(
        self,
        placement: Placement,
        device: torch.device,
        capture: Capture,
        weights: Mapping[str, Tensor],
        watcher: Watcher | None,
    ) -> None:
        """Without a `watcher`, the weights are taken to be those of a file, which never change."""
        self.placement = placement
        self._device = device
        self.weights = {key: placement.place_of(x) for key, x in weights.items()}
        self.places: dict[Source, Place] = dict(
            (*enumerate(placement.inputs), *self.weights.items())
        )
        self._capture = capture
        trained = capture.differentiation.sources if capture.differentiation else ()
        changing = {*capture.updates, *trained}
        #: The weights of which the device may keep a copy.
        self._steady: set[Source] = {*capture.constants}
        for key, x in weights.items():
            may_be_kept = self.places[key].is_on_host and key not in changing
            if may_be_kept and (watcher is None or watcher.can_watch(x)):
                self._steady.add(key)
        #: Those of the host's weights that the device is to read where they lie.
        self.in_place: set[str] = set()
        self._host_results: set[str] = set()
        #: Those of the tensors that the model keeps which it also returns on the device.
        self.sent_home: list[int] = []

    @property
    def is_plain(self) -> bool:
        """Whether the program is the one that a file would hold."""
        return all(x.order == () for x in self.places.values()) and not self.in_place

    @property
    def host_output_bytes(self) -> int:
        outputs = map(self._capture.outputs.__getitem__, self._host_results)
        return sum(torch.Size(x.shape).numel() * x.dtype.itemsize for x in outputs)

    def order_of(self, source: Source) -> tuple[int, ...]:
        return (source in self.places and self.places[source].order) or ()

    def place_results(self, trace: Trace, recording: Recording) -> None:
        """Results go where the inputs are, and what belongs to a tensor goes where that is."""
        capture, places = self._capture, self.places
        with_inputs = all(x.is_on_host for x in self.placement.inputs)
        with_weights = any(x.is_on_host for x in self.weights.values())
        on_host = [with_inputs or x.meta["val"].device != self._device for x in recording.outputs]
        pairs = zip(recording.kept, trace.effects.is_state, strict=False)
        for i, (output, is_state) in enumerate(pairs):
            if not (is_state and isinstance(output, int)):
                continue
            if output >= len(trace.script.returned):
                on_host[output] = with_weights or recording.outputs[output].meta["val"].is_cpu
            elif with_weights and not on_host[output]:
                self.sent_home.append(i)
        trained = capture.differentiation.sources if capture.differentiation else ()
        on_host += [places[x].is_on_host for x in (*capture.updates, *trained)]
        self._host_results = {x for x, y in zip(capture.outputs, on_host, strict=True) if y}

    def storage(self, hoisted: Mapping[str, Value]) -> Storage:
        """`hoisted` has the constants that are to be weights, by key."""
        capture, names = self._capture, list(self._capture.outputs)
        substitutes = {x: g.weight(key, (), x.dtype, "streamed") for key, x in hoisted.items()}
        on_host = {x for i, x in capture.tangents.items() if names[i] in self._host_results}
        on_host |= {capture.seed} if capture.seed else set()
        for source, place in (dict.fromkeys(capture.constants, Place(True)) | self.places).items():
            x = capture.sources[source]
            outer = place.order or ()  # A complex tensor has one more dimension here.
            order = [*outer, *range(len(outer), x.rank)]
            shape = [x.shape[dim] for dim in order]
            if isinstance(source, str):
                home = "streamed" if place.is_read_from_host else None
                home = "host" if source in self._steady else home
                home = None if source in self.in_place else home
                stored = g.weight(capture.stored_keys[source], shape, x.dtype, home)
            else:
                stored = g.argument(shape, x.dtype)
                on_host |= {stored} if place.is_read_from_host else set()
            substitutes[x] = g.transpose(stored, list(map(order.index, range(x.rank))))
        return Storage(substitutes, on_host, self._host_results)
