"""Which trials the search proposes for a 7B on a GPU, and how their servers are grouped."""

from dataclasses import replace

import pytest
from transformers import AutoConfig

from pipeline.engines.vllm.flag_table import refuse_invalid_flags
from pipeline.manifest import load_manifest
from pipeline.manifest.consent import needs_consent
from pipeline.runtime.hardware import GIB
from pipeline.search import SearchRound, Trial, rounds
from pipeline.search.launches import deployment_of, flags_of, launch_key, launch_of
from pipeline.search.rounds import RoundPlan, groups, worth_probing
from pipeline.search.trials import first_trials, next_trials, proposed_trials
from pipeline.search.verdict import why_none_won
from tests.releases import FORMAT_1
from tests.trial_results import trial_result

FP8_KV = "fp8 kv-cache-dtype=fp8"


def searched(*results):
    return SearchRound(name="search", results=list(results), seconds=1)


def flag_names(trials):
    return [one.name for trial in trials for one in trial.tuned]


@pytest.mark.parametrize(
    ("gpu", "workload", "expected"),
    [
        ("H200", {"objective": "latency"}, ["awq linear-backend=marlin"]),
        ("H200", {"objective": "throughput"}, [FP8_KV]),
        ("A10", {"objective": "latency"}, []),
    ],
)
def test_the_plan_chooses_the_first_trials(gpu, workload, expected, context):
    labels = [trial.label for trial in first_trials(context(gpu, workload=workload))]
    assert labels == ["bf16", "fp8", "awq", *expected]


@pytest.mark.parametrize(
    ("settings", "seen", "flag"),
    [
        ({"gpu": "A10"}, {"preemptions": 3}, "kv-cache-dtype"),
        ({"gpu": "A10"}, {"preemptions": 3}, "gpu-memory-utilization"),
        ({}, {}, "max-num-batched-tokens"),
        ({}, {"gpu_busy": 0.7}, "stream-interval"),
        ({}, {"gpu_busy": 0.7}, "compilation-config"),
        ({}, {"gpu_busy": 0.9}, "distributed-executor-backend"),
        ({"gpu": "A10", "workload": {"concurrency": 512}}, {}, "max-num-seqs"),
        ({"gpu": "4090", "target": {"count": 2}}, {}, "data-parallel-size"),
        ({"workload": {"objective": "latency"}}, {"ttft": 0.1}, "max-cudagraph-capture-size"),
        ({"tokens": 4096}, {"prefix_hit_share": 0}, "enable-prefix-caching"),
    ],
)
def test_the_bottleneck_chooses_the_next_once(settings, seen, flag, context):
    own, leader = context(**settings), trial_result("awq", **seen)
    trials = proposed_trials(own, leader, [])
    assert flag in flag_names(trials) and not proposed_trials(own, leader, trials)
    for trial in trials:
        profile = load_manifest(FORMAT_1).profiles[0]
        assert not needs_consent(profile.model_copy(update={"flags": flags_of(own, trial)}))
        for vllm in ("0.26.0", "0.36.0"):
            refuse_invalid_flags(launch_of(own, trial).flags, vllm)
    pinned = context(**settings, engine={"flags": {flag: 1}})
    assert flag not in flag_names(proposed_trials(pinned, leader, []))


def test_what_spares_the_host_follows_from_this_hosts_figures(context):
    def proposed(**seen):
        trials = proposed_trials(context(), trial_result("fp8", **seen), [])
        return {flag.name: flag.value for trial in trials for flag in trial.tuned}

    assert "stream-interval" not in proposed(gpu_busy=0.99)
    assert proposed(step=0.004)["max-num-batched-tokens"] == 1024
    assert proposed(step=0.020)["max-num-batched-tokens"] == 4096


@pytest.mark.parametrize(
    ("settings", "seen", "is_tried"),
    [
        ({"gpu": "A100"}, {}, True),
        ({}, {"gpu_busy": 0.95}, False),
        ({"gpu": "A100"}, {"preemptions": 3}, False),
        ({"gpu": "A100", "engine": {"flags": {"kv-cache-dtype": "fp8"}}}, {}, False),
        ({"engine": {"flags": {"kv-cache-dtype": "fp8"}}}, {}, True),
        ({"engine": {"flags": {"attention-backend": "FLASH_ATTN"}}}, {}, False),
        ({"engine": {"flags": {"compilation-config.mode": 0}}}, {}, False),
        ({"gpu": "L4"}, {}, False),
    ],
)
def test_full_graphs_are_tried_where_they_can_run_and_gain(settings, seen, is_tried, context):
    leader = trial_result("bf16", **{"gpu_busy": 0.6} | seen)
    trials = proposed_trials(context(**settings), leader, [])
    assert ("compilation-config" in flag_names(trials)) == is_tried


@pytest.mark.parametrize(("gpus", "gpu_busy"), [(1, 0.95), (1, None), (2, 0.6)])
def test_a_worker_process_is_not_tried_where_it_cannot_gain(gpus, gpu_busy, context):
    leader = trial_result("fp8", gpu_busy=gpu_busy)
    trials = proposed_trials(context(target={"count": gpus}), leader, [])
    assert trials and "distributed-executor-backend" not in flag_names(trials)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next", "gemma3"])
