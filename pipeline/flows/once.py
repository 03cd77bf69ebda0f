"""A repeated event runs once."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from prefect import get_run_logger
from pydantic import ValidationError

from pipeline.report import RunReport
from pipeline.runtime import progress
from pipeline.runtime.files import digest_of, write_text


def only_once(out: Path, key: object, run: Callable[[], RunReport]) -> RunReport:
    """A repeat waits for the first run, and does the work only if that one failed."""
    (folder := out / "triggers").mkdir(parents=True, exist_ok=True)
    record = folder / f"{digest_of(key)[:24]}.json"
    with FileLock(record.with_suffix(".lock")):
        if record.exists():
            try:
                report = RunReport.model_validate_json(record.read_bytes())
            except (ValidationError, OSError):
                progress.log.warning("%s is damaged, so this event is run again.", record)
            else:
                get_run_logger().info("This event has had its run: %s", report.report)
                return report
        report = run()
        write_text(record, report.model_dump_json())
        return report
