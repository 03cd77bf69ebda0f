"""Are the tokenizer and its chat template there, and do they suit the weights?"""

import numpy as np

from pipeline.checkpoint.folder import (
    TEMPLATE,
    TEMPLATE_FILES,
    TOKENIZER,
    TOKENIZER_FILES,
    matching,
)
from pipeline.checkpoint.tensors import FLOATS, Slot
from pipeline.checks.check_context import ANSWER, QUESTION, CheckContext
from pipeline.checks.rule import Problem, Problems, copying, rule, setting
from pipeline.checks.scan import read_rows
from pipeline.errors import BadInput
from pipeline.findings import some

COMPARED_ROWS = 512


@rule(
    "tokenizer-missing",
    "error",
    "vLLM reads the tokenizer from the model's folder.",
    "Copy the training tokenizer's files beside the weights. --fix takes the base's.",
    fixable=True,
)
def tokenizer_missing(model: CheckContext) -> Problems:
    if model.has_weights and not model.files.has_tokenizer:
        repair = None
        if model.base and model.base.files.has_tokenizer:
            theirs = matching(model.base.files.folder, TOKENIZER_FILES)
            if model.base.config.get("vocab_size") == model.config.get("vocab_size"):
                repair = copying([path for path in theirs if not model.files.has(path.name)])
        yield Problem("The folder has weights and no tokenizer.", repair=repair)


@rule(
    "tokenizer-unreadable",
    "error",
    "A tokenizer that doesn't load here won't load in vLLM. It is a warning where it needs code "
    "of its own that was not allowed to run.",
    "Copy the tokenizer's files again from training, or allow its code with trust_remote_code.",
)
def tokenizer_unreadable(model: CheckContext) -> Problems:
    if isinstance(model.loaded_tokenizer, BadInput):
        own_code = "auto_map" in model.files.json(TOKENIZER) and not model.trust_remote_code
        yield Problem(str(model.loaded_tokenizer), severity="warning" if own_code else None)


@rule(
    "tokenizer-class",
    "warning",
    "transformers 5 saves a class name that version 4 can't load.",
    "Set tokenizer_class to PreTrainedTokenizerFast, which both versions know.",
    fixable=True,
)
def tokenizer_class(model: CheckContext) -> Problems:
    if (name := model.files.json(TOKENIZER).get("tokenizer_class")) == "TokenizersBackend":
        repair = setting(TOKENIZER, tokenizer_class="PreTrainedTokenizerFast")
        yield Problem(f"tokenizer_class is {name}.", {"tokenizer_class": name}, repair)


@rule(
    "chat-template-missing",
    "error",
    "vLLM refuses chat requests to a model without a template. Exporters that copy only JSON "
    "files drop chat_template.jinja. It is a warning unless the base has one.",
    "Put the template that training used in chat_template.jinja. --fix takes the base's.",
    fixable=True,
)
def chat_template_missing(model: CheckContext) -> Problems:
    if not model.files.has_tokenizer or model.template:
        return
    if model.base and model.base.template:
        files = matching(model.base.files.folder, TEMPLATE_FILES)
        repair = copying(files) if files else setting(TOKENIZER, chat_template=model.base.template)
        yield Problem("The base has a chat template, and this model has none.", repair=repair)
    else:
        yield Problem("There is no chat template, so only completions work.", severity="warning")


@rule(
    "chat-template-conflict",
    "warning",
    "Current readers take chat_template.jinja, and older ones the copy in tokenizer_config.json.",
    "Make the two equal. --fix keeps chat_template.jinja.",
    fixable=True,
)
def chat_template_conflict(model: CheckContext) -> Problems:
    copy = model.files.json(TOKENIZER).get("chat_template")
    if (
        model.files.has(TEMPLATE)
        and isinstance(copy, str)
        and copy.strip() != str(model.template).strip()
    ):
        message = f"{TEMPLATE} and {TOKENIZER} hold different templates."
        yield Problem(message, repair=setting(TOKENIZER, chat_template=model.template))


@rule(
    "chat-template-broken",
    "error",
    "The template must render a question and its answer.",
    "Restore the template that training used.",
)
def chat_template_broken(model: CheckContext) -> Problems:
    if isinstance(model.rendering, Exception):
        yield Problem(f"Rendering two turns fails: {model.rendering}.")
    elif model.rendering is not None and not (
        QUESTION in model.rendering and ANSWER in model.rendering
    ):
        # A vision model's template may take only lists of parts, which vLLM then gives it.
        severity = "warning" if model.config.is_multimodal else None
        yield Problem("The template leaves out the text of a turn.", severity=severity)  # type: ignore[arg-type]


@rule(
    "double-bos",
    "warning",
    "The template writes a BOS token and the tokenizer adds another. vLLM's chat endpoint avoids "
    "that; its completions endpoint and most training scripts don't.",
    "Encode rendered text with add_special_tokens=false. Leave the template as it is.",
)
def double_bos(model: CheckContext) -> Problems:
    if isinstance(model.rendering, str) and (tokenizer := model.tokenizer) is not None:
        bos = tokenizer.bos_token_id
        if tokenizer.encode(model.rendering)[:2] == [bos, bos]:
            message = f"A rendered prompt, encoded as usual, starts with {model.named(bos)} twice."
            yield Problem(message, {"bos_token_id": bos})


def _untrained(matrix: Slot, ids: list[int], added: list[int]) -> list[int]:
    """Rows that no example moved are near zero, or nearly equal to other such rows."""
    height = matrix.shape[0]
    usual = np.linalg.norm(
        read_rows(matrix, range(0, height, max(1, height // COMPARED_ROWS))), axis=1
    )
    spare = {*added[-COMPARED_ROWS:], *range(max(0, height - 16), height), *ids}
    others = sorted(id for id in spare if id < height)
    ours, theirs = read_rows(matrix, ids), read_rows(matrix, others)
    near = 0.02 * np.median(usual)
    return [
        id
        for id, row in zip(ids, ours, strict=True)
        if np.linalg.norm(row) < near or (np.linalg.norm(theirs - row, axis=1) < near).sum() > 1
    ]


@rule(
    "untrained-special-token",
    "warning",
    "A base model's chat tokens were never trained, and LoRA on the inner layers doesn't reach "
    "their rows. The model then can't tell them apart, or can't write its end of turn.",
    "Train again with trainable_token_indices or modules_to_save, or start from the instruct "
    "model.",
)
def untrained_special_token(model: CheckContext) -> Problems:
    if model.tokenizer is None or not model.template_tokens:
        return
    added = sorted(model.tokenizer.added_tokens_decoder)
    sides = [
        ("embedding", model.embedding, model.template_tokens),
        ("head", model.head, (model.turn_end or [])[:1]),
    ]
    for side, matrix, ids in sides:
        if matrix and matrix.dtype in FLOATS and len(matrix.shape) == 2:
            inside = sorted({id for id in ids if id < matrix.shape[0]})
            if found := _untrained(matrix, inside, added):
                message = (
                    f"The {side} rows of {some(map(model.named, found))} are near zero or copies "
                    "of others."
                )
                yield Problem(message, {"ids": found, "side": side})


CHECKS = [
    tokenizer_missing,
    tokenizer_unreadable,
    tokenizer_class,
    chat_template_missing,
    chat_template_conflict,
    chat_template_broken,
    double_bos,
    untrained_special_token,
]
