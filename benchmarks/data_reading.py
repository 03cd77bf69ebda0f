"""Times reading and splitting a data file of 50,000 rows, and of ten times as many.

python -m benchmarks.data_reading ROWS

ROWS is JSON Lines whose values are text. Its rows are repeated, each time with another number.
"""

import csv
import json
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import pyarrow.parquet

from benchmarks.timing import measure
from pipeline.data.corpus import BENCH_PROMPTS
from pipeline.data.reading import read_examples
from pipeline.data.splitting import split


def write(source: Path, count: int, folder: Path) -> list[Path]:
    given = map(json.loads, source.read_text(encoding="utf-8").splitlines())
    rows = [
        {key: f"{text} {number}" for key, text in row.items()}
        for number, row in zip(range(count), cycle(given))
    ]
    paths = [folder / f"{count}.{suffix}" for suffix in ("jsonl", "csv", "parquet", "json")]
    paths[0].write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    with paths[1].open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), paths[2])
    paths[3].write_text(json.dumps(rows), encoding="utf-8")
    return paths


def read(path: Path) -> dict[str, float]:
    split(read_examples(path), BENCH_PROMPTS, 0)
    return {"file_mib": path.stat().st_size / 2**20}


if __name__ == "__main__":
    for count in (50_000, 500_000):
        with tempfile.TemporaryDirectory() as folder:
            for path in write(Path(sys.argv[1]), count, Path(folder)):
                measure(path.name, [], read, path)
