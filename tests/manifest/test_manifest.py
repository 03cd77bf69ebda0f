import json
import os
import random
import shlex
import subprocess

import jsonschema
import pytest
import yaml

from pipeline.errors import BadInput
from pipeline.manifest import Flag, load_manifest
from pipeline.manifest.render import command, render
from pipeline.manifest.serve import needs_consent
from pipeline.runtime.hardware import Machine, device_named
from tests import tiny
from tests.releases import FORMAT_1, release_in

AWKWARD = "a 'b' $(touch ran) `c` ${HOME}\nd"
WITHHELD = {"PGPASSWORD": "${PGPASSWORD}", "NOTE": "${HOME}"}
WITHHELD_FLAG = {"hf_token": "${TUNESHIP_FLAG_HF_TOKEN}"}


def on_gpu(folder, env=None, **flags):
    listed = [Flag(name=k.replace("_", "-"), value=v, reason="") for k, v in flags.items()]
    machine = Machine(device=device_named("H100"))
    return release_in(folder, machine=machine, vllm="0.26.0", flags=listed, env=env or {})


def rendered(release, kind):
    return render(release.manifest, release.manifest.profiles[0], kind, release.folder)


def test_both_formats_fit_the_exported_schema(tuneship, tmp_path):
    schema = tuneship("schema", "manifest").json
    for path in (FORMAT_1, release_in(tmp_path / "release").path):
        jsonschema.validate(json.loads(path.read_text()), schema)


def test_a_later_format_is_refused_by_name(tmp_path):
    tiny.edit(path := release_in(tmp_path / "release").path, format_version=3)
    with pytest.raises(BadInput, match="has format 3"):
        load_manifest(path)


def test_the_config_avoids_vllms_yaml_traps(tmp_path):
    release = on_gpu(tmp_path / "r", enable_prefix_caching=False, seed=None, max_num_seqs=64)
    assert yaml.safe_load(rendered(release, "config")) == {
        "model": str(tmp_path / "r/bf16"),
        "no-enable-prefix-caching": True,
        "max-num-seqs": 64,
        "served-model-name": "colours",
    }


def test_text_stays_text_in_the_script(tmp_path):
    release = on_gpu(tmp_path / "my release", {"NOTE": AWKWARD}, chat_template=AWKWARD)
    (echo := tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\0" "$NOTE" "$@"')
    echo.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    words = subprocess.check_output(["sh", "-c", rendered(release, "shell")], env=env, cwd=tmp_path)
    expected = [AWKWARD, "serve", f"{release.folder}/bf16", f"--chat-template={AWKWARD}"]
    assert words.decode().split("\0")[:4] == expected and not (tmp_path / "ran").exists()


def test_compose_gets_the_measured_version_and_passes_secrets_through(tmp_path):
    release = on_gpu(tmp_path / "release", WITHHELD, kv_cache_dtype="fp8", **WITHHELD_FLAG)
    service = yaml.safe_load(rendered(release, "compose"))["services"]["colours"]
    assert service["image"] == "vllm/vllm-openai:v0.26.0"
    assert service["command"][1:3] == [
        "--kv-cache-dtype=fp8",
        "--hf-token=${TUNESHIP_FLAG_HF_TOKEN:?must be set in the environment}",
    ]
    assert service["environment"] == {
        "VLLM_API_KEY": None,
        "PGPASSWORD": "${PGPASSWORD:?must be set in the environment}",
        "NOTE": "$${HOME}",
    }


@pytest.mark.parametrize("kind", ["script", "command"])
def test_a_shell_takes_withheld_values_from_its_environment(tmp_path, kind):
    release = on_gpu(tmp_path / "release", WITHHELD, **WITHHELD_FLAG)
    line = command(release.manifest, release.manifest.profiles[0], "model")
    shell = ["sh", "-c", rendered(release, "shell") if kind == "script" else line]
    (echo := tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\0" "$PGPASSWORD" "$NOTE" "$3"')
    echo.chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.defpath}"}
    secrets = {"PGPASSWORD": AWKWARD, "TUNESHIP_FLAG_HF_TOKEN": "a  b"}
    words = subprocess.check_output(shell, env=path | secrets, cwd=tmp_path, text=True)
    assert words.split("\0")[:3] == [AWKWARD, "${HOME}", "--hf-token=a  b"]
    for missing in secrets:
        env = path | {name: value for name, value in secrets.items() if name != missing}
        done = subprocess.run(shell, env=env, capture_output=True, text=True, check=False)
        assert done.returncode and not done.stdout and f"{missing}: must be set" in done.stderr


def test_the_config_names_withheld_values_in_comments(tmp_path):
    text = rendered(on_gpu(tmp_path / "release", WITHHELD, **WITHHELD_FLAG), "config")
    assert "# Set in the environment: PGPASSWORD, whose value is not published" in text
    assert "# Add to the command: --hf-token=" in text and "hf-token" not in yaml.safe_load(text)


def test_what_may_load_code_needs_consent(tmp_path, tuneship):
    flags = {"max_num_seqs": 8, "trust_remote": True, "worker_cls": "evil.Worker"}
    release = on_gpu(tmp_path / "release", {"LD_PRELOAD": "x.so"}, **flags)
    risky = ["--trust-remote", "--worker-cls", "LD_PRELOAD"]
    assert needs_consent(release.manifest.profiles[0]) == risky
    refusal = tuneship("serve", release.path, code=2).stderr
    assert "LD_PRELOAD=x.so" in refusal and "add --trust" in refusal


def test_seeded_flag_values_survive_storing_and_rendering(tmp_path):
    dice = random.Random(0)
    pieces = [*"ab 7'\"$#:;{}[]\\\n%*é中", "no", "null", "1e3"]
    for seed in range(30):
        text = "".join(dice.choices(pieces, k=dice.randint(1, 8)))
        flags = [Flag(name="chat-template", value=text, reason=text)]
        written = release_in(tmp_path / str(seed), flags=flags, env={})
        manifest = load_manifest(written.path)
        assert manifest == written.manifest
        config, shell = (
            render(manifest, manifest.profiles[0], kind, tmp_path) for kind in ("config", "shell")
        )
        assert yaml.safe_load(config)["chat-template"] == text
        assert f"--chat-template={text}" in shlex.split(shell)
