import pytest

from pipeline.errors import BadInput
from pipeline.explain import explain

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}


@pytest.fixture
def said(seven_b):
    def run(flags="", gpu="RTX 4090", quantization=None, before="vllm serve", **options):
        model = seven_b(quantization_config=quantization)
        return {one.rule: one for one in explain(f"{before} {model} {flags}", gpu=gpu, **options)}

    return run


def faults(findings):
    return {rule for rule, finding in findings.items() if finding.severity != "info"}


def test_a_sound_launch_has_no_fault(said):
    found = said(quantization=AWQ)
    assert not faults(found) and found["kernel"].values["kernel"] == "MarlinLinearKernel"


def test_long_prompts_on_an_a10_are_compute_bound(said):
    prefill = said(gpu="A10", input_tokens=4096)["prefill-floor"]
    assert prefill.values["floor_ms"] == pytest.approx(450, rel=0.05)
    assert "INT8 W8A8" in prefill.message


def test_sixteen_bits_on_a_t4(said):
    found = said("--dtype bfloat16 --kv-cache-dtype fp8", gpu="T4")
    assert faults(found) == {"does-not-fit", "unsupported-on-gpu"} and "card-limits" in found
    assert "23 tokens/s" in found["decode-ceiling"].message


def test_slow_awq_on_a_4090(said):
    found = said("--enforce-eager --cpu-offload-gb 2", quantization=AWQ | {"group_size": 256})
    assert faults(found) == {"no-cuda-graphs", "cpu-offload", "slow-kernel"}


def test_tensor_parallel_with_memory_to_spare(said):
    found = said("-tp 2 --gpu-memory-utilization 0.65")
    assert faults(found) == {"low-utilization"} and {"try-replicas", "warm-up"} <= set(found)


def test_a_second_card_that_is_idle(said):
    found = said(gpu="3090", count=2, quantization=AWQ)
    assert faults(found) == {"idle-gpu"} and "weights take 5.2 GiB" in found["memory"].message


@pytest.mark.parametrize("vllm", ["0.26", "0.35"])
@pytest.mark.parametrize(
    ("rule", "flags"),
    [
        ("no-effect", ["--enable-chunked-prefill", "--enable_prefix_caching", "-q awq_marlin"]),
        ("removed-flag", ["--swap-space 8", "--preemption-mode swap", "--use-v2-block-manager"]),
        ("invalid-value", ["--block-size 8", "--kv-cache-dtype fp16", "--enforce-eager false"]),
        ("unknown-flag", ["--use-flash-attn", "--log-stats", "--max-overhead 1"]),
        ("unknown-flag", ["--scheduler-policy fcfs", "--max_parallel_requests=4"]),
        ("unknown-flag", ["--max_batch_size 8", "--enable-continuous-batching"]),
        ("flag-prefix", ["--api-server 2", "--num-gpu-blocks 100"]),
        ("measure-it", ["--kv-cache-dtype fp8", "--max-num-seqs 64", "--block-size 32"]),
        ("measure-it", ["--max-num-batched-tokens 8k", "--no-enable-prefix-caching"]),
        ("measure-it", ["--speculative-config.method ngram"]),
        ("context-frees-nothing", ["--max-model-len 4096"]),
        ("context-out-of-range", ["--max-model-len 128k"]),
        ("quantization-flag", ["--quantization gptq"]),
        ("no-cuda-graphs", ["-O0"]),
        ("unmerged-adapter", ["--enable-lora --lora-modules a=b c=d"]),
        ("unsupported-on-gpu", ["--tensor-parallel-size 3"]),
        ("config-misread", ["--config=flags.yaml"]),
    ],
)
def test_flag(rule, flags, vllm, said):
    for flag in flags:
        assert rule in said(flag, quantization=AWQ, vllm=vllm), flag


@pytest.mark.parametrize(
    "before",
    [
        "VLLM_BATCH_INVARIANT=1 nohup python3 -m vllm.entrypoints.openai.api_server --model",
        "docker run --name vllm -e VLLM_BATCH_INVARIANT=1 \\\n vllm/vllm-openai:v0.35.0 --model",
    ],
)
def test_other_ways_to_launch(before, said):
    assert faults(said(before=before, quantization=AWQ)) == {"slow-setting"}


@pytest.mark.parametrize(("vllm", "rule"), [("0.26", "config-misread"), ("0.35", "measure-it")])
def test_false_in_a_config_file(vllm, rule, said, tmp_path):
    (config := tmp_path / "flags.yaml").write_text("enable-prefix-caching: false\n")
    assert rule in said(f"--config {config}", vllm=vllm)


def test_the_log_outranks_the_prediction(said, tmp_path):
    idle = "Avg generation throughput: 9.1 tokens/s, Running: 1 reqs, GPU KV cache usage: 99.5%\n"
    (log := tmp_path / "server.log").write_text(
        "Using ExllamaLinearKernel for AutoAWQMarlinLinearMethod\n"
        "GPU KV cache size: 123,456 tokens\nApplication startup complete.\n" + idle * 2
    )
    found = said(quantization=AWQ, log=log)
    assert faults(found) == {"slow-kernel", "no-cuda-graphs", "kv-cache-short", "far-below-ceiling"}
    assert found["memory"].values["kv_tokens"] == 123456


def test_the_command_judges_flags_without_a_model_and_keeps_secrets(tuneship):
    launch = ["vllm", "serve", "/gone/model", "--api-key", "hunter2", "--api-keys=hunter2"]
    done = tuneship("explain", "--gpu", "T4", "--json", "--", *launch, code=1)
    assert {"unknown-flag", "not-sized"} <= {one["rule"] for one in done.json["findings"]}
    assert "hunter2" not in done.stdout + done.stderr


def test_another_program_is_refused():
    with pytest.raises(BadInput, match="Found no `vllm serve`"):
        explain("ollama run qwen")


@pytest.mark.parametrize(
    ("quantization", "share", "logged"),
    [(None, 0.144, 85_248), (FP8, 0.144, 201_920), (AWQ, 0.721, 1_764_624)],
)
def test_kv_tokens_are_those_that_an_h200_logged(quantization, share, logged, said):
    found = said(f"--gpu-memory-utilization {share}", "H200", quantization, vllm="0.26.0")
    assert found["memory"].values["kv_tokens"] == pytest.approx(logged, rel=0.02)
