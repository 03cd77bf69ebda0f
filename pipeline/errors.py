"""Expected failures. Each kind has its exit code, and none shows a traceback."""


class TuneshipError(Exception):
    exit_code = 4


class Rejected(TuneshipError):
    """A check or a gate said no."""

    exit_code = 1


class BadInput(TuneshipError):
    """A file or an argument can't be used as it is."""

    exit_code = 2


class Inconclusive(TuneshipError):
    """The evidence decides neither way."""

    exit_code = 3


class EnvironmentFailure(TuneshipError):
    """The engine, the disk or the network failed."""

    exit_code = 4
