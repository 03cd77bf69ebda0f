"""A draft model in the race, with simulated servers."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy
import pytest
from prometheus_client import CollectorRegistry, Counter, generate_latest
from safetensors.numpy import save_file

from pipeline.bench.requests import Request
from pipeline.bench.stats import Estimate
from pipeline.engines.metrics import between, read_counters
from pipeline.engines.speculation import tokens_per_step
from pipeline.engines.vllm.engine import Vllm
from pipeline.engines.vllm.flag_table import refuse_invalid_flags
from pipeline.manifest import DraftSummary, load_manifest, open_release
from pipeline.manifest.consent import needs_consent
from pipeline.manifest.render import command
from pipeline.runtime.files import digest_file
from pipeline.runtime.hardware import GIB
from pipeline.search import Draft, Trial, race
from pipeline.search.curve import curve_streams
from pipeline.search.drafters import drafting_of
from pipeline.search.launches import flags_of, launch_key, launch_of, plan_of, shared_bytes
from pipeline.search.speculation import why_no_draft
from pipeline.search.trials import first_trials, proposed_trials
from pipeline.steps import release
from pipeline.steps.race import _failed_servers
from tests.releases import FORMAT_1
from tests.search.test_confirmation import simulated
from tests.trial_results import trial_result

ACCEPTANCE = [0.8, 0.62, 0.48, 0.37, 0.29]
SPEEDS = {"bf16": 1000, "fp8": 1400, "awq": 900}
PROFILE = load_manifest(FORMAT_1).profiles[0]
FULL_GRAPHS = "attention-backend=TRITON_ATTN compilation-config=FULL"
ONLY_THE_DRAFT = {"tuning": {"flags": False}, "speculation": "on"}


@pytest.fixture
def chats(context):
    def make(fields=(), **keys):
        body = {"messages": [], **dict(fields)}
        request = Request(prompt=[5] * 100, output_tokens=110, chat=body, max_tokens=330)
        return replace(context(**keys), requests=[request])

    return make


@pytest.fixture
def drafted(chats, tmp_path):
    (folder := tmp_path / "draft").mkdir()
    (folder / "config.json").write_text('{"transformer_layer_config": {"num_hidden_layers": 1}}')
    save_file({"fc.weight": numpy.zeros(4096, "float16")}, folder / "model.safetensors")
    files = {path.name: digest_file(path) for path in folder.iterdir()}
    summary = DraftSummary(method="eagle3", source="trained", acceptance_by_position=ACCEPTANCE)
    return lambda **keys: replace(chats(**keys), draft=Draft(folder, files, summary))


def with_draft(own, tokens, candidate="fp8"):
    flag = own.engine.speculation_flag(own.draft.drafter, tokens)
    return Trial(candidate=candidate, tuned=[flag])


def servers(own, token_cost, full_graph_gain=1, speeds=SPEEDS):
    """Each drafted token costs that share of a step, and more in step with a heavier load."""

    def speed(trial, streams):
        drafting = drafting_of(own, trial)
        tokens = drafting.tokens if drafting else 0
        step = 1 + token_cost * tokens * streams / own.streams
        step /= full_graph_gain if FULL_GRAPHS in trial.label else 1
        return speeds[trial.candidate] * tokens_per_step(ACCEPTANCE, tokens) / step

    def completed(result, plan):
        own_load = result.measured.figures.model_copy(update={"streams": own.streams})
        measured = result.measured.model_copy(update={"figures": own_load})
        counts = curve_streams(own, result.model_copy(update={"measured": measured}), plan.trials)
        curve = [
            own_load.model_copy(
                update={"streams": n, "tokens_per_s": Estimate(value=speed(result.trial, n))}
            )
            for n in [*(counts if plan.with_curve else []), own.streams]
        ]
        facts = {"startup": PROFILE.startup, "served": PROFILE.served_drift}
        facts |= {"measured_at": PROFILE.measured_at}
        return result.model_copy(
            update=facts | {"measured": measured.model_copy(update={"curve": curve})}
        )

    def run(context, plan):
        done = simulated(lambda trial, _: speed(trial, own.streams))(context, plan)
        return done.model_copy(update={"results": [completed(one, plan) for one in done.results]})

    return run


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"speculation": "off"}, "turns speculation off"),
        ({"tuning": {"flags": False}}, "tuning.flags"),
        ({"fields": {"logit_bias": {"5": 1}}}, "logit_bias"),
        ({"workload": {"sampling": {"min_p": 0.1}}}, "min_p"),
        ({"engine": {"flags": {"speculative-config": {"method": "ngram"}}}}, "never changes"),
        ({"engine": {"flags": {"pipeline-parallel-size": 2}}}, "pipeline-parallel-size"),
        ({"gpu": "cpu", "names": ["bf16"]}, "A CPU"),
        ({"workload": {"concurrency": 1024}}, "predicted"),
    ],
)
def test_why_no_draft_is_made(keys, reason, chats):
    assert reason in why_no_draft(chats(**keys))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"gpu": "A10", "workload": {"objective": "latency"}},
        {"workload": {"objective": "latency", "rate": 2}},
        {"gpu": "cpu", "names": ["bf16"], **ONLY_THE_DRAFT},
        {"fields": {"min_p": 0.1}, "workload": {"sampling": {"min_p": 0}}},
    ],
)
def test_a_draft_is_made(keys, chats):
    assert why_no_draft(chats(**keys)) is None


def test_fixed_lengths_and_the_models_own_files_rule_a_draft_out(context, chats, tmp_path):
    assert "chat requests" in why_no_draft(context())
    own, path = chats(), tmp_path / "bf16" / "config.json"
    path.write_text(path.read_text().replace("Qwen2ForCausalLM", "Gemma2ForCausalLM"))
    assert "Gemma2ForCausalLM" in why_no_draft(own)
    (tmp_path / "bf16" / "generation_config.json").write_text('{"min_p": 0.05}')
    assert "min_p" in why_no_draft(own)


def test_the_first_round_drafts_fewer_tokens_under_a_heavier_load(drafted):
    def tokens(streams):
        own = drafted(workload={"concurrency": streams})
        trials = [one for one in first_trials(own) if one.candidate == "fp8"]
        return [*{d.tokens: None for one in trials if (d := drafting_of(own, one))}]

    assert len(tokens(1)) == len(tokens(128)) == 2 and tokens(128)[0] < tokens(1)[0]


def test_full_graphs_join_the_first_drafts_only_where_steps_are_short(drafted):
    def labels(**keys):
        own = drafted(names=["fp8"], workload={"concurrency": 8}, **keys)
        return [one.label for one in first_trials(own) if drafting_of(own, one)]

    plain, full, other = labels()
    assert full == f"{plain} {FULL_GRAPHS}" and other != full and other.endswith(FULL_GRAPHS)
    for keys in ({"gpu": "A10"}, ONLY_THE_DRAFT, {"engine": {"flags": {"enforce-eager": True}}}):
        assert [FULL_GRAPHS in label for label in labels(**keys)] == [False, False]


@pytest.mark.parametrize(("gain", "is_published"), [(1.3, True), (0.9, False)])
def test_full_graphs_are_published_only_if_they_gain(gain, is_published, drafted):
    own = drafted(workload={"concurrency": 128})
    result = race(own, runner=servers(own, 0.1, full_graph_gain=gain))
    flags = {flag.name: flag.value for flag in result.flags}
    assert "speculative-config" in flags
    assert (flags.get("compilation-config") == {"cudagraph_mode": "FULL"}) == is_published
    assert flags["max-cudagraph-capture-size"] >= 128 * (result.speculation.drafted_tokens + 1)
    assert not needs_consent(PROFILE.model_copy(update={"flags": result.flags}))


@pytest.mark.parametrize(("gain", "is_published"), [(1.09, True), (0.95, False)])
def test_a_worker_process_joins_the_draft_only_if_it_gains(gain, is_published, drafted):
    def figures(trial, _plan):
        speed = SPEEDS[trial.candidate] * (2 if drafting_of(own, trial) else 1)
        has_worker = "distributed-executor-backend=mp" in trial.label
        return {"speed": speed * (gain if has_worker else 1), "gpu_busy": 0.88}

    own = drafted(names=["bf16", "fp8"], workload={"concurrency": 1})
    flags = {flag.name for flag in race(own, runner=simulated(figures)).flags}
    assert "speculative-config" in flags
    assert ("distributed-executor-backend" in flags) == is_published


def test_full_graphs_get_a_trial_of_their_own_when_the_draft_loses(drafted):
    own, leader = drafted(), trial_result("fp8", gpu_busy=0.6)
    trials = proposed_trials(own, leader, first_trials(own))
    assert f"fp8 {FULL_GRAPHS}" in [one.label for one in trials]


def test_a_launch_has_the_draft_by_reference_and_the_flags_that_it_needs(drafted):
    own = drafted(workload={"concurrency": 128})
    launch = launch_of(own, trial := with_draft(own, 5))
    assert trial.label == "fp8 speculative-config=eagle3:5"
    assert launch.flags["speculative-config"]["model"] == "{artifact:draft}"
    assert launch.resolved_flags()["speculative-config"]["model"] == str(own.draft.folder)
    assert launch.flags["max-cudagraph-capture-size"] >= 128 * 6
    assert launch.flags["max-num-seqs"] == 512
    refuse_invalid_flags(launch.flags, "0.26.0")
    assert not needs_consent(PROFILE.model_copy(update={"flags": flags_of(own, trial)}))
    other = replace(own, draft=replace(own.draft, files={}))
    assert launch_key(other, trial) != launch_key(own, trial)
    assert launch_key(other, Trial(candidate="fp8")) == launch_key(own, Trial(candidate="fp8"))


def test_the_plan_counts_the_draft(drafted):
    own, plain = drafted(target={"max_memory_gib": 22}), Trial(candidate="fp8")
    trial = with_draft(own, 3)
    ours, theirs = plan_of(own, trial), plan_of(own, plain)
    size = (own.draft.folder / "model.safetensors").stat().st_size
    assert ours.weights_bytes == theirs.weights_bytes + size
    assert ours.kv_tokens < theirs.kv_tokens * 28 / 29
    assert shared_bytes(own, trial) > shared_bytes(own, plain) + GIB / 2
    shares = [launch_of(own, one).flags["gpu-memory-utilization"] for one in (trial, plain)]
    assert shares[0] < shares[1]


def test_a_head_is_raced_only_where_the_weights_hold_it(chats, tmp_path):
    own = chats()
    for name in own.candidates:
        path = tmp_path / name / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"num_nextn_predict_layers": 1}))
    save_file({"mtp.fc.weight": numpy.zeros(8, "float16")}, tmp_path / "bf16/model.safetensors")
    trials = [one for one in first_trials(own) if drafting_of(own, one)]
    assert {one.candidate for one in trials} == {"bf16"}
    assert launch_of(own, trials[0]).flags["speculative-config"].keys() == {
        "method",
        "num_speculative_tokens",
    }


def test_a_draft_wins_in_one_search_round_and_the_verdict_says_where_it_stops_paying(drafted):
    own = drafted(**ONLY_THE_DRAFT)
    result = race(own, runner=servers(own, 0.2))
    assert [one.phase for one in result.rounds].count("search") == 1
    winner = result.winner.trial.label
    finalists = {one.trial.label for one in result.finalists}
    assert finalists == {"bf16", "fp8", winner, winner.replace("fp8", "bf16")}
    assert [one.streams for one in result.speculation.loads] == [1, 8, 64, 128, 256]
    assert "paid at 128 streams" in result.why and "no longer at 256" in result.why
    assert "min_p or logit_bias" in result.why


@pytest.mark.parametrize(("fp8", "winner", "count"), [(1050, "bf16", 5), (1400, "fp8", 4)])
def test_a_winner_with_a_draft_takes_two_starts_on_either_artifact(fp8, winner, count, drafted):
    own = drafted(tuning={"budget_s": 1}, workload={"concurrency": 128})
    result = race(own, runner=servers(own, 0.1, 1.3, SPEEDS | {"fp8": fp8, "awq": 500}))
    phases = ["search", "confirmation", "confirmation", "final check"]
    assert [one.phase for one in result.rounds] == phases
    assert result.winner.trial.candidate == winner and result.speculation.loads
    finalists = [one.trial.label for one in result.finalists]
    assert f"{winner} {FULL_GRAPHS}" in finalists and len(finalists) == count


def test_more_tokens_are_tried_where_the_figures_point_there(drafted):
    own = drafted(**ONLY_THE_DRAFT, workload={"concurrency": 256})
    result = race(own, runner=servers(own, 0.01))
    first = [drafting_of(own, one.trial) for one in result.rounds[0].results]
    assert result.speculation.drafted_tokens > max(one.tokens for one in first if one)
    assert len(result.winner.trial.tuned) == 1 and "still paid at 1024 streams" in result.why


def test_a_draft_that_does_not_help_is_reported(drafted):
    own = drafted()
    result = race(own, runner=servers(own, 1))
    assert result.winner.trial.label == "fp8" and not result.speculation
    assert "speculation-lost" in {one.rule for one in result.findings}


@pytest.mark.parametrize("phase", ["search", "confirmation", "final check"])
def test_a_draft_whose_server_fails_is_reported_and_the_race_goes_on(phase, drafted):
    own = drafted()

    def run(context, plan):
        done, broken = servers(own, 0.2)(context, plan), {"measured": None, "failure": "No memory."}
        results = [
            one.model_copy(update=broken)
            if plan.phase == phase and drafting_of(own, one.trial)
            else one
            for one in done.results
        ]
        return done.model_copy(update={"results": results})

    result = race(own, runner=run)
    assert result.winner.trial.label == "fp8" and not _failed_servers(own, result)
    assert any(one.rule == "speculation-failed" for one in result.findings)


def test_heavier_loads_stop_where_the_kv_cache_does(drafted):
    own = drafted()
    trial, startup = with_draft(own, 3), PROFILE.startup.model_copy(update={"kv_tokens": 30_000})
    result = trial_result("fp8").model_copy(update={"trial": trial, "startup": startup})
    assert max(curve_streams(own, result, [trial])) == 128
    assert curve_streams(own, trial_result("awq"), [trial]) == [1, 8]


def test_the_release_holds_the_draft_and_no_local_path(drafted, tmp_path):
    own = drafted(**ONLY_THE_DRAFT)
    result, folder = race(own, runner=servers(own, 0.2)), own.candidates["fp8"].folder
    files = {"config.json": digest_file(folder / "config.json")}
    model = SimpleNamespace(folder=folder, inspected=SimpleNamespace(files=files))
    built = SimpleNamespace(
        model=model, report=SimpleNamespace(name="fp8", artifact=None, drift=None)
    )
    lineage = load_manifest(FORMAT_1).lineage
    inputs = SimpleNamespace(base=lineage.base, adapters=[], data=lineage.data)
    report = SimpleNamespace(merge=None, fixes=[])
    run = SimpleNamespace(
        recipe=own.recipe, folder=tmp_path, report=report, record=lambda **_: None
    )
    kept = open_release(release.release_winner(run, inputs, own, result, [built]).path)
    kept.verify()
    (profile,) = kept.manifest.profiles
    assert kept.manifest.weights[profile.draft].draft == own.draft.summary
    assert str(tmp_path) not in kept.path.read_text()
    assert str(kept.folder / "draft") in command(kept.manifest, profile, kept.folder / "fp8")


def test_acceptance_is_read_from_vllms_counters():
    registry = CollectorRegistry()

    def counter(name, *labels):
        return Counter(f"vllm:spec_decode_num_{name}", "", ["engine", *labels], registry=registry)

    drafts, accepted = counter("drafts"), counter("accepted_tokens")
    by_position = counter("accepted_tokens_per_pos", "position")
    for engine in "01":
        drafts.labels(engine).inc(50)
        accepted.labels(engine).inc(65)
        for position, count in enumerate([40, 25, 0]):
            by_position.labels(engine, position).inc(count)
    text = generate_latest(registry).decode()
    endpoint = SimpleNamespace(dialect=Vllm.dialect, request=lambda *_, **__: text)
    seen = between({}, read_counters(endpoint) | {"requests": 1})
    assert seen.acceptance_length == 2.3 and seen.acceptance_by_position == [0.8, 0.5, 0]
