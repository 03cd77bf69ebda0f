"""Merging, with the checks that every merge in these tests must pass."""

import json

import torch

from pipeline.checkpoint.compute import Compute
from pipeline.merge import merge, verify_merge
from pipeline.merge.sources import fetch_inputs
from pipeline.recipe import Adapter
from tests import tiny
from tests.adapters import TOKENS, logits


def assert_merges_to(expected, adapter, base):
    """Both the merged model and the verification's unmerged one give the logits `expected`."""
    out = adapter.parent / "out"
    result = merge([adapter], out, base=base)
    torch.testing.assert_close(logits(tiny.load(out)), expected, atol=5e-5, rtol=1e-4)
    inputs = fetch_inputs(base, [Adapter(path=str(adapter))], False)
    verification = verify_merge(inputs, out, TOKENS.tolist(), Compute())
    assert verification.kl < 1e-7 < verification.effect_kl
    return {finding.rule: finding.message for finding in result.findings}


def set_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
