"""One pass of llm-compressor over a model, into a scratch folder."""

import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from compressed_tensors.offload import update_offload_parameter
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from llmcompressor.observers import fused_mappings
from llmcompressor.pipelines.cache import IntermediatesCache
from loguru import logger
from torch.utils.data import DataLoader
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)

from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.layout import FUSED
from pipeline.checkpoint.loading import (
    Model,
    auto_class,
    decoder_layers,
    device_for,
    hf_config,
    room,
    serving_dtype,
    working_dtype,
)
from pipeline.checkpoint.tokenizer import load_tokenizer
from pipeline.data.corpus import Tokens
from pipeline.findings import Finding, some
from pipeline.quantize.hessians import half_precision_hessians
from pipeline.quantize.job import (
    BATCH_TOKENS,
    FALLBACK,
    UNSMOOTHED,
    Job,
    calibration_bytes,
    resident_bytes,
)
from pipeline.quantize.modifiers import modifiers
from pipeline.quantize.wiring import Wiring, read_wiring
from pipeline.runtime import progress

FALLBACKS = re.compile(
    r"Hessian inversion failed|Skipping (smooth_layer|SmoothQuant|\S+ for mapping)"
)
IMAGE_ALIAS = re.compile(r"transformers\..*image_processing_\w+_fast")
SMALL_BATCH_TOKENS = 2048
VISITING_SHARE = 0.2  # of the weights: the embeddings, and a layer with its copies


@contextmanager
def _fallbacks() -> Iterator[list[str]]:
    warnings: list[str] = []
    sink = logger.add(
        lambda line: warnings.append(line.record["message"]),
        filter=lambda record: bool(FALLBACKS.match(record["message"])),
        level="INFO",
    )
    try:
        yield warnings
    finally:
        logger.remove(sink)


def _load(source: Checkpoint, device: torch.device, trust: bool) -> Model:
    exact = device.type == "cpu" and working_dtype(source, device) == torch.float32
    dtype, kind = (
        torch.float32 if exact else serving_dtype(source),
        auto_class(source, hf_config(source, trust)),
    )
    with ExitStack() as stack:
        if source.config.get("num_experts"):
            # It leaves its own mapping registered, under which no later load finds the experts.
            family = source.config.raw["model_type"]
            usual = get_checkpoint_conversion_mapping(family)
            stack.callback(register_checkpoint_conversion_mapping, family, usual, overwrite=True)
            stack.enter_context(load_quantizable_moe(kind))
            # To swap in its experts, transformers lists every module of its own. Listing these
            # aliases imports all image processors, which fails without torchvision.
            for name in [name for name in sys.modules if IMAGE_ALIAS.fullmatch(name)]:
                stack.callback(sys.modules.__setitem__, name, sys.modules.pop(name))
        return kind.from_pretrained(source.folder, dtype=dtype, trust_remote_code=trust)


def _show_progress(model: Model) -> None:
    layers, reached = decoder_layers(model), set[int]()

    def report(at: int, *_: Any) -> None:
        if at not in reached:
            reached.add(at)
            progress.advance("layers", at, len(layers))

    for at, layer in enumerate(layers):
        layer.register_forward_pre_hook(partial(report, at))


