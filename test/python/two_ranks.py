"""One rank of a test: saves the gradients around a compiled model and around the original."""

import copy
import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn

import autochunk

folder = Path(sys.argv[1])
os.environ["AUTOCHUNK_CACHE_DIR"] = str(folder / "cache")
distributed.init_process_group("gloo")
torch.manual_seed(distributed.get_rank())
blocks = (
    nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(4)) for _ in range(6)
)
model = nn.Sequential(*blocks).double()
images = torch.randn(2, 4, 32, 32, dtype=torch.float64)

gradients = []
fast = autochunk.compile(copy.deepcopy(model), (images,), max_memory="70%", training=True)
for module in (fast, model):
    parallel = nn.parallel.DistributedDataParallel(module)
    for step in range(2):
        parallel(images + step).sin().sum().backward()
    gradients.append([x.grad for x in module.parameters()])
torch.save(gradients, folder / f"{distributed.get_rank()}.pt")
distributed.destroy_process_group()
