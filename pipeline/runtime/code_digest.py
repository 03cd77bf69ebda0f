"""A digest of the code that a step runs, for its cache key.

It follows imports in the source, so nobody keeps a list of modules, and a change to other code, to
a comment or to a docstring rebuilds nothing.
"""

import ast
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType
from typing import Any

from pipeline.runtime.files import digest_file, digest_of, files_in

# Libraries whose version changes no result. Any other that a step imports is part of its key.
PLUMBING = frozenset(
    "accelerate aiohttp datasets filelock huggingface_hub jinja2 loguru numpy packaging "  # noqa: SIM905
    "prometheus_client psutil pyarrow pydantic pydantic_core pynvml safetensors scipy yaml".split()
)
USED_BY_TRANSFORMERS = {"torch", "compressed_tensors"}
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

_parsing = threading.Lock()  # Python 3.11's parser is not safe in several threads


@dataclass(frozen=True)
class _Module:
    digest: str
    imports: dict[str, set[str]]  # each name that an import binds, and the modules behind it
    definitions: dict[str, set[str]]  # each top-level name, and the names that it mentions
    programs: set[str]  # modules beside it that it names by file, to run as scripts


@cache
def _source_file(root: Path, module: str) -> Path | None:
    path = root.joinpath(*module.split("."))
    return next(filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py"))), None)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _imported(node: ast.AST, root: Path, package: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield alias.asname or alias.name.partition(".")[0], alias.name
    elif isinstance(node, ast.ImportFrom):
        source = resolve_name("." * node.level + (node.module or ""), package)
        for alias in node.names:
            inner = f"{source}.{alias.name}"
            yield alias.asname or alias.name, inner if _source_file(root, inner) else source


def _definitions(tree: ast.Module) -> dict[str, set[str]]:
    definitions: dict[str, set[str]] = {}
    for statement in tree.body:
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        assigned = [node.id for node in names if isinstance(node.ctx, ast.Store)]
        for name in [statement.name] if isinstance(statement, DEFINITIONS) else assigned:
            definitions.setdefault(name, set()).update(node.id for node in names)
    return definitions


@cache
def _read(root: Path, path: Path) -> _Module:
    package = ".".join(path.parent.relative_to(root).parts)
    beside = {one.name: one for one in path.parent.iterdir()}
    with _parsing:
        tree = ast.parse(path.read_bytes())
    imports, named = dict[str, set[str]](), set[Path]()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *DEFINITIONS)):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
        for name, module in _imported(node, root, package):
            imports.setdefault(name, set()).add(module)
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value in beside:
            named.add(beside[node.value])
    source = ast.unparse(tree)
    if "__file__" not in source:  # then it has no way to open a file beside it
        named.clear()
    files = [file for one in sorted(named) for file in (files_in(one) if one.is_dir() else [one])]
    data = [digest_file(file) for file in files if file.suffix not in (".py", ".pyc")]
    programs = {f"{package}.{one.stem}" for one in named if one.suffix == ".py"}
    return _Module(digest_of([source, data]), imports, _definitions(tree), programs)


def _names_in(code: CodeType) -> set[str]:
    nested = (one for one in code.co_consts if isinstance(one, CodeType))
    return set(code.co_names).union(*map(_names_in, nested))


def _modules_behind(names: set[str], module: _Module) -> set[str]:
    """Where these names come from, and those that the module's own definitions of them mention."""
    seen, waiting = set[str](), set(names)
    while waiting:
        seen.add(name := waiting.pop())
        waiting |= module.definitions.get(name, set()) - seen
    return module.programs.union(*(module.imports.get(name, ()) for name in seen))


@cache
def library_version(name: str) -> str | None:
    """Without the build, such as +cpu, so that a store can move to the machine with the GPU."""
    try:
        return version(name).partition("+")[0]
    except PackageNotFoundError:
        return None


def dependencies(code: Callable[..., Any]) -> dict[str, str | None]:
    """The digest of each module, and the version of each library, that a function or class uses.

    That is its own file, the modules that it refers to, and all that those import, even inside
    functions. An object that a function is handed is an input, which its caller keys.
    """
    own, path = code.__module__, Path(inspect.getfile(code))
    root = path.parents[own.count(".") + (path.name == "__init__.py")]
    module = _read(root, path)
    found: dict[str, str | None] = {own: module.digest}
    names = _names_in(code.__code__) if inspect.isfunction(code) else {code.__name__}
    seen, libraries, waiting = set[str](), set[str](), _modules_behind(names, module)
    while waiting:
        seen.add(name := waiting.pop())
        top = name.partition(".")[0]
        if top == own.partition(".")[0] and (file := _source_file(root, name)):
            module = _read(root, file)
            found[name] = module.digest
            waiting |= module.programs.union(*module.imports.values()) - seen
        elif top not in sys.stdlib_module_names and top not in PLUMBING:
            libraries.add(top)
    if "transformers" in libraries:
        libraries |= USED_BY_TRANSFORMERS
    return found | {name: library_version(name) for name in libraries}


def code_digest(*code: Callable[..., Any]) -> str:
    return digest_of([*map(dependencies, code)])
