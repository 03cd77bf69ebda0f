"""Writes the table of `vllm serve` flags for the vLLM that this Python has, from its own parser.

    /path/to/vllm/bin/python scripts/flag_table.py pipeline/engines/vllm/flag_tables

No GPU is needed. A line holds a flag's names, the most values that it takes, and its choices.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import get_args

import vllm
import vllm.platforms
from vllm.platforms.interface import UnspecifiedPlatform

# The parser builds default configs, which ask for a device's type.
vllm.platforms.current_platform = type(
    "Anywhere", (UnspecifiedPlatform,), {"device_type": "cuda"}
)()

from vllm.config.cache import CacheDType  # noqa: E402
from vllm.entrypoints.cli.serve import ServeSubcommand  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402


def row(action: argparse.Action, names: list[str]) -> dict[str, object]:
    values = "none" if action.nargs == 0 else "many" if action.nargs in ("+", "*") else "one"
    # Newer releases check this flag's value after parsing.
    known = get_args(CacheDType) if action.dest == "kv_cache_dtype" else action.choices
    choices = sorted(str(choice) for choice in known or () if choice is not None)
    return {"names": names, "values": values} | ({"choices": choices} if choices else {})


def main(folder: Path) -> None:
    parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    spellings: dict[argparse.Action, list[str]] = {}
    for name, action in parser._option_string_actions.items():  # those hidden from --help too
        spellings.setdefault(action, []).append(name)
    rows = [json.dumps(row(action, names)) for action, names in spellings.items()]
    release = ".".join(vllm.__version__.split(".")[:2])
    (folder / f"{release}.json").write_text("[\n" + ",\n".join(rows) + "\n]\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
