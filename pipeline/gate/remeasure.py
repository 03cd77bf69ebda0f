"""Measuring releases again, side by side on this machine and never from a cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

from pipeline.bench.load import Probe
from pipeline.bench.measure import Benchmarker, Measurement, streams_for
from pipeline.bench.requests import Request, spread_among
from pipeline.bench.stats import over_rounds
from pipeline.bench.throttle import Throttle
from pipeline.bench.turns import Turns, take_turns
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.shape import shape_of
from pipeline.engines.launch import LaunchSpec
from pipeline.engines.lookup import DEFAULT_ENGINE, engine_named
from pipeline.engines.server import Server, server_log, start_servers
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.evaluate.accuracy_results import Accuracy
from pipeline.gate.baseline import reading_baseline
from pipeline.gate.judge import Check, overall
from pipeline.gate.profile import ProfileGate
from pipeline.gate.requests import ROLES, UserData, shared_requests
from pipeline.manifest import Profile, Release
from pipeline.manifest.serve import differences, find_engine_of, launch_of
from pipeline.recipe import Tuning, Workload
from pipeline.runtime import progress
from pipeline.runtime.device_lock import exclusive_use
from pipeline.runtime.hardware import GIB, Device, free_bytes, this_machine
from pipeline.search.sharing import ample_pool

MOST_STARTS = 8


@dataclass(frozen=True)
class Contender:
    """A release to measure, and its engine's command if the user named one."""

    release: Release
    profile: Profile
    command: Sequence[str] | None


@dataclass(frozen=True)
class Judged:
    """A profile's checks, and what they rest on. Each list has the release's entry first."""

    checks: list[Check]
    results: list[Measurement]
    scores: list[Accuracy] = field(default_factory=list)  # fresh ones, from the user's data
    notes: list[str] = field(default_factory=list)


def _must_take_turns(launches: list[LaunchSpec], profiles: list[Profile], device: Device) -> bool:
    """Whether an engine other than vLLM can't be held to its share of the GPU."""
    for launch, profile in zip(launches, profiles, strict=True):
        engine, seen = engine_named(launch.engine), profile.startup
        shape = shape_of(Checkpoint(launch.model).config, profile.machine.count)
        is_sized = shape and engine.overhead_bytes(shape, device, launch.flags) is not None
        if engine is not DEFAULT_ENGINE and not (is_sized and seen.weights_bytes and seen.context):
            return True
    return False


def _side_by_side(
    launches: list[LaunchSpec], profiles: list[Profile], device: Device, requests: Sequence[Request]
) -> list[LaunchSpec]:
    shared, needed, workload = [], 0, profiles[0].workload
    for launch, profile in zip(launches, profiles, strict=True):
        seen, shape = (
            profile.startup,
            shape_of(Checkpoint(launch.model).config, profile.machine.count),
        )
        if not shape or not seen.weights_bytes or not seen.context:
            raise BadInput(
                "tuneship can't size this architecture, so it can't run two at once. Gate on "
                "recorded evidence."
            )
        streams = streams_for(workload, False)
        engine = engine_named(launch.engine)
        pool = ample_pool(
            shape, workload, streams, requests, seen.context, device, launch.flags, engine.planner
        )
        pool = min(pool, seen.kv_bytes or pool)
        needed += (
            seen.weights_bytes + pool + (engine.overhead_bytes(shape, device, launch.flags) or 0)
        )
        shared.append(launch.with_flags(engine.sharing_flags(seen.weights_bytes, pool, device)))
    if needed > (free := free_bytes(device)):
        raise EnvironmentFailure(
            f"The two servers need {needed / GIB:.0f} GiB together, and {free / GIB:.0f} are free. "
            "Gate on recorded evidence."
        )
    return shared


@dataclass(frozen=True)
class Comparison:
    """How each server is measured. All get the release's workload, and the same arrivals."""

    requests: Sequence[Request]
    workload: Workload
    tuning: Tuning
    streams: int
    known: Measurement | None = None  # a recorded result, where a goodput search starts
    throttle: Throttle | None = None

    def _benchmarker(self, server: Server, workload: Workload, start: int) -> Benchmarker:
        return Benchmarker(
            server.endpoint,
            spread_among(self.requests, server.launch.adapter_names),
            workload,
            self.tuning,
            self.streams,
            seed=start,
            throttle=self.throttle,
            expected=self.known,
        )

    def measure(self, server: Server, start: int) -> Turns[tuple[Measurement, list[Probe]]]:
        benchmarker = self._benchmarker(server, self.workload, start)
        benchmarker.warm_up()
        yield
        measured = yield from benchmarker.measure(self.tuning.rounds)
        if measured.objective == "goodput" and self.known and (rate := self.known.figures.rate):
            # Each search ends at its own rate, and latencies compare only under one load.
            fixed = self.workload.model_copy(update={"objective": "latency", "rate": rate})
            at_rate = yield from self._benchmarker(server, fixed, start).measure(self.tuning.rounds)
            measured = measured.model_copy(update={"figures": at_rate.figures})
        return measured, benchmarker.probes


