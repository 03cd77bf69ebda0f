"""The file in a Hub repo that lists its versions and aliases."""

import json
import re
from collections.abc import Iterable

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipeline.errors import BadInput

INDEX = "tuneship-versions.json"
FORMAT_VERSION = 1


class Entry(BaseModel):
    """One version. Keys added by a later tuneship are kept when the index is written again."""

    model_config = ConfigDict(extra="allow")

    label: str = Field(pattern=r"^v[0-9]+$")
    digest: str
    files: list[str]  # by their paths in the repo
    weights_sha256: list[str] = []  # shows, with no further request, that the weights are stored
    branch: str | None = None  # where it was restored to, if it wasn't the newest by then
    restores: int = 0

    @property
    def title(self) -> str:
        """The title of its commit. Unlike the commit's id, it survives a rewritten history."""
        return f"Publish {self.label} ({self.digest[:19]})"

    def repo_path(self, path: str) -> str:
        """The path in the repo of a file of the release."""
        return path if path in self.files else path.rpartition("/")[2]


class Index(BaseModel):
    model_config = ConfigDict(extra="allow")

    format_version: int
    versions: list[Entry]
    aliases: dict[str, str]

    def next_label(self, commit_titles: Iterable[str]) -> str:
        """History counts too, so that a version taken out of the index keeps its label."""
        titles = [*commit_titles, *(entry.title for entry in self.versions)]
        used = [int(found[1]) for one in titles if (found := re.match(r"Publish v(\d+) \(", one))]
        return f"v{max(used, default=0) + 1}"


def empty_index() -> Index:
    return Index(format_version=FORMAT_VERSION, versions=[], aliases={})


def parse_index(content: bytes, address: str) -> Index:
    def malformed(cause: str) -> BadInput:
        return BadInput(
            f"{INDEX} in {address} is malformed: {cause}. "
            "Put back its last good version from the repo's history."
        )

    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        raise malformed("it is not valid JSON") from None
    if not isinstance(document, dict):
        raise malformed("it is not a JSON object")
    if (found := document.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise BadInput(
            f"{INDEX} in {address} has format {found!r}, and this tuneship reads format "
            f"{FORMAT_VERSION}. Upgrade it."
        )
    try:
        index = Index.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise malformed(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    if len({entry.label for entry in index.versions}) < len(index.versions):
        raise malformed("two versions have the same label")
    return index
