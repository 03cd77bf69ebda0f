"""Each rule on a tiny model with that one fault, and each repair."""

import json
import math
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline.checks import RULES, Options, check, check_folder
from pipeline.checks.skipped import NEED_VLLM
from pipeline.engines.lookup import engine_named
from tests import tiny

CONFIG, GENERATION, TOKENIZER = "config.json", "generation_config.json", "tokenizer_config.json"
INDEX, TEMPLATE = "model.safetensors.index.json", "chat_template.jinja"
DOWN = "model.layers.1.mlp.down_proj.weight"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def edit(file, without=(), **values):
    return lambda folder: tiny.edit(folder / file, without, **values)


def rope(**values):
    return edit(CONFIG, rope_parameters={"rope_type": "default", "rope_theta": 10000.0} | values)


def write(file, text):
    return lambda folder: (folder / file).write_text(text)


def remove(*files):
    return lambda folder: [(folder / file).unlink() for file in files]


def weights(change):
    def apply(folder):
        tensors = {k: t.clone() for k, t in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return apply


def both(*faults):
    return lambda folder: [fault(folder) for fault in faults]


def adds_bos(folder):
    single = [{"SpecialToken": {"id": "b", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {"b": {"id": "b", "ids": [0], "tokens": [tiny.SPECIAL[0]]}}
    processor = {"type": "TemplateProcessing", "single": single, "pair": single}
    tiny.edit(folder / "tokenizer.json", post_processor=processor | {"special_tokens": special})
    (folder / TEMPLATE).write_text("{{ bos_token }}" + tiny.TEMPLATE)


def shard(folder):
    return sorted(folder.glob("model-*"))[1]


def quantized(**settings):
    usual = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
    return edit(CONFIG, quantization_config=usual | settings)


def as_fp8(**scales):
    def change(tensors):
        for module, scale in scales.items():
            name = next(name for name in tensors if name.endswith(f".{module}.weight"))
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.tensor([scale])

    return both(weights(change), edit(CONFIG, quantization_config={"quant_method": "fp8"}))


RAW_EOS = both(edit(TOKENIZER, eos_token=tiny.SPECIAL[0]), edit(GENERATION, eos_token_id=0))
NO_WEIGHTS = remove("model.safetensors")
SHARDED, GEMMA = {"shard_size": "300KB"}, {"family": "gemma2"}
ERROR, WARNING, FIXED = "error", "warning", True
# The rule, its severity, whether --fix mends it, the fault, and the base's settings.
FAULTS = [
    ("turn-end-not-stop", ERROR, FIXED, RAW_EOS, {}),
    (
        "turn-end-missing",
        WARNING,
        False,
        write(TEMPLATE, tiny.TEMPLATE.replace("<|im_end|>", "")),
        {},
    ),
    ("stop-token-lost", WARNING, FIXED, edit(GENERATION, eos_token_id=2), {"eos_token_id": [2, 0]}),
    ("generation-config-missing", WARNING, FIXED, remove(GENERATION), {}),
    (
        "no-stop-token",
        ERROR,
        False,
        both(edit(TOKENIZER, ["eos_token"]), edit(GENERATION, ["eos_token_id"]), remove(TEMPLATE)),
        {},
    ),
    ("pad-is-eos", WARNING, False, edit(TOKENIZER, pad_token="<|im_end|>"), {}),
    ("generation-config-invalid", WARNING, FIXED, edit(GENERATION, temperature=0.6), {}),
    ("generation-length-cap", WARNING, False, edit(GENERATION, max_new_tokens=20), {}),
    ("token-id-range", ERROR, False, edit(GENERATION, eos_token_id=[2, 999]), {}),
    ("tokenizer-missing", ERROR, FIXED, remove("tokenizer.json", TOKENIZER), {}),
    ("tokenizer-unreadable", ERROR, False, write("tokenizer.json", "{}"), {}),
    ("tokenizer-class", WARNING, FIXED, edit(TOKENIZER, tokenizer_class="TokenizersBackend"), {}),
    ("chat-template-missing", ERROR, FIXED, remove(TEMPLATE), {}),
    ("chat-template-conflict", WARNING, FIXED, edit(TOKENIZER, chat_template="other"), {}),
    ("chat-template-broken", ERROR, False, write(TEMPLATE, "{% for m in messages %}"), {}),
    ("chat-template-broken", ERROR, False, write(TEMPLATE, "{{ ''.__class__.__mro__[1] }}"), {}),
    ("double-bos", WARNING, False, adds_bos, {}),
    (
        "untrained-special-token",
        WARNING,
        False,
        weights(lambda t: t["lm_head.weight"][2].zero_()),
        {},
    ),
    ("rope-conflict", ERROR, FIXED, edit(CONFIG, rope_scaling=YARN), {"rope_theta": 1e6}),
    ("rope-conflict", ERROR, False, rope(**YARN, type="linear"), {}),
    ("rope-invalid", ERROR, False, rope(rope_type="llama3", factor=8.0), {}),
    ("rope-changed", ERROR, FIXED, rope(rope_theta=500000.0), {}),
    ("rope-changed", ERROR, FIXED, edit(CONFIG, ["rope_parameters"]), {"rope_theta": 1e6}),
    ("rope-changed", WARNING, False, rope(rope_type="linear", factor=2.0), {}),
    ("rope-spelling", WARNING, FIXED, both(), {"rope_theta": 1e6}),
    ("rope-attention-factor", WARNING, False, rope(**YARN, attention_factor=1.0), {}),
    ("context-length", WARNING, FIXED, rope(**YARN), {}),
    ("context-length", WARNING, False, edit(CONFIG, max_position_embeddings=64), {}),
    ("attention-scale", ERROR, FIXED, edit(CONFIG, query_pre_attn_scalar=128), GEMMA),
    (
        "attention-scale",
        ERROR,
        FIXED,
        edit(CONFIG, ["attention_multiplier"]),
        {"family": "granite"},
    ),
    ("attention-scale", ERROR, FIXED, edit(CONFIG, scale_attn_weights=False), {"family": "gpt2"}),
    ("head-dim-null", WARNING, FIXED, edit(CONFIG, head_dim=None), {"family": "mistral"}),
    ("head-dim-mismatch", ERROR, FIXED, edit(CONFIG, head_dim=32), {"family": "qwen3"}),
    ("head-dim-mismatch", ERROR, False, edit(CONFIG, num_key_value_heads=4), {}),
    ("sliding-window", WARNING, FIXED, edit(CONFIG, sliding_window=16), GEMMA),
    ("weights-non-finite", ERROR, False, weights(lambda t: t[DOWN][5, 7].fill_(math.nan)), {}),
    (
        "weights-non-finite",
        ERROR,
        False,
        weights(lambda t: t[DOWN][0, 0].fill_(-math.inf)),
        {"dtype": torch.bfloat16},
    ),
    ("fp16-overflow", ERROR, FIXED, edit(CONFIG, dtype="float16"), GEMMA),
    ("fp16-overflow", WARNING, False, weights(lambda t: t[DOWN][0, 0].fill_(-1e5)), {}),
    ("weights-not-read", "info", False, NO_WEIGHTS, {}),
    ("shard-missing", ERROR, False, lambda folder: shard(folder).unlink(), SHARDED),
    ("shard-damaged", ERROR, False, lambda folder: os.truncate(shard(folder), 5000), SHARDED),
    ("index-mismatch", ERROR, FIXED, remove(INDEX), SHARDED),
    ("stray-weights", WARNING, FIXED, write("consolidated.safetensors", ""), SHARDED),
    ("shape-mismatch", ERROR, FIXED, edit(CONFIG, vocab_size=380), {}),
    ("shape-mismatch", ERROR, False, edit(CONFIG, num_hidden_layers=1), {}),
    (
        "tensor-unexpected",
        WARNING,
        False,
        weights(lambda t: t.update({"v_head.weight": torch.ones(2)})),
        {},
    ),
    (
        "architecture-mismatch",
        ERROR,
        FIXED,
        edit(CONFIG, architectures=["FSDPLlamaForCausalLM"]),
        {},
    ),
    ("architecture-mismatch", ERROR, FIXED, edit(CONFIG, architectures=["Qwen2ForCausalLM"]), {}),
    ("architecture-mismatch", ERROR, FIXED, edit(CONFIG, architectures="LlamaForCausalLM"), {}),
    ("architecture-mismatch", WARNING, FIXED, edit(CONFIG, ["architectures"]), {}),
    ("same-as-base", WARNING, False, both(), {}),
    ("rules-skipped", "info", False, NO_WEIGHTS, {}),
    ("tensor-missing", ERROR, False, weights(lambda t: t.pop(DOWN)), {}),
    (
        "adapter-not-merged",
        ERROR,
        False,
        weights(lambda t: t.update({"a.lora_A.weight": torch.ones(2)})),
        {},
    ),
    ("tie-mismatch", ERROR, FIXED, edit(CONFIG, tie_word_embeddings=True), {}),
    (
        "tie-mismatch",
        ERROR,
        FIXED,
        edit(CONFIG, tie_word_embeddings=False),
        {"tie_word_embeddings": True},
    ),
    ("quantization-mismatch", ERROR, False, quantized(), {}),
    ("quantization-unsupported", ERROR, False, both(NO_WEIGHTS, quantized(sym=False)), {}),
    ("act-order", WARNING, False, both(NO_WEIGHTS, quantized(desc_act=True)), {}),
    ("group-misaligned", ERROR, False, both(NO_WEIGHTS, quantized()), {"intermediate_size": 192}),
    ("fused-mixed", ERROR, False, as_fp8(q_proj=1.0), {}),
    ("fused-scales", WARNING, False, as_fp8(gate_proj=1.0, up_proj=2.0), {}),
    ("router-quantized", ERROR, False, as_fp8(gate=1.0), {"family": "qwen3_moe"}),
]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def found(checked):
    return {(finding.rule, finding.severity) for finding in checked.findings}


def test_every_rule_has_a_case():
    in_test_architecture = {"mtp-missing", "processor-missing", "shared-kv-norm-missing"}
    elsewhere = in_test_architecture | {"gguf-stale", "gguf-not-read"}  # those two in test_gguf.py
    elsewhere.add("vllm-rules-skipped")  # below
    assert {case[0] for case in FAULTS} | elsewhere == {rule.name for rule in RULES}


@pytest.mark.parametrize(
    ("rule", "severity", "fixed", "fault", "settings"), FAULTS, ids=[case[0] for case in FAULTS]
)
def test_fault(rule, severity, fixed, fault, settings, tmp_path):
    base = tiny.make(tmp_path / "base", **settings)
    fault(model := shutil.copytree(base, tmp_path / "model"))
    before = contents(model)
    assert (rule, severity) in found(check(model, base=base))
    assert rule not in dict(found(check(model, base=base, ignore=[rule])))

    mended = check(model, base=base, fix_into=tmp_path / "fixed")
    assert contents(model) == before
    if fixed:
        assert rule in {finding.rule for finding in mended.fixed} and mended.diff
        again = check(tmp_path / "fixed", base=base)
        assert again.passed and (rule, severity) not in found(again)


@pytest.mark.parametrize("engine", ["llama.cpp", "mine"])
def test_the_rules_about_vllm_are_skipped_for_another_engine(engine, tmp_path):
    about_vllm = {one.rule.name for one in NEED_VLLM}
    cases = [case for case in FAULTS if case[0] in about_vllm]
    assert len({case[0] for case in cases}) == len(about_vllm) - 1  # shared-kv-norm-missing
    for at, (rule, _, _, fault, settings) in enumerate(cases):
        fault(model := tiny.make(tmp_path / str(at), **settings))
        checked = check_folder(model, Options(vllm="0.26.0", engine=engine_named(engine)))
        said = {finding.rule: finding.message for finding in checked.findings}
        assert rule not in said and rule in said["vllm-rules-skipped"]
        assert "about vLLM" in checked.skipped[rule]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_healthy_model_gets_no_error(family, tmp_path):
    model = tiny.make(tmp_path / "model", family)
    assert found(check(model, base=model)) <= {
        ("rope-spelling", WARNING),
        ("head-dim-null", WARNING),
    }


def test_published_configs_get_no_error(reference_data):
    folders = [
        folder
        for folder in (reference_data / "configs").iterdir()
        if folder.is_dir() and not folder.name.startswith("adapter")
    ]
    assert len(folders) > 10
    for folder in folders:
        assert check(folder, base=folder).passed, folder.name


def test_full_is_not_advised_where_there_are_no_weights_to_read(tmp_path):
    NO_WEIGHTS(model := tiny.make(tmp_path / "model"))
    (finding,) = [one for one in check(model).findings if one.rule == "weights-not-read"]
    assert "--full" not in finding.fix and "folder" in finding.fix


def test_another_spelling_of_the_same_rope_is_no_change(tmp_path):
    base = tiny.make(tmp_path / "base", rope_theta=1e6)
    model = shutil.copytree(base, tmp_path / "model")
    tiny.edit(model / CONFIG, ["rope_parameters"], rope_theta=1000000, rope_scaling=None)
    assert check(model, base=base, ignore=["same-as-base"]).findings == []


@pytest.mark.parametrize("vllm", ["0.26", "0.35"])
def test_a_longer_context_reads_alike_everywhere(vllm, tmp_path):
    from transformers import AutoConfig

    from pipeline.checkpoint.folder import Checkpoint
    from pipeline.checks import extend_context
    from pipeline.engines.lookup import DEFAULT_ENGINE

    extend_context(model := tiny.make(tmp_path / "model", rope_theta=1e6), 1024)
    read = AutoConfig.from_pretrained(model).rope_parameters
    assert (read["rope_type"], read["factor"], read["rope_theta"]) == ("yarn", 4, 1e6)
    assert DEFAULT_ENGINE.planner.context_length(Checkpoint(model).config, vllm) == 1024
    assert check(model, vllm=vllm).findings == []


def test_the_command_exits_1_and_its_fix_shows_a_diff(llama, tmp_path, tuneship_here):
    RAW_EOS(model := shutil.copytree(llama, tmp_path / "my model"))
    (finding,) = tuneship_here("check", model, "--json", code=1).json["findings"]
    assert finding["rule"] == "turn-end-not-stop" and "<|im_end|>" in finding["message"]
    assert (
        "+++ b/generation_config.json"
        in tuneship_here("check", model, "--fix", "--out", tmp_path / "fixed").stdout
    )
    assert json.loads((tmp_path / "fixed" / GENERATION).read_text())["eos_token_id"] == [0, 2]
