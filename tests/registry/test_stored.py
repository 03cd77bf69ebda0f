"""A folder registry as format 1 stores it. What is written here must never be updated."""

import shutil

import pytest

from pipeline.errors import BadInput
from pipeline.registry import manifest_of, publish, versions
from tests.releases import FORMAT_1, release_in

DIGEST = "sha256:c5c30592de780645e7b01c2ce5864c10c6109e240dcb39b9a0a688c9a730ffe3"


@pytest.fixture
def stored(tmp_path):
    (folder := tmp_path / "registry" / "colours" / "v1").mkdir(parents=True)
    shutil.copy(FORMAT_1, folder / "manifest.json")
    aliases = '{"format_version": 1, "aliases": {"production": "v1"}}'
    (folder.parent / "aliases.json").write_text(aliases)
    return folder.parent


def test_it_opens_with_its_digests_and_aliases_and_takes_a_new_version(stored, tmp_path):
    assert manifest_of(f"{stored}@production").name == "colours"
    publish(release_in(tmp_path / "new").path, stored.parent)
    old, new = versions(stored)[str(stored)]
    assert (old.label, old.digest, old.aliases) == ("v1", DIGEST, ["production"])
    assert (new.label, new.aliases) == ("v2", [])


def test_a_later_format_is_refused(stored):
    (stored / "aliases.json").write_text('{"format_version": 2}')
    with pytest.raises(BadInput, match="Upgrade"):
        versions(stored)


def test_recorded_versions_open(stored, tmp_path):
    recorded = f'{{"format_version": 1, "versions": {{"v1": "{DIGEST}", "v7": ""}}}}'
    (stored / "versions.json").write_text(recorded)
    assert manifest_of(f"{stored}@production").name == "colours"
    assert publish(release_in(tmp_path / "new").path, stored.parent).reference == f"{stored}@v8"
