"""Markdown in which users' text stays text."""

import re
from collections.abc import Mapping, Sequence

from pipeline.redaction import redact


def plain(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#!~$]", r"\\\g<0>", " ".join(redact(text).split()))


def table(rows: Sequence[Mapping[str, str]]) -> str:
    if not rows:
        return ""
    lines = [
        [*map(plain, rows[0])],
        ["---"] * len(rows[0]),
        *([*map(plain, row.values())] for row in rows),
    ]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
