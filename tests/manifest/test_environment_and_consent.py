"""What a manifest publishes of the engine's settings, and which of them need --trust."""

import pytest

from pipeline.errors import BadInput
from pipeline.manifest import Flag, load_manifest
from pipeline.manifest.consent import needs_consent
from pipeline.manifest.environment import (
    flags_for_manifest,
    flags_for_serving,
    for_manifest,
    for_serving,
)
from tests.releases import FORMAT_1

TUNING = {
    "VLLM_CPU_KVCACHE_SPACE": "4",
    "VLLM_CPU_OMP_THREADS_BIND": "0-3|4-7",
    "VLLM_DISABLED_KERNELS": "MacheteLinearKernel,MarlinLinearKernel",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}


def profile_with(flags=None, env=None):
    listed = [Flag(name=name, value=value, reason="") for name, value in (flags or {}).items()]
    update = {"flags": listed, "env": env or {}}
    return load_manifest(FORMAT_1).profiles[0].model_copy(update=update)


def test_tuning_settings_are_published():
    env = TUNING | {"NCCL_DEBUG": "INFO", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert for_manifest(env) == env


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ANYTHING", "1"),
        ("VLLM_LICENSE", "hunter2"),
        ("VLLM_PIN", "123456"),
        ("VLLM_CACHE_ROOT", "/home/me/cache"),
        ("VLLM_DISABLED_KERNELS", "hunter2"),
        ("OMP_NUM_THREADS", "4\nhunter2"),
    ],
)
def test_any_other_value_comes_from_the_serving_environment(name, value, monkeypatch):
    published = for_manifest({name: value})
    assert published == {name: f"${{{name}}}"} == for_manifest(published)
    assert not needs_consent(profile_with(env=published))
    monkeypatch.delenv(name, raising=False)
    with pytest.raises(BadInput, match=f"export {name}="):
        for_serving(published)
    monkeypatch.setenv(name, "own")
    assert for_serving(published) == {name: "own"}


@pytest.mark.parametrize(
    "value",
    [
        "https://me:pw@host",
        "https://host/v1?k=pw",
        "https://host/pw/v1/traces",
        "https://host#pw",
        ["Authorization: Bearer abcdef"],
        {"extra": {"api_key": "pw"}},
        '{"extra_headers": {"X-Team": "pw"}}',
    ],
)
def test_a_flag_that_may_hold_a_secret_is_withheld(value, monkeypatch):
    plain = {"seed": 1, "otlp-traces-endpoint": "http://host:4317/v1/traces"}
    published = flags_for_manifest(plain | {"some-flag": value})
    assert published == plain | {"some-flag": "${TUNESHIP_FLAG_SOME_FLAG}"}
    monkeypatch.setenv("TUNESHIP_FLAG_SOME_FLAG", '["a"]')
    assert flags_for_serving(published) == plain | {"some-flag": ["a"]}


def test_a_manifest_reads_no_other_variable(monkeypatch):
    monkeypatch.setenv("OTHER", "own")
    assert for_serving({"A": "${OTHER}"}) == {"A": "${OTHER}"}
    assert flags_for_serving({"a": "${OTHER}"}) == {"a": "${OTHER}"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enforce-eager", "--trust-remote-code"),
        ("no-enforce-eager", "--trust-remote-code"),
        ("enforce-eager", 1),
        ("no-seed", 1),
        ("seed", True),
        ("seed", "1\n"),
        ("seed", [1]),
        ("seed.x", 1),
        ("dtype", "-q"),
        ("dtype", True),
        ("dtype", "half\ntrust-remote-code: true"),
        ("attention-backend", "package.module.Backend"),
        ("compilation-config", {"cudagraph_mode": "FULL", "backend": "package.module.backend"}),
        ("distributed-executor-backend", "package.module.Executor"),
        ("distributed-executor-backend", "ray"),
        ("tool-call-parser", "module:Parser"),
        ("speculative-config", {"method": "ngram", "prompt_lookup_max": {"model": "x"}}),
        ("speculative-config", {"method": "ngram", "model": 1}),
        ("speculative-config", {"method": "eagle3", "model": "acme/draft"}),
        ("speculative-config", {"method": "eagle3", "model": "{artifact:draft}/../x"}),
        ("speculative-config", {"method": "custom_class", "model": "{artifact:draft}"}),
        ("speculative-config", {"model": "{artifact:draft}"}),
        ("speculative-config", {"method": "mtp", "revision": "1"}),
    ],
)
def test_a_value_of_another_form_needs_consent(name, value):
    assert needs_consent(profile_with({name: value})) == [f"--{name}"]


def test_a_variable_of_another_form_needs_consent():
    env = dict.fromkeys(TUNING, "1\n$(id)") | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    assert needs_consent(profile_with(env=env)) == list(env)


def test_usual_settings_need_no_consent():
    flags = {
        "enforce-eager": True,
        "enable-prefix-caching": False,
        "no-async-scheduling": True,
        "max-model-len": -1,
        "max-num-batched-tokens": "8k",
        "gpu-memory-utilization": 0.95,
        "kv-cache-dtype": "fp8_e4m3",
        "tool-call-parser": "granite-20b-fc",
        "speculative-config": {"method": "ngram", "num_speculative_tokens": 3},
    }
    assert not needs_consent(profile_with(flags, TUNING))
