"""A whole file as held-out rows, for commands that calibrate nothing."""

from itertools import islice
from pathlib import Path
from typing import Any

from pipeline.data.corpus import Row, rendered
from pipeline.data.reading import read_examples
from pipeline.data.splitting import by_content
from pipeline.recipe import Columns


def rows_of(
    data: str | Path, tokenizer: Any, *, columns: Columns | None = None, limit: int | None = None
) -> list[Row]:
    """The file's distinct rows, ordered by content, so that a limit takes the same ones again."""
    return [*islice(rendered(by_content(read_examples(data, columns)), tokenizer), limit)]
