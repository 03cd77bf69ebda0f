"""Signatures of releases, made and checked with OpenSSF's model-signing.

A signature covers manifest.json and the files that it lists. The library is given the digests from
the manifest instead of a folder to hash. So a signature can be checked before any weights are
downloaded, and symlinks or other files beside the manifest don't affect it. Comparing the files
with those digests is the job of `Release.verify`.
"""

import base64
import json
import os
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.errors import BadInput, EnvironmentFailure, Rejected
from pipeline.manifest.files import MANIFEST, SIGNATURE, Release
from pipeline.runtime.files import digest_file, read_text

PASSWORD_VARIABLE = "TUNESHIP_KEY_PASSWORD"
CURVES = ("secp256r1", "secp384r1", "secp521r1")
# model-signing's own command reads this from the signature, to know how to hash a pulled folder.
SERIALIZATION = {
    "method": "files",
    "hash_type": "sha256",
    "allow_symlinks": False,
    "ignore_paths": [SIGNATURE, "lost+found"],
}


def _library() -> Any:
    try:
        import model_signing
    except ImportError:
        raise EnvironmentFailure(
            "Signatures need model-signing. Install tuneship with the extra [sign]."
        ) from None
    return model_signing


def _listed_digests(release: Release) -> Any:
    """A hashing configuration that answers with the digests in the release's manifest."""
    library = _library()
    from model_signing._hashing.hashing import Digest

    files = release.manifest.files | {MANIFEST: digest_file(release.path)}
    items = [
        library.manifest.FileManifestItem(
            path=PurePosixPath(path), digest=Digest("sha256", bytes.fromhex(file.sha256))
        )
        for path, file in files.items()
    ]
    serialization = library.manifest.SerializationType.from_args(SERIALIZATION)
    listed = library.manifest.Manifest(release.manifest.name, items, serialization)
    config = library.hashing.Config()
    config.hash = lambda *_, **__: listed
    return config


def _require_supported_curve(key: object, path: Path) -> None:
    curve = getattr(getattr(key, "curve", None), "name", None)
    if curve not in CURVES:
        found = curve or type(key).__name__.removesuffix("PrivateKey").removesuffix("PublicKey")
        raise BadInput(
            f"The key in {path} is of type {found}, and model-signing takes P-256, P-384 or "
            "P-521. Make one with: openssl ecparam -name prime256v1 -genkey -noout -out key.pem"
        )


class Signer:
    """A private key. It is checked on loading, so that a bad one stops a publish before uploads."""

    def __init__(self, key: str | Path) -> None:
        library, path = _library(), Path(key).expanduser()
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

        pem, password = _read_key(path), None
        if b"ENCRYPTED" in pem:
            password = os.fsencode(os.environ.get(PASSWORD_VARIABLE, ""))
            if not password:
                raise BadInput(f"{path} has a password. Put it in {PASSWORD_VARIABLE}.")
        try:
            _require_supported_curve(load_pem_private_key(pem, password), path)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            if password:
                raise BadInput(
                    f"The password in {PASSWORD_VARIABLE} doesn't open {path}."
                ) from None
            raise BadInput(
                f"{path} is not a private key in PEM format. Signing takes the private key, and "
                "verifying the public one."
            ) from None
        self._config = library.signing.Config().use_elliptic_key_signer(
            private_key=path, password=password
        )

    def sign(self, release: Release) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            signature = Path(scratch, SIGNATURE)
            self._config.set_hashing_config(_listed_digests(release))
            self._config.sign(release.folder, signature)
            return signature.read_bytes()


class Verifier:
    """A public key."""

    def __init__(self, key: str | Path) -> None:
        library, self.path = _library(), Path(key).expanduser()
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.serialization import load_pem_public_key

        try:
            _require_supported_curve(load_pem_public_key(_read_key(self.path)), self.path)
        except (ValueError, UnsupportedAlgorithm):
            raise BadInput(
                f"{self.path} is not a public key in PEM format. Get it from the private key "
                "with: openssl ec -in key.pem -pubout -out key.pub"
            ) from None
        self._config = library.verifying.Config().use_elliptic_key_verifier(public_key=self.path)

    def verify(self, release: Release, called: str) -> None:
        """Raise unless the signature beside the manifest is this key's, for this manifest."""
        if not release.signature_path.is_file():
            raise Rejected(f"{called} is not signed. Sign it with `tuneship publish --sign KEY`.")
        try:
            self._config.set_hashing_config(_listed_digests(release))
            self._config.verify(release.folder, release.signature_path)
        except OSError:
            raise
        except Exception as error:  # a malformed signature fails with whatever its parser raises
            if str(error).startswith("Key mismatch"):
                cause = "it was signed with another key"
            elif str(error).startswith("Signature mismatch"):
                cause = "its manifest is not the one that was signed"
            else:
                cause = "its signature is not valid"
            raise Rejected(f"{called} does not verify with {self.path}: {cause}.") from None


def _read_key(path: Path) -> bytes:
    if "-----BEGIN" in str(path):
        raise BadInput("Give the path of a key file, not the key itself.")
    if path.exists() and not path.is_file():
        raise BadInput(f"{path} is not a regular file. Give the path of a key in PEM format.")
    return read_text(path).encode()


def is_signature_of(signature: bytes, manifest: Path) -> bool:
    """Whether a signature names this manifest. It doesn't show who signed: that takes a key."""
    try:
        statement = json.loads(base64.b64decode(json.loads(signature)["dsseEnvelope"]["payload"]))
        signed = {file["name"]: file["digest"] for file in statement["predicate"]["resources"]}
    except (ValueError, KeyError, TypeError):
        return False
    return signed.get(MANIFEST) == digest_file(manifest).sha256
