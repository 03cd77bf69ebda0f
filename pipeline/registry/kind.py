"""What each kind of registry provides."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.manifest import Release
from pipeline.record import Record


class NotPublished(BadInput):
    """The registry answers, and has no such model, version or alias."""


class Version(Record):
    label: str
    digest: str  # of its manifest
    aliases: list[str] = []


class Registry(ABC):
    """The versions of one model. A reference to one is `address@label`."""

    address: str
    failures: tuple[type[Exception], ...] = (OSError,)

    @abstractmethod
    def check(self) -> None:
        """Raise unless a release could be added now."""

    @abstractmethod
    def versions(self) -> list[Version]:
        """Oldest first."""

    @abstractmethod
    def add(self, release: Release) -> str:
        """Upload what is missing, and only then make the version appear. Returns its label."""

    @abstractmethod
    def download(self, label: str, path: str, to: Path) -> None:
        """One file, by its path in the release."""

    @abstractmethod
    def point(self, alias: str, label: str) -> None: ...

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except self.failures as error:
            cause = " ".join(str(error).split())[:400] or type(error).__name__
            without_logins = re.sub(r"//[^/\s]*@", "//", cause)
            raise EnvironmentFailure(f"{self.address}: {without_logins}") from None


def needs_extra(extra: str) -> EnvironmentFailure:
    return EnvironmentFailure(
        f"{extra}:// needs its client. Install tuneship with the extra [{extra}]."
    )
