"""A release's lineage, weights, launch and workload as named values, to show or to compare."""

import json
from collections.abc import Iterable

from pipeline.checkpoint.source import Origin
from pipeline.engines.flag_words import flag_word
from pipeline.manifest import Manifest, Profile, Weights
from pipeline.manifest.environment import flags_for_manifest, for_manifest
from pipeline.manifest.schema import ENGINE_CHECK, AdapterLineage

Facts = dict[str, dict[str, str]]  # by section, and then by name
REQUESTS = {"chat": "chat requests", "lengths": "completions of fixed lengths"}


def short_digest(digest: str, digits: int = 12) -> str:
    return digest.rpartition(":")[2][:digits]


def hardware(profile: Profile) -> str:
    return f"{profile.machine.count} x {profile.machine.device.name}"


def _known(facts: dict[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in facts.items() if value}


def _origin(origin: Origin) -> str:
    return f"{origin.name} ({short_digest(origin.digest)})"


def _adapter(adapter: AdapterLineage) -> str:
    return _origin(adapter) + ("" if adapter.weight == 1 else f" at weight {adapter.weight:g}")


def _joined(parts: Iterable[str | None]) -> str:
    return ", ".join(filter(None, parts))


def lineage_facts(manifest: Manifest) -> Facts:
    lineage = manifest.lineage
    inputs = {
        "base": _origin(lineage.base),
        "adapters": _joined(map(_adapter, lineage.adapters)),
        "data": _origin(lineage.data) if lineage.data else None,
        "fixes": _joined(fix.rule for fix in lineage.fixes),
    }
    return {"lineage": _known(inputs), "libraries": dict(lineage.libraries)}


def _files(weights: Weights) -> str:
    size = sum(file.size for file in weights.files.values())
    amount = f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
    return f"{amount} ({short_digest(weights.digest)})"


def _weights(manifest: Manifest, profile: Profile) -> dict[str, str]:
    model = manifest.weights[profile.weights]
    facts: dict[str, str | None] = {"scheme": model.scheme, "format": model.format}
    if model.group_size:
        facts["group size"] = "per channel" if model.group_size == -1 else str(model.group_size)
    facts["16-bit layers"] = _joined(map(str, model.kept_layers))
    facts["files"] = _files(model)
    if model.drift:
        drift = model.drift.held_out
        facts["drift"] = f"mean KL {drift.kl_mean:.4f}, top-1 {drift.top1:.1%}"
    if recovery := model.recovery:
        facts["recovery"] = f"KL {recovery.kl_before:.4f} to {recovery.kl_after:.4f}"
    if profile.draft:
        draft = manifest.weights[profile.draft]
        facts["draft"] = f"{draft.scheme}, {_files(draft)}"
        if draft.draft and draft.draft.acceptance_length:
            facts["draft acceptance"] = f"{draft.draft.acceptance_length:.2f} tokens a step"
    for name, key in profile.adapters.items():
        facts[f"adapter {name}"] = _files(manifest.weights[key])
    return _known(facts)


def _engine(profile: Profile) -> dict[str, str]:
    named = f"{profile.engine} {profile.engine_version}"
    if profile.engine_command:
        named = f"{profile.engine} (your own server), version {profile.engine_version}"
    facts = {
        "engine": named,
        "command": " ".join(profile.engine_command or ()),
        "hardware": hardware(profile),
        "driver": profile.machine.driver,
        "host CPU": profile.host_cpu,
        "kernels": _joined(profile.startup.kernels),
        "attention": profile.startup.attention,
    }
    return _known(facts)


def _flags(profile: Profile) -> dict[str, str]:
    """Format 1 stored every value, so those that may be secrets are withheld here."""
    flags = {
        flag_word(name): value if isinstance(value, str) else json.dumps(value, sort_keys=True)
        for name, value in flags_for_manifest(profile.flag_values).items()
    }
    return flags | for_manifest(profile.env)


def _workload(profile: Profile) -> dict[str, str]:
    workload, lengths, figures = profile.workload, profile.lengths, profile.measured.figures
    slo = workload.slo
    limits = {"TTFT": slo.ttft_ms, "TPOT": slo.tpot_ms}
    facts = {
        "objective": workload.goal,
        "SLO": _joined(f"{name} {ms:g} ms" for name, ms in limits.items() if ms),
        "SLO attainment": f"{100 * slo.attainment:g}%" if workload.has_slo else None,
        "requests": REQUESTS[profile.request_kind],
        "streams": str(figures.streams or ""),
        "rate": f"{workload.rate:g} requests/s" if workload.rate else None,
        "trace": workload.trace,
        "prompt tokens": f"{lengths.input_tokens:,}",
        "shared prefix": f"{workload.prefix_tokens:,} tokens" if workload.prefix_tokens else None,
        "answer tokens": f"{figures.output_tokens or lengths.output_tokens:,.0f}",
        "sampling": _joined(f"{key} {value}" for key, value in sorted(profile.sampling.items())),
        "price": f"{profile.price_per_hour:g} a GPU hour" if profile.price_per_hour else None,
    }
    return _known(facts)


def _checks(profile: Profile) -> Facts:
    outcomes = {check.name: check.outcome for check in profile.chat_checks}
    return {
        "chat checks": {k: v for k, v in outcomes.items() if not k.startswith(ENGINE_CHECK)},
        "engine checks": {check.name: check.outcome for check in profile.engine_checks},
    }


def profile_facts(manifest: Manifest, profile: Profile) -> Facts:
    return {
        "weights": _weights(manifest, profile),
        "engine": _engine(profile),
        "flags": _flags(profile),
        "workload": _workload(profile),
        **_checks(profile),
    }
