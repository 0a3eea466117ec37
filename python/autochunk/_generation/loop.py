"""Runs transformers' own loop, on a twin of the model whose calls go to programs."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from autochunk._calls.programs import Entry, Programs
from autochunk._generation.cache import check_is_plain, forget
from autochunk._generation.decoder import Decoder, source_length
from autochunk._generation.sizes import padded
from autochunk._generation.steps import CACHE
from autochunk._state.structure import Call
from autochunk.errors import AutoChunkError, MemoryLimitError

_MODES = "greedy_search", "sample", "beam_search", "beam_sample"


class _Twin:
    """It has the very attributes of a module, but `_compute` stands for a call of it."""

    __slots__ = ()
    _compute: Callable[..., Any]
    _run: _Run

    def __init_subclass__(cls) -> None:
        """The original's bases are not to hear of this class."""

    @staticmethod
    def of(module: Any, run: _Run, compute: Callable[..., Any]) -> Any:
        twin: Any = object.__new__(_twin_class(type(module)))  # type: ignore[arg-type]
        for name, value in ("__dict__", vars(module)), ("_run", run), ("_compute", compute):
            object.__setattr__(twin, name, value)
        return twin

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compute(*args, **kwargs)

    def get_encoder(self) -> Any:
        return _Twin.of(self._run.model.get_encoder(), self._run, self._run.encode)

    def _prepare_cache_for_generation(self, *args: Any) -> None:
        self._run.prepare_cache(*args)

    def _optimize_model_for_decode(self) -> contextlib.AbstractContextManager[None]:
        """It would switch between implementations of experts, which are all one to a program."""
        return contextlib.nullcontext()

    def _reorder_cache(self, cache: Any, rows: torch.Tensor) -> Any:
        return self._run.reorder(cache, rows)


@functools.lru_cache(256)
def _twin_class(cls: Any) -> Any:
    """transformers chooses what to do by a class's name and module."""
    names = {"__module__": cls.__module__, "__slots__": ("_run", "_compute")}
    return type(cls)(cls.__name__, (_Twin, cls), names)


