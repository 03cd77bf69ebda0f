"""The scripts in benchmarks/ need a GPU, so this only shows that their imports still exist."""

import ast
import importlib
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parents[2] / "benchmarks").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_each_script_imports_and_so_do_its_functions(script):
    importlib.import_module(f"benchmarks.{script.stem}")
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pipeline"):
            exec(ast.unparse(node), {})
