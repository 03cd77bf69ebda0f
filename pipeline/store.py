"""Step outputs, kept under a key made from the content of their inputs."""

import fcntl
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, TypeVar

from filelock import FileLock
from pydantic import BaseModel

from pipeline.errors import EnvironmentFailure
from pipeline.files import digest_file, digest_of, files_in, new_folder, write_text
from pipeline.record import VERSION, Record

R = TypeVar("R", bound=BaseModel)

LIBRARIES = ("tuneship", "torch", "transformers", "peft", "llmcompressor", "compressed-tensors")
RESULT = "result.json"
ENTRY = re.compile(r"[0-9a-f]{24}|\.[0-9a-f]{24}\.partial-\w+")


@cache
def library_versions() -> dict[str, str]:
    """Without the build, such as +cpu, so that a store can move to the machine with the GPU."""
    return {
        name: VERSION if name == "tuneship" else version(name).partition("+")[0]
        for name in LIBRARIES
    }


@cache
def _code_digest() -> str:
    """Between releases the version stands still while the steps change."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return digest_of([digest_file(path).sha256 for path in sources])


class Collected(Record):
    entries: int
    freed_bytes: int


@dataclass(frozen=True)
class Stored(Generic[R]):
    key: str
    folder: Path
    result: R
    cached: bool


@dataclass(frozen=True)
class Store:
    root: Path

    def key(self, step: str, inputs: Any) -> str:
        return digest_of([step, inputs, library_versions(), _code_digest()])[:24]

    def find(self, step: str, inputs: Any, kind: type[R]) -> Stored[R] | None:
        key = self.key(step, inputs)
        folder = self.root / step / key
        if not (folder / RESULT).is_file():
            return None
        return Stored(key, folder, kind.model_validate_json((folder / RESULT).read_bytes()), True)

    def build(self, step: str, inputs: Any, kind: type[R], make: Callable[[Path], R]) -> Stored[R]:
        """Return the stored output, or call `make` on an empty folder and keep what it leaves."""
        key = self.key(step, inputs)
        folder = self.root / step / key
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{key}.lock")):
            if found := self.find(step, inputs, kind):
                folder.touch()
                return found
            for left_over in [folder, *folder.parent.glob(f".{key}.partial-*")]:
                shutil.rmtree(left_over, ignore_errors=True)
            with new_folder(folder) as draft:
                result = make(draft)
                write_text(draft / RESULT, result.model_dump_json(indent=2))
                for path in files_in(draft):
                    path.chmod(0o444)  # entries share files by hard link; containers read them
        return Stored(key, folder, result, False)

    @contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        self.root.mkdir(parents=True, exist_ok=True)
        with (self.root / ".lock").open("a") as lock:
            fcntl.flock(lock, mode)
            yield

    def in_use(self) -> AbstractContextManager[None]:
        """Runs share the store with each other, and never with `collect`."""
        return self._locked(fcntl.LOCK_SH)

    def collect(self, unused_days: float) -> Collected:
        """Remove unfinished entries, and those that no run has used for that long."""
        removed, freed, oldest = 0, 0, time.time() - unused_days * 86400
        try:
            with self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
                for entry in filter(lambda path: ENTRY.fullmatch(path.name), self.root.glob("*/*")):
                    if (
                        not (entry / RESULT).is_file()
                        or entry.name[0] == "."
                        or entry.stat().st_mtime <= oldest
                    ):
                        sizes = (path.stat() for path in files_in(entry))
                        freed += sum(size.st_size for size in sizes if size.st_nlink == 1)
                        (entry / RESULT).unlink(
                            missing_ok=True
                        )  # first, so that half is never taken for whole
                        shutil.rmtree(entry)
                        removed += 1
        except BlockingIOError:
            raise EnvironmentFailure(
                f"A run is using {self.root}. Try again when it has ended."
            ) from None
        return Collected(entries=removed, freed_bytes=freed)
