"""Publish, pull, list and promote, alike on every kind."""

import re
import tempfile
from pathlib import Path

from filelock import FileLock

from pipeline import progress
from pipeline.engine.install import cache_folder
from pipeline.errors import BadInput, Rejected
from pipeline.files import new_folder
from pipeline.findings import some
from pipeline.manifest import MANIFEST, Manifest, Release, open_release
from pipeline.record import Record
from pipeline.registry.address import for_reference, for_target, remote_parts
from pipeline.registry.kind import NotPublished, Registry, Version
from pipeline.registry.local import Local

ALIAS = re.compile(r"(?!v\d+$|sha-|latest$|main$)[a-z][a-z0-9_-]{0,63}")


class Published(Record):
    reference: str
    new: bool
    manifest: str | None = None  # its path, in a local registry


def check_access(target: str, name: str) -> None:
    registry = for_target(target, name)
    with registry.explained():
        registry.check()


def add_release(release: Release, registry: Registry) -> Published:
    with registry.explained():
        same = next((one for one in registry.versions() if one.digest == release.digest), None)
        label = same.label if same else registry.add(release)
    path = (registry.folder / label / MANIFEST).absolute() if isinstance(registry, Local) else None
    return Published(
        reference=f"{registry.address}@{label}", new=not same, manifest=str(path) if path else None
    )


def publish(manifest: str | Path, target: str | Path) -> Published:
    """Publishing the same release again changes nothing."""
    release = release_of(manifest)
    registry = for_target(str(target), release.manifest.name)
    release.verify()
    return add_release(release, registry)


def _select(registry: Registry, selector: str) -> Version:
    with registry.explained():
        known = registry.versions()
    if not known:
        raise NotPublished(f"Nothing is published at {registry.address}.")
    if selector == "latest":
        return known[-1]
    for version in known:
        if selector in (version.label, *version.aliases):
            return version
    names = [name for one in reversed(known) for name in (*one.aliases, one.label)]
    raise NotPublished(f"{registry.address} has no {selector}. It has {some(names, 8)}.")


def _fetch_manifest(registry: Registry, version: Version, folder: Path) -> Release:
    with registry.explained():
        registry.download(version.label, MANIFEST, folder / MANIFEST)
    if (release := open_release(folder)).digest != version.digest:
        raise Rejected(
            f"The manifest of {registry.address}@{version.label} is not the one that was published."
        )
    return release


def _pull(registry: Registry, version: Version, out: Path) -> Release:
    with new_folder(out) as draft:
        release = _fetch_manifest(registry, version, draft)
        # The manifest's schema admits only plain names, so no path leaves the folder.
        for path in progress.track(release.manifest.files, "files"):
            (draft / path).parent.mkdir(exist_ok=True)
            with registry.explained():
                registry.download(version.label, path, draft / path)
        release.verify(called=f"{registry.address}@{version.label}")
    return open_release(out)


def pull(reference: str, out: str | Path) -> Release:
    """Into the new folder `out`, which appears only if every digest matches."""
    registry, selector = for_reference(reference)
    return _pull(registry, _select(registry, selector), Path(out))


def _is_on_disk(given: str | Path) -> bool:
    path = Path(given)
    return (
        path.is_file()
        or (path / MANIFEST).is_file()
        or (path.suffix == ".json" and "://" not in str(given))
    )


def release_of(given: str | Path) -> Release:
    """A manifest's path, or a reference. A remote release is pulled into the cache once."""
    if _is_on_disk(given):
        return open_release(given)
    registry, selector = for_reference(str(given))
    version = _select(registry, selector)
    if isinstance(registry, Local):
        return open_release(registry.folder / version.label)
    home = cache_folder() / "pulled" / re.sub(r"\W", "-", version.digest)
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(home.with_suffix(".lock")), progress.stage("pull"):
        return open_release(home) if home.exists() else _pull(registry, version, home)


def manifest_of(given: str | Path) -> Manifest:
    """As `release_of`, without the weights."""
    if _is_on_disk(given):
        return open_release(given).manifest
    registry, selector = for_reference(str(given))
    with tempfile.TemporaryDirectory() as scratch:
        return _fetch_manifest(registry, _select(registry, selector), Path(scratch)).manifest


def versions(target: str | Path) -> dict[str, list[Version]]:
    """By address: of one model, or of every model in a local registry."""
    folder = Path(target).expanduser()
    models = (
        []
        if remote_parts(str(target))
        else {path.parents[1] for path in folder.glob(f"*/v*/{MANIFEST}")}
    )
    listed = {}
    local: list[Registry] = [*map(Local, sorted(models))]
    for registry in local or [for_reference(str(target))[0]]:
        with registry.explained():
            listed[registry.address] = registry.versions()
    return {address: found for address, found in listed.items() if found}


def refuse_bad_alias(alias: str) -> None:
    if not ALIAS.fullmatch(alias):
        raise BadInput(
            f"{alias!r} can't be an alias. Use lower-case letters, digits, - and _, as in "
            "production; latest, main and the names of versions are taken."
        )


def promote(reference: str, alias: str) -> str:
    """Point `alias` at a version; at an earlier one, that is a rollback. Returns the version."""
    refuse_bad_alias(alias)
    registry, selector = for_reference(reference)
    version = _select(registry, selector)
    if alias not in version.aliases:
        with registry.explained():
            registry.point(alias, version.label)
    return f"{registry.address}@{version.label}"


def reference_in(given: str | Path, neighbour: str | Path | None) -> str:
    """The exact version that `given` is. A path is looked up in `neighbour`'s registry."""
    if not _is_on_disk(given):
        registry, selector = for_reference(str(given))
        return f"{registry.address}@{_select(registry, selector).label}"
    release = open_release(given)
    apart = neighbour is None or _is_on_disk(neighbour)
    registry = Local(release.folder.parent) if apart else for_reference(str(neighbour))[0]
    with registry.explained():
        if same := next((one for one in registry.versions() if one.digest == release.digest), None):
            return f"{registry.address}@{same.label}"
    raise BadInput(
        f"{given} is not published at {registry.address}, so it can't be promoted there."
    )


def names_a_release(given: str) -> bool:
    """As against a model's folder or hub id."""
    if _is_on_disk(given) or remote_parts(given.partition("@")[0]):
        return True
    return bool(for_reference(given)[0].versions())
