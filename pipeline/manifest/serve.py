"""Launching exactly what was measured."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pipeline import progress
from pipeline.bench.measure import streams_for, warm_up
from pipeline.bench.requests import stand_ins
from pipeline.checkpoint.folder import Checkpoint
from pipeline.engine.find import Engine, find_engine
from pipeline.engine.flags import arguments
from pipeline.engine.server import Launch, Server
from pipeline.errors import BadInput
from pipeline.findings import some
from pipeline.hardware import Machine, this_machine
from pipeline.manifest.files import Release
from pipeline.manifest.schema import Profile

# Whatever is not known to be inert needs consent: vLLM takes prefixes of flags, and many of its
# flags and variables name a class, a plugin or a file to load.
INERT_FLAGS = {
    *("max-model-len", "max-num-seqs", "max-num-batched-tokens", "gpu-memory-utilization", "dtype"),
    *("kv-cache-dtype", "kv-cache-memory-bytes", "block-size", "enforce-eager", "seed"),
    *("tensor-parallel-size", "data-parallel-size", "pipeline-parallel-size", "linear-backend"),
    *("moe-backend", "attention-backend", "enable-prefix-caching", "enable-chunked-prefill"),
    *("enable-auto-tool-choice", "tool-call-parser", "reasoning-parser", "max-logprobs"),
    *("enable-expert-parallel", "async-scheduling", "performance-mode", "stream-interval"),
    "max-cudagraph-capture-size",
}
NGRAM_KEYS = {"method", "num_speculative_tokens", "prompt_lookup_max", "prompt_lookup_min"}
INERT_ENV = re.compile(
    r"VLLM_(CPU_(KVCACHE_SPACE|OMP_THREADS_BIND|INT4_W4A8)|DISABLED_KERNELS|USE_(DEEP_GEMM|FLASHINFER_SAMPLER))"
)
START_SECONDS = 1800


def needs_consent(profile: Profile) -> list[str]:
    def inert(name: str, value: object) -> bool:
        if name == "speculative-config" and isinstance(value, dict):
            return value.get("method") == "ngram" and value.keys() <= NGRAM_KEYS
        return name.removeprefix("no-") in INERT_FLAGS and not isinstance(value, list | dict)

    flags = [f"--{name}" for name, value in profile.flag_values.items() if not inert(name, value)]
    return flags + [name for name in profile.env if not INERT_ENV.fullmatch(name)]


def require_consent(profile: Profile, trust: bool) -> None:
    if not trust and (risky := needs_consent(profile)):
        raise BadInput(
            f"The manifest sets {some(risky, 10)}, which may load code or files. If you trust its "
            "source, add --trust."
        )


def launch_of(release: Release, profile: Profile, trust: bool) -> Launch:
    """Verified, and shown to the user."""
    settings = [f"{name}={value}" for name, value in profile.env.items()]
    shown = shlex.join([*settings, *arguments(profile.flag_values)])
    progress.log.info("Profile %s sets: %s", profile.name, shown or "nothing; vLLM's defaults won")
    require_consent(profile, trust)
    with progress.stage("verify digests"):
        release.verify(profile.weights)
    return Launch(
        release.folder / profile.weights, release.manifest.name, profile.flag_values, profile.env
    )


def differences(profile: Profile, machine: Machine, engine: Engine) -> Iterator[str]:
    if (theirs := profile.machine.device.name) != machine.device.name:
        yield f"The figures were measured on the {theirs}, and this is the {machine.device.name}."
    if profile.vllm != engine.version:
        yield f"The figures were measured with vLLM {profile.vllm}, and this is {engine.version}."


@contextmanager
def serve(
    release: Release,
    log: Path,
    *,
    profile: str | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    engine: Sequence[str] | None = None,
    trust: bool = False,
) -> Iterator[Server]:
    """A server that is up and warm, for the length of the block."""
    machine = this_machine()
    chosen = release.manifest.profile(profile, machine.device.name)
    launch = launch_of(release, chosen, trust)
    found = find_engine(engine, machine)
    for difference in differences(chosen, machine, found):
        progress.log.warning("%s", difference)
    with Server(found, launch, log, host, port) as server:
        with progress.stage("start vLLM"):
            server.wait_ready(START_SECONDS)
        with progress.stage("warm up"):
            requests = stand_ins(chosen.lengths, Checkpoint(launch.model).config.get("vocab_size"))
            warm_up(server.endpoint, requests, streams_for(chosen.workload, machine.device.is_cpu))
        yield server
