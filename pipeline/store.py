"""Step outputs, kept under a key made from the content of their inputs."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, TypeVar

from filelock import FileLock
from pydantic import BaseModel

from pipeline.record import VERSION
from pipeline.files import digest_file, digest_of, files_in, new_folder, write_text

R = TypeVar("R", bound=BaseModel)

LIBRARIES = ("tuneship", "torch", "transformers", "peft", "llmcompressor", "compressed-tensors")
RESULT = "result.json"


@cache
def library_versions() -> dict[str, str]:
    return {name: VERSION if name == "tuneship" else version(name) for name in LIBRARIES}


@cache
def _code_digest() -> str:
    """Between releases the version stands still while the steps change."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return digest_of([digest_file(path).sha256 for path in sources])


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
                return found
            for left_over in [folder, *folder.parent.glob(f".{key}.partial-*")]:
                shutil.rmtree(left_over, ignore_errors=True)
            with new_folder(folder) as draft:
                result = make(draft)
                write_text(draft / RESULT, result.model_dump_json(indent=2))
                for path in files_in(draft):
                    path.chmod(0o444)  # entries share files by hard link; containers read them
        return Stored(key, folder, result, False)
