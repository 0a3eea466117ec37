"""transformers' `generate` under one limit. Only this module can be imported without it."""

import sys
from typing import Any

_LOOPS = {"GenerationMixin.generate", "WhisperGenerationMixin.generate"}
_OF_PEFT = {f"PeftModel{task}.generate" for task in ("", "ForCausalLM", "ForSeq2SeqLM")}


def loop_of(method: Any) -> Any:
    """The `generate` that `method` amounts to, if that computes only in its model and encoder."""
    if getattr(method, "__qualname__", None) in _OF_PEFT and hasattr(method, "__self__"):
        for config in method.__self__.peft_config.values():
            if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
                return None
        method = method.__self__.get_base_model().generate
    if getattr(method, "__qualname__", None) not in _LOOPS or not hasattr(method, "__self__"):
        return None
    # An older transformers does not let a cache say where the queries lie.
    is_recent = hasattr(sys.modules["transformers.cache_utils"].Cache, "get_query_offset")
    return method if is_recent else None
