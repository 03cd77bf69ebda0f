"""The plan of each scheme on one target, as the engine's Planner predicts it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.families import NO_AUTOROUND
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.gguf_file import GGUF_SCHEMES
from pipeline.checkpoint.layout import (
    FP4_CAPABILITY,
    SCHEMES,
    UNQUANTIZED,
    layout_for,
    scheme_of,
)
from pipeline.checkpoint.source import fetch_model
from pipeline.checkpoint.stored_layouts import main_layout
from pipeline.engines.lookup import DEFAULT_ENGINE, ENGINES
from pipeline.engines.planning import LoraSlots, SchemePlan, Setup
from pipeline.engines.protocol import Engine
from pipeline.errors import BadInput
from pipeline.record import Record
from pipeline.runtime.hardware import Device, device_named, this_machine

KvCacheDtype = Literal["auto", "fp8"]


class Plan(Record):
    gpu: str
    tp: int
    vllm: str
    input_tokens: int
    output_tokens: int
    candidates: list[SchemePlan]
    notes: list[str]


def _may_serve_gguf(engine: type[Engine]) -> bool:
    """Only the user knows what their own server reads."""
    return engine.unquantized_scheme in GGUF_SCHEMES or engine.name not in ENGINES


def plan_for(
    config: Config,
    setup: Setup,
    schemes: Sequence[str] | None = None,
    format: str = "compressed-tensors",
    engine: type[Engine] = DEFAULT_ENGINE,
) -> Plan:
    """For a quantized model, the one candidate is that model."""
    predict = engine.planner.predict
    if own := main_layout(config):
        candidates = [predict(config, scheme_of(own), own, setup, quantized=True)]
    else:
        candidates = []
        for name in [UNQUANTIZED, *SCHEMES] if schemes is None else schemes:
            if name not in (UNQUANTIZED, *SCHEMES, *GGUF_SCHEMES):
                raise BadInput(f"There is no scheme {name!r}.")
            if name in GGUF_SCHEMES and not _may_serve_gguf(engine):
                why = f"{name} is for llama.cpp, and not for {engine.title}. Add it to engines."
                candidates.append(SchemePlan(scheme=name, runs=False, reason=why))
                continue
            if name == "autoround" and (cause := NO_AUTOROUND.get(config.family)):
                candidates.append(SchemePlan(scheme=name, runs=False, reason=f"{cause}."))
                continue
            layout = layout_for(name, format) if name in SCHEMES else None
            if layout and layout.scales == "group" and setup.group_size:
                layout = layout.grouped(setup.group_size)
            candidates.append(predict(config, name, layout, setup, quantized=False))
    notes = [
        f"Every figure is a prediction from config.json, for {engine.title}'s default flags.",
        *engine.planner.notes(setup),
    ]
    served = {one.scheme for one in candidates if one.runs is not False}
    if "nvfp4" in served and setup.device.capability >= FP4_CAPABILITY:
        notes.append("The speed of nvfp4 on Blackwell is a prediction that no run has checked.")
    return Plan(
        gpu=setup.device.name,
        tp=setup.tp,
        vllm=setup.release,
        input_tokens=setup.input_tokens,
        output_tokens=setup.output_tokens,
        candidates=candidates,
        notes=notes,
    )


def worth_trying(device: Device) -> list[str]:
    """16 bits, the 8-bit arithmetic that the device has, and 4 bits.

    Without FP4 arithmetic, NVFP4 is only a larger kind of 4-bit weights.
    """
    if device.is_cpu:
        return [UNQUANTIZED, "int8", "gptq"]
    usual = [UNQUANTIZED, "fp8" if device.capability >= 89 else "int8", "awq", "gptq"]
    return [*usual, "nvfp4"] if device.capability >= FP4_CAPABILITY else usual


def plan(
    model: str | Path,
    gpu: str | None = None,
    *,
    tp: int = 1,
    vllm: str | None = None,
    format: str = "compressed-tensors",
    input_tokens: int = 1024,
    output_tokens: int = 128,
    expert_parallel: bool = False,
    max_loras: int | None = None,
    max_lora_rank: int | None = None,
    kv_cache_dtype: KvCacheDtype = "auto",
    language_model_only: bool = False,
) -> Plan:
    """`gpu` is a card's name, `cpu`, or `sm=8.6,memory=48`. Default: this machine's.

    `max_loras` or `max_lora_rank` reserves room for adapters that are served unmerged.
    """
    lora = {"slots": max_loras, "rank": max_lora_rank}
    given = {name: value for name, value in lora.items() if value is not None}
    if min(given.values(), default=1) < 1:
        raise BadInput("max_loras and max_lora_rank must each be at least 1.")
    if kv_cache_dtype not in get_args(KvCacheDtype):
        raise BadInput(f"kv_cache_dtype is {kv_cache_dtype!r}. Use auto or fp8.")
    if min(tp, input_tokens, output_tokens) < 1:
        raise BadInput("tp, input_tokens and output_tokens must each be at least 1.")
    device = device_named(gpu) if gpu else this_machine().device
    path = Path(model)
    config = (
        Config.read(path)
        if path.is_file()
        else Checkpoint(fetch_model(model, weights=False).folder).config
    )
    release = DEFAULT_ENGINE.target_release(vllm, device.is_cpu)
    setup = Setup(
        device,
        release,
        tp,
        input_tokens,
        output_tokens,
        expert_parallel=expert_parallel,
        lora=LoraSlots(**given) if given else None,
        kv_cache_dtype=kv_cache_dtype,
        language_model_only=language_model_only,
    )
    return plan_for(config, setup, format=format)
