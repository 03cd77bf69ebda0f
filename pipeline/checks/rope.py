"""Do the rotary settings come to what the model was trained with?"""

import math
from collections.abc import Iterator
from typing import Any

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.rope import (
    ALIASES,
    KEYS,
    NEEDS,
    Rope,
    is_per_layer,
    kind_of,
    ropes,
)
from pipeline.checks.check_context import CheckContext
from pipeline.checks.context_length import extending
from pipeline.checks.rule import Problem, Problems, configuring, restoring, rule

BLOCKS = ("rope_scaling", "rope_parameters")
DEFAULT_THETA = 10000
KNOWN_KINDS = {*NEEDS, "proportional"}  # Gemma 4's, which needs no keys of its own


def _blocks(config: Config) -> Iterator[tuple[str, dict[str, Any]]]:
    for key in BLOCKS:
        if (block := config.text.get(key)) and not is_per_layer(block):
            yield key, block


def _same(ours: Rope, theirs: Rope) -> bool:
    if any(rope.problem() or rope.kind not in NEEDS for rope in (ours, theirs)):
        return (ours.kind, ours.theta, ours.factor) == (theirs.kind, theirs.theta, theirs.factor)
    a, b = ([*rope.frequencies(), rope.attention_factor()] for rope in (ours, theirs))
    return len(a) == len(b) and all(
        math.isclose(x, y, rel_tol=1e-5) for x, y in zip(a, b, strict=True)
    )


def _without(config: Config, key: str) -> Config:
    return Config({name: value for name, value in config.text.items() if name != key})


@rule(
    "rope-conflict",
    "error",
    "Readers resolve two spellings differently. A rope_scaling block added beside rope_parameters "
    "replaces it whole, and resets theta to 10000.",
    "Keep one spelling. --fix moves rope_scaling into rope_parameters.",
    fixable=True,
)
def rope_conflict(model: CheckContext) -> Problems:
    text = model.config.text
    for key, block in _blocks(model.config):
        old, new = (
            ALIASES.get(str(kind), kind) for kind in (block.get("type"), block.get("rope_type"))
        )
        if old and new and old != new:
            message = f"{key} has type {old} and rope_type {new}."
            yield Problem(message, {"type": old, "rope_type": new})
        inner, outer = block.get("rope_theta"), text.get("rope_theta")
        if inner and outer and inner != outer:
            message = f"rope_theta is {outer} at the top and {inner} in {key}."
            yield Problem(message, {"rope_theta": outer, key: inner})
    scaling, parameters = (text.get(key) for key in BLOCKS)
    if scaling and parameters:
        ours, theirs = (
            ropes(c).get("full_attention")
            for c in (model.config, _without(model.config, BLOCKS[0]))
        )
        if ours and theirs and not _same(ours, theirs):
            joined = parameters | scaling | {"rope_type": kind_of(scaling)}
            clear = not is_per_layer(parameters) and kind_of(parameters) == "default"
            yield Problem(
                f"rope_scaling comes to {ours}, and rope_parameters to {theirs}.",
                {"rope_scaling": scaling, "rope_parameters": parameters},
                configuring({"rope_parameters": joined}, ["rope_scaling"]) if clear else None,
            )


@rule(
    "rope-invalid",
    "error",
    "Each kind of scaling needs its own keys. It is a warning for a kind that tuneship doesn't "
    "know.",
    "Restore the base's rope settings, or complete them.",
)
def rope_invalid(model: CheckContext) -> Problems:
    for rope in ropes(model.config).values():
        if problem := rope.problem():
            yield Problem(f"In config.json, {problem}.", {"settings": rope.settings})
        elif rope.kind not in KNOWN_KINDS:
            yield Problem(
                f"The rope type is {rope.kind!r}.", {"rope_type": rope.kind}, None, "warning"
            )


