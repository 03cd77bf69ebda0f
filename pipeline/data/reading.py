"""Reading the user's data as examples, with an account of whatever is left out."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pipeline.data.files import MAX_BYTES, Header, Located, read_rows
from pipeline.data.layouts import KNOWN, example_from, is_header, mapped_names
from pipeline.data.rows import Example
from pipeline.data.turns import is_filled, is_turn, lowercase_keys, messages_from
from pipeline.errors import BadInput
from pipeline.recipe import Columns
from pipeline.runtime import progress

QUICK_BYTES = 16 * 2**20
MAX_ROW_CHARACTERS = 2_000_000  # tokenizing takes about 100 bytes of memory a character
KEPT_ROWS = 50_000
CONVERSATION_IDS = ("conversation_id", "chat_id", "session_id", "thread_id", "dialogue_id")
EXPECTED = (
    "text, prompt and completion, or question and answer. Name yours in the recipe, as in "
    "`columns: {prompt: NAME, answer: NAME}` or `columns: {text: NAME}`"
)


@lru_cache(maxsize=32)
def _say_once(message: str) -> None:
    """A run reads its data twice: to refuse it early, and to use it."""
    progress.log.info("%s", message)


def _conversations(name: str, turns: Located) -> Located:
    """Rows that are each one turn, gathered by their conversation's id or else into exchanges."""
    groups: dict[Any, list[Any]] = defaultdict(list)
    starts: dict[Any, str] = {}
    exchange, answered = 0, False
    for where, row in turns:
        turn = lowercase_keys(row) if isinstance(row, dict) else {"content": row}
        if not any(map(is_filled, turn.values())):
            continue
        try:
            role = messages_from([turn], set())[-1]["role"]
        except ValueError as error:
            raise BadInput(f"{name}, {where}: {error}") from None
        exchange += answered and role in ("system", "user")
        answered = role == "assistant"
        key = next((str(turn.pop(key)) for key in CONVERSATION_IDS if key in turn), exchange)
        if key == exchange:
            _say_once(
                f"{name} has one turn a row and no conversation_id, so each question and its "
                "answer are read as a conversation."
            )
        groups[key].append(turn)
        starts.setdefault(key, where)
    return ((starts[key], {"messages": group}) for key, group in groups.items())


def _refuse_long_row(example: Example) -> None:
    if (length := example.characters) > MAX_ROW_CHARACTERS:
        raise ValueError(
            f"the row has {length:,} characters, and the limit is {MAX_ROW_CHARACTERS:,}. "
            "Split it, or remove it."
        )


def _examples(name: str, columns: Columns) -> Iterator[Example]:
    mapped = mapped_names(columns)
    expected = " and ".join(mapped) + ", which `columns` names" if mapped else EXPECTED
    rows = read_rows(name, Header(partial(is_header, columns=columns), expected, {*KNOWN, *mapped}))
    first = [*islice(rows, 1)]
    rows = chain(first, rows)
    if first and is_turn(first[0][1]) and not mapped:
        rows = _conversations(name, rows)
    count, left_out = 0, set[str]()
    for where, row in rows:
        try:
            if example := example_from(row, columns, left_out):
                _refuse_long_row(example)
                count += 1
                yield example
        except ValueError as error:
            raise BadInput(f"{name}, {where}: {error}") from None
        except RecursionError:
            raise BadInput(f"{name}, {where}: nested too deeply.") from None
    if not count:
        raise BadInput(f"{name} holds no rows.")
    if left_out:
        _say_once(
            f"{name}: these columns are not sent to the model: {', '.join(sorted(left_out))}. "
            "`columns` in the recipe changes that."
        )
    if count > KEPT_ROWS:
        _say_once(f"{name} has {count} rows. A sample of {KEPT_ROWS} is used.")


def read_examples(name: str | Path, columns: Columns | None = None) -> list[Example]:
    """Every row is checked. Those kept are chosen and ordered by content, not by their position."""
    examples = _examples(str(name), columns or Columns())
    return heapq.nsmallest(KEPT_ROWS, examples, key=lambda example: example.digest)


def refuse_bad_data(name: str, columns: Columns | None = None) -> None:
    """A file that takes long to read is left to the step that needs its rows."""
    path = Path(name)
    if not (path.is_file() and QUICK_BYTES < path.stat().st_size <= MAX_BYTES):
        read_examples(name, columns)
