import random

import pytest

from pipeline.checkpoint.config import Config
from pipeline.errors import BadInput
from pipeline.plan import Setup, plan, plan_for
from pipeline.runtime.hardware import GIB, device_named

WIDE = {"hidden_size": 8192, "intermediate_size": 29568, "num_attention_heads": 64}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}


def by_scheme(*args, **options):
    return {one.scheme: one for one in plan(*args, **options).candidates}


def test_sizes_and_ceilings_of_a_7b(seven_b):
    found = by_scheme(seven_b(), "RTX 4090")
    sizes = [round(found[name].weights_bytes / GIB, 1) for name in ("bf16", "fp8", "gptq")]
    assert sizes == [14.2, 8.1, 5.2]
    assert found["bf16"].decode_ceiling_tokens_per_s == pytest.approx(71, rel=0.02)
    assert found["fp8"].prefill_floor_ms < found["gptq"].prefill_floor_ms


def test_machete_is_no_failure_of_marlin(seven_b):
    awq = by_scheme(seven_b(), "H100")["awq"]
    assert (awq.kernel, awq.marlin_compatible) == ("MacheteLinearKernel", True)


@pytest.mark.parametrize(("tp", "group"), [(1, 128), (2, 64), (4, 32), (8, -1)])
def test_the_largest_group_that_fits(tp, group, seven_b):
    gptq = by_scheme(seven_b(**WIDE), "A100", tp=tp)["gptq"]
    assert (gptq.runs, gptq.group_size) == (True, group)


def in_groups_of(size, model, format="compressed-tensors"):
    setup = Setup(device_named("H100"), "0.26.0", group_size=size)
    planned = plan_for(Config.read(model / "config.json"), setup, format=format)
    return {one.scheme: one for one in planned.candidates}


def test_a_chosen_group_size_changes_only_the_grouped_schemes(seven_b):
    usual, small = in_groups_of(None, seven_b()), in_groups_of(32, seven_b())
    assert {name for name in usual if usual[name] != small[name]} == {
        "awq",
        "gptq",
        "gptq8",
        "autoround",
    }
    assert small["awq"].group_size == 32 and small["awq"].weights_bytes > usual["awq"].weights_bytes
    assert small["awq"].kernel != usual["awq"].kernel == "MacheteLinearKernel"


@pytest.mark.parametrize("format", ["compressed-tensors", "native"])
@pytest.mark.parametrize("family", ["qwen2", "novel"])
def test_a_chosen_group_size_is_kept_or_refused(family, format, seven_b):
    model = seven_b(model_type=family, intermediate_size=64 * 297)
    refused, kept = (in_groups_of(size, model, format)["gptq"] for size in (128, 32))
    assert refused.runs is False and "group size 128 does not divide" in refused.reason
    assert kept.runs is not False and kept.group_size == 32


def test_misaligned_gptq_is_refused(seven_b):
    (own,) = plan(seven_b(**WIDE, quantization_config=GPTQ), "H100", tp=2).candidates
    assert own.runs is False and "a rank gets 14784" in own.reason and "Use 64" in own.reason


def test_what_does_not_fit_or_cannot_be_sized(seven_b):
    assert by_scheme(seven_b(), "T4")["bf16"].runs is False
    unknown = by_scheme(seven_b(model_type="novel"), "T4")["awq"]
    assert unknown.runs is None and unknown.weights_bytes is None and "unknown" in unknown.reason
    with pytest.raises(BadInput, match="Unknown GPU 'A11'"):
        plan(seven_b(), "A11")


def test_seeded_shapes_keep_the_invariants(seven_b):
    dice = random.Random(0)
    for _ in range(30):
        tp, width = dice.choice([1, 2, 4]), 32 * dice.randint(8, 900)
        model = seven_b(intermediate_size=width, num_hidden_layers=dice.randint(1, 40))
        small, large = (by_scheme(model, f"sm=8.6,memory={gib}", tp=tp) for gib in (24, 80))
        assert (
            large["gptq"].weights_bytes < large["int8"].weights_bytes < large["bf16"].weights_bytes
        )
        assert large["gptq"].group_size == -1 or width // tp % large["gptq"].group_size == 0
        assert small["bf16"].kv_tokens < large["bf16"].kv_tokens < large["int8"].kv_tokens


def test_the_command(seven_b, tuneship):
    first = tuneship("plan", seven_b(), "--gpu", "a10", "--json").json["candidates"][0]
    promised = {"scheme", "runs", "group_size", "kernel", "marlin_compatible", "weights_bytes"}
    assert promised | {"kv_tokens", "reason"} <= set(first)
