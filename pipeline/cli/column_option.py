"""The --column option, which is a recipe's `columns` section on the command line."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from pipeline.errors import BadInput

if TYPE_CHECKING:
    from pipeline.recipe import Columns

Column = Annotated[
    list[str] | None,
    Option(
        help="A column of --data, as in prompt=question or answer=label; repeat it for several."
    ),
]


def columns_from(settings: list[str] | None) -> "Columns | None":
    from pipeline.recipe import Columns, validated

    named: dict[str, list[str]] = {}
    for setting in settings or ():
        role, _, column = setting.partition("=")
        if not column:
            raise BadInput(f"--column {setting}: expected ROLE=COLUMN, as in prompt=question.")
        named.setdefault(role.strip(), []).append(column)
    mapping = {role: names if len(names) > 1 else names[0] for role, names in named.items()}
    return validated(Columns, mapping, "--column") if mapping else None
