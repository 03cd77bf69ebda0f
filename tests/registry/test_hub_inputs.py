"""A base and an adapter by their hub ids, through the real client."""

import pytest

from pipeline.errors import BadInput
from pipeline.merge import merge
from pipeline.runtime.files import read_json


def test_hub_ids_merge_as_their_folders_do(hub, fine_tune, merged, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    commits = {
        name: hub.commit(
            f"acme/{name}", "", {one.name: one.read_bytes() for one in (fine_tune / name).iterdir()}
        )
        for name in ("base", "adapter")
    }
    merge(["acme/adapter"], out := tmp_path / "out", base="acme/base")
    assert (out / "model.safetensors").read_bytes() == (merged / "model.safetensors").read_bytes()
    record = read_json(out / "tuneship-merge.json")
    assert record["base"]["digest"] == f"git:{commits['base']}"
    assert record["adapters"][0]["digest"] == f"git:{commits['adapter']}"
    with pytest.raises(BadInput, match="acme/adaptr is neither a folder nor a hub repo"):
        merge(["acme/adaptr"], tmp_path / "other", base="acme/base")
