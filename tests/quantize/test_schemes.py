"""Artifacts are read back from their bytes, and held against the model that they came from."""

import json

import pytest
import torch
from safetensors.torch import load_file

from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.layout import SCHEMES, quantized_layers, read_layout
from pipeline.checkpoint.loading import load_model
from pipeline.checks import check
from pipeline.errors import BadInput
from pipeline.evaluate.logits import compare
from pipeline.quantize import Job, quantize, quantize_into
from pipeline.quantize.repair import repair_into
from pipeline.recipe import Calibration
from tests import tiny
from tests.adapters import TOKENS, logits

WINDOWS = torch.randint(4, 370, (8, 64), generator=torch.Generator().manual_seed(0)).tolist()
pytestmark = pytest.mark.filterwarnings("ignore")


def quantized(model, out, scheme, **settings):
    quantize_into(model, Job(scheme=scheme, **settings), WINDOWS, out, Compute())
    assert check(out, base=model).passed
    return out


def error(model, artifact):
    exact, rounded = (logits(load_model(folder, Compute())) for folder in (model, artifact))
    return float((rounded - exact).norm() / exact.norm())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_in_both_formats(scheme, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.quantize.modifiers.AUTOROUND_ITERATIONS", 10)
    model = tiny.make(tmp_path / "model", dtype=torch.bfloat16, num_key_value_heads=4)
    usual = quantized(model, tmp_path / "usual", scheme)
    native = quantized(model, tmp_path / "native", scheme, format="native")
    assert read_layout(Checkpoint(usual).config) == SCHEMES[scheme]
    for artifact in (usual, native):
        assert 0 < error(model, artifact) < (0.3 if SCHEMES[scheme].bits == 4 else 0.1)
        assert len(quantized_layers(Checkpoint(artifact).tensors)) == 14
        assert all(path.stat().st_mode & 0o004 for path in artifact.iterdir())
        assert (artifact / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()
    if scheme != "fp8":  # whose native form has one scale a tensor
        assert error(usual, native) < 0.005


@pytest.mark.parametrize("scheme", ["awq", "int8"])
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "phi", "phi3", "mixtral", "gemma3"])
def test_smoothing_keeps_each_familys_function(family, scheme, tmp_path):
    model = tiny.make(tmp_path / "model", family, dtype=torch.bfloat16)
    artifact = quantized(model, tmp_path / "out", scheme)
    assert error(model, artifact) < (0.35 if scheme == "awq" else 0.1)
    modules = quantized_layers(Checkpoint(artifact).tensors)
    assert not [m for m in modules if m.endswith((".gate", "lm_head")) or "vision" in m]


def test_kv_scales_are_calibrated(merged, tmp_path):
    artifact = quantized(merged, tmp_path / "out", "fp8", kv_scales=True)
    scales = [t for k, t in load_file(artifact / "model.safetensors").items() if "k_scale" in k]
    assert len(scales) == 2 and all(0 < scale < 1 for scale in scales)
    assert Checkpoint(artifact).config.get("quantization_config")["kv_cache_scheme"]


@pytest.mark.parametrize(
    ("scheme", "format", "has_scales"),
    [
        ("autoround", "compressed-tensors", False),
        ("gptq", "native", False),
        ("fp8", "native", True),
    ],
)
def test_missing_kv_scales_are_reported(scheme, format, has_scales, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.quantize.modifiers.AUTOROUND_ITERATIONS", 1)
    job, out = Job(scheme=scheme, format=format, kv_scales=True), tmp_path / "out"
    rules = [found.rule for found in quantize_into(llama, job, WINDOWS, out, Compute()).findings]
    assert any(name.endswith("k_scale") for name in Checkpoint(out).tensors) == has_scales
    assert ("kv-scales-left-out" in rules) != has_scales


@pytest.mark.parametrize("format", ["compressed-tensors", "native"])
def test_repair_keeps_a_layer_and_drifts_less(format, llama, tmp_path):
    job, plain, mended = Job(scheme="gptq", format=format), tmp_path / "plain", tmp_path / "mended"
    artifact = quantize_into(llama, job, WINDOWS, plain, Compute())
    kept = repair_into(llama, plain, artifact, 0.7, WINDOWS, mended, Compute()).kept_layers
    assert len(kept) == 1 and check(mended, base=llama).passed
    exact, *rounded = (load_model(folder, Compute()) for folder in (llama, plain, mended))
    before, after = (compare(exact, one, TOKENS.tolist(), "").kl_mean for one in rounded)
    assert 0 < after < 0.7 * before


def test_a_chosen_group_size_is_written_or_refused(tmp_path, tuneship_here):
    model, out = tiny.make(tmp_path / "model", intermediate_size=192), tmp_path / "out"
    command = ["quantize", model, "--out", out, "--samples", "1", "--length", "32"]
    for scheme, size, cause in [
        ("gptq", "128", "group size 128 does not divide"),
        ("gptq", "48", "32, 64 or 128"),
        ("fp8", "64", "not for fp8"),
    ]:
        refused = tuneship_here(*command, "--scheme", scheme, "--group-size", size, code=2)
        assert cause in " ".join(refused.stderr.split())
    made = tuneship_here(*command, "--scheme", "gptq", "--group-size", "32", "--json").json
    assert made["group_size"] == read_layout(Checkpoint(out).config).group_size == 32


def test_the_group_size_follows_the_shape_and_no_data_is_said(tmp_path):
    model = tiny.make(tmp_path / "model", intermediate_size=192)
    light = Calibration(samples=1, length=32)
    artifact = quantize(model, "gptq", tmp_path / "out", calibration=light)
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert config["config_groups"]["group_0"]["weights"]["group_size"] == 64
    assert {"no-user-data", "calibration-thin"} <= {one.rule for one in artifact.findings}
    with pytest.raises(BadInput, match="must hold unquantized"):
        quantize(tmp_path / "out", "awq", tmp_path / "again")
