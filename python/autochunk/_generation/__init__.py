"""transformers' `generate` under one limit. Only this module can be imported without it."""

import sys
from typing import Any

_LOOPS = {"GenerationMixin.generate", "WhisperGenerationMixin.generate"}
_OF_PEFT = {f"PeftModel{task}.generate" for task in ("", "ForCausalLM", "ForSeq2SeqLM")}


def is_known(method: object) -> bool:
    """Whether this is the `generate` of transformers or of peft, and not a model's own."""
    return getattr(method, "__qualname__", None) in _LOOPS | _OF_PEFT and hasattr(
        method, "__self__"
    )


def loop_of(method: Any) -> Any:
    """The `generate` that a known `method` amounts to, if that computes only in its modules."""
    if method.__qualname__ in _OF_PEFT:
        for config in method.__self__.peft_config.values():
            if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
                return None
        method = method.__self__.get_base_model().generate
    if not is_known(method) or method.__qualname__ not in _LOOPS:
        return None
    # An older transformers does not let a cache say where the queries lie.
    is_recent = hasattr(sys.modules["transformers.cache_utils"].Cache, "get_query_offset")
    return method if is_recent else None
