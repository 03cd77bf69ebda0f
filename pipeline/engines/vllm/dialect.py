"""vLLM's extra request fields and its metrics."""

import json
from collections.abc import Mapping
from typing import Any

from pipeline.engines.client import Endpoint
from pipeline.engines.dialect import Dialect
from pipeline.engines.metrics import MOST_POSITIONS
from pipeline.errors import EnvironmentFailure


class VllmDialect(Dialect):
    metric_names = {
        "requests": "vllm:request_queue_time_seconds_count",
        "queue_s": "vllm:request_queue_time_seconds_sum",
        "prefill_s": "vllm:request_prefill_time_seconds_sum",
        "decode_s": "vllm:request_decode_time_seconds_sum",
        "preemptions": "vllm:num_preemptions_total",
        "prefix_hits": "vllm:prefix_cache_hits_total",
        "prefix_queries": "vllm:prefix_cache_queries_total",
        "prompt_tokens": "vllm:prompt_tokens_total",
        "output_tokens": "vllm:generation_tokens_total",
        "kv_use": "vllm:kv_cache_usage_perc",
        "drafts": "vllm:spec_decode_num_drafts_total",
        "accepted": "vllm:spec_decode_num_accepted_tokens_total",
        **{
            f"accepted_at_{at}": f"vllm:spec_decode_num_accepted_tokens_per_pos_total[{at}]"
            for at in range(MOST_POSITIONS)
        },
    }
    chat_fixes = {
        "tool-call": "Set tool-call-parser in engine.flags to the parser for this model's format.",
        "reasoning": (
            "Set reasoning-parser in engine.flags to the parser for this model's format, or to "
            "null if the model doesn't think."
        ),
        "json-schema": "vLLM's log says whether its grammar backend works and takes the schema.",
    }

    def fixed_length_fields(self) -> dict[str, Any]:
        return {"ignore_eos": True}

    def cache_isolation_fields(self, salt: str) -> dict[str, Any]:
        return {"cache_salt": salt}

    def sampling_fields(
        self, asked: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> dict[str, Any]:
        return dict(asked)  # it reads the model's defaults itself

    def greedy_fields(self) -> dict[str, Any]:
        return {"temperature": 0, "repetition_penalty": 1}

    def tokens_left(self, endpoint: Endpoint, request: dict[str, Any]) -> int | None:
        body = self.template_fields(request)
        try:
            counted = json.loads(endpoint.request("/tokenize", {"model": endpoint.model, **body}))
            return int(counted["max_model_len"] - counted["count"])
        except (EnvironmentFailure, ValueError, KeyError):
            return None

    def prompt_logprobs(self, endpoint: Endpoint, tokens: list[int]) -> list[dict[int, float]]:
        fields = {"max_tokens": 1, "prompt_logprobs": 1, **self.greedy_fields()}
        positions = endpoint.complete(prompt=tokens, **fields)["prompt_logprobs"][1:]
        return [{int(token): one["logprob"] for token, one in seen.items()} for seen in positions]

    def generate_tokens(
        self,
        endpoint: Endpoint,
        prompt: list[int],
        limit: int,
        sampling: Mapping[str, Any] | None = None,
    ) -> tuple[list[int], bool]:
        sampling = self.greedy_fields() if sampling is None else sampling
        fields = {"max_tokens": limit, "return_token_ids": True, **sampling}
        choice = endpoint.complete(prompt=prompt, **fields)
        return choice["token_ids"], choice["finish_reason"] == "stop"
