"""Calls to one OCI repository, with the login that `docker login` stored."""

import re
from typing import Any
from urllib.parse import urljoin, urlsplit

from pipeline.errors import EnvironmentFailure
from pipeline.registry.kind import needs_extra

try:
    import docker.auth
    import requests
except ImportError:
    raise needs_extra("oci") from None

TIMEOUT_SECONDS = (10, 600)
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


class Session:
    def __init__(self, host: str, repository: str) -> None:
        on_loopback = host.partition(":")[0] in (
            "localhost",
            "127.0.0.1",
        )  # plain HTTP, as in Docker
        server = "registry-1.docker.io" if host == "docker.io" else host
        self.host, self.root = host, f"http{'s' * (not on_loopback)}://{server}/v2/{repository}/"
        self.http, self.authorization = requests.Session(), dict[str, str]()
        self.http.mount(self.root, requests.adapters.HTTPAdapter(max_retries=REREADS))

    def _answer(self, challenge: str) -> str | None:
        try:
            stored = docker.auth.load_config().resolve_authconfig(self.host) or {}
        except docker.errors.DockerException as error:
            raise EnvironmentFailure(
                f"Can't read Docker's login for {self.host}: {error}"
            ) from None
        fields = {key.lower(): value for key, value in stored.items()}
        login = (
            requests.auth.HTTPBasicAuth(fields["username"], fields["password"])
            if fields.get("password")
            else None
        )
        if not challenge.lower().startswith("bearer"):
            return (
                login
                and login(requests.Request("GET", self.root).prepare()).headers["Authorization"]
            )
        asked = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        grant = self.http.get(
            asked.pop("realm", ""), params=asked, auth=login, timeout=TIMEOUT_SECONDS
        )
        token = grant.ok and (grant.json().get("token") or grant.json().get("access_token"))
        return f"Bearer {token}" if token else None

    def call(self, method: str, path: str, missing_ok: bool = False, **options: Any) -> Any:
        url, headers = urljoin(self.root, path), options.pop("headers", {})
        ours = urlsplit(url).netloc == urlsplit(self.root).netloc  # the login goes nowhere else

        def send() -> Any:
            if hasattr(options.get("data"), "seek"):
                options["data"].seek(0)
            login = self.authorization if ours else {}
            return self.http.request(
                method, url, headers=headers | login, timeout=TIMEOUT_SECONDS, **options
            )

        answer = send()
        challenged = answer.status_code == 401 and ours
        if challenged and (reply := self._answer(answer.headers.get("WWW-Authenticate", ""))):
            self.authorization = {"Authorization": reply}
            answer = send()
        if answer.status_code in (401, 403):
            raise EnvironmentFailure(
                f"{self.host} refuses access ({answer.status_code}). Run `docker login "
                f"{self.host}`."
            )
        if not answer.ok and not (missing_ok and answer.status_code == 404):
            raise OSError(
                f"{method} {urlsplit(url).path} answered {answer.status_code}: {answer.text[:200]}"
            )
        return answer
