"""A base and an adapter by their hub ids, through the real client."""

import shutil

import pytest

from pipeline.errors import BadInput
from pipeline.merge import merge
from pipeline.runtime.files import read_json
from tests import tiny


@pytest.fixture
def commits(hub, fine_tune, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    return {
        name: hub.commit(
            f"acme/{name}", "", {one.name: one.read_bytes() for one in (fine_tune / name).iterdir()}
        )
        for name in ("base", "adapter")
    }


def test_hub_ids_merge_as_their_folders_do(commits, merged, tmp_path):
    merge(["acme/adapter"], out := tmp_path / "out", base="acme/base")
    assert (out / "model.safetensors").read_bytes() == (merged / "model.safetensors").read_bytes()
    record = read_json(out / "tuneship-merge.json")
    assert record["base"]["digest"] == f"git:{commits['base']}"
    assert record["adapters"][0]["digest"] == f"git:{commits['adapter']}"
    with pytest.raises(BadInput, match="acme/adaptr is neither a folder nor a hub repo"):
        merge(["acme/adaptr"], tmp_path / "other", base="acme/base")


@pytest.mark.parametrize(
    "cache", ["/gone/hub/models--acme--{}/snapshots/{}", r"C:\hub\models--acme--{}\snapshots\{}"]
)
def test_a_base_that_was_loaded_from_a_hub_cache(cache, commits, fine_tune, tmp_path):
    adapter = shutil.copytree(fine_tune / "adapter", tmp_path / "adapter")

    def rules_when_trained_on(name, base):
        recorded = cache.format(name, commits["base"])
        tiny.edit(adapter / "adapter_config.json", base_model_name_or_path=recorded)
        merge([adapter], tmp_path / name, base=base)
        record = read_json(tmp_path / name / "tuneship-merge.json")
        assert record["base"] == {"name": "acme/base", "digest": f"git:{commits['base']}"}
        return {one["rule"] for one in record["findings"]}

    assert "other-base" not in rules_when_trained_on("base", None)
    assert "other-base" in rules_when_trained_on("other", "acme/base")
