"""Prints a constraints file that pins each dependency in pyproject.toml to its lower bound.

A resolver that only prefers old versions moves past a bound that can't be installed, and says
nothing. With these pins it fails. torch keeps its usual pin, as another build takes gigabytes.
"""

import re
import tomllib
from pathlib import Path


def main() -> None:
    project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    groups = [project["project"]["dependencies"], *(extras[e] for e in extras if e != "dev")]
    for requirement in (one for group in groups for one in group):
        if not (bounded := re.match(r"([\w.-]+)>=([\w.]+)", requirement)):
            raise SystemExit(f"pyproject.toml gives no lower bound for {requirement}.")
        if bounded[1] != "torch":
            print(f"{bounded[1]}=={bounded[2]}")


if __name__ == "__main__":
    main()
