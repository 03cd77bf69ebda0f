"""The tokenizer, template and configs, copied as files: saving them again would rewrite them."""

from collections.abc import Iterator
from pathlib import Path

from pipeline.checkpoint.config import Config, set_everywhere
from pipeline.checkpoint.folder import (
    CONFIG,
    GENERATION,
    OTHER_FILES,
    TEMPLATE,
    TEMPLATE_FILES,
    TOKENIZER,
    TOKENIZER_FILES,
    Checkpoint,
    copy_into,
    matching,
)
from pipeline.checkpoint.rope import ropes
from pipeline.checkpoint.tokenizer import load_tokenizer, stop_ids
from pipeline.errors import BadInput
from pipeline.findings import Finding
from pipeline.merge import rules
from pipeline.merge.sources import MergeInputs
from pipeline.runtime.files import write_json


def _homes(inputs: MergeInputs) -> list[Checkpoint]:
    """Where to look for each file, best first."""
    trained = [home for adapter in inputs.adapters for home in adapter.homes]
    return [*trained, Checkpoint(inputs.base.folder)]


def _has_template(home: Checkpoint) -> bool:
    in_config = home.json(TOKENIZER).get("chat_template")
    return bool(in_config or matching(home.folder, TEMPLATE_FILES))


def _copy_tokenizer(inputs: MergeInputs, out: Path) -> None:
    homes = _homes(inputs)
    vocabulary = next((home for home in homes if home.has_tokenizer), homes[-1])
    copy_into(out, matching(vocabulary.folder, TOKENIZER_FILES))
    if home := next(filter(_has_template, homes), None):
        copy_into(out, matching(home.folder, TEMPLATE_FILES))
        if home != vocabulary and not home.has(TEMPLATE):
            settings = Checkpoint(out).json(TOKENIZER)
            template = home.json(TOKENIZER).get("chat_template")
            write_json(out / TOKENIZER, settings | {"chat_template": template})


def _settle_tokens(inputs: MergeInputs, out: Path, rows: int) -> None:
    merged, base = Checkpoint(out), Checkpoint(inputs.base.folder)
    trained = [
        next((home for home in adapter.homes if home.has_tokenizer), None)
        for adapter in inputs.adapters
    ]
    if not any(trained):
        return
    tokenizer, *others = (
        load_tokenizer(home.folder, inputs.trust_remote_code) for home in trained if home
    )
    vocabulary = tokenizer.get_vocab()
    if any(other.get_vocab() != vocabulary for other in others):
        raise BadInput("The adapters were trained with different vocabularies. Merge one of them.")
    original = load_tokenizer(base.folder, inputs.trust_remote_code) if base.has_tokenizer else None
    inherited = original.get_vocab() if original is not None else {}
    if added := sorted(t for t, id in vocabulary.items() if id >= rows and t not in inherited):
        raise BadInput(
            f"The training tokenizer gives {added[0]!r} the id {vocabulary[added[0]]}, but the "
            f"embedding has {rows} rows and the adapter holds no more. Save it with "
            "save_embedding_layers=True."
        )
    own = stop_ids(merged, tokenizer)
    if lost := [id for id in stop_ids(base, original) if id not in own]:
        write_json(out / GENERATION, merged.json(GENERATION) | {"eos_token_id": [*own, *lost]})


def write_side_files(inputs: MergeInputs, out: Path, rows: int | None, untie: bool) -> None:
    homes = _homes(inputs)
    copy_into(out, matching(inputs.base.folder, OTHER_FILES))
    copy_into(out, [home.folder / GENERATION for home in homes if home.has(GENERATION)][:1])
    _copy_tokenizer(inputs, out)
    if rows is None:
        return
    raw = homes[-1].json(CONFIG)
    if rows != Config(raw).get("vocab_size"):
        set_everywhere(raw, "vocab_size", rows)
    raw.pop("quantization_config", None)  # an MXFP4 base is written dequantized
    if untie:
        set_everywhere(raw, "tie_word_embeddings", False)
    if raw != homes[-1].config.raw:
        write_json(out / CONFIG, raw)
    _settle_tokens(inputs, out, rows)


def training_context(inputs: MergeInputs) -> Iterator[Finding]:
    """axolotl leaves the config that it trained with beside the adapter."""

    def described(config: Config) -> str:
        rope = ropes(config).get("full_attention")
        positions = f"{config.get('max_position_embeddings')} positions"
        return f"{positions}, {rope}" if rope else positions

    *trained, base = _homes(inputs)
    for home in trained:
        if home.has(CONFIG) and described(home.config) != described(base.config):
            yield rules.TRAINING_CONTEXT.found(
                f"Training used {described(home.config)}; the base has {described(base.config)}."
            )
            return
