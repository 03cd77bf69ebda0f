"""The releases of several targets as one."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.manifest import Manifest, Profile, Release, Weights


def _unused(name: str, taken: Sequence[str]) -> str:
    return next(
        one
        for one in (name, *(f"{name}-{n}" for n in range(2, len(taken) + 2)))
        if one not in taken
    )


def join(releases: Sequence[Release]) -> tuple[Manifest, dict[str, Path]]:
    """The manifest, and where each of its sets of weights lies. Equal weights are kept once."""
    weights, sources, profiles = dict[str, Weights](), dict[str, Path](), list[Profile]()

    def keep(release: Release, key: str) -> str:
        own = release.manifest.weights[key]
        for name, kept in weights.items():
            if (kept.role, kept.digest) == (own.role, own.digest):
                return name
        name = _unused(key, list(weights))
        weights[name], sources[name] = own, release.folder / key
        return name

    for release in releases:
        for profile in release.manifest.profiles:
            renamed = {
                "name": _unused(profile.name, [one.name for one in profiles]),
                "weights": keep(release, profile.weights),
                "draft": profile.draft and keep(release, profile.draft),
                "adapters": {name: keep(release, key) for name, key in profile.adapters.items()},
            }
            profiles.append(profile.model_copy(update=renamed))
    latest = max(one.measured_at for one in profiles)
    joined = {"weights": weights, "profiles": profiles, "created_at": latest}
    return releases[0].manifest.model_copy(update=joined), sources
