"""A run's secrets reach the engine, and neither its report, its logs nor Prefect."""

import shlex

import pytest

from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.flows.secrets import for_workers, withhold_values
from pipeline.flows.ship import ship
from pipeline.flows.tasks import as_task, recorded
from pipeline.recipe import load_recipe
from pipeline.steps.publish import record_prepared
from pipeline.steps.run import Run

LEAST = {"name": "support-bot", "base": "acme/base"}
OVERRIDES = [
    "engine.env.PLAIN=correcthorse",
    "engine.env.TINY=zq",
    "engine.env.SERVICE=support-bot",
    "engine.env.HF_TOKEN=${HF_TOKEN}",
    "engine.flags.kv-transfer-config.extra.password=hunter2",
    "tuning.rounds=4",
]


def test_a_failed_run_leaves_no_secret(tmp_path, monkeypatch):
    artifacts = []
    monkeypatch.setattr(
        "pipeline.flows.tasks.create_markdown_artifact", lambda text, key: artifacts.append(text)
    )
    monkeypatch.setenv("HF_TOKEN", "inherited1")
    run = Run(load_recipe(LEAST, OVERRIDES), tmp_path, "one")
    said = "support-bot was refused with correcthorse, hunter2 and inherited1"

    def fail():
        (run.logs / "vllm.log").write_text(said)
        raise EnvironmentFailure(said)

    with pytest.raises(EnvironmentFailure) as failure, recorded(run):
        record_prepared(run, [word for one in OVERRIDES for word in ("--set", one)])
        as_task("race", fail).fn()

    assert run.recipe.engine.env["HF_TOKEN"] == "inherited1"
    assert run.recipe.engine.env["PLAIN"] == "correcthorse"
    assert str(failure.value) == "support-bot was refused with ***, *** and ***"
    files = [path.read_text() for path in run.folder.rglob("*.*")]
    assert len(files) == 3
    for text in [*files, *artifacts]:
        assert "was refused with" in text
        assert not any(secret in text for secret in ("horse", "hunter2", "inherited1", "=zq"))
    again = load_recipe(LEAST, shlex.split(run.report.next_command)[3::2])
    assert again.engine.env["TINY"] == "${TINY}" and again.tuning.rounds == 4
    assert again.engine.flags == {"kv-transfer-config": "${TUNESHIP_FLAG_KV_TRANSFER_CONFIG}"}


def test_flow_parameters_are_stored_without_secrets():
    recipe = LEAST | {"Engine": {"env": {"A": "zq"}}}
    stored = ship.serialize_parameters({"recipe": recipe, "overrides": ["engine={env: {B: zq}}"]})
    assert stored["recipe"] == LEAST | {"Engine": {"env": {"A": "${A}"}}}
    assert stored["overrides"] == ['engine={"env": {"B": "${B}"}}']


def test_a_pool_is_sent_no_secret():
    recipe = load_recipe(LEAST, OVERRIDES)
    sent = for_workers(recipe.model_dump(mode="json"))
    assert "horse" not in str(sent) and "hunter2" not in str(sent)
    assert load_recipe(sent).engine.env["PLAIN"] == "${PLAIN}"

    withhold_values(recipe := load_recipe(LEAST, ["engine.command=env PASS=swordfish1 vllm"]))
    with pytest.raises(BadInput, match=r"engine\.command holds a value"):
        for_workers(recipe.model_dump(mode="json"))
