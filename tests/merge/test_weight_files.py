"""Each weight file beside an adapter is merged, reported or refused."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from pipeline.errors import BadInput
from pipeline.merge import merge
from tests.adapters import WEIGHTS, adapt, logits
from tests.merge.merged import assert_merges_to

NORM = "base_model.model.model.norm.weight"


@pytest.fixture
def tuned(llama, tmp_path):
    return adapt(llama, tmp_path / "adapter")


@pytest.mark.parametrize("name", ["non_lora_state_dict.bin", "non_lora_trainables.safetensors"])
def test_parts_trained_whole_are_merged(name, tuned, llama, tmp_path):
    whole = {k: p.data for k, p in tuned.named_parameters() if "lora_" not in k}
    whole[NORM] += 0.5
    (torch.save if name.endswith(".bin") else save_file)(whole, tmp_path / "adapter" / name)
    findings = assert_merges_to(logits(tuned), tmp_path / "adapter", llama)
    assert name in findings["side-weights-merged"]


def test_they_are_part_of_the_adapters_digest(tuned, tmp_path):
    before = merge([tmp_path / "adapter"], tmp_path / "before")
    torch.save({NORM: torch.ones(128)}, tmp_path / "adapter/non_lora_trainables.bin")
    assert merge([tmp_path / "adapter"], tmp_path / "after").adapters != before.adapters


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("mm_projector.bin", {"model.mm_projector.0.weight": torch.ones(2)}, "nothing in the base"),
        ("non_lora_trainables.bin", {NORM: torch.ones(2)}, "doesn't fit"),
        ("non_lora_trainables.bin", [1], "damaged"),
        ("extra.pt", {NORM: torch.ones(128)}, "non_lora_extra.pt"),
    ],
)
def test_refusals_name_the_file(name, content, cause, tuned, tmp_path):
    torch.save(content, tmp_path / "adapter" / name)
    with pytest.raises(BadInput, match=cause) as refusal:
        merge([tmp_path / "adapter"], tmp_path / "out")
    assert name in str(refusal.value)


def test_other_weights_are_reported_and_training_state_is_not(tuned, tmp_path):
    adapter = shutil.move(tmp_path / "adapter", tmp_path / "checkpoint-5")
    (adapter / "tower").mkdir()
    reported = [
        "value_head.bin",
        "tower/model.bin",
        "../non_lora_trainables.bin",
        "q4.gguf",
        "x.pt",
    ]
    for name in [*reported, "optimizer.pt", "rng_state_0.pth", "training_args.bin"]:
        (adapter / name).write_bytes(b"GGUF")
    shutil.copy(adapter / WEIGHTS, adapter / "copy.safetensors")
    (finding,) = merge([adapter], tmp_path / "out").findings
    assert finding.rule == "weights-not-merged"
    assert all(name in finding.model_dump_json() for name in [*reported, "copy.safetensors"])
    assert not any(name in finding.model_dump_json() for name in ("optimizer", "rng_", "_args"))
