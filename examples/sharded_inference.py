"""Splits a batch among processes, each of which runs its share under a memory limit.

    torchrun --standalone --nproc-per-node=2 examples/sharded_inference.py

Each rank takes a GPU if there are enough, and otherwise all use the CPU. Ranks on one
machine share the compile cache, so one of them compiles and the others wait for it.
"""

import os
import sys

import torch
import torchvision
from torch import distributed

import autochunk


@torch.no_grad()
def main() -> int:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    distributed.init_process_group(
        "nccl" if has_gpus else "gloo", device_id=device if has_gpus else None
    )
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    torch.backends.cudnn.allow_tf32 = False

    torch.manual_seed(0)  # The same weights and images on every rank.
    model = torchvision.models.resnet18().eval().to(device)
    images = torch.randn(4 * ranks, 3, 224, 224).to(device)

    share = images.chunk(ranks)[rank]
    logits = autochunk.compile(model, (share,), max_memory="50%")(share)
    shares = [torch.empty_like(logits) for _ in range(ranks)]
    distributed.all_gather(shares, logits)
    distributed.destroy_process_group()

    expected = model(images)
    error = float((torch.cat(shares) - expected).norm() / expected.norm())
    if rank == 0:
        print(f"{len(images)} images on {ranks} ranks are {error:.1e} from PyTorch's result.")
    return 0 if error < 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main())
