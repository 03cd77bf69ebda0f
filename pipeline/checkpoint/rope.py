"""Rotary settings in each of their spellings, and what they come to."""

import math
from dataclasses import dataclass
from typing import Any

from pipeline.checkpoint.config import Config

KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "rope_local_base_freq")
ALIASES = {"su": "longrope", "mrope": "default"}
NEEDS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "longrope": ("short_factor", "long_factor"),
}
LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_sequence_length")


def kind_of(block: dict[str, Any]) -> str:
    kind = str(block.get("rope_type") or block.get("type") or "default")
    return ALIASES.get(kind, kind)


def is_per_layer(block: dict[str, Any]) -> bool:
    return any(isinstance(value, dict) for value in block.values())


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    dim: int
    original_length: int
    settings: dict[str, Any]

    @property
    def factor(self) -> float:
        return float(self.settings.get("factor") or 1)

    def __str__(self) -> str:
        scaled = f", {self.kind} scaling" if self.kind != "default" else ""
        return f"theta {self.theta:g}{scaled}" + (f" x{self.factor:g}" if self.factor != 1 else "")

    def problem(self) -> str | None:
        """Why no frequencies follow from these settings."""
        if not self.theta > 0:
            return "rope_theta is not a positive number"
        for key in NEEDS.get(self.kind, ()):
            value = self.settings.get(key)
            if self.kind == "longrope":
                if not isinstance(value, list) or len(value) != self.dim // 2:
                    return f"longrope needs {key} to list {self.dim // 2} numbers"
            elif not isinstance(value, int | float) or value <= 0:
                return f"{self.kind} scaling needs a positive {key}, and has {value!r}"
        return None

    def frequencies(self) -> list[float]:
        """Radians a position for each rotary pair; for longrope, the short set, then the long."""
        plain = [self.theta ** (-pair / self.dim) for pair in range(0, self.dim, 2)]
        if self.kind == "longrope":
            factors = [*self.settings["short_factor"], *self.settings["long_factor"]]
            return [speed / factor for speed, factor in zip(plain * 2, factors, strict=True)]
        if self.kind == "dynamic":  # vLLM stretches theta once, for the longest context
            stretch = self.factor**2 - self.factor + 1
            return [speed * stretch ** (-2 * i / (self.dim - 2)) for i, speed in enumerate(plain)]
        slowed = [self._slowed_share(pair, speed) for pair, speed in enumerate(plain)]
        return [
            speed * (1 - share + share / self.factor)
            for speed, share in zip(plain, slowed, strict=True)
        ]

    def _slowed_share(self, pair: int, speed: float) -> float:
        if self.kind == "llama3":
            low, high = self.settings["low_freq_factor"], self.settings["high_freq_factor"]
            turns = self.original_length * speed / (2 * math.pi)
            return float(min(1, max(0, (high - turns) / max(high - low, 1e-9))))
        if self.kind == "yarn":
            first = self._pair_turning(self.settings.get("beta_fast") or 32)
            last = self._pair_turning(self.settings.get("beta_slow") or 1)
            if self.settings.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, self.dim - 1)
            return min(1, max(0, (pair - first) / max(last - first, 1e-3)))
        return float(self.kind != "default")

    def _pair_turning(self, turns: float) -> float:
        wavelength = self.original_length / (turns * 2 * math.pi)
        return self.dim * math.log(wavelength) / (2 * math.log(self.theta))

    def attention_factor(self) -> float:
        """What YaRN multiplies queries and keys by."""
        if self.settings.get("attention_factor") is not None:
            return float(self.settings["attention_factor"])
        if self.kind != "yarn" or self.factor <= 1:
            return 1.0
        growth = 0.1 * math.log(self.factor)
        ours, all_dims = self.settings.get("mscale"), self.settings.get("mscale_all_dim")
        return (1 + growth * ours) / (1 + growth * all_dims) if ours and all_dims else 1 + growth


def ropes(config: Config) -> dict[str, Rope]:
    """The settings in force, by layer type. Empty for a model without rotary positions."""
    text = config.text
    dim = config.get("qk_rope_head_dim", config.head_dim)
    if not dim or config.family in ("gpt2", "gpt_bigcode", "opt", "bloom"):
        return {}
    # transformers 5 lets rope_scaling replace rope_parameters whole, theta included.
    block = text.get("rope_scaling") or text.get("rope_parameters") or {}
    if is_per_layer(block):
        blocks = {name: part for name, part in block.items() if isinstance(part, dict)}
    elif local := config.get("rope_local_base_freq"):
        blocks = {"full_attention": block, "sliding_attention": {"rope_theta": local}}
    else:
        blocks = {"full_attention": block}

    def rope(part: dict[str, Any]) -> Rope:
        share = part.get("partial_rotary_factor") or config.get("partial_rotary_factor", 1)
        length = config.get("original_max_position_embeddings") or part.get(
            "original_max_position_embeddings", config.get("max_position_embeddings", 2048)
        )
        theta = part.get("rope_theta") or config.get("rope_theta", 10000)
        theta = float(theta) if isinstance(theta, int | float) else math.nan
        return Rope(kind_of(part), theta, int(dim * share), length, part)

    return {name: rope(part) for name, part in blocks.items()}


def length_scaling(config: Config) -> Rope | None:
    """The valid rotary settings that bear on the context length. Gemma 3's is already scaled."""
    rope = ropes(config).get("full_attention")
    return None if not rope or rope.problem() or config.family.startswith("gemma3") else rope


def context_length(config: Config) -> int:
    """The longest sequence that the config allows. An engine's Planner may read it otherwise."""
    lengths = [config.get(key) for key in LENGTH_KEYS if config.get(key)]
    length = int(config.get("model_max_length") or min(lengths, default=2048))
    rope = length_scaling(config)
    return int(length * rope.factor) if rope and rope.kind in ("linear", "dynamic") else length
