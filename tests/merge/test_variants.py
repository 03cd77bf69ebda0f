"""Each merged model gives the logits of its unmerged peft model."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from pipeline.checkpoint.compute import Compute
from pipeline.merge import merge, stream, verify_merge
from pipeline.merge.sources import fetch_inputs
from pipeline.recipe import Adapter
from tests import tiny
from tests.adapters import TOKENS, WEIGHTS, adapt, logits, rename

ENDS = ["q_proj", "embed_tokens", "lm_head"]
TIED = {"tie_word_embeddings": True}
GROWN = {"vocabulary": tiny.VOCABULARY + 16}
VARIANTS = {
    "lora": ({}, {}),
    "rslora": ({}, {"use_rslora": True}),
    "dora": ({}, {"use_dora": True}),
    "dora with rslora": ({}, {"use_dora": True, "use_rslora": True}),
    "patterns": ({}, {"rank_pattern": {"q_proj": 8}, "alpha_pattern": {"1.mlp.up_proj": 32}}),
    "some layers": ({}, {"target_modules": ["v_proj"], "layers_to_transform": [1]}),
    "regex targets": ({}, {"target_modules": r".*\.0\..*_proj"}),
    "embedding and head": ({}, {"target_modules": ENDS}),
    "dora on embedding and head": ({}, {"target_modules": ENDS, "use_dora": True}),
    "modules_to_save": ({}, {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "trainable tokens": ({}, {"trainable_token_indices": [9, 14, 299]}),
    "all biases": ({"attention_bias": True}, {"bias": "all"}),
    "biases of adapted layers": ({"attention_bias": True}, {"bias": "lora_only"}),
    "lora_bias": ({"attention_bias": True}, {"lora_bias": True, "target_modules": ["q_proj"]}),
    "grown, saved whole": ({}, GROWN | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "grown, frozen": ({}, GROWN | {"save": {"save_embedding_layers": True}}),
    "grown, adapted": ({}, GROWN | {"target_modules": ENDS}),
    "shrunk": ({}, {"vocabulary": 376, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "tied": (TIED, {}),
    "tied, adapted head": (TIED, {"target_modules": ["lm_head"]}),
    "tied, adapted embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied, both adapted": (TIED, {"target_modules": ENDS}),
    "tied, kept tied": (TIED, {"target_modules": ENDS[:2], "ensure_weight_tying": True}),
    "tied, trained apart": (TIED, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "tied, saved head": (TIED, {"modules_to_save": ["lm_head"]}),
    "tied, trainable tokens": (TIED, {"trainable_token_indices": [9, 14]}),
    "tied, grown": (TIED, GROWN | {"save": {"save_embedding_layers": True}}),
    "pickled adapter": ({}, {"save": {"safe_serialization": False}}),
    "sharded base": ({"shard_size": "300KB"}, {}),
    "gpt2 dora": ({"family": "gpt2"}, {"use_dora": True, "fan_in_fan_out": True}),
    **{family: ({"family": family}, {}) for family in tiny.FAMILIES if family != "llama"},
    **{
        f"{family} experts": (
            {"family": family},
            {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]},
        )
        for family in ("mixtral", "qwen3_moe")
    },
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_same(merged, tuned, base):
    expected, untuned = logits(tuned), logits(tiny.load(base))
    torch.testing.assert_close(logits(tiny.load(merged)), expected, atol=2e-5, rtol=1e-4)
    assert (expected[..., :300] - untuned[..., :300]).abs().max() > 5e-3


def rules_of(result):
    return {finding.rule for finding in result.findings}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_matches_peft(variant, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_VALUES", 5000)  # several blocks to a matrix
    model, settings = VARIANTS[variant]
    base = tiny.make(tmp_path / "base", **model)
    tuned = adapt(base, tmp_path / "adapter", **settings)
    merge([tmp_path / "adapter"], tmp_path / "out")
    assert_same(tmp_path / "out", tuned, base)

    inputs = fetch_inputs(base, [Adapter(path=str(tmp_path / "adapter"))], False)
    verification = verify_merge(inputs, tmp_path / "out", TOKENS.tolist(), Compute())
    assert verification.kl < 1e-6 and not verification.findings


@pytest.mark.parametrize(("variant", "tied"), [("tied", True), ("tied, adapted head", False)])
def test_the_head_is_untied_only_when_it_differs(variant, tied, tmp_path):
    base = tiny.make(tmp_path / "base", **TIED)
    adapt(base, tmp_path / "adapter", **VARIANTS[variant][1])
    result = merge([tmp_path / "adapter"], tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] is tied
    assert ("head-untied" in rules_of(result)) is not tied


def test_several_adapters_with_weights(llama, tmp_path):
    adapt(llama, tmp_path / "a")
    adapt(llama, tmp_path / "b", seed=2, r=8, target_modules=["q_proj", "down_proj"])
    tuned = PeftModel.from_pretrained(tiny.load(llama), tmp_path / "a", "a")
    tuned.load_adapter(tmp_path / "b", "b")
    tuned.add_weighted_adapter(["a", "b"], [0.7, -1.5], "both", combination_type="cat")
    tuned.set_adapter("both")
    given = [Adapter(path=str(tmp_path / n), weight=w) for n, w in (("a", 0.7), ("b", -1.5))]
    merge(given, tmp_path / "out")
    assert_same(tmp_path / "out", tuned, llama)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.model.", "base_model.model."),
        ("base_model.model.", "base_model.model.base_model.model."),
        ("base_model.model.", "_orig_mod.base_model.model."),
        ("base_model.model.model.", "base_model.model.model.language_model."),
        (".self_attn.", "._checkpoint_wrapped_module.self_attn."),
        (".lora_A.", ".lora_A.default."),
    ],
)
def test_names_that_wrappers_changed(old, new, llama, tmp_path):
    tuned = adapt(llama, tmp_path / "adapter")
    rename(tmp_path / "adapter", old, new)
    merge([tmp_path / "adapter"], tmp_path / "out")
    assert_same(tmp_path / "out", tuned, llama)


def test_a_vision_adapter_with_stored_names(tmp_path):
    base = tiny.make(tmp_path / "base", "llava")
    tuned = adapt(base, tmp_path / "adapter", target_modules=r".*language_model.*[qv]_proj")
    rename(tmp_path / "adapter", "model.language_model.", "language_model.model.")
    assert merge([tmp_path / "adapter"], tmp_path / "out").tensors_changed == 4
    assert_same(tmp_path / "out", tuned, base)


@pytest.mark.parametrize(
    ("written", "rule"),
    [
        ({"enable_lora": None, "merge_weights": False}, None),
        (
            {"unsloth_fixed": True, "base_model_name_or_path": "unsloth/tiny-unsloth-bnb-4bit"},
            "trained-on-quantized-base",
        ),
        ({"use_dora": False, "loftq_config": {}, "rank_pattern": {}, "revision": None}, None),
        ({"fan_in_fan_out": None, "lora_dropout": 0.05, "modules_to_save": None}, None),
        ({"future_option": 3}, "unknown-adapter-setting"),
    ],
    ids=["peft 0.2", "unsloth QLoRA", "LLaMA-Factory", "axolotl", "newer peft"],
)
def test_configs_of_other_tools(written, rule, llama, tmp_path):
    tuned = adapt(llama, tmp_path / "adapter", target_modules=["q_proj"])
    least = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj"]}
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(least | written))
    result = merge([tmp_path / "adapter"], tmp_path / "out", base=llama)
    assert rules_of(result) == {rule} - {None}
    assert_same(tmp_path / "out", tuned, llama)


@pytest.mark.parametrize(("best", "taken"), [(None, 100), ("/gone/out/checkpoint-90", 90)])
def test_a_trainers_folder_gives_its_best_or_last_checkpoint(best, taken, llama, tmp_path):
    run = tmp_path / "run"
    tuned = {step: adapt(llama, run / f"checkpoint-{step}", seed=step) for step in (90, 100)}
    state = json.dumps({"best_model_checkpoint": best})
    (run / "checkpoint-100/trainer_state.json").write_text(state)
    assert rules_of(merge([run], tmp_path / "out")) == {"checkpoint-chosen"}
    assert_same(tmp_path / "out", tuned[taken], llama)


def test_a_pickled_base(llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    tuned = adapt(base, tmp_path / "adapter")
    torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    merge([tmp_path / "adapter"], tmp_path / "out")
    assert_same(tmp_path / "out", tuned, llama)


@pytest.mark.parametrize(("weight", "warned"), [(1, False), (0.001, True)])
def test_the_sum_is_rounded_once_and_the_loss_reported(weight, warned, tmp_path):
    base = tiny.make(tmp_path / "base", dtype=torch.bfloat16)
    adapt(base, tmp_path / "adapter", target_modules=r".*\.0\..*q_proj")
    result = merge([Adapter(path=str(tmp_path / "adapter"), weight=weight)], tmp_path / "out")

    a, b = (tensor for _, tensor in sorted(load_file(tmp_path / "adapter" / WEIGHTS).items()))
    name, update = "model.layers.0.self_attn.q_proj.weight", 2 * weight * b @ a
    exact = load_file(base / "model.safetensors")[name].float() + update
    stored = load_file(tmp_path / "out/model.safetensors")[name]
    assert (stored != exact.bfloat16()).float().mean() < 1e-3
    lost = (stored.float() - exact).norm() / update.norm()
    assert result.update_lost == pytest.approx(float(lost), rel=0.01)
    assert ("update-rounded-away" in rules_of(result)) is warned


def test_verification_catches_a_wrong_merge(fine_tune, tmp_path):
    adapter = str(fine_tune / "adapter")
    merge([Adapter(path=adapter, weight=0.5)], tmp_path / "half")
    inputs = fetch_inputs(None, [Adapter(path=adapter)], False)
    assert rules_of(verify_merge(inputs, tmp_path / "half", TOKENS.tolist(), Compute())) == {
        "merge-mismatch"
    }
