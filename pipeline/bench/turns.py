"""Several servers, with one under load at a time."""

from collections.abc import Callable, Generator, Sequence
from itertools import count
from typing import TypeVar

from pipeline.engines.server import Server
from pipeline.errors import EnvironmentFailure

T = TypeVar("T")
Turns = Generator[None, None, T]  # yields between probes


def finish(turns: Turns[T]) -> T:
    while True:
        try:
            next(turns)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


def take_turns(
    servers: Sequence[Server],
    work: Sequence[Turns[T]],
    announce: Callable[[int, int], None] = lambda _at, _turn: None,
) -> list[T]:
    """The order reverses after each pass, so that a trend in the machine's speed favours none."""
    order, results, turns = list(range(len(work))), dict[int, T](), count()
    while order := [at for at in order if at not in results]:
        turn = next(turns)
        for at in order:
            announce(at, turn)
            try:
                next(work[at])
            except StopIteration as end:
                results[at] = end.value
            except EnvironmentFailure as error:
                raise servers[at].explain(error) from None
            if len(servers) > 1:
                servers[at].wait_idle()
        order.reverse()
    return [results[at] for at in range(len(work))]
