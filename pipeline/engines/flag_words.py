"""Flags as the words of a command that Python's argparse reads, and back."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.errors import BadInput


def to_words(flags: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in flags.items():
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        else:
            words.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return words


def from_words(words: Sequence[str], title: str, example: str) -> dict[str, Any]:
    """The reverse of `to_words`. An error quotes no value, because it may be a secret."""
    given: dict[str, list[str]] = {}
    values = None
    for word in words:
        if match := re.fullmatch(r"--([a-z][\w-]*)(\.[\w.-]+)?(?:=(.*))?", word, re.S):
            name = match[1].replace("_", "-") + (match[2] or "")
            values = given[name] = [] if match[3] is None else [match[3]]
        elif values is None or re.match(r"--?[A-Za-z]", word):
            raise BadInput(
                f"After --, write each of {title}'s flags by its long name, as in `-- {example}`."
            )
        else:
            values.append(word)
    return {
        name: (values[0] if len(values) == 1 else values) if values else True
        for name, values in given.items()
    }


def flag_word(name: str) -> str:
    """The flag as it is typed. A name of one letter has one dash."""
    return f"-{name}" if len(name) == 1 else f"--{name}"
