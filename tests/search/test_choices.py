"""What the race decides for a 7B on a GPU, between its measurements. No server is started."""

import json

import pytest

from benchmarks.shape import SEVEN_B
from pipeline.bench.requests import Request
from pipeline.checkpoint.folder import Checkpoint
from pipeline.engines.vllm.find import Engine
from pipeline.engines.vllm.flag_table import refuse_invalid_flags
from pipeline.manifest import load_manifest
from pipeline.manifest.serve import needs_consent
from pipeline.plan import Setup, plan_for
from pipeline.recipe import load_recipe
from pipeline.runtime.hardware import GIB, Machine, device_named
from pipeline.search.context import Candidate, SearchContext, Trial
from pipeline.search.launches import flags_of
from pipeline.search.proposals import first_trials, next_trials
from pipeline.search.ranking import ranked, too_close, why_it_won, why_none_won
from pipeline.search.rounds import groups
from tests.outcomes import STEADY, outcome
from tests.releases import FORMAT_1

LAYOUTS = {
    "bf16": None,
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
}
DRIFT = {"bf16": 0, "fp8": 0.01, "awq": 0.05}
FP8_KV = "fp8 kv-cache-dtype=fp8"
SHORT_STEPS = "max-num-batched-tokens=2048 max-cudagraph-capture-size=2048"


@pytest.fixture
def course(tmp_path):
    def make(gpu="H200", tokens=1024, **keys):
        recipe = load_recipe({"name": "bot", "base": "acme/base", **keys})
        device, entries = device_named(gpu), {}
        for name, layout in LAYOUTS.items():
            (folder := tmp_path / name).mkdir(exist_ok=True)
            config = SEVEN_B | ({"quantization_config": layout} if layout else {})
            (folder / "config.json").write_text(json.dumps(config))
            cap = recipe.target.max_memory_gib
            setup = Setup(device, "0.26.0", recipe.target.count, max_bytes=cap and int(cap * GIB))
            planned = plan_for(Checkpoint(folder).config, setup, ["bf16"]).candidates[0]
            entries[name] = Candidate(name, folder, name, planned, DRIFT[name])
        engine = Engine(command=("vllm",), version="0.26.0", origin="installed")
        machine = Machine(device=device, count=recipe.target.count)
        requests = [Request(prompt=[5] * tokens, output_tokens=128)]
        return SearchContext(recipe, engine, machine, entries, requests, None, None, tmp_path)

    return make


@pytest.mark.parametrize(
    ("gpu", "workload", "expected"),
    [
        ("H200", {"objective": "latency"}, ["awq linear-backend=marlin"]),
        (
            "H200",
            {"objective": "throughput"},
            [FP8_KV, f"{FP8_KV} {SHORT_STEPS} stream-interval=8"],
        ),
        (
            "H200",
            {"objective": "throughput", "slo": {"tpot_ms": 30}},
            [FP8_KV, f"{FP8_KV} {SHORT_STEPS}"],
        ),
        ("H200", {"concurrency": 1024}, [FP8_KV]),
        ("A10", {"objective": "latency"}, []),
    ],
)
def test_the_plan_chooses_the_first_trials(gpu, workload, expected, course):
    labels = [trial.label for trial in first_trials(course(gpu, workload=workload))]
    assert labels == [*LAYOUTS, *expected]


