"""Rules on what a GGUF file holds. llama.cpp reads that, and not the files beside it."""

from pipeline.checks.check_context import CheckContext
from pipeline.checks.rule import Problem, Problems, rule


@rule(
    "gguf-stale",
    "error",
    "llama.cpp and Ollama read the chat template, the end token and the layers from the GGUF "
    "file, so a correction to the files beside it changes nothing that they serve.",
    "Correct the safetensors model with `tuneship check --fix`, and quantize that again.",
)
def gguf_stale(model: CheckContext) -> Problems:
    if not (file := model.gguf):
        return
    stored = str(file.metadata.get("tokenizer.chat_template", ""))
    if isinstance(model.template, str) and stored.strip() != model.template.strip():
        has = "another chat template than the folder" if stored else "no chat template"
        yield Problem(f"{file.path.name} has {has}.")
    end = file.metadata.get("tokenizer.ggml.eos_token_id")
    if end is not None and model.stops and end not in model.stops:
        stops = ", ".join(map(model.named, model.stops))
        yield Problem(
            f"{file.path.name} ends an answer at {model.named(end)}, and the folder at {stops}.",
            {"stored": end, "expected": model.stops},
        )
    layers, expected = file.setting("block_count"), model.config.get("num_hidden_layers")
    if layers and expected and layers < expected:  # it may add layers that predict further tokens
        yield Problem(f"{file.path.name} has {layers} layers, and config.json {expected}.")


@rule(
    "gguf-not-read",
    "info",
    "The rules on weights need safetensors files, so of a GGUF file only the header is checked.",
    "`tuneship drift` compares the values with the model that it was made from. A run always does.",
)
def gguf_not_read(model: CheckContext) -> Problems:
    if model.gguf:
        yield Problem(
            "The rules on the weights' values and those about vLLM are skipped for GGUF files."
        )


CHECKS = [gguf_stale, gguf_not_read]
