"""The Evaluator protocol: scores from a running server, cached apart from its speed."""

from typing import Protocol, TypeVar

from pydantic import BaseModel

from pipeline.engines.client import Endpoint

Scores_co = TypeVar("Scores_co", bound=BaseModel, covariant=True)


class Evaluator(Protocol[Scores_co]):
    """A race runs each evaluator once for each launch, however often that launch is started."""

    @property
    def name(self) -> str:
        """Its folder in the store."""

    @property
    def result_type(self) -> type[Scores_co]: ...

    def cache_key(self) -> object:
        """All that the scores depend on, apart from the launch."""

    def evaluate(self, endpoint: Endpoint) -> Scores_co: ...
