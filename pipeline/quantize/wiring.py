"""Which layer feeds which. Smoothing along a wrong pair ruins a model."""

from dataclasses import replace
from typing import Any

from llmcompressor.modifiers.transform.awq import AWQMapping
from llmcompressor.modifiers.transform.awq import dynamic_mappings as for_awq
from llmcompressor.modifiers.transform.smoothquant import dynamic_mappings as for_smoothquant

from pipeline.checkpoint.layout import TOWER
from pipeline.checkpoint.loading import Model

QKV, GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_GEMMA = {"input_layernorm": QKV, "pre_feedforward_layernorm": GATE_UP}
# Families that llm-compressor takes for Llama, though their norms lie elsewhere.
NORMS: dict[str, dict[str, tuple[str, ...]]] = {
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "phi": {"input_layernorm": (*QKV, "fc1")},
    "starcoder2": {"input_layernorm": QKV, "post_attention_layernorm": ("c_fc",)},
    "gpt_neox": {
        "input_layernorm": ("query_key_value",),
        "post_attention_layernorm": ("dense_h_to_4h",),
    },
    "olmo2": {"up_proj": ("down_proj",)},
}


def _outside_towers(names: Any) -> Any:
    """A vision tower's layers have the language model's names, which confuses the mappings."""
    if isinstance(names, str):
        return names.replace("re:", f"re:(?!{TOWER.pattern})", 1)
    return [_outside_towers(name) for name in names]


def _our_pairs(model: Model) -> list[Any]:
    wiring = NORMS.get(model.config.get_text_config().model_type, {})
    return [
        [[rf"re:.*\.{name}$" for name in fed], rf"re:.*\.{source}$"]
        for source, fed in wiring.items()
    ]


def smoothquant_pairs(model: Model) -> list[Any]:
    return list(
        _outside_towers(_our_pairs(model) or for_smoothquant.get_layer_mappings_from_model(model))
    )


def awq_pairs(model: Model) -> list[Any]:
    pairs = for_awq.get_layer_mappings_from_model(model)
    if type(model).__name__ not in for_awq.AWQ_MAPPING_REGISTRY:
        pairs = [AWQMapping(source, fed) for fed, source in _our_pairs(model)] or pairs
    return [
        replace(
            one,
            smooth_layer=_outside_towers(one.smooth_layer),
            balance_layers=_outside_towers(one.balance_layers),
        )
        for one in pairs
    ]
