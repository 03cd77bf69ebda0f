"""One artifact from one model. Importing this loads no torch."""

import gc
import tempfile
import time
from pathlib import Path

from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.families import NO_AUTOROUND, NO_NVFP4_WITH_SHARED_KV, NOT_QUANTIZED
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.gguf_file import GGUF_SCHEMES, GGUF_UNQUANTIZED
from pipeline.checkpoint.layout import SCHEMES
from pipeline.checkpoint.source import fetch_model
from pipeline.checkpoint.tokenizer import load_tokenizer
from pipeline.checks import Options, check_folder
from pipeline.data.corpus import BENCH_PROMPTS, Tokens
from pipeline.data.reading import read_examples
from pipeline.data.splitting import split
from pipeline.engines.llama_cpp.conversion import require_convertible
from pipeline.engines.llama_cpp.engine import LlamaCpp
from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.errors import BadInput, Rejected
from pipeline.evaluate.drift_results import NO_USER_DATA
from pipeline.evaluate.general_text import (
    build_corpus,
    general_tokens_needed,
    longest_text,
    read_general,
    sample_general_text,
)
from pipeline.findings import describe, errors_in
from pipeline.plan import SchemePlan, Setup, plan_for
from pipeline.quantize import gguf_artifact
from pipeline.quantize.job import (
    FALLBACK,
    NO_KV_SCALES,
    NOT_RECOVERED,
    THIN,
    Artifact,
    Job,
    windows_for_importance,
)
from pipeline.quantize.recovery.step import is_recoverable, recover_into
from pipeline.quantize.recovery.text import RecoveryText, learnable_general, recovery_text
from pipeline.recipe import Calibration, Columns, Format, Quality, Recipe, validated
from pipeline.recipe.schema import Recovery
from pipeline.runtime import progress
from pipeline.runtime.files import new_folder
from pipeline.runtime.hardware import device_named

DAMPINGS = (0.01, 0.1)
SINGULAR = "Hessian inversion failed"


def job_for(recipe: Recipe, scheme: str, plan: SchemePlan) -> Job:
    return Job(
        scheme=scheme,
        format=recipe.format,
        group_size=plan.group_size,
        kv_scales=recipe.calibration.kv_scales,
        smooths=not recipe.variants,
        llama_cpp=gguf_artifact.llama_cpp_command(recipe),
    )


def require_quantizable(source: Checkpoint, job: Job) -> None:
    if job.is_gguf:
        require_convertible(source.folder, job.llama_cpp)
        return
    if cause := NOT_QUANTIZED.get(source.config.family):
        raise BadInput(
            f"A {source.config.family} model can't be quantized as {job.scheme}: {cause}. "
            "Serve it as bf16."
        )
    if job.layout.is_nvfp4 and source.config.get("num_kv_shared_layers"):
        raise BadInput(f"This model can't be quantized as nvfp4: {NO_NVFP4_WITH_SHARED_KV}.")
    if job.scheme == "autoround" and (cause := NO_AUTOROUND.get(source.config.family)):
        raise BadInput(f"This model can't be quantized as autoround: {cause}.")
    if job.has_kv_scales and source.config.family == "gemma4_text":
        raise BadInput(
            "llm-compressor can't calibrate KV cache scales for Gemma 4, whose layers differ in "
            "head size. Turn calibration.kv_scales off."
        )


def _gguf_into(
    model: Path, job: Job, windows: list[Tokens], out: Path, compute: Compute
) -> Artifact:
    if job.scheme == GGUF_UNQUANTIZED:
        return gguf_artifact.convert_into(model, out, job.llama_cpp)
    started, text = time.monotonic(), job.text(windows)
    out.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        converted = Path(scratch)
        gguf_artifact.convert_into(model, converted, job.llama_cpp)
        if importance := converted / gguf_artifact.IMPORTANCE if text else None:
            tokenizer = load_tokenizer(converted, compute.trust_remote_code)
            gguf_artifact.measure_importance(
                converted, tokenizer, text, importance, job.llama_cpp, compute
            )
        artifact = gguf_artifact.quantize_converted(
            converted, job.scheme, importance, sum(map(len, text)), out, job.llama_cpp
        )
    return artifact.model_copy(update={"seconds": time.monotonic() - started})


