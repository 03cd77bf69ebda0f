"""The Hugging Face Hub. A version is one commit, which also lists it in the repo's index.

Each commit names its parent, so of two publishers at once one is refused, and tries again.
"""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token

from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.files import json_text
from pipeline.manifest import MANIFEST, Release
from pipeline.registry.card import model_card
from pipeline.registry.kind import Registry, Version

INDEX = "tuneship-versions.json"
FORMAT_VERSION = 1
TRIES = 20
PARENT_MOVED = (409, 412)

Index = dict[str, Any]
Change = tuple[str, list[Any]] | None


class Hub(Registry):
    failures = (OSError, *errors.HfHubHTTPError.__bases__)  # and those of its HTTP library

    def __init__(self, repo: str) -> None:
        self.repo, self.address, self.api = repo, f"hf://{repo}", HfApi()

    def _fetch(self, name: str, revision: str, to: Path) -> None:
        with tempfile.TemporaryDirectory(dir=to.parent) as scratch:
            shutil.move(
                self.api.hf_hub_download(self.repo, name, revision=revision, local_dir=scratch), to
            )

    def _state(self) -> tuple[str | None, Index]:
        """The newest commit, and the index at it."""
        empty = {"format_version": FORMAT_VERSION, "versions": [], "aliases": {}}
        try:
            info = self.api.model_info(self.repo)
        except errors.RepositoryNotFoundError:
            return None, empty
        if not info.sha or INDEX not in (file.rfilename for file in info.siblings or ()):
            return info.sha, empty
        with tempfile.TemporaryDirectory() as scratch:
            self._fetch(INDEX, info.sha, Path(scratch, INDEX))
            index = json.loads(Path(scratch, INDEX).read_bytes())
        if index.get("format_version") != FORMAT_VERSION:
            raise BadInput(
                f"{self.address} has an index that this tuneship doesn't read. Upgrade it."
            )
        return info.sha, index

    def _commit(self, change: Callable[[Index], Change]) -> Index:
        """`change` edits the index, and gives the commit's title and other operations."""
        for tries_left in reversed(range(TRIES)):
            parent, index = self._state()
            if not (changed := change(index)):
                break
            title, operations = changed
            listing = CommitOperationAdd(INDEX, json_text(index).encode())
            try:
                self.api.create_commit(
                    self.repo, [*operations, listing], commit_message=title, parent_commit=parent
                )
                break
            except errors.HfHubHTTPError as error:
                if not tries_left or error.response.status_code not in PARENT_MOVED:
                    raise
        return index

    def check(self) -> None:
        if not get_token():
            raise EnvironmentFailure(
                f"{self.address} needs a login. Run `hf auth login`, or set HF_TOKEN."
            )
        self.api.create_repo(self.repo, private=True, exist_ok=True)
        self.api.auth_check(self.repo, write=True)

    def versions(self) -> list[Version]:
        index = self._state()[1]
        return [
            Version(
                label=one["label"],
                digest=one["digest"],
                aliases=sorted(a for a, to in index["aliases"].items() if to == one["label"]),
            )
            for one in index["versions"]
        ]

    def add(self, release: Release) -> str:
        self.check()
        manifest, digest = release.manifest, release.digest
        # A lone set of weights lies at the top, where `vllm serve OWNER/MODEL` looks.
        flat = len(manifest.weights) == 1
        places = {
            path.partition("/")[2] if flat else path: release.folder / path
            for path in manifest.files
        }

        def change(index: Index) -> Change:
            known = index["versions"]
            if any(one["digest"] == digest for one in known):
                return None
            stale = set(known[-1]["files"] if known else ()) - set(places)
            label = f"v{len(known) + 1}"
            known.append({"label": label, "digest": digest, "files": sorted(places)})
            return _title(known[-1]), [
                *(
                    CommitOperationAdd(name, path)
                    for name, path in (places | {MANIFEST: release.path}).items()
                ),
                *map(CommitOperationDelete, sorted(stale)),
                CommitOperationAdd(
                    "README.md", model_card(manifest, f"{self.address}@{label}").encode()
                ),
            ]

        return str(
            next(
                one["label"] for one in self._commit(change)["versions"] if one["digest"] == digest
            )
        )

    def download(self, label: str, path: str, to: Path) -> None:
        version = next(one for one in self._state()[1]["versions"] if one["label"] == label)
        commits = self.api.list_repo_commits(self.repo)
        if not (commit := next((one for one in commits if one.title == _title(version)), None)):
            raise BadInput(
                f"The commit of {self.address}@{label} is gone. Was the history squashed?"
            )
        self._fetch(
            path if path in version["files"] else path.rpartition("/")[2], commit.commit_id, to
        )

    def point(self, alias: str, label: str) -> None:
        def change(index: Index) -> Change:
            index["aliases"][alias] = label
            return f"Promote {label} to {alias}", []

        self._commit(change)


def _title(version: dict[str, Any]) -> str:
    return f"Publish {version['label']} ({version['digest'][:19]})"
