"""A real Prefect server, real workers and a real Trainer."""

import json
import subprocess
import sys
import urllib.request
import uuid
from contextlib import ExitStack
from datetime import UTC, datetime
from types import SimpleNamespace

import yaml

from pipeline.callback import ShipCallback
from pipeline.manifest import load_manifest
from tests.flows.conftest import RECIPE
from tests.servers import BIN, running, until

TRAINING = """
import sys, transformers, peft
from pipeline.callback import ShipCallback
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 4
settings = transformers.TrainingArguments("trained", max_steps=2, report_to=[], use_cpu=True)
record = ["sh", "-c", 'printf "%s\\n" "$@" > called.tmp; mv called.tmp called', "tuneship"]
callbacks = [ShipCallback("r.yaml", command=["/gone"]), ShipCallback("r.yaml", command=record)]
transformers.Trainer(model, settings, train_dataset=rows, callbacks=callbacks).train()
import os, time
time.sleep(1)
assert not os.path.exists("called")
"""


def post(env, path, body):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(
        env["PREFECT_API_URL"] + path, json.dumps(body).encode(), headers
    )
    return json.loads(urllib.request.urlopen(request).read() or "null")


def test_an_event_races_on_two_pools_and_a_repeat_does_nothing(shipped, project, prefect, tuneship):
    pools = ["first", "second"]
    targets = [{"gpu": "cpu", "pool": pool} for pool in pools]
    recipe = RECIPE | {"target": None, "targets": targets, "publish": ["pooled"]}
    (project / "pools.yaml").write_text(yaml.safe_dump(recipe))
    for pool in pools:
        post(prefect, "/work_pools/", {"name": pool, "type": "process"})
    deployed = tuneship(
        "deploy", "pools.yaml", "--pool", "first", "--json", cwd=project, env=prefect
    ).json

    def ended():
        runs = post(
            prefect, "/flow_runs/filter", {"deployments": {"id": {"any_": [deployed["id"]]}}}
        )
        states = [run["state_type"] for run in runs if run["end_time"]]
        return len(states) == 2 and states

    with ExitStack() as stack:
        for pool in pools:
            command = [BIN / "prefect", "worker", "start", "--pool", pool]
            env = prefect | {"PREFECT_WORKER_QUERY_SECONDS": "1"}
            stack.enter_context(running(command, None, project / f"{pool}.log", **env))
        for _ in range(2):
            event = {
                "id": str(uuid.uuid4()),
                "occurred": datetime.now(UTC).isoformat(),
                "event": deployed["event"],
                "resource": {"prefect.resource.id": deployed["resource"]},
                "payload": {"adapter": str(project / "adapter"), "key": "training 7"},
            }
            post(prefect, "/events", [event])
        assert until(ended) == ["COMPLETED"] * 2

    manifest = load_manifest(project / "pooled/colours/v1/manifest.json")
    assert len(manifest.profiles) == 2 and len(manifest.weights) == 1
    on_pools = {"deployments": {"name": {"like_": "colours-on-"}}}
    assert (
        sorted(r["work_pool_name"] for r in post(prefect, "/flow_runs/filter", on_pools)) == pools
    )
    # The server records task runs from a queue, seconds after their flow has ended.
    races = on_pools | {"task_runs": {"name": {"like_": "race-"}}}
    until(lambda: post(prefect, "/task_runs/count", races) == len(pools), 120)
    assert any("winner" in one["data"] for one in post(prefect, "/artifacts/filter", {}))


def test_the_callback_waits_for_the_trainer_to_exit_and_never_fails_it(llama, tmp_path):
    subprocess.run([sys.executable, "-c", TRAINING, llama], cwd=tmp_path, check=True)
    until((tmp_path / "called").exists, 30)
    adapter = tmp_path / "trained/tuneship-adapter"
    words = ["run", str(tmp_path / "r.yaml"), "--set", f'adapters=["{adapter}"]']
    assert (tmp_path / "called").read_text().splitlines() == words
    assert (adapter / "adapter_model.safetensors").exists()


def test_prefect_takes_the_callbacks_event(prefect, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect["PREFECT_API_URL"])
    ShipCallback(deployment="tuneship/undeployed", start="now").on_train_end(
        SimpleNamespace(output_dir=tmp_path),
        SimpleNamespace(is_world_process_zero=True),
        None,
        model=SimpleNamespace(save_pretrained=lambda folder: folder.mkdir()),
    )
    ours = {"filter": {"resource": {"id": ["tuneship.recipe.undeployed"]}}}
    (event,) = until(lambda: post(prefect, "/events/filter", ours)["events"], 60)
    assert event["event"] == "tuneship.training.finished"
    assert event["payload"] == {"adapter": str(tmp_path / "tuneship-adapter")}
