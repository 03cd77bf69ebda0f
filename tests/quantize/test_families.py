"""Recent families go through each scheme and drift, or are refused before any work."""

from functools import cache

import pytest
import torch
from compressed_tensors.utils import match_modules_set
from llmcompressor.modeling.offset_norm import norm_calibration_context
from safetensors.torch import load_file, save_file

from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.layout import quantized_layers
from pipeline.checkpoint.loading import load_model
from pipeline.checks import check
from pipeline.errors import BadInput
from pipeline.evaluate.logits import compare
from pipeline.plan import Setup, plan_for
from pipeline.quantize import Job, quantize, quantize_into
from pipeline.quantize.compress import _load
from pipeline.quantize.export import restore_layers
from pipeline.quantize.modifiers import storable_scales
from pipeline.quantize.wiring import read_wiring
from pipeline.recipe import Calibration
from pipeline.runtime.hardware import device_named
from tests import families, tiny

TOKENS = torch.randint(4, 370, (2, 32), generator=torch.Generator().manual_seed(0))
# The most that the logits may move, relative to their size.
LIMITS = {"fp8-static": 0.2, "int8": 0.1, "awq": 0.5, "gptq": 0.5, "gptq8": 0.1}
LIMITS |= {"fp8": 0.2, "fp8-block": 0.2, "nvfp4": 0.5}
VARIANTS = ["gemma4_shared_kv", "gemma4_moe"]
MAIN = [name for name in families.FAMILIES if name not in (*VARIANTS, "gpt_oss", "llama4_text")]
CASES = [(family, scheme) for scheme in LIMITS for family in MAIN]
CASES += [(family, scheme) for scheme in ("fp8-static", "int8", "awq") for family in VARIANTS]
CASES += [("gemma4_moe", "nvfp4")]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Each family's model, with a few large channels in its norms, as trained ones have."""

    @cache
    def make(family):
        file = families.make(tmp_path_factory.mktemp(family), family) / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for name, tensor in tensors.items():
            if name.endswith("layernorm.weight"):
                tensor[::20] += 3
            if name.endswith("q_norm.weight"):  # Gemma 4's attention has no other scale
                tensor *= 0.1
        file.unlink()
        save_file(tensors, file, {"format": "pt"})
        return file.parent

    return make


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS, use_cache=False).logits


def error(exact, changed):
    return float((changed - exact).norm() / exact.norm())


@pytest.mark.slow
@pytest.mark.parametrize(("family", "scheme"), CASES)
def test_each_family_in_each_scheme(family, scheme, source, tmp_path):
    artifact = quantize_into(
        source(family), Job(scheme=scheme), TOKENS.tolist(), tmp_path, Compute()
    )
    assert not artifact.findings or {one.rule for one in artifact.findings} == {"calibration-thin"}
    exact, rounded = (load_model(folder, Compute()) for folder in (source(family), tmp_path))
    assert 0 < error(logits(exact), logits(rounded)) < LIMITS[scheme]
    assert 0 < compare(exact, rounded, TOKENS.tolist(), "").kl_mean < 0.1
    modules = quantized_layers(Checkpoint(tmp_path).tensors)
    assert all(".layers." in m and "vis" not in m and "router" not in m for m in modules)
    assert not any(module.endswith("kv_b_proj") for module in modules)
    if any(".experts." in name for name in Checkpoint(source(family)).tensors):
        assert any(".experts.3." in module for module in modules)
    if scheme in ("fp8-static", "gptq", "nvfp4"):
        report = check(tmp_path, base=source(family))
        assert report.passed, report.findings


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in MAIN if name != "gemma4"])
def test_autoround_learns_in_each_family(family, tmp_path, monkeypatch):
    # It leaves a matrix in 16 bits unless 32 divides its sides, as it does in a real DeepSeek.
    sizes = {"qk_rope_head_dim": 32} if family == "deepseek_v3" else {}
    model, errors = families.make(tmp_path / "model", family, **sizes), []
    for iterations in (1, 12):  # the first one only rounds to the nearest value
        monkeypatch.setattr("pipeline.quantize.modifiers.AUTOROUND_ITERATIONS", iterations)
        out = tmp_path / str(iterations)
        quantize_into(model, Job(scheme="autoround"), TOKENS.tolist(), out, Compute())
        errors.append(error(*(logits(load_model(one, Compute())) for one in (model, out))))
    assert 0 < errors[1] < 0.9 * errors[0] and check(out, base=model).passed, errors


def test_autoround_is_refused_for_gemma4(source, tmp_path):
    with pytest.raises(BadInput, match="runs each layer alone"):
        quantize(source("gemma4"), "autoround", tmp_path / "out")
    setup = Setup(device_named("H100"), "0.26.0")
    (planned,) = plan_for(Checkpoint(source("gemma4")).config, setup, ["autoround"]).candidates
    assert planned.runs is False and "runs each layer alone" in planned.reason


