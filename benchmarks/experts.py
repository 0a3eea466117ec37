"""Layers of experts, beside each of transformers' implementations of them."""

import argparse
import functools
import json

import torch
import transformers
from torch import nn

import autochunk
from benchmarks.measure import median_ms, peak_bytes, relative_error, tensors_in

MIB = 2**20
#: The hidden size, an expert's, how many experts there are, and how many a token has.
LAYERS = {
    "qwen3_moe": (2048, 768, 128, 8),
    "mixtral": (4096, 14336, 8, 2),
    "gpt_oss": (2880, 2880, 32, 4),
}


def build(kind: str, device: str, *, tiny: bool) -> tuple[nn.Module, transformers.PreTrainedConfig]:
    hidden, inner, experts, chosen = LAYERS[kind]
    hidden, inner = (64, 32) if tiny else (hidden, inner)
    config = transformers.AutoConfig.for_model(
        kind,
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), inner),
        **dict.fromkeys(("num_experts", "num_local_experts"), experts),
        num_experts_per_tok=chosen,
        hidden_size=hidden,
        num_hidden_layers=1,
        vocab_size=8,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    return model.layers[0].mlp.eval(), model.config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(LAYERS))
    parser.add_argument("--tiny", action="store_true", help="small layers, to rehearse")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    for kind in options.kinds:
        layer, config = build(kind, options.device, tiny=options.tiny)
        fast = autochunk.compile(layer, max_memory="256MiB")
        for tokens in 1, 64 if options.tiny else 16384:
            x = torch.randn(1, tokens, config.hidden_size, device=options.device).bfloat16()
            row: dict[str, object] = {"row": kind, "tokens": tokens}
            for name in "autochunk", "eager", "grouped_mm", *["batched_mm"] * (tokens == 1):
                config._experts_implementation = "eager" if name == "autochunk" else name
                call = functools.partial(fast if name == "autochunk" else layer, x)
                call()
                ms, peak = median_ms(call, options.device), peak_bytes(call, options.device)
                row[name] = {"ms": round(ms, 3), "mib": round(peak / MIB)}
            row["error"] = relative_error(tensors_in(fast(x)), tensors_in(layer(x)))
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
