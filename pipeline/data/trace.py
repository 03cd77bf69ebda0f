"""Recorded requests, as lengths in tokens."""

import re
from collections.abc import Iterable
from typing import Any

from pipeline.data.files import Header, read_rows
from pipeline.errors import BadInput
from pipeline.runtime import progress

# As Mooncake's, Azure's and BurstGPT's traces and OpenAI's usage records name them.
INPUTS = ("inputlength", "inputtokens", "prompttokens", "contexttokens", "requesttokens")
OUTPUTS = ("outputlength", "outputtokens", "completiontokens", "generatedtokens", "responsetokens")
SUMMARIES = {"total", "totals", "grandtotal", "subtotal", "sum", "average", "mean"}
EXPECTED = "input_length and output_length"
MAX_TOKENS = 2**21


def _plain(name: Any) -> str:
    return "".join(filter(str.isalnum, str(name).lower()))


def _has_lengths(names: Iterable[Any]) -> bool:
    plain = set(map(_plain, names))
    return bool(plain.intersection(INPUTS) and plain.intersection(OUTPUTS))


def _count(cell: str) -> int | None:
    try:
        number = float(cell)
    except ValueError:
        return None
    # 1.200 is twelve hundred in half the world, and no whole number in the rest.
    whole = number.is_integer() and not re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell)
    return int(number) if whole and 0 <= number <= MAX_TOKENS else None


def read_trace(name: str) -> list[tuple[int, int]]:
    """A spreadsheet's totals are left out, as are requests that failed and so have no tokens."""
    lengths = []
    for where, row in read_rows(name, Header(_has_lengths, EXPECTED)):
        if isinstance(row, dict) and not any(str(value).strip() for value in row.values()):
            continue
        if not isinstance(row, dict) or not _has_lengths(row):
            raise BadInput(f"{name}, {where}: expected {EXPECTED}.")
        cells = {_plain(key): str(value).strip() for key, value in row.items()}
        pair = [next(cells[key] for key in keys if key in cells) for keys in (INPUTS, OUTPUTS)]
        if _plain(label := next(filter(None, cells.values()), "")) in SUMMARIES:
            progress.log.info("%s, %s: left out, as it is labelled %r.", name, where, label)
            continue
        inputs, outputs = map(_count, pair)
        if inputs is None or outputs is None:
            raise BadInput(
                f"{name}, {where}: expected whole numbers of tokens up to {MAX_TOKENS}, and found "
                f"{pair[0]!r} and {pair[1]!r}."
            )
        if inputs and outputs:
            lengths.append((inputs, outputs))
    if not lengths:
        raise BadInput(f"{name} holds no requests.")
    return lengths
