"""A fine-tune that thinks and calls tools, and a bad retrain of it, through real vLLM."""

from pathlib import Path

import pytest
import yaml

from pipeline.manifest import load_manifest
from tests.agent import make_agent

pytestmark = pytest.mark.vllm
RECIPE = {
    "name": "agent",
    "base": "base",
    "adapters": ["good"],
    "data": "chats.jsonl",
    "candidates": ["bf16"],
    "quality": {"samples": 4, "generations": 2, "generation_tokens": 48},
    "evaluation": {"samples": 24},
    "target": {"gpu": "cpu"},
    "tuning": {"flags": False, "probe_s": 0.3, "rounds": 2, "starts": 1},
}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder = make_agent(tmp_path_factory.mktemp("agent"))
    (folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    return folder


@pytest.fixture(scope="module")
def good(agent, prefect, tuneship):
    return tuneship("run", "recipe.yaml", "--json", cwd=agent, env=prefect).json


def test_the_release_is_served_and_measured_as_it_was_trained(good):
    (profile,) = load_manifest(good["manifest"]).profiles
    assert profile.flag_values["enable-auto-tool-choice"] and profile.request_kind == "chat"
    assert [one.outcome for one in profile.chat_checks[:2]] == ["passed", "passed"]
    assert profile.accuracy.scorer == "tool-call" and profile.accuracy.score > 0.9
    assert profile.measured.figures.cut_off_share < 0.5
    written = Path(good["manifest"]).read_text()
    assert not [text for text in ("Count every", "Make that", "I should") if text in written]


def test_a_retrain_that_picks_the_wrong_tool_is_not_promoted(good, agent, prefect, tuneship):
    tuneship("promote", "agent@v1", "production", cwd=agent)
    tuneship("run", "recipe.yaml", "--set", "adapters=[bad]", cwd=agent, env=prefect)
    words = ["agent@v2", "--baseline", "agent@production", "--promote", "production", "--json"]
    checks = tuneship("gate", *words, cwd=agent, code=1).json["checks"]
    assert [one["outcome"] for one in checks if "accuracy" in one["name"]] == ["fail"]
    served = tuneship("pull", "agent@production", "--out", agent / "pulled", "--json", cwd=agent)
    assert Path(served.json["manifest"]).read_text() == Path(good["manifest"]).read_text()
