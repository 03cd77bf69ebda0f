"""Removing secrets from text that leaves the program: messages, logs and reports.

A secret is found by its shape, such as a URL's login or a bearer header, or by its value, if it
is in the environment or was given to `remember`. Shapes can be missed, so what a manifest
publishes goes by an allowlist instead: see `pipeline.manifest.environment`.
"""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "***"
SHORTEST_SECRET = 6  # a shorter value, such as 1 or true, is also ordinary text
REFERENCE_SCHEMES = ("hf", "mlflow", "oci")  # in which @ also introduces a version or an alias
FILE_SCHEMES = ("file", "sqlite")

URL = re.compile(r"(?<![\w+])(?P<scheme>[A-Za-z][A-Za-z0-9+]{0,30})://(?P<rest>[^\s\"<>]+)")
_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|secret|credential|authorization|cookie|signature"
    r"|(api|access|private|account|license)[-_]?key|auth[-_]?string"
    r"|(^|[-_.])(token|auth|pass|sig|dsn)$|[-_](pwd|pat)$",
    re.I,
)
_TOKENIZER_NAME = re.compile(
    r"(eos|bos|pad|unk|sep|cls|mask|stop|start|end|image|video|audio|per|first)[-_]token$", re.I
)
_ADDRESS_NAME = re.compile(r"(URL|URI|ENDPOINT|PROXY)$", re.I)
_OWN_ADDRESS_NAME = re.compile(r"(PREFECT|MLFLOW|HF|AWS|OTEL)_.*|.*PROXY", re.I)
_POINTER_NAME = re.compile(r"_(NAME|FILE|PATH|DIR|HELPER|VERSION)$", re.I)
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{3,80})(?:=["']?|["']: ?["'])(?P<value>[^\s"'&,;)]+)"""
)
_CREDENTIAL = re.compile(
    r"""(?P<label>(?i:authorization|x-api-key|x-auth-token)["']?[:=] ?["']?(?:[A-Za-z]{5,6} )?"""
    r"|\bBearer (?=[A-Za-z]*[\d_.-]\w|\w{16})|--(?:api[-_]key|hf[-_]token|password) (?!-))"
    r"[\w.~+/=-]{6,}"
    r"|\b(?:hf_|ghp_|pnu_|pnb_|sk-)[A-Za-z0-9]{20,}"
)
_QUERY_VALUE = re.compile(r"(?<=[?&;#])(?P<name>[\w.%-]+=)?(?P<value>[^&#;\s'\"]+)")
_RELATIVE_URL = re.compile(r"(?<=url: )/\S+")  # as urllib3 quotes a failed request
_DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_USUAL_SEGMENT = re.compile(r"|v\d+|api|traces|metrics|logs|accounts|workspaces")
_PATH_OR_NUMBER = re.compile(r"(/[a-z0-9_.:-]+){2,}/?|[\d.]+\.\d+")

_remembered: set[tuple[str, str]] = set()


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _TOKENIZER_NAME.search(name)


def _looks_random(text: str) -> bool:
    """Whether it has a longer run of letters and digits than words and model names have."""
    return any(
        not (run.isalpha() and len(run) < 24) and not run.isdigit()
        for run in re.findall(r"[A-Za-z0-9]{16,}", text)
    )


def _split_login(scheme: str, rest: str) -> tuple[str, str]:
    """A URL's login and what follows it. People leave @, / and # in passwords unescaped."""
    authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
    is_reference = scheme.lower() in REFERENCE_SCHEMES
    if "@" not in authority:
        host = r"(\[.*\]|localhost|.*\..*)" if not is_reference else ".*"
        if ":" not in authority or re.fullmatch(rf"{host}:\d+|\[.*\]", authority):
            return "", rest
    login, _, address = rest.rpartition("@")
    if is_reference and "/" not in address:
        if "@" in login:
            login = login.rpartition("@")[0]
            address = rest[len(login) + 1 :]
        elif ":" not in login or "@" not in authority:
            return "", rest
    return login, address


def _split_query(address: str) -> tuple[str, str]:
    path = re.split(r"[?#]", address, maxsplit=1)[0]
    return path, address[len(path) :]


def _hide_query_value(found: re.Match[str]) -> str:
    name, value = found["name"] or "", found["value"]
    is_anchor = not name and re.fullmatch(r"[a-z]+(-[a-z]+)*", value)
    if is_anchor or (len(value) < SHORTEST_SECRET and not is_secret_name(name.rstrip("="))):
        return found[0]
    return name + HIDDEN


def _hide_in_address(address: str, path_tokens: bool = True) -> str:
    path, query = _split_query(address)
    host, *segments = path.split("/")
    if path_tokens:
        segments = [
            HIDDEN if _looks_random(one) and not _DIGEST.search(one) else one for one in segments
        ]
    return "/".join([host, *segments]) + _QUERY_VALUE.sub(_hide_query_value, query)


def _hide_in_url(found: re.Match[str]) -> str:
    scheme, rest = found["scheme"], found["rest"].rstrip(".,:;)'`")
    login, address = _split_login(scheme, rest)
    address = _hide_in_address(address, scheme.lower() not in (*REFERENCE_SCHEMES, *FILE_SCHEMES))
    start = f"{scheme}://{HIDDEN}@" if login else f"{scheme}://"
    return start + address + found["rest"][len(rest) :]


def _hide_assigned(found: re.Match[str]) -> str:
    name, value = found["name"], found["value"]
    is_vocabulary = name == "token" and (len(value) < 16 or value.startswith("<"))
    if not is_secret_name(name) or is_vocabulary or value.startswith("$"):
        return found[0]
    return found[0].removesuffix(value) + HIDDEN


def private_parts_of_urls(text: str) -> Iterator[tuple[str, str]]:
    """Whatever in the text's URLs could be a secret, as ("login" | "query" | "path", part)."""
    for found in URL.finditer(text):
        login, address = _split_login(found["scheme"], found["rest"])
        path, query = _split_query(address)
        if login:
            yield "login", login
        for one in _QUERY_VALUE.finditer(query):
            yield "query", one["value"]
        if found["scheme"].lower() not in (*REFERENCE_SCHEMES, *FILE_SCHEMES):
            for segment in path.split("/")[1:]:
                if not _USUAL_SEGMENT.fullmatch(segment):
                    yield "path", segment


def remember(name: str, value: str) -> None:
    """From now on, hide this setting's value. Of one named as a URL, only the private parts."""
    _remembered.add((name, value))


def _may_be_path_token(segment: str) -> bool:
    is_word = len(segment) < 8 or not re.search(r"[\dA-Z]", segment)
    return not is_word and not _DIGEST.fullmatch(segment)


def _secrets_in_address(address: str, with_path: bool) -> Iterator[str]:
    address = address if "://" in address else f"http://{address}"  # as a proxy may be given
    unbroken = re.sub(r"[\s\"<>]", lambda found: quote(found[0]), address)
    for kind, part in private_parts_of_urls(unbroken):
        if kind == "login":
            password = part.partition(":")[2]
            # A parser that stops at an unescaped / or @ quotes a piece of the password.
            yield from (part, password, unquote(password), *re.split(r"[/@#?:]", password))
        elif kind == "query" or (with_path and _may_be_path_token(part)):
            yield from (part, unquote(part))


def _secrets_in(name: str, value: str, with_path: bool) -> Iterator[str]:
    is_address = _ADDRESS_NAME.search(name) and re.search("://|@", value)
    if is_address or "://" in value:
        yield from _secrets_in_address(value, with_path)
    if is_address or _PATH_OR_NUMBER.fullmatch(value) or value == f"${{{name}}}":
        return
    if value.startswith(("/", "./")) and os.access(value.partition(":")[0], os.F_OK):
        return
    yield value
    if "://" not in value:  # a header or a list of pairs may be quoted in part
        for part in re.split(r"[\s:=,;\"']+", value):
            if not re.fullmatch(r"[A-Za-z_-]{0,23}|[\d.]+", part):
                yield part


@lru_cache(maxsize=4)
def _known_values(
    environment: frozenset[tuple[str, str]], remembered: frozenset[tuple[str, str]]
) -> re.Pattern[str] | None:
    settings = remembered | {
        (name, value)
        for name, value in environment
        if (is_secret_name(name) and not _POINTER_NAME.search(name))
        or (_ADDRESS_NAME.search(name) and re.search("://|@", value))
    }
    patterns = {}
    for name, value in settings:
        # In other programs' URLs, such as a CI job's, the path names the project and the model.
        with_path = (name, value) in remembered or bool(_OWN_ADDRESS_NAME.fullmatch(name))
        for secret in _secrets_in(name, value, with_path):
            if len(secret) < SHORTEST_SECRET:
                continue
            # A value that may be a name, such as `production`, stays in paths and references.
            anywhere = _looks_random(secret) or (
                (is_secret_name(name) or "://" in value) and not re.fullmatch(r"[a-z_-]+", secret)
            )
            spellings = (quote(secret, safe=""), quote_plus(secret), json.dumps(secret)[1:-1])
            for spelled in {secret, repr(secret)[1:-1], *spellings}:
                exact = re.escape(spelled)
                if anywhere:
                    patterns[spelled] = exact
                else:
                    patterns.setdefault(spelled, rf"(?<![\w/@.-]){exact}(?![\w/@-]|\.\w)")
    longest_first = sorted(patterns, key=len, reverse=True)
    return re.compile("|".join(patterns[one] for one in longest_first)) if patterns else None


def _known() -> re.Pattern[str] | None:
    return _known_values(frozenset(os.environ.items()), frozenset(_remembered))


def redact_shapes(text: str) -> str:
    """The text without what anyone would recognize as a secret."""
    text = URL.sub(_hide_in_url, text)
    text = _RELATIVE_URL.sub(lambda found: _hide_in_address(found[0]), text)
    text = _CREDENTIAL.sub(lambda found: (found["label"] or "") + HIDDEN, text)
    return _ASSIGNMENT.sub(_hide_assigned, text)


def redact(text: str) -> str:
    known = _known()
    return redact_shapes(known.sub(HIDDEN, text) if known else text)


def redact_document(document: Any) -> Any:
    """A JSON document with each string redacted. Keys stay, and so do words such as a status."""
    known = _known()

    def visit(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: visit(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [visit(inner) for inner in value]
        if not isinstance(value, str) or re.fullmatch(r"[a-z_-]{0,20}", value):
            return value
        return redact_shapes(known.sub(HIDDEN, value) if known else value)

    return visit(document)


def redact_error(error: BaseException) -> None:
    """Rewrite the messages of an exception and its causes, for code that will print them."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        seen.append(link)
        link.args = tuple(redact(one) if isinstance(one, str) else one for one in link.args)
        link = link.__cause__ or link.__context__


def redact_record(record: logging.LogRecord) -> bool:
    """A logging filter that lets every record pass, without its secrets."""
    message = record.getMessage()
    if (redacted := redact(message)) != message:
        record.msg, record.args = redacted, ()
    if record.exc_info and record.exc_info[1]:
        trace = logging.Formatter().formatException(record.exc_info)
        if (redacted_trace := redact(trace)) != trace:
            record.msg, record.args, record.exc_info = f"{redacted}\n{redacted_trace}", (), None
    return True


@contextmanager
def redacting_logs() -> Iterator[None]:
    """Redact the log records of every library, which quote URLs when they retry a request."""
    make_record = logging.getLogRecordFactory()

    def make_redacted(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        with suppress(TypeError, ValueError, KeyError):  # logging reports a bad format itself
            redact_record(record)
        return record

    logging.setLogRecordFactory(make_redacted)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)
