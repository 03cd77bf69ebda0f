"""One step of the flow at a time."""

import os
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from pipeline.cli.column_option import Column, columns_from
from pipeline.cli.frame import RemoteCode, Reply, given
from pipeline.errors import BadInput

Model = Annotated[str, Argument(help="A hub id or a folder.")]
NewFolder = Annotated[Path, Option(help="The new folder to write.")]
Format = Annotated[
    Literal["compressed-tensors", "native"],
    Option(case_sensitive=False, help="native: the AutoAWQ, AutoGPTQ and vLLM FP8 layouts."),
]
Vllm = Annotated[
    str | None, Option(help="The vLLM version to serve with. Default: the pinned one.")
]
Tp = Annotated[int, Option(min=1, help="Tensor-parallel size.")]
General = Annotated[str | None, Option(help="A file or hub data set of general text.")]


def merge(
    out: NewFolder,
    adapter: Annotated[
        list[str] | None,
        Option(help="A hub id, an adapter's folder or a trainer's; repeat it for several."),
    ] = None,
    base: Annotated[
        str | None, Option(help="A hub id or a folder. Default: the adapter's own.")
    ] = None,
    weight: Annotated[list[float] | None, Option(help="One for each adapter. Default: 1.")] = None,
    trust_remote_code: RemoteCode = False,
) -> Reply:
    """Merge LoRA adapters into their base, or refuse with the way out."""
    from pipeline.cli import tables
    from pipeline.merge import merge
    from pipeline.recipe import Adapter, validated
    from pipeline.runtime import progress

    paths = adapter or []
    if len(weights := weight or [1.0] * len(paths)) != len(paths):
        raise BadInput(
            f"{len(paths)} adapters have {len(weights)} weights. Give one --weight for each."
        )
    adapters = [
        validated(Adapter, {"path": path, "weight": share}, "--weight")
        for path, share in zip(paths, weights, strict=True)
    ]
    with progress.stage("merge"):
        result = merge(adapters, out, base=base, trust_remote_code=trust_remote_code)

    def show() -> None:
        tables.findings(result.findings)
        tables.say(
            f"Wrote {out}: {result.tensors_changed} tensors changed, with rounding errors of "
            f"{result.update_lost:.1%} of the update."
        )

    return Reply(result, show)


def check(
    model: Model,
    base: Annotated[
        str | None, Option(help="The model that it was tuned from, to compare with.")
    ] = None,
    fix: Annotated[bool, Option("--fix", help="Write a corrected copy to --out.")] = False,
    out: Annotated[Path | None, Option(help="The new folder for --fix.")] = None,
    vllm: Vllm = None,
    ignore: Annotated[
        list[str] | None, Option(help="A rule to skip; repeat it for several.")
    ] = None,
    full: Annotated[
        bool, Option("--full", help="Read every value, however large the model.")
    ] = False,
    trust_remote_code: RemoteCode = False,
) -> Reply:
    """Lint a fine-tuned model, without loading it."""
    from pipeline.checks import check
    from pipeline.cli import tables

    if fix != (out is not None):
        raise BadInput("--fix and --out go together: the model itself is never changed.")
    result = check(
        model,
        base=base,
        fix_into=out,
        vllm=vllm,
        ignore=ignore or (),
        full=full,
        trust_remote_code=trust_remote_code,
    )

    def show() -> None:
        for found in result.fixed:
            tables.say(f"fixed {found.rule}: {found.message}", "green")
        for line in result.diff.splitlines():
            tables.say(line, {"+": "green", "-": "red"}.get(line[:1], "dim"))
        tables.findings(result.findings)
        counts = [
            sum(found.severity == kind for found in result.findings)
            for kind in ("error", "warning")
        ]
        fixable = sum(found.fixable for found in result.findings)
        tables.say(
            f"{out or model}: errors {counts[0]}, warnings {counts[1]}."
            + (f" --fix mends {fixable}." if fixable and not fix else "")
        )

    return Reply(result, show, int(not result.passed))