def quantize_into(
    model: Path, job: Job, windows: list[Tokens], out: Path, compute: Compute
) -> Artifact:
    if job.is_gguf:
        return _gguf_into(model, job, windows, out, compute)

    from pipeline.quantize.compress import compress
    from pipeline.quantize.export import export

    started, source, text = time.monotonic(), Checkpoint(model), job.text(windows)
    require_quantizable(source, job)
    tokens, widest, findings = sum(map(len, text)), source.config.get("intermediate_size", 0), []
    if job.uses_gptq and tokens < widest:
        findings.append(
            THIN.found(f"{tokens} tokens calibrate layers with {widest} inputs.", tokens=tokens)
        )
    if job.kv_scales and not job.has_kv_scales:
        message = f"{job.scheme} in the {job.format} format was made without KV scales."
        findings.append(NO_KV_SCALES.found(message))
    out.mkdir(exist_ok=True)
    for damping in DAMPINGS:
        with tempfile.TemporaryDirectory(dir=out) as scratch:
            fallbacks = compress(source, job, text, damping, Path(scratch), compute)
            gc.collect()
            if damping != DAMPINGS[-1] and any(SINGULAR in one.message for one in fallbacks):
                findings.append(
                    FALLBACK.found(f"{SINGULAR} at damping {damping}, so it was raised.")
                )
                continue
            export(source, Checkpoint(Path(scratch)), job.layout, out)
            break
    return Artifact(
        scheme=job.scheme,
        format=job.layout.container,
        group_size=job.layout.group_size,
        calibration_tokens=tokens,
        seconds=time.monotonic() - started,
        findings=[*findings, *fallbacks],
    )


def _group_size(source: Checkpoint, job: Job, tp: int) -> int | None:
    """Which group size fits doesn't depend on the card, so plan for one that holds anything."""
    device, release = device_named("sm=9.0,memory=100000"), DEFAULT_ENGINE.target_release(None)
    setup = Setup(device, release, tp, group_size=job.group_size)
    planned = plan_for(source.config, setup, [job.scheme], job.format).candidates[0]
    if planned.runs is False:
        raise BadInput(f"vLLM could not serve this model as {job.scheme}. {planned.reason}")
    return planned.group_size


def _recovery_seconds(scheme: str, recover: bool, budget_s: float | None) -> float:
    if recover and not is_recoverable(SCHEMES.get(scheme)):
        able = ", ".join(name for name, layout in SCHEMES.items() if is_recoverable(layout))
        raise BadInput(f"Recovery is for 4-bit integer weights ({able}), and not for {scheme}.")
    if budget_s is not None and not recover:
        raise BadInput("A budget for recovery was given, but recovery is off. Add --recover.")
    given = {} if budget_s is None else {"budget_s": budget_s}
    return validated(Recovery, given, "The options for recovery").budget_s


