"""The benchmark's widened model must compute what the small one does."""

import torch

from benchmarks.widen import widen
from tests import tiny


def test_a_widened_model_has_the_same_logits(llama, tmp_path):
    widen(llama, tmp_path / "wide", 2)
    small, wide, tokens = tiny.load(llama), tiny.load(tmp_path / "wide"), torch.arange(5, 40)[None]
    assert wide.num_parameters() > 2.5 * small.num_parameters()
    torch.testing.assert_close(wide(tokens).logits, small(tokens).logits, atol=1e-4, rtol=1e-4)