def quantize(
    model: Model,
    scheme: Annotated[
        str,
        Option(
            help="awq, gptq, gptq8, autoround, nvfp4, fp8, fp8-static, fp8-block or int8. "
            "For llama.cpp, "
            "gguf- and one of bf16, f16, q8_0, q6_k, q5_k_m, q4_k_m, q4_0, iq4_xs and q3_k_m."
        ),
    ],
    out: NewFolder,
    data: Annotated[str | None, Option(help="A file or hub data set to calibrate on.")] = None,
    column: Column = None,
    samples: Annotated[int | None, Option(help="Calibration windows. Default: 128.")] = None,
    length: Annotated[int | None, Option(help="Tokens in each. Default: 2048.")] = None,
    format: Format = "compressed-tensors",
    general_data: General = None,
    general_share: Annotated[
        float | None, Option(help="The share of general text. Default: 0.25.")
    ] = None,
    group_size: Annotated[
        int | None,
        Option(help="32, 64 or 128, for grouped integers. Default: the largest that fits."),
    ] = None,
    kv_scales: Annotated[
        bool, Option("--kv-scales", help="Calibrate scales for an FP8 KV cache.")
    ] = False,
    recover: Annotated[
        bool, Option("--recover", help="Then distil awq or gptq against the unquantized model.")
    ] = False,
    recover_budget_s: Annotated[
        float | None, Option(min=1, help="Seconds for --recover. Default: 120.")
    ] = None,
    tp: Tp = 1,
    max_memory_gib: Annotated[
        float | None, Option(min=1, help="Use no more of the GPU than this.")
    ] = None,
    trust_remote_code: RemoteCode = False,
) -> Reply:
    """Make one quantized artifact."""
    from pipeline.cli import tables
    from pipeline.quantize import quantize
    from pipeline.recipe import Calibration, validated
    from pipeline.runtime.subprocesses import TORCH_ENV

    settings = given(
        samples=samples,
        length=length,
        general_data=general_data,
        general_share=general_share,
        group_size=group_size,
        kv_scales=kv_scales,
    )
    os.environ.update(TORCH_ENV | os.environ)
    artifact = quantize(
        model,
        scheme.lower(),
        out,
        data=data,
        columns=columns_from(column),
        calibration=validated(Calibration, settings, "The options"),
        format=format,
        tp=tp,
        max_memory_gib=max_memory_gib,
        trust_remote_code=trust_remote_code,
        recover=recover,
        recover_budget_s=recover_budget_s,
    )

    def show() -> None:
        tables.findings(artifact.findings)
        grouped = f", group size {artifact.group_size}" if (artifact.group_size or 0) > 0 else ""
        tables.say(
            f"Wrote {out}: {artifact.scheme} as {artifact.format}{grouped}, from "
            f"{artifact.calibration_tokens:,} calibration tokens."
        )

    return Reply(artifact, show)


def drift(
    reference: Model,
    candidate: Model,
    data: Annotated[
        str, Option(help="A file or hub data set. Only rows that calibration never sees are used.")
    ],
    column: Column = None,
    base: Annotated[str | None, Option(help="The untuned model, to report retention.")] = None,
    general_data: General = None,
    max_kl: Annotated[float | None, Option(help="Default: 0.10.")] = None,
    max_answer_kl: Annotated[
        float | None, Option(help="The limit on the answers alone. Default: a fifth of --max-kl.")
    ] = None,
    min_top1: Annotated[float | None, Option(help="Default: 0.88.")] = None,
    samples: Annotated[int | None, Option(help="Rows to measure on. Default: 64.")] = None,
    length: Annotated[
        int | None, Option(help="Tokens scored in each, the answer first. Default: 1024.")
    ] = None,
    trust_remote_code: RemoteCode = False,
) -> Reply:
    """Measure how far a candidate's logits are from a reference's."""
    from pipeline.cli import tables
    from pipeline.evaluate.drift import drift
    from pipeline.evaluate.drift_results import Drift
    from pipeline.recipe import Quality, validated
    from pipeline.runtime import progress

    quality = validated(
        Quality,
        given(
            max_kl=max_kl,
            max_answer_kl=max_answer_kl,
            min_top1=min_top1,
            samples=samples,
            length=length,
        ),
        "The options",
    )
    with progress.stage("drift"):
        verdict = drift(
            reference,
            candidate,
            data,
            columns=columns_from(column),
            base=base,
            general_data=general_data,
            quality=quality,
            trust_remote_code=trust_remote_code,
        )

    parts = {"held-out": verdict.held_out, "answers": verdict.answers, "general": verdict.general}

    def show() -> None:
        tables.table(
            [
                {
                    "text": name,
                    "tokens": f"{one.tokens:,}",
                    "mean KL": f"{one.kl_mean:.4f}",
                    "95% interval": " to ".join(f"{end:.4f}" for end in one.kl_interval or ()),
                    "p99 KL": f"{one.kl_p99:.3f}",
                    "top-1": f"{one.top1:.1%}",
                    "perplexity ratio": f"{one.perplexity_ratio:.3f}",
                }
                for name, one in parts.items()
                if one
            ]
        )
        tables.say(f"\nThe worst tokens{' of the answers' if verdict.answers else ''}:")
        tables.table(
            [
                {
                    "KL": f"{t.kl:.2f}",
                    "after": repr(t.context),
                    "reference": repr(t.expected),
                    "candidate": repr(t.got),
                }
                for t in (verdict.answers or verdict.held_out).worst
            ]
        )
        tables.findings(verdict.findings)
        if verdict.retention is not None:
            tables.say(f"Retention of the fine-tune: {verdict.retention:.1%}")
        tables.say(
            "Passed." if verdict.passed else f"Failed: {'; '.join(verdict.reasons)}.", "bold"
        )

    answers = {f"answer_{key}": getattr(verdict.answers, key, None) for key in Drift.model_fields}
    return Reply(dict(verdict) | dict(verdict.held_out) | answers, show, int(not verdict.passed))


COMMANDS = [merge, check, quantize, drift]
