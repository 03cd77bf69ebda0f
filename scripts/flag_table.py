"""Writes the table of `vllm serve` flags for the vLLM that this Python has, from its own parser.

    /path/to/vllm/bin/python scripts/flag_table.py pipeline/engine/flag_tables

No GPU is needed. A line holds a flag's names, the most values that it takes, and its choices.
"""

import argparse
import json
import sys
from pathlib import Path

import vllm
import vllm.platforms
from vllm.platforms.interface import UnspecifiedPlatform

# The parser builds default configs, which ask for a device's type.
vllm.platforms.current_platform = type(
    "Anywhere", (UnspecifiedPlatform,), {"device_type": "cuda"}
)()

from vllm.entrypoints.cli.serve import ServeSubcommand  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402


def row(action: argparse.Action) -> dict[str, object]:
    values = "none" if action.nargs == 0 else "many" if action.nargs in ("+", "*") else "one"
    choices = sorted(str(choice) for choice in action.choices or () if choice is not None)
    return {"names": action.option_strings, "values": values} | (
        {"choices": choices} if choices else {}
    )


def main(folder: Path) -> None:
    parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    rows = [json.dumps(row(action)) for action in parser._actions if action.option_strings]
    release = ".".join(vllm.__version__.split(".")[:2])
    (folder / f"{release}.json").write_text("[\n" + ",\n".join(rows) + "\n]\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
