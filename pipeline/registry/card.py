"""A model card made from a manifest's evidence."""

import yaml

from pipeline.manifest import Manifest, Profile
from pipeline.markdown import plain, table


def _row(manifest: Manifest, profile: Profile) -> dict[str, str]:
    drift, lengths = manifest.weights[profile.weights].drift, profile.lengths
    return {
        "device": f"{profile.machine.count} x {profile.machine.device.name}",
        "vLLM": profile.vllm,
        "weights": profile.weights,
        "tokens in / out": f"{lengths.input_tokens} / {lengths.output_tokens}",
        "measured": str(profile.measured),
        "16-bit, default flags": str(profile.baseline or ""),
        "mean KL": f"{drift.held_out.kl_mean:.4f}" if drift else "0",
        "top-1": f"{drift.held_out.top1:.1%}" if drift else "100%",
    }


def model_card(manifest: Manifest, reference: str) -> str:
    base, adapters = manifest.lineage.base, manifest.lineage.adapters
    header: dict[str, object] = {
        "library_name": "vllm",
        "pipeline_tag": "text-generation",
        "tags": ["tuneship"],
    }
    if base.digest.startswith("git:"):
        header["base_model"] = base.name
    merged = f", with {', '.join(adapter.name for adapter in adapters)} merged in" * bool(adapters)
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {plain(manifest.name)}",
        plain(f"{base.name}{merged}. Drift is against the unquantized model, on held-out data."),
        table([_row(manifest, profile) for profile in manifest.profiles]),
        *(plain(profile.why) for profile in manifest.profiles),
        f"```\ntuneship serve {reference}\n```",
        "`manifest.json` holds the launch flags, the file digests and the rest of the evidence.\n",
    ]
    return "\n\n".join(parts)
