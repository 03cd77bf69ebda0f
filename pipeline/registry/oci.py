"""An OCI registry, in the CNCF ModelPack layout: one raw layer for each file.

The distribution API can't hand out a number safely to two publishers, so a version is named by
its content: sha- and the start of its manifest's digest.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from pipeline import progress
from pipeline.errors import BadInput
from pipeline.files import FileDigest, digest_file
from pipeline.manifest import MANIFEST, Release
from pipeline.registry.kind import Registry, Version
from pipeline.registry.oci_session import Session

IMAGE = "application/vnd.oci.image.manifest.v1+json"
MODEL = "application/vnd.cncf.model.{}"
PATH = "org.cncf.model.filepath"
CREATED = "org.opencontainers.image.created"
RELEASE = "tuneship.manifest.digest"
LABEL = re.compile(r"sha-[0-9a-f]{12}")


def _media_type(path: str) -> str:
    name = path.rpartition("/")[2]
    if name.startswith(("LICENSE", "NOTICE")):
        return MODEL.format("doc.v1.raw")
    kind = {".safetensors": "weight", ".py": "code"}.get(Path(name).suffix, "weight.config")
    return MODEL.format(f"{kind}.v1.raw")


def _label(digest: str) -> str:
    return f"sha-{digest.removeprefix('sha256:')[:12]}"


def _descriptor(media_type: str, file: FileDigest) -> dict[str, Any]:
    return {"mediaType": media_type, "digest": f"sha256:{file.sha256}", "size": file.size}


class Oci(Registry):
    failures = (OSError, ValueError)  # requests' errors are OSErrors

    def __init__(self, place: str) -> None:
        self.address, self.api = f"oci://{place}", Session(*place.split("/", 1))

    def _image(self, tag: str) -> bytes:
        return bytes(
            self.api.call("GET", f"manifests/{tag}", headers={"Accept": f"{IMAGE}, */*"}).content
        )

    def _tag(self, tag: str, image: bytes) -> None:
        self.api.call("PUT", f"manifests/{tag}", data=image, headers={"Content-Type": IMAGE})

    def _tags(self) -> Iterator[str]:
        page: str | None = "tags/list"
        while page and (answer := self.api.call("GET", page, missing_ok=True)).ok:
            yield from answer.json().get("tags") or ()
            page = answer.links.get("next", {}).get("url")

    def _open_upload(self) -> str:
        answer = self.api.call("POST", "blobs/uploads/")
        return str(urljoin(answer.url, answer.headers["Location"]))

    def _upload(self, file: FileDigest, content: Any) -> None:
        if not self.api.call("HEAD", f"blobs/sha256:{file.sha256}", missing_ok=True).ok:
            headers = {"Content-Type": "application/octet-stream"}
            params = {"digest": f"sha256:{file.sha256}"}
            self.api.call(
                "PUT",
                self._open_upload(),
                params=params,
                data=content if file.size else b"",
                headers=headers,
            )

    def check(self) -> None:
        self._open_upload()  # registries drop an upload that is never finished

    def versions(self) -> list[Version]:
        notes = {tag: json.loads(self._image(tag)).get("annotations") or {} for tag in self._tags()}
        ours = {tag: note[RELEASE] for tag, note in notes.items() if RELEASE in note}
        return [
            Version(
                label=tag,
                digest=ours[tag],
                aliases=sorted(a for a in ours if ours[a] == ours[tag] and a != tag),
            )
            for tag in sorted(
                filter(LABEL.fullmatch, ours), key=lambda tag: notes[tag].get(CREATED, "")
            )
        ]

    def add(self, release: Release) -> str:
        manifest, label = release.manifest, _label(release.digest)
        files, layers = manifest.files | {MANIFEST: digest_file(release.path)}, []
        for path in progress.track(files, "files"):
            with (release.path if path == MANIFEST else release.folder / path).open(
                "rb"
            ) as content:
                self._upload(files[path], content)
            names = {PATH: path, "org.opencontainers.image.title": path}
            layers.append(_descriptor(_media_type(path), files[path]) | {"annotations": names})
        schemes = ",".join(dict.fromkeys(weights.scheme for weights in manifest.weights.values()))
        config = {
            "descriptor": {"name": manifest.name, "version": label},
            "config": {
                "architecture": "transformer",
                "format": "safetensors",
                "quantization": schemes,
            },
            "modelfs": {"type": "layers", "diffIds": [layer["digest"] for layer in layers]},
        }
        text = json.dumps(config).encode()
        self._upload(
            blob := FileDigest(sha256=hashlib.sha256(text).hexdigest(), size=len(text)), text
        )
        image = {
            "schemaVersion": 2,
            "mediaType": IMAGE,
            "artifactType": MODEL.format("manifest.v1+json"),
            "config": _descriptor(MODEL.format("config.v1+json"), blob),
            "layers": layers,
            "annotations": {
                CREATED: datetime.now(UTC).isoformat(timespec="microseconds"),
                RELEASE: release.digest,
            },
        }
        self._tag(label, json.dumps(image).encode())
        return label

    def download(self, label: str, path: str, to: Path) -> None:
        layers = json.loads(self._image(label))["layers"]
        layer = next((one for one in layers if one.get("annotations", {}).get(PATH) == path), None)
        if not layer or not re.fullmatch(r"sha256:[0-9a-f]{64}", layer["digest"]):
            raise BadInput(f"{self.address}@{label} has no layer for {path}.")
        with (
            self.api.call("GET", f"blobs/{layer['digest']}", stream=True) as answer,
            to.open("wb") as file,
        ):
            file.writelines(answer.iter_content(2**20))

    def point(self, alias: str, label: str) -> None:
        self._tag(alias, self._image(label))
