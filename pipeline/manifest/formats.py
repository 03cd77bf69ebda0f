"""Conversion between the stored formats of manifest.json and the in-memory `Manifest`."""

from typing import Any

from pipeline.errors import BadInput
from pipeline.manifest import format_1, format_2
from pipeline.manifest.schema import FORMAT_VERSION, Manifest
from pipeline.recipe import validated


def from_document(document: dict[str, Any], origin: str) -> Manifest:
    """Reads a manifest of any format. Its `format_version` stays the stored one."""
    version = document.get("format_version")
    if not isinstance(version, int) or "profiles" not in document:
        raise BadInput(f"{origin} is not a tuneship manifest.")
    if version > FORMAT_VERSION:
        raise BadInput(
            f"{origin} has format {version}, and this tuneship reads up to {FORMAT_VERSION}. "
            "Upgrade it."
        )
    if version == 2:
        latest = validated(format_2.Manifest, document, origin)
    else:
        latest = format_2.from_format_1(validated(format_1.Manifest, document, origin))
    fields = latest.model_dump(exclude_unset=True)
    return validated(Manifest, fields | {"format_version": version}, origin)


def to_document(manifest: Manifest) -> dict[str, Any]:
    """The manifest in the latest format. A field that the format lacks is an error."""
    fields = manifest.model_dump() | {"format_version": FORMAT_VERSION}
    return format_2.Manifest.model_validate(fields).model_dump(mode="json", exclude_unset=True)
