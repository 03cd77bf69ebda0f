"""Files from strangers run nothing, inject nothing and reach nowhere."""

import json
import shutil
from html.parser import HTMLParser

import pytest

from pipeline.checks import check
from pipeline.errors import BadInput
from pipeline.manifest import load_manifest
from pipeline.merge import merge
from pipeline.recipe import Quality, Workload, load_recipe
from pipeline.registry.card import updated_card
from pipeline.report import CandidateReport, RunReport
from pipeline.report.page import write_report
from tests import tiny
from tests.adapters import adapt
from tests.releases import FORMAT_1

MARKUP = '"><script>alert(1)</script> ![x](//x) | {{ 7 * 7 }}'


@pytest.fixture
def model(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def test_a_chat_template_runs_no_command(model, tmp_path):
    escape = f"cycler.__init__.__globals__.os.mkdir('{tmp_path}/ran')"
    (model / "chat_template.jinja").write_text("{{ " + escape + " }}")
    result = check(model)
    assert not result.passed and "unsafe" in " ".join(one.message for one in result.findings)
    assert not (tmp_path / "ran").exists()


def test_a_models_own_code_does_not_run_unasked(model, tmp_path, tuneship):
    adapt(model, tmp_path / "adapter")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    tiny.edit(model / "config.json", model_type="own", auto_map=classes)
    words = ["--base", model, "--adapter", tmp_path / "adapter", "--out", tmp_path / "out"]
    assert "trust" in tuneship("merge", *words, code=2, input="y\n").stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("file", ["../secret.safetensors", "{outside}/secret.safetensors"])
def test_a_shard_index_stays_in_its_folder(file, model, tmp_path):
    (model / "model.safetensors").rename(tmp_path / "secret.safetensors")
    index = {"weight_map": {"lm_head.weight": file.format(outside=tmp_path)}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(BadInput, match="outside its folder"):
        merge([], tmp_path / "out", base=model)


@pytest.mark.parametrize("name", ["../up", "--trust", "a; ls", "客服"])
def test_a_name_is_no_path_flag_or_command(name):
    with pytest.raises(BadInput, match="name: Registries take only"):
        load_recipe({"name": name, "base": "acme/base"})


def test_markup_stays_text_in_the_report(tmp_path):
    failed = [CandidateReport(name=MARKUP, status="failed", cause=MARKUP)]
    settings = {"workload": Workload(), "quality": Quality(), "seconds": 1}
    page = tmp_path / "report.html"
    write_report(
        RunReport(name=MARKUP, why=MARKUP, candidates=failed, report=str(page), **settings)
    )
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page.read_text())
    assert "script" not in tags and sum(MARKUP in text for text in texts) >= 4


def test_markup_stays_text_in_the_model_card():
    manifest = load_manifest(FORMAT_1)
    profiles = [manifest.profiles[0].model_copy(update={"why": MARKUP, "engine_version": MARKUP})]
    card = updated_card("", manifest.model_copy(update={"profiles": profiles}), "hf://acme/bot")
    assert card.count("alert(1)") == 2 and "<script>" not in card and "![x]" not in card
