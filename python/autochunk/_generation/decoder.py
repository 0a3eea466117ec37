"""Turns the calls that one run of the loop makes of its model into calls of a few programs."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

from autochunk._calls.programs import Entry, Programs
from autochunk._generation import rotary, steps
from autochunk._generation.cache import FixedCache
from autochunk._generation.sizes import Sizes, padded, size_class
from autochunk._generation.steps import Inputs
from autochunk._native import sides
from autochunk._native.options import automatic_limit
from autochunk._native.runtime import Memory, reusing
from autochunk._state.structure import Call
from autochunk._tracing.script import Modes
from autochunk.errors import AutoChunkError, MemoryLimitError

#: The inputs that have an element for each new token, and the dimension in which they do.
_PER_TOKEN = {
    **dict.fromkeys(("input_ids", "inputs_embeds", "decoder_input_ids"), 1),
    **dict.fromkeys(
        ("position_ids", "decoder_position_ids", "token_type_ids", "mm_token_type_ids"), -1
    ),
}
_KNOWN = {*_PER_TOKEN, "attention_mask", "decoder_attention_mask"}
#: An encoder-decoder's prompt is mostly a few special tokens, which are not worth a program.
_FEW_TOKENS = 8
#: The most copies of its logits, in f32, that the loop holds. Top-p sorts them, for example.
_GREEDY_LOGITS, _OTHER_LOGITS = 6, 16
#: The same for tensors with an integer for each token: sequences, masks and positions.
_GREEDY_SEQUENCES, _OTHER_SEQUENCES = 10, 24
#: What an allocator may add to each tensor: PyTorch's does not split off a rest of under 1 MiB.
_ROUNDING, _UNSPLIT = 512, 2**20
_MOST_COMPILERS = 8

Type = tuple[tuple[int, ...], torch.dtype]

#: The sizes, with the bytes that they hold, beside which some program has not fitted.
_REFUSED: WeakKeyDictionary[Programs, set[tuple[Sizes, int]]] = WeakKeyDictionary()
_PARTS: WeakKeyDictionary[Programs, dict[int | None, Programs]] = WeakKeyDictionary()


class _Types(NamedTuple):
    """What `steps.measure` gives."""

    logits: int
    own: Sequence[Type]
    cross: Sequence[Type]


class _Step(NamedTuple):
    function: Callable[..., Any]
    #: Its first token among those of the call, and how many it has.
    first: int
    tokens: int
    #: How many it is padded to, and how many of the cache it sees.
    width: int
    span: int
    #: Whether its tokens come after the `span`, and not within it.
    is_leap: bool = False


def _under(programs: Programs, limit: int | None) -> Programs:
    """The part of `programs`, whose limit is a percentage, that has this limit instead."""
    parts = _PARTS.setdefault(programs, {})
    if limit not in parts:
        budget = programs.builder.budget._replace(limit=str(limit) if limit else None)
        parts[limit] = programs.part(budget=budget)
    return parts[limit]


def _side_by_side(jobs: Sequence[Callable[[], object]]) -> None:
    """Each traces in turn, under the caller's modes, and then waits for a compiler of its own."""
    modes = Modes.current()

    def run(job: Callable[[], object]) -> None:
        with modes.entered():
            job()

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)) as pool:
        list(pool.map(run, jobs))


def source_length(model: Any, tokens: int) -> int:
    """What the input of an encoder is padded to."""
    if model.main_input_name != "input_ids":
        return tokens
    return max(min(size_class(tokens, 64), _positions(model)), tokens)


def _positions(model: Any) -> int:
    """How many positions a model may have embeddings for."""
    names = "max_target_positions", "max_position_embeddings"
    return min(getattr(model.config, name, None) or 2**62 for name in names)


def _allocated(size: int, device: torch.device) -> int:
    return size + (_UNSPLIT if size > _UNSPLIT and device.type == "cuda" else _ROUNDING)


