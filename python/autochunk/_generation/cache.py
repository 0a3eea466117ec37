"""A key-value cache of fixed capacity, behind the `DynamicCache` that transformers' loop holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from autochunk._generation.steps import by_token, show
from autochunk.errors import AutoChunkError


def _own_part(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def check_is_plain(cache: Any) -> None:
    """Refuses a cache that is more than the keys and values of attention."""
    own = _own_part(cache)
    kinds = {*map(type, own.layers)} if type(own) is DynamicCache else {type(own)}
    if others := kinds - {DynamicLayer, DynamicSlidingWindowLayer}:
        names = " and ".join(sorted(x.__name__ for x in others))
        raise AutoChunkError(f"its cache cannot be given a fixed size: it has a {names}")


def _show_all(cache: Any, tensors: Sequence[Tensor], length: int) -> None:
    cache.layers += [DynamicLayer() for _ in range(len(tensors) // 2 - len(cache.layers))]
    for layer, keys, values in zip(cache.layers, tensors[::2], tensors[1::2], strict=False):
        first = 0
        if layer.is_sliding:
            layer.cumulative_length = length
            first = 0 if layer.record_past else max(length - layer.sliding_window + 1, 0)
        show(layer, keys[first:length], values[first:length])


def forget(cache: Any) -> None:
    for layer in cache.layers:
        if layer.is_initialized:
            layer.keys, layer.values = layer.keys[..., :0, :], layer.values[..., :0, :]
        if layer.is_sliding:
            layer.cumulative_length = 0


class FixedCache:
    """The layers of `shown` are views of its tensors, so whoever reads that finds it as usual."""

    def __init__(self, shown: Any, own: list[Tensor], cross: list[Tensor], sources: int) -> None:
        """Takes over the tokens that `shown` has. `cross` has `sources` tokens, and padding."""
        self.shown, self.own, self.cross = shown, own, cross
        length = shown.get_seq_length()
        layers = _own_part(shown).layers if length else ()
        earlier = (by_token(x) for layer in layers for x in (layer.keys, layer.values))
        for tensor, x in zip(own, earlier, strict=False):
            tensor[length - len(x) : length] = x
        if cross:
            _show_all(shown.cross_attention_cache, cross, sources)
            shown.is_updated = dict.fromkeys(range(len(cross) // 2), True)

    def store(self, added: Sequence[Tensor], start: int, count: int) -> None:
        """Keeps the first `count` tokens of `added`. The others are padding."""
        added = [x if len(x) == count else x[:count] for x in added]
        torch._foreach_copy_([x[start : start + count] for x in self.own], added)

    def show(self, length: int) -> None:
        _show_all(_own_part(self.shown), self.own, length)

    def reorder(self, rows: Tensor) -> None:
        """Beams stay with their prompt, so their rows of `cross` are all the same."""
        length, rows = self.shown.get_seq_length(), rows.to(self.own[0].device)
        for x in self.own:
            x[:length] = x[:length].index_select(1, rows)
