"""The `show` command: one release, and the history of its model's aliases."""

from datetime import UTC
from typing import TYPE_CHECKING

from pipeline.cli.frame import Reply
from pipeline.cli.registries import Release
from pipeline.errors import BadInput

if TYPE_CHECKING:
    from pipeline.registry.catalog import AliasHistory, Shown
    from pipeline.registry.facts import Facts
    from pipeline.registry.history import Move
    from pipeline.registry.summary import ProfileSummary

MOST_MOVES = 10
UNRECORDED = "by an older tuneship or another tool"


def _fact_rows(facts: "Facts") -> list[tuple[str, str, str]]:
    return [(section, *fact) for section, named in facts.items() for fact in named.items()]


def _figure_rows(profile: "ProfileSummary") -> list[tuple[str, str, str]]:
    figures = {
        "accuracy": profile.accuracy or (None if profile.adapter_accuracy else "not scored"),
        **{f"accuracy of {name}": one for name, one in profile.adapter_accuracy.items()},
        "speed": profile.speed,
        "16-bit, default flags": profile.baseline_speed,
    }
    return [("results", name, str(figure)) for name, figure in figures.items() if figure]


def _move_row(move: "Move") -> tuple[str, str, str]:
    when = f"{move.at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC" if move.at else "not recorded"
    if not move.version:
        step = f"removed from {move.previous}"
    else:
        step = f"{move.previous} -> {move.version}" if move.previous else f"set to {move.version}"
    remark = "at the same time as another promotion" if move.concurrent else ""
    return when, step, remark if move.at else UNRECORDED


def _print_history(history: "AliasHistory") -> None:
    from pipeline.cli import release_text, tables

    tables.say()
    release_text.heading(f"{history.alias} is {history.version or 'not set'}")
    if (hidden := len(history.moves) - MOST_MOVES) > 0:
        tables.say(f"Earlier moves, which --json lists: {hidden}")
    release_text.grid(map(_move_row, history.moves[-MOST_MOVES:]))
    if command := history.rollback_command:
        line = f"To move it back to {history.rollback_to}: {command}"
        tables.say(line if line.isprintable() else release_text.one_line(line))


def _print(shown: "Shown") -> None:
    from pipeline.cli import release_text, tables

    aliases = f" ({', '.join(shown.aliases)})" if shown.aliases else ""
    release_text.heading(shown.reference + aliases)
    if release := shown.release:
        libraries = ", ".join(map(" ".join, shown.facts["libraries"].items()))
        manifest = f"{shown.digest[:19]}, format {release.format_version}"
        about = {"name": release.name, "date": release.created_at, "manifest": manifest}
        lineage = shown.facts["lineage"] | {"libraries": libraries}
        release_text.sections(_fact_rows({"release": about, "lineage": lineage}))
        for profile in release.profiles:
            details = shown.profiles[profile.name]
            tables.say()
            release_text.heading(f"Profile {profile.name}")
            release_text.sections(_figure_rows(profile) + _fact_rows(details.facts))
            release_text.paragraph(details.why)
    else:
        release_text.paragraph(f"It can't be used: {shown.problem}.")
    for history in shown.history:
        _print_history(history)
    if shown.label and not shown.history:
        tables.say("\nThe model has no aliases.")


def show(release: Release) -> Reply:
    """Show one release, the history of its aliases, and how to roll back."""
    from pipeline.registry import catalog

    shown = catalog.show(release)
    return Reply(shown, lambda: _print(shown), BadInput.exit_code if shown.problem else 0)


COMMANDS = [show]