def _recover_in_place(
    source: Path,
    folder: Path,
    artifact: Artifact,
    text: RecoveryText,
    seconds: float,
    compute: Compute,
) -> Artifact:
    """A model that recovery can't take keeps its plain artifact, which was minutes of work."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        try:
            artifact = recover_into(source, folder, artifact, text, seconds, Path(scratch), compute)
        except BadInput as error:
            found = NOT_RECOVERED.found(str(error)).model_copy(update={"severity": "warning"})
            return artifact.model_copy(update={"findings": [*artifact.findings, found]})
        for path in Path(scratch).iterdir():
            path.replace(folder / path.name)
    return artifact


def quantize(
    model: str | Path,
    scheme: str,
    out: str | Path,
    *,
    data: str | Path | None = None,
    columns: Columns | None = None,
    calibration: Calibration | None = None,
    format: Format = "compressed-tensors",
    tp: int = 1,
    max_memory_gib: float | None = None,
    trust_remote_code: bool = False,
    recover: bool = False,
    recover_budget_s: float | None = None,
) -> Artifact:
    """Quantize into the new folder `out`. The rows that `drift` measures on are left out.

    With `recover`, a 4-bit artifact is then distilled against `model` for `recover_budget_s`.
    """
    if scheme not in (schemes := [*SCHEMES, *GGUF_SCHEMES]):
        raise BadInput(f"There is no scheme {scheme!r}. Choose from {', '.join(schemes)}.")
    budget_s = _recovery_seconds(scheme, recover, recover_budget_s)
    settings, quality = calibration or Calibration(), Quality()
    grouped = [name for name, layout in SCHEMES.items() if layout.scales == "group"]
    if settings.group_size and scheme not in grouped:
        raise BadInput(f"--group-size is for {', '.join(grouped)}, not for {scheme}.")
    own = read_examples(data, columns) if data else None
    source = Checkpoint(fetch_model(model).folder)
    if source.config.get("quantization_config") or not source.shards:
        raise BadInput(
            f"{model} must hold unquantized safetensors. `tuneship merge --base` converts pickles."
        )
    job = Job(
        scheme=scheme, format=format, group_size=settings.group_size, kv_scales=settings.kv_scales
    )
    if job.is_gguf and (job.kv_scales or format == "native" or tp > 1):
        raise BadInput(f"--kv-scales, --format and --tp are for vLLM's schemes, not for {scheme}.")
    if job.is_gguf:  # so that no general text is sampled which the importance matrix won't read
        length = min(settings.length, longest_text(source.folder))
        samples = min(settings.samples, windows_for_importance(length))
        settings = settings.model_copy(update={"samples": samples, "length": length})
    if job.calibrates or not job.is_gguf:  # otherwise the converter's refusal comes first anyway
        require_quantizable(source, job)
    engine = LlamaCpp if job.is_gguf else DEFAULT_ENGINE
    options = Options(trust_remote_code=trust_remote_code, engine=engine)
    if errors := errors_in(known := check_folder(source.folder, options).findings):
        raise Rejected(f"{model} is faulty. Try `tuneship check --fix`.\n{describe(errors)}")
    if not job.is_gguf:
        job = job.model_copy(update={"group_size": _group_size(source, job, tp)})
    compute = Compute(
        max_bytes=int(max_memory_gib * 2**30) if max_memory_gib else None,
        trust_remote_code=trust_remote_code,
    )
    with new_folder(Path(out)) as draft:
        windows, notes, text = [], [], None
        if job.calibrates:
            sampled = None
            if not settings.general_data and (settings.general_share or not own):
                with progress.stage("general text"):
                    needed = general_tokens_needed(settings, Quality(samples=1), bool(own))
                    sampled = sample_general_text(source.folder, needed, settings.seed, compute)
            general = sampled.examples if sampled else read_general(settings)
            held = quality if own else Quality(samples=1)
            windows = build_corpus(
                source.folder, own, general, settings, held, trust_remote_code
            ).calibration
            if recover:
                rows = split(own, BENCH_PROMPTS, settings.seed)[0] if own else []
                documents = learnable_general(general, settings, held)
                text = recovery_text(source.folder, rows, documents, (), trust_remote_code)
            notes = [] if own else [NO_USER_DATA.found("Calibrated on general text alone.")]
        with progress.stage(f"quantize {scheme}"):
            artifact = quantize_into(source.folder, job, windows, draft, compute)
        if text:
            with progress.stage(f"recover {scheme}"):
                artifact = _recover_in_place(
                    source.folder, draft, artifact, text, budget_s, compute
                )
        found = [
            finding for finding in check_folder(draft, options).findings if finding not in known
        ]
        if errors := errors_in(found):
            raise Rejected(f"The quantized model is faulty, and was not kept.\n{describe(errors)}")
    return artifact.model_copy(update={"findings": [*notes, *artifact.findings, *found]})
