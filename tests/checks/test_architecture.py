"""Tensor names, processor files and unchanged weights, on the families of today."""

import shutil
import subprocess
import sys
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline.checks import check
from tests import families, tiny

SPELLING = ["rope-spelling", "head-dim-null"]


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    @cache
    def make(family):
        maker = families.make if family in families.FAMILIES else tiny.make
        return maker(tmp_path_factory.mktemp(family), family, torch.bfloat16)

    return make


def rewrite(folder, change):
    tensors = {k: t.clone() for k, t in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")
    return folder


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): t for name, t in tensors.items()}


def without(part):
    return lambda tensors: {name: t for name, t in tensors.items() if part not in name}


def findings(model, **options):
    return {found.rule: found for found in check(model, ignore=SPELLING, **options).findings}


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_sound_model_has_no_finding(family, base_of):
    model = base_of(family)
    assert findings(model, base=model, vllm="0.32") == {}
    assert check(model, vllm="0.32").passed


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("qwen3", renamed("model.", "_orig_mod.model."), "_orig_mod.model.embed_tokens"),
        ("qwen3", without("q_norm"), "layers.0.self_attn.q_norm"),
        ("qwen3_5", renamed("language_model.", "language_model." * 3), "language_model." * 3),
        ("qwen3_5", renamed("model.visual.", "model.language_model.visual."), "model.visual."),
        ("qwen3_5", without("layers.1."), "layers.1."),
        ("qwen3_5", without("lm_head"), "lm_head"),
        ("qwen3_5_moe", without("experts.down_proj"), "experts.down_proj"),
        ("mixtral", without("layers.1.block_sparse_moe.experts.3."), "experts.3.w1"),
        ("mixtral", without(".w3."), "experts.gate_up_proj"),
        ("deepseek_v3", without("experts.2.up_proj"), "experts.2.up_proj"),
    ],
)
def test_absent_and_misnamed_tensors(family, change, named, base_of, tmp_path):
    model = rewrite(shutil.copytree(base_of(family), tmp_path / "model"), change)
    for base in (None, base_of(family)):
        found = findings(model, base=base)["tensor-missing"]
        assert found.severity == "error" and named in found.message


def test_a_config_of_another_size_in_a_recent_family(base_of, tmp_path):
    model = shutil.copytree(base_of("gpt_oss"), tmp_path / "model")
    tiny.edit(model / "config.json", intermediate_size=64)
    assert findings(model)["shape-mismatch"].severity == "error"


@pytest.mark.parametrize("name", ["mtp.fc.weight", "model.layers.2.eh_proj.weight"])
def test_an_mtp_head_is_welcome_and_its_loss_is_a_warning(name, base_of, tmp_path):
    model = shutil.copytree(base_of("glm4_moe"), tmp_path / "model")
    tiny.edit(model / "config.json", num_nextn_predict_layers=1)
    base = rewrite(shutil.copytree(model, tmp_path / "base"), lambda t: t | {name: torch.ones(2)})
    assert findings(base) == {}
    assert findings(model, base=base)["mtp-missing"].severity == "warning"


def test_layers_that_share_a_kv_cache_need_k_norm_in_older_vllm(base_of):
    found = findings(base_of("gemma4_shared_kv"), vllm="0.26.0")["shared-kv-norm-missing"]
    assert (found.severity, found.values) == ("error", {"layers": [2, 3]})


def test_processor_files_are_copied_unless_they_are_nested(base_of, tmp_path):
    base = shutil.copytree(model := base_of("gemma3"), tmp_path / "base")
    (base / "preprocessor_config.json").write_text('{"size": 28}')
    assert findings(model)["processor-missing"].severity == "warning"
    assert findings(model, base=base)["processor-missing"].severity == "error"
    fixed = tmp_path / "fixed"
    assert check(model, base=base, fix_into=fixed).passed
    assert (fixed / "preprocessor_config.json").read_text() == '{"size": 28}'

    (fixed / "preprocessor_config.json").unlink()
    (fixed / "processor_config.json").write_text('{"image_processor": {"size": 28}}')
    assert "processor-missing" not in findings(fixed, base=base)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_base_again_in_any_dtype_and_one_changed_value(dtype, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    rewrite(model, lambda tensors: {name: t.to(dtype) for name, t in tensors.items()})
    assert "same-as-base" in findings(model, base=llama)

    def nudge(tensors):
        tensors["lm_head.weight"][-1, -1] += 0.01
        return tensors

    assert "same-as-base" not in findings(rewrite(model, nudge), base=llama)


@pytest.mark.parametrize("method", ["bitsandbytes", "mxfp4", "modelopt", "fp8"])
def test_any_quantization_config_over_unquantized_weights(method, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    tiny.edit(model / "config.json", quantization_config={"quant_method": method})
    assert findings(model)["quantization-mismatch"].severity == "error"


def test_mxfp4_experts_are_recognized(base_of, tmp_path):
    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            del tensors[name]
            for part in ("blocks", "scales"):
                tensors[f"{name}_{part}"] = torch.ones(4, 2, dtype=torch.uint8)
        return tensors

    model = rewrite(shutil.copytree(base_of("gpt_oss"), tmp_path / "model"), pack)
    tiny.edit(model / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert {found.severity for found in findings(model).values()} <= {"info"}


def test_an_unknown_family_is_compared_with_its_base_or_said_to_be_skipped(llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    tiny.edit(base / "config.json", model_type="novel")
    model = rewrite(shutil.copytree(base, tmp_path / "model"), without("layers.1.mlp"))
    assert "tensor-missing" in findings(model)["rules-skipped"].values["rules"]
    assert "'novel'" in check(model).skipped["tensor-missing"]
    assert findings(model, base=base)["tensor-missing"].severity == "warning"


def test_a_folder_of_config_files_needs_no_torch(seven_b):
    folder = seven_b()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "b.safetensors"}}')
    script = (
        "import sys; from pipeline.checks import check\n"
        "for base in (None, sys.argv[1]): assert check(sys.argv[1], base=base).skipped\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, folder], check=True)
