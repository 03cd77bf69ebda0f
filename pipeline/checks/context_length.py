"""Writing a longer context into a config, so that every supported vLLM reads the same."""

from pathlib import Path

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.rope import Rope, context_length, ropes
from pipeline.checks.rule import Repair, configuring
from pipeline.errors import BadInput


def extending(config: Config, rope: Rope, length: int) -> Repair:
    """Edit the block that is in force: a second one would reset theta."""
    key = (
        "rope_scaling"
        if config.text.get("rope_scaling") or "rope_parameters" not in config.text
        else "rope_parameters"
    )
    block = rope.settings | {
        "rope_type": "yarn",
        "type": "yarn",
        "factor": length / rope.original_length,
        "original_max_position_embeddings": rope.original_length,
    }
    values = {key: block, "rope_theta": rope.theta, "max_position_embeddings": length}
    return configuring(values, ["model_max_length"])


def longer_context(config: Config, length: int) -> Repair | None:
    """None where the model reaches `length` already."""
    own = context_length(config)
    if length <= own:
        return None
    by_layer = ropes(config)
    rope = by_layer.get("full_attention")
    if (
        len(by_layer) != 1
        or not rope
        or rope.kind not in ("default", "yarn")
        or "mrope_section" in rope.settings
    ):
        encoded = f"its rope settings ({rope})" if rope else "its learned positions"
        raise BadInput(
            f"context_length is {length}, the model's is {own}, and YaRN can't extend {encoded}. "
            f"Ask for at most {own}."
        )
    return extending(config, rope, max(length, round(rope.original_length * rope.factor)))


def extend_context(folder: Path, length: int) -> bool:
    if repair := longer_context(Checkpoint(folder).config, length):
        repair(folder)
    return repair is not None
