"""Servers that start together and share the device."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from pipeline.bench.measure import streams_for
from pipeline.bench.requests import Request, lengths_of
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.rope import context_length
from pipeline.checkpoint.shape import shape_of
from pipeline.engines.server import Launch, Server
from pipeline.engines.vllm.find import find_engine
from pipeline.manifest.serve import START_SECONDS
from pipeline.recipe import Workload
from pipeline.runtime.device_lock import sole_use
from pipeline.runtime.hardware import this_machine
from pipeline.search.sharing import ample_pool, sharing_flags
from pipeline.search.single_server import server_log

Setup = tuple[Path, Sequence[str]]  # a model's folder, and its flags as name=value


@contextmanager
def started(
    setups: Sequence[Setup], workload: Workload, requests: Sequence[Request]
) -> Iterator[list[Server]]:
    machine = this_machine()
    engine, device = find_engine(None, machine), machine.device

    def launch(folder: Path, settings: Sequence[str]) -> Launch:
        flags = {name: yaml.safe_load(value) for name, value in (s.split("=", 1) for s in settings)}
        model = Checkpoint(folder)
        if not device.is_cpu and (shape := shape_of(model.config, 1)):
            streams = streams_for(workload, False)
            context = context_length(model.config, engine.release)
            pool = ample_pool(shape, workload, streams, lengths_of(requests), context)
            flags = sharing_flags(model.weights_bytes, pool, device) | flags
        return Launch(folder, "model", flags)

    with sole_use(), ExitStack() as stack:
        servers = [
            stack.enter_context(Server(engine, launch(*setup), server_log("benchmark")))
            for setup in setups
        ]
        for server in servers:
            stack.callback(server.process.release)
        for server in servers:
            server.wait_ready(START_SECONDS)
        yield servers
