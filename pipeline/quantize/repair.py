"""Bringing a 4-bit artifact within the drift gate by keeping its worst layers in 16 bits."""

import time
from itertools import accumulate
from pathlib import Path

from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.folder import Checkpoint
from pipeline.data.corpus import Tokens
from pipeline.evaluate.drift_results import Verdict
from pipeline.evaluate.scored_rows import ScoredRow
from pipeline.findings import some
from pipeline.quantize.job import REPAIRED, Artifact
from pipeline.recipe import Quality
from pipeline.runtime import progress

MOST_LAYERS = 0.25
MARGIN = 0.85
# A quarter of the layers seldom holds more of the error than this leaves.
HOPELESS = 0.3
PROBE_WINDOWS, PROBE_TOKENS = 4, 256


def needed_share(verdict: Verdict, quality: Quality) -> float:
    """The share of its KL that the artifact may keep. Top-1 misses go with KL's square root."""
    own, shares = verdict.held_out, [1.0]
    if own.kl_mean > quality.max_kl:
        shares.append(quality.max_kl / own.kl_mean)
    if verdict.answers and verdict.answers.kl_mean > quality.answer_kl_limit:
        shares.append(quality.answer_kl_limit / verdict.answers.kl_mean)
    if own.top1 < quality.min_top1:
        shares.append(((1 - quality.min_top1) / (1 - own.top1)) ** 2)
    if (
        verdict.retention is not None
        and quality.min_retention is not None
        and verdict.retention < quality.min_retention
    ):
        shares.append((1 - quality.min_retention) / (1 - verdict.retention))
    if (
        verdict.general
        and quality.max_general_kl
        and verdict.general.kl_mean > quality.max_general_kl
    ):
        shares.append(quality.max_general_kl / verdict.general.kl_mean)
    return min(shares)


def layer_errors(
    source: Path, artifact: Path, windows: list[Tokens], compute: Compute
) -> list[float]:
    """The KL that each quantized layer causes alone, on calibration text only."""
    import torch

    from pipeline.checkpoint.loading import decoder_layers, load_model, place
    from pipeline.evaluate.logits import row_logits

    exact = place(load_model(source, compute), compute, share=0.5)
    ours, theirs = (
        decoder_layers(m)
        for m in (exact, place(load_model(artifact, compute, exact.dtype), compute))
    )
    spread = windows[:: max(1, len(windows) // PROBE_WINDOWS)][:PROBE_WINDOWS]
    rows = [ScoredRow(tokens=window[:PROBE_TOKENS]) for window in spread]

    def logprobs() -> torch.Tensor:
        return torch.cat([*row_logits(exact, rows)]).float().log_softmax(-1)

    reference, errors = logprobs(), []
    for at in progress.track(range(len(ours)), "layers"):
        failed, ours[at] = ours[at], theirs[at]
        errors.append(float((reference.exp() * (reference - logprobs())).sum(-1).mean()))
        ours[at] = failed
    return errors


def layers_to_keep(errors: list[float], share: float) -> list[int]:
    """The fewest that should remove enough, taking the layers' errors to add up."""
    ranked = sorted(range(len(errors)), key=lambda at: -errors[at])[
        : max(1, int(MOST_LAYERS * len(errors)))
    ]
    enough = (1 - MARGIN * share) * sum(errors)
    removed = accumulate(errors[at] for at in ranked)
    count = next((count for count, total in enumerate(removed, 1) if total >= enough), len(ranked))
    return sorted(ranked[:count])


def repair_into(
    source: Path,
    artifact: Path,
    failed: Artifact,
    share: float,
    windows: list[Tokens],
    out: Path,
    compute: Compute,
) -> Artifact:
    from pipeline.quantize.export import restore_layers

    started, errors = time.monotonic(), layer_errors(source, artifact, windows, compute)
    kept = layers_to_keep(errors, share)
    out.mkdir(exist_ok=True)
    restore_layers(Checkpoint(source), Checkpoint(artifact), kept, out)
    found = REPAIRED.found(
        f"{failed.scheme} keeps {len(kept)} of {len(errors)} layers in 16 bits: {some(kept, 12)}.",
        layers=kept,
    )
    seconds = failed.seconds + time.monotonic() - started
    return failed.model_copy(
        update={"kept_layers": kept, "findings": [*failed.findings, found], "seconds": seconds}
    )
