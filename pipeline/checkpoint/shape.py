"""A model's matrices as vLLM builds them: fused, and cut for one tensor-parallel rank."""

import math
from dataclasses import dataclass

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.families import EXPERTS, GATED, PLAIN


class Refused(Exception):
    """vLLM won't serve this, for the reason given."""


@dataclass(frozen=True)
class Linear:
    name: str
    inputs: int
    parts: tuple[int, ...]  # the outputs of each matrix that is fused into it
    cut: int = 1  # ranks that share its inputs
    split: int = 1  # ranks that share its outputs
    copies: int = 1  # in the whole model
    active: int = 1  # of those, how many one token uses

    @property
    def outputs(self) -> int:
        return sum(self.parts)

    @property
    def size(self) -> int:
        return self.inputs * self.outputs

    @property
    def is_expert(self) -> bool:
        return self.name.startswith("experts")

    def width(self) -> str:
        wide = f"{self.name} is {self.inputs * self.cut} wide"
        if self.cut > 1:
            return f"{wide}, so at tensor-parallel {self.cut} a rank gets {self.inputs}"
        return wide


@dataclass(frozen=True)
class Shape:
    """One rank's share."""

    linears: list[Linear]
    embedding: int  # values in the embedding, and as many in the head
    tied: bool
    small: int  # norms, routers and position tables
    kv_values: int  # for one token
    attention_width: int  # query values for one token, over all layers
    hidden: int
    vocabulary: int


def _mlp(
    prefix: str, hidden: int, width: int, gated: bool, tp: int, copies: int, active: int
) -> list[Linear]:
    if width % tp:
        raise Refused(f"Tensor-parallel {tp} does not divide the MLP's width of {width}.")
    up = prefix + ("gate_up_proj" if gated else "up_proj")
    parts = (width // tp, width // tp) if gated else (width // tp,)
    return [
        Linear(up, hidden, parts, 1, tp, copies, active),
        Linear(f"{prefix}down_proj", width // tp, (hidden,), tp, 1, copies, active),
    ]


def _feed_forward(config: Config, hidden: int, layers: int, tp: int) -> list[Linear]:
    width = config.get("intermediate_size", 4 * hidden)
    if config.family not in EXPERTS:
        return _mlp("", hidden, width, config.family in GATED, tp, layers, layers)
    step, dense_only = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    sparse = sum((at + 1) % step == 0 and at not in dense_only for at in range(layers))
    copies, active = (sparse * config.get(key) for key in ("num_experts", "num_experts_per_tok"))
    linears = _mlp(
        "experts.", hidden, config.get("moe_intermediate_size", width), True, tp, copies, active
    )
    if shared := config.get("shared_expert_intermediate_size"):
        linears += _mlp("shared_expert.", hidden, shared, True, tp, sparse, sparse)
    if dense := layers - sparse:
        linears += _mlp("", hidden, width, True, tp, dense, dense)
    return linears


def shape_of(config: Config, tp: int) -> Shape | None:
    """None for an architecture that we can't size."""
    needed = ["hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size"]
    if config.family in GATED:
        needed.append("intermediate_size")
    if config.family in EXPERTS:
        needed += ["num_experts", "num_experts_per_tok"]
    if config.family not in GATED | PLAIN | EXPERTS or not all(map(config.get, needed)):
        return None
    hidden, layers, heads, vocabulary = map(config.get, needed[:4])
    kv_heads, head_dim = config.kv_heads, config.head_dim
    assert kv_heads and head_dim
    if heads % tp:
        raise Refused(f"Tensor-parallel {tp} does not divide the {heads} attention heads.")
    if kv_heads % tp and tp % kv_heads:
        raise Refused(f"Tensor-parallel {tp} and {kv_heads} KV heads: one must divide the other.")
    queries, keys = heads // tp * head_dim, max(1, kv_heads // tp) * head_dim
    positions = config.get("max_position_embeddings", 0)
    return Shape(
        linears=[
            Linear("qkv_proj", hidden, (queries, keys, keys), 1, tp, layers, layers),
            Linear("o_proj", queries, (hidden,), tp, 1, layers, layers),
            *_feed_forward(config, hidden, layers, tp),
        ],
        embedding=math.ceil(vocabulary / 64) * 64 * hidden // tp,
        tied=bool(config.get("tie_word_embeddings")),
        small=layers * hidden * (2 + config.get("num_experts", 0))
        + positions * (hidden if config.family == "gpt2" else head_dim),
        kv_values=2 * layers * keys,
        attention_width=layers * queries,
        hidden=hidden,
        vocabulary=vocabulary,
    )
