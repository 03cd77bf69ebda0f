"""Small releases with the manifest of a real run, for tests that start no server."""

import random
from pathlib import Path

from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from pipeline.manifest import DraftSummary, Flag, Profile, Weights, load_manifest, write_release
from pipeline.runtime.files import digest_files, files_in

FORMAT_1 = Path(__file__).parent / "manifest" / "format-1.json"


def release_in(folder, seed=0, **profile):
    """Each seed gives other weights. `profile` replaces fields of the one profile."""
    (weights := folder.with_name(f"{folder.name} weights")).mkdir(parents=True)
    (weights / "model.safetensors").write_bytes(random.Random(seed).randbytes(300_000))
    (weights / "config.json").write_text("{}")
    manifest = load_manifest(FORMAT_1)
    files = {"files": digest_files(weights, files_in(weights))}
    changes = {
        "weights": {"bf16": manifest.weights["bf16"].model_copy(update=files)},
        "profiles": [Profile(**dict(manifest.profiles[0]) | profile)],
    }
    return write_release(manifest.model_copy(update=changes), {"bf16": weights}, folder)


def release_with_draft_in(folder):
    """A model, a draft and an unmerged adapter, whose files have the same names."""
    plain = release_in(folder.with_name(f"{folder.name} model"))
    sources, weights = {"bf16": plain.folder / "bf16"}, dict(plain.manifest.weights)
    summary = DraftSummary(method="eagle3", source="trained", acceptance_length=2.5)
    for key, role, draft in (("eagle3", "draft", summary), ("lora-acme", "adapter", None)):
        sources[key] = folder.with_name(f"{folder.name} {key}")
        sources[key].mkdir()
        for name in ("model.safetensors", "config.json"):
            (sources[key] / name).write_text(key)
        files = digest_files(sources[key], files_in(sources[key]))
        weights[key] = Weights(
            role=role, scheme="bf16", format="safetensors", files=files, drift=None, draft=draft
        )
    speculation = {"model": "{artifact:draft}", "num_speculative_tokens": 3}
    flags = [Flag(name="speculative-config", value=speculation, reason="It was faster.")]
    changes = {"draft": "eagle3", "adapters": {"acme": "lora-acme"}, "flags": flags}
    profiles = [plain.manifest.profiles[0].model_copy(update=changes)]
    manifest = plain.manifest.model_copy(update={"weights": weights, "profiles": profiles})
    return write_release(manifest, sources, folder)


def overwrite(path, content):
    """Damages a file in place, read-only or not, as a failing disk would."""
    path.chmod(0o644)
    path.write_bytes(content)


def key_pair(folder, name="key", private=None, password=None):
    """Writes a private key, by default P-256, and its public key. Returns both paths."""
    private = private or ec.generate_private_key(ec.SECP256R1())
    encryption = pem.BestAvailableEncryption(password) if password else pem.NoEncryption()
    paths = folder / f"{name}.pem", folder / f"{name}.pub"
    paths[0].write_bytes(
        private.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, encryption)
    )
    paths[1].write_bytes(
        private.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    )
    return paths
