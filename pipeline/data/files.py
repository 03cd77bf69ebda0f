"""From a file or a hub data set to rows, each with its line or number."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, TextIO

from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.runtime import progress
from pipeline.runtime.files import open_text

MAX_BYTES = 2 * 2**30
MAX_HUB_ROWS = 20_000
HEADER_WITHIN = 20
PARAGRAPH_LINES = 20
SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt", ".md")
HUB_DATA = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[\w.-]*))?(:(?P<split>\w+))?")

Located = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class Header:
    """How to recognize the columns that a caller understands."""

    known: Callable[[Iterable[Any]], bool]  # whether these names are enough to read a row
    examples: str  # ends the message about a table that has no such header
    names: Collection[str] = ()  # every column that would be read, in lower case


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


def _rows_in(path: Path, document: Any, expected: Header) -> Any:
    """The list of rows in a JSON document, as pandas, `datasets` or an API wrote it."""
    if not isinstance(document, dict) or not document:
        return document
    values = list(document.values())
    if expected.known(document):
        if all(isinstance(one, dict) and one and all(map(str.isdigit, one)) for one in values):
            return [{name: one.get(at) for name, one in document.items()} for at in values[0]]
        is_column = (isinstance(one, list) and dict not in map(type, one) for one in values)
        if all(is_column) and len({*map(len, values)}) == 1:
            return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
        return document
    lists = {name: one for name, one in document.items() if isinstance(one, list)}
    if lists.keys() >= {"columns", "data"} and all(isinstance(r, list) for r in lists["data"]):
        return [dict(zip(map(str, lists["columns"]), row, strict=False)) for row in lists["data"]]
    if len(lists) == 1:
        return next(iter(lists.values()))

    def are_rows(rows: list[Any]) -> bool:
        return bool(rows) and all(isinstance(row, dict) and expected.known(row) for row in rows)

    if splits := [name for name, rows in lists.items() if are_rows(rows)]:
        progress.log.info("%s: the rows under %s are all read.", path, " and ".join(splits))
        return [row for name in splits for row in lists[name]]
    return values if len(values) > 1 and are_rows(values) else document


def _json(path: Path, expected: Header) -> Located:
    """JSON Lines, or one document that holds the rows."""
    values = _json_lines(path)
    first = [*islice(values, 2)]
    if len(first) == 1 and isinstance(rows := _rows_in(path, first[0][1], expected), list):
        return _numbered(rows)
    return chain(first, values)


def _numbered(rows: Iterable[Any]) -> Located:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _find_header(path: Path, file: TextIO, expected: Header) -> tuple[str, int, list[str]]:
    """The separator, the header's index and its names: the first line to name known columns."""
    found, top = [], list[str]()
    for separator in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
        file.seek(0)
        above: list[list[str]] = []
        with suppress(csv.Error):
            for cells in islice(csv.reader(file, delimiter=separator), HEADER_WITHIN):
                names = [cell.strip().lower() for cell in cells]
                # One familiar word, under a full line of the same width, is a value.
                is_value = sum(name in expected.names for name in names) == 1 and any(
                    len(line) == len(cells) > 1 and all(line) for line in above
                )
                if expected.known(cells) and not is_value:
                    found.append((separator, len(above), cells))
                    break
                top = max(top, cells, key=len) if not above else top
                above.append(cells)
    if not found:
        file.seek(0)
        if all(map(str.isspace, file)):
            raise BadInput(f"{path} holds no rows.")
        raise BadInput(
            f"{path}: its first line has {', '.join(top)[:200]!r}, and no header in its first "
            f"{HEADER_WITHIN} lines names columns that tuneship knows, such as {expected.examples}."
        )
    return min(found, key=lambda one: (one[1], -len(one[2])))


def _has_literal_quotes(file: TextIO, start: int, width: int) -> bool:
    """Whether a TSV file has a whole row on each line, which reading its quotes would break."""
    file.seek(0)
    if width < 2 or any(
        line.count("\t") != width - 1 for line in islice(file, start, None) if line.strip()
    ):
        return False
    file.seek(0)
    try:
        rows = csv.reader(file, delimiter="\t", strict=True)
        return any("\n" in cell for cells in rows for cell in cells)
    except csv.Error:
        return True


def _table(path: Path, expected: Header) -> Located:
    csv.field_size_limit(MAX_BYTES - 1)
    with open_text(path) as file:
        separator, start, header = _find_header(path, file, expected)
        names = [name.strip().lower() for name in header]
        if twice := [name for name in names if name in expected.names and names.count(name) > 1]:
            raise BadInput(f"{path} has two columns named {twice[0]}. Rename one of them.")
        literal = separator == "\t" and _has_literal_quotes(file, start, len(header))
        file.seek(0)
        reader = csv.reader(
            file, delimiter=separator, quotechar=None if literal else '"', strict=True
        )
        try:
            for cells in islice(reader, start + 1, None):
                if any(cell.strip() for cell in cells[len(header) :]):
                    counts = f"{len(cells)} cells under {len(header)} columns"
                    raise csv.Error(f"{counts}; quote the text")
                if cells == ["```"]:  # the end of a table that was copied from Markdown
                    continue
                # A footer or a broken line would otherwise be read as a prompt with no answer.
                if len(cells) == 1 and cells[0].strip() and {*names[1:]} & {*expected.names}:
                    raise csv.Error(f"1 cell under {len(header)} columns; quote the text")
                if cells != header:
                    # Spaces around one line are padding. Around several, they may be indentation.
                    texts = [cell if "\n" in cell.strip() else cell.strip() for cell in cells]
                    texts += [""] * (len(header) - len(cells))
                    yield f"line {reader.line_num}", dict(zip(header, texts, strict=False))
        except csv.Error as error:
            raise BadInput(f"{path}, line {reader.line_num}: {error}.") from None


def _parquet(path: Path, _: Header) -> Located:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(1024)
            yield from _numbered(row for batch in batches for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise BadInput(f"{path} is not a readable Parquet file: {error}") from None


def _text(path: Path, _: Header) -> Located:
    """Paragraphs between empty lines; lines, where empty ones are too few to be separators."""
    with open_text(path) as file:

        def paragraphs() -> Iterator[Iterator[str]]:
            file.seek(0)
            return (lines for empty, lines in groupby(file, str.isspace) if not empty)

        count = sum(1 for _ in paragraphs())
        lines = sum(1 for _ in chain.from_iterable(paragraphs()))
        several = count > 1 and lines <= count * max(count, PARAGRAPH_LINES)
        if count > 1 and not several:
            progress.log.info("%s has few empty lines, so each of its lines is a row.", path)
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


def read_rows(name: str, expected: Header) -> Located:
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
    return readers[path.suffix.lower()](path, expected)
