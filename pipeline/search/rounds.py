"""One heat: servers started together where memory allows, and probed in turns."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime

from pipeline.bench.measure import Benchmarker, BestScore, Measurement
from pipeline.bench.throttle import Throttle
from pipeline.bench.turns import LOOKS, Turns, take_turns
from pipeline.engines.server import Launch, Server
from pipeline.errors import EnvironmentFailure
from pipeline.evaluate.served_drift import measure_served, objections
from pipeline.runtime import host, progress
from pipeline.runtime.hardware import GIB, free_bytes
from pipeline.search.context import SearchContext, Trial, TrialResult
from pipeline.search.launches import env_of, flags_of, kv_pool_bytes, shared_bytes
from pipeline.search.ranking import BASELINE, too_close
from pipeline.search.sharing import sharing_flags

HOST_BYTES = 6 * GIB  # of main memory, for each server on a GPU
FRESH_SEED = 1000


def groups(
    course: SearchContext, trials: Sequence[Trial], room: int, most: int
) -> Iterator[list[Trial]]:
    group, left = list[Trial](), 0
    for trial in trials:
        need = shared_bytes(course, trial) or room + 1
        if group and (need > left or len(group) == most):
            yield group
            group = []
        left = (left if group else room) - need
        group.append(trial)
    yield group


def _launch(course: SearchContext, trial: Trial, shared: bool) -> Launch:
    entry, device = course.entries[trial.entry], course.machine.device
    flags = {flag.name: flag.value for flag in flags_of(course, trial)}
    if shared and not device.is_cpu:
        flags |= sharing_flags(
            entry.planned.weights_bytes or 0, kv_pool_bytes(course, entry) or 0, device
        )
    return Launch(entry.folder, course.recipe.name, flags, env_of(course, trial))


@dataclass
class _Runner:
    course: SearchContext
    server: Server
    meter: Benchmarker
    outcome: TrialResult

    def _record(self, **facts: object) -> None:
        self.outcome = self.outcome.model_copy(update=facts)

    def _fail(self, error: EnvironmentFailure) -> None:
        explained = self.server.explain(error) if self.outcome.startup else error
        self._record(failure=str(explained), measured=None)
        self.server.stop()

    def turns(self, rivals: BestScore, found: Measurement | None) -> Turns[None]:
        recipe, entry = self.course.recipe, self.course.entries[self.outcome.trial.entry]
        try:
            self._record(startup=self.server.wait_ready(recipe.engine.start_timeout_s))
            yield
            # The warm-up comes first, so that it sees the server cold.
            measuring = self.meter.measure(rivals if entry.may_win else None, found)
            yield next(measuring)
            served = measure_served(self.server.endpoint, self.course.reference)
            self._record(served=served, objections=objections(served, recipe.quality))
            yield
            if not self.outcome.objections:
                self._record(measured=(yield from measuring))
                self._record(measured_at=datetime.now(UTC).isoformat(timespec="seconds"))
        except EnvironmentFailure as error:
            self._fail(error)

    def more_rounds(self, look: int) -> Turns[None]:
        assert self.outcome.measured
        cold = {"first_request_ms": self.outcome.measured.first_request_ms}
        try:
            measured = yield from self.meter.fixed_load(None, look)
            self._record(measured=measured.model_copy(update=cold))
        except EnvironmentFailure as error:
            self._fail(error)


def _probe_in_turns(
    runners: Sequence[_Runner], work: Sequence[Turns[None]], steps: Sequence[str] = ()
) -> None:
    def announce(at: int, turn: int) -> None:
        doing = steps[turn] if turn < len(steps) else f"probe {turn + 1 - len(steps)}"
        progress.advance(f"{runners[at].outcome.trial.label}: {doing}", at, len(runners))

    take_turns([runner.server for runner in runners], work, announce)


def _run_group(
    course: SearchContext,
    name: str,
    group: list[Trial],
    rivals: BestScore,
    throttle: Throttle,
    found: Measurement | None,
) -> list[TrialResult]:
    recipe, runners = course.recipe, []
    with ExitStack() as stack:
        for trial in group:
            title = re.sub(r"[^\w.=]+", "-", f"vllm {name} {trial.label}")
            log = course.logs / f"{title[:200]}.log"
            launch = _launch(course, trial, len(group) > 1)
            server = stack.enter_context(Server(course.engine, launch, log))
            meter = Benchmarker(
                server.endpoint,
                course.requests,
                recipe.workload,
                recipe.tuning,
                course.streams,
                seed=FRESH_SEED if found else 0,
                droppable=trial != BASELINE,  # which is measured in full, however slow
                throttle=throttle,
            )
            runners.append(_Runner(course, server, meter, TrialResult(trial=trial)))
        for runner in runners:
            stack.callback(runner.server.process.release)  # so that they all shut down at once
        steps = ("starting", "warming up", "checking drift")
        _probe_in_turns(runners, [runner.turns(rivals, found) for runner in runners], steps)
        for look in LOOKS[1:]:
            close = too_close(course, [runner.outcome for runner in runners])
            tied = [runner for runner in runners if runner.outcome in close]
            _probe_in_turns(tied, [runner.more_rounds(look) for runner in tied])
    return [runner.outcome for runner in runners]


def run_heat(
    course: SearchContext,
    name: str,
    trials: Sequence[Trial],
    throttle: Throttle,
    found: Measurement | None = None,
) -> list[TrialResult]:
    """`found` is an earlier heat's result, which its one trial is to confirm."""
    device, rivals = course.machine.device, BestScore()
    room = int(0.95 * min(free_bytes(device), course.max_bytes or math.inf))
    most = max(1, min(host.free_memory() // HOST_BYTES, host.cores() // 2))
    return [
        outcome
        for group in groups(course, trials, room, len(trials) if device.is_cpu else most)
        for outcome in _run_group(course, name, group, rivals, throttle, found)
    ]
