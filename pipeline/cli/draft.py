"""The `draft` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pipeline.cli.column_option import Column, columns_from
from pipeline.cli.frame import Engine, RemoteCode, Reply, words

USEFUL_ACCEPTANCE_LENGTH = 1.5  # at 1.25, a draft slowed a busy server down


def draft(
    model: Annotated[str, Argument(help="The merged model: a folder or a hub id.")],
    data: Annotated[str, Option(help="Requests like those that the model will serve.")],
    out: Annotated[Path, Option(help="A new folder for the draft.")],
    budget_s: Annotated[float, Option(help="Seconds for the answers and the training.")] = 300,
    start_from: Annotated[
        str | None, Option(help="An earlier draft to go on training, as after a retrain.")
    ] = None,
    temperature: Annotated[
        float | None, Option(help="What your requests use. Default: the model's own.")
    ] = None,
    column: Column = None,
    engine: Engine = None,
    trust_remote_code: RemoteCode = False,
) -> Reply:
    """Train a draft model for speculative decoding on the model's own answers."""
    from pipeline.cli.tables import say
    from pipeline.draft import step

    result = step.draft(
        model,
        data,
        out,
        budget_s=budget_s,
        start_from=start_from,
        sampling=None if temperature is None else {"temperature": temperature},
        columns=columns_from(column),
        engine=words(engine),
        trust_remote_code=trust_remote_code,
    )

    def show() -> None:
        shares = ", ".join(f"{share:.0%}" for share in result.acceptance_by_position)
        say(f"Acceptance length: {result.acceptance_length:.2f} tokens a step", "bold")
        say(f"On held-out prompts, the drafted tokens are accepted in {shares} of the steps.")
        say(f"{result.answers:,} answers and {result.steps:,} steps took {result.seconds:.0f} s.")
        if result.acceptance_length < USEFUL_ACCEPTANCE_LENGTH:
            say(
                "So few guesses are unlikely to pay for themselves. Train on with "
                f"`--start-from {out}`, a larger --budget-s and a new --out."
            )
        else:
            say(f"Next: put `speculation: {{draft: {out}}}` in your recipe.")

    return Reply(result, show)


COMMANDS = [draft]
