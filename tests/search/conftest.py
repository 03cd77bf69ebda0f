"""A race for a 7B on a GPU. No server is started."""

import json

import pytest

from benchmarks.shape import SEVEN_B
from pipeline.bench.requests import Request
from pipeline.checkpoint.folder import Checkpoint
from pipeline.engines.vllm.engine import Vllm
from pipeline.plan import Setup, plan_for
from pipeline.recipe import load_recipe
from pipeline.runtime.hardware import GIB, Machine, device_named
from pipeline.search import Candidate, SearchContext

LAYOUTS = {
    "bf16": None,
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
}
DRIFT = {"bf16": 0, "fp8": 0.01, "awq": 0.05}


@pytest.fixture
def context(tmp_path):
    def make(gpu="H200", tokens=1024, names=LAYOUTS, **keys):
        recipe = load_recipe({"name": "bot", "base": "acme/base", **keys})
        device, candidates = device_named(gpu), {}
        for name in names:
            layout = LAYOUTS[name]
            (folder := tmp_path / name).mkdir(exist_ok=True)
            config = SEVEN_B | ({"quantization_config": layout} if layout else {})
            (folder / "config.json").write_text(json.dumps(config))
            cap = recipe.target.max_memory_gib
            setup = Setup(device, "0.26.0", recipe.target.count, max_bytes=cap and int(cap * GIB))
            planned = plan_for(Checkpoint(folder).config, setup, ["bf16"]).candidates[0]
            candidates[name] = Candidate(name, folder, name, planned, DRIFT[name])
        engine = Vllm(command=("vllm",), version="0.26.0", origin="installed")
        machine = Machine(device=device, count=recipe.target.count)
        requests = [Request(prompt=[5] * tokens, output_tokens=128)]
        return SearchContext(recipe, engine, machine, candidates, requests, None, None, tmp_path)

    return make
