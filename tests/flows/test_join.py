from pathlib import Path
from types import SimpleNamespace

from pipeline.manifest import Manifest, load_manifest
from pipeline.runtime.files import FileDigest
from pipeline.steps.join import join

STORED = load_manifest(Path(__file__).parents[1] / "manifest/format-1.json")


def release(folder, draft_digest):
    profile = STORED.profiles[0]
    model = STORED.weights[profile.weights]

    def artifact(role, digest):
        files = {"model.safetensors": FileDigest(sha256=digest * 64, size=1)}
        return model.model_copy(update={"role": role, "files": files})

    weights = {
        profile.weights: model,
        "draft": artifact("draft", draft_digest),
        "acme": artifact("adapter", "c"),
    }
    profile = profile.model_copy(update={"draft": "draft", "adapters": {"acme": "acme"}})
    manifest = STORED.model_copy(update={"weights": weights, "profiles": [profile]})
    return SimpleNamespace(manifest=manifest, folder=Path(folder))


def test_joining_keeps_every_artifact_of_each_profile_and_equal_ones_once():
    manifest, sources = join([release("a10", "a"), release("h100", "b")])
    first, second = Manifest(**dict(manifest)).profiles
    assert first.name != second.name and second.artifacts == first.artifacts | {"draft": "draft-2"}
    assert sources == {
        first.weights: Path("a10", first.weights),
        "draft": Path("a10/draft"),
        "acme": Path("a10/acme"),
        "draft-2": Path("h100/draft"),
    }
