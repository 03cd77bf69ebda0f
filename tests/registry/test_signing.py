import json
import shutil
import socket
import subprocess
import sys

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from pipeline.errors import BadInput, EnvironmentFailure, Rejected
from pipeline.registry import manifest_of, promote, publish, pull, release_of, versions
from tests.releases import key_pair, overwrite, release_in

WEIGHTS = "bf16/model.safetensors"


@pytest.fixture
def keys(tmp_path):
    return key_pair(tmp_path)


@pytest.fixture
def release(tmp_path):
    return release_in(tmp_path / "release", seed=11)


@pytest.fixture
def pulled(release, keys, tmp_path):
    """A signed release, pulled into a folder that looks like a mount point."""
    (tmp_path / "volume/lost+found").mkdir(parents=True)
    reference = publish(release.path, tmp_path / "signed", sign=keys[0]).reference
    return pull(reference, tmp_path / "volume", verify=keys[1])


def test_sign_publish_verify_and_pull(target, release, keys, tmp_path):
    (place, address), (private, public) = target, keys
    other_private, other_public = key_pair(tmp_path, "other")
    first = publish(release.path, place, sign=private)
    assert first.new and first.signed
    promote(first.reference, "production")
    production = f"{address}@production"
    assert manifest_of(production, verify=public) == release.manifest
    pull(production, tmp_path / "out", verify=public)
    assert release_of(tmp_path / "out", verify=public).digest == release.digest
    assert release_of(production, verify=public).digest == release.digest
    with pytest.raises(Rejected, match="another key"):
        pull(production, tmp_path / "refused", verify=other_public)
    assert not (tmp_path / "refused").exists()

    # A new key replaces the signature, also for a release that is in the pull cache.
    assert publish(release.path, place, sign=other_private).summary == f"{first.reference} (signed)"
    with pytest.raises(Rejected, match="another key"):
        release_of(production, verify=public)
    assert release_of(production, verify=other_public).digest == release.digest
    assert len(versions(address)[address]) == 1


def test_a_copy_between_registries_keeps_its_signature(target, pulled, release, keys, tmp_path):
    unsigned = publish(release.path, target[0])
    with pytest.raises(Rejected, match="is not signed"):
        release_of(unsigned.reference, verify=keys[1])
    assert publish(tmp_path / "signed/colours@v1", target[0]).signed
    mirror = publish(unsigned.reference, tmp_path / "mirror")
    assert release_of(mirror.reference, verify=keys[1]).digest == pulled.digest


def test_a_copy_does_not_replace_a_signature(pulled, release, tmp_path):
    private, public = key_pair(tmp_path, "newer")
    reference = publish(release.path, tmp_path / "signed", sign=private).reference
    assert not publish(pulled.path, tmp_path / "signed").signed
    assert manifest_of(reference, verify=public) == release.manifest


def test_a_signature_is_not_copied_with_an_edited_manifest(pulled, tmp_path):
    overwrite(pulled.path, pulled.path.read_bytes().replace(b'"colours"', b'"colors"'))
    assert not publish(pulled.path, tmp_path / "other").signed


def test_the_stored_manifest_is_signed_however_the_given_one_is_spaced(release, keys, tmp_path):
    publish(release.path, tmp_path / "registry")
    release.path.write_text(json.dumps(json.loads(release.path.read_text())))
    again = publish(release.path, tmp_path / "registry", sign=keys[0])
    assert not again.new and manifest_of(again.reference, verify=keys[1]) == release.manifest


def test_model_signings_own_command_verifies_a_pulled_release(pulled, keys):
    def exit_code():
        command = [sys.executable, "-m", "model_signing", "verify", "key", pulled.folder]
        command += ["--signature", pulled.signature_path, "--public_key", keys[1]]
        return subprocess.run(command, check=False).returncode

    (pulled.folder / "lost+found/#12").touch()
    assert exit_code() == 0
    overwrite(pulled.folder / WEIGHTS, b"other")
    assert exit_code() == 1


def test_verifying_needs_no_network_and_allows_symlinks_and_strays(
    pulled, keys, tmp_path, monkeypatch
):
    monkeypatch.delattr(socket, "getaddrinfo")
    monkeypatch.setattr(socket.socket, "connect", None)
    (pulled.folder / WEIGHTS).symlink_to((pulled.folder / WEIGHTS).rename(tmp_path / "blob"))
    (pulled.folder / "notes.txt").touch()
    assert release_of(pulled.folder, verify=keys[1]).digest == pulled.digest
    reference = publish(pulled.folder, tmp_path / "again", sign=keys[0]).reference
    assert release_of(reference, verify=keys[1]).digest == pulled.digest


