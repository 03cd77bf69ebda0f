"""A folder: ROOT/NAME/v1, v2 and so on, and aliases.json beside them."""

import re
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from pipeline.errors import BadInput
from pipeline.files import digest_file, files_in, link_or_copy, read_json, write_json
from pipeline.manifest import MANIFEST, Release
from pipeline.manifest.files import manifest_digest
from pipeline.registry.kind import Registry, Version

ALIASES = "aliases.json"
FORMAT_VERSION = 1


class Local(Registry):
    def __init__(self, folder: Path) -> None:
        self.folder, self.address = folder.expanduser(), str(folder)

    def _locked(self) -> FileLock:
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / ".lock")

    def _aliases(self) -> dict[str, str]:
        if not (path := self.folder / ALIASES).exists():
            return {}
        if (stored := read_json(path)).get("format_version") != FORMAT_VERSION:
            raise BadInput(f"{path} has a format that this tuneship doesn't read. Upgrade it.")
        return dict(stored["aliases"])

    def check(self) -> None:
        nearest = next(
            path for path in (self.folder, *self.folder.absolute().parents) if path.exists()
        )
        tempfile.TemporaryFile(dir=nearest).close()

    def versions(self) -> list[Version]:
        found = (path.parent.name for path in self.folder.glob(f"v*/{MANIFEST}"))
        aliases = self._aliases()
        return [
            Version(
                label=label,
                digest=manifest_digest(self.folder / label / MANIFEST),
                aliases=sorted(alias for alias in aliases if aliases[alias] == label),
            )
            for label in sorted(
                filter(re.compile(r"v\d+").fullmatch, found), key=lambda v: int(v[1:])
            )
        ]

    def add(self, release: Release) -> str:
        with self._locked():
            known = self.versions()
            if same := next((one for one in known if one.digest == release.digest), None):
                return same.label
            draft = self.folder / f".partial-{release.digest[-16:]}"
            for abandoned in set(self.folder.glob(".partial-*")) - {draft}:
                shutil.rmtree(abandoned)
            for path, digest in release.manifest.files.items():
                if not (draft / path).exists() or digest_file(draft / path) != digest:
                    (draft / path).parent.mkdir(parents=True, exist_ok=True)
                    (draft / path).unlink(missing_ok=True)
                    link_or_copy(release.folder / path, draft / path)
            (draft / MANIFEST).unlink(missing_ok=True)
            shutil.copyfile(release.path, draft / MANIFEST)
            for file in files_in(draft):
                file.chmod(0o444)
            label = f"v{int(known[-1].label[1:]) + 1 if known else 1}"
            draft.rename(self.folder / label)
            return label

    def download(self, label: str, path: str, to: Path) -> None:
        shutil.copyfile(self.folder / label / path, to)

    def point(self, alias: str, label: str) -> None:
        with self._locked():
            aliases = self._aliases() | {alias: label}
            write_json(
                self.folder / ALIASES, {"format_version": FORMAT_VERSION, "aliases": aliases}
            )
