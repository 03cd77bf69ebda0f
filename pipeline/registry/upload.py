"""Putting a release into a registry: a new version, or repairs and a signature for an old one."""

from pipeline.errors import Rejected, TuneshipError
from pipeline.findings import some
from pipeline.manifest import MANIFEST, Release, open_release
from pipeline.record import Record
from pipeline.registry.download import stored_manifest
from pipeline.registry.kind import Registry, Version
from pipeline.registry.local import Local
from pipeline.registry.signing import Signer, is_signature_of
from pipeline.runtime import progress
from pipeline.runtime.files import digest_file


class Published(Record):
    reference: str
    new: bool
    manifest: str | None = None  # its path, in a local registry
    restored: list[str] = []  # files that were missing or damaged in the registry
    signed: bool = False  # whether this publish stored a signature

    @property
    def summary(self) -> str:
        """The reference, and what happened to it."""
        notes = []
        if self.restored:
            notes.append(f"restored {some(self.restored)}")
        if self.signed:
            notes.append("signed")
        if not notes and not self.new:
            notes.append("unchanged")
        return f"{self.reference} ({'; '.join(notes)})" if notes else self.reference


def add_release(release: Release, registry: Registry, signer: Signer | None = None) -> Published:
    """Verify a release's files, and make sure that the registry holds them as one version."""
    release.verify()
    digest, restored = release.digest, []
    with registry.explained():
        registry.create()
        same = [one for one in registry.versions() if one.digest == digest]
        if same:
            version = next((one for one in same if not one.problem), same[0])
            restored = _repair(registry, version, release)
        else:
            version = Version(label=registry.add(release), digest=digest)
        if signer:
            # The registry's copy is signed, since the same manifest can be spaced differently.
            with stored_manifest(registry, version) as stored:
                registry.store_signature(version.label, signer.sign(stored))
        signed = bool(signer) or _carry_signature(registry, version, release)
    path = None
    if isinstance(registry, Local):
        path = str((registry.folder / version.label / MANIFEST).absolute())
    return Published(
        reference=registry.reference(version.label),
        new=not same,
        manifest=path,
        restored=restored,
        signed=signed,
    )


def _repair(registry: Registry, version: Version, release: Release) -> list[str]:
    """Upload a version's missing or damaged files again. Returns their paths."""
    called, files = registry.reference(version.label), release.manifest.files
    damaged = registry.damaged_files(version.label, files)
    if version.problem or not _has_intact_manifest(registry, version):
        damaged.append(MANIFEST)
    if damaged:
        progress.log.warning("Restoring missing or damaged files of %s: %s", called, some(damaged))
        registry.restore(version.label, release, damaged)
        files[MANIFEST] = digest_file(release.path)
        if left := registry.damaged_files(version.label, {path: files[path] for path in damaged}):
            raise Rejected(
                f"{called} still has damaged files after uploading them again: {some(left)}. "
                "Remove them from the registry's storage, and publish again."
            )
    if isinstance(registry, Local):
        added = open_release(registry.folder / version.label).unlisted_files()
        if added:
            raise Rejected(
                f"{called} holds files that its manifest doesn't list: {some(added)}. Remove them."
            )
    return damaged


def _has_intact_manifest(registry: Registry, version: Version) -> bool:
    try:
        with stored_manifest(registry, version):
            return True
    except TuneshipError:
        return False


def _carry_signature(registry: Registry, version: Version, release: Release) -> bool:
    """Store the signature that came with a release. Returns whether it was stored.

    With no key at hand it can't be verified, so it never replaces the registry's own.
    """
    if not release.signature_path.is_file():
        return False
    called, signature = registry.reference(version.label), release.signature_path.read_bytes()
    existing = registry.signature(version.label)
    if existing == signature:
        return False
    with stored_manifest(registry, version) as stored:
        if existing and is_signature_of(existing, stored.path):
            progress.log.warning("%s keeps the signature that it has. --sign replaces it.", called)
            return False
        if not is_signature_of(signature, stored.path):
            progress.log.warning(
                "%s is the signature of another manifest, so %s is not signed.",
                release.signature_path,
                called,
            )
            return False
    registry.store_signature(version.label, signature)
    return True
