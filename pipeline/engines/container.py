"""Engine commands that start a container, which inherits none of the host's variables."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath

LIKE_DOCKER = {"docker", "podman", "nerdctl"}
OTHER_RUNTIMES = {"apptainer", "singularity", "enroot"}


def is_container(command: Sequence[str]) -> bool:
    return any(PurePath(word).name in LIKE_DOCKER | OTHER_RUNTIMES for word in command)


def _options_start(command: Sequence[str]) -> int | None:
    """Where the options of `docker run` or `docker exec` begin."""
    seen = False
    for place, word in enumerate(command):
        if seen and word in ("run", "exec"):
            return place + 1
        seen = seen or PurePath(word).name in LIKE_DOCKER
    return None


def takes_variables(command: Sequence[str]) -> bool:
    return _options_start(command) is not None


def with_variables(command: Sequence[str], names: Iterable[str]) -> list[str]:
    """The command with `-e NAME` for each variable. No value is written, as `ps` would show it."""
    if (start := _options_start(command)) is None:
        return list(command)
    options = [word for name in sorted(names) for word in ("-e", name)]
    return [*command[:start], *options, *command[start:]]


def chosen_gpus(command: Sequence[str]) -> str | None:
    """The option by which the container takes only some of the host's GPUs, if it has one."""
    found = re.search(r"--gpus[ =]\S*device=\S+|nvidia\.com/gpu=(?!all)\S+", " ".join(command))
    return found[0] if found else None
