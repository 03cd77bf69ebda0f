"""A release on disk: manifest.json, and beside it a folder for each set of weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import BadInput, Rejected
from pipeline.findings import some
from pipeline.manifest.formats import from_document, to_document
from pipeline.manifest.schema import Manifest
from pipeline.runtime.files import (
    digest_files,
    digest_of,
    files_in,
    link_or_copy,
    read_json,
    write_json,
)

MANIFEST = "manifest.json"
SIGNATURE = "model.sig"  # the name that model-signing gives it
MAX_BYTES = 16 * 2**20


def load_manifest(path: str | Path) -> Manifest:
    path = Path(path)
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path} is larger than 16 MiB, so it is no manifest.")
    return from_document(read_json(path), str(path))


def manifest_digest(path: Path) -> str:
    """Of the document as written, so that a later format's defaults don't change it."""
    return "sha256:" + digest_of(read_json(path))


@dataclass(frozen=True)
class Release:
    path: Path  # of the manifest
    manifest: Manifest

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def signature_path(self) -> Path:
        return self.folder / SIGNATURE

    @property
    def digest(self) -> str:
        return manifest_digest(self.path)

    def unlisted_files(self) -> list[str]:
        """Files in the folders of weights that the manifest doesn't list."""
        found = (path for name in self.manifest.weights for path in files_in(self.folder / name))
        paths = {path.relative_to(self.folder).as_posix() for path in found}
        return sorted(paths - set(self.manifest.files))

    def verify(self, only: str | None = None, called: str | None = None) -> None:
        """Checks the files against their digests. An added file counts too, as it may be loaded.

        `only` names one set of weights. Drafts and adapters served with it are checked as well.
        """
        wanted = {only} | {
            key
            for profile in self.manifest.profiles
            if profile.weights == only
            for key in profile.artifacts.values()
        }
        for name, weights in self.manifest.weights.items():
            if only is None or name in wanted:
                found = digest_files(self.folder / name, files_in(self.folder / name))
                states = dict.fromkeys(weights.files, "missing") | {
                    file: "changed" if file in weights.files else "not listed" for file in found
                }
                faults = [
                    f"{file} is {states[file]}"
                    for file in sorted(found | weights.files)
                    if found.get(file) != weights.files.get(file)
                ]
                if faults:
                    raise Rejected(
                        f"{called or self.folder / name} is not what was measured: {some(faults)}. "
                        "Pull the release again into an empty folder. If the registry's own copy "
                        "is damaged, publish it again from a good one."
                    )


def open_release(path: str | Path) -> Release:
    path = Path(path).absolute()
    path = path / MANIFEST if path.is_dir() else path
    return Release(path, load_manifest(path))


def write_release(manifest: Manifest, sources: Mapping[str, Path], folder: Path) -> Release:
    """Writes a new release in the latest format. `sources` has the folder of each weights key."""
    document = to_document(manifest)
    for name, weights in manifest.weights.items():
        (folder / name).mkdir(parents=True)
        for file in weights.files:
            link_or_copy(sources[name] / file, folder / name / file)
    write_json(folder / MANIFEST, document)
    return Release(folder / MANIFEST, from_document(document, str(folder / MANIFEST)))
