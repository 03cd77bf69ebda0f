"""One run's folders, resources and record."""

import re
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from pipeline.checkpoint.compute import Compute
from pipeline.errors import EnvironmentFailure, Rejected, crashes_logged
from pipeline.findings import Finding, describe, errors_in
from pipeline.manifest import environment
from pipeline.recipe import EngineEntry, EngineSettings, Recipe
from pipeline.recipe.section import Section
from pipeline.report import RunReport, StepTime, write_report
from pipeline.runtime import progress
from pipeline.runtime.hardware import GIB
from pipeline.runtime.resources import WHOLE_GPU, ResourcePool, ResourceRequest
from pipeline.runtime.store import Store, Stored
from pipeline.runtime.subprocesses import Children
from pipeline.steps.target import ResolvedTarget, resolve_target

R = TypeVar("R", bound=BaseModel)
T = TypeVar("T")


def with_real_values(recipe: Recipe) -> Recipe:
    """The recipe with each `${NAME}` in `engine` and `engines` taken from the environment."""

    def filled(settings: EngineSettings | EngineEntry) -> Section:
        values = {
            "env": environment.for_serving(settings.env),
            "flags": environment.flags_for_serving(settings.flags),
        }
        return settings.model_copy(update=values)

    engines = tuple(map(filled, recipe.engines))
    return recipe.model_copy(update={"engine": filled(recipe.engine), "engines": engines})


class Run:
    def __init__(self, recipe: Recipe, out: Path, name: str) -> None:
        self.recipe, self.out = recipe, out.absolute()
        self.folder, self.store = self.out / "runs" / name, Store(self.out / "store")
        self.logs = self.folder / "logs"
        self.target: ResolvedTarget = resolve_target(recipe.target)
        self.resources = ResourcePool(self.target.machine.device, self.target.max_bytes)
        self.children = Children()
        # transformers loads its modules lazily, and not safely from two threads.
        self.in_process = threading.Lock()
        self.report = RunReport(
            name=recipe.name,
            report=str(self.folder / "report.html"),
            target=self.target.device.name,
            workload=recipe.workload,
            quality=recipe.quality,
        )
        self._started, self._lock = time.monotonic(), threading.RLock()
        self.logs.mkdir(parents=True, exist_ok=True)

    def record(self, **facts: Any) -> None:
        with self._lock:
            self.report = self.report.model_copy(update=facts)

    def note(self, findings: Iterable[Finding], about: str = "") -> list[Finding]:
        """Keep the findings that the recipe doesn't ignore, and return them."""
        kept = [
            found.model_copy(update={"message": f"{about}: {found.message}"}) if about else found
            for found in findings
            if found.rule not in self.recipe.ignore
        ]
        with self._lock:
            self.record(
                findings=[
                    *self.report.findings,
                    *(f for f in kept if f not in self.report.findings),
                ]
            )
        return kept

    def require(self, findings: Iterable[Finding], what: str) -> None:
        if errors := errors_in(self.note(findings)):
            raise Rejected(f"{what}\n{describe(errors)}")

    def took(self, name: str, since: float, seconds: float, cached: bool = False) -> None:
        step = StepTime(name=name, start_s=since - self._started, seconds=seconds, cached=cached)
        with self._lock:
            self.record(steps=sorted([*self.report.steps, step], key=lambda one: one.start_s))

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            with progress.stage(name):
                yield
        finally:
            self.took(name, started, time.monotonic() - started)

    def step(
        self,
        name: str,
        inputs: Any,
        kind: type[R],
        make: Callable[[Path], R],
        request: ResourceRequest | None = None,
    ) -> Stored[R]:
        """Stored under the name's first word. It waits until the `request` is free."""

        def admitted(folder: Path) -> R:
            self.refuse_full_disk(request.disk if request else 0, name)
            try:
                with self.resources.take(request), self.timed(name):
                    return make(folder)
            except EnvironmentFailure as error:
                if not request or not self.resources.shares or "OutOfMemory" not in str(error):
                    raise
            progress.log.info("%s ran out of GPU memory, and runs again alone.", name)
            shutil.rmtree(folder)
            folder.mkdir()
            with self.resources.take(WHOLE_GPU), self.timed(name):
                return make(folder)

        with self.crashes_logged(name):
            stored = self.store.build(name.split()[0], inputs, kind, make, runner=admitted)
        with self._lock:  # several candidates may ask for one step, which is listed once
            if stored.cached and all(one.name != name for one in self.report.steps):
                progress.log.info("%s: cached", name)
                self.took(name, time.monotonic(), 0, cached=True)
        return stored

    def _log(self, name: str) -> Path:
        return self.logs / (re.sub(r"[^\w.]+", "-", name) + ".log")

    def crashes_logged(self, name: str) -> AbstractContextManager[None]:
        """An unexpected exception in this process fails as one in a child process does."""
        return crashes_logged(self._log(f"{name} crash"))

    def run_in_subprocess(self, name: str, function: Callable[..., T], *args: Any) -> T:
        return self.children.call(self._log(name), function, *args)

    def prewarm(self, name: str, module: str) -> None:
        """Imports take 10 s and more. With cores to spare, they are done ahead of the step."""
        if self.resources.has_spare_cores:
            self.children.start_ahead(self._log(name), ["transformers.modeling_utils", module])

    @property
    def compute(self) -> Compute:
        on_gpu = not self.target.machine.device.is_cpu
        return Compute(
            on_gpu,
            self.target.max_bytes,
            self.recipe.trust_remote_code,
            self.target.device.capability,
        )

    def compute_within(self, request: ResourceRequest) -> Compute:
        """Training fills the memory that it finds, so on a shared GPU it is held to its request."""
        if not self.resources.shares:
            return self.compute
        return replace(self.compute, max_bytes=request.gpu)

    def refuse_full_disk(self, needed: int, purpose: str) -> None:
        if needed > (free := shutil.disk_usage(self.out).free):
            raise EnvironmentFailure(
                f"{self.out} has {free / GIB:.2f} GiB free, and {purpose} needs about "
                f"{needed / GIB:.2f}. Make room, as with `tuneship gc`, or choose another --out."
            )

    def close(self) -> RunReport:
        self.children.stop()
        self.record(seconds=time.monotonic() - self._started)
        write_report(self.report)
        return self.report
