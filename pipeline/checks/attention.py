"""Does attention compute what it did in training?"""

import math

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.families import EXPERTS, GATED
from pipeline.checks.check_context import CheckContext
from pipeline.checks.rule import Problem, Problems, configuring, restoring, rule
from pipeline.checks.shapes import first_matrix

SCALE_KEYS = (
    *("query_pre_attn_scalar", "attention_multiplier", "attn_logit_softcapping"),
    *("scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
)
WINDOW_KEYS = (
    "sliding_window",
    "use_sliding_window",
    "max_window_layers",
    "sliding_window_pattern",
    "layer_types",
)
SLIGHT = 0.1


def attention_scale(config: Config) -> float | None:
    """What query-key products are multiplied by, in the last layer."""
    if not (size := config.head_dim):
        return None
    if config.family.startswith("granite"):
        return float(config.get("attention_multiplier", 1))
    if config.family in ("gemma2", "gemma3_text"):
        size = config.get("query_pre_attn_scalar")
    elif config.get("kv_lora_rank"):
        size = config.get("qk_nope_head_dim", 0) + config.get("qk_rope_head_dim", 0)
    scale = size**-0.5 if config.get("scale_attn_weights", True) and size else 1.0
    by_depth = config.get("scale_attn_by_inverse_layer_idx")
    return float(scale / (config.get("num_hidden_layers", 1) if by_depth else 1))


@rule(
    "attention-scale",
    "error",
    "Gemma, Granite and GPT-2 set the attention scale in the config, and it need not follow "
    "head_dim. Another value than in training degrades every layer. It is a warning within 10%.",
    "Restore the base's value.",
    fixable=True,
)
def scale_changed(model: CheckContext) -> Problems:
    config, ours = model.config, attention_scale(model.config)
    base = model.base.config if model.base else None
    if base and ours is not None and (theirs := attention_scale(base)):
        keys = [key for key in SCALE_KEYS if config.get(key) != base.get(key)]
        found = ", ".join(f"{key} {config.get(key)} against {base.get(key)}" for key in keys)
        capped = config.get("attn_logit_softcapping", 0) != base.get("attn_logit_softcapping", 0)
        if not math.isclose(ours, theirs, rel_tol=1e-6) or (
            capped and "attn_logit_softcapping" in config.text
        ):
            yield Problem(
                f"The scale is {ours:.4g}, and the base's is {theirs:.4g} "
                f"({found or 'another head size'}).",
                {"scale": ours, "base": theirs},
                restoring(base, keys) if keys else None,
                "warning" if abs(ours / theirs - 1) <= SLIGHT else None,
            )
            return
    is_9b = (config.family, config.get("hidden_size"), config.head_dim) == ("gemma2", 3584, 256)
    if is_9b and config.get("query_pre_attn_scalar") == 224:
        message = "query_pre_attn_scalar is 224, from an early converter; Gemma 2 9B has 256."
        yield Problem(message, {"query_pre_attn_scalar": 224}, None, "warning")


def _stored_head_dim(model: CheckContext) -> float | None:
    heads, output = model.config.get("num_attention_heads"), first_matrix(model, "o_proj")
    known = model.config.family in GATED | EXPERTS
    return output[1] / heads if known and heads and output else None


@rule(
    "head-dim-null",
    "warning",
    "Some loaders fail on a head_dim that is present and null.",
    "Write the number.",
    fixable=True,
)
def head_dim_null(model: CheckContext) -> Problems:
    size = _stored_head_dim(model) or model.config.head_dim
    if model.config.text.get("head_dim", 0) is None and size and size == int(size):
        message = f"head_dim is null; the model's is {int(size)}."
        yield Problem(message, {"head_dim": int(size)}, configuring({"head_dim": int(size)}))


@rule(
    "head-dim-mismatch",
    "error",
    "The heads and their size in the config must multiply to the stored projections.",
    "Restore the base's head_dim, num_attention_heads and num_key_value_heads.",
    fixable=True,
)
def head_dim_mismatch(model: CheckContext) -> Problems:
    config, size, keys = model.config, _stored_head_dim(model), first_matrix(model, "k_proj")
    if not size or not config.head_dim or not config.kv_heads:
        return
    keys_fit = not keys or keys[0] == config.kv_heads * size
    if size != config.head_dim:
        heads = config.get("num_attention_heads")
        # Tensors show only the product, so the head count must be beyond doubt.
        same_heads = model.base and model.base.config.get("num_attention_heads") == heads
        certain = size == int(size) and keys_fit and (same_heads or not config.text.get("head_dim"))
        yield Problem(
            f"{heads} heads of {config.head_dim} need projections {heads * config.head_dim} wide, "
            f"and the stored ones are {size * heads:g}.",
            {"heads": heads, "head_dim": config.head_dim, "stored": size * heads},
            configuring({"head_dim": int(size)}) if certain else None,
        )
    elif keys and not keys_fit:
        message = (
            f"{config.kv_heads} KV heads of {size:g} need {config.kv_heads * size:g} rows in "
            f"k_proj, which has {keys[0]}."
        )
        yield Problem(message, {"kv_heads": config.kv_heads, "rows": keys[0]})


def _window(config: Config) -> str:
    # A window as long as the context cuts nothing off.
    window, layers = config.sliding_window, config.sliding_layers
    cuts = window and layers and window < config.get("max_position_embeddings", math.inf)
    return f"a window of {window} in {layers} layers" if cuts else "no window"


@rule(
    "sliding-window",
    "warning",
    "Another window than in training breaks the model only past that length, where short tests "
    "don't look. Some vLLM versions apply a window even when no layer is listed as sliding.",
    "Restore the base's window settings, or set sliding_window to null if no layer uses it.",
    fixable=True,
)
def sliding_window(model: CheckContext) -> Problems:
    config = model.config
    if (
        model.base
        and config.raw
        and model.base.config.raw
        and _window(config) != _window(model.base.config)
    ):
        yield Problem(
            f"Attention has {_window(config)}; the base has {_window(model.base.config)}.",
            {"sliding_window": config.sliding_window, "base": model.base.config.sliding_window},
            restoring(model.base.config, WINDOW_KEYS),
        )
    elif config.sliding_window and config.get("layer_types") and not config.sliding_layers:
        message = f"sliding_window is {config.sliding_window}, and every layer is full attention."
        # Gemma's config class needs a number here.
        repair = (
            None if config.family.startswith("gemma") else configuring({"sliding_window": None})
        )
        yield Problem(message, {"sliding_window": config.sliding_window}, repair)


CHECKS = [head_dim_null, head_dim_mismatch, scale_changed, sliding_window]
