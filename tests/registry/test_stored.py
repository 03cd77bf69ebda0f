"""Registries as earlier releases stored them. The stored files must never be updated.

registry-0.1.0/ was written by tuneship 0.1.0 (commit 275c40b): two versions, with v1 promoted.
"""

import shutil
from pathlib import Path

import pytest

from pipeline.errors import BadInput
from pipeline.gate import gate
from pipeline.manifest.serve import launch_of
from pipeline.registry import manifest_of, promote, publish, pull, release_of, versions
from tests.gate.measurements import STEADY, measured
from tests.releases import FORMAT_1, key_pair, release_in

RELEASED = Path(__file__).parent / "registry-0.1.0"
RELEASED_DIGESTS = [
    "sha256:b0707c6ae0453be2d126afb644aaa32693a838657328f3fcbf543fa5048335bd",
    "sha256:f600fd328a8c86fbed8077db1340deee5dcbdd9ba1277c3b79a43b4fc0745b03",
]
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


@pytest.fixture
def released(tmp_path):
    """The address of the model in a copy of the registry that 0.1.0 wrote."""
    return str(shutil.copytree(RELEASED, tmp_path / "released") / "colours")


def listed(address):
    return [(one.digest, one.aliases, one.problem) for one in versions(address)[address]]


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_0_1_lists_pulls_promotes_and_takes_a_format_2_version(released, tmp_path):
    first, second = RELEASED_DIGESTS
    assert listed(released) == [(first, ["production"], None), (second, [], None)]
    pulled = pull(f"{released}@production", tmp_path / "pulled")
    assert contents(pulled.folder) == contents(RELEASED / "colours/v1")

    promote(f"{released}@v2", "production")
    new = release_in(tmp_path / "new")
    assert publish(new.path, Path(released).parent).reference == f"{released}@v3"
    assert [aliases for _, aliases, _ in listed(released)] == [[], ["production"], []]
    assert [manifest_of(f"{released}@v{n}").format_version for n in (1, 2, 3)] == [1, 1, 2]
    for label in ("v1", "v2"):
        assert contents(Path(released, label)) == contents(RELEASED / "colours" / label)


def test_0_1_keeps_its_bytes_digest_and_signature_in_any_registry(released, target, tmp_path):
    private, public = key_pair(tmp_path)
    assert not publish(f"{released}@v1", Path(released).parent, sign=private).new
    copied = publish(f"{released}@v1", target[0]).reference
    pulled = pull(copied, tmp_path / "pulled", verify=public)
    assert pulled.digest == RELEASED_DIGESTS[0]
    assert pulled.path.read_bytes() == (RELEASED / "colours/v1/manifest.json").read_bytes()


def test_0_1_renders_and_launches(released, tuneship):
    release = release_of(f"{released}@production")
    launch = launch_of(release, release.manifest.profile(), trust=False)
    assert (launch.engine, launch.served_name) == ("vllm", "colours")
    assert launch.artifacts == {"model": Path(released, "v1/bf16")}
    assert launch.flags["max-num-seqs"] == 11
    script = tuneship("render", f"{released}@production", "--to", "shell").stdout
    assert "--max-num-seqs=11" in script and f"{released}/v1/bf16" in script


@pytest.mark.parametrize(("speed", "outcome"), [(1, "pass"), (0.5, "fail")])
def test_0_1_is_the_baseline_of_a_format_2_release(released, tmp_path, speed, outcome):
    flags = manifest_of(f"{released}@v1").profiles[0].flags
    rounds = measured([one * speed for one in STEADY])
    new = release_in(tmp_path / "new", measured=rounds, flags=flags)
    assert gate(new.path, baseline=f"{released}@production").outcome == outcome