def _carry_shared_kv(model: Model, batches: int) -> None:
    """Gemma 4's later layers read earlier ones' keys, which layer-wise calibration would lose."""
    states: list[dict[str, Any]] = [{} for _ in range(batches)]

    def supply(turns: Iterator[Any], _: object, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return args, kwargs | {"shared_kv_states": next(turns)}

    for layer in decoder_layers(model):  # each pass over a layer takes all batches in order
        layer.register_forward_pre_hook(partial(supply, cycle(states)), with_kwargs=True)


def _share_scales(model: Model) -> None:
    """vLLM would round each member of a fused matrix a second time, to the largest scale."""
    for parent in model.modules():
        for names in FUSED:
            members = [getattr(parent, name, None) for name in names]
            scales = [getattr(member, "weight_scale", None) for member in members]
            if len(found := [scale for scale in scales if scale is not None]) > 1:
                largest = torch.stack(found).amax(0)
                for member in (one for one in members if hasattr(one, "weight_scale")):
                    update_offload_parameter(member, "weight_scale", largest)


def _global_scales_shared() -> AbstractContextManager[Any]:
    """Add our fused sets to llm-compressor's, which lack that of Qwen3.5's linear attention."""
    ours = [fused_mappings.FusedMapping("+".join(names), names) for names in FUSED]
    return patch.multiple(
        fused_mappings,
        FUSED_MODULE_MAPPINGS=(*fused_mappings.FUSED_MODULE_MAPPINGS, *ours),
        FUSED_MODULE_NAMES=fused_mappings.FUSED_MODULE_NAMES.union(*FUSED),
    )


def compress(
    source: Checkpoint, job: Job, text: list[Tokens], damping: float, into: Path, compute: Compute
) -> list[Finding]:
    """Returns what was not done as the scheme has it."""
    device, tokens = device_for(compute), sum(map(len, text))
    model = _load(source, device, compute.trust_remote_code)
    # While the whole model is still on the CPU, with no layer offloaded.
    wiring = read_wiring(model, text[0], job.scheme in ("awq", "int8")) if text else Wiring()
    on_gpu = device.type == "cuda"
    free = room(compute) if on_gpu else 0
    # Short of room, the weights leave the GPU first, and then the activations.
    roomy = free >= calibration_bytes(source, job, tokens) + VISITING_SHARE * source.weights_bytes
    options: dict[str, Any] = {}
    if job.is_tuned_for_speed and free >= resident_bytes(source, job, tokens):
        model.to(device)
    if job.is_tuned_for_speed and roomy:
        options["sequential_offload_device"] = str(device)
    if text:
        budget = BATCH_TOKENS if roomy else SMALL_BATCH_TOKENS
        size = max(1, budget // len(text[0])) if job.is_tuned_for_speed else 1
        rows: Any = [{"input_ids": torch.tensor(window)} for window in text]
        options["dataset"] = DataLoader(rows, batch_size=size)
        options["pipeline"] = "sequential"
        # Only GPTQ changes a layer's outputs while it calibrates, so only it needs a second pass.
        options["propagate_error"] = not job.is_tuned_for_speed or job.uses_gptq
        _show_progress(model)
        if source.config.get("num_kv_shared_layers"):
            _carry_shared_kv(model, len(options["dataset"]))
    with ExitStack() as stack:
        warnings = stack.enter_context(_fallbacks())
        if job.layout.is_nvfp4:
            stack.enter_context(_global_scales_shared())
        if not on_gpu:  # its AWQ pins memory, which fails without an accelerator
            stack.enter_context(patch.object(IntermediatesCache, "pin_memory"))
        elif job.is_tuned_for_speed:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high")  # TF32
            if torch.cuda.get_device_capability(device) >= (8, 0):
                stack.enter_context(half_precision_hessians())
        oneshot(
            model=model,
            processor=load_tokenizer(source.folder, compute.trust_remote_code),
            recipe=modifiers(model, wiring, job, damping, offloaded=on_gpu and not roomy),
            trust_remote_code_model=compute.trust_remote_code,
            **options,
        )
    if job.layout.scales == "tensor":
        _share_scales(model)
    progress.advance("writing")
    model.generation_config = transformers.GenerationConfig()  # the source's is copied as a file
    model.save_pretrained(into, max_shard_size="4GB")
    findings = [FALLBACK.found(f"{job.scheme}: {line}") for line in dict.fromkeys(warnings)]
    if unsound := sorted(set(wiring.unsound)):
        findings.append(UNSMOOTHED.found(f"{job.scheme} does not smooth after {some(unsound)}."))
    return findings
