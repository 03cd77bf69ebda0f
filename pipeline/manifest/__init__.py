"""The launch manifest: what to serve, how, and the evidence for it."""

from pipeline.engines.launch import Flag
from pipeline.manifest.files import MANIFEST, Release, load_manifest, open_release, write_release
from pipeline.manifest.schema import Lineage, Manifest, Profile, Weights

__all__ = [
    "MANIFEST",
    "Flag",
    "Lineage",
    "Manifest",
    "Profile",
    "Release",
    "Weights",
    "load_manifest",
    "open_release",
    "write_release",
]
