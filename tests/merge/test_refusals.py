"""What can't be merged correctly is refused with its cause, and nothing is written."""

import os
import shutil

import pytest
import torch

from pipeline.errors import BadInput
from pipeline.merge import merge
from pipeline.recipe import Adapter
from tests import tiny
from tests.adapters import WEIGHTS, adapt, rewrite

Q = "base_model.model.model.layers.0.self_attn.q_proj"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def adapter(llama, tmp_path):
    adapt(llama, tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.fixture
def refused(tmp_path):
    def check(adapters, cause, **options):
        before = set(tmp_path.iterdir())
        with pytest.raises(BadInput, match=cause):
            merge(adapters, tmp_path / "out", **options)
        assert set(tmp_path.iterdir()) == before

    return check


def each_b(change):
    return lambda tensors: {k: change(t) if "lora_B" in k else t for k, t in tensors.items()}


def without(part):
    return lambda tensors: {k: t for k, t in tensors.items() if part not in k}


def also(name, *shape):
    return lambda tensors: tensors | {name: torch.ones(shape)}


DAMAGE = {
    "holds no tensors.*ZeRO-3": lambda tensors: {},
    r"has the shape \[0\].*gathered": each_b(lambda tensor: torch.empty(0)),
    "every lora_B is zero": each_b(torch.zeros_like),
    "only one rank's slice": each_b(lambda t: t * (torch.arange(len(t)) < len(t) // 8)[:, None]),
    "NaN or infinity": each_b(lambda tensor: tensor / 0),
    "expected floating point": each_b(lambda tensor: tensor.to(torch.int8)),
    "only one of lora_A and lora_B": without(f"{Q}.lora_B"),
    "file holds nothing for them": without(".layers.1."),
    "belong to nothing in the base": also(f"{Q.replace('.0.', '.7.')}.lora_A.weight", 4, 128),
    "the same tensor twice": also(f"{Q}.lora_A.default.weight", 4, 128),
    "trained on another base": also(f"{Q}.lora_A.weight", 4, 96),
    "use_dora is false, but": also(f"{Q}.lora_magnitude_vector", 128),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damaged_tensors(cause, adapter, refused):
    rewrite(adapter, DAMAGE[cause])
    refused([adapter], cause)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"r": 8}, "rank 4 in the file and 8 by the config"),
        ({"rank_pattern": {"q_proj": 2}}, "rank 4 in the file and 2 by the config"),
        ({"use_dora": True}, "use_dora is true, but"),
        ({"lora_alpha": 0}, "expected a positive number"),
        ({"init_lora_weights": "pissa_niter_4"}, "rewrites the base.*weight_conversion"),
        ({"init_lora_weights": "olora"}, "rewrites the base"),
        ({"init_lora_weights": "loftq"}, "rewrites the base"),
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"task_type": "SEQ_CLS"}, "doesn't generate text"),
        ({"alora_invocation_tokens": [5]}, "only after its invocation tokens"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "adds layers"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.*holds nothing"),
        ({"base_model_name_or_path": "/gone/model"}, "Name the base yourself"),
        ({"base_model_name_or_path": "unsloth/Qwen2.5-7B-bnb-4bit"}, "probably unsloth/Qwen2.5-7B"),
    ],
)
def test_settings(settings, cause, adapter, refused):
    tiny.edit(adapter / "adapter_config.json", **settings)
    refused([adapter], cause)


def test_a_truncated_file(adapter, refused):
    os.truncate(adapter / WEIGHTS, (adapter / WEIGHTS).stat().st_size - 100)
    refused([adapter], "truncated|cut")


def test_a_pickle_never_runs(adapter, refused, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (adapter / WEIGHTS).unlink()
    torch.save({"x": Payload()}, adapter / "adapter_model.bin")
    refused([adapter], "Pickled code is never run")


def test_a_quantized_base(adapter, llama, refused, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    tiny.edit(base / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    refused([adapter], "is quantized .bitsandbytes.*16-bit", base=base)


def test_a_whole_model_given_as_an_adapter(llama, refused):
    refused([llama], "give it as the base")


def test_new_rows_that_were_not_saved(llama, refused, tmp_path):
    save = {"save_embedding_layers": False}
    adapt(llama, tmp_path / "adapter", vocabulary=400, save=save, target_modules=["lm_head"])
    refused([tmp_path / "adapter"], "grew from 384 to 400.*save_embedding_layers")


def test_new_tokens_with_no_rows(adapter, refused):
    grown = tiny.tokenizer()
    grown.add_tokens([f"<new{number}>" for number in range(40)])
    tiny.save_tokenizer(adapter, grown)
    refused([adapter], "the embedding has 384 rows")


def test_a_bias_that_the_base_cannot_hold(llama, refused, tmp_path):
    adapt(llama, tmp_path / "adapter", lora_bias=True)
    refused([tmp_path / "adapter"], "the base has none")


def test_dora_with_a_weight_or_a_second_adapter(adapter, llama, refused, tmp_path):
    adapt(llama, tmp_path / "dora", use_dora=True)
    refused([Adapter(path=str(tmp_path / "dora"), weight=0.5)], "can't scale DoRA")
    refused([adapter, tmp_path / "dora"], "can't be summed")


def test_two_adapters_that_replace_one_tensor(llama, refused, tmp_path):
    for seed in (1, 2):
        adapt(llama, tmp_path / f"a{seed}", seed=seed, modules_to_save=["lm_head"])
    refused([tmp_path / "a1", tmp_path / "a2"], "replaces lm_head.weight too")


def test_an_update_that_overflows_float16(refused, tmp_path):
    adapt(tiny.make(tmp_path / "base", dtype=torch.float16), tmp_path / "adapter")
    rewrite(tmp_path / "adapter", each_b(lambda tensor: tensor * 1e9))
    refused([tmp_path / "adapter"], "not finite in F16")


def test_an_output_folder_in_use_is_left_alone(adapter, llama):
    before = {path: path.read_bytes() for path in llama.iterdir()}
    with pytest.raises(BadInput, match=r"exists|not empty"):
        merge([adapter], llama)
    assert {path: path.read_bytes() for path in llama.iterdir()} == before
