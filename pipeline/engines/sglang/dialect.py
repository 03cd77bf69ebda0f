"""SGLang's extra request fields and its metrics."""

import json
from collections.abc import Mapping
from typing import Any

from pipeline.engines.client import Endpoint
from pipeline.engines.dialect import Dialect
from pipeline.engines.speculation import MOST_TOKENS
from pipeline.errors import EnvironmentFailure

# A request can't fill the context: SGLang keeps two tokens of it, or room for a step's draft.
RESERVED_TOKENS = MOST_TOKENS + 1


class SglangDialect(Dialect):
    metric_names = {
        "requests": "sglang:num_requests_total",
        "queue_s": "sglang:queue_time_seconds_sum",
        "preemptions": "sglang:num_retracted_requests_total",
        "prefix_hits": "sglang:cached_tokens_total",
        "prefix_queries": "sglang:prompt_tokens_total",
        "prompt_tokens": "sglang:prompt_tokens_total",
        "output_tokens": "sglang:generation_tokens_total",
        "kv_use": "sglang:token_usage",
    }
    chat_fixes = {
        "tool-call": "Set tool-call-parser in SGLang's flags to the parser for this format.",
        "reasoning": (
            "Set reasoning-parser in SGLang's flags to the parser for this model's format, or to "
            "null if the model doesn't think."
        ),
        "json-schema": "SGLang's log says whether its grammar backend works and takes the schema.",
    }

    def counters(self, totals: Mapping[str, float]) -> dict[str, float]:
        """SGLang counts neither a request's phases nor the accepted tokens, so they are derived.

        Its own gauge of acceptance covers only the last few steps.
        """
        counters = super().counters(totals)
        if "requests" not in counters:
            return counters
        # A counter appears only once it has counted something.
        counters = {"preemptions": 0.0, "prefix_hits": 0.0} | counters
        first_token = totals.get("sglang:time_to_first_token_seconds_sum", 0)
        counters["prefill_s"] = first_token - counters.get("queue_s", 0)
        counters["decode_s"] = totals.get("sglang:e2e_request_latency_seconds_sum", 0) - first_token
        if steps := totals.get("sglang:spec_verify_calls_total"):
            # The prefill gives an answer's first token, and each step one of the model's own.
            counters["drafts"] = steps
            counters["accepted"] = counters["output_tokens"] - counters["requests"] - steps
        return counters

    def fixed_length_fields(self) -> dict[str, Any]:
        return {"ignore_eos": True}

    def cache_isolation_fields(self, salt: str) -> dict[str, Any]:
        return {"cache_salt": salt}

    def sampling_fields(
        self, asked: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> dict[str, Any]:
        """SGLang refuses a top_k of 0, which elsewhere means all tokens."""
        fields = super().sampling_fields(asked, defaults)
        return fields | {"top_k": -1} if fields.get("top_k") == 0 else fields

    def greedy_fields(self) -> dict[str, Any]:
        return {"temperature": 0, "repetition_penalty": 1}

    def tokens_left(self, endpoint: Endpoint, request: dict[str, Any]) -> int | None:
        """The length in /tokenize's reply is the tokenizer's, and not the server's."""
        body = self.template_fields(request)
        try:
            count = json.loads(endpoint.request("/tokenize", body))["count"]
            context = json.loads(endpoint.request("/v1/models"))["data"][0]["max_model_len"]
            return int(context - count - RESERVED_TOKENS)
        except (EnvironmentFailure, ValueError, KeyError):
            return None

    def prompt_logprobs(self, endpoint: Endpoint, tokens: list[int]) -> list[dict[int, float]]:
        """From the native route, since the OpenAI one names tokens by their text."""
        body = {
            "input_ids": tokens,
            "sampling_params": {"max_new_tokens": 1, "temperature": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
            "top_logprobs_num": 1,
        }
        reply = json.loads(endpoint.request("/generate", body))["meta_info"]
        positions = zip(
            reply["input_token_logprobs"][1:], reply["input_top_logprobs"][1:], strict=True
        )
        return [{token: logprob for logprob, token, _ in (own, *top)} for own, top in positions]

    def generate_tokens(
        self,
        endpoint: Endpoint,
        prompt: list[int],
        limit: int,
        sampling: Mapping[str, Any] | None = None,
    ) -> tuple[list[int], bool]:
        sampling = self.greedy_fields() if sampling is None else self.sampling_fields(sampling, {})
        choice = endpoint.complete(
            prompt=prompt, **{"max_tokens": limit, "return_token_ids": True, **sampling}
        )
        return choice["token_ids"], choice["finish_reason"] == "stop"
