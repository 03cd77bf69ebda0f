"""What is particular to OCI, against a real registry behind a proxy that injects faults."""

import hashlib
import io
import json
import random
import threading
import time
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import pytest
import requests

from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.registry import oci, oci_blobs, oci_session
from pipeline.registry.oci import Oci
from pipeline.runtime.files import FileDigest
from tests.registry.conftest import docker_registry
from tests.releases import release_in

CHUNK = 2**16


class Relay(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def reply(self, status, headers=(), content=b""):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def forward(self, body):
        url = f"http://{self.server.registry}{self.path}"
        return requests.request(self.command, url, headers=dict(self.headers), data=body)

    def handle_any(self):
        self.server.seen.append((self.command, self.path, self.headers))
        if not self.server.fault(self):
            answer = self.forward(self.body())
            self.reply(answer.status_code, answer.headers, answer.content)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = handle_any


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return tmp_path_factory.mktemp("storage")


@pytest.fixture(scope="module")
def server(storage):
    yield from docker_registry(storage)


@pytest.fixture
def proxy(server, tmp_path, monkeypatch):
    """`fault(request)` returns true where it has dealt with the request itself."""
    monkeypatch.setenv("TUNESHIP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr(oci_session, "PAUSES_SECONDS", (0, 0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        relay.registry, relay.seen, relay.fault = server, [], lambda request: False
        relay.place = f"127.0.0.1:{relay.server_port}/acme/{uuid.uuid4().hex}"
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        yield relay
        relay.shutdown()


@pytest.fixture
def registry(proxy):
    return Oci(proxy.place)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(oci_blobs, "CHUNK_BYTES", CHUNK)
    monkeypatch.setattr(oci_blobs, "READ_BYTES", CHUNK // 4)


def uploaded(registry, size=6 * CHUNK + 5):
    content = random.randbytes(size)
    blob = FileDigest(sha256=hashlib.sha256(content).hexdigest(), size=size)
    registry.blobs.upload(blob, io.BytesIO(content))
    return blob, content


def stored(storage, digest):
    return next(storage.glob(f"**/blobs/sha256/*/{digest[-64:]}/data"))


def chunk_starts(proxy):
    ranges = [headers["Content-Range"] for method, _, headers in proxy.seen if method == "PATCH"]
    return [int(text.partition("-")[0]) // CHUNK for text in ranges]


def test_a_signature_is_replaced_and_is_neither_version_nor_alias(registry, tmp_path):
    label = registry.add(release_in(tmp_path / "release"))
    before = registry.versions()
    assert registry.signature(label) is None
    for signature in (b"first", b"second"):
        registry.store_signature(label, signature)
        assert registry.signature(label) == signature
    assert registry.versions() == before


def test_damaged_files_are_found_and_restored(registry, storage, tmp_path):
    release = release_in(tmp_path / "release", seed=11)
    label, files, path = registry.add(release), release.manifest.files, "bf16/model.safetensors"
    newer = registry.add(release_in(tmp_path / "newer", seed=12))
    assert registry.damaged_files(label, files) == []
    blob = stored(storage, files[path].sha256)
    blob.write_bytes(bytes(files[path].size))
    assert registry.damaged_files(label, files) == [path]
    with pytest.raises(EnvironmentFailure, match=f"damaged copy.*{files[path].sha256}"):
        registry.restore(label, release, [path])
    blob.unlink()
    assert registry.damaged_files(label, files) == [path]
    registry.restore(label, release, [path])
    assert registry.damaged_files(label, files) == []
    assert [version.label for version in registry.versions()] == [label, newer]


@pytest.mark.parametrize("damage", [b"", b"{}"])
def test_a_bad_or_foreign_tag_blocks_no_other(registry, storage, tmp_path, damage):
    first = release_in(tmp_path / "first", 1)
    bad, good = registry.add(first), registry.add(release_in(tmp_path / "second", 2))
    registry.point("production", bad)
    foreign = json.loads(registry.images.content(good)) | {"annotations": {}}
    registry.images.write("docs", json.dumps(foreign).encode())
    stored(storage, hashlib.sha256(registry.images.content(bad)).hexdigest()).write_bytes(damage)
    listed = {version.label: version for version in registry.versions()}
    assert listed.keys() == {bad, good, "production"} and list(listed)[-1] == good
    assert listed[bad].problem and listed["production"].problem and not listed[good].problem
    assert listed["production"].aliases == ["production"]
    assert registry.add(first) == bad
    assert not next(one for one in registry.versions() if one.label == bad).problem


def test_a_rate_limit_is_not_taken_for_a_bad_tag(registry, proxy, tmp_path):
    registry.add(release_in(tmp_path / "release"))
    proxy.fault = lambda request: "/manifests/" in request.path and not request.reply(429)
    with pytest.raises(OSError, match="429"):
        registry.versions()


def test_each_manifest_is_fetched_once(registry, proxy, tmp_path, monkeypatch):
    labels = [registry.add(release_in(tmp_path / f"r{seed}", seed)) for seed in (1, 2)]
    registry.point("production", labels[0])
    monkeypatch.setenv("TUNESHIP_CACHE", str(tmp_path / "another machine"))
    for label in labels:
        assert [one.aliases for one in Oci(proxy.place).versions()] == [["production"], []]
        Oci(proxy.place).download(label, "bf16/config.json", tmp_path / "file")
    assert sum(method == "GET" and "/manifests/" in path for method, path, _ in proxy.seen) == 2
    for cached in (tmp_path / "another machine").glob("*/sha256-*"):
        cached.write_text("{}")
    assert [version.label for version in registry.versions()] == labels


def test_a_file_over_the_layer_limit_is_refused_before_any_request(
    registry, proxy, tmp_path, monkeypatch
):
    monkeypatch.setitem(oci.LAYER_LIMITS, "127.0.0.*", 1000)
    with pytest.raises(BadInput, match="smaller shards"):
        registry.check(1001)
    with pytest.raises(BadInput, match="smaller shards"):
        registry.add(release_in(tmp_path / "release"))
    assert not proxy.seen
    registry.check(1000)


def test_a_registry_may_pause_for_longer_than_the_connect_timeout(registry, proxy, monkeypatch):
    monkeypatch.setattr(oci_session, "CONNECT_SECONDS", 0.2)
    proxy.fault = lambda request: request.command == "PUT" and time.sleep(0.8)
    blob, _ = uploaded(registry, 2**24)  # more than the sockets' buffers hold
    assert registry.blobs.exists(blob)
    assert [method for method, _, _ in proxy.seen].count("PUT") == 1


@pytest.mark.parametrize("arrives", [0, 100])
def test_an_upload_outlasts_a_broken_chunk(registry, proxy, small_chunks, arrives):
    def hang_up_on_the_fourth(request):
        if request.command != "PATCH" or len(chunk_starts(proxy)) != 4:
            return False
        body = request.body()
        if arrives:
            del request.headers["Content-Length"], request.headers["Content-Range"]
            request.headers["Content-Range"] = f"{3 * CHUNK}-{3 * CHUNK + arrives - 1}"
            request.forward(body[:arrives])
        return True

    proxy.fault = hang_up_on_the_fourth
    assert registry.blobs.is_intact(uploaded(registry)[0])
    if not arrives:  # after part of a chunk, version 2 of this registry drops the upload
        assert chunk_starts(proxy) == [0, 1, 2, 3, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("code", "refusals", "attempts"),
    [("MANIFEST_BLOB_UNKNOWN", 1, 2), ("MANIFEST_BLOB_UNKNOWN", 9, 4), ("MANIFEST_INVALID", 9, 1)],
)
def test_a_tag_waits_for_a_blob_that_another_publisher_is_writing(
    registry, proxy, tmp_path, code, refusals, attempts
):
    def writes():
        return sum(method == "PUT" and "/manifests/" in path for method, path, _ in proxy.seen)

    def refuse(request):
        if request.command != "PUT" or "/manifests/" not in request.path or writes() > refusals:
            return False
        request.body()
        request.reply(400, content=json.dumps({"errors": [{"code": code}]}).encode())
        return True

    proxy.fault, release = refuse, release_in(tmp_path / "release")
    if refusals < attempts:
        assert [registry.add(release)] == [one.label for one in registry.versions()]
    else:
        with pytest.raises(OSError, match=code):
            registry.add(release)
    assert writes() == attempts


def test_a_registry_that_refuses_chunks_gets_whole_files(registry, proxy, small_chunks):
    def refuse_chunks(request):
        return request.command == "PATCH" and request.body() and not request.reply(416)

    proxy.fault = refuse_chunks
    assert all(registry.blobs.is_intact(uploaded(registry)[0]) for _ in range(2))
    assert chunk_starts(proxy) == [0]


def test_an_upload_that_gets_no_further_fails(registry, proxy, small_chunks):
    proxy.fault = lambda request: request.command == "PATCH"
    with pytest.raises(OSError):
        uploaded(registry)
    assert chunk_starts(proxy) == [0] * 4


@pytest.mark.parametrize("takes_range", [True, False])
def test_a_download_resumes(registry, proxy, small_chunks, takes_range):
    blob, content = uploaded(registry)
    proxy.seen.clear()

    def cut_short(request):
        if not takes_range:
            del request.headers["Range"]
        answer = request.forward(b"")
        sent = (1 if takes_range else len(proxy.seen)) * CHUNK + 7
        with suppress(OSError):
            request.reply(answer.status_code, answer.headers, answer.content[:sent])
        return True

    proxy.fault = cut_short
    assert b"".join(registry.blobs.read(blob)) == content
    assert len(proxy.seen) == 6


@pytest.mark.parametrize("token", ["refresh-me", "expired"])
def test_an_identity_token_is_exchanged(registry, proxy, tmp_path, token):
    host = proxy.place.partition("/")[0]
    (tmp_path / "config.json").write_text(json.dumps({"auths": {host: {"identitytoken": token}}}))
    expected = {"grant_type": "refresh_token", "refresh_token": "refresh-me"}
    expected |= {"service": "acr", "scope": "repository:acme:pull,push"}

    def ask_for_a_token(request):
        if request.path.startswith("/token"):
            good = dict(parse_qsl(request.body().decode())).items() >= expected.items()
            request.reply(200 if good else 401, content=b'{"access_token": "granted"}')
        elif request.headers["Authorization"] != "Bearer granted":
            realm = f'realm="http://{host}/token",service="acr",scope="{expected["scope"]}"'
            request.reply(401, {"WWW-Authenticate": f"Bearer {realm}"})
        else:
            return False
        return True

    proxy.fault = ask_for_a_token
    if token == "expired":
        with pytest.raises(EnvironmentFailure, match="docker login") as refusal:
            registry.check()
        assert token not in str(refusal.value)
    else:
        assert registry.blobs.is_intact(uploaded(registry)[0])
