"""Measuring releases again, side by side on this machine and never from a cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from pipeline.bench.measure import Benchmarker, Measurement, streams_for, warm_up
from pipeline.bench.requests import synthetic_requests
from pipeline.bench.throttle import Throttle
from pipeline.bench.turns import LOOKS, Turns, take_turns
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.shape import shape_of
from pipeline.engines.launch import LaunchSpec
from pipeline.engines.lookup import engine_named
from pipeline.engines.server import Server, server_log, start_servers
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.gate.baseline import reading_baseline
from pipeline.gate.judge import Check, overall
from pipeline.manifest import Profile, Release
from pipeline.manifest.serve import launch_of
from pipeline.recipe import Tuning
from pipeline.runtime import progress
from pipeline.runtime.device_lock import exclusive_use
from pipeline.runtime.hardware import GIB, Device, free_bytes, this_machine
from pipeline.search.sharing import ample_pool

Contender = tuple[Release, Profile]


def _side_by_side(
    launches: list[LaunchSpec], profiles: list[Profile], device: Device
) -> list[LaunchSpec]:
    shared, needed = [], 0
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
        pool = ample_pool(
            shape,
            profile.workload,
            streams_for(profile.workload, False),
            profile.lengths.longest,
            seen.context,
        )
        pool, engine = min(pool, seen.kv_bytes or pool), engine_named(launch.engine)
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


@contextmanager
def running(
    contenders: Sequence[Contender], engine: Sequence[str] | None, trust: bool
) -> Iterator[list[Server]]:
    machine, profiles = this_machine(), [profile for _, profile in contenders]
    if (theirs := profiles[0].machine.device.name) != machine.device.name:
        raise BadInput(f"The manifest is for the {theirs}, and this is the {machine.device.name}.")
    launches = [launch_of(*contenders[0], trust)]
    with reading_baseline():
        launches += [launch_of(*baseline, trust) for baseline in contenders[1:]]
    found = engine_named(launches[0].engine).find(engine, machine)
    with exclusive_use(machine.device) as busy, ExitStack() as stack:
        if busy:
            progress.log.warning("%s, which adds noise.", busy)
        if len(launches) > 1 and not machine.device.is_cpu:
            launches = _side_by_side(launches, profiles, machine.device)
        with progress.stage(f"start {found.title}"):
            starting = start_servers([(found, launch, server_log("gate")) for launch in launches])
            servers = stack.enter_context(starting)
        yield servers


def meters_for(
    contenders: Sequence[Contender], servers: Sequence[Server], tuning: Tuning, throttle: Throttle
) -> list[Benchmarker]:
    """All get the first one's workload."""
    profile = contenders[0][1]
    sizes = [
        Checkpoint(release.folder / own.weights).config.get("vocab_size", 0)
        for release, own in contenders
    ]
    requests = synthetic_requests(profile.lengths, min(sizes))
    streams = streams_for(profile.workload, profile.machine.device.is_cpu)
    return [
        Benchmarker(server.endpoint, requests, profile.workload, tuning, streams, throttle=throttle)
        for server in servers
    ]


def _rounds(meter: Benchmarker, known: Measurement | None, look: int) -> Turns[Measurement]:
    if look == LOOKS[0]:
        warm_up(meter.endpoint, meter.requests, meter.streams)
        yield
    if known and known.objective == "goodput":
        return (yield from meter.goodput_by_round(known, look))
    return (yield from meter.fixed_load(None, look))


def until_decided(
    servers: Sequence[Server],
    meters: Sequence[Benchmarker],
    judge: Callable[[list[Measurement]], list[Check]],
    known: Measurement | None = None,
) -> tuple[list[Check], list[Measurement]]:
    """Rounds are added while they may change the verdict. Goodput is sought from `known`'s."""
    with progress.stage("measure"):
        for look in LOOKS:
            results = take_turns(servers, [_rounds(meter, known, look) for meter in meters])
            checks = judge(results)
            if overall(checks) == "fail" or not any(check.too_close for check in checks):
                break
    return checks, results
