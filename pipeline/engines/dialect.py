"""What a server offers beyond OpenAI's protocol: extra request fields, and metrics."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.engines.client import Endpoint

# Each sampling setting at the value that leaves the model's probabilities as they are.
NEUTRAL_SAMPLING: dict[str, float] = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


class Dialect:
    """A server that speaks only OpenAI's protocol. An engine overrides what it adds."""

    # The engine's metric for each of the counters in engines/metrics.py.
    metric_names: dict[str, str] = {}
    # By the name of a chat check, a sentence on what to do about its fault.
    chat_fixes: dict[str, str] = {}
    # For a server with no field that isolates its prefix cache: probes start each prompt with a
    # mark, which changes with each pass over the prompts.
    marks_prompts = False
    has_completions = True  # False: it answers only chats

    def counters(self, totals: Mapping[str, float]) -> dict[str, float]:
        """tuneship's counters, from the server's metrics by their own names."""
        names = self.metric_names
        return {ours: totals[theirs] for ours, theirs in names.items() if theirs in totals}

    def stream_fields(self) -> dict[str, Any]:
        """Request fields for a streamed answer that ends with its token counts."""
        return {"stream": True, "stream_options": {"include_usage": True}}

    def fixed_length_fields(self) -> dict[str, Any]:
        """Request fields that make an answer run to its token limit."""
        return {}

    def cache_isolation_fields(self, salt: str) -> dict[str, Any]:
        """Request fields that keep requests with different salts from sharing a prefix cache."""
        return {}

    def sampling_fields(
        self, asked: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> dict[str, Any]:
        """A probe's sampling, in the server's names. `defaults` is the model's, for all the rest.

        Servers have defaults of their own, so every setting is spelled out.
        """
        return {**defaults, **asked}

    def prompt_field(self, tokens: list[int]) -> list[int] | str:
        """These tokens as the prompt of a completion."""
        return tokens

    def greedy_fields(self) -> dict[str, Any]:
        """Request fields that override every sampling default of the model."""
        return {"temperature": 0}

    @staticmethod
    def template_fields(request: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of a chat request from which the chat template renders its prompt."""
        keys = ("messages", "tools", "chat_template_kwargs")
        return {key: request[key] for key in keys if key in request}

    def tokens_left(self, endpoint: "Endpoint", request: dict[str, Any]) -> int | None:
        """The room in the context for the answer to a chat request. None if it is unknown."""
        return None

    def prompt_logprobs(
        self, endpoint: "Endpoint", tokens: list[int]
    ) -> list[dict[int, float]] | None:
        """For each token after the first, its log-probability and that of the likeliest token.

        None if the server can't give them.
        """
        return None

    def generate_tokens(
        self,
        endpoint: "Endpoint",
        prompt: list[int],
        limit: int,
        sampling: Mapping[str, Any] | None = None,
    ) -> tuple[list[int], bool] | None:
        """An answer's tokens, and whether it stopped by itself. None if it gives no ids.

        It is greedy unless `sampling` is given.
        """
        return None
