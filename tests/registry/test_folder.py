"""A folder registry whose files were damaged, edited or deleted."""

import json
import shutil

import pytest

from pipeline.errors import BadInput, EnvironmentFailure, Rejected
from pipeline.registry import (
    check_access,
    manifest_of,
    promote,
    publish,
    pull,
    release_of,
    versions,
)
from pipeline.registry.local import Local
from pipeline.registry.upload import add_release
from tests.releases import overwrite, release_in

WEIGHTS = "bf16/model.safetensors"


@pytest.fixture
def releases(tmp_path):
    return [release_in(tmp_path / f"r{seed}", seed) for seed in range(3)]


@pytest.fixture
def model(tmp_path, releases):
    """Holds the first two releases as v1 and v2, with production at v2."""
    for release in releases[:2]:
        publish(release.path, tmp_path / "registry")
    promote(f"{tmp_path}/registry/colours@v2", "production")
    return tmp_path / "registry/colours"


@pytest.fixture(params=["recorded", "unrecorded"])
def any_model(request, model):
    """Also as the first release of tuneship wrote it, without versions.json."""
    if request.param == "unrecorded":
        (model / "versions.json").unlink()
    return model


def listed(model):
    return {one.label: one for one in versions(model)[str(model)]}


def test_a_run_cannot_publish_damaged_weights(releases, tmp_path):
    overwrite(releases[0].folder / WEIGHTS, b"other")
    with pytest.raises(Rejected, match="is changed"):
        add_release(releases[0], Local(tmp_path / "colours"))
    assert versions(tmp_path / "colours") == {}


def test_a_file_that_changes_after_it_was_verified_is_not_published(releases, tmp_path):
    overwrite(releases[0].folder / WEIGHTS, b"other")
    with pytest.raises(Rejected, match="differs from the file that was measured"):
        Local(tmp_path / "colours").add(releases[0])
    assert versions(tmp_path / "colours") == {}


def test_damage_to_the_source_does_not_reach_the_registry(releases, tmp_path):
    (releases[0].folder / WEIGHTS).chmod(0o444)  # as in the store
    reference = publish(releases[0].path, tmp_path / "registry").reference
    overwrite(releases[0].folder / WEIGHTS, b"other")
    assert pull(reference, tmp_path / "out").digest == releases[0].digest


@pytest.mark.parametrize("path", [WEIGHTS, "manifest.json"])
@pytest.mark.parametrize("content", [None, b"", b"{}"])
def test_a_damaged_version_is_not_promoted_until_republished(model, releases, path, content):
    stored = model / "v1" / path
    stored.unlink() if content is None else overwrite(stored, content)
    with pytest.raises((Rejected, BadInput), match=r"model\.safetensors|manifest"):
        promote(f"{model}@v1", "production")
    assert listed(model)["v2"].aliases == ["production"]

    again = publish(releases[0].path, model.parent)
    assert again.summary == f"{model}@v1 (restored {path})"
    assert promote(f"{model}@v1", "production") == f"{model}@v1"
    assert publish(releases[0].path, model.parent).summary == f"{model}@v1 (unchanged)"


def test_a_file_added_to_a_version_is_named(model, releases):
    (model / "v1/bf16/adapter_config.json").touch()
    with pytest.raises(Rejected, match="adapter_config"):
        promote(f"{model}@v1", "production")
    with pytest.raises(Rejected, match="adapter_config"):
        publish(releases[0].path, model.parent)


def test_a_reference_is_checked_against_its_recorded_digest(model):
    shutil.rmtree(model / "v2")
    shutil.copytree(model / "v1", model / "v2")
    for read in (release_of, manifest_of):
        with pytest.raises(Rejected, match="not the one that was published"):
            read(f"{model}@production")


def test_a_deleted_versions_alias_never_means_a_new_build(any_model, releases):
    model = any_model
    shutil.rmtree(model / "v2")
    assert publish(releases[2].path, model.parent).reference == f"{model}@v3"
    with pytest.raises(BadInput, match=r"production is v2, which .* gone"):
        release_of(f"{model}@production")
    assert listed(model)["v2"].aliases == ["production"]
    promote(f"{model}@v1", "production")
    assert list(listed(model)) == ["v1", "v3"]


def test_a_label_is_not_reused_once_nothing_refers_to_it(any_model, releases):
    promote(f"{any_model}@v1", "production")
    shutil.rmtree(any_model / "v2")
    assert publish(releases[2].path, any_model.parent).reference == f"{any_model}@v3"


@pytest.mark.parametrize("content", [b"", b'{"format_version": 1, "na', b"\xff\xfe"])
def test_an_unreadable_version_blocks_no_other(any_model, releases, tmp_path, content):
    model = any_model
    overwrite(model / "v2/manifest.json", content)
    with pytest.raises(BadInput, match=r"latest is v2, which .* unreadable"):
        release_of(model)
    assert [bool(one.problem) for one in listed(model).values()] == [False, True]
    promote(f"{model}@v1", "production")
    assert pull(f"{model}@production", tmp_path / "out").digest == releases[0].digest
    assert publish(releases[2].path, model.parent).reference == f"{model}@v3"


def test_list_shows_the_problem(model, tuneship):
    shutil.rmtree(model / "v2")
    assert "gone" in tuneship("list", model.parent).stdout


@pytest.mark.parametrize("name", ["aliases", "versions"])
@pytest.mark.parametrize("table", ["absent", None, [], {"production": 2}, {"a": "../v1"}])
def test_a_malformed_table_is_a_clear_error_and_is_kept(model, releases, name, table):
    text = json.dumps({"format_version": 1} | ({} if table == "absent" else {name: table}))
    (model / f"{name}.json").write_text(text)
    for action in (
        lambda: check_access(str(model.parent), "colours"),
        lambda: publish(releases[2].path, model.parent),
        lambda: promote(f"{model}@v1", "staging"),
    ):
        with pytest.raises(BadInput, match=rf"{name}\.json is malformed"):
            action()
    assert (model / f"{name}.json").read_text() == text


def test_a_file_larger_than_the_free_space_is_refused_early(tmp_path):
    with pytest.raises(EnvironmentFailure, match="GB free"):
        check_access(str(tmp_path / "new"), "colours", largest_file=2**60)


def test_pull_fills_the_working_directory(model, tmp_path, monkeypatch):
    (tmp_path / "volume/lost+found").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "volume")
    pull(str(model), ".").verify()
    found = sorted(path.name for path in (tmp_path / "volume").iterdir())
    assert found == ["bf16", "lost+found", "manifest.json"]