def test_full_graphs_need_plain_attention(family, context, tmp_path):
    own = context(names=["bf16"])
    AutoConfig.for_model(family, num_hidden_layers=4).save_pretrained(tmp_path / "bf16")
    assert deployment_of(own, Trial(candidate="bf16")).shape
    trials = proposed_trials(own, trial_result("bf16", gpu_busy=0.6), [])
    assert "stream-interval" in flag_names(trials)
    assert "compilation-config" not in flag_names(trials)


def test_two_flags_that_gain_apart_are_tried_together(context):
    results = [
        trial_result("bf16", 1000),
        trial_result("bf16", 1200, tuned={"kv-cache-dtype": "fp8"}),
        trial_result("bf16", 1100, tuned={"max-num-batched-tokens": 2048}),
    ]
    together = next_trials(context(), [searched(*results)])[-1]
    assert flag_names([together]) == ["kv-cache-dtype", "max-num-batched-tokens"]


def test_each_flag_of_the_leader_is_taken_out_again(context):
    both = {"kv-cache-dtype": "fp8", "max-num-batched-tokens": 2048}
    results = [
        trial_result("bf16", tuned={"kv-cache-dtype": "fp8"}),
        trial_result("bf16", 1200, tuned=both),
    ]
    _leader, ablation = next_trials(context(), [searched(*results)])
    assert ablation.label == "bf16 max-num-batched-tokens=2048"


def test_a_rival_resumes_when_the_leader_misses_the_slo(context):
    own, slow = context(), trial_result("bf16", 500, complete=False)
    assert not worth_probing(own, "search", slow, [slow, trial_result("fp8", 1200)])
    missed = trial_result("fp8", 1200, meets_slo=False)
    assert worth_probing(own, "search", slow, [slow, missed])
    assert worth_probing(own, "confirmation", slow, [slow, trial_result("fp8", 1200)])


def test_a_missed_slo_says_what_the_card_cannot_do(context):
    own = context("A10", workload={"slo": {"ttft_ms": 50, "tpot_ms": 2}})
    why = why_none_won(own, [trial_result("awq", meets_slo=False)])
    assert "awq came closest" in why and "peak arithmetic" in why and "full bandwidth" in why


@pytest.mark.parametrize(("room", "sizes"), [(130, [4]), (44, [2, 2]), (21, [1] * 4)])
def test_servers_share_a_card_as_far_as_it_holds_them(room, sizes, context):
    own = context()
    assert [*map(len, groups(own, first_trials(own), room * GIB, 8))] == sizes


@pytest.mark.parametrize(
    ("free", "expected"), [(46, [(2, True), (1, True)]), (21, [(1, False)] * 3)]
)
def test_finalists_all_share_the_card_or_all_run_alone(free, expected, context, monkeypatch):
    monkeypatch.setattr(rounds, "free_bytes", lambda _: free * GIB)
    monkeypatch.setattr(rounds.host, "cores", lambda: 16)
    monkeypatch.setattr(rounds.host, "free_memory", lambda: 128 * GIB)
    own = context()
    plan = RoundPlan("confirmation 1", "confirmation", first_trials(own)[:3])
    assert [(len(group), shared) for group, shared in rounds.arrange(own, plan)] == expected


def test_a_cap_leaves_room_for_what_vllm_holds_beyond_its_share(context):
    """By nvidia-smi on an H200, a server held 2.61 GiB more, and 4.41 with the larger graphs."""
    own = context(target={"max_memory_gib": 22})
    graphs = trial_result("fp8", tuned={"max-cudagraph-capture-size": 2048}).trial
    for trial, beyond in ((Trial(candidate="fp8"), 2.61), (graphs, 4.41)):
        share = launch_of(own, trial).flags["gpu-memory-utilization"]
        assert 20.5 < share * own.machine.device.memory_bytes / GIB + beyond <= 22


def test_a_measurement_is_keyed_on_the_host_the_command_and_inherited_variables(
    context, monkeypatch
):
    trial, own = Trial(candidate="bf16"), context()
    keys = [launch_key(own, trial)]
    monkeypatch.setenv("VLLM_API_KEY", "changes no figure")
    assert launch_key(own, trial) == keys[0]
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    keys.append(launch_key(own, trial))
    monkeypatch.setattr("pipeline.runtime.host.cpu_name", lambda: "another")
    keys.append(launch_key(own, trial))
    named = own.engine.model_copy(update={"command": ("docker", "run"), "origin": "named"})
    keys.append(launch_key(replace(own, engine=named), trial))
    assert len(set(map(repr, keys))) == 4


def test_a_pinned_context_sizes_the_requests(context):
    own = context()
    config = own.candidates["bf16"].config
    assert own.engine.context_length(config, {"max-model-len": "2K"}, None) == 2048
    assert own.engine.context_length(config, {"max-model-len": -1}, None) == 32768
