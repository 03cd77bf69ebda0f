"""Calls to one OCI repository, with the login that `docker login` stored."""

import base64
import re
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import urljoin, urlsplit

from pipeline.errors import EnvironmentFailure
from pipeline.registry.kind import needs_extra

try:
    import docker.auth
    import requests
except ImportError:
    raise needs_extra("oci") from None

CONNECT_SECONDS = 10
SILENCE_SECONDS = 600
PAUSES_SECONDS = (0.2, 1.0, 3.0)
# A registry answers 500 to a read of a blob or tag that another publisher is just writing.
REREADS = requests.adapters.Retry(
    total=4,
    connect=0,
    read=False,
    other=0,
    allowed_methods={"GET", "HEAD"},
    status_forcelist={500},
    backoff_factor=0.1,
    raise_on_status=False,
    respect_retry_after_header=False,
)


class ErrorStatus(OSError):
    """The registry answered with an HTTP error."""

    def __init__(self, answer: Any) -> None:
        request = f"{answer.request.method} {urlsplit(answer.url).path}"
        super().__init__(f"{request} answered {answer.status_code}: {answer.text[:200]}")
        self.status: int = answer.status_code
        self.misses_a_blob = "MANIFEST_BLOB_UNKNOWN" in answer.text


def is_transient(error: OSError) -> bool:
    """Whether the same request may succeed if it is sent again."""
    if isinstance(error, ErrorStatus):
        # A blob is unknown for a moment while another publisher writes it again.
        return error.misses_a_blob or error.status in (408, 429, 500, 502, 503, 504)
    return isinstance(error, requests.RequestException)


@dataclass
class Retries:
    """The retries of one transfer. Their count starts again whenever the transfer gets further."""

    furthest: int = 0
    used: int = 0

    def wait_or_raise(self, error: OSError, position: int = 0) -> None:
        if position > self.furthest:
            self.furthest, self.used = position, 0
        if not is_transient(error) or self.used == len(PAUSES_SECONDS):
            raise error
        time.sleep(PAUSES_SECONDS[self.used])
        self.used += 1


class Session:
    """An HTTP session that answers the registry's login challenges."""

    def __init__(self, host: str, repository: str) -> None:
        on_loopback = host.partition(":")[0] in ("localhost", "127.0.0.1")
        scheme = "http" if on_loopback else "https"  # as in Docker
        server = "registry-1.docker.io" if host == "docker.io" else host
        self.host, self.root = host, f"{scheme}://{server}/v2/{repository}/"
        self.http, self.authorization = requests.Session(), dict[str, str]()
        self.http.mount(self.root, requests.adapters.HTTPAdapter(max_retries=REREADS))

    def _stored_login(self) -> dict[str, str]:
        try:
            stored = docker.auth.load_config().resolve_authconfig(self.host) or {}
        except docker.errors.DockerException as error:
            raise EnvironmentFailure(
                f"Can't read Docker's login for {self.host}: {error}"
            ) from None
        return {key.lower(): value for key, value in stored.items()}

    def _authorization_for(self, challenge: str) -> str | None:
        login, basic = self._stored_login(), None
        if login.get("password"):
            pair = f"{login['username']}:{login['password']}"
            basic = f"Basic {base64.b64encode(pair.encode()).decode()}"
        if not challenge.lower().startswith("bearer"):
            return basic
        asked = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm, timeout = asked.pop("realm", ""), (CONNECT_SECONDS, SILENCE_SECONDS)
        if refresh_token := login.get("identitytoken"):  # what `az acr login` stores
            form = {key: asked[key] for key in ("service", "scope") if key in asked}
            form |= {"grant_type": "refresh_token", "refresh_token": refresh_token}
            form |= {"client_id": "tuneship"}
            grant = self.http.post(realm, data=form, timeout=timeout, allow_redirects=False)
        else:
            headers = {"Authorization": basic} if basic else {}
            grant = self.http.get(realm, params=asked, headers=headers, timeout=timeout)
        token = grant.ok and (grant.json().get("token") or grant.json().get("access_token"))
        return f"Bearer {token}" if token else None

    def call(self, method: str, path: str, missing_ok: bool = False, **options: Any) -> Any:
        url, headers = urljoin(self.root, path), options.pop("headers", {})
        ours = urlsplit(url).netloc == urlsplit(self.root).netloc  # the login goes nowhere else
        # urllib3 sends a body under the timeout for connecting, which a busy registry outlasts.
        timeout = (SILENCE_SECONDS if "data" in options else CONNECT_SECONDS, SILENCE_SECONDS)

        def send() -> Any:
            if hasattr(options.get("data"), "seek"):
                options["data"].seek(0)
            login = self.authorization if ours else {}
            return self.http.request(
                method, url, headers=headers | login, timeout=timeout, **options
            )

        answer = send()
        if answer.status_code == 401 and ours:
            challenge = answer.headers.get("WWW-Authenticate", "")
            if reply := self._authorization_for(challenge):
                self.authorization = {"Authorization": reply}
                answer = send()
        if answer.status_code in (401, 403):
            raise EnvironmentFailure(
                f"{self.host} refuses access ({answer.status_code}). Run `docker login "
                f"{self.host}`."
            )
        if not answer.ok and not (missing_ok and answer.status_code == 404):
            raise ErrorStatus(answer)
        return answer
