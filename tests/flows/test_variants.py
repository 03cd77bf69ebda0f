"""Runs with variants: what is refused and planned, and one through real vLLM."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model

from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.values import read
from pipeline.engines.client import Endpoint
from pipeline.engines.vllm.flags import arguments
from pipeline.engines.vllm.safe_settings import is_inert_flag
from pipeline.errors import BadInput, Rejected
from pipeline.evaluate.drift_results import NEVER_STOPS
from pipeline.evaluate.served_drift import Reference
from pipeline.flows.single_target import single_target
from pipeline.gate import gate
from pipeline.gate.evaluation import evaluate
from pipeline.manifest.environment import flags_for_manifest
from pipeline.manifest.kubernetes import Source, render_kubernetes
from pipeline.manifest.render import render
from pipeline.manifest.serve import serve
from pipeline.recipe import load_recipe
from pipeline.registry import publish, pull
from pipeline.runtime.hardware import Machine, device_named
from pipeline.search.results import MergedComparison
from pipeline.steps.dry_run.walk import forecast
from pipeline.steps.find_engine import pinned_engine
from pipeline.steps.moved_scales import refuse_moved_scales
from pipeline.steps.plan import plan_candidates
from pipeline.steps.read_inputs import read_inputs
from pipeline.steps.reference import reference_answers
from pipeline.steps.run import Run
from tests import tiny
from tests.adapters import adapt
from tests.flows.conftest import RECIPE
from tests.stand_in_engine import stand_in

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("without_prefect")]
INITECH_ANSWER = "by the {colour} {colour} {colour}."


@pytest.fixture(scope="module")
def folder(fine_tune, tmp_path_factory):
    """A base with two fine-tunes. initech has rows of its own, and acme those of the recipe."""
    folder = shutil.copytree(fine_tune, tmp_path_factory.mktemp("variants") / "my project")
    rows = tiny.conversations(INITECH_ANSWER)
    settings = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    torch.manual_seed(0)  # the adapter's first values
    tuned = tiny.train(get_peft_model(tiny.load(folder / "base"), settings), rows, 150, 5e-3)
    tuned.save_pretrained(folder / "runs" / "checkpoint-60")
    tiny.write_rows(folder / "initech.jsonl", rows[::20])
    variants = {"acme": "adapter", "initech": {"path": "runs", "data": "initech.jsonl"}}
    changes = {"adapters": [], "variants": variants, "candidates": ["bf16"], "workload": {}}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE | changes))
    return folder


@pytest.fixture(scope="module")
def out(folder):
    return folder / "artifacts"


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"variants": ["a"]}, "give each variant the name"),
        ({"variants": {"Bot": "a"}}, "no variant can have that name"),
        ({"variants": {"a": "a", "A": "b"}}, "lists a twice"),
        ({"variants": {"a=b": "a"}}, "only ASCII letters"),
        ({"variants": {"a": "a"}, "engines": ["vllm", "sglang"]}, "only vLLM serves variants"),
    ],
)
def test_a_recipe_with_bad_variants_is_refused(keys, said):
    with pytest.raises(BadInput, match=said):
        load_recipe({"name": "bot", "base": "base", **keys})


def test_what_vllm_cannot_serve_is_refused_before_any_work(llama, tmp_path):
    adapt(llama, tmp_path / "dora", use_dora=True)
    adapt(llama, tmp_path / "head", modules_to_save=["lm_head"])
    keys = {"name": "bot", "base": str(llama), "target": {"gpu": "A10"}}
    keys["variants"] = {name: str(tmp_path / name) for name in ("dora", "head")}
    with pytest.raises(BadInput, match=r"(?s)dora: It is DoRA.*head: It trains lm_head.*adapters"):
        single_target(run := Run(load_recipe(keys), tmp_path / "out", "run"), False)
    assert not (run.store.root / "merge").exists()
    with pytest.raises(BadInput, match=r"engine\.flags sets lora-modules"):
        forecast(load_recipe(keys, ["engine.flags.lora-modules=[a=b]"]), tmp_path / "out")


def test_a_base_that_never_stops_is_refused_only_where_it_is_the_fine_tune(
    llama, tmp_path, monkeypatch
):
    found = Reference(scored=[], answers=[], answer_tokens=8, findings=[NEVER_STOPS.found("No.")])
    monkeypatch.setattr(Run, "step", lambda *_: SimpleNamespace(result=found))
    model = SimpleNamespace(digest="", files=Checkpoint(llama))

    def recorded(**keys):
        run = Run(load_recipe({"name": "bot", "base": str(llama), **keys}), tmp_path, "run")
        return reference_answers(run, model, SimpleNamespace(held_out=[]), 256)

    assert recorded(variants={"a": "a"}) == found
    for keys in ({}, {"variants": {"a": "a"}, "adapters": ["b"]}):
        with pytest.raises(Rejected, match="never-stops"):
            recorded(**keys)


def test_the_plan_counts_the_slots_and_skips_schemes_that_move_scales(llama, tmp_path):
    adapt(llama, tmp_path / "a", r=32)
    keys = {"name": "bot", "base": str(llama), "target": {"gpu": "A10"}}
    keys["variants"] = dict.fromkeys("abc", str(tmp_path / "a"))

    def planned(*settings):
        run = Run(load_recipe(keys, settings), tmp_path / "out", "run")
        engines = {"vllm": pinned_engine(run, run.recipe.engines[0])}
        return {one.name: one for one in plan_candidates(run, read_inputs(run), engines)}

    usual, pinned = planned(), planned("engine.flags.max-loras=1")
    assert usual["gptq"].status == "ready"
    assert usual["gptq"].plan.lora_bytes == 3 * pinned["gptq"].plan.lora_bytes > 0
    assert "doesn't start with LoRA" in planned("target.gpu=cpu")["int8"].cause
    assert "AWQ moves scales" in usual["awq"].cause and usual["int8"].status == "ready"

    base, copy = Checkpoint(llama), shutil.copytree(llama, tmp_path / "prebuilt")
    refuse_moved_scales("theirs", Checkpoint(copy), base)
    with pytest.raises(BadInput, match="Its norms are not the base's"):
        refuse_moved_scales("theirs", Checkpoint(tiny.corrupt(copy, "layernorm.weight")), base)


def test_int8_keeps_the_scales_of_a_base_that_carries_variants(folder, out):
    base, elsewhere = Checkpoint(folder / "base"), ["candidates=[int8]", "target.gpu=A10"]
    run = Run(load_recipe(folder / "recipe.yaml", elsewhere), out, "int8")
    single_target(run, False)
    assert run.close().candidates[1].status == "ready"
    (made,) = (Checkpoint(one) for one in (out / "store").glob("quantize/[!.]*/model"))
    norms = [name for name in base.tensors if "norm" in name]
    assert norms and all(read(made.tensors[one]).equal(read(base.tensors[one])) for one in norms)


def test_a_run_says_that_it_sums_several_adapters(llama, tmp_path):
    adapt(llama, tmp_path / "a")
    keys = {"name": "bot", "base": str(llama), "adapters": [str(tmp_path / "a")] * 2}
    read_inputs(run := Run(load_recipe(keys), tmp_path / "out", "run"))
    (found,) = run.report.findings
    assert "summed into one model" in found.message and "variants" in found.fix


def test_only_a_releases_own_adapters_need_no_trust_and_a_path_may_hold_a_comma():
    own = {"lora-modules": ["password={artifact:adapter.password}"]}
    assert is_inert_flag("lora-modules", own["lora-modules"]) and flags_for_manifest(own) == own
    for other in (
        "acme=/elsewhere",
        "acme={artifact:adapter.acme}/..",
        "--x={artifact:adapter.--x}",
    ):
        assert not is_inert_flag("lora-modules", [other])
    _, plain, with_comma = arguments({"lora-modules": ["a=/x", "b=/x,y=z"]})
    assert plain == "a=/x" and json.loads(with_comma) == {"name": "b", "path": "/x,y=z"}


def test_a_release_with_variants_is_forecast_rendered_shown_and_gated(
    folder, out, idle_device, tuneship_here
):
    engine = stand_in(folder, {"enable-lora": {"token_ms": 30}}, out / "store")
    settings = [f"engine.command={json.dumps([engine.command])}", "target.price_per_hour=2"]
    recipe = load_recipe(folder / "recipe.yaml", [*settings, "speculation=on"])
    release = single_target(run := Run(recipe, out, "stand-in"), False)
    report, (profile,) = run.close(), release.manifest.profiles
    assert profile.adapters == {"acme": "adapter.acme", "initech": "adapter.initech"}
    assert not profile.accuracy and not profile.draft and report.race.merged.speedup > 1.5
    assert len({one.rows_digest for one in profile.adapter_accuracy.values()}) == 2
    assert "serves both variants" in profile.why and "2.00 against 4.00 an hour" in profile.why
    assert any(one.rule == "no-draft" and "variants" in one.message for one in report.findings)
    for path in (release.path, *release.folder.glob("adapter.*/*.json")):
        assert str(folder.parent) not in path.read_text()

    steps = {one.name: one.action for one in forecast(recipe, out).steps}
    assert steps["prepare the variants"] == steps["race"] == "cached"
    script = render(release.manifest, profile, "shell", release.folder)
    assert f"'initech={release.folder}/adapter.initech'" in script
    on_gpu = profile.model_copy(update={"machine": Machine(device=device_named("A10"))})
    compose = render(release.manifest, on_gpu, "compose", release.folder)
    pod = render_kubernetes(release.manifest, on_gpu, Source(release.digest, "."))
    for text in (compose, pod):  # as the mount, and in the flag
        assert ": /artifact-adapter.acme" in text and "acme=/artifact-adapter.acme" in text
    shown = tuneship_here("show", release.path).stdout
    assert "accuracy of initech" in shown and "not scored" not in shown
    assert "<tr><td>initech</td><td>" in Path(report.report).read_text()
    checks = gate(release.path, baseline=release.path, limits={"accuracy": 0}).checks
    assert [one.outcome for one in checks if "accuracy" in one.name] == ["pass"] * 4
    with pytest.raises(BadInput, match=r"variants acme, initech.*--model"):
        evaluate(release.path, folder / "initech.jsonl", engine=["never-looked-for"])


@pytest.mark.vllm
def test_each_name_answers_as_its_own_adapter_in_real_vllm(folder, out, tmp_path, monkeypatch):
    untimed = MergedComparison(variants=2, failure="It would take two more starts."), False
    monkeypatch.setattr("pipeline.steps.race.compare_with_merged", lambda *_: untimed)
    release = single_target(run := Run(load_recipe(folder / "recipe.yaml"), out, "real"), False)
    for own in run.close().race.winner.variants.values():
        assert own.served.applied == pytest.approx(1, abs=0.05) and own.served.top1 > 0.9
        assert own.accuracy.score > 0.6

    pulled = pull(publish(release.path, tmp_path / "registry").reference, tmp_path / "pulled")
    question = tiny.conversations()[7][0]["content"]
    with serve(pulled, tmp_path / "log", port=0) as server:
        starts = {"colours": "The ", "acme": "Name the colour by", "initech": "by the "}
        for name, start in starts.items():
            assert Endpoint(server.endpoint.url, name).chat(question, 24).startswith(start)
