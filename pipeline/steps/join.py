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
    for release in releases:
        for profile in release.manifest.profiles:
            own = release.manifest.weights[profile.weights]
            same = next((name for name in weights if weights[name].digest == own.digest), None)
            folder = same or _unused(profile.weights, list(weights))
            weights.setdefault(folder, own)
            sources.setdefault(folder, release.folder / profile.weights)
            name = _unused(profile.name, [one.name for one in profiles])
            profiles.append(profile.model_copy(update={"name": name, "weights": folder}))
    return releases[0].manifest.model_copy(
        update={"weights": weights, "profiles": profiles}
    ), sources
