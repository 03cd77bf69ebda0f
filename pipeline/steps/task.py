"""Choosing the rows and the scorer that judge accuracy."""

from pipeline.data.corpus import Corpus
from pipeline.evaluate.accuracy_rules import MAYBE_TRAINED_ON, NOT_SCORED
from pipeline.evaluate.task import Task, task_for
from pipeline.steps.run import Run


def _warn_if_trained_on(run: Run, corpus: Corpus) -> None:
    recipe = run.recipe
    if not recipe.evaluation.data:
        message = "The scored rows are held out from data, which may be the training file."
    elif corpus.overlap:
        message = (
            f"{corpus.overlap:,} of the {len(corpus.held_out):,} rows from evaluation.data have a "
            "prompt that is also in data."
        )
    else:
        return
    run.note([MAYBE_TRAINED_ON.found(message)])


def task_of(
    run: Run, corpus: Corpus, context: int, variant: str = "", is_own_file: bool = False
) -> Task | None:
    """None where the held-out rows are no requests. `context` is the served context's length."""
    evaluation, cpu = run.recipe.evaluation, run.target.device.is_cpu
    rows = corpus.held_out if corpus.from_user else []
    task = task_for(rows, evaluation, context=context, cpu=cpu)
    if task and task.scorer_name:
        if not is_own_file:
            _warn_if_trained_on(run, corpus)
    elif corpus.from_user and evaluation.scorer != "none":
        cause = "have no answers" if task else "are plain text, or the model has no chat template"
        run.note([NOT_SCORED.found(f"The held-out rows {cause}.")], variant)
    return task


def choose_task(run: Run, corpus: Corpus, context: int) -> Task | None:
    """The model's own task. A base that is only there to carry variants has none."""
    if run.recipe.has_bare_base:
        return None
    if (task := task_of(run, corpus, context)) and task.scorer_name:
        run.record(scoring=task.description)
    return task
