"""The launch manifest: what to serve, how, and the evidence for it."""

from pipeline.engines.launch import Flag
from pipeline.manifest.files import MANIFEST, Release, load_manifest, open_release, write_release
from pipeline.manifest.schema import (
    DraftSummary,
    Lineage,
    Manifest,
    Profile,
    QualityLimits,
    Recovery,
    Weights,
)

__all__ = [
    "MANIFEST",
    "DraftSummary",
    "Flag",
    "Lineage",
    "Manifest",
    "Profile",
    "QualityLimits",
    "Recovery",
    "Release",
    "Weights",
    "load_manifest",
    "open_release",
    "write_release",
]
