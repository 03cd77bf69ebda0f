"""The stored formats stay as they are. Never update a stored file to make a test here pass.

format-1.fields and report-0.1.0.json come from the classes of tuneship 0.1.0 (commit 275c40b).
"""

import ast
import json
from pathlib import Path

import pytest

from pipeline.errors import BadInput, Rejected
from pipeline.manifest import Manifest, format_1, format_2, load_manifest
from pipeline.manifest.formats import from_document, to_document
from pipeline.report.record import RunReport
from tests.manifest.field_listing import fields_of, listing
from tests.releases import FORMAT_1, overwrite, release_with_draft_in

HERE = Path(__file__).parent
FORMAT_2 = HERE / "format-2.json"


def values_in(document, path=()):
    """Every value that is not a container, with its path."""
    if not isinstance(document, dict | list):
        return {(path, document)}
    items = document.items() if isinstance(document, dict) else enumerate(document)
    return {value for key, inner in items for value in values_in(inner, (*path, key))}


@pytest.mark.parametrize(("number", "module"), [(1, format_1), (2, format_2)])
def test_a_format_is_frozen_and_imports_no_internal_class(number, module):
    assert listing(module.Manifest) == (HERE / f"format-{number}.fields").read_text()
    imported = {
        f"{node.module}.{alias.name}"
        for node in ast.walk(ast.parse(Path(module.__file__).read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pipeline")
        for alias in node.names
    }
    assert all(name.startswith("pipeline.manifest.format_1") for name in imported)


def test_every_field_in_memory_has_a_place_in_format_2():
    assert dict(fields_of(Manifest)).keys() - dict(fields_of(format_2.Manifest)).keys() == set()


def test_format_1_converts_without_loss():
    stored = json.loads(FORMAT_1.read_text())
    manifest = load_manifest(FORMAT_1)
    (old,), (profile,) = stored["profiles"], manifest.profiles
    assert (manifest.format_version, manifest.created_at) == (1, old["measured_at"])
    assert (profile.vllm, profile.vllm_tested) == (old["vllm"], old["vllm_tested"])
    assert (profile.engine, profile.request_kind) == ("vllm", "lengths")
    assert profile.artifacts == {"model": "bf16"}
    old["engine_version"], old["engine_tested"] = old.pop("vllm"), old.pop("vllm_tested")
    assert values_in(stored | {"format_version": 2}) <= values_in(to_document(manifest))


def test_format_2_opens_whole():
    manifest = load_manifest(FORMAT_2)
    assert values_in(json.loads(FORMAT_2.read_text())) <= values_in(to_document(manifest))
    roles = {"model": "bf16", "draft": "eagle3", "adapter.acme": "lora-acme"}
    assert manifest.profiles[0].artifacts == roles


@pytest.mark.parametrize(
    ("sample", "change", "message"),
    [
        (FORMAT_1, {"draft": "bf16"}, "draft: Extra inputs"),
        (FORMAT_2, {"vllm": "0.26.0"}, "vllm: Extra inputs"),
        (FORMAT_2, {"draft": "gone"}, "weights gone, which are not listed"),
        (FORMAT_2, {"adapters": {"acme": "gone"}}, "weights gone, which are not listed"),
        (FORMAT_2, {"draft": "bf16"}, "as its draft, and their role is model"),
    ],
)
def test_a_manifest_that_breaks_its_format_is_refused(sample, change, message):
    document = json.loads(sample.read_text())
    document["profiles"][0] |= change
    with pytest.raises(BadInput, match=message):
        from_document(document, "manifest.json")


@pytest.mark.parametrize("damaged", ["eagle3", "lora-acme"])
def test_verifying_a_model_covers_what_is_served_with_it(tmp_path, damaged):
    release = release_with_draft_in(tmp_path / "release")
    release.verify("bf16")
    overwrite(release.folder / damaged / "model.safetensors", b"other")
    with pytest.raises(Rejected, match=f"{damaged} is not what was measured"):
        release.verify("bf16")


def test_a_report_written_by_0_1_opens():
    report = RunReport.model_validate_json((HERE / "report-0.1.0.json").read_text())
    assert (report.winner, report.candidates[1].drift.held_out.kl_mean) == ("bf16", 0.02)
    assert report.race.winner.trial.label == "bf16 max-num-seqs=12"
