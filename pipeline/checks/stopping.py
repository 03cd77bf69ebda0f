"""Will the server stop where the model ends its answer?"""

from pipeline.checkpoint.folder import CONFIG, GENERATION
from pipeline.checkpoint.tokenizer import id_list
from pipeline.checks.check_context import CheckContext
from pipeline.checks.rule import Problem, Problems, Repair, copying, rule, setting
from pipeline.findings import some

SAMPLING_DEFAULTS = {"temperature": 1, "top_p": 1, "top_k": 50, "typical_p": 1, "min_p": None}


def _stopping_at(model: CheckContext, more: list[int]) -> Repair:
    return setting(GENERATION, eos_token_id=[*model.stops, *more])


def _lost_stops(model: CheckContext) -> list[int]:
    if not model.base:
        return []
    # Without our tokenizer, its eos is unknown, so only what the configs list can be compared.
    theirs = model.base.stops if model.tokenizer is not None else model.base.listed_stops
    return [id for id in theirs if id not in model.stops]


@rule(
    "generation-config-missing",
    "error",
    "Without generation_config.json, vLLM takes its stop tokens from config.json and loses the "
    "sampling defaults. It is a warning where no stop token is lost.",
    "Copy the base's generation_config.json.",
    fixable=True,
)
def generation_config_missing(model: CheckContext) -> Problems:
    if model.base and model.base.files.has(GENERATION) and not model.files.has(GENERATION):
        lost = _lost_stops(model)
        message = f"The base has a {GENERATION}, and this model has none."
        if lost:
            message += f" It no longer stops at {some(map(model.named, lost))}."
        repair = copying([model.base.files.folder / GENERATION])
        yield Problem(message, {"lost": lost}, repair, None if lost else "warning")


@rule(
    "turn-end-not-stop",
    "error",
    "vLLM stops at the tokenizer's eos and at the ids in generation_config.json. If the template "
    "closes a turn with another token, the model talks on to the length limit.",
    "Add the token's id to eos_token_id in generation_config.json.",
    fixable=True,
)
def turn_end_not_stop(model: CheckContext) -> Problems:
    if model.turn_end and (closer := model.turn_end[0]) not in model.stops:
        stops = some(map(model.named, model.stops)) or "nothing"
        message = (
            f"The template ends an answer with {model.named(closer)}, and the model stops at "
            f"{stops}."
        )
        stops_later = set(model.turn_end) & set(model.stops)
        values = {"turn_end": closer, "stop_ids": model.stops}
        yield Problem(
            message, values, _stopping_at(model, [closer]), "warning" if stops_later else None
        )


@rule(
    "turn-end-missing",
    "warning",
    "A model learns to stop from the token that the template puts after each answer.",
    "End each answer with the eos token in the template, and train with that.",
)
def turn_end_missing(model: CheckContext) -> Problems:
    if model.turn_end == []:
        yield Problem("The template puts no special token after an answer.")


@rule(
    "stop-token-lost",
    "warning",
    "A fine-tune can still write any token that its base ended on.",
    "Add the base's stop tokens to eos_token_id in generation_config.json.",
    fixable=True,
)
def stop_token_lost(model: CheckContext) -> Problems:
    if model.base and (model.files.has(GENERATION) or not model.base.files.has(GENERATION)):
        ours, theirs = model.tokenizer, model.base.tokenizer
        lost = [
            id
            for id in _lost_stops(model)
            if ours is None or theirs is None or model.named(id) == model.base.named(id)
        ]
        if lost:
            message = f"The base stops at {some(map(model.named, lost))}, and this model doesn't."
            yield Problem(
                message, {"lost": lost, "stop_ids": model.stops}, _stopping_at(model, lost)
            )


@rule(
    "no-stop-token",
    "error",
    "With no stop token, every answer runs to the length limit.",
    "Set eos_token in tokenizer_config.json, or eos_token_id in generation_config.json.",
)
def no_stop_token(model: CheckContext) -> Problems:
    if model.tokenizer is not None and not model.stops and not model.turn_end:
        yield Problem("Neither the tokenizer nor the configs name an eos token.")


