import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pipeline.recipe import Recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_blocks(page):
    return page.read_text().split("```")[1::2]


def test_the_rules_page_is_current(tuneship):
    assert (ROOT / "docs/rules.md").read_text() == tuneship("rules").stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\(([^):#]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.+)", target.read_text().lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
            assert heading in anchors, f"{file}#{heading}"


def test_every_option_that_is_shown_exists(tuneship_here):
    examples = [path.read_text() for path in (ROOT / "docs/examples").iterdir()]
    text = "\n".join([*examples, *(block for page in PAGES for block in code_blocks(page))])
    shown = {}
    for line in re.findall(r"^[ -]*tuneship (\w.*)", text.replace("\\\n", ""), re.MULTILINE):
        name, *words = shlex.split(line.split(" -- ")[0], comments=True)
        # A quoted value, such as "--include_path tasks", is another program's options.
        options = (word.partition("=")[0] for word in words if word.startswith("--"))
        shown.setdefault(name, set()).update(one for one in options if " " not in one)
    assert len(shown) > 12
    for name, options in shown.items():
        assert options <= set(re.findall(r"--[\w-]+", tuneship_here(name, "--help").stdout)), name


def test_the_settings_in_the_recipes_page_load():
    page = ROOT / "docs/recipes.md"
    blocks = [block[5:] for block in code_blocks(page) if block.startswith("yaml\n")]
    cells = re.findall(r"^\|[^|]+\| `(\w+: [\[{].*?)` \|", page.read_text(), re.MULTILINE)
    assert blocks and cells
    for shown in [*blocks, *cells]:
        Recipe.model_validate({"name": "model", "base": "base"} | yaml.safe_load(shown))


def test_every_benchmark_that_is_named_exists():
    named = set(re.findall(r"-m benchmarks\.(\w+)", "\n".join(page.read_text() for page in PAGES)))
    assert named and named <= {path.stem for path in (ROOT / "benchmarks").glob("*.py")}


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "pipeline", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported and not imported & {"torch", "prefect", "pydantic", "numpy"}
