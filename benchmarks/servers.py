"""Servers that start together and share the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml

from pipeline.bench.measure import streams_for
from pipeline.bench.requests import Request
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.shape import shape_of
from pipeline.engines.launch import LaunchSpec
from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.engines.server import Server, server_log, start_servers
from pipeline.recipe import Workload
from pipeline.runtime.device_lock import exclusive_use
from pipeline.runtime.hardware import this_machine
from pipeline.search.sharing import ample_pool

Setup = tuple[Path, Sequence[str]]  # a model's folder, and its flags as name=value


@contextmanager
def started(
    setups: Sequence[Setup],
    workload: Workload,
    requests: Sequence[Request],
    keep_going: bool = False,
) -> Iterator[list[Server]]:
    machine = this_machine()
    engine, device = DEFAULT_ENGINE.find(None, machine), machine.device

    def launch(folder: Path, settings: Sequence[str]) -> LaunchSpec:
        flags = {name: yaml.safe_load(value) for name, value in (s.split("=", 1) for s in settings)}
        model = Checkpoint(folder)
        if not device.is_cpu and (shape := shape_of(model.config, 1)):
            streams = streams_for(workload, False)
            context = engine.context_length(model.config, flags, None)
            pool = ample_pool(shape, workload, streams, requests, context, device, flags)
            flags = engine.sharing_flags(model.weights_bytes, pool, device) | flags
        return engine.standalone_launch(folder, device, flags)

    launches = [(engine, launch(*setup), server_log("benchmark")) for setup in setups]
    with exclusive_use(device), start_servers(launches, keep_going=keep_going) as servers:
        yield servers
