"""The popular architectures of the sweep, against PyTorch."""

import pytest
import torch

from benchmarks.popular import POPULAR
from benchmarks.sweep import Trial

#: Their smallest limit is over half of their unchunked peak.
AT_THEIR_MINIMUM = ("BlipForConditionalGeneration", "TimesformerForVideoClassification")


@pytest.mark.slow
@pytest.mark.parametrize("name", POPULAR)
def test_is_right_at_half_its_peak(name, device):
    row = Trial(device, torch.get_num_threads()).run(name)
    assert row["result"] == "matches", row
    assert row["limit"] == "50%" or name.endswith(AT_THEIR_MINIMUM)