@rule(
    "pad-is-eos",
    "warning",
    "A collator that masks padding by its id also hides every end of turn from the loss, and the "
    "model never learns to stop. Many healthy models share the id, so a run tests the model "
    "itself (never-stops).",
    "If answers don't end, train again with a separate pad token. Changing it now repairs nothing.",
)
def pad_is_eos(model: CheckContext) -> Problems:
    if model.tokenizer is not None:
        pad, ends = (
            model.tokenizer.pad_token_id,
            (model.turn_end or [model.tokenizer.eos_token_id])[:1],
        )
    else:
        pad, ends = model.config.get("pad_token_id"), id_list(model.config.get("eos_token_id"))
    if pad is not None and pad in ends:
        yield Problem(f"{model.named(pad)} both pads and ends an answer.", {"pad_token_id": pad})


@rule(
    "generation-config-invalid",
    "warning",
    "transformers refuses to save a generation config that has sampling values while sampling is "
    "off. vLLM uses the values regardless.",
    "Set do_sample to true, or remove the sampling values.",
    fixable=True,
)
def generation_config_invalid(model: CheckContext) -> Problems:
    settings = model.files.json(GENERATION)
    given = {
        k: settings[k]
        for k, usual in SAMPLING_DEFAULTS.items()
        if settings.get(k) not in (None, usual)
    }
    if given and not settings.get("do_sample"):
        greedy = given.get("temperature") == 0 or given.get("top_k") == 1
        message = f"do_sample is not true, beside {some(f'{k} {v}' for k, v in given.items())}."
        yield Problem(message, given, None if greedy else setting(GENERATION, do_sample=True))


@rule(
    "generation-length-cap",
    "warning",
    "vLLM makes max_new_tokens a limit for the whole server, which no request can raise.",
    "Remove max_new_tokens from generation_config.json, unless you mean that limit.",
)
def generation_length_cap(model: CheckContext) -> Problems:
    if cap := model.files.json(GENERATION).get("max_new_tokens"):
        yield Problem(f"No answer can be longer than {cap} tokens.", {"max_new_tokens": cap})


@rule(
    "token-id-range",
    "error",
    "A token id with no embedding row crashes the server, and such a stop token never appears. "
    "It is a warning for a special token that nothing uses.",
    "Merge with the adapter's embedding rows (save_embedding_layers=True), or correct the id.",
)
def token_id_range(model: CheckContext) -> Problems:
    rows = model.embedding.shape[0] if model.embedding else model.config.get("vocab_size")
    if not rows:
        return
    for file, settings in ((CONFIG, model.config.text), (GENERATION, model.files.json(GENERATION))):
        for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            least = -1 if key == "pad_token_id" else 0
            if wrong := [id for id in id_list(settings.get(key)) if not least <= id < rows]:
                # vLLM reads no bos id, and config.json's eos only for want of a generation config.
                unread = key == "bos_token_id" or (
                    file == CONFIG and key == "eos_token_id" and model.files.has(GENERATION)
                )
                message = f"{file} has {key} {wrong[0]}, and the vocabulary has {rows} rows."
                yield Problem(
                    message, {key: wrong, "rows": rows}, None, "warning" if unread else None
                )
    if (tokenizer := model.tokenizer) is not None and (
        past := sorted(id for id in tokenizer.get_vocab().values() if id >= rows)
    ):
        used = {*model.template_tokens, *model.stops, tokenizer.bos_token_id}
        added = tokenizer.added_tokens_decoder
        idle = all(id in added and added[id].special and id not in used for id in past)
        message = (
            f"The tokenizer has {some(map(model.named, past))}, past the {rows} embedding rows."
        )
        yield Problem(
            message, {"highest_id": past[-1], "rows": rows}, None, "warning" if idle else None
        )


CHECKS = [
    generation_config_missing,
    turn_end_not_stop,
    turn_end_missing,
    stop_token_lost,
    no_stop_token,
    pad_is_eos,
    generation_config_invalid,
    generation_length_cap,
    token_id_range,
]
