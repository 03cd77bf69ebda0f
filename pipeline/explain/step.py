"""From a command, a card and a log to findings."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.layout import Layout, read_layout
from pipeline.checkpoint.source import fetch_model
from pipeline.engines.vllm.explain import rules
from pipeline.engines.vllm.explain.capacity import Server, judge_capacity
from pipeline.engines.vllm.explain.command_line import Launch, read_launch, split_command
from pipeline.engines.vllm.explain.log import judge_log, logged_version
from pipeline.engines.vllm.explain.model import judge_context, judge_quantization
from pipeline.engines.vllm.explain.settings import judge_settings
from pipeline.engines.vllm.logs import read_startup
from pipeline.engines.vllm.versions import target_version
from pipeline.errors import BadInput, TuneshipError
from pipeline.findings import Finding
from pipeline.plan import Setup
from pipeline.runtime.hardware import Device, device_named, this_machine

ORDER = ("error", "warning", "info")


def _card(gpu: str | None, count: int | None, launch: Launch) -> tuple[Device | None, int]:
    """With no count given, the machine is taken to have the GPUs that the command asks for."""
    visible = len(list(filter(None, launch.env.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    asked = launch.ranks("tensor") * launch.ranks("data") * launch.ranks("pipeline")
    if gpu:
        return device_named(gpu), count or visible or asked
    if (machine := this_machine()).device.is_cpu:
        return None, count or visible or asked
    return machine.device, count or visible or machine.count


def _model(name: str | None) -> tuple[Config, Layout | None]:
    if not name:
        raise BadInput("The command names no model.")
    config = Checkpoint(fetch_model(name, weights=False).folder).config
    return config, read_layout(config)


def explain(
    launch: Sequence[str] | str,
    *,
    gpu: str | None = None,
    count: int | None = None,
    log: Path | str | None = None,
    vllm: str | None = None,
    model: str | None = None,
    input_tokens: int = 1024,
    output_tokens: int = 128,
) -> list[Finding]:
    """Errors come first. The command is read, never run."""
    if log and not Path(log).is_file():
        raise BadInput(f"There is no file {log}.")
    text = Path(log).read_text(encoding="utf-8", errors="replace") if log else ""
    command, seen = split_command(launch), read_startup(text)
    read = read_launch(command, target_version(vllm or logged_version(text) or command.vllm))
    device, count = _card(gpu, count, read)
    found, ceiling = [*read.findings, *judge_settings(read, device, count)], None
    try:
        config, layout = _model(model or read.model)
    except TuneshipError as error:
        if model:
            raise
        found.append(rules.NOT_SIZED.found(f"Only the flags were judged. {error}"))
    else:
        found += judge_quantization(read, layout)
        found += judge_context(read, config, input_tokens + output_tokens)
        if device:
            setup = Setup(device, read.vllm, read.ranks("tensor"), input_tokens, output_tokens)
            server = Server(read, config, layout, setup, seen)
            found += judge_capacity(server)
            ceiling = server.decode_ceiling()
        else:
            found.append(rules.NOT_SIZED.found("This machine has no GPU, and none was named."))
    found += judge_log(text, seen, ceiling)
    return sorted(found, key=lambda finding: ORDER.index(finding.severity))
