"""A step's key changes with the code that it uses, and with nothing else."""

import importlib
import sys

import pytest

from pipeline.runtime import code_digest

SOURCES = {
    "__init__.py": "",
    "step.py": (
        "from sample.cli import HELP\nfrom sample.work import work\n"
        "def helper():\n    return work()\n"
        "def make(folder):\n    return helper()\n"
        "def unrelated():\n    return HELP\n"
    ),
    "work.py": (
        '"""Words."""\nfrom pathlib import Path\n'
        "def work():\n    from . import lazy\n    import peft\n"
        '    return Path(__file__).with_name("table.json"), Path(__file__).with_name("script.py")\n'
    ),
    "lazy.py": "import sample.deep\nSIZE = 1  # words\n",
    "deep.py": "SIZE = 1\n",
    "script.py": "SIZE = 1\n",
    "table.json": "1",
    "cli.py": "HELP = 'Words.'\n",
}


@pytest.fixture
def digest_with(tmp_path_factory, monkeypatch):
    def digest(changed=None, old="", new=""):
        (folder := tmp_path_factory.mktemp("code") / "sample").mkdir()
        for name, text in SOURCES.items():
            assert name != changed or old in text
            (folder / name).write_text(text.replace(old, new) if name == changed else text)
        monkeypatch.syspath_prepend(folder.parent)
        make = importlib.import_module("sample.step").make
        for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
            del sys.modules[name]
        return code_digest.code_digest(make)

    return digest


@pytest.mark.parametrize("name", ["lazy.py", "deep.py", "script.py", "table.json"])
def test_a_change_to_anything_that_a_step_uses_changes_its_key(digest_with, name):
    assert digest_with(name, "1", "2") != digest_with()


def test_a_change_to_the_step_itself_changes_its_key(digest_with):
    assert digest_with("step.py", "return helper()", "return not helper()") != digest_with()


@pytest.mark.parametrize("name", ["cli.py", "work.py", "lazy.py"])
def test_other_code_docstrings_and_comments_change_nothing(digest_with, name):
    assert digest_with(name, "ords", "ording") == digest_with()


@pytest.mark.parametrize(("library", "matters"), [("peft", True), ("llmcompressor", False)])
def test_only_the_libraries_that_it_imports_matter(digest_with, monkeypatch, library, matters):
    before, real = digest_with(), code_digest.library_version
    monkeypatch.setattr(code_digest, "library_version", lambda n: "0" if n == library else real(n))
    assert (digest_with() != before) == matters
