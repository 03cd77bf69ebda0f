"""A scorer that the user wrote, named as `file.py:function` or `module:function`."""

import hashlib
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.data.corpus import Row
from pipeline.data.reply import Reply
from pipeline.errors import BadInput, summary_of

OPTIONAL_ARGUMENTS = ("request", "tool_calls", "expected_tool_calls")


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


@cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    """Unlike an import, this sees an edit, and writes no bytecode beside the user's file."""
    module = ModuleType(f"tuneship_scorer_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    with _importing_from(path.parent):
        exec(compile(source, path, "exec"), module.__dict__)
    return module


def _module(location: str) -> ModuleType:
    path = Path(location).expanduser().resolve()
    if location.endswith(".py") and not path.is_file():
        raise BadInput(f"The scorer's file {location} does not exist.")
    try:
        if location.endswith(".py"):
            return _run_file(path, path.read_bytes())
        with _importing_from(Path.cwd()):
            return importlib.import_module(location)
    except (Exception, SystemExit) as error:
        raise BadInput(
            f"The scorer's module {location} does not load: {summary_of(error)}"
        ) from None


@dataclass(frozen=True)
class UserScorer:
    name: str  # has no folder, and ends in a digest of the source
    function: Callable[..., Any]
    optional_arguments: tuple[str, ...]

    def __call__(self, answer: Reply, expected: Reply, row: Row) -> float:
        offered = {
            "request": row.model_dump(include={"request"})["request"],  # a copy
            "tool_calls": [call.model_dump() for call in answer.tool_calls],
            "expected_tool_calls": [call.model_dump() for call in expected.tool_calls],
        }
        where = f"the row that expects {expected.content[:60]!r}, answered {answer.content[:60]!r}"
        try:
            asked = {name: offered[name] for name in self.optional_arguments}
            score = self.function(answer.content, expected.content, **asked)
        except (Exception, SystemExit) as error:
            raise BadInput(
                f"The scorer {self.name} failed on {where}: {summary_of(error)}. "
                "It must return 0 for an answer that it can't read."
            ) from None
        try:
            if 0 <= score <= 1:
                return float(score)
        except (TypeError, ValueError):
            pass
        raise BadInput(
            f"The scorer {self.name} returned {score!r:.60} for {where}. "
            "It must return a number from 0 to 1, or True or False."
        )


def load_user_scorer(spec: str) -> UserScorer:
    location, _, name = spec.rpartition(":")
    module = _module(location)
    if not callable(function := getattr(module, name, None)):
        raise BadInput(f"{location} has no function {name!r} to score with.")
    try:
        signature = inspect.signature(function)
        optional = tuple(one for one in OPTIONAL_ARGUMENTS if one in signature.parameters)
        signature.bind("", "", **dict.fromkeys(optional))
    except (TypeError, ValueError) as error:
        raise BadInput(
            f"The scorer {spec} can't be called as {name}(answer, expected): {error}. "
            f"Its only other arguments may be {', '.join(OPTIONAL_ARGUMENTS)}."
        ) from None
    file = getattr(module, "__file__", None)
    source = Path(file).read_bytes().replace(b"\r\n", b"\n") if file else b""
    digest = hashlib.sha256(source).hexdigest()[:12]
    return UserScorer(f"{Path(location).name}:{name}@{digest}", function, optional)
