"""A server that someone else started: which model it serves, and which requests it takes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.bench.load import Sample, closed_loop
from pipeline.bench.prober import WARM_UP_TOKENS
from pipeline.bench.requests import Request, request_kind
from pipeline.bench.text_prompts import as_text, user_message
from pipeline.engines.client import Endpoint
from pipeline.engines.dialect import Dialect
from pipeline.engines.lookup import DEFAULT_ENGINE, ENGINES
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.findings import Finding, Rule
from pipeline.redaction import private_parts_of_urls, remember

LENGTHS_NOT_FIXED = Rule(
    "lengths-not-fixed",
    "warning",
    "Exact lengths need prompts as token ids, and a request field that makes an answer run to its "
    "limit. OpenAI's chat protocol has neither.",
    "Measure your own requests with --data, or reach the engine without its gateway.",
)
SHARED_CACHE = Rule(
    "prefix-cache-shared",
    "warning",
    "Probes repeat their prompts. A server that finds them in its prefix cache skips their "
    "prefill, and seems faster than it is for new ones.",
    "Turn the server's prefix cache off, or give --data with more rows than the probes send.",
)
RATE_LIMITED = Rule(
    "rate-limited",
    "warning",
    "A request that gets HTTP 429 is sent again after the wait that the server asks for. The wait "
    "counts in its latency, so the figures are partly those of the rate limit.",
    "Lower --concurrency or --rate, or raise the server's limit.",
)
RULES = [LENGTHS_NOT_FIXED, SHARED_CACHE, RATE_LIMITED]

OPENAI_OWNERS = ("openai", "openai-internal", "system")
LLAMA_CPP_OWNER = "llamacpp"
# Its answer is short, so it reaches its limit only on a server that makes it.
SHORT_ANSWER = Request(prompt=[], output_tokens=32, chat=user_message("Reply with only OK."))


@dataclass(frozen=True)
class ServedModel:
    """An entry of /v1/models."""

    endpoint: Endpoint
    owner: str
    context: int | None


def served_model(url: str, model: str | None, api_key: str | None) -> ServedModel:
    """The named model, or else the server's first."""
    remember("URL", url)
    if api_key:
        remember("VLLM_API_KEY", api_key)
    if any(kind != "path" for kind, _ in private_parts_of_urls(url)):
        raise BadInput(
            "Leave the login and the query out of the URL, and give the key in VLLM_API_KEY."
        )
    root = url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    try:
        listed = json.loads(Endpoint(root, "", api_key).request("/v1/models", timeout=30))["data"]
        served = {one["id"]: one for one in listed}
    except (ValueError, KeyError, TypeError):
        raise BadInput(
            f"{root}/v1/models does not answer as an OpenAI-compatible server."
        ) from None
    if (name := model or next(iter(served), "")) not in served:
        raise BadInput(f"{root} serves {', '.join(served) or 'nothing'}, and not {name!r}.")
    owner = str(served[name].get("owned_by")).lower()
    endpoint = Endpoint(root, name, api_key, keeps_alive=owner != LLAMA_CPP_OWNER)
    return ServedModel(endpoint, owner, served[name].get("max_model_len"))


class _PartialDialect(Dialect):
    """Those of an engine's extra request fields that a server was found to take."""

    def __init__(self, whole: Dialect, fixes: bool = False, isolates: bool = False) -> None:
        self.whole, self.fixes, self.isolates = whole, fixes, isolates
        self.metric_names = whole.metric_names

    def fixed_length_fields(self) -> dict[str, Any]:
        return self.whole.fixed_length_fields() if self.fixes else {}

    def cache_isolation_fields(self, salt: str) -> dict[str, Any]:
        return self.whole.cache_isolation_fields(salt) if self.isolates else {}


@dataclass(frozen=True)
class Agreement:
    """How a server is probed, and what that leaves uncontrolled."""

    endpoint: Endpoint
    requests: list[Request]
    first: Sample  # the first request that it answered
    findings: list[Finding]


def _try(endpoint: Endpoint, dialect: Dialect, request: Request) -> Sample:
    return closed_loop(replace(endpoint, dialect=dialect), [request], 1, 0).samples[0]


def _accepted_form(
    endpoint: Endpoint, requests: Sequence[Request]
) -> tuple[list[Request], Sample, list[Finding]]:
    """The requests as they are, or as chats if the server refuses completions of token ids."""
    first = _try(endpoint, Dialect(), requests[0].shortened(WARM_UP_TOKENS))
    if not (refusal := first.error):
        return list(requests), first, []
    if not requests[0].chat and refusal.startswith("HTTP"):
        chats = [as_text(request) for request in requests]
        first = _try(endpoint, Dialect(), chats[0].shortened(WARM_UP_TOKENS))
        if not first.error:
            message = (
                f"The server takes no completions of token ids ({refusal[:8]}), so the prompts "
                "were chats of random words, and their lengths are approximate."
            )
            return chats, first, [LENGTHS_NOT_FIXED.found(message)]
        refusal += f". As a chat: {first.error}"
    raise EnvironmentFailure(f"The first request to {endpoint.url} failed: {refusal}")


def negotiate(served: ServedModel, requests: Sequence[Request]) -> Agreement:
    """A known engine gets its own dialect, and OpenAI gets no extra field.

    Other servers often take the default engine's fields, and a gateway may refuse those of the
    engine behind it. There each field is tried in one request, and probes have those that worked.
    """
    endpoint, engine = served.endpoint, ENGINES.get(served.owner)
    whole = Dialect() if served.owner in OPENAI_OWNERS else (engine or DEFAULT_ENGINE).dialect
    if engine and not (first := _try(endpoint, whole, requests[0].shortened(WARM_UP_TOKENS))).error:
        return Agreement(replace(endpoint, dialect=whole), list(requests), first, [])

    requests, first, findings = _accepted_form(endpoint, requests)
    fixes = isolates = False
    if request_kind(requests) == "lengths":
        if whole.fixed_length_fields():
            trial = SHORT_ANSWER if requests[0].chat else requests[0]
            fixes = not _try(endpoint, _PartialDialect(whole, fixes=True), trial).error
        if not fixes:
            message = "The server can't fix an answer's length, so answers may end before theirs."
            findings.append(LENGTHS_NOT_FIXED.found(message))
    if whole.cache_isolation_fields(""):
        trial = requests[0].shortened(2)
        isolates = not _try(endpoint, _PartialDialect(whole, isolates=True), trial).error
    if not isolates:
        message = "The server takes no cache salt, so its prefix cache can't be isolated."
        findings.append(SHARED_CACHE.found(message))
    elif not engine:
        message = (
            "The server is no engine that tuneship knows. It accepts a cache salt, but if it "
            "ignores that, its prefix cache is not isolated."
        )
        findings.append(SHARED_CACHE.found(message))
    dialect = _PartialDialect(whole, fixes, isolates)
    return Agreement(replace(endpoint, dialect=dialect), requests, first, findings)
