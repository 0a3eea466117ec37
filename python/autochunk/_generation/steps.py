"""The functions that are traced: each calls the model once, with a cache of its own making.

A program only reads the cache. It attends over the cached keys with the new ones laid over them,
one layer at a time, and returns the new ones for the caller to store. For a single token, the
compiler sees through that and reads the cache in place.

Cached tensors are [token, row, head, feature], so that any first part of one is contiguous. They
come in lists, with the keys and then the values of each layer.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from autochunk._generation import rotary
from autochunk._state.structure import Call
from autochunk.errors import AutoChunkError

Inputs = dict[str, Any]

#: The name under which models take and return their cache, which transformers has changed.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__annotations__ else "past_key_values"


def by_head(x: Tensor) -> Tensor:
    """A cached tensor as transformers has it."""
    return x.permute(1, 2, 0, 3)


def by_token(x: Tensor) -> Tensor:
    return x.permute(2, 0, 1, 3)


def show(layer: Any, keys: Tensor, values: Tensor) -> None:
    """Makes these the contents of a layer of a `DynamicCache`, without a copy."""
    layer.keys, layer.values = by_head(keys), by_head(values)
    layer.dtype, layer.device, layer.is_initialized = keys.dtype, keys.device, True


class _Overlay(DynamicLayer):  # type: ignore[misc]
    """A layer of a cache that has `start` tokens. What is added to it goes to `added`."""

    is_compileable = True
    keys: Tensor
    values: Tensor

    def __init__(self, keys: Tensor, values: Tensor, start: Tensor) -> None:
        super().__init__()
        show(self, keys, values)
        self.start = start
        self.added: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, ...]:
        self.added = [by_token(keys), by_token(values)]
        offsets = torch.arange(self.keys.shape[2], device=keys.device) - self.start
        is_new = (offsets >= 0)[:, None]
        if keys.shape[2] > 1:
            nearest = offsets.clamp(0, keys.shape[2] - 1)
            keys, values = keys.index_select(2, nearest), values.index_select(2, nearest)
        self.keys, self.values = keys.where(is_new, self.keys), values.where(is_new, self.values)
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        return self.start

    def get_mask_sizes(self, _: object) -> tuple[int, int]:
        return self.keys.shape[2], 0


class _Growing(DynamicLayer):  # type: ignore[misc]
    """A layer of a cache that is full, so that all its sizes are known."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        show(self, keys, values)
        self.added: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> Any:
        self.added = [by_token(keys), by_token(values)]
        return super().update(keys, values)


def _contents(cache: Any) -> list[Tensor]:
    return [by_token(x) for layer in cache.layers for x in (layer.keys, layer.values)]


def _logits(model: Any, inputs: Inputs, cache: Any) -> Tensor:
    with rotary.fixed(model):
        logits: Tensor = model(**inputs, **{CACHE: cache}).logits
    return logits


def _first_call(model: Any, inputs: Inputs) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    own, cross = DynamicCache(), DynamicCache()
    cache = EncoderDecoderCache(own, cross) if model.config.is_encoder_decoder else own
    return _logits(model, inputs, cache), _contents(own), _contents(cross)


class NotEmbeddedError(AutoChunkError):
    """More of a prompt than its embeddings reaches the language model."""


class _Reached(BaseException):
    """No `except Exception` in the model is to catch it."""


def embed(model: Any, inputs: Inputs) -> Tensor:
    """What a prompt with images, or the like, has become when it reaches the language model."""

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Reached(args, kwargs)

    decoder = model.get_decoder()
    decoder.forward = stop
    try:
        model(**inputs)
    except _Reached as reached:
        args, kwargs = reached.args
    else:
        args, kwargs = (), {}
    finally:
        del decoder.forward
    embeddings = kwargs.pop("inputs_embeds", None)
    passed_on = {name: inputs.get(name) for name in ("attention_mask", "position_ids")}
    others = [x for name, x in kwargs.items() if x is not passed_on.get(name)]
    if not isinstance(embeddings, Tensor) or Call((), (args, others), {}).tensors:
        raise NotEmbeddedError
    return embeddings


def measure(model: Any, inputs: Inputs) -> Any:
    """The number of logits, and the types of one token's cache.

    It also returns a zero, since a program needs a result.
    """
    logits, *caches = _first_call(model, inputs)
    types = ([(tuple(x.shape), x.dtype) for x in cache] for cache in caches)
    return (logits.numel(), *types), logits.new_zeros(())


def project(model: Any, inputs: Inputs, _beside: Tensor) -> list[Tensor]:
    """The keys and values of cross-attention, which arrive on the side of the last argument."""
    return _first_call(model, inputs)[2]


def _extend(
    model: Any, inputs: Inputs, start: Tensor | None, own: Sequence[Tensor], cross: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    if start is not None and not model._can_compile_fullgraph:
        # It takes the length of its cache for that of the past, so the filled part goes last.
        order = (torch.arange(len(own[0]), device=start.device) + start) % len(own[0])
        own, start = [x.index_select(0, order) for x in own], None
    pairs = zip(own[::2], own[1::2], strict=True)
    layers = [_Growing(*x) if start is None else _Overlay(*x, start) for x in pairs]
    cache = Cache(layers=layers)
    if cross:
        encoded = Cache(layers=[DynamicLayer() for _ in cross[::2]])
        for layer, keys, values in zip(encoded.layers, cross[::2], cross[1::2], strict=True):
            show(layer, keys, values)
        cache = EncoderDecoderCache(cache, encoded)
    return _logits(model, inputs, cache), [x for layer in layers for x in layer.added]


def prefill(
    model: Any, inputs: Inputs, start: Tensor | None, own: Sequence[Tensor], cross: Sequence[Tensor]
) -> tuple[None, list[Tensor]]:
    """What a chunk of the prompt adds to the cache. Without a `start`, it follows all of `own`."""
    return None, _extend(model, inputs, start, own, cross)[1]


def decode(
    model: Any, inputs: Inputs, start: Tensor, own: Sequence[Tensor], cross: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The logits after one token, and what it adds to the cache."""
    return _extend(model, inputs, start, own, cross)
