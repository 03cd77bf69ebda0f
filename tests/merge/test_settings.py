"""adapter_config.json as scripts and people write it, and the size of the merged shards."""

import json

import pytest
import torch

from pipeline.checkpoint import values
from pipeline.checkpoint.folder import Checkpoint
from pipeline.errors import BadInput
from pipeline.merge import merge, stream
from pipeline.merge.settings import TYPES
from tests.adapters import adapt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def merged(llama, tmp_path_factory):
    """Merges one adapter with its settings changed, and returns the checkpoint."""
    adapter = tmp_path_factory.mktemp("settings") / "adapter"
    adapt(llama, adapter)
    path = adapter / "adapter_config.json"
    clean = json.loads(path.read_text())

    def run(**changes):
        path.write_text(json.dumps(clean | changes))
        out = tmp_path_factory.mktemp("merged") / "out"
        merge([adapter], out)
        return Checkpoint(out)

    run.clean = clean
    return run


def same_weights(ours, theirs):
    return ours.tensors.keys() == theirs.tensors.keys() and all(
        torch.equal(values.read(slot), values.read(theirs.tensors[name]))
        for name, slot in ours.tensors.items()
    )


def test_other_spellings_give_the_same_weights(merged):
    expected, rank, alpha = merged(), merged.clean["r"], merged.clean["lora_alpha"]
    unset = [name for name, value in merged.clean.items() if not value]
    for changes in (
        {"r": float(rank), "lora_alpha": float(alpha)},
        {"r": str(rank), "lora_alpha": f"{alpha}.0", "init_lora_weights": 1},
        {"rank_pattern": {"q_proj": float(rank)}, "alpha_pattern": {"q_proj": str(alpha)}},
        {"layers_to_transform": [0.0, "1"], "use_rslora": 0, "use_dora": "no"},
        dict.fromkeys([*unset, "peft_type", "bias"]),
        dict.fromkeys(unset, "False"),
        dict.fromkeys(unset, "None"),
    ):
        assert same_weights(merged(**changes), expected), changes
    rescaled = merged(use_rslora="true")
    assert same_weights(rescaled, merged(use_rslora=True)) and not same_weights(rescaled, expected)


def test_a_value_of_the_wrong_type_is_refused_by_name(merged):
    wrong = [(name, value) for name in TYPES for value in ([[1]], {"q_proj": None}, -2.5)]
    wrong += [("r", value) for value in (4.5, True, None, "four", 0)]
    wrong += [("lora_alpha", value) for value in (float("nan"), float("inf"), 1e300, True)]
    wrong += [("target_modules", "("), ("layers_pattern", "("), ("rank_pattern", {"(": 4})]
    wrong += [("modules_to_save", ["("]), ("target_parameters", ["("])]
    for name, value in wrong:
        with pytest.raises(BadInput, match=f"adapter_config.json: {name} is .*; expected"):
            merged(**{name: value})


def test_large_shards_are_split(merged, monkeypatch):
    whole = merged()
    limit = 2 * max(slot.size for slot in whole.tensors.values())
    monkeypatch.setattr(stream, "MAX_SHARD_BYTES", limit)
    split = merged()
    assert len(split.shards) > len(whole.shards) and same_weights(split, whole)
    for shard in split.shards:
        assert 0 < sum(slot.size for slot in split.tensors.values() if slot.file == shard) <= limit


def test_a_base_name_that_no_file_could_have_is_refused(merged):
    with pytest.raises(BadInput, match="names the base"):
        merged(base_model_name_or_path="x" * 999)
