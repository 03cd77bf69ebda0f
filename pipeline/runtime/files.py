"""Reading, hashing and atomically writing files."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.record import Record

FILESYSTEM_FOLDERS = {"lost+found", ".snapshot", ".zfs"}  # an empty volume may hold these
DRAFT_NAME = re.compile(r"\.(?P<target>.*)\.partial-[0-9a-f]{8}")
UNLOCKED_DRAFT_SECONDS = 86400  # how long a draft without a lock file is presumed to be in use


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


def digest_files(
    root: Path, paths: Iterable[Path], digest: Callable[[Path], FileDigest] = digest_file
) -> dict[str, FileDigest]:
    ordered = sorted(paths)
    names = [Path(os.path.relpath(path, root)).as_posix() for path in ordered]
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(digest, ordered), strict=True))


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


@dataclass(frozen=True)
class _Draft:
    """A hidden folder in which an output is written. Its writer holds a lock inside it."""

    root: Path

    @property
    def content(self) -> Path:
        return self.root / "content"

    @property
    def _journal(self) -> Path:
        return self.root / "moving.json"

    @contextmanager
    def created(self) -> Iterator[None]:
        self.root.mkdir(parents=True)
        try:
            with (self.root / "locking").open("w") as lock:
                with suppress(OSError):  # a filesystem without locks: only age frees the draft
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    (self.root / "locking").rename(self.root / "lock")
                self.content.mkdir()
                try:
                    yield
                finally:
                    self._discard_content()
        finally:
            shutil.rmtree(self.root, ignore_errors=True)

    def remove_if_abandoned(self) -> bool:
        """Return False if its writer is known to be running."""
        try:
            with (self.root / "lock").open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._discard_content()
            shutil.rmtree(self.root, ignore_errors=True)
        except BlockingIOError:
            return False
        except FileNotFoundError:
            with suppress(OSError):
                if time.time() - self.root.stat().st_mtime > UNLOCKED_DRAFT_SECONDS:
                    shutil.rmtree(self.root)
        except OSError:
            pass  # it is another user's
        return True

    def move_content_up(self, last: str) -> None:
        """Move the output into the folder around the draft. A journal lets that be undone."""
        paths = sorted(self.content.iterdir(), key=lambda path: path.name == last)
        write_json(self._journal, {path.name: path.lstat().st_mtime_ns for path in paths})
        for path in paths:
            path.rename(self.root.parent / path.name)

    def _discard_content(self) -> None:
        """Undo a move that was cut short, sparing files that have been changed since."""
        if self._journal.exists():
            if any(self.content.iterdir()):
                moved, owner = read_json(self._journal), self._journal.stat().st_uid
                for path in self.root.parent.iterdir():
                    if path.name not in moved:
                        continue
                    now = path.lstat()
                    if (now.st_mtime_ns, now.st_uid) == (moved[path.name], owner):
                        path.rename(self.content / path.name)
            self._journal.unlink()
        shutil.rmtree(self.content, ignore_errors=True)


def _remove_abandoned_drafts(folder: Path) -> set[str]:
    """Return the targets of the drafts in `folder` that are still being written."""
    return {
        name["target"]
        for path in folder.glob(".*.partial-*")
        if (name := DRAFT_NAME.fullmatch(path.name))
        and not path.is_symlink()
        and not _Draft(path).remove_if_abandoned()
    }


def _refuse_occupied(target: Path) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise BadInput(f"{target} already exists and is not a folder. Name a new folder.")
    for path in sorted(target.iterdir()):
        if path.name not in FILESYSTEM_FOLDERS and not DRAFT_NAME.fullmatch(path.name):
            raise BadInput(
                f"{target} already exists and is not empty: it holds {path.name}. "
                "Name a new or empty folder."
            )


@contextmanager
def new_folder(target: Path, last: str | None = None) -> Iterator[Path]:
    """Yield an empty folder whose content becomes that of `target` if the block succeeds.

    A new `target` appears by one rename. An existing empty one may be a mount point or the
    working directory, so it is filled in place, and the file named `last` is moved in last:
    readers take the folder for whole once it is there. By default that is a model's config.json.
    """
    target = target.resolve()
    with ExitStack() as stack:
        try:
            in_place = target.is_dir()
            beside, inside = map(_remove_abandoned_drafts, (target.parent, target))
            if inside or target.name in beside:
                raise BadInput(
                    f"Another command is writing {target}. Wait for it, or name another folder."
                )
            _refuse_occupied(target)
            suffix = f".partial-{uuid.uuid4().hex[:8]}"
            if in_place:
                draft = _Draft(target / f".{suffix}")
            else:
                draft = _Draft(target.with_name(f".{target.name}{suffix}"))
            stack.enter_context(draft.created())
        except (NotADirectoryError, FileExistsError):
            raise BadInput(f"Can't create {target}: a part of that path is a file.") from None
        except OSError as error:
            raise EnvironmentFailure(
                f"Can't write to {target}: {error.strerror}. Name another folder."
            ) from None
        yield draft.content
        _refuse_occupied(target)
        if in_place:
            draft.move_content_up(last or "config.json")
        else:
            draft.content.replace(target)
