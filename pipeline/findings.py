"""What a step has to tell the user about a model."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from pipeline.errors import BadInput
from pipeline.record import Record
from pipeline.redaction import redact

Severity = Literal["error", "warning", "info"]


class Finding(Record):
    rule: str
    severity: Severity
    message: str
    fix: str
    values: dict[str, Any] = {}
    fixable: bool = False


@dataclass(frozen=True)
class Rule:
    name: str
    severity: Severity
    reason: str
    fix: str
    fixable: bool = False

    def found(self, message: str, **values: Any) -> Finding:
        return Finding(
            rule=self.name,
            severity=self.severity,
            message=redact(message),
            fix=self.fix,
            values=values,
        )


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def describe(findings: Iterable[Finding]) -> str:
    return "\n".join(f"{found.rule}: {found.message} {found.fix}" for found in findings)


def some(names: Iterable[object], shown: int = 3) -> str:
    """List the first few names, and count the rest."""
    listed = [str(name) for name in names]
    rest = len(listed) - shown
    return ", ".join(listed[:shown]) + (f" and {rest} more" if rest > 0 else "")


def refuse_unknown_rules(names: Iterable[str], rules: Iterable[Rule]) -> None:
    known = [rule.name for rule in rules]
    if unknown := next((name for name in names if name not in known), None):
        hint = "".join(
            f" Did you mean {name}?" for name in difflib.get_close_matches(unknown, known, 1)
        )
        raise BadInput(
            f"There is no rule {unknown!r} to ignore.{hint} `tuneship rules` lists them."
        )
