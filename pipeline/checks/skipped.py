"""Which rules could not be applied, so that their silence is not taken for a pass."""

from collections.abc import Iterator

from pipeline.checks import (
    attention,
    completeness,
    quantized,
    rope,
    shapes,
    stopping,
    tokenizer,
    unchanged,
    weights,
)
from pipeline.checks.check_context import CheckContext
from pipeline.checks.rule import Check, Problem, Problems, rule

IS_GGUF = "the weights are a GGUF file"
NO_BASE = "no base was given"
NOT_FOR_VLLM = "they are about vLLM, which doesn't serve this model"
# What these find follows from vLLM's version, kernels or loaders, and is no fault of the files.
NEED_VLLM = [
    stopping.generation_length_cap,
    completeness.shared_kv_norm_missing,
    rope.rope_attention_factor,
    quantized.quantization_unsupported,
    quantized.act_order,
    quantized.group_misaligned,
    quantized.fused_mixed,
    quantized.fused_scales,
    quantized.router_quantized,
]
NEED_BASE = [
    stopping.generation_config_missing,
    stopping.stop_token_lost,
    attention.scale_changed,
    attention.sliding_window,
    rope.rope_changed,
    unchanged.same_as_base,
]
NEED_TENSORS = [
    weights.index_mismatch,
    weights.stray_weights,
    weights.weights_non_finite,
    tokenizer.untrained_special_token,
    *shapes.CHECKS,
    completeness.tensor_missing,
    completeness.tensor_unexpected,
    completeness.mtp_missing,
    completeness.shared_kv_norm_missing,
    unchanged.same_as_base,
    quantized.fused_mixed,
    quantized.fused_scales,
    quantized.router_quantized,
]
NEED_TOKENIZER = [
    tokenizer.chat_template_broken,
    tokenizer.double_bos,
    tokenizer.untrained_special_token,
    stopping.turn_end_not_stop,
    stopping.turn_end_missing,
    stopping.no_stop_token,
    stopping.pad_is_eos,
]
NEED_LAYOUT = [
    quantized.quantization_unsupported,
    quantized.act_order,
    quantized.group_misaligned,
    quantized.fused_scales,
]


def _obstacles(model: CheckContext) -> Iterator[tuple[str, list[Check]]]:
    base = model.base
    if not model.is_for_vllm:
        yield NOT_FOR_VLLM, NEED_VLLM
    if model.files.gguf:
        yield IS_GGUF, NEED_TENSORS
    elif not model.tensors:
        yield "there are no whole safetensors weights", NEED_TENSORS
    elif isinstance(model.architecture, str):
        checks = [] if shapes.has_known_layers(model) else [shapes.shape_mismatch]
        if not (base and base.tensor_names):
            checks += [completeness.tensor_missing, completeness.tensor_unexpected]
        if not (base and base.class_names):
            checks.append(completeness.architecture_mismatch)
        yield model.architecture, checks
    if model.tokenizer is None:
        yield "there is no tokenizer that loads", NEED_TOKENIZER
    if model.has_unread_quantization:
        yield "tuneship doesn't read this quantization_config", NEED_LAYOUT
    if not base:
        yield NO_BASE, NEED_BASE
    elif model.tensors and not base.tensors:
        yield "the base's weights are not on this machine", [unchanged.same_as_base]


def skipped_rules(model: CheckContext) -> dict[str, str]:
    """Each rule that was skipped, with the first reason for it."""
    skipped: dict[str, str] = {}
    for reason, checks in _obstacles(model):
        for check in checks:
            skipped.setdefault(check.rule.name, reason)
    return skipped


@rule(
    "rules-skipped",
    "info",
    "A rule that could not be applied says nothing about the model.",
    "Check the whole model folder, with --base naming a folder that holds the base's weights.",
)
def rules_skipped(model: CheckContext) -> Problems:
    skipped = skipped_rules(model)
    for reason in dict.fromkeys(skipped.values()):
        names = [name for name in skipped if skipped[name] == reason]
        if reason not in (NO_BASE, IS_GGUF, NOT_FOR_VLLM):  # known, or said by another rule
            yield Problem(f"Skipped {', '.join(names)}: {reason}.", {"rules": names})


@rule(
    "vllm-rules-skipped",
    "info",
    "The rules about vLLM's versions, kernels and loaders say nothing about another engine, so a "
    "run applies them only to what vLLM serves.",
    "If you will also serve the model with vLLM, run `tuneship check` on it.",
)
def vllm_rules_skipped(model: CheckContext) -> Problems:
    if not model.is_for_vllm and not model.files.gguf:  # gguf-not-read says it there
        names = [check.rule.name for check in NEED_VLLM]
        yield Problem(f"Skipped {', '.join(names)}: {NOT_FOR_VLLM}.", {"rules": names})


CHECKS = [rules_skipped, vllm_rules_skipped]
