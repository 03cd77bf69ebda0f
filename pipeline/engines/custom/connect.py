"""Finding out when an unknown server is ready, what it calls the model, and what it takes."""

import ipaddress
import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import psutil

from pipeline.checkpoint.tokenizer import load_tokenizer
from pipeline.engines.client import Endpoint, RequestRefused
from pipeline.engines.custom.dialect import FIXED_LENGTH, NegotiatedDialect
from pipeline.engines.dialect import NEUTRAL_SAMPLING, Dialect
from pipeline.errors import EnvironmentFailure

API_KEY_VARIABLE = "TUNESHIP_API_KEY"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PLAIN_REQUESTS: dict[str, dict[str, Any]] = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}]},
    COMPLETIONS: {"prompt": "Hi"},
}
USUAL_SAMPLING = {"top_p": 0.9, "top_k": 20, "min_p": 0.05}
STILL_LOADING = (502, 503, 504)
VERSION_PATHS = ("/version", "/info", "/server_info")
ASKING_SECONDS = 10


class _NotReadyError(Exception):
    pass


def _reply(endpoint: Endpoint, path: str, body: Any = None) -> str | RequestRefused:
    try:
        return (
            endpoint.request(path, body) if body else endpoint.request(path, None, ASKING_SECONDS)
        )
    except RequestRefused as error:
        if error.status in STILL_LOADING:
            raise _NotReadyError from None
        return error
    except EnvironmentFailure:
        raise _NotReadyError from None


def _refusal(endpoint: Endpoint, path: str, **fields: Any) -> RequestRefused | None:
    """Why the server refused a request for one token with these fields, if it did."""
    body = {"model": endpoint.model, "max_tokens": 1, **PLAIN_REQUESTS[path], **fields}
    if isinstance(reply := _reply(endpoint, path, body), RequestRefused):
        return reply
    if '"choices"' not in reply or re.search(r'^data: ?\{"error"', reply, re.M):
        return RequestRefused(f"{path} answered with no completion: {reply[:200]}")
    return None


def _model_names(endpoint: Endpoint, is_named: bool) -> list[str]:
    """The likeliest first. Of several listed models only ours counts, as some list all on disk."""
    assert endpoint.folder
    folder, listed = endpoint.folder.absolute(), []
    if isinstance(reply := _reply(endpoint, "/v1/models"), str):
        with suppress(ValueError, LookupError, TypeError):
            listed = [str(one["id"]) for one in json.loads(reply)["data"]]
    guesses = [endpoint.model, str(folder)] if is_named else [str(folder), endpoint.model]
    ours = [name for name in listed if name in (*guesses, folder.name) or str(folder) in name]
    return list(dict.fromkeys([*ours, *(listed if len(listed) == 1 else ()), *guesses]))


def _answering(endpoint: Endpoint, names: list[str], title: str) -> tuple[Endpoint, str]:
    """The endpoint under the first name that gets an answer, and the path that gave it."""
    refusals = []
    for path in PLAIN_REQUESTS:
        for name in names:
            if not (refusal := _refusal(named := replace(endpoint, model=name), path)):
                return named, path
            refusals.append(refusal)
    if any(one.status in (401, 403) for one in refusals):
        raise EnvironmentFailure(
            f"{title} refuses requests without the right key. Put its key in {API_KEY_VARIABLE}."
        )
    raise EnvironmentFailure(
        f"{title} answers neither {CHAT} nor {COMPLETIONS} as an OpenAI-compatible server. If it "
        f"needs to be told the model's name, add {{name}} to its command. {refusals[0]}"
    )


def _dialect(endpoint: Endpoint, path: str) -> NegotiatedDialect:
    def refused(fields: dict[str, Any]) -> frozenset[str]:
        if not fields or not _refusal(endpoint, path, **fields | {"stream": True}):
            return frozenset()
        alone = {name: {name: value, "stream": True} for name, value in fields.items()}
        return frozenset(name for name in fields if _refusal(endpoint, path, **alone[name]))

    failed = refused({**NEUTRAL_SAMPLING, **FIXED_LENGTH, **Dialect().stream_fields()})
    again = {name: value for name, value in USUAL_SAMPLING.items() if name in failed}
    never_neutral = frozenset(again) - refused(again)
    dialect = NegotiatedDialect(failed - never_neutral, never_neutral)
    dialect.has_completions = not _refusal(endpoint, COMPLETIONS)
    if dialect.has_completions and not _takes_token_ids(endpoint):
        assert endpoint.folder
        dialect.tokenizer = load_tokenizer(endpoint.folder)
    return dialect


def _require_loopback(endpoint: Endpoint, title: str) -> None:
    """A server for measuring has no key, and a command may pass {host} to the wrong flag."""
    port, listening = urlsplit(endpoint.url).port, []
    with suppress(psutil.AccessDenied):  # macOS shows sockets only to root
        sockets = psutil.net_connections("tcp")
        listening = [one.laddr for one in sockets if one.status == psutil.CONN_LISTEN]
    for host in (address[0] for address in listening if address and address[1] == port):
        if not ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback:
            raise EnvironmentFailure(
                f"{title} listens on {host}, where other machines can reach it, so it was "
                "stopped. Pass {host} to the flag that sets its address."
            )


def negotiate(endpoint: Endpoint, title: str, is_named: bool) -> Endpoint | None:
    """None while it is loading. `is_named` says that its command gave it the model's name."""
    try:
        _reply(endpoint, "/health")
        if endpoint.loopback_only:
            _require_loopback(endpoint, title)
        named, path = _answering(endpoint, _model_names(endpoint, is_named), title)
        if refusal := _refusal(named, path, stream=True):
            raise EnvironmentFailure(f"{title} doesn't stream, so it can't be timed. {refusal}")
        # No single request shows whether it can keep a connection, and a new one costs little.
        return replace(named, dialect=_dialect(named, path), keeps_alive=False)
    except _NotReadyError:
        return None


def _takes_token_ids(endpoint: Endpoint) -> bool:
    """Some servers read a list of numbers as a batch of prompts."""
    body = {"model": endpoint.model, "max_tokens": 1, "prompt": [200, 201, 202]}
    if isinstance(reply := _reply(endpoint, COMPLETIONS, body), str):
        with suppress(ValueError, LookupError, TypeError):
            return len(json.loads(reply)["choices"]) == 1
    return False


def reported_version(endpoint: Endpoint) -> str | None:
    """It goes into the manifest, so anything but a plain version is left out."""
    for path in VERSION_PATHS:
        with suppress(EnvironmentFailure, ValueError, LookupError, TypeError):
            version = json.loads(endpoint.request(path, timeout=ASKING_SECONDS))["version"]
            if re.fullmatch(r"[\w.+-]{1,40}", version):
                return str(version)
    return None
