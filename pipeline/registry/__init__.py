"""Where releases are kept: a folder, the Hugging Face Hub, MLflow or an OCI registry."""

from pipeline.registry.kind import NotPublished, Version
from pipeline.registry.operations import (
    Published,
    check_access,
    manifest_of,
    promote,
    publish,
    pull,
    release_of,
    versions,
)

__all__ = [
    "NotPublished",
    "Published",
    "Version",
    "check_access",
    "manifest_of",
    "promote",
    "publish",
    "pull",
    "release_of",
    "versions",
]
