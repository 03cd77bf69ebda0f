"""A launch's quality, which is evaluated once and cached apart from its speed."""

from typing import TypeVar

from pydantic import BaseModel

from pipeline.engines.client import Endpoint
from pipeline.evaluate.evaluator import Evaluator
from pipeline.runtime.code_digest import code_digest
from pipeline.runtime.files import digest_of
from pipeline.search.context import SearchContext
from pipeline.search.launches import launch_key
from pipeline.search.results import Trial

Scores = TypeVar("Scores", bound=BaseModel)


def evaluated(
    context: SearchContext, trial: Trial, evaluator: Evaluator[Scores], endpoint: Endpoint
) -> Scores:
    code = code_digest(type(evaluator), type(context.engine))
    key = [launch_key(context, trial), evaluator.cache_key(), code]
    name = digest_of([evaluator.name, key])
    stale = context.fresh and name not in context.refreshed
    stored = context.store.build(
        evaluator.name, key, evaluator.result_type, lambda _: evaluator.evaluate(endpoint), stale
    )
    context.refreshed.add(name)
    return stored.result
