import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from pipeline.errors import BadInput
from pipeline.gate import gate
from pipeline.registry import promote, publish, pull, release_of
from tests.gate.measurements import STEADY, measured
from tests.releases import release_in


@pytest.fixture
def keys(tmp_path, monkeypatch):
    """ours.pem and theirs.pem, each with its .pub, in the working directory."""
    monkeypatch.chdir(tmp_path)
    pem = serialization.Encoding.PEM
    for name in ("ours", "theirs"):
        key = ec.generate_private_key(ec.SECP256R1())
        (tmp_path / f"{name}.pem").write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        (tmp_path / f"{name}.pub").write_bytes(
            key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
        )


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ("ours.pem", "ours.pem", 0),
        ("ours.pem", "theirs.pem", 1),
        ("ours.pem", None, 1),
        (None, "ours.pem", 1),
    ],
)
def test_both_must_be_signed(old, new, code, keys, tmp_path, tuneship_here):
    for seed, key in enumerate((old, new)):
        release = release_in(tmp_path / str(seed), seed, measured=measured(STEADY))
        publish(release.path, "registry", sign=key)
    promote("registry/colours@v1", "production")
    baseline = "registry/colours@production"
    options = ["--baseline", baseline, "--verify", "ours.pub", "--promote", "production"]
    done = tuneship_here("gate", "registry/colours", *options, cwd=tmp_path, code=code)
    assert (release_of(baseline).digest == release.digest) is (code == 0)
    assert code == 0 or "sign" in done.stderr


def test_a_signed_copy_does_not_promote_an_unsigned_version(keys, tmp_path, tuneship_here):
    release = release_in(tmp_path / "new", measured=measured(STEADY))
    copy = pull(publish(release.path, "signed", sign="ours.pem").reference, "copy")
    publish(release.path, "registry")
    options = ["--limit", "throughput=1", "--verify", "ours.pub", "--promote", "production"]
    baseline = ["--baseline", "registry/colours@production"]
    done = tuneship_here("gate", copy.path, *baseline, *options, cwd=tmp_path, code=1)
    assert "registry/colours@v1" in done.stderr


def test_an_empty_key_is_refused(production):
    with pytest.raises(BadInput, match="verify is empty"):
        gate(production, baseline=production, verify="")
