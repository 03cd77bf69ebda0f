"""The tags of an OCI repository, and the image manifests that they name.

Docker Hub counts each GET of a manifest as a pull, and a HEAD as none. So a tag is resolved with
HEAD, and a manifest is fetched once and then kept on disk under its digest.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from pipeline.registry.oci_session import ErrorStatus, Retries, Session
from pipeline.runtime.cache import cache_folder

IMAGE = "application/vnd.oci.image.manifest.v1+json"
# Other tools' tags may share the repository, and a type that isn't named is answered with an error.
ACCEPT = {
    "Accept": f"{IMAGE}, application/vnd.oci.image.index.v1+json, "
    "application/vnd.docker.distribution.manifest.v2+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, */*"
}


class UnreadableImage(OSError):
    """The registry works, but one tag's image manifest is missing or damaged."""


class Layer(BaseModel):
    digest: str
    size: int
    annotations: dict[str, str] = {}


class Image(BaseModel):
    """The parts of an image manifest that tuneship reads."""

    layers: list[Layer] = []
    annotations: dict[str, str] = {}


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _cache_file(digest: str) -> Path:
    return cache_folder() / "oci-manifests" / digest.replace(":", "-")


def _remember(content: bytes) -> None:
    path = _cache_file(_digest(content))
    with suppress(OSError):  # a read-only cache costs only pulls
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


class Images:
    """Reads and writes image manifests by tag."""

    def __init__(self, api: Session) -> None:
        self.api = api

    def tags(self) -> Iterator[str]:
        answer = self.api.call("GET", "tags/list", missing_ok=True)
        while answer.ok:
            yield from answer.json().get("tags") or ()
            if "next" not in answer.links:
                return
            answer = self.api.call("GET", answer.links["next"]["url"])

    def _fetch(self, tag: str) -> bytes:
        head = self.api.call("HEAD", f"manifests/{tag}", headers=ACCEPT)
        digest = head.headers.get("Docker-Content-Digest", "")
        if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest):  # the header is optional
            return bytes(self.api.call("GET", f"manifests/{tag}", headers=ACCEPT).content)
        with suppress(OSError):
            if _digest(content := _cache_file(digest).read_bytes()) == digest:
                return content
        content = bytes(self.api.call("GET", f"manifests/{digest}", headers=ACCEPT).content)
        if _digest(content) != digest:
            raise UnreadableImage(f"the image manifest of {tag} doesn't match its digest")
        _remember(content)
        return content

    def content(self, tag: str) -> bytes:
        try:
            return self._fetch(tag)
        except ErrorStatus as error:
            if error.status not in (404, 500):  # 500 is for a manifest that doesn't parse
                raise
            raise UnreadableImage(
                f"the image manifest of {tag} can't be read (HTTP {error.status})"
            ) from None

    def read(self, tag: str) -> Image:
        try:
            return Image.model_validate_json(self.content(tag))
        except ValidationError:
            raise UnreadableImage(f"{tag} does not name a valid image manifest") from None

    def write(self, tag: str, content: bytes) -> None:
        headers, retries = {"Content-Type": IMAGE}, Retries()
        while True:
            try:
                self.api.call("PUT", f"manifests/{tag}", data=content, headers=headers)
                break
            except OSError as error:
                retries.wait_or_raise(error)
        _remember(content)
