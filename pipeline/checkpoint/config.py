"""config.json as vLLM reads it, without importing transformers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pipeline.errors import BadInput
from pipeline.runtime.files import read_json

SPELLINGS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "intermediate_size": ("n_inner",),
    "max_position_embeddings": ("n_positions",),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "dtype": ("torch_dtype",),
}
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256}
_GEMMA2 = _GEMMA | {"query_pre_attn_scalar": 256, "sliding_window": 4096}
# What a family's config class assumes for a key that the file leaves out.
CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2
    | {
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "max_position_embeddings": 131072,
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
    },
    "gpt2": {"tie_word_embeddings": True},
    "cohere": {"tie_word_embeddings": True},
    "starcoder2": {"tie_word_embeddings": True},
    "smollm3": {"tie_word_embeddings": True, "rope_theta": 2e6},
    "qwen3": {"head_dim": 128},
    "mixtral": {"rope_theta": 1e6},
}
SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size", "head_dim")


@dataclass(frozen=True)
class Config:
    raw: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> Self:
        config = cls(read_json(path))
        for key in (*SIZES, "num_key_value_heads", "max_position_embeddings"):
            value = config.get(key)
            if value is not None and (not isinstance(value, int) or value <= 0):
                raise BadInput(f"{path}: {key} is {value!r}; expected a positive whole number.")
        for key in ("rope_scaling", "rope_parameters", "quantization_config"):
            if not isinstance(config.get(key, {}), dict):
                raise BadInput(f"{path}: {key} is {config.get(key)!r}; expected an object or null.")
        return config

    @property
    def text(self) -> dict[str, Any]:
        """The language model's part of the file."""
        nested = self.raw.get("text_config")
        return nested if isinstance(nested, dict) else self.raw

    @property
    def is_multimodal(self) -> bool:
        return "vision_config" in self.raw or "audio_config" in self.raw

    @property
    def family(self) -> str:
        return str(self.text.get("model_type") or self.raw.get("model_type") or "unknown")

    def get(self, key: str, default: Any = None) -> Any:
        for section in (self.text, self.raw, CLASS_DEFAULTS.get(self.family, {})):
            for spelling in (key, *SPELLINGS.get(key, ())):
                if section.get(spelling) is not None:
                    return section[spelling]
        return default

    @property
    def dtype(self) -> str | None:
        return str(dtype).removeprefix("torch.") if (dtype := self.get("dtype")) else None

    @property
    def head_dim(self) -> int | None:
        hidden, heads = self.get("hidden_size"), self.get("num_attention_heads")
        derived = hidden // heads if hidden and heads else None
        return int(dim) if (dim := self.get("head_dim", derived)) else None

    @property
    def kv_heads(self) -> int | None:
        heads = self.get("num_key_value_heads", self.get("num_attention_heads"))
        return int(heads) if heads else None

    @property
    def sliding_window(self) -> int | None:
        """The window in force. Qwen names one even while it is switched off."""
        switch = self.get("use_sliding_window", not self.family.startswith("qwen"))
        return int(window) if switch and (window := self.get("sliding_window")) else None

    @property
    def sliding_layers(self) -> int:
        layers = int(self.get("num_hidden_layers", 0))
        if not self.sliding_window:
            return 0
        if types := self.get("layer_types"):
            return sum(kind == "sliding_attention" for kind in types)
        if self.family.startswith("qwen"):
            return max(0, layers - int(self.get("max_window_layers", 28)))
        period = {"gemma2": 2, "gemma3_text": self.get("sliding_window_pattern", 6)}
        return layers - (layers // period[self.family] if self.family in period else 0)


def set_everywhere(raw: dict[str, Any], key: str, value: Any) -> None:
    """Set a key that a multimodal config may hold at its top, in its text part, or both."""
    text = Config(raw).text
    text[key] = value
    if key in raw or key == "tie_word_embeddings":
        raw[key] = value
