"""A release with a model and a draft: its launch, its renders and a container's mounts."""

import json
import shlex

import kubernetes_validate
import pytest
import yaml

from pipeline.engines.container import with_mounts
from pipeline.engines.vllm.engine import Vllm
from pipeline.errors import BadInput, Rejected
from pipeline.manifest import Flag, open_release, write_release
from pipeline.manifest.kubernetes import Source, render_kubernetes
from pipeline.manifest.render import command, render
from pipeline.manifest.serve import launch_of
from pipeline.runtime.files import digest_files, files_in
from pipeline.runtime.hardware import Machine, device_named
from tests.releases import overwrite, release_in

SPECULATION = {"method": "eagle3", "model": "{artifact:draft}", "num_speculative_tokens": 3}


@pytest.fixture
def release(tmp_path):
    flags = [Flag(name="speculative-config", value=SPECULATION, reason="")]
    machine = Machine(device=device_named("H100"))
    plain = release_in(tmp_path / "plain", machine=machine, vllm="0.26.0", flags=flags, env={})
    (draft := tmp_path / "trained").mkdir()
    (draft / "model.safetensors").write_bytes(b"draft")
    model, (profile,) = plain.manifest.weights["bf16"], plain.manifest.profiles
    fields = {"role": "draft", "files": digest_files(draft, files_in(draft))}
    changes = {
        "weights": {"bf16": model, "eagle": model.model_copy(update=fields)},
        "profiles": [profile.model_copy(update={"draft": "eagle"})],
    }
    sources = {"bf16": plain.folder / "bf16", "eagle": draft}
    written = write_release(plain.manifest.model_copy(update=changes), sources, tmp_path / "my 'r'")
    return open_release(written.path)


def draft_in(words):
    (word,) = [word for word in words if word.startswith("--speculative-config=")]
    config = json.loads(word.partition("=")[2])
    assert config | {"model": "{artifact:draft}"} == SPECULATION
    return config["model"]


def test_the_launch_has_both_artifacts_and_needs_no_trust(release):
    launch = launch_of(release, release.manifest.profiles[0], trust=False)
    assert launch.artifacts == {"model": release.folder / "bf16", "draft": release.folder / "eagle"}
    engine = Vllm(command=("docker", "run", "image"), version="0.26.0", origin="named")
    words = engine.server_command(launch, "127.0.0.1", 8000, private=True).argv
    draft = draft_in(words)
    assert draft == str(release.folder / "eagle")
    assert words[words.index("-v") + 1] == f"{draft}:{draft}:ro"
    assert words.count("-v") == 1 and words.index("-v") < words.index("image")


@pytest.mark.parametrize("folder", ["bf16", "eagle"])
def test_each_artifact_is_verified(release, folder):
    overwrite(release.folder / folder / "model.safetensors", b"other")
    with pytest.raises(Rejected, match=f"{folder} is not what was measured"):
        launch_of(release, release.manifest.profiles[0], trust=False)


def test_commands_and_the_config_name_the_draft_in_the_release(release):
    manifest, draft = release.manifest, str(release.folder / "eagle")
    (profile,) = manifest.profiles
    assert draft_in(shlex.split(render(manifest, profile, "shell", release.folder))) == draft
    assert draft_in(shlex.split(command(manifest, profile, release.folder / "bf16"))) == draft
    config = yaml.safe_load(render(manifest, profile, "config", release.folder))
    assert config["speculative-config"] == SPECULATION | {"model": draft}


def test_compose_mounts_each_artifact(release, tuneship):
    text = tuneship("render", release.path, "--to", "compose").stdout
    (service,) = yaml.safe_load(text)["services"].values()
    mounts = {one["target"]: one["source"] for one in service["volumes"] if one["read_only"]}
    assert mounts == {
        service["command"][0]: str(release.folder / "bf16"),
        draft_in(service["command"]): str(release.folder / "eagle"),
    }


def test_kubernetes_mounts_each_artifact_and_names_no_local_path(release, tmp_path):
    source = Source(release.digest, "oci://registry.example/bot@sha-1")
    text = render_kubernetes(release.manifest, release.manifest.profiles[0], source)
    deployment = next(yaml.safe_load_all(text))
    kubernetes_validate.validate(deployment, "1.37", strict=True)
    (server,) = deployment["spec"]["template"]["spec"]["containers"]
    mounts = {one["mountPath"]: one.get("subPath") for one in server["volumeMounts"]}
    assert mounts[server["args"][0]] == f"{source.folder}/bf16"
    assert mounts[draft_in(server["args"])] == f"{source.folder}/eagle"
    assert "bf16 eagle manifest.json" in text and str(tmp_path) not in text


@pytest.mark.parametrize("given", ["docker exec box vllm", "vllm", "podman run -v /d:/d:ro image"])
def test_no_mount_is_added_where_it_would_fail(given):
    assert with_mounts(given.split(), ["/d"]) == given.split()


def test_a_folder_that_cannot_be_mounted_is_named():
    with pytest.raises(BadInput, match="/a:b, whose path has a colon"):
        with_mounts(["docker", "run", "image"], ["/a:b"])