@pytest.mark.parametrize(
    ("settings", "seen", "flag"),
    [
        ({"gpu": "A10"}, {"preemptions": 3}, "kv-cache-dtype"),
        ({"gpu": "A10"}, {"preemptions": 3}, "gpu-memory-utilization"),
        ({}, {}, "max-num-batched-tokens"),
        ({"gpu": "A10", "workload": {"concurrency": 512}}, {}, "max-num-seqs"),
        ({"gpu": "4090", "target": {"count": 2}}, {}, "data-parallel-size"),
        ({"data": "a.jsonl", "workload": {"objective": "latency"}}, {}, "speculative-config"),
        ({"workload": {"objective": "latency"}}, {"ttft": 0.1}, "max-cudagraph-capture-size"),
        ({"tokens": 4096}, {"prefix_hit_share": 0}, "enable-prefix-caching"),
    ],
)
def test_the_bottleneck_chooses_the_next_once(settings, seen, flag, course):
    def proposed(trials):
        return [one.name for trial in trials for one in trial.tuned]

    own, leader = course(**settings), outcome("awq", **seen)
    trials = next_trials(own, leader, [])
    assert flag in proposed(trials) and not next_trials(own, leader, trials)
    for trial in trials:
        profile = load_manifest(FORMAT_1).profiles[0]
        assert not needs_consent(profile.model_copy(update={"flags": flags_of(own, trial)}))
        for vllm in ("0.26.0", "0.35.0"):
            refuse_invalid_flags({one.name: one.value for one in flags_of(own, trial)}, vllm)
    pinned = course(**settings, engine={"flags": {flag: 1}})
    assert flag not in proposed(next_trials(pinned, leader, []))


@pytest.mark.parametrize(
    ("rival", "winner", "why"),
    [
        (outcome("awq", 1100), "awq", "highest throughput"),
        (outcome("awq", 1050, noise=[0.85, 1.15, 1]), "fp8", "drifts less"),
        (outcome("fp8", 1010, tuned={"max-num-seqs": 64}), "fp8", "keeps more defaults"),
        (outcome("awq", 2000, meets_slo=False), "fp8", "only candidate"),
    ],
)
def test_a_gain_must_beat_the_noise(rival, winner, why, course):
    own, outcomes = course(), [rival, outcome("fp8")]
    best = ranked(own, outcomes)[0]
    assert best.trial.label == winner and why in why_it_won(own, best, outcomes)


@pytest.mark.parametrize(
    ("rival", "tied"),
    [
        (outcome("awq", 1050, noise=[0.95, 1.05, 1]), ["awq", "fp8"]),
        (outcome("awq", 1050), []),  # proven
        (outcome("awq", 1010, noise=[0.95, 1.05, 1]), []),  # not worth having
        (outcome("bf16", 1050, noise=[0.95, 1.05, 1]), []),  # it wins a tie anyway
    ],
)
def test_only_an_unproven_lead_gets_more_rounds(rival, tied, course):
    assert [one.trial.label for one in too_close(course(), [rival, outcome("fp8")])] == tied


def test_a_machine_that_slows_in_a_tie_break_does_not_help_a_loser(course):
    slowing = [*STEADY, *[0.7] * 9]
    field = [outcome("bf16", 900), outcome("fp8", 1000, slowing), outcome("awq", 1040, slowing)]
    assert ranked(course(), field)[0].trial.label == "awq"


def test_a_missed_slo_says_what_the_card_cannot_do(course):
    own = course("A10", workload={"slo": {"ttft_ms": 50, "tpot_ms": 2}})
    why = why_none_won(own, [outcome("awq", meets_slo=False)])
    assert "awq came closest" in why and "peak arithmetic" in why and "full bandwidth" in why


@pytest.mark.parametrize(
    ("room", "sizes"), [(130, [5]), (74, [4, 1]), (44, [2, 2, 1]), (21, [1] * 5)]
)
def test_servers_share_a_card_as_far_as_it_holds_them(room, sizes, course):
    own = course()
    assert [*map(len, groups(own, first_trials(own), room * GIB, 8))] == sizes


def test_a_cap_leaves_room_for_what_vllm_holds_beyond_its_share(course):
    """By nvidia-smi on an H200, a server held 2.61 GiB more, and 4.41 with the larger graphs."""
    own = course(target={"max_memory_gib": 22})
    for trial, beyond in ((Trial(entry="fp8"), 2.61), (first_trials(own)[-1], 4.41)):
        flags = {flag.name: flag.value for flag in flags_of(own, trial)}
        share = flags["gpu-memory-utilization"] * own.machine.device.memory_bytes / GIB
        assert 20.5 < share + beyond <= 22
