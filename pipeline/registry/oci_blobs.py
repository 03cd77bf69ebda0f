"""Uploads and downloads of OCI blobs, which resume where a broken connection left them."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO
from urllib.parse import urljoin

from pipeline.registry.oci_session import ErrorStatus, Retries, Session, is_transient
from pipeline.runtime.files import FileDigest

CHUNK_BYTES = 64 * 2**20
READ_BYTES = 2**20
BINARY = {"Content-Type": "application/octet-stream"}


@dataclass
class Upload:
    """An open upload: where its next request goes, and how many bytes the registry has."""

    url: str
    offset: int = 0


def _location(answer: Any) -> str:
    return str(urljoin(answer.url, answer.headers.get("Location", "")))


def _path(blob: FileDigest) -> str:
    return f"blobs/sha256:{blob.sha256}"


class Blobs:
    """The blobs of one repository."""

    def __init__(self, api: Session) -> None:
        self.api = api
        self.takes_chunks = True  # until the registry refuses one

    def exists(self, blob: FileDigest) -> bool:
        return bool(self.api.call("HEAD", _path(blob), missing_ok=True).ok)

    def is_intact(self, blob: FileDigest) -> bool:
        """Reads the whole blob, since a registry hashes it only when it arrives."""
        head = self.api.call("HEAD", _path(blob), missing_ok=True)
        if not head.ok or int(head.headers.get("Content-Length", blob.size)) != blob.size:
            return False
        digest = hashlib.sha256()
        for piece in self.read(blob):
            digest.update(piece)
        return digest.hexdigest() == blob.sha256

    def read(self, blob: FileDigest) -> Iterator[bytes]:
        position, retries = 0, Retries()
        while position < blob.size:
            headers = {"Accept-Encoding": "identity"}
            if position:
                headers["Range"] = f"bytes={position}-"
            try:
                with self.api.call("GET", _path(blob), headers=headers, stream=True) as answer:
                    received = position if answer.status_code == 206 else 0  # Range is optional
                    for piece in answer.iter_content(READ_BYTES):
                        yield piece[max(0, position - received) :]
                        received += len(piece)
                        position = max(position, received)
                        if position > blob.size:  # enough for the caller's digest to differ
                            break
                return
            except OSError as error:
                retries.wait_or_raise(error, position)

    def open_upload(self) -> Upload:
        return Upload(_location(self.api.call("POST", "blobs/uploads/")))

    def _resume(self, upload: Upload) -> Upload:
        """The upload as the registry now has it, or a new one if the registry has dropped it."""
        try:
            answer = self.api.call("GET", upload.url)
        except ErrorStatus as error:
            if is_transient(error):
                raise
            return self.open_upload()
        if not (
            stored := re.fullmatch(r"(?:bytes=)?0-([1-9]\d*)", answer.headers.get("Range", ""))
        ):
            return self.open_upload()  # 0-0 may mean no bytes, or one
        return Upload(_location(answer), int(stored[1]) + 1)

    def _send_chunks(self, upload: Upload, blob: FileDigest, content: BinaryIO) -> None:
        content.seek(upload.offset)
        while chunk := content.read(CHUNK_BYTES):
            headers = BINARY | {"Content-Range": f"{upload.offset}-{content.tell() - 1}"}
            answer = self.api.call("PATCH", upload.url, data=chunk, headers=headers)
            upload.url, upload.offset = _location(answer), content.tell()
        self._finish(upload, blob, b"")

    def _finish(self, upload: Upload, blob: FileDigest, rest: BinaryIO | bytes) -> None:
        params = {"digest": f"sha256:{blob.sha256}"}
        self.api.call("PUT", upload.url, params=params, data=rest, headers=BINARY)

    def upload(self, blob: FileDigest, content: BinaryIO) -> None:
        upload, retries = None, Retries()
        while True:
            in_chunks = self.takes_chunks and blob.size > CHUNK_BYTES
            try:
                if in_chunks:
                    upload = self._resume(upload) if upload else self.open_upload()
                    self._send_chunks(upload, blob, content)
                else:
                    self._finish(self.open_upload(), blob, content if blob.size else b"")
                return
            except OSError as error:
                if in_chunks and isinstance(error, ErrorStatus) and not is_transient(error):
                    self.takes_chunks = False
                else:
                    retries.wait_or_raise(error, upload.offset if upload else 0)
