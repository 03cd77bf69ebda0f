"""A rule is a function that yields problems, each perhaps with the repair for it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.checkpoint.config import Config, set_everywhere
from pipeline.checkpoint.folder import CONFIG, Checkpoint
from pipeline.checks.check_context import CheckContext
from pipeline.findings import Finding, Rule, Severity
from pipeline.runtime.files import write_json

# Changes the folder's files by replacing them: they may be hard links to the user's.
Repair = Callable[[Path], None]


@dataclass(frozen=True)
class Problem:
    message: str
    values: dict[str, Any] = field(default_factory=dict)
    repair: Repair | None = None
    severity: Severity | None = None  # where this case is milder than the rule
    fix: str | None = None  # where the rule's own fix would not help in this case


Problems = Iterator[Problem]


@dataclass(frozen=True)
class Check:
    rule: Rule
    look: Callable[[CheckContext], Problems]

    def finding(self, problem: Problem) -> Finding:
        found = self.rule.found(problem.message, **problem.values)
        severity = problem.severity or self.rule.severity
        fix = problem.fix or self.rule.fix
        return found.model_copy(
            update={"severity": severity, "fix": fix, "fixable": bool(problem.repair)}
        )


def rule(
    name: str, severity: Severity, reason: str, fix: str, *, fixable: bool = False
) -> Callable[[Callable[[CheckContext], Problems]], Check]:
    return lambda look: Check(Rule(name, severity, reason, fix, fixable), look)


def setting(file: str, **values: Any) -> Repair:
    return lambda folder: write_json(folder / file, Checkpoint(folder).json(file) | values)


def configuring(values: dict[str, Any], without: Iterable[str] = ()) -> Repair:
    """Edit the language model's part of config.json."""

    def repair(folder: Path) -> None:
        raw = Checkpoint(folder).json(CONFIG)
        for key in set(without) - set(values):
            Config(raw).text.pop(key, None)
        for key, value in values.items():
            set_everywhere(raw, key, value)
        write_json(folder / CONFIG, raw)

    return repair


def restoring(base: Config, keys: Iterable[str]) -> Repair:
    keys = list(keys)
    return configuring({key: base.text[key] for key in keys if key in base.text}, keys)


def copying(files: Iterable[Path]) -> Repair:
    def repair(folder: Path) -> None:
        for path in files:
            (folder / path.name).unlink(missing_ok=True)
            (folder / path.name).write_bytes(path.read_bytes())

    return repair
