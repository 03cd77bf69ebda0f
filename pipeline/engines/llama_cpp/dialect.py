"""llama-server's extra request fields and endpoints."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.checkpoint.gguf_file import GgufFile
from pipeline.engines.client import Endpoint, RequestRefused
from pipeline.engines.dialect import Dialect
from pipeline.errors import EnvironmentFailure

NOT_TEXT = "Failed to parse input"  # how older builds refuse an answer that is not UTF-8
CONTROL = 3  # a token's type


def possible_stop_tokens(file: GgufFile) -> list[int]:
    """llama.cpp stops at the file's end tokens, and at control tokens that it knows by name."""
    types = file.metadata.get("tokenizer.ggml.token_type", [])
    named = (file.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom"))
    control = (token for token, kind in enumerate(types) if kind == CONTROL)
    return sorted({*control, *(token for token in named if token is not None)})


class LlamaCppDialect(Dialect):
    """It gives no log-probabilities of a prompt, and its metrics count no requests."""

    # It ignores cache_salt. Turning its cache off would also cost it a shared system prompt.
    marks_prompts = True
    chat_fixes = {
        "tool-call": (
            "llama.cpp derives its parser from the chat template. A newer build may know this one."
        ),
        "reasoning": "Set reasoning-format in llama.cpp's flags, or try a newer build.",
        "json-schema": "llama.cpp's log says whether it could turn the schema into a grammar.",
    }

    def __init__(self, stop_tokens: Sequence[int] = ()) -> None:
        """`stop_tokens` are banned by each request of a fixed length, for a build that needs it."""
        self.bans = [[token, False] for token in stop_tokens]

    def fixed_length_fields(self) -> dict[str, Any]:
        return {"ignore_eos": True, **({"logit_bias": self.bans} if self.bans else {})}

    def sampling_fields(
        self, asked: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> dict[str, Any]:
        fields = {**defaults, **asked}
        if "repetition_penalty" in fields:  # it would ignore that name
            fields["repeat_penalty"] = fields.pop("repetition_penalty")
        if "top_k" in fields:
            fields["top_k"] = max(0, fields["top_k"])
        return fields

    def greedy_fields(self) -> dict[str, Any]:
        return {"temperature": 0, "repeat_penalty": 1}

    def tokens_left(self, endpoint: Endpoint, request: dict[str, Any]) -> int | None:
        chat = self.template_fields(request)
        try:
            text = json.loads(endpoint.request("/apply-template", chat))["prompt"]
            body = {"content": text, "add_special": True}
            tokens = json.loads(endpoint.request("/tokenize", body))["tokens"]
            slot = json.loads(endpoint.request("/props"))["default_generation_settings"]
            return int(slot["n_ctx"]) - len(tokens) - 1
        except (EnvironmentFailure, ValueError, KeyError):
            return None

    def generate_tokens(
        self,
        endpoint: Endpoint,
        prompt: list[int],
        limit: int,
        sampling: Mapping[str, Any] | None = None,
    ) -> tuple[list[int], bool]:
        fields = self.greedy_fields() if sampling is None else self.sampling_fields(sampling, {})
        body = {"prompt": prompt, "n_predict": limit, "return_tokens": True, **fields}
        try:
            answer = json.loads(endpoint.request("/completion", body))
        except RequestRefused as error:
            if NOT_TEXT not in str(error):
                raise
            return [], False  # a fault of the candidate's, and not of the server's
        return answer["tokens"], answer["stop_type"] == "eos"