def test_a_manifest_is_verified_without_its_weights(pulled, keys, tmp_path):
    shutil.rmtree(tmp_path / "signed/colours/v1/bf16")
    assert manifest_of(tmp_path / "signed/colours", verify=keys[1]) == pulled.manifest


@pytest.mark.parametrize(
    ("path", "change", "cause"),
    [
        (WEIGHTS, lambda old: old[:-1], "is changed"),
        ("manifest.json", lambda old: old.replace(b'"colours"', b'"colors"'), "not the one"),
        ("manifest.json", lambda old: old[:100], "does not verify"),
        ("model.sig", lambda old: b"", "not valid"),
        ("model.sig", lambda old: b"[]", "not valid"),
        ("model.sig", lambda old: old.replace(b'"sig":"M', b'"sig":"N'), "not valid"),
    ],
)
def test_tampering_is_rejected(pulled, keys, tmp_path, path, change, cause):
    for folder in (pulled.folder, tmp_path / "signed/colours/v1"):
        overwrite(folder / path, change((folder / path).read_bytes()))
    with pytest.raises(Rejected, match=cause):
        release_of(pulled.folder, verify=keys[1])
    with pytest.raises(Rejected, match=cause):
        pull(str(tmp_path / "signed/colours"), tmp_path / "out", verify=keys[1])


def test_another_releases_signature_is_rejected(pulled, keys, tmp_path):
    other = release_in(tmp_path / "other", seed=12)
    shutil.copy(pulled.signature_path, other.signature_path)
    with pytest.raises(Rejected, match="not the one that was signed"):
        manifest_of(other.path, verify=keys[1])


def test_a_bad_key_is_named_before_anything_is_published(release, keys, tmp_path):
    edwards = key_pair(tmp_path, "edwards", ed25519.Ed25519PrivateKey.generate())
    koblitz = key_pair(tmp_path, "koblitz", ec.generate_private_key(ec.SECP256K1()))
    for private, public, cause in [
        (tmp_path / "absent", tmp_path / "absent", "No such file"),
        ("", "", "not a regular file"),
        (*edwards, "Ed25519"),
        (*koblitz, "secp256k1"),
        (keys[1], keys[0], "in PEM format"),
        (keys[0].read_text(), keys[1].read_text(), "not the key itself"),
    ]:
        with pytest.raises(BadInput, match=cause):
            publish(release.path, tmp_path / "registry", sign=private)
        with pytest.raises(BadInput, match=cause):
            release_of(release.path, verify=public)
    assert not (tmp_path / "registry").exists()


def test_a_keys_password_comes_from_the_environment(release, tmp_path, monkeypatch):
    private, public = key_pair(tmp_path, password=b"open sesame")
    for password, cause in [("", "has a password"), ("open barley", "doesn't open")]:
        monkeypatch.setenv("TUNESHIP_KEY_PASSWORD", password)
        with pytest.raises(BadInput, match=cause):
            publish(release.path, tmp_path / "registry", sign=private)
    monkeypatch.setenv("TUNESHIP_KEY_PASSWORD", "open sesame")
    reference = publish(release.path, tmp_path / "registry", sign=private).reference
    assert manifest_of(reference, verify=public) == release.manifest


def test_the_missing_extra_is_named(release, keys, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "model_signing", None)
    with pytest.raises(EnvironmentFailure, match=r"extra \[sign\]"):
        publish(release.path, tmp_path / "registry", sign=keys[0])
    assert publish(release.path, tmp_path / "registry").new


def test_the_commands(release, keys, tmp_path, tuneship):
    assert "(signed)" in tuneship("publish", release.path, tmp_path, "--sign", keys[0]).stdout
    (out := tmp_path / "out").mkdir()
    pulling = tuneship("pull", tmp_path / "colours", "--out", ".", "--verify", keys[1], cwd=out)
    assert "verified" in pulling.stdout
    other = key_pair(tmp_path, "other")[1]
    assert "another key" in tuneship("serve", out, "--verify", other, code=1).stderr
