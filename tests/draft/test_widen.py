"""The benchmark's widened model must compute what the small one does."""

import torch

from benchmarks.widen import widen, widen_adapter
from pipeline.merge import merge
from tests import tiny


def test_a_widened_model_has_the_same_logits(llama, tmp_path):
    widen(llama, tmp_path / "wide", 2)
    small, wide, tokens = tiny.load(llama), tiny.load(tmp_path / "wide"), torch.arange(5, 40)[None]
    assert wide.num_parameters() > 2.5 * small.num_parameters()
    torch.testing.assert_close(wide(tokens).logits, small(tokens).logits, atol=1e-4, rtol=1e-4)


def test_a_widened_adapter_merges_into_the_widened_base(fine_tune, merged, tmp_path):
    widen(fine_tune / "base", tmp_path / "base", 2)
    widen_adapter(fine_tune / "base", fine_tune / "adapter", tmp_path / "adapter", 2)
    merge([tmp_path / "adapter"], tmp_path / "wide", base=tmp_path / "base")
    small, wide, tokens = tiny.load(merged), tiny.load(tmp_path / "wide"), torch.arange(5, 40)[None]
    torch.testing.assert_close(wide(tokens).logits, small(tokens).logits, atol=1e-2, rtol=1e-2)
