import random
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from pipeline.errors import BadInput
from pipeline.gate import gate
from pipeline.gate.judge import against_baseline
from pipeline.manifest import Flag
from pipeline.registry import publish, release_of
from pipeline.runtime.hardware import Machine, device_named
from tests.gate.measurements import STEADY, measured
from tests.releases import release_in


@pytest.mark.parametrize(
    ("rounds", "outcome", "code"),
    [
        ([980, 985, 975, 982], "pass", 0),
        ([880, 885, 875, 882], "fail", 1),
        ([800, 1100, 900, 1050], "inconclusive", 3),
    ],
)
def test_each_outcome_has_its_code_and_only_a_pass_promotes(
    rounds, outcome, code, production, tmp_path, tuneship_here
):
    release = release_in(tmp_path / "new", 2, measured=measured(rounds))
    publish(release.path, tmp_path / "registry")
    files = ["--junit", tmp_path / "junit.xml", "--summary", tmp_path / "summary.md"]
    words = ["--baseline", production, "--promote", "production", "--json", *files]
    assert tuneship_here("gate", release.path, *words, code=code).json["outcome"] == outcome
    assert (release_of(production).digest == release.digest) is (outcome == "pass")
    (case,) = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    assert len(case.findall("failure")) == (outcome == "fail")
    assert outcome in (tmp_path / "summary.md").read_text().lower()


@pytest.mark.parametrize(
    ("limits", "outcome"),
    [
        ({"ttft.p50": 110, "kl": 0.1}, "pass"),
        ({"ttft.p50": 90}, "fail"),
        ({"ttft.p99": 1e6}, "inconclusive"),
    ],
)
def test_with_no_baseline_yet_the_limits_decide(limits, outcome, tmp_path):
    release = release_in(tmp_path / "new", measured=measured(STEADY))
    publish(release.path, tmp_path / "registry")
    result = gate(release.path, baseline=f"{tmp_path}/registry/colours@production", limits=limits)
    assert result.outcome == outcome and "no baseline yet" in result.notes[0]


def test_other_hardware_is_not_compared(production, tmp_path):
    release = release_in(tmp_path / "new", machine=Machine(device=device_named("A10")))
    with pytest.raises(BadInput, match="hardware: 1 x A10 against 1 x CPU"):
        gate(release.path, baseline=production)


def on_machine(folder, seed, speed, machine, **profile):
    own, control = (measured([factor * one for one in STEADY]) for factor in (speed, machine))
    return release_in(folder, seed, measured=own, baseline=control, **profile).path


@pytest.mark.parametrize(
    ("speed", "machine", "outcome", "blamed"),
    [
        (0.75, 0.75, "inconclusive", "slower"),
        (1.0, 1.3, "inconclusive", "faster"),
        (1.0, 0.75, "pass", None),
        (0.75, 1.3, "fail", None),
        (0.88, 0.97, "fail", None),
    ],
)
def test_a_verdict_that_the_machine_could_explain_is_withdrawn(
    speed, machine, outcome, blamed, tmp_path
):
    old, new = (
        on_machine(tmp_path / "old", 1, 1, 1),
        on_machine(tmp_path / "new", 2, speed, machine),
    )
    limit, compared = gate(new, baseline=old, limits={"throughput": 900}).checks
    assert compared.outcome == outcome
    assert (f"{blamed or ''} machine" in compared.detail) is bool(blamed)
    assert limit.outcome == ("pass" if speed == 1 else "fail")


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        ({"vllm": "0.35.0"}, "fail"),
        ({"env": {"OMP_NUM_THREADS": "1"}}, "fail"),
        ({"flags": [Flag(name="max-num-seqs", value=1, reason="Set in the recipe.")]}, "fail"),
        ({"flags": [Flag(name="gpu-memory-utilization", value=0.1, reason="A cap.")]}, "fail"),
        ({"flags": [Flag(name="max-num-seqs", value=512, reason="Tuned.")]}, "inconclusive"),
    ],
)
def test_a_release_that_slows_bf16_too_cannot_blame_the_machine(change, outcome, tmp_path):
    old = on_machine(tmp_path / "old", 1, 1, 1, flags=[])
    new = on_machine(tmp_path / "new", 2, 0.75, 0.75, **{"flags": []} | change)
    assert gate(new, baseline=old).outcome == outcome


def test_recorded_evidence_imports_no_torch(production):
    words = ["-X", "importtime", "-m", "pipeline", "gate", production, "--baseline", production]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
    assert "pipeline.gate" in done.stderr and " torch" not in done.stderr


@pytest.mark.parametrize(("speed", "outcome"), [(1, "pass"), (0.88, "fail")])
def test_the_statistics_under_two_percent_noise(speed, outcome):
    dice = random.Random(0)

    def noisy(mean):
        return measured([dice.gauss(mean, 0.02 * mean) for _ in range(8)])

    found = [
        against_baseline("throughput", noisy(speed), noisy(1), 0.05, False) for _ in range(100)
    ]
    outcomes = [one.outcome for one in found]
    assert outcomes.count(outcome) >= 95 and set(outcomes) <= {outcome, "inconclusive"}
