"""Step processes that start ahead of their steps, as they do on a GPU host with many cores."""

import json
import subprocess
import sys

from tests.servers import marked

MANY_CORES = """
import sys
from pipeline.runtime.subprocesses import Children
from pipeline.cli import main
from pipeline.runtime.resources import ResourcePool

def call(self, log, *args, plain=Children.call):
    if log in self._waiting:
        print("ahead", log.stem, file=sys.stderr)
    return plain(self, log, *args)

ResourcePool.has_spare_cores, Children.call = True, call
main()
"""


def test_steps_find_their_processes_and_none_outlives_the_run(project, prefect, tmp_path):
    def run():
        words = ["--json", "--out", tmp_path, "--set=candidates=[fp8]", "--set=target.gpu=A10"]
        done = subprocess.run(
            [sys.executable, "-c", MANY_CORES, "run", "recipe.yaml", *words],
            cwd=project,
            env=prefect | {"TEST_MARK": str(tmp_path)},
            capture_output=True,
            text=True,
            check=True,
        )
        assert json.loads(done.stdout)["candidates"][1]["drift"]["passed"]
        assert not marked(str(tmp_path))
        return {line for line in done.stderr.splitlines() if line.startswith("ahead")}

    steps = ("merge", "general-text", "verify", "reference", "quantize-fp8", "drift-fp8")
    assert run() == {f"ahead {step}" for step in steps}
    assert not run()  # every step is cached
    assert not list(max(tmp_path.glob("runs/*")).glob("logs/*"))
