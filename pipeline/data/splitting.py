"""Splitting rows into calibration and held-out rows, so that no request is on both sides."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from pipeline.data.rows import Example, text_of
from pipeline.errors import BadInput

# Turns from which chats go on in this many ways are a common opening, such as a greeting or
# few-shot examples, and not the start of one conversation.
OPENING_BRANCHES = 3


def _prompt_keys(example: Example, seed: int, turns: int | None = None) -> list[bytes]:
    """A hash of everything asked so far, at each user turn. Case and spacing don't count."""

    def key(texts: list[str]) -> bytes:
        plain = " ".join(" ".join(texts).casefold().split())
        return hashlib.sha256(f"{seed}:{plain}".encode(errors="replace")).digest()

    given = [example.fields[name] for name in ("tools", "documents") if name in example.fields]
    keys, texts = [], [example.text, *(json.dumps(one, sort_keys=True) for one in given)]
    for message in example.messages[:turns]:
        if message["role"] in ("system", "user"):
            texts.append(text_of(message))
        if message["role"] == "user":
            keys.append(key(texts))
            texts = [keys[-1].hex()]
    return keys or [key([*texts, *map(text_of, example.messages[:turns])])]


def _request_key(example: Example, seed: int) -> bytes:
    return _prompt_keys(example, seed, example.answer_index)[-1]


def by_content(examples: Iterable[Example]) -> list[Example]:
    """Each distinct row once, in the order of the rows' hashes."""
    distinct = {example.digest: example for example in examples}
    return [distinct[digest] for digest in sorted(distinct)]


def split(
    examples: Iterable[Example], held_out: int, seed: int
) -> tuple[list[Example], list[Example]]:
    """The rows to calibrate on, and the held-out rows.

    Rows that repeat a prompt or continue one conversation form a group, which stays on one side.
    The groups with the lowest hashes each give one held-out row, so new rows displace few old ones.
    """
    keyed = [(example, _prompt_keys(example, seed)) for example in by_content(examples)]
    branches = defaultdict(set)
    for _, keys in keyed:
        for key, following in pairwise(keys):
            branches[key].add(following)

    def opening_length(keys: list[bytes]) -> int:
        forks = (at for at, key in enumerate(keys, 1) if len(branches[key]) >= OPENING_BRANCHES)
        return max(forks, default=0)

    openings = {key for _, keys in keyed for key in keys[: opening_length(keys)]}
    groups = defaultdict(list)
    for example, keys in keyed:
        groups[next((key for key in keys if key not in openings), keys[-1])].append(example)
    # Calibration rows answer a common opening, so a request that stops within one is not held out.
    choices = {
        key: row
        for key in sorted(groups)
        if (row := next((r for r in groups[key] if _request_key(r, seed) not in openings), None))
    }
    if len(groups) < 2 or not choices:
        raise BadInput(
            "The data has one distinct prompt, and two are needed to hold any out. "
            "In a text file, put an empty line between documents."
        )
    held = dict([*choices.items()][: min(held_out, max(1, len(groups) // 3))])
    rest = [row for key in sorted(groups) if key not in held for row in groups[key]]
    return rest, list(held.values())


def without_overlap(own: Sequence[Example], held: Sequence[Example]) -> tuple[list[Example], int]:
    """The rows of `own` that hold none of the held-out prompts, and how many of those they hold."""
    asked = [_request_key(example, 0) for example in held]
    wanted, found, rest = set(asked), set[bytes](), []
    for example in by_content(own):
        found |= (shared := wanted.intersection(_prompt_keys(example, 0)))
        if not shared:
            rest.append(example)
    return rest, sum(key in found for key in asked)


def divide(
    own: Sequence[Example], evaluation_rows: Sequence[Example] | None, held_out: int, seed: int
) -> tuple[list[Example], list[Example], int]:
    """The rows that may be learned from, those that judge, and how many prompts both files hold."""
    if not evaluation_rows:
        return *split(own, held_out, seed), 0
    held = by_content(evaluation_rows)[:held_out]
    rest, overlap = without_overlap(own, held)
    return rest, held, overlap
