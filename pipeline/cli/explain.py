"""The `explain` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pipeline.cli.frame import Reply
from pipeline.cli.steps import Vllm


def explain(
    launch: Annotated[list[str], Argument(help="After --, the command: vllm serve MODEL ...")],
    gpu: Annotated[str | None, Option(help="The card's name. Default: this machine's.")] = None,
    count: Annotated[int | None, Option(min=1, help="How many of them the machine has.")] = None,
    log: Annotated[Path | None, Option(help="The server's log.")] = None,
    vllm: Vllm = None,
    model: Annotated[
        str | None, Option(help="Where to read config.json, if not where the command says.")
    ] = None,
    input_tokens: Annotated[int, Option(min=1, help="A request's prompt length.")] = 1024,
    output_tokens: Annotated[int, Option(min=1, help="A request's answer length.")] = 128,
) -> Reply:
    """Say why a vLLM launch is slow or wrong, and what to change."""
    from pipeline.cli import tables
    from pipeline.explain import explain
    from pipeline.findings import errors_in

    found = explain(
        launch,
        gpu=gpu,
        count=count,
        log=log,
        vllm=vllm,
        model=model,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
    )
    return Reply({"findings": found}, lambda: tables.findings(found), int(bool(errors_in(found))))


COMMANDS = [explain]
