"""Single requests to an OpenAI-compatible server."""

import json
import urllib.error
import urllib.request
from dataclasses import dataclass, field, replace
from http.client import HTTPException
from pathlib import Path
from typing import Any

from pipeline.engines.dialect import Dialect
from pipeline.errors import EnvironmentFailure

TIMEOUT_SECONDS = 600
# A proxy would be timed along with the server, and can't reach our loopback.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class RequestRefused(EnvironmentFailure):
    """The server answered with an HTTP error."""

    status = 0


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    api_key: str | None = field(default=None, repr=False)
    dialect: Dialect = field(default_factory=Dialect, compare=False)
    folder: Path | None = field(default=None, compare=False)  # the model's, if we started it
    loopback_only: bool = field(default=False, compare=False)  # it was told to listen only there
    # llama-server drops a connection after a stream without saying so, which breaks its next use.
    keeps_alive: bool = field(default=True, compare=False)

    @property
    def headers(self) -> dict[str, str]:
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return {"Content-Type": "application/json", **key}

    def request(self, path: str, body: Any = None, timeout: float = TIMEOUT_SECONDS) -> str:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, self.headers)
        try:
            with _DIRECT.open(request, timeout=timeout) as response:
                return str(response.read().decode())
        except urllib.error.HTTPError as error:
            answer = error.read().decode(errors="replace")[:300]
            refused = RequestRefused(f"{path} answered {error.code}: {answer}")
            refused.status = error.code
            raise refused from None
        except (OSError, HTTPException) as error:
            raise EnvironmentFailure(f"{self.url}{path} did not answer: {error}") from None

    def _choice(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        return dict(json.loads(self.request(path, {"model": self.model, **body}))["choices"][0])

    def complete(self, **body: Any) -> dict[str, Any]:
        return self._choice("/v1/completions", body)

    def chat_choice(self, **body: Any) -> dict[str, Any]:
        return self._choice("/v1/chat/completions", body)

    def chat(self, question: str, max_tokens: int) -> str:
        messages = [{"role": "user", "content": question}]
        body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0}
        return str(self.chat_choice(**body)["message"]["content"] or "")

    def is_healthy(self) -> bool:
        """Ask for our own model: another server may have taken the port."""
        try:
            listed = json.loads(self.request("/v1/models", timeout=5))["data"]
            return any(entry["id"] == self.model for entry in listed)
        except (EnvironmentFailure, ValueError, KeyError, TypeError):
            return False

    def requires_key(self) -> bool:
        """Whether a request with no key is refused. No answer, or another error, is no proof.

        Some servers list their models to anyone, so it then asks for an answer.
        """
        chat = {"model": self.model, "messages": [{"role": "user", "content": "Hi"}]}
        for path, body in (
            ("/v1/models", None),
            ("/v1/chat/completions", chat | {"max_tokens": 1}),
        ):
            try:
                replace(self, api_key=None).request(path, body, timeout=30)
            except RequestRefused as error:
                if error.status in (401, 403):
                    return True
            except EnvironmentFailure:
                return False
        return False
