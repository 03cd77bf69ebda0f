"""Running the rules, and their repairs."""

import difflib
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.checkpoint.folder import CONFIG, GENERATION, TOKENIZER, Checkpoint, matching
from pipeline.checkpoint.source import fetch_model
from pipeline.checks import (
    attention,
    completeness,
    gguf_metadata,
    quantized,
    rope,
    shapes,
    skipped,
    stopping,
    tokenizer,
    unchanged,
    weights,
)
from pipeline.checks.check_context import CheckContext
from pipeline.checks.rule import Repair
from pipeline.engines.lookup import DEFAULT_ENGINE, engine_for
from pipeline.engines.protocol import Engine
from pipeline.errors import BadInput
from pipeline.findings import Finding, errors_in, refuse_unknown_rules
from pipeline.record import Record
from pipeline.runtime.files import digest_file, json_text, new_folder, read_json, read_text

# Repairs run in this order, so that what one puts in place is there for the next.
GROUPS = (
    weights,
    tokenizer,
    stopping,
    shapes,
    completeness,
    unchanged,
    attention,
    rope,
    quantized,
    gguf_metadata,
    skipped,
)
CHECKS = [check for group in GROUPS for check in group.CHECKS]
RULES = [check.rule for check in CHECKS]
SHOWN_BYTES = 2**17


@dataclass(frozen=True)
class Options:
    base: Path | None = None
    vllm: str | None = None  # its version
    ignore: Collection[str] = ()
    full: bool = False
    trust_remote_code: bool = False
    engine: type[Engine] = DEFAULT_ENGINE  # the one that will serve the model


class Checked(Record):
    findings: list[Finding]  # after the repairs, if any were made
    fixed: list[Finding] = []
    diff: str = ""
    skipped: dict[str, str] = {}  # the rules that could not be applied, and why

    @property
    def passed(self) -> bool:
        return not errors_in(self.findings)


def _context(folder: Path, options: Options, base: CheckContext | None = None) -> CheckContext:
    files = Checkpoint(folder)
    if (
        not any(map(files.has, (CONFIG, GENERATION, TOKENIZER)))
        or files.shards
        or files.has("adapter_config.json")
    ):
        _ = files.config  # which says what is missing
    release = options.engine.target_release(
        options.vllm if options.engine is DEFAULT_ENGINE else None
    )
    return CheckContext(
        files, base, options.engine, release, options.trust_remote_code, options.full
    )


def _problems(
    model: CheckContext, options: Options, repairs_only: bool = False
) -> Iterator[tuple[Finding, Repair | None]]:
    for check in CHECKS:
        if check in skipped.NEED_VLLM and not model.is_for_vllm:
            continue
        if check.rule.name not in options.ignore and (check.rule.fixable or not repairs_only):
            for problem in check.look(model):
                yield check.finding(problem), problem.repair


def _ranked(found: Iterator[tuple[Finding, Repair | None]]) -> list[Finding]:
    return sorted(
        (f for f, _ in found), key=lambda f: ("error", "warning", "info").index(f.severity)
    )


def check_folder(folder: Path, options: Options) -> Checked:
    base = _context(options.base, options) if options.base else None
    model = _context(folder, options, base)
    return Checked(
        findings=_ranked(_problems(model, options)), skipped=skipped.skipped_rules(model)
    )


def _lines(path: Path) -> list[str]:
    if not path.exists():
        return []
    if path.stat().st_size > SHOWN_BYTES or path.suffix not in (".json", ".jinja"):
        return [f"({path.stat().st_size:,} bytes)\n"]
    text = json_text(read_json(path)) if path.suffix == ".json" else read_text(path)
    return [f"{line}\n" for line in text.splitlines()]


def _snapshot(folder: Path) -> dict[str, list[str]]:
    def content(path: Path) -> list[str]:
        large_json = path.suffix == ".json" and path.stat().st_size > SHOWN_BYTES
        return [f"(sha256 {digest_file(path).sha256})\n"] if large_json else _lines(path)

    return {path.name: content(path) for path in matching(folder, ["*"])}


def fix_folder(folder: Path, options: Options) -> Checked:
    """Repair a folder that is ours to change. The rules look again after each repair."""
    base = _context(options.base, options) if options.base else None
    before, fixed = _snapshot(folder), list[Finding]()
    model = _context(folder, options, base)
    while True:
        repairable = (
            pair for pair in _problems(model, options, True) if pair[1] and pair[0] not in fixed
        )
        finding, repair = next(repairable, (None, None))
        if not finding or not repair:
            break
        repair(folder)
        fixed.append(finding)
        scanned = vars(model).get("scan")
        model = _context(folder, options, base)
        if scanned:  # no repair changes a value
            vars(model)["scan"] = scanned
    after = _snapshot(folder)
    diff = "".join(
        line
        for name in sorted(before | after)
        for line in difflib.unified_diff(
            before.get(name, []), after.get(name, []), f"a/{name}", f"b/{name}"
        )
    )
    return Checked(
        findings=_ranked(_problems(model, options)),
        fixed=fixed,
        diff=diff,
        skipped=skipped.skipped_rules(model),
    )


def check(
    model: str | Path,
    *,
    base: str | Path | None = None,
    fix_into: str | Path | None = None,
    vllm: str | None = None,
    ignore: Sequence[str] = (),
    full: bool = False,
    trust_remote_code: bool = False,
) -> Checked:
    """With `fix_into`, write a corrected copy to that new folder, and report on the copy."""
    refuse_unknown_rules(ignore, RULES)
    original = fetch_model(base, weights=False).folder if base else None
    folder = fetch_model(model).folder
    options = Options(original, vllm, ignore, full, trust_remote_code, engine_for(folder))
    if fix_into is None:
        return check_folder(folder, options)
    if Path(fix_into).resolve().is_relative_to(folder):
        raise BadInput(
            f"{fix_into} is inside {model}, which is never changed. Name another folder."
        )
    _context(folder, options)
    with new_folder(Path(fix_into)) as draft:
        for path in matching(folder, ["*"]):
            shutil.copyfile(path, draft / path.name)
        return fix_folder(draft, options)
