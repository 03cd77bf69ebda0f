"""From a file or a hub data set to rows, each with the place that it came from."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from pipeline.data.rows import Example, example_from, is_header
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.files import read_text

MAX_BYTES = 2 * 2**30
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


def _json(path: Path, columns: Columns) -> Located:
    """One decoder for JSON and JSON Lines: values follow each other, whatever lies between."""
    text, decoder, space = read_text(path), json.JSONDecoder(), re.compile(r"\s*")
    documents, position, line = [], 0, 1
    while (start := space.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            document, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = line if path.suffix.lower() != ".json" else error.lineno
            raise BadInput(f"{path}, line {where}: not valid JSON ({error.msg}).") from None
        except RecursionError:
            raise BadInput(f"{path}, line {line}: nested too deeply.") from None
        documents.append((f"line {line}", document))
        line += text.count("\n", start, position)
    if len(documents) == 1:
        only = documents[0][1]
        if isinstance(only, dict) and not columns.known(only):
            lists = [value for value in only.values() if isinstance(value, list)]
            only = lists[0] if len(lists) == 1 else only
        if isinstance(only, list):
            return _numbered(only)
    return iter(documents)


def _numbered(rows: Iterable[Any]) -> Located:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _table(path: Path, columns: Columns) -> Located:
    """The separator is the one under which an early line names columns that we know."""
    text = read_text(path)
    csv.field_size_limit(MAX_BYTES - 1)
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True)
        try:
            header = next(filter(columns.known, islice(reader, HEADER_WITHIN)), None)
        except csv.Error:
            continue
        if header:
            break
    else:
        raise BadInput(
            f"{path}: none of its first {HEADER_WITHIN} lines names columns that tuneship knows, "
            f"such as {columns.examples}."
        )
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells under {len(header)} columns; quote the text")
            if cells != header:
                yield f"line {reader.line_num}", dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise BadInput(f"{path}, line {reader.line_num}: {error}.") from None


def _parquet(path: Path, _: Columns) -> Located:
    import pyarrow.parquet

    try:
        return _numbered(pyarrow.parquet.read_table(path).to_pylist())
    except pyarrow.ArrowException as error:
        raise BadInput(f"{path} is not a Parquet file: {error}") from None


def _text(path: Path, _: Columns) -> Located:
    """Paragraphs between empty lines; where there are none, lines."""
    text = read_text(path).strip()
    paragraphs = re.split(r"\n\s*\n", text)
    return _numbered(paragraphs if len(paragraphs) > 1 else text.split("\n"))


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


def read_examples(name: str | Path) -> list[Example]:
    examples = []
    for place, row in read_rows(str(name), TEXT_COLUMNS):
        try:
            if example := example_from(row):
                examples.append(example)
        except ValueError as error:
            raise BadInput(f"{name}, {place}: {error}") from None
    if not examples:
        raise BadInput(f"{name} holds no rows.")
    return examples
