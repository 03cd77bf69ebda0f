"""A server that the user started, reached by its URL."""

import json

from pipeline.engines.client import Endpoint
from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.errors import BadInput
from pipeline.redaction import private_parts_of_urls, remember

UNKNOWN_CONTEXT = 2**21


def endpoint_at(url: str, model: str | None, api_key: str | None) -> tuple[Endpoint, int]:
    """The endpoint of one of the server's models, by default the first, and its context length."""
    remember("URL", url)
    if api_key:
        remember("VLLM_API_KEY", api_key)
    if any(kind != "path" for kind, _ in private_parts_of_urls(url)):
        raise BadInput(
            "Leave the login and the query out of the URL, and give the key in VLLM_API_KEY."
        )
    root = url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    try:
        listed = json.loads(Endpoint(root, "", api_key).request("/v1/models", timeout=30))
        served = {one["id"]: one for one in listed["data"]}
    except (ValueError, KeyError, TypeError):
        raise BadInput(
            f"{root}/v1/models does not answer as an OpenAI-compatible server."
        ) from None
    if (name := model or next(iter(served), "")) not in served:
        raise BadInput(f"{root} serves {', '.join(served) or 'nothing'}, and not {name!r}.")
    context = served[name].get("max_model_len") or UNKNOWN_CONTEXT
    return Endpoint(root, name, api_key, DEFAULT_ENGINE.dialect), context