class _Run:
    """One call of `generate`. Whisper's runs the loop once for each window of its audio."""

    def __init__(
        self, programs: Programs, model: Any, give_up: Callable[[AutoChunkError], None]
    ) -> None:
        self.model = model
        self._programs = programs
        self._give_up = give_up
        self._is_eager = False
        self._decoder: Decoder | None = None
        self._cache: object = None
        #: The unchunked peak of its encoder.
        self._encoder_bytes = 0

    def _attempt(self, ours: Callable[[], Any], eager: Callable[[], Any]) -> Any:
        if not self._is_eager:
            try:
                return ours()
            except MemoryLimitError:
                raise
            except AutoChunkError as error:
                if isinstance(error, IndexError | AssertionError):  # PyTorch would raise too.
                    raise
                self._give_up(error)
                self._is_eager, self._decoder = True, None
        return eager()

    def _compile(self, name: str, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._decoder:
            self._decoder.make_room()
        held, kwargs = self._decoder.held if self._decoder else 0, dict(sorted(kwargs.items()))
        return self._programs.run(
            Entry(f"generate.{name}", module, (), held), Call((), args, kwargs)
        )

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """One without the loop's cache is a plain call, as when Whisper detects the language."""
        ours = functools.partial(self._compile, "forward", self.model, args, kwargs)
        if self._decoder and kwargs.get(CACHE) is self._cache:
            others = {name: x for name, x in kwargs.items() if name != CACHE}
            ours = functools.partial(self._decoder, self._cache, **others)
        elif self._decoder and kwargs.get("use_cache") and CACHE not in kwargs:
            forget(self._cache)  # Phi-3 drops its cache when its rotary embedding rescales.
            ours = functools.partial(self._decoder, self._cache, **kwargs)
        return self._attempt(ours, lambda: self.model(*args, **kwargs))

    def encode(self, /, **inputs: Any) -> Any:
        self._decoder = self._cache = None
        encoder = self.model.get_encoder()
        return self._attempt(lambda: self._encode(encoder, dict(inputs)), lambda: encoder(**inputs))

    def _encode(self, encoder: Any, inputs: dict[str, Any]) -> Any:
        _check_outputs(inputs.get("output_attentions"), inputs.get("output_hidden_states"))
        if (ids := inputs.get("input_ids")) is None:
            return self._run_encoder(encoder, inputs)
        mask, length = inputs.get("attention_mask"), source_length(self.model, ids.shape[1])
        mask = torch.ones_like(ids) if mask is None else mask
        inputs |= {"input_ids": padded(ids, length), "attention_mask": padded(mask.long(), length)}
        return BaseModelOutput(self._run_encoder(encoder, inputs)[0][:, : ids.shape[1]])

    def _run_encoder(self, encoder: Any, inputs: dict[str, Any]) -> Any:
        result = self._compile("encode", encoder, (), inputs)
        self._encoder_bytes = self._programs.report.unchunked_bytes
        return result

    def prepare_cache(self, config: Any, inputs: dict[str, Any], *others: Any) -> None:
        """`others` are the mode, the size of the batch, and the most tokens to be cached."""
        self._decoder = self._cache = None
        prepare = self.model._prepare_cache_for_generation

        def ours() -> None:
            _check_is_supported(self.model, config, others[0])
            plain, made = copy.copy(config), dict(inputs)
            plain.use_cache, plain.cache_implementation = True, None
            prepare(plain, made, *others)
            check_is_plain(cache := made[CACHE])
            self._decoder = Decoder(
                self._programs, self.model, plain, others[-1], self._encoder_bytes
            )
            self._cache = inputs[CACHE] = cache
            config.use_cache, config.prefill_chunk_size = True, None

        self._attempt(ours, lambda: prepare(config, inputs, *others))

    def reorder(self, cache: Any, rows: torch.Tensor) -> Any:
        if self._decoder and self._decoder.cache:
            self._decoder.cache.reorder(rows)
        elif hasattr(self.model, "_reorder_cache"):
            return self.model._reorder_cache(cache, rows)
        else:
            cache.reorder_cache(rows)
        return cache


def _check_outputs(*wanted: object) -> None:
    if any(wanted):
        raise AutoChunkError("it cannot return attentions or hidden states")


def _check_is_supported(model: Any, config: Any, mode: Any) -> None:
    _check_outputs(config.output_attentions, config.output_hidden_states)
    # One that a static cache does not suit is shown a cache that is padded on the left.
    takes_padding = "position_ids" in inspect.signature(model.forward).parameters
    is_fit = model._can_compile_fullgraph or (takes_padding and not model.config.is_encoder_decoder)
    if not (is_fit and model._supports_default_dynamic_cache()):
        raise AutoChunkError(f"the cache of {type(model).__name__} cannot be given a fixed size")
    text = model.config.get_text_config(decoder=True)
    sees_ahead = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if sees_ahead or not getattr(text, "is_causal", True):
        raise AutoChunkError("its prompt cannot be split, since each token sees the later ones")
    if mode.value not in _MODES:
        raise AutoChunkError(f"{mode.value.replace('_', ' ')} is not supported")
    if config.guidance_scale not in (None, 1):
        raise AutoChunkError("guidance_scale needs a second cache")
    if config.cache_implementation == "quantized":
        raise AutoChunkError("a quantized cache is not supported")


def generate(
    programs: Programs,
    method: Any,
    give_up: Callable[[AutoChunkError], None],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Calls `method`, a model's `generate`. `give_up` returns if PyTorch may run it instead."""
    if kwargs.get("custom_generate") or kwargs.get("cache_implementation") == "paged":
        give_up(AutoChunkError("only transformers' own loop is supported"))
        return method(*args, **kwargs)
    run = _Run(programs, method.__self__, give_up)
    return method.__func__(_Twin.of(run.model, run, run.call), *args, **kwargs)
