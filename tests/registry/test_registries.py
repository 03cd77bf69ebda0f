import base64
import json
import os
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pipeline.errors import BadInput, EnvironmentFailure, Rejected
from pipeline.registry import check_access, promote, publish, pull, release_of, versions
from pipeline.registry.address import for_reference
from pipeline.runtime.files import digest_file
from pipeline.runtime.ports import free_port
from tests.releases import key_pair, overwrite, release_in, release_with_draft_in
from tests.servers import dropping


def digests(address):
    return [version.digest for version in versions(address).get(address, [])]


def test_publish_promote_roll_back_and_pull(target, tmp_path):
    destination, address = target
    check_access(destination, "colours")
    old, new = (release_in(tmp_path / f"r{seed}", seed) for seed in (1, 2))
    first, second = publish(old.path, destination), publish(new.path, destination)
    again = publish(old.path, destination)
    assert (again.reference, again.new) == (first.reference, False)
    assert digests(address) == [old.digest, new.digest]

    promote(second.reference, "production")
    assert release_of(f"{address}@production").digest == new.digest
    promote(first.reference, "production")
    pulled = pull(f"{address}@production", tmp_path / "pulled")
    pulled.verify()
    assert (pulled.digest, release_of(address).digest) == (old.digest, new.digest)
    with pytest.raises(BadInput, match=r"has no staging. It has .*production"):
        pull(f"{address}@staging", tmp_path / "other")


def test_a_draft_and_an_adapter_travel_with_the_model(target, tmp_path):
    release = release_with_draft_in(tmp_path / "release")
    reference = publish(release.path, target[0]).reference
    promote(reference, "production")
    pulled = pull(f"{target[1]}@production", tmp_path / "pulled")
    assert pulled.manifest == release.manifest
    for path in release.manifest.files:
        assert (pulled.folder / path).read_bytes() == (release.folder / path).read_bytes()


def test_publishers_at_once_lose_nothing(target, tmp_path):
    releases = [release_in(tmp_path / f"r{seed}", seed) for seed in range(3)]
    with ThreadPoolExecutor() as pool:
        published = list(pool.map(lambda release: publish(release.path, target[0]), releases))
    assert [release_of(one.reference).digest for one in published] == [r.digest for r in releases]


def test_one_release_from_two_publishers_at_once_is_one_version(target, tmp_path):
    release = release_in(tmp_path / "release", seed=50)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(publish, [release.path] * 2, [target[0]] * 2)
    assert first.reference == second.reference and digests(target[1]) == [release.digest]
    pull(first.reference, tmp_path / "out").verify()


def test_an_interrupted_upload_shows_no_version_and_resumes(target, tmp_path):
    destination, address = target
    release = release_in(tmp_path / "release", seed=99)
    weights, registry = release.folder / "bf16/model.safetensors", for_reference(address)[0]
    hidden = weights.rename(tmp_path / "hidden")
    with pytest.raises((OSError, ValueError)):
        registry.add(release)
    assert digests(address) == []
    hidden.rename(weights)
    assert (
        pull(publish(release.path, destination).reference, tmp_path / "out").digest
        == release.digest
    )


