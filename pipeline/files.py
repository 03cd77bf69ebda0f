"""Reading, hashing and atomically writing files."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from pipeline.errors import BadInput
from pipeline.record import Record


class FileDigest(Record):
    sha256: str
    size: int


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            line = next(at for at, text in enumerate(file, 1) if re.search("[\udc80-\udcff]", text))
        raise BadInput(f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise BadInput(f"Can't read {path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply to be a configuration file.") from None
    if not isinstance(document, dict):
        raise BadInput(f"{path} holds a {type(document).__name__}; expected a JSON object.")
    return document


def json_text(document: Any) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def write_text(path: Path, text: str) -> None:
    """Replace the file in one step. A hard link to its old content keeps that content."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def write_json(path: Path, document: Any) -> None:
    write_text(path, json_text(document))


def digest_file(path: Path) -> FileDigest:
    """In large pieces: beside the merge's threads, each piece waits for the interpreter's lock."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(2**23):
            digest.update(piece)
        return FileDigest(sha256=digest.hexdigest(), size=file.tell())


def digest_files(root: Path, paths: Iterable[Path]) -> dict[str, FileDigest]:
    ordered = sorted(paths)
    names = [Path(os.path.relpath(path, root)).as_posix() for path in ordered]
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(digest_file, ordered), strict=True))


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def digest_of(value: Any) -> str:
    """Hash JSON-like content, whatever the order of its keys."""
    text = json.dumps(value, sort_keys=True, default=lambda item: item.model_dump(mode="json"))
    return hashlib.sha256(text.encode()).hexdigest()


def folder_digest(files: Mapping[str, FileDigest]) -> str:
    return "sha256:" + digest_of(dict(files))


def link_or_copy(source: Path, target: Path) -> None:
    """A read-only file is shared, so that one disk doesn't pay for it twice."""
    if not source.stat().st_mode & 0o222:
        with suppress(OSError):
            return os.link(source.resolve(), target)
    shutil.copyfile(source, target)
    return None


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a draft that becomes `target`, whole, if the block succeeds."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise BadInput(f"{target} already exists and is not empty. Name a new folder.")
    target = target.resolve()
    draft = target.with_name(f".{target.name}.partial-{uuid.uuid4().hex[:8]}")
    draft.mkdir(parents=True)
    try:
        yield draft
        draft.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
