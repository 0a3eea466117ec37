"""torchao's own weights, where it is installed.

No release of it imports beside both the pinned diffusers and the pinned peft, so the usual
environment has only the stand-in of test_quantised.py.
"""

import pytest
import torch
from torch import nn

from support import assert_matches

ao = pytest.importorskip("torchao.quantization")

CONFIGS = {
    "int8": ao.Int8WeightOnlyConfig,
    "int8, version 2": lambda: ao.Int8WeightOnlyConfig(version=2),
    "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    "float8": ao.Float8WeightOnlyConfig,
}


@pytest.mark.parametrize("name", CONFIGS)
def test_weights_stay_small_and_stream_in_slices(link, name):
    model, x = nn.Linear(256, 512), torch.randn(2, 256)
    ao.quantize_(model, CONFIGS[name]())
    fast = link.compile(model, max_memory=100_000)
    assert_matches(fast(x), model(x))
    assert fast.report.weight_bytes < 2 * 512 * 256
