"""Serves each layout in real vLLM, and compares its logprobs and answers with the model's own.

python -m benchmarks.checkpoint_layouts MODEL ROWS [awq:native fp8:compressed-tensors:kv ...]
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.folder import Checkpoint
from pipeline.data.reading import read_examples
from pipeline.engines.launch import MODEL, LaunchSpec
from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.engines.server import server_log, start_servers
from pipeline.errors import TuneshipError
from pipeline.evaluate.general_text import build_corpus
from pipeline.evaluate.served_drift import measure_served, record_reference
from pipeline.plan import Setup, plan_for
from pipeline.quantize import Job, quantize_into
from pipeline.quantize.export import restore_layers
from pipeline.recipe import Calibration, Quality
from pipeline.runtime.hardware import GIB, this_machine

# After the format: "kv" adds KV scales, and "mixed" keeps two layers in 16 bits, as a repair does.
LAYOUTS = (
    *("awq:native", "gptq:native:mixed", "gptq8:native", "fp8:native", "fp8-static:native:kv"),
    *("int8:compressed-tensors", "awq:compressed-tensors:mixed"),
)


def prove(given: argparse.Namespace, scratch: Path) -> None:
    machine, source, quality = this_machine(), Checkpoint(given.model), Quality()
    quality = quality.model_copy(update={"generation_tokens": 128})
    settings, engine = Calibration(samples=16, length=512), DEFAULT_ENGINE.find(None, machine)
    corpus = build_corpus(given.model, read_examples(given.rows), [], settings, quality)
    reference = record_reference(given.model, corpus, quality, Compute())
    flags = {"enforce-eager": True}
    flags |= {} if machine.device.is_cpu else engine.sharing_flags(0, GIB, machine.device)

    def serve(name: str, folder: Path, planned: list[str]) -> None:
        launch = LaunchSpec(
            engine.name, "model", {MODEL: folder}, flags, {"VLLM_CPU_KVCACHE_SPACE": "1"}
        )
        try:
            with start_servers([(engine, launch, server_log("layouts"))]) as (server,):
                kernels = server.startup.kernels
                drift = measure_served(server.endpoint, reference)
            print(f"{name}: on {kernels}, planned {planned}; {drift}", flush=True)
        except TuneshipError as error:
            print(f"{name}: {error}", flush=True)

    with ThreadPoolExecutor(1 if machine.device.is_cpu else 4) as pool:
        for at, name in enumerate(given.layouts or LAYOUTS):
            scheme, format, *extras = name.split(":")
            setup, folder = Setup(machine.device, engine.release), scratch / str(at)
            plan = plan_for(source.config, setup, [scheme], format).candidates[0]
            job = Job(
                scheme=scheme, format=format, group_size=plan.group_size, kv_scales="kv" in extras
            )
            quantize_into(given.model, job, corpus.calibration, folder, Compute())
            if "mixed" in extras:
                (mixed := scratch / f"{at}-mixed").mkdir()
                restore_layers(source, Checkpoint(folder), [0, 1], mixed)
                folder = mixed
            pool.submit(serve, name, folder, plan.kernels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("rows", type=Path)
    parser.add_argument("layouts", nargs="*")
    with tempfile.TemporaryDirectory() as name:
        prove(parser.parse_args(), Path(name))
