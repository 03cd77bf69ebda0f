"""The artifacts of one MLflow run, in whichever store the server names for them."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.errors import EnvironmentFailure
from pipeline.manifest import MANIFEST, Release
from pipeline.runtime import progress
from pipeline.runtime.files import FileDigest, digest_file

FOLDER = "release"
PACKAGES = {
    "boto3": "boto3",
    "botocore": "boto3",
    "google": "google-cloud-storage",
    "azure": "azure-storage-blob, azure-storage-file-datalake and azure-identity",
}


@contextmanager
def store_errors(address: str) -> Iterator[None]:
    """Around a call that reaches the artifact store.

    MLflow imports a store's own client on first use, and lets that client's errors through.
    They share no base class, so they become the OSError that `Registry.explained` reports.
    """
    try:
        yield
    except ImportError as error:
        module = (error.name or "").partition(".")[0]
        raise EnvironmentFailure(
            f"{address}: MLflow's artifact store needs a package that is missing ({error}). "
            f"Install {PACKAGES.get(module, module or 'it')} beside tuneship."
        ) from None
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"MLflow failed to store or fetch artifacts: {error}") from error


class RunArtifacts:
    """`upload` and `damaged` take paths in the release; the rest take paths in the run."""

    def __init__(self, client: Any, run_id: str, address: str) -> None:
        self.client, self.run_id, self.address = client, run_id, address

    def upload(self, release: Release, paths: Iterable[str]) -> None:
        for path in progress.track(list(paths), "files"):
            if path == MANIFEST:  # on disk it may have another name
                self.write(f"{FOLDER}/{path}", release.path.read_bytes())
            else:
                self._put(release.folder / path, f"{FOLDER}/{path}")

    def damaged(self, files: Mapping[str, FileDigest]) -> list[str]:
        """MLflow keeps no checksums, so each file of the right size is downloaded and hashed."""
        sizes = self._sizes(f"{FOLDER}/{path}" for path in files)

        def is_intact(path: str, expected: FileDigest) -> bool:
            if sizes.get(path) != expected.size:
                return False
            with tempfile.TemporaryDirectory() as scratch:
                self._get(path, copy := Path(scratch, "file"))
                return digest_file(copy) == expected

        return [path for path in files if not is_intact(f"{FOLDER}/{path}", files[path])]

    def download(self, path: str, to: Path) -> None:
        # Listed first, because MLflow reports any failed download as a wrong path.
        if path not in self._sizes([path]):
            raise OSError(f"{path} is missing from the artifacts of run {self.run_id}.")
        self._get(path, to)

    def write(self, path: str, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch, PurePosixPath(path).name)).write_bytes(content)
            self._put(file, path)

    def read(self, path: str) -> bytes | None:
        if path not in self._sizes([path]):
            return None
        with tempfile.TemporaryDirectory() as scratch:
            self._get(path, copy := Path(scratch, "file"))
            return copy.read_bytes()

    def _get(self, path: str, to: Path) -> None:
        with tempfile.TemporaryDirectory(dir=to.parent) as scratch, store_errors(self.address):
            shutil.move(self.client.download_artifacts(self.run_id, path, scratch), to)

    def _put(self, file: Path, path: str) -> None:
        with store_errors(self.address):
            self.client.log_artifact(self.run_id, str(file), str(PurePosixPath(path).parent))

    def _sizes(self, paths: Iterable[str]) -> dict[str, int]:
        """Of every file in the folders that `paths` are in."""
        with store_errors(self.address):
            return {
                file.path: file.file_size or 0
                for folder in {str(PurePosixPath(path).parent) for path in paths}
                for file in self.client.list_artifacts(self.run_id, folder)
                if not file.is_dir
            }
