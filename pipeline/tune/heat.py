"""One heat: servers started together where memory allows, and probed in turns."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime

import psutil

from pipeline import progress
from pipeline.bench.measure import Field, Measurement, Meter, Turns
from pipeline.drift.served import measure_served, objections
from pipeline.engine.server import Launch, Server
from pipeline.errors import EnvironmentFailure
from pipeline.hardware import GIB, free_bytes
from pipeline.tune.course import Course, Outcome, Trial
from pipeline.tune.ranking import BASELINE
from pipeline.tune.settings import env_of, flags_of, kv_pool_bytes, shared_bytes
from pipeline.tune.sharing import sharing_flags

HOST_BYTES = 6 * GIB  # of main memory, for each server on a GPU
FRESH_SEED = 1000


def groups(course: Course, trials: Sequence[Trial], room: int, most: int) -> Iterator[list[Trial]]:
    group, left = list[Trial](), 0
    for trial in trials:
        need = shared_bytes(course, trial) or room + 1
        if group and (need > left or len(group) == most):
            yield group
            group = []
        left = (left if group else room) - need
        group.append(trial)
    yield group


def _launch(course: Course, trial: Trial, shared: bool) -> Launch:
    entry, device = course.entries[trial.entry], course.machine.device
    flags = {flag.name: flag.value for flag in flags_of(course, trial)}
    if shared and not device.is_cpu:
        flags |= sharing_flags(
            entry.planned.weights_bytes or 0, kv_pool_bytes(course, entry) or 0, device
        )
    return Launch(entry.folder, course.recipe.name, flags, env_of(course, trial))


def _turns(
    course: Course,
    trial: Trial,
    server: Server,
    rivals: Field,
    found: Measurement | None,
    confirming: bool,
) -> Turns[Outcome]:
    recipe, outcome = course.recipe, Outcome(trial=trial)
    meter = Meter(
        server.endpoint,
        course.requests,
        recipe.workload,
        recipe.tuning,
        course.streams,
        FRESH_SEED * confirming,
    )
    meter.droppable = trial != BASELINE  # which is measured in full, however slow
    try:
        outcome = outcome.model_copy(
            update={"startup": server.wait_ready(recipe.engine.start_timeout_s)}
        )
        yield
        # The warm-up comes first, so that it sees the server cold.
        measuring = meter.measure(rivals if course.entries[trial.entry].may_win else None, found)
        yield next(measuring)
        served = measure_served(server.endpoint, course.reference)
        outcome = outcome.model_copy(
            update={"served": served, "objections": objections(served, recipe.quality)}
        )
        yield
        if not outcome.objections:
            measured = yield from measuring
            now = datetime.now(UTC).isoformat(timespec="seconds")
            outcome = outcome.model_copy(update={"measured": measured, "measured_at": now})
    except EnvironmentFailure as error:
        if outcome.startup:
            error = server.explain(error)
        outcome = outcome.model_copy(update={"failure": str(error)})
        server.stop()
    return outcome


def _run_group(
    course: Course,
    name: str,
    group: list[Trial],
    rivals: Field,
    found: Measurement | None,
    confirming: bool,
) -> list[Outcome]:
    outcomes: dict[int, Outcome] = {}
    with ExitStack() as stack:
        servers = []
        for trial in group:
            log = course.logs / (
                re.sub(r"[^\w.=]+", "-", f"vllm {name} {trial.label}")[:200] + ".log"
            )
            launch = _launch(course, trial, len(group) > 1)
            servers.append(stack.enter_context(Server(course.engine, launch, log)))
        for server in servers:
            stack.callback(server.process.release)  # so that they all shut down at once
        running = {
            at: _turns(course, group[at], server, rivals, found, confirming)
            for at, server in enumerate(servers)
        }
        turn = 0
        while running:
            doing = (
                ("starting", "warming up", "checking drift")[turn]
                if turn < 3
                else f"probe {turn - 2}"
            )
            for at, turns in list(running.items()):
                progress.advance(f"{group[at].label}: {doing}", at, len(group))
                try:
                    next(turns)
                except StopIteration as end:
                    outcomes[at] = end.value
                    del running[at]
            turn += 1
    return [outcomes[at] for at in range(len(group))]


def run_heat(
    course: Course,
    name: str,
    trials: Sequence[Trial],
    found: Measurement | None = None,
    confirming: bool = False,
) -> list[Outcome]:
    device, rivals = course.machine.device, Field()
    room = int(0.95 * min(free_bytes(device), course.max_bytes or math.inf))
    most = max(
        1, min(psutil.virtual_memory().available // HOST_BYTES, (psutil.cpu_count() or 2) // 2)
    )
    return [
        outcome
        for group in groups(course, trials, room, len(trials) if device.is_cpu else most)
        for outcome in _run_group(course, name, group, rivals, found, confirming)
    ]