def _pooled(starts: Sequence[Measurement]) -> Measurement:
    """One server's starts as one measurement, which has every metric's rounds from all of them."""
    rounds = [score for one in starts for score in one.rounds]
    by_metric = [figures for one in starts for figures in one.figures.rounds]
    requests = sum(one.figures.requests for one in starts)
    figures: dict[str, object] = {"rounds": by_metric, "requests": requests}
    if lengths := [one.figures.output_tokens for one in starts if one.figures.output_tokens]:
        figures["output_tokens"] = fmean(lengths)
    return starts[0].model_copy(
        update={
            "score": over_rounds(rounds),
            "meets_slo": all(one.meets_slo for one in starts),
            "starts": [one.score.value for one in starts],
            "rounds": rounds,
            "figures": starts[0].figures.model_copy(update=figures),
        }
    )


def until_decided(
    groups: Sequence[Callable[[], AbstractContextManager[Sequence[Server]]]],
    comparison: Comparison,
    judge: Callable[[list[Measurement], list[Probe]], list[Check]],
) -> tuple[list[Check], list[Measurement]]:
    """Starts the servers afresh for as long as that may change the verdict.

    Each of `groups` starts servers that run together, and the groups run one after the other.
    `judge` gets each server's measurement so far, and the first one's probes.
    """
    starts, probes = list[list[Measurement]](), list[Probe]()
    for number in range(MOST_STARTS):
        by_group = {}
        # The order alternates, so that a trend in the machine's speed favours none.
        for at in sorted(range(len(groups)), reverse=number % 2 == 1):
            with groups[at]() as servers, progress.stage(f"measure, start {number + 1}"):
                turns = [comparison.measure(one, number) for one in servers]
                by_group[at] = take_turns(servers, turns)
        found = [one for at in sorted(by_group) for one in by_group[at]]
        starts.append([measured for measured, _ in found])
        probes += found[0][1]
        results = [_pooled(own) for own in zip(*starts, strict=True)]
        checks = judge(results, probes)
        if overall(checks) == "fail" or not any(check.too_close for check in checks):
            break
    return checks, results


def remeasure(
    judge: ProfileGate,
    contenders: Sequence[Contender],
    tuning: Tuning,
    trust: bool,
    data: UserData | None = None,
) -> Judged:
    """Measures the release, and its baseline if it has one, under the release's workload."""
    machine, profile = this_machine(), judge.profile
    device, profiles = machine.device, [one.profile for one in contenders]
    if (theirs := profile.machine.device.name) != device.name:
        raise BadInput(f"The manifest is for the {theirs}, and this is the {device.name}.")
    launches = [launch_of(contenders[0].release, profile, trust)]
    with reading_baseline():
        launches += [launch_of(one.release, one.profile, trust) for one in contenders[1:]]
    engines = [
        find_engine_of(one.profile, launch, one.command, machine)
        for one, launch in zip(contenders, launches, strict=True)
    ]
    notes = [
        f"{role}: {difference}"
        for role, own, engine in zip(("Release", "Baseline"), profiles, engines, strict=False)
        for difference in differences(own, machine, engine)
    ]
    if len({str(engine) for engine in engines}) > 1:
        notes.append(f"The release ran on {engines[0]}, and the baseline on {engines[1]}.")

    shared = shared_requests(profiles, [launch.model for launch in launches], data, trust)
    if not judge.judges_base:
        shared = replace(shared, task=None, notes=() if data else shared.notes)
    notes += shared.notes
    if profile.adapters and data:
        notes.append("Each variant has rows of its own, so its accuracy is as its run recorded it.")
    known = profiles[-1].measured  # the baseline's, where there is one
    throttle = Throttle()
    comparison = Comparison(
        shared.requests,
        profile.workload,
        tuning,
        streams_for(profile.workload, device.is_cpu),
        known=known if known.objective == profile.workload.goal else profile.measured,
        throttle=throttle,
    )
    scores: list[Accuracy] = []

    @contextmanager
    def start(group: Sequence[int]) -> Iterator[list[Server]]:
        logged = [(engines[at], launches[at], server_log("gate")) for at in group]
        with ExitStack() as stack:
            with progress.stage(f"start {engines[group[0]].title}"):
                servers = stack.enter_context(start_servers(logged))
            if len(scores) < len(launches):
                roles = [ROLES[at] for at in group]
                shared.refuse_servers_without_tools(servers, roles)
                found, said = shared.score(servers, roles)
                scores.extend(found)
                notes.extend(said)
            yield servers

    with exclusive_use(device) as busy:
        if busy:
            progress.log.warning("%s, which adds noise.", busy)
        groups = [list(range(len(launches)))]
        if len(launches) > 1 and not device.is_cpu:
            if _must_take_turns(launches, profiles, device):
                groups = [[at] for at in groups[0]]
                notes.append("The two servers can't share the GPU, so each ran alone, in turns.")
            else:
                launches = _side_by_side(launches, profiles, device, shared.requests)
        checks, results = until_decided(
            [partial(start, group) for group in groups],
            comparison,
            lambda results, probes: judge.checks(results, probes, scores),
        )
    starts = len(results[0].starts)
    took = f"It took {len(results[0].rounds)} rounds, on {starts} of at most {MOST_STARTS} starts."
    notes += [finding.message for finding in throttle.findings]
    return Judged(checks, results, scores, [took, *notes])