def _bytes(types: Sequence[Type], device: torch.device) -> int:
    return sum(_allocated(math.prod(shape) * dtype.itemsize, device) for shape, dtype in types)


def _stand_ins(types: Sequence[Type], device: torch.device) -> list[Tensor]:
    """Tensors that take no memory, for a plan that will only say how much it needs."""
    return [torch.zeros((), dtype=dtype, device=device).expand(shape) for shape, dtype in types]


class Decoder:
    def __init__(
        self, programs: Programs, model: Any, config: Any, tokens: int, encoder_bytes: int
    ) -> None:
        """`config` is the run's `GenerationConfig`, under which it caches up to `tokens`."""
        self._encoder_bytes, self._rotaries = encoder_bytes, rotary.find(model)
        self._programs, self._model, self._config, self._tokens = programs, model, config, tokens
        self._sizes = Sizes(0, 0)
        self._has_encoder = model.config.is_encoder_decoder
        self._prefix = "decoder_" * self._has_encoder
        #: The inputs that come from the encoder, padded.
        self._encoded: Inputs = {}
        #: The names of the inputs that have gone into the prompt's embeddings.
        self._embedded: list[str] = []
        #: Whether the model is shown the filled part of the cache last, behind padding.
        self._pads_left = not model._can_compile_fullgraph
        #: What each token's call uses again, so that its addresses stay the same.
        self._memory: Memory = {}
        self._copies: dict[tuple[str, Type], Tensor] = {}
        #: These and the sizes are set by the first call.
        self.cache: FixedCache | None = None
        self.held = 0

    def __call__(self, shown: Any, /, **inputs: Any) -> Any:
        if self.cache is None:
            inputs = self._embed(inputs)
            self.cache = self._start(shown, inputs)
        inputs = {name: x for name, x in inputs.items() if name not in self._embedded}
        cache, start = self.cache, shown.get_seq_length()
        tokens = self._new_tokens(inputs)
        for module in self._rotaries:
            positions = inputs.get(f"{self._prefix}position_ids")
            last = torch.tensor([[start + tokens.shape[1] - 1]]) if positions is None else positions
            rotary.rescale(module, last)
        for step in self._steps(inputs, start):
            call = self._call(step, inputs, start, cache.own, cache.cross)
            if step.function is steps.prefill:
                self.make_room()
            with reusing(self._memory if step.function is steps.decode else None):
                logits, added = self._programs.run(self._entry(step.function, self.held), call)
            cache.store(added, start + step.first, step.tokens)
            del added
        cache.show(start + tokens.shape[1])
        logits = logits.to(tokens.device, copy=True)
        return CausalLMOutputWithPast(logits=logits, **{steps.CACHE: cache.shown})

    def make_room(self) -> None:
        """Leaves all that is not `held` to another program."""
        self._memory.clear()

    def _entry(self, function: Callable[..., Any], held: int) -> Entry:
        name = f"generate.{function.__name__}"
        return Entry(name, MethodType(function, self._model), (), held, function is not steps.embed)

    def _new_tokens(self, inputs: Inputs) -> Tensor:
        ids = inputs.get(f"{self._prefix}input_ids")
        tokens: Tensor = inputs["inputs_embeds"] if ids is None else ids
        return tokens

    def _steps(self, inputs: Inputs, start: int) -> Iterator[_Step]:
        """The last token goes alone, so no chunk needs logits, and any may end in padding."""
        last, (capacity, chunk, leap) = self._new_tokens(inputs).shape[1] - 1, self._sizes
        room = min(capacity, _positions(self._model)) if self._pads_left else capacity
        if start + last >= room:
            raise AutoChunkError(f"its cache has room for {room} tokens, and no more")
        counts_positions = inputs.get(f"{self._prefix}position_ids") is None
        is_bounded = counts_positions or self._pads_left
        first, most = 0, _positions(self._model) if is_bounded else math.inf
        while last - first > _FEW_TOKENS * self._has_encoder and start + first + chunk <= most:
            at = start + first
            if leap and at % leap == 0 and at + leap <= most:
                tokens = min(leap, last - first)
                yield _Step(steps.prefill, first, tokens, leap, at, is_leap=True)
            else:
                tokens = min(chunk, last - first, (leap and -at % leap) or chunk)
                yield _Step(steps.prefill, first, tokens, chunk, self._span(at + tokens, chunk))
            first += tokens
        span = self._span(capacity, 1)
        yield from (_Step(steps.decode, i, 1, 1, span) for i in range(first, last + 1))

    def _span(self, end: int, width: int) -> int:
        """Padding on the left is not to take a model past its last position."""
        span = self._sizes.span(end)
        return min(span, _positions(self._model) - width) if self._pads_left else span

    def _inputs(self, step: _Step, inputs: Inputs, start: int) -> Inputs:
        """Padding repeats the last token, and the mask hides it."""
        tokens = self._new_tokens(inputs)
        result = {name: x for name, x in inputs.items() if x is not None} | self._encoded
        if step.width == (count := tokens.shape[1]) == 1:
            taken = None
        else:
            taken = torch.arange(step.first, step.first + step.width, device=tokens.device)
            taken.clamp_(max=step.first + step.tokens - 1)
        for name in result.keys() & _PER_TOKEN:
            # Some models are given those of the cached tokens too.
            x = result[name].narrow(dim := _PER_TOKEN[name], -count, count)
            x = x if taken is None else x.index_select(dim, taken)
            result[name] = x.reshape(-1).view(x.shape)  # A dimension of 1 may have had any stride.
        name, end = f"{self._prefix}attention_mask", start + step.first + step.tokens
        given = result.pop(name, None)
        if not (step.is_leap and (given is None or given.all())):  # No token sees later padding.
            comes_last = step.is_leap or self._pads_left
            length = step.span + step.width * comes_last
            begin = step.span + step.tokens - end if comes_last else 0
            result[name] = tokens.new_zeros((len(tokens), length), dtype=torch.long)
            result[name][:, begin : begin + end] = 1 if given is None else given[:, :end]
        return dict(sorted(result.items()))  # Another order is another program.

    def _call(
        self, step: _Step, inputs: Inputs, start: int, own: list[Tensor], cross: list[Tensor]
    ) -> Call:
        position = None
        if not step.is_leap:
            position = self._new_tokens(inputs).new_full((), start + step.first, dtype=torch.long)
        seen = own if step.span == self._sizes.capacity else [x[: step.span] for x in own]
        inputs = self._inputs(step, inputs, start)
        if step.function is steps.decode:
            position = self._in_its_place("", position)
            inputs = {name: self._in_its_place(name, x) for name, x in inputs.items()}
        return Call((), (inputs, position, seen, cross), {})

    def _in_its_place(self, name: str, x: Any) -> Any:
        if not isinstance(x, Tensor) or name in self._encoded:
            return x
        if (key := (name, (tuple(x.shape), x.dtype))) not in self._copies:
            self._copies[key] = x.new_empty(x.shape)
        return self._copies[key].copy_(x)

    def _start(self, shown: Any, inputs: Inputs) -> FixedCache:
        """Chooses the sizes, and compiles all that the run needs before any of it has run."""
        sources = self._pad_encoded(inputs) if self._has_encoder else 0
        first = self._inputs(_Step(steps.measure, 0, 1, 1, int(not self._pads_left)), inputs, 0)
        share = self._programs.builder.budget.share
        whole = self._programs
        if share:
            self._programs = _under(whole, None)
        limit = self._programs.builder.budget.limit_bytes or math.inf
        # Measuring takes a few bytes, which are not to be named as the least limit.
        measure = self._entry(steps.measure, int(min(limit - _UNSPLIT, 0)))
        types = _Types(*self._programs.run(measure, Call((), (first,), {}))[0])
        start, most = shown.get_seq_length(), self._config.max_new_tokens
        if start:  # The loop has not counted these tokens, if the prompt leaves them out.
            given = self._new_tokens(inputs).shape[1]
            self._tokens = start + (given + most - 1 if most else self._tokens)
        choices = Sizes.choices(self._tokens, self._config.prefill_chunk_size)
        if share:
            self._sizes = choices[0]
            limit = max(int(share * self._unchunked_bytes(inputs, types)), 1)
            self._programs = _under(whole, limit)
        refused = _REFUSED.setdefault(self._programs, set())
        for sizes in choices:
            self._sizes = sizes
            self.held = self._held_bytes(inputs, types)
            is_tight, is_last = sizes.capacity == choices[-1].capacity, sizes is choices[-1]
            is_promising = self.held <= limit / (1 if is_tight else 2)
            if is_last or (is_promising and (sizes, self.held) not in refused):
                own, cross, needed = self._prepare(inputs, first, start, types)
                if not needed:
                    return FixedCache(shown, own, cross, sources)
                refused.add((sizes, self.held))
                del own, cross
        raise MemoryLimitError(
            f"generating needs {needed:,} bytes, over the limit of {limit:,}; the cache for "
            f"{self._sizes.capacity:,} tokens and the loop's own tensors take {self.held:,}",
            needed,
        )

    def _unchunked_bytes(self, inputs: Inputs, types: _Types) -> int:
        """The peak if the whole prompt ran at once, for its class of sizes."""
        tokens, device = self._new_tokens(inputs).shape[1], self._device(inputs)
        width = max(min(size_class(tokens, 16), _positions(self._model)), tokens)
        step = _Step(steps.prefill, 0, tokens, width, 0, is_leap=True)
        own, cross = _stand_ins(self._own_types(types), device), _stand_ins(types.cross, device)
        self._programs.find(self._entry(step.function, 0), self._call(step, inputs, 0, own, cross))
        added = sum(width * x[0].nbytes for x in own)  # They would be the cache itself.
        working = self._programs.report.unchunked_bytes - added
        return max(self._held_bytes(inputs, types) + working, self._encoder_bytes)

    def _embed(self, inputs: Inputs) -> Inputs:
        """Leaves only inputs that can be split into chunks of tokens."""
        known = _KNOWN | {"encoder_outputs"} if self._has_encoder else _KNOWN
        others = [name for name in inputs.keys() - known if Call((), [inputs[name]], {}).tensors]
        kinds = inputs.get("token_type_ids")
        # In a model with masks of its own, they mark blocks whose tokens all see each other.
        if hasattr(self._model, "create_masks_for_generate") and kinds is not None and kinds.any():
            raise AutoChunkError("its prompt cannot be split, since some tokens see later ones")
        if not others:
            return inputs
        refusal = f"its input {min(others)} cannot be split into chunks of tokens"
        if self._has_encoder or inputs.get("input_ids") is None:
            raise AutoChunkError(refusal)
        length = inputs["input_ids"].shape[1]
        width = size_class(length, 256)
        whole = {name: x for name, x in sorted(inputs.items()) if x is not None}
        for name in whole.keys() & {*_PER_TOKEN, "attention_mask"}:
            whole[name] = functional.pad(whole[name][..., -length:], (0, width - length))
        held = 4 * _allocated(whole["input_ids"].nbytes, self._device(inputs))
        try:
            embeddings = self._programs.run(self._entry(steps.embed, held), Call((), (whole,), {}))
        except steps.NotEmbeddedError:
            raise AutoChunkError(refusal) from None
        self._embedded = others
        rest = {name: x for name, x in inputs.items() if name not in others}
        return rest | {"input_ids": None, "inputs_embeds": embeddings[:, :length]}

    def _pad_encoded(self, inputs: Inputs) -> int:
        """Returns the length before padding."""
        states, mask = inputs["encoder_outputs"][0], inputs.get("attention_mask")
        length = source_length(self._model, states.shape[1])
        self._encoded = {"encoder_outputs": BaseModelOutput(padded(states, length))}
        if self._model.main_input_name == "input_ids":
            mask = states.new_ones(states.shape[:2]) if mask is None else mask
            self._encoded["attention_mask"] = padded(mask.long(), length)
        return int(states.shape[1])

    def _device(self, inputs: Inputs) -> torch.device:
        return self._programs.subject.device or self._new_tokens(inputs).device

    def _own_types(self, types: _Types) -> list[Type]:
        return [((self._sizes.capacity, *shape[1:]), dtype) for shape, dtype in types.own]

    def _held_bytes(self, inputs: Inputs, types: _Types) -> int:
        """All that lies on the device beside a program. It depends only on classes of sizes."""
        config, tokens, device = self._config, self._new_tokens(inputs), self._device(inputs)
        own = self._own_types(types)
        held = _bytes([*own, *types.cross], device)
        if config.num_beams > 1:  # They are reordered one tensor at a time.
            held += max(_bytes([x], device) for x in own)
        if self._programs.subject.device and sides.has_host(device) and sides.is_on_host(tokens):
            return held
        is_greedy = config.num_beams == 1 and not config.do_sample
        logits = _GREEDY_LOGITS if is_greedy else _OTHER_LOGITS
        if config.return_dict_in_generate:
            kept = bool(config.output_scores) + bool(config.output_logits)
            most = config.max_new_tokens or self._tokens - tokens.shape[1] + 1
            logits += kept * size_class(most)
        sequence = len(tokens), self._sizes.capacity
        loop: list[Type] = [((types.logits,), torch.float32)] * logits
        loop += [(sequence, torch.long)] * (_GREEDY_SEQUENCES if is_greedy else _OTHER_SEQUENCES)
        if tokens.ndim > 2:  # Embeddings are repeated for each row, and then copied.
            loop += [((*sequence, tokens.shape[2]), tokens.dtype)] * 2
        if self._has_encoder:  # As it gave them, for each row, and padded.
            states = self._encoded["encoder_outputs"][0]
            loop += [(states.shape, states.dtype)] * 3
        return held + _bytes(loop, device)

    def _prepare(
        self, inputs: Inputs, first: Inputs, start: int, types: _Types
    ) -> tuple[list[Tensor], list[Tensor], int]:
        """The tensors of the cache, and 0 if every program fits, or else a limit that they do."""
        builder, device, needs = self._programs.builder, self._device(inputs), [0]
        limit, own_types = builder.budget.limit_bytes, self._own_types(types)
        if limit:
            builder.residence.shrink(limit - self.held)
        elif self._programs.subject.device and automatic_limit(device) < self.held:
            builder.residence.shrink(0)
        if limit and self.held >= limit:
            own = _stand_ins(own_types, device)
        else:
            own = [
                sides.put_on_device(torch.zeros(s, dtype=t, device=device)) for s, t in own_types
            ]

        def find(function: Callable[..., Any], call: Call, held: int) -> Any:
            try:
                return self._programs.find(self._entry(function, held), call)
            except MemoryLimitError as error:
                if not limit:
                    raise
                needs.append(held + error.minimum_bytes)
                return None

        cross = _stand_ins(types.cross, device)
        if cross:
            call = Call((), (first, own[0][:1]), {})
            match = find(steps.project, call, self.held - _bytes(types.cross, device))
            cross = match.run(call) if match and self.held < (limit or math.inf) else cross
        distinct = {x._replace(first=0, tokens=0): x for x in self._steps(inputs, start)}
        calls = [(x.function, self._call(x, inputs, start, own, cross)) for x in distinct.values()]
        missing = [x for x in calls if not self._programs.has(self._entry(x[0], self.held), x[1])]
        _side_by_side([functools.partial(find, *x, self.held) for x in missing])
        return own, cross, max(needs)
