from unittest.mock import patch

import pytest
import torch

from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.loading import decoder_layers, offload
from pipeline.data.reading import read_examples
from pipeline.evaluate import generate as writing
from pipeline.evaluate.drift import drift
from pipeline.evaluate.general_text import build_corpus
from pipeline.evaluate.logits import compare
from pipeline.evaluate.served_drift import ServedDrift, objections, record_reference
from pipeline.recipe import Calibration, Quality
from tests import tiny
from tests.adapters import TOKENS, logits

LIGHT = Quality(samples=16, generations=4, generation_tokens=32)


def test_the_figures_are_those_of_the_whole_vocabulary(merged, fine_tune):
    tuned, base = tiny.load(merged), tiny.load(fine_tune / "base")
    p, q = (logits(model)[:, :-1].log_softmax(-1).flatten(0, 1) for model in (tuned, base))
    each, actual = (p.exp() * (p - q)).sum(-1), TOKENS[:, 1:].flatten()
    loss = torch.nn.functional.nll_loss
    found = compare(tuned, base, TOKENS.tolist(), "")
    assert found.kl_mean == pytest.approx(float(each.mean()), rel=1e-4)
    assert found.kl_p99 == pytest.approx(float(each.quantile(0.99, interpolation="higher")), 0.01)
    assert found.top1 == pytest.approx(float((p.argmax(-1) == q.argmax(-1)).float().mean()))
    ratio = (loss(q, actual) - loss(p, actual)).exp()
    assert found.perplexity_ratio == pytest.approx(float(ratio), rel=1e-3)


def test_a_corrupted_artifact_is_rejected(merged, fine_tune, tmp_path, tuneship, tuneship_here):
    data, artifact = fine_tune / "chats.jsonl", tmp_path / "fp8"
    tuneship("quantize", merged, "--scheme", "fp8", "--out", artifact)
    assert drift(merged, artifact, data, quality=LIGHT).passed
    tiny.corrupt(artifact, "weight_scale")
    verdict = tuneship_here("drift", merged, artifact, "--data", data, "--json", code=1).json
    assert not verdict["passed"] and verdict["kl_mean"] > 0.1 and verdict["top1"] < 0.88


def test_an_erased_fine_tune_is_rejected_within_the_other_limits(merged, fine_tune):
    base, open_limits = fine_tune / "base", Quality(samples=16, max_kl=100, min_top1=0)
    verdict = drift(merged, base, fine_tune / "chats.jsonl", base=base, quality=open_limits)
    assert verdict.retention == pytest.approx(0, abs=1e-3)
    assert not verdict.passed and "retention" in verdict.reasons[0]


def test_a_model_that_never_stops_is_rejected(merged, fine_tune, tmp_path):
    def rules(model):
        examples = read_examples(fine_tune / "chats.jsonl")
        corpus = build_corpus(model, examples, [], Calibration(samples=1), LIGHT)
        quality = LIGHT.model_copy(update={"length": 16})  # less than a prompt
        return [one.rule for one in record_reference(model, corpus, quality, Compute()).findings]

    model = tiny.make(tmp_path / "masked")
    rows = tiny.conversations()
    tiny.train(tiny.load(model), rows, 60, 3e-3, masked=[tiny.END]).save_pretrained(model)
    assert rules(merged) == [] and rules(model) == ["never-stops"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"top1": 0.5}, "top-1"),
        ({"perplexity_ratio": float("nan")}, "perplexity"),
        ({"stopped": 2}, "answers stop"),
        ({"degenerate": 12}, "repeat themselves"),
    ],
)
def test_a_server_that_talks_garbage_is_rejected(fault, cause):
    counts = {"answers": 16, "stopped": 16, "reference_stopped": 16, "degenerate": 0}
    healthy = ServedDrift(top1=0.97, perplexity_ratio=1.01, reference_degenerate=0, **counts)
    assert objections(healthy, Quality()) == []
    (objection,) = objections(healthy.model_copy(update=fault), Quality())
    assert cause in objection


def test_a_batch_of_answers_keeps_its_cache_within_the_budget(merged, monkeypatch):
    model, caches = tiny.load(merged), []
    prompts = [[5 + at, 6, 7] for at in range(12)]
    at_once = writing.generate(model, prompts, 20, Compute(gpu=False))

    def weigh(_module, _inputs, output):
        layers = output.past_key_values.layers
        caches.append(sum(layer.keys.nbytes + layer.values.nbytes for layer in layers))

    model.register_forward_hook(weigh)
    writing.generate(model, prompts, 20, Compute(gpu=False))
    budget = max(caches) // 3
    monkeypatch.setattr(writing, "CPU_CACHE_BYTES", budget)
    caches.clear()
    assert writing.generate(model, prompts, 20, Compute(gpu=False)) == at_once
    assert budget / 2 < max(caches) <= budget


def test_an_offloaded_layer_is_on_the_device_only_while_it_runs(merged):
    """With no GPU here, a wider number type stands in for the other device."""

    class Wide(str):
        type = "wide"

    def to(tensor, *args, **options):
        return usual(tensor, *([torch.float64] if args == ("wide",) else args), **options)

    usual, model = torch.Tensor.to, tiny.load(merged)
    expected, (first, *others) = logits(model), decoder_layers(model)
    with patch.object(torch.Tensor, "to", to):
        offload(model, Wide("wide"), model.get_memory_footprint() - 1)
        assert torch.allclose(logits(model).float(), expected, atol=1e-4)
    assert {one.dtype for one in first.parameters()} == {torch.float32}
    assert {one.dtype for layer in others for one in layer.parameters()} == {torch.float64}
