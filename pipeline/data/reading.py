"""From a file or a hub data set to rows, each with the place that it came from."""

import csv
import hashlib
import heapq
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from pipeline.data.rows import Example, example_from, is_header
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.runtime import progress
from pipeline.runtime.files import open_text

MAX_BYTES = 2 * 2**30
QUICK_BYTES = 16 * 2**20
MAX_ROW_CHARACTERS = 2_000_000  # tokenizing takes about 100 bytes of memory a character
KEPT_ROWS = 50_000
MAX_HUB_ROWS = 20_000
HEADER_WITHIN = 20
SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt", ".md")
HUB_DATA = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[\w.-]*))?(:(?P<split>\w+))?")

Located = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class Columns:
    """The columns that a caller understands."""

    known: Callable[[Iterable[Any]], bool]
    examples: str


TEXT_COLUMNS = Columns(is_header, "text, prompt and completion, or question and answer")


def _json_values(path: Path, text: str, line: int) -> Located:
    """Values follow each other, whatever space lies between. The text starts at `line`."""
    decoder, space, position, first = json.JSONDecoder(), re.compile(r"\s*"), 0, line
    while (start := space.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = line if path.suffix.lower() != ".json" else first + error.lineno - 1
            raise BadInput(f"{path}, line {where}: not valid JSON ({error.msg}).") from None
        except RecursionError:
            raise BadInput(f"{path}, line {line}: nested too deeply.") from None
        yield f"line {line}", value
        line += text.count("\n", start, position)


def _json_lines(path: Path) -> Located:
    """A line at a time, until one is not a whole value."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            try:
                if not line.isspace():
                    yield f"line {number}", json.loads(line)
            except (json.JSONDecodeError, RecursionError):
                yield from _json_values(path, line + file.read(), number)


def _json(path: Path, columns: Columns) -> Located:
    """JSON Lines, or one document that holds the rows."""
    values = _json_lines(path)
    if len(first := [*islice(values, 2)]) == 1:
        only = first[0][1]
        if isinstance(only, dict) and not columns.known(only):
            lists = [value for value in only.values() if isinstance(value, list)]
            only = lists[0] if len(lists) == 1 else only
        if isinstance(only, list):
            return _numbered(only)
    return chain(first, values)


def _numbered(rows: Iterable[Any]) -> Located:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _table(path: Path, columns: Columns) -> Located:
    """The separator is the one under which an early line names columns that we know."""
    csv.field_size_limit(MAX_BYTES - 1)
    with open_text(path) as file:
        for separator in ",;\t|":
            file.seek(0)
            reader = csv.reader(file, delimiter=separator, strict=True)
            with suppress(csv.Error):
                if header := next(filter(columns.known, islice(reader, HEADER_WITHIN)), None):
                    break
        else:
            raise BadInput(
                f"{path}: none of its first {HEADER_WITHIN} lines names columns that tuneship "
                f"knows, such as {columns.examples}."
            )
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    counts = f"{len(cells)} cells under {len(header)} columns"
                    raise csv.Error(f"{counts}; quote the text")
                if cells != header:
                    yield f"line {reader.line_num}", dict(zip(header, cells, strict=False))
        except csv.Error as error:
            raise BadInput(f"{path}, line {reader.line_num}: {error}.") from None


def _parquet(path: Path, _: Columns) -> Located:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(1024)
            yield from _numbered(row for batch in batches for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise BadInput(f"{path} is not a readable Parquet file: {error}") from None


def _text(path: Path, _: Columns) -> Located:
    """Paragraphs between empty lines; where there are none, lines."""
    with open_text(path) as file:

        def paragraphs() -> Iterator[Iterator[str]]:
            file.seek(0)
            return (lines for empty, lines in groupby(file, str.isspace) if not empty)

        several = len([*islice(paragraphs(), 2)]) > 1
        rows = map("".join, paragraphs()) if several else chain.from_iterable(paragraphs())
        yield from _numbered(rows)


def _hub(name: str) -> Located:
    if name.lower().endswith(SUFFIXES) or not (hub := HUB_DATA.fullmatch(name)):
        raise BadInput(f"There is no data file {name}.")
    import datasets

    try:
        split = hub["split"] or "train"
        rows = datasets.load_dataset(
            hub["repo"], hub["subset"] or None, split=split, streaming=True
        )
        return _numbered(list(islice(rows, MAX_HUB_ROWS)))
    except (FileNotFoundError, ValueError) as error:
        raise BadInput(f"{name} is neither a file nor a readable hub data set: {error}") from None
    except OSError as error:
        raise EnvironmentFailure(f"The hub did not deliver the data set {name}: {error}") from None


def read_rows(name: str, columns: Columns) -> Located:
    path = Path(name)
    if path.is_dir():
        raise BadInput(f"{path} is a folder. Name one data file in it.")
    if not path.exists():
        return _hub(name)
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path} is larger than 2 GiB. A few thousand of its rows are enough.")
    readers = dict(
        zip(SUFFIXES, [_json] * 3 + [_parquet] + [_table] * 2 + [_text] * 2, strict=True)
    )
    if path.suffix.lower() not in readers:
        raise BadInput(f"{path}: expected one of {', '.join(SUFFIXES)}.")
    return readers[path.suffix.lower()](path, columns)


def _refuse_long_row(example: Example) -> None:
    if (length := example.characters) > MAX_ROW_CHARACTERS:
        raise ValueError(
            f"the row has {length:,} characters, and the limit is {MAX_ROW_CHARACTERS:,}. "
            "Split it, or remove it."
        )


def _examples(name: str) -> Iterator[Example]:
    count = 0
    for place, row in read_rows(name, TEXT_COLUMNS):
        try:
            if example := example_from(row):
                _refuse_long_row(example)
                count += 1
                yield example
        except ValueError as error:
            raise BadInput(f"{name}, {place}: {error}") from None
    if not count:
        raise BadInput(f"{name} holds no rows.")
    if count > KEPT_ROWS:
        progress.log.info("%s has %d rows. A sample of %d is used.", name, count, KEPT_ROWS)


def read_examples(name: str | Path) -> list[Example]:
    """Every row is checked. Those kept are chosen and ordered by content, not by their place."""
    return heapq.nsmallest(
        KEPT_ROWS, _examples(str(name)), key=lambda one: hashlib.sha256(repr(one).encode()).digest()
    )


def refuse_bad_data(name: str) -> None:
    """A file that takes long to read is left to the step that needs its rows."""
    path = Path(name)
    if not (path.is_file() and QUICK_BYTES < path.stat().st_size <= MAX_BYTES):
        read_examples(name)
