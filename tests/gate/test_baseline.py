"""A baseline that can't be read stops the gate, unless this is a true first release."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from pipeline.errors import BadInput, TuneshipError
from pipeline.gate import gate, step
from pipeline.manifest import write_release
from pipeline.registry import promote, publish, release_of, versions
from tests.gate.measurements import STEADY, measured
from tests.releases import release_in

LOOSE = {"throughput": 1}
DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def slow(tmp_path, monkeypatch):
    """A published release at half speed."""
    monkeypatch.chdir(tmp_path)
    release = release_in(tmp_path / "slow", 2, measured=measured([one / 2 for one in STEADY]))
    publish(release.path, tmp_path / "registry")
    return release


def aliases():
    (known,) = versions("registry/colours").values()
    return {alias: one.label for one in known for alias in one.aliases}


@pytest.mark.parametrize("promote_to", [None, "production"])
@pytest.mark.parametrize("gated", ["slow/manifest.json", "registry/colours"])
def test_a_mistyped_baseline_is_refused(gated, promote_to, production, slow):
    for baseline in (
        "registry/colours@prodution",
        "registry/colours@Production",
        "registry/colours@v9",
        "registry/colours@",
        "registry/colors@production",
        "registry/colors",
        "regstry/colours@production",
        "registry@production",
        "colours@production",
        "old/manifest.jsn",
        "odl/manifest.json",
        "odl",
        "",
        " ",
    ):
        with pytest.raises(BadInput):
            gate(gated, baseline=baseline, limits=LOOSE, promote_to=promote_to)
    assert aliases() == {"production": "v1"}


def test_an_unset_variable_is_not_the_lack_of_a_baseline(slow, tuneship_here):
    refused = tuneship_here("gate", slow.path, "--baseline", "", "--limit", "throughput=1", code=2)
    assert "baseline is empty" in refused.stderr


@pytest.mark.parametrize("gated", ["slow/manifest.json", "registry/colours"])
def test_a_first_release_and_a_new_alias_need_no_baseline(gated, slow, tmp_path):
    for alias in ("staging", "production"):
        baseline = f"{tmp_path}/registry/colours@{alias}"
        result = gate(gated, baseline=baseline, limits=LOOSE, promote_to=alias)
        assert (result.outcome, result.baseline) == ("pass", None)
    assert aliases() == {"staging": "v1", "production": "v1"}


def test_a_version_is_never_a_baseline_yet_to_come(slow):
    with pytest.raises(BadInput, match="was not found"):
        gate(slow.path, baseline="registry/colours@v2", limits=LOOSE)


def test_another_model_without_aliases_is_no_first_release(slow, tmp_path):
    renamed = slow.manifest.model_copy(update={"name": "shapes"})
    other = write_release(renamed, {"bf16": slow.folder / "bf16"}, tmp_path / "shapes")
    publish(other.path, "registry")
    with pytest.raises(BadInput, match="holds the model shapes"):
        gate(slow.path, baseline="registry/shapes@production", limits=LOOSE)


def test_a_copy_without_aliases_is_no_first_release(production, slow):
    publish(slow.path, "copy")
    with pytest.raises(BadInput, match="The model has aliases"):
        gate(
            "registry/colours",
            baseline="copy/colours@production",
            limits=LOOSE,
            promote_to="production",
        )


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("v1", None),
        ("v1/manifest.json", None),
        ("v1/manifest.json", ""),
        ("v1/manifest.json", "{}"),
        ("aliases.json", ""),
        ("aliases.json", '{"format_version": 1}'),
    ],
)
def test_a_lost_baseline_is_no_first_release(path, text, production, slow):
    damaged = Path("registry/colours", path)
    shutil.rmtree(damaged) if damaged.is_dir() else damaged.unlink()
    if text is not None:
        damaged.write_text(text)
    with pytest.raises(TuneshipError) as refused:
        gate(slow.path, baseline=production, limits=LOOSE, promote_to="production")
    assert refused.value.exit_code in (2, 4)


def test_aliases_that_move_meanwhile_change_nothing(production, slow, monkeypatch):
    promote("registry/colours@v2", "staging")
    read = step.manifest_of

    def read_after_a_move(given, **options):
        promote("registry/colours@v1", "staging")
        if str(given).endswith(("@v1", "@production")):
            promote("registry/colours@v2", "production")
        return read(given, **options)

    monkeypatch.setattr(step, "manifest_of", read_after_a_move)
    result = gate("registry/colours@staging", baseline="registry/colours@production")
    assert (result.release, result.baseline) == ("registry/colours@v2", "registry/colours@v1")
    assert result.outcome == "fail"


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"zeros")])
def test_damaged_weights_are_not_promoted(damage, production, slow):
    weights = Path("registry/colours/v2/bf16/model.safetensors")
    weights.chmod(0o644)
    damage(weights)
    result = gate("registry/colours", limits=LOOSE, promote_to="production")
    assert (result.exit_code, result.promoted, aliases()) == (1, None, {"production": "v1"})
    assert "model.safetensors" in result.checks[-1].detail


@pytest.mark.parametrize("example", ["github.yml", "gitlab.yml"])
def test_the_examples_gate_the_first_release_and_later_ones(example, tmp_path, tuneship_here):
    """On recorded evidence, and with a folder for the registry."""
    text = (DOCS / "examples" / example).read_text()
    options = re.search(r"--baseline.*--promote \w+", text, re.DOTALL)[0]
    options = options.replace("mlflow://support-bot", "registry/colours").replace("p95", "p50")
    for seed, (speed, code) in enumerate([(1, 0), (0.5, 1), (1.1, 0)]):
        speeds = measured([speed * one for one in STEADY])
        release = release_in(tmp_path / str(seed), seed, measured=speeds)
        publish(release.path, tmp_path / "registry")
        tuneship_here("gate", release.path, *shlex.split(options), cwd=tmp_path, code=code)
        promoted = release_of(f"{tmp_path}/registry/colours@production")
        assert (promoted.digest == release.digest) is (code == 0)


def test_a_hub_repository_that_lists_nothing_is_no_first_release(slow, monkeypatch):
    monkeypatch.setattr("pipeline.registry.hub.Hub.versions", lambda _: [])
    with pytest.raises(BadInput, match="Check the address and the login"):
        gate(slow.path, baseline="hf://acme/colours@production", limits=LOOSE)