def test_a_changed_file_is_neither_published_nor_pulled(tmp_path):
    release = release_in(tmp_path / "release")
    reference = publish(release.path, tmp_path / "registry").reference
    stored = tmp_path / "registry/colours/v1/bf16/model.safetensors"
    stored.unlink()
    stored.write_bytes(b"other")
    with pytest.raises(Rejected, match=r"model\.safetensors is changed"):
        pull(reference, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    (release.folder / "bf16/extra.safetensors").touch()
    with pytest.raises(Rejected, match=r"extra\.safetensors is not listed"):
        publish(release.path, tmp_path / "other")


def test_a_manifest_cannot_write_outside_the_folder(tmp_path):
    path = publish(release_in(tmp_path / "release").path, tmp_path / "registry").manifest
    stored = tmp_path / path
    text = stored.read_text().replace('"config.json"', '"../../escaped"')
    stored.unlink()
    stored.write_text(text)
    (tmp_path / "registry/colours/versions.json").unlink()
    with pytest.raises(BadInput, match="should match pattern"):
        pull(str(tmp_path / "registry/colours"), tmp_path / "out")
    assert not list(tmp_path.rglob("escaped"))


def test_oci_holds_the_modelpack_layout(oci_server, tmp_path):
    published = publish(release_in(tmp_path / "release").path, f"oci://{oci_server}/acme/layout")
    url = f"http://{oci_server}/v2/acme/layout/manifests/{published.reference.partition('@')[2]}"
    accept = {"Accept": "application/vnd.oci.image.manifest.v1+json"}
    image = json.load(urllib.request.urlopen(urllib.request.Request(url, headers=accept)))
    kinds = {one["annotations"]["org.cncf.model.filepath"]: one for one in image["layers"]}
    assert image["artifactType"] == "application/vnd.cncf.model.manifest.v1+json"
    assert kinds["bf16/model.safetensors"]["mediaType"].endswith("cncf.model.weight.v1.raw")


def test_oci_takes_dockers_login(locked_oci_server, tmp_path, tuneship):
    release, destination = release_in(tmp_path / "release"), f"oci://{locked_oci_server}/acme/bot"

    def publishing(login, code):
        auths = {locked_oci_server: {"auth": base64.b64encode(login).decode()}}
        (tmp_path / "config.json").write_text(json.dumps({"auths": auths}))
        env = os.environ | {"DOCKER_CONFIG": str(tmp_path)}
        return tuneship("publish", release.path, destination, code=code, env=env)

    refusal = publishing(b"ali:open barley", 4).stderr
    assert "docker login" in refusal and "barley" not in refusal
    assert destination in publishing(b"ali:open sesame", 0).stdout


def test_a_dropped_connection_loses_nothing(oci_server, tmp_path):
    release = release_in(tmp_path / "release", seed=7)
    with dropping(oci_server, after=100_000) as host:
        with pytest.raises(EnvironmentFailure, match=host):
            publish(release.path, f"oci://{host}/acme/dropped")
        assert digests(f"oci://{oci_server}/acme/dropped") == []
        publish(release.path, f"oci://{oci_server}/acme/dropped")
        with pytest.raises(EnvironmentFailure, match=host):
            pull(f"oci://{host}/acme/dropped", tmp_path / "out")
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize("faults", [2, 100])
def test_a_read_that_meets_another_publishers_write_is_repeated(faults):
    statuses = iter([500] * faults + [404])

    class Busy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(next(statuses))

    with HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"oci://127.0.0.1:{server.server_port}/acme/bot"
        if faults == 2:
            assert digests(address) == []
        else:
            with pytest.raises(EnvironmentFailure, match="answered 500"):
                digests(address)
        server.shutdown()


def test_a_hub_repo_is_private_and_has_a_card(hub, tmp_path, monkeypatch):
    publish(release_in(tmp_path / "release").path, "hf://acme/bot")
    files = hub.commits["acme/bot"][-1]["files"]
    assert hub.private["acme/bot"] and b"tokens/s" in files["README.md"] and "config.json" in files
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(EnvironmentFailure, match="401") as refusal:
        check_access("hf://acme/bot", "bot")
    assert "hf_wrong" not in str(refusal.value)


def test_a_registry_that_is_down_is_an_environment_failure(tmp_path, tuneship):
    release = release_in(tmp_path / "release")
    done = tuneship("publish", release.path, f"oci://127.0.0.1:{free_port()}/acme/bot", code=4)
    assert "Connection refused" in done.stderr


@pytest.mark.parametrize("path", ["bf16/model.safetensors", "manifest.json"])
def test_a_damaged_copy_in_the_pull_cache_is_pulled_again(oci_server, tmp_path, monkeypatch, path):
    monkeypatch.setenv("TUNESHIP_CACHE", str(tmp_path / "cache"))
    release = release_in(tmp_path / "release")
    reference = publish(release.path, f"oci://{oci_server}/acme/cached").reference
    overwrite(release_of(reference).folder / path, b"{}")
    assert (release_of(reference).folder / path).read_bytes() == (
        release.folder / path
    ).read_bytes()


def test_restoring_a_version_keeps_its_alias_and_signature(target, tmp_path):
    release = release_in(tmp_path / "release", seed=21)
    private, public = key_pair(tmp_path)
    reference = publish(release.path, target[0], sign=private).reference
    promote(reference, "production")
    registry, label = for_reference(reference)
    other = release_in(tmp_path / "other", seed=22)
    assert registry.damaged_files(label, other.manifest.files) == ["bf16/model.safetensors"]

    files = release.manifest.files | {"manifest.json": digest_file(release.path)}
    registry.restore(label, release, list(files))
    assert registry.damaged_files(label, files) == []
    assert pull(f"{target[1]}@production", tmp_path / "out", verify=public).digest == release.digest
