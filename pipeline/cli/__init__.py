"""Arguments in, tables out. Commands import their steps late, so that --help answers at once."""

import os
import signal

import typer

from pipeline.cli import (
    bench,
    diff,
    draft,
    eval,
    explain,
    flow,
    gate,
    plan,
    registries,
    render,
    serve,
    show,
    size,
    steps,
)
from pipeline.cli.frame import command

app = typer.Typer(
    name="tuneship",
    help="From a LoRA fine-tune to a published, benchmarked vLLM deployment.",
    epilog=(
        "Exit codes: 0 success, 1 a check or gate said no, 2 bad input, 3 inconclusive, 4 the "
        "environment failed."
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _module in (
    flow,
    steps,
    plan,
    draft,
    serve,
    render,
    size,
    bench,
    eval,
    explain,
    gate,
    registries,
    show,
    diff,
):
    for _function in _module.COMMANDS:
        app.command(_function.__name__.rstrip("_"))(command(_function))


def _print_version(asked: bool) -> None:
    if asked:
        from pipeline.record import VERSION

        print(f"tuneship {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, help="Show the version."
    ),
) -> None:
    pass


def main() -> None:
    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_PROGRESS_BARS", "TQDM_DISABLE"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("LLM_COMPRESSOR_LOG_LEVEL", "ERROR")
    os.environ.setdefault("AR_LOG_LEVEL", "ERROR")  # AutoRound's
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    app(prog_name="tuneship")
