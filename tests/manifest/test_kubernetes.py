"""The Kubernetes output: its schema, its scheduling rules, and its scripts run in a real shell."""

import os
import re
import subprocess

import kubernetes_validate
import pytest
import yaml

from pipeline import registry
from pipeline.errors import BadInput
from pipeline.manifest import open_release
from pipeline.manifest.kubernetes import RELEASES, Source, render_kubernetes
from pipeline.runtime.hardware import Machine, device_named
from tests.manifest.test_manifest import WITHHELD, WITHHELD_FLAG, on_gpu
from tests.registry.conftest import docker_registry
from tests.releases import release_in
from tests.servers import BIN


def on_card(folder, card="A10", seed=0):
    machine = Machine(device=device_named(card))
    return release_in(folder, seed, machine=machine, vllm="0.26.0", flags=[], env={})


def rendered(release, location="oci://registry.example/bot@sha-1", **options):
    source = Source(release.digest, location)
    return render_kubernetes(release.manifest, release.manifest.profiles[0], source, **options)


def deployment(text):
    return next(yaml.safe_load_all(text))["spec"]


def pod(text):
    return deployment(text)["template"]["spec"]


def fill_command(text, volume):
    """The init container's command as the kubelet expands it, on a folder for the volume."""
    words = pod(text)["initContainers"][0]["command"]
    return [word.replace("$$", "$").replace(RELEASES, str(volume)) for word in words]


def served_weights(text, volume):
    return volume / pod(text)["containers"][0]["volumeMounts"][0]["subPath"] / "model.safetensors"