@pytest.mark.parametrize("family", [*MAIN, *VARIANTS])
@torch.no_grad()
def test_any_scales_along_the_pairs_keep_the_function(family, source):
    model = _load(Checkpoint(source(family)), torch.device("cpu"), trust=False)
    before, wiring = logits(model), read_wiring(model, TOKENS[0].tolist(), smoothing=True)
    assert len(wiring.pairs) >= 3 and not wiring.unsound and not wiring.unreached
    with norm_calibration_context(model):
        for pair in wiring.pairs:
            for (first,), *readers in match_modules_set(model, [pair.source, *pair.readers]):
                scales = 0.2 + 3 * torch.rand(len(first.weight))
                first.weight.div_(scales if pair.from_norm else scales[:, None])
                for reader in (module for matched in readers for module in matched):
                    reader.weight.mul_(scales)
    assert error(before, logits(model)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_raises_no_false_alarm(dtype, tmp_path, monkeypatch):
    if dtype == torch.bfloat16:  # which has float32's range, so nothing underflows
        monkeypatch.setattr("pipeline.quantize.wiring.TOLERANCE", 0)
    model = tiny.load(tiny.make(tmp_path, "qwen2", num_key_value_heads=4)).to(dtype)
    for name, weight in model.named_parameters():
        if "layernorm" in name:
            weight.data.copy_(torch.logspace(-5, 1, len(weight)))
    wiring = read_wiring(model, TOKENS[0].tolist(), smoothing=True)
    sources = [pair.source.rpartition(".")[2].rstrip("$") for pair in wiring.pairs]
    assert sources == ["input_layernorm", "v_proj", "post_attention_layernorm", "up_proj"]


@pytest.mark.parametrize("scheme", ["int8", "awq"])
def test_a_norm_that_cannot_take_scales_is_not_smoothed(scheme, tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "nemotron", tiny.TEXT)  # its norms add 1 to their weights
    model, out = tiny.make(tmp_path / "model", "nemotron", torch.bfloat16), tmp_path / "out"
    artifact = quantize_into(model, Job(scheme=scheme), TOKENS.tolist(), out, Compute())
    (skipped,) = (one for one in artifact.findings if one.rule == "smoothing-skipped")
    assert "input_layernorm" in skipped.message
    exact, rounded = (logits(load_model(folder, Compute())) for folder in (model, out))
    assert error(exact, rounded) < LIMITS[scheme]


def test_a_norm_that_adds_one_stores_its_smoothed_weights_exactly():
    weight, wanted = torch.tensor([1.0, 1.5, -0.7, 0.1, 0.0]), torch.tensor([47.0, 9, 30, 900, 5])
    scales = storable_scales(weight, wanted)
    stored = (weight / scales - 1).bfloat16().float()
    assert torch.allclose((1 + stored) * scales, weight) and (scales > 0).all()
    assert torch.allclose(scales[:3], wanted[:3], rtol=0.2)


def test_shared_keys_stay_with_their_batch(source, tmp_path):
    model, windows = source("gemma4_shared_kv"), [TOKENS[0].tolist(), TOKENS[1, :20].tolist()]
    quantize_into(model, Job(scheme="gptq", fast=False), windows, tmp_path, Compute())
    exact, rounded = (logits(load_model(folder, Compute())) for folder in (model, tmp_path))
    assert error(exact, rounded) < LIMITS["gptq"]


def test_a_matrix_that_never_runs_is_found(tmp_path):
    model = tiny.load(tiny.make(tmp_path))
    model.model.layers[1].spare = torch.nn.Linear(8, 8)
    unreached = read_wiring(model, TOKENS[0].tolist(), smoothing=False).unreached
    assert unreached == [r"re:model\.layers\.(1)\.spare$"]


def test_a_restored_layers_fused_experts_are_declared_unquantized(source, tmp_path):
    model, plain, mended = source("llama4_text"), tmp_path / "plain", tmp_path / "mended"
    quantize_into(model, Job(scheme="gptq"), TOKENS.tolist(), plain, Compute())
    mended.mkdir()
    restore_layers(Checkpoint(model), Checkpoint(plain), [0], mended)
    ignored = Checkpoint(mended).config.get("quantization_config")["ignore"]
    assert "model.layers.0.feed_forward.experts.3.up_proj" in ignored
    exact, before, after = (logits(load_model(one, Compute())) for one in (model, plain, mended))
    assert 0 < error(exact, after) < error(exact, before)


@pytest.mark.parametrize("scheme", LIMITS)
def test_gpt_oss_is_refused_before_any_work(scheme, source, tmp_path):
    with pytest.raises(BadInput, match="splits its fused experts"):
        quantize(source("gpt_oss"), scheme, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_nvfp4_is_refused_where_layers_share_their_kv_cache(source, tmp_path):
    with pytest.raises(BadInput, match="uninitialized memory"):
        quantize(source("gemma4_shared_kv"), "nvfp4", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_kv_scales_are_refused_for_gemma4(source, tmp_path):
    with pytest.raises(BadInput, match="differ in head size"):
        quantize(source("gemma4"), "fp8", tmp_path / "out", calibration=Calibration(kv_scales=True))
