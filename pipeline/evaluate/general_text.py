"""The corpus of a run: the user's rows, mixed with general text."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.tokenizer import load_tokenizer, stop_ids
from pipeline.data.corpus import (
    BENCH_PROMPTS,
    Corpus,
    Tokens,
    clip,
    rendered,
    whole_tokens,
    windows,
)
from pipeline.data.reading import read_examples
from pipeline.data.rows import Example
from pipeline.data.splitting import divide, split
from pipeline.errors import BadInput
from pipeline.recipe import Calibration, Quality
from pipeline.record import Record
from pipeline.runtime import progress

SAMPLE_TOKENS = 256
# Prompts for sampling, on many subjects and in several languages.
OPENINGS = (
    *("The history of", "In this tutorial, we", "def ", "Dear", "Researchers have found that"),
    *("Once upon a time", "The court held that", "To make this dish,", "Theorem 1.", "Q: Why"),
    *("The company reported", "SELECT", "Patients with", "Yesterday I", "The river", "#include"),
    *("Die Geschichte", "La ciudad de", "Le gouvernement", "今天", "In the second half,", "Music"),
    *("Step 1:", "According to officials,", "A common mistake is", "The novel", "Water", "In 1"),
)


class GeneralText(Record):
    texts: list[str]

    @property
    def examples(self) -> list[Example]:
        return [Example(text=text) for text in self.texts]


def longest_text(model: Path) -> int:
    """The most tokens that a calibration window or a held-out row may have."""
    return int(Checkpoint(model).config.get("max_position_embeddings", 2048))


def general_tokens_needed(calibration: Calibration, quality: Quality, has_data: bool) -> int:
    share = calibration.general_share if has_data else 1.0
    to_calibrate = round(calibration.samples * share) * calibration.length
    return to_calibrate + general_held_out(quality) * min(quality.length, SAMPLE_TOKENS)


def general_held_out(quality: Quality) -> int:
    return max(2, quality.samples // 2)


def sample_general_text(model: Path, tokens: int, seed: int, compute: Compute) -> GeneralText:
    """Text sampled from the base model, so that calibration covers what that model knows."""
    import torch

    from pipeline.evaluate.generate import generate, load_writer

    tokenizer = load_tokenizer(model, compute.trust_remote_code)
    stops = [*stop_ids(Checkpoint(model), tokenizer), *tokenizer.all_special_ids]
    length = min(SAMPLE_TOKENS, longest_text(model) // 2)
    count = math.ceil(1.1 * tokens / length) + 2  # text may encode shorter than it was sampled
    prompts = [tokenizer.encode(OPENINGS[at % len(OPENINGS)]) for at in range(count)]
    loaded = load_writer(model, prompts, length, compute)
    torch.manual_seed(seed)
    written = generate(
        loaded, prompts, length, compute, sample=True, banned=stops, known=len(tokenizer)
    )
    return GeneralText(
        texts=[
            tokenizer.decode(prompt + text, skip_special_tokens=True)
            for prompt, text in zip(prompts, written, strict=True)
        ]
    )


def read_general(calibration: Calibration) -> list[Example]:
    return read_examples(calibration.general_data) if calibration.general_data else []


def build_corpus(
    model: Path,
    own: list[Example] | None,
    general: list[Example],
    calibration: Calibration,
    quality: Quality,
    trust_remote_code: bool = False,
    *,
    evaluation_rows: list[Example] | None = None,
    held_out: int = BENCH_PROMPTS,
) -> Corpus:
    """Calibration windows and held-out rows. With no `own` rows, both are general text.

    `evaluation_rows` are held out in place of a share of `own`.
    """
    tokenizer = load_tokenizer(model, trust_remote_code)
    longest = longest_text(model)
    length = min(calibration.length, longest)

    def tokens(examples: list[Example]) -> Iterator[Tokens]:
        rows = (whole_tokens(example, tokenizer) for example in examples)
        return (row for row in rows if len(row) > 1)

    general_rest, general_held = list[Example](), list[Example]()
    if general:
        general_rest, general_held = split(general, general_held_out(quality), calibration.seed)
    rest, held = general_rest, general_held
    mixed_in: list[Tokens] = []
    count, overlap = max(quality.samples, held_out), 0
    if evaluation_rows or own:
        unjudged, held, overlap = divide(own or [], evaluation_rows, count, calibration.seed)
        rest = unjudged if own else rest
        if not rest:  # every prompt is shared, so only general text is left to calibrate on
            rest, general_rest = general_rest, []
        if not rest and own:
            raise BadInput(
                "Every prompt in the data is in the evaluation data too, so no row is left to "
                "calibrate on. Remove `evaluation.data`, and rows are held out from the data."
            )
    if own and general_rest:
        wanted = round(calibration.samples * calibration.general_share)
        mixed_in = windows(tokens(general_rest), wanted, length)
    packed = windows(tokens(rest), calibration.samples - len(mixed_in), length) + mixed_in
    if len(packed) < calibration.samples:
        progress.log.info(
            "The text fills %d of the %d calibration windows.", len(packed), calibration.samples
        )
    if not (rows := [clip(row, longest) for row in rendered(held, tokenizer)]):
        raise BadInput("The held-out rows are each a single token, too short to measure on.")
    kept = min(quality.length, longest)
    return Corpus(
        calibration=packed or [[token for row in tokens(rest) for token in row][:length]],
        held_out=rows,
        general=[row[:kept] for row in islice(tokens(general_held), quality.samples)]
        if own or evaluation_rows
        else [],
        from_user=bool(own or evaluation_rows),
        overlap=overlap,
    )
