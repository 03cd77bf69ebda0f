"""Finding the baseline, and telling a first release from a baseline that was mistyped or lost."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.errors import BadInput, Rejected
from pipeline.manifest import MANIFEST, Manifest
from pipeline.registry import NotPublished, Version, manifest_of
from pipeline.registry.address import for_reference
from pipeline.registry.kind import Registry
from pipeline.registry.local import Local
from pipeline.registry.operations import ALIAS, reference_in


def _is_path(given: str | Path) -> bool:
    return Path(given).is_file() or (Path(given) / MANIFEST).is_file()


def pinned(given: str | Path) -> str:
    """A manifest's path as it is, or the exact version that a reference means at this moment."""
    return str(given) if _is_path(given) else reference_in(given, None)


@contextmanager
def reading_baseline() -> Iterator[None]:
    """Reports a damaged baseline as bad input, as exit code 1 would blame the gated release."""
    try:
        yield
    except Rejected as damage:
        raise BadInput(f"The baseline can't be used. {damage}") from None


def _versions(registry: Registry) -> list[Version]:
    with registry.explained():
        return registry.versions()


def _same_registry(one: Registry, other: Registry) -> bool:
    if isinstance(one, Local) and isinstance(other, Local):
        return one.folder.resolve() == other.folder.resolve()
    return one.address == other.address


def _why_not_first(
    baseline: str, release: str, manifest: Manifest, promote_to: str | None
) -> str | None:
    """Why an absent baseline can't be taken for a first release. None if it can."""
    registry, alias = for_reference(baseline)
    if not ALIAS.fullmatch(alias):
        return "Give a manifest's path, a version or an alias that exists."
    # A mistyped address and a repository that the login can't see both list nothing.
    versions = _versions(registry)
    if not (readable := [one for one in versions if not one.problem]):
        return (
            "Check the address and the login. If this is the first release, publish it there "
            "before you gate it."
        )
    if (name := manifest_of(registry.reference(readable[-1].label)).name) != manifest.name:
        return f"It holds the model {name}, and the gated release is of {manifest.name}."
    if any(alias in one.aliases for one in versions):
        return f"{alias} was set while the gate was reading it. Run the gate again."

    # The gated release may come from another registry, which is then where aliases move.
    home = registry if _is_path(release) else for_reference(release)[0]
    if not _same_registry(home, registry):
        if any(one.aliases for one in (*versions, *_versions(home))):
            return f"The model has aliases, and the gated release is from {home.address}."
    elif alias != promote_to and (known := [name for one in versions for name in one.aliases]):
        # After a typo, the advice to promote would let the release through with no comparison.
        if close := difflib.get_close_matches(alias, known, 1):
            return f"Did you mean {close[0]}?"
        return f"Check the spelling. If {alias} is a new alias, add --promote {alias}."
    return None


def find_baseline(
    baseline: str | Path, release: str, manifest: Manifest, promote_to: str | None
) -> str | None:
    """The baseline's path or exact version. None only if `release` is a first release."""
    try:
        with reading_baseline():
            return pinned(baseline)
    except NotPublished as absent:
        if reason := _why_not_first(str(baseline), release, manifest, promote_to):
            raise NotPublished(
                f"The baseline {baseline} was not found. {absent} {reason}"
            ) from None
        return None
