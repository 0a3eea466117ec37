"""llama_generate: Llama 1B answers a long prompt, beside transformers' own two caches."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import autochunk
from benchmarks.measure import median_ms, peak_bytes
from benchmarks.results import markdown

MIB = 2**20
_LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "vocab_size": 128256,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_TINY = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "vocab_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def warm_up(call: Callable[[], Tensor]) -> tuple[float, Tensor]:
    """The seconds to the first answer, and that answer."""
    start = time.perf_counter()
    tokens = call().cpu()
    seconds = time.perf_counter() - start
    call()  # It may record graphs.
    return seconds, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a small model in f32, to rehearse")
    parser.add_argument("--prompt", type=int, help="its tokens; by default 32768")
    parser.add_argument("--new", type=int, default=64, help="the tokens to generate")
    parser.add_argument("--limit", help="by default 1.5GiB")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/generation"))
    options = parser.parse_args()
    length = options.prompt or (1024 if options.tiny else 32768)
    limit = options.limit or ("2MiB" if options.tiny else "1.5GiB")

    torch.manual_seed(0)
    config = LlamaConfig(max_position_embeddings=2**20, **(_TINY if options.tiny else _LLAMA_1B))
    with torch.device(options.device):
        model = (
            LlamaForCausalLM(config).to(torch.float32 if options.tiny else torch.bfloat16).eval()
        )
        ids = torch.randint(3, config.vocab_size, (1, length))
    fast = autochunk.compile(model, max_memory=limit)
    greedy = {"min_new_tokens": options.new, "max_new_tokens": options.new, "pad_token_id": 0}
    runners = {
        "eager": lambda: model.generate(ids, **greedy),
        f"autochunk {limit}": lambda: fast.generate(ids, **greedy),
        "static cache": lambda: model.generate(ids, **greedy, cache_implementation="static"),
    }
    firsts = {name: warm_up(call) for name, call in runners.items()}
    rows: list[dict[str, Any]] = []
    for name, call in runners.items():
        seconds, tokens = firsts[name]
        rows.append(
            {
                "row": f"llama_generate{length}",
                "runner": name,
                "ms": round(median_ms(call, options.device), 1),
                "mib": round(peak_bytes(call, options.device) / MIB, 2),
                "first_s": round(seconds, 1),
                "as_eager": int((tokens == firsts["eager"][1])[0, length:].cumprod(0).sum()),
            }
        )
        print(json.dumps(rows[-1]), flush=True)
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "generation.json").write_text(json.dumps(rows, indent=1))
    print("\n" + markdown([{key: str(x) for key, x in row.items()} for row in rows]))


if __name__ == "__main__":
    main()
