"""The section of a Hub repo's README that tuneship maintains, from a manifest's evidence."""

import re

import yaml

from pipeline.manifest import Manifest, Profile
from pipeline.markdown import plain, table

START = "<!-- tuneship:start (each publish rewrites the text between these two markers) -->"
END = "<!-- tuneship:end -->"
SECTION = re.compile(f"<!-- tuneship:start(?:(?!<!-- tuneship:start).)*?{END}", re.DOTALL)
FRONT_MATTER = re.compile(r"\ufeff?\s*---[ \t]*\r?\n((?:.*\n)*?)---[ \t]*(?:\r?\n|\Z)")


def _accuracy(profile: Profile) -> str:
    if not (found := profile.accuracy):
        return ""
    low, high = found.interval
    text = f"{found.score:.1%} ({low:.1%} to {high:.1%}), {found.scorer} on {found.samples} rows"
    if found.comparison:
        text += f"; 16-bit: {found.comparison.reference_score:.1%}"
    return text


def _row(manifest: Manifest, profile: Profile) -> dict[str, str]:
    drift, lengths = manifest.weights[profile.weights].drift, profile.lengths
    engine = {"engine": f"{profile.engine} {profile.engine_version}"}
    if all(one.engine == "vllm" for one in manifest.profiles):
        engine = {"vLLM": profile.engine_version}  # as in 0.1, whose card is found by its text
    accuracy = {}
    if any(one.accuracy for one in manifest.profiles):
        accuracy = {"accuracy": _accuracy(profile)}
    return {
        "device": f"{profile.machine.count} x {profile.machine.device.name}",
        **engine,
        "weights": " + ".join(profile.artifacts.values()),
        **accuracy,
        "tokens in / out": f"{lengths.input_tokens} / {lengths.output_tokens}",
        "measured": str(profile.measured),
        "16-bit, default flags": str(profile.baseline or ""),
        "mean KL": f"{drift.held_out.kl_mean:.4f}" if drift else "0",
        "top-1": f"{drift.held_out.top1:.1%}" if drift else "100%",
    }


def _metadata(manifest: Manifest) -> dict[str, object]:
    metadata: dict[str, object] = {
        "library_name": "vllm",
        "pipeline_tag": "text-generation",
        "tags": ["tuneship"],
    }
    if manifest.lineage.base.digest.startswith("git:"):
        metadata["base_model"] = manifest.lineage.base.name
    return metadata


def _front_matter(manifest: Manifest) -> str:
    return f"---\n{yaml.safe_dump(_metadata(manifest))}---\n"


def _evidence(manifest: Manifest, reference: str) -> str:
    origin = manifest.lineage.base.name
    if adapters := manifest.lineage.adapters:
        origin += f", with {', '.join(adapter.name for adapter in adapters)} merged in"
    parts = [
        f"# {plain(manifest.name)}",
        plain(f"{origin}. Drift is against the unquantized model, on held-out data."),
        table([_row(manifest, profile) for profile in manifest.profiles]),
        *(plain(profile.why) for profile in manifest.profiles),
        f"```\ntuneship serve {reference}\n```",
        "`manifest.json` holds the launch flags, the file digests and the rest of the evidence.\n",
    ]
    return "\n\n".join(parts)


def _with_metadata(readme: str, manifest: Manifest) -> str:
    """Adds the keys that the user hasn't set as lines, so that their comments and order stay."""
    if not (found := FRONT_MATTER.match(readme)):
        return _front_matter(manifest) + "\n" + readme.removeprefix("\ufeff")
    try:
        theirs = yaml.safe_load(found[1]) or {}
        if not isinstance(theirs, dict):
            return readme
        missing = {key: value for key, value in _metadata(manifest).items() if key not in theirs}
        added = yaml.safe_dump(missing) if missing else ""
        yaml.safe_load(found[1] + added)
    except yaml.YAMLError:
        return readme
    return readme[: found.end(1)] + added + readme[found.end(1) :]


def updated_card(
    readme: str, manifest: Manifest, reference: str, previous: tuple[Manifest, str] | None = None
) -> str:
    """`readme` with tuneship's section brought up to date, and all of the user's text kept.

    `previous` is the manifest and reference that were published last. What was generated from
    them and is still unedited is replaced, which covers tuneship 0.1's card: it had no markers.
    """
    section = f"{START}\n\n{_evidence(manifest, reference)}\n{END}"
    if previous and readme.startswith(generated := _front_matter(previous[0])):
        readme = _front_matter(manifest) + readme.removeprefix(generated)
    readme = _with_metadata(readme, manifest)
    if SECTION.search(readme):
        return SECTION.sub(lambda _: section, readme, count=1)
    if previous and (unmarked := _evidence(*previous)) in readme:
        return readme.replace(unmarked, f"{section}\n", 1)
    separator = "" if readme.endswith("\n\n") else "\n" if readme.endswith("\n") else "\n\n"
    return f"{readme}{separator}{section}\n"