@pytest.mark.parametrize("version", ["1.28", "1.37"])
@pytest.mark.parametrize("options", [{}, {"pull_image": "acme/tuneship:1", "claim": "models"}])
def test_it_fits_kubernetes_schema(tmp_path, version, options):
    text = rendered(on_gpu(tmp_path / "r", WITHHELD, **WITHHELD_FLAG), **options)
    documents = {one["kind"]: one for one in yaml.safe_load_all(text)}
    assert ("PersistentVolumeClaim" in documents) == ("claim" not in options)
    for document in documents.values():
        kubernetes_validate.validate(document, version, strict=True)
    documents["Deployment"]["spec"]["template"]["spec"]["containers"][0]["arg"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(documents["Deployment"], version, strict=True)


def test_a_new_release_rolls_out_on_one_gpu(tmp_path):
    old, new = (rendered(on_card(tmp_path / str(seed), seed=seed)) for seed in (0, 1))
    assert served_weights(old, tmp_path) != served_weights(new, tmp_path)
    assert list(yaml.safe_load_all(old))[1:] == list(yaml.safe_load_all(new))[1:]
    assert deployment(old)["selector"] == deployment(new)["selector"]
    assert deployment(new)["strategy"] == {"type": "Recreate"}
    (server,) = pod(new)["containers"]
    startup = server["startupProbe"]["periodSeconds"] * server["startupProbe"]["failureThreshold"]
    assert deployment(new)["progressDeadlineSeconds"] > startup
    assert server["image"] == "vllm/vllm-openai:v0.26.0"
    assert server["resources"]["requests"] == {"cpu": "3", "memory": "8Gi", "nvidia.com/gpu": 1}


def test_withheld_values_come_from_a_secret(tmp_path):
    text = rendered(on_gpu(tmp_path / "r", WITHHELD, **WITHHELD_FLAG))
    (server,) = pod(text)["containers"]
    env = {one.pop("name"): one for one in server["env"]}
    assert env.pop("NOTE") == {"value": "$${HOME}"}
    optional = {name: one["valueFrom"]["secretKeyRef"]["optional"] for name, one in env.items()}
    assert optional == {"VLLM_API_KEY": True, "PGPASSWORD": False, "TUNESHIP_FLAG_HF_TOKEN": False}
    assert "--hf-token=$(TUNESHIP_FLAG_HF_TOKEN)" in server["args"]
    assert "must hold PGPASSWORD, TUNESHIP_FLAG_HF_TOKEN" in text


NODES = {
    "A10": ("NVIDIA-A10", 8, 6, 23028),
    "A10G": ("NVIDIA-A10G", 8, 6, 22731),
    "T4": ("Tesla-T4", 7, 5, 15360),
    "RTX 4090": ("NVIDIA-GeForce-RTX-4090", 8, 9, 24564),
    "A100": ("NVIDIA-A100-SXM4-80GB", 8, 0, 81920),
    "A100 40GB": ("NVIDIA-A100-SXM4-40GB", 8, 0, 40960),
    "H100": ("NVIDIA-H100-80GB-HBM3", 9, 0, 81559),
    "H100 PCIe": ("NVIDIA-H100-PCIe", 9, 0, 81559),
    "unlabelled": (),
}


def matches(term, node):
    labels = dict(zip(["product", "compute.major", "compute.minor", "memory"], node, strict=False))

    def holds(key, operator, values=()):
        found = labels.get(key.removeprefix("nvidia.com/gpu."))
        if found is None or operator == "DoesNotExist":
            return found is None and operator == "DoesNotExist"
        return found > int(values[0]) if operator == "Gt" else str(found) in values

    return all(holds(**one) for one in term["matchExpressions"])


@pytest.mark.parametrize(
    ("card", "also"),
    [
        ("A10", ["A10G"]),
        ("T4", []),
        ("RTX 4090", []),
        ("A100", []),
        ("A100 40GB", ["A100"]),
        ("H100 PCIe", ["H100"]),
    ],
)
def test_the_measured_card_is_preferred_and_an_unlabelled_node_allowed(tmp_path, card, also):
    release = on_card(tmp_path / "r", card)
    preferred, required = pod(rendered(release))["affinity"]["nodeAffinity"].values()
    allowed = {
        name: sum(one["weight"] for one in preferred if matches(one["preference"], node))
        for name, node in NODES.items()
        if any(matches(term, node) for term in required["nodeSelectorTerms"])
    }
    assert allowed == {card: 150, **dict.fromkeys(also, 50), "unlabelled": 0}
    assert "required" not in rendered(release, any_gpu=True)


def test_the_init_container_pulls_each_release_once_and_no_other(tmp_path):
    volume, env = tmp_path / "volume", os.environ | {"PATH": f"{BIN}:{os.defpath}"}
    volume.mkdir()
    old, new = (on_card(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    reference = registry.publish(old.path, tmp_path / "registry").reference

    def fill(release, reference):
        text = rendered(release, reference, pull_image="acme/tuneship")
        options = {"env": env, "capture_output": True, "text": True}
        done = subprocess.run(fill_command(text, volume), check=False, **options)
        return done, served_weights(text, volume)

    done, weights = fill(old, reference)
    assert done.returncode == 0, done.stderr
    assert weights.read_bytes() == (old.folder / "bf16/model.safetensors").read_bytes()
    done, missing = fill(new, reference)
    assert done.returncode == 1 and "not the release" in done.stderr and not missing.exists()
    assert fill(old, "a registry that is down")[0].returncode == 0 and weights.exists()


def test_the_printed_command_fills_the_waiting_pod(tmp_path, tuneship):
    release, volume = on_card(tmp_path / "my release"), tmp_path / "volume"
    text = tuneship("render", release.path, "--to", "kubernetes").stdout
    (copy,) = re.findall(r"^#   (tar .*)", text, re.MULTILINE)
    copy = copy.replace("kubectl exec -i deploy/colours -c fill -- ", "")
    waiting = subprocess.Popen(fill_command(text, volume), stdout=subprocess.PIPE, text=True)
    try:
        assert "Waiting" in waiting.stdout.readline() and waiting.poll() is None
        subprocess.run(copy.replace(RELEASES, str(volume)), shell=True, check=True)
        assert waiting.wait(30) == 0
    finally:
        waiting.kill()
        waiting.communicate()
    open_release(served_weights(text, volume).parents[1]).verify()


def test_options_that_cannot_work_are_refused(tmp_path, tuneship):
    release = on_card(tmp_path / "r")
    words = ["render", release.path, "--pull-image", "acme/tuneship"]
    assert "are for --to kubernetes" in tuneship(*words, code=2).stderr
    assert "on this machine" in tuneship(*words, "--to", "kubernetes", code=2).stderr
    with pytest.raises(BadInput, match="no claim's name"):
        rendered(release, claim="My Models")


@pytest.fixture
def oci_server(tmp_path):
    yield from docker_registry(tmp_path)


def test_an_alias_is_rendered_as_the_version_that_it_names_now(tmp_path, tuneship, oci_server):
    address, release = f"oci://{oci_server}/acme/bot", on_card(tmp_path / "old")
    exact = registry.publish(release.path, address).reference
    registry.promote(exact, "production")
    registry.publish(on_card(tmp_path / "new", seed=1).path, address)
    options = ["--to", "kubernetes", "--pull-image", "acme/tuneship"]
    text = tuneship("render", f"{address}@production", *options).stdout
    assert fill_command(text, tmp_path)[-2:] == [exact, release.digest]
    assert f"#   tuneship pull {exact} --out sha256-" in rendered(release, exact)
