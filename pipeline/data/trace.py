"""Recorded requests, as lengths in tokens."""

from collections.abc import Iterable
from typing import Any

from pipeline.data.reading import Columns, read_rows
from pipeline.errors import BadInput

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


def read_trace(name: str) -> list[tuple[int, int]]:
    """A spreadsheet's totals are left out, as are requests that failed and so have no tokens."""
    lengths = []
    for place, row in read_rows(name, Columns(_has_lengths, EXPECTED)):
        if isinstance(row, dict) and not any(str(value).strip() for value in row.values()):
            continue
        if not isinstance(row, dict) or not _has_lengths(row):
            raise BadInput(f"{name}, {place}: expected {EXPECTED}.")
        cells = {_plain(key): str(value).strip() for key, value in row.items()}
        if SUMMARIES.intersection(map(_plain, cells.values())):
            continue
        pair = [next(cells[key] for key in keys if key in cells) for keys in (INPUTS, OUTPUTS)]
        counts = [cell.removesuffix(".0") for cell in pair]
        if not all(n.isdecimal() and len(n) < 9 and int(n) <= MAX_TOKENS for n in counts):
            raise BadInput(
                f"{name}, {place}: expected whole numbers of tokens up to {MAX_TOKENS}, and found "
                f"{pair[0]!r} and {pair[1]!r}."
            )
        if all(map(int, counts)):
            lengths.append((int(counts[0]), int(counts[1])))
    if not lengths:
        raise BadInput(f"{name} holds no requests.")
    return lengths