@rule(
    "rope-changed",
    "error",
    "With other frequencies than its base, a LoRA fine-tune gets worse and nothing reports it. "
    "It is a warning where scaling was added to a base without, as one does for a longer context.",
    "Restore the base's rope settings. If training changed them on purpose, ignore this rule.",
    fixable=True,
)
def rope_changed(model: CheckContext) -> Problems:
    if not model.base or not model.files.has("config.json"):
        return
    original = ropes(model.base.config)
    for layers, ours in ropes(model.config).items():
        if (theirs := original.get(layers)) and not _same(ours, theirs):
            if model.config.head_dim != model.base.config.head_dim and str(ours) == str(theirs):
                continue  # the head's size is the fault, and has its own rule
            message = f"Positions are encoded with {ours}; the base has {theirs}."
            if str(ours) == str(theirs):
                message = f"Both have {ours}, but with other settings than the base's."
            values = {
                "found": ours.settings | {"rope_theta": ours.theta},
                "base": theirs.settings | {"rope_theta": theirs.theta},
            }
            longer = theirs.kind == "default" or (
                ours.kind == theirs.kind and ours.factor > theirs.factor
            )
            if longer and ours.theta == theirs.theta and ours.dim == theirs.dim:
                yield Problem(message, values, None, "warning")
            else:
                keys = [*KEYS, "partial_rotary_factor", "original_max_position_embeddings"]
                yield Problem(message, values, restoring(model.base.config, keys))
            return


@rule(
    "rope-spelling",
    "warning",
    "Readers built on transformers 4 look for theta at the top of the config and otherwise use "
    "10000. Some read only `type`, and others only `rope_type`, which is noted as info.",
    "Write both spellings, with the same values.",
    fixable=True,
)
def rope_spelling(model: CheckContext) -> Problems:
    text, blocks = model.config.text, dict(_blocks(model.config))
    theta = blocks.get("rope_parameters", {}).get("rope_theta", DEFAULT_THETA)
    if theta != DEFAULT_THETA and not text.get("rope_theta") and "rope_scaling" not in blocks:
        message = f"rope_theta {theta} is only inside rope_parameters."
        yield Problem(message, {"rope_theta": theta}, configuring({"rope_theta": theta}))
    block = blocks.get("rope_scaling", {})
    # Phi-3's own code refuses a block with any further key.
    if (
        len(blocks) == 1
        and ("type" in block) != ("rope_type" in block)
        and kind_of(block) not in ("longrope", "default")
    ):
        both = block | dict.fromkeys(("type", "rope_type"), kind_of(block))
        message = f"rope_scaling has only {'type' if 'type' in block else 'rope_type'}."
        yield Problem(
            message, {"rope_type": kind_of(block)}, configuring({"rope_scaling": both}), "info"
        )


@rule(
    "rope-attention-factor",
    "warning",
    "Before 0.35, vLLM's YaRN ignores mscale, mscale_all_dim and attention_factor outside "
    "DeepSeek's models, so attention differs from training.",
    "Serve with vLLM 0.35 or later.",
)
def rope_attention_factor(model: CheckContext) -> Problems:
    rope = ropes(model.config).get("full_attention")
    if rope and rope.kind == "yarn" and not rope.problem():
        wanted = rope.attention_factor()
        used = model.engine.planner.attention_factor(model.config, rope, model.release)
        if not math.isclose(wanted, used, rel_tol=1e-3):
            message = f"The config asks for {wanted:.3f}, and {model.served_by} uses {used:.3f}."
            yield Problem(message, {"config": wanted, "vllm": used})


@rule(
    "context-length",
    "warning",
    "Up to 0.26 vLLM multiplies the original length by YaRN's factor, and 0.35 takes "
    "max_position_embeddings as it is. A context shorter than the base's refuses long requests.",
    "Set max_position_embeddings to the whole length.",
    fixable=True,
)
def context(model: CheckContext) -> Problems:
    rope, stated = (
        ropes(model.config).get("full_attention"),
        model.config.get("max_position_embeddings"),
    )
    served = model.context_length
    if rope and rope.kind == "yarn" and not rope.problem() and stated:
        if abs((scaled := round(rope.original_length * rope.factor)) - stated) > 1:
            message = (
                f"YaRN gives {rope.original_length} x {rope.factor:g} = {scaled} positions, "
                f"max_position_embeddings is {stated}, and {model.served_by} serves {served}."
            )
            repair = extending(model.config, rope, scaled) if scaled > stated else None
            yield Problem(message, {"scaled": scaled, "stated": stated, "served": served}, repair)
    elif model.base and stated and served < (original := model.base.context_length):
        message = f"{model.served_by} serves {served} tokens, and {original} with the base."
        yield Problem(message, {"served": served, "base": original})


CHECKS = [rope_conflict, rope_invalid, rope_changed, rope_spelling, rope_attention_factor, context]
