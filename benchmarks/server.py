"""What a process holds after it has served many different sizes of a small BERT."""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

import torch

import autochunk
from benchmarks.results import markdown

MIB = 2**20


def holdings(device: str, cache: Path) -> dict[str, str]:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    free, total = torch.cuda.mem_get_info() if device == "cuda" else (0, 0)
    stored = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
    return {
        "host MiB": str(resident // MIB),
        "GPU MiB": str((total - free) // MIB),
        "open files": str(len(list(Path("/proc/self/fd").iterdir()))),
        "mappings": str(len(Path("/proc/self/maps").read_text().splitlines())),
        "disk MiB": f"{stored / MIB:.1f}",
    }


def main() -> None:
    from transformers import BertConfig, BertModel

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, default=500)
    parser.add_argument("--cache-size", default="16MiB")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    lengths = random.Random(0).sample(range(16, 16 + options.sizes), options.sizes)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    config = BertConfig(num_hidden_layers=2, max_position_embeddings=max(lengths), **sizes)
    model = BertModel(config).to(options.device).eval()
    fast = autochunk.compile(model, max_memory="8MiB")

    rows, start = [], time.perf_counter()
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(AUTOCHUNK_CACHE_DIR=cache, AUTOCHUNK_CACHE_SIZE=options.cache_size)
        for count, length in enumerate(lengths, 1):
            ids = torch.randint(config.vocab_size, (4, length), device=options.device)
            result = fast(ids).last_hidden_state
            if count == 1 or count % max(options.sizes // 5, 1) == 0:
                # Only now and then, as PyTorch's own caches grow with each size.
                expected = model(ids).last_hidden_state
                torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3)
                row = {"sizes": str(count), "s": f"{time.perf_counter() - start:.0f}"}
                rows.append(row | holdings(options.device, Path(cache)))
                print(rows[-1], flush=True)
    print("\n" + markdown(rows))


if __name__ == "__main__":
    main()
