"""One `tuneship run` from empty caches, and then its release, pulled and served.

    python -m benchmarks.cold_flow RECIPE ROWS OUT [--set key=value]...

OUT is a new folder, which gets the store, the registry and the compilers' caches. The engine and
the models must be there already. The served release is timed on ROWS, with the workload that it
was measured under, and that speed is compared with the one in its manifest.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.suite import absolute, run_recipe
from pipeline.errors import TuneshipError
from pipeline.manifest.serve import serve
from pipeline.recipe import Tuning
from pipeline.registry import pull
from pipeline.search.single_server import bench_url

COMPILER_CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def pulled_and_served(out: Path, rows: Path) -> Iterator[str]:
    (published,) = (out / "artifacts" / "registry").iterdir()
    release = pull(str(published), out / "pulled")
    (profile,) = release.manifest.profiles
    workload = profile.workload
    if not workload.rate:  # a URL's default concurrency is a GPU's
        workload = workload.model_copy(update={"concurrency": profile.measured.figures.streams})
    yield f"Pulled {', '.join(release.manifest.weights)}."
    with serve(release, out / "serve.log", port=0) as server:
        model = str(server.launch.model)
        served = bench_url(
            server.endpoint.url, workload, Tuning(), data=str(rows), tokenizer=model
        ).measured
    accepted = served.figures.server and served.figures.server.acceptance_length
    yield (
        f"Served at {served}, with {accepted or 1:.2f} tokens a step. That is "
        f"{served.merit / profile.measured.merit:.2f} times the recorded {profile.measured}."
    )


def main(given: argparse.Namespace) -> Iterator[str]:
    given.out.mkdir(parents=True)
    os.environ.update({name: str(given.out / name.lower()) for name in COMPILER_CACHES})
    yield from run_recipe(given.recipe, given.set, given)
    yield from pulled_and_served(given.out, given.rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("recipe", "rows", "out"):
        parser.add_argument(argument, type=absolute)
    parser.add_argument("--set", action="append", default=[], help="for the recipe")
    try:
        for line in main(parser.parse_args()):
            print(line, flush=True)
    except (TuneshipError, FileExistsError) as error:
        raise SystemExit(f"Failed: {error}") from None
