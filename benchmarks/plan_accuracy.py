"""Compares the plan's memory figures with those in the log of a real vLLM with dummy weights.

    python -m benchmarks.plan_accuracy CONFIGS... --out results

Each of CONFIGS holds folders with a config.json, which the cases name. All servers start at once,
so that their imports overlap. Each is paused just before it measures the GPU's free memory, and
they then go on one at a time, because vLLM takes any other process's allocations for its own.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import yaml

from pipeline.checkpoint.config import Config, set_everywhere
from pipeline.checkpoint.stored_layouts import main_layout
from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.engines.planning import LoraSlots, SchemePlan, Setup
from pipeline.engines.protocol import Engine, Startup
from pipeline.record import Record
from pipeline.runtime.files import read_json, write_json
from pipeline.runtime.hardware import GIB, Device, this_machine
from pipeline.runtime.ports import free_port

BEFORE_PROFILING = "world_size=1 rank=0"  # the worker's imports are done, and nothing is measured
TOLERANCES = {"weights_bytes": 0.05, "kv_bytes": 0.10, "kv_tokens": 0.10}
DUMMY_FLAGS = {"load-format": "dummy", "skip-tokenizer-init": True, "enforce-eager": True}


class Case(Record):
    name: str
    gib: float
    config: str | None = None
    seconds: float = 30  # of its turn on the GPU
    changes: dict[str, Any] = {}
    flags: dict[str, Any] = {}

    def share(self, device: Device) -> float:
        return round(0.92 * min(1, self.gib * GIB / device.memory_bytes), 4)


class PausedServer:
    """A server that stops itself before it profiles, until `take_turn`."""

    def __init__(self, engine: Engine, device: Device, case: Case, folder: Path) -> None:
        flags = DUMMY_FLAGS | {"gpu-memory-utilization": case.share(device)} | case.flags
        launch = engine.standalone_launch(folder, device, flags)
        command = engine.server_command(launch, "127.0.0.1", free_port(), True)
        self.engine, self.log_path = engine, folder / "vllm.log"
        self.waiting, self.released = threading.Event(), False
        self.process = subprocess.Popen(
            command.argv,
            env=command.env | {"PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self) -> None:
        with self.log_path.open("w", buffering=1) as log:
            for line in self.process.stdout or ():
                if BEFORE_PROFILING in line and not self.released:
                    self.send(signal.SIGSTOP)
                    self.waiting.set()
                log.write(line)
        self.waiting.set()

    def send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def log(self) -> str:
        return self.log_path.read_text()

    def take_turn(self, seconds: float) -> Startup:
        self.released, deadline = True, time.monotonic() + seconds
        self.send(signal.SIGCONT)
        while time.monotonic() < deadline and self.process.poll() is None:
            log = self.log()
            if self.engine.read_startup(log).kv_tokens or "EngineCore failed to start" in log:
                break
            time.sleep(0.1)
        time.sleep(0.2)  # for the rest of a traceback
        self.stop()
        return self.engine.read_startup(self.log())

    def stop(self) -> None:
        """The log's pipe closes when the last process of the group exits, and frees its memory."""
        if self.reader.is_alive():
            self.send(signal.SIGKILL)
            self.reader.join(10)
        self.process.wait()


def write_config(case: Case, roots: list[Path], out: Path) -> Path:
    raw = {}
    if case.config:
        sources = [root / case.config / "config.json" for root in roots]
        if not (source := next(filter(Path.is_file, sources), None)):
            sys.exit(f"Found no {case.config}/config.json in {', '.join(map(str, roots))}.")
        raw = read_json(source)
    raw.pop("auto_map", None)
    for key, value in case.changes.items():
        set_everywhere(raw, key, value)
    (folder := out.absolute() / case.name).mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", raw)
    return folder


def predict(engine: Engine, device: Device, case: Case, folder: Path) -> SchemePlan:
    config, flags = Config.read(folder / "config.json"), case.flags
    slots = LoraSlots(flags.get("max-loras", 1), flags.get("max-lora-rank", 16))
    setup = Setup(
        device,
        engine.release,
        lora=slots if flags.get("enable-lora") else None,
        kv_cache_dtype=flags.get("kv-cache-dtype", "auto"),
        language_model_only=flags.get("language-model-only", False),
        quantize_at_load=flags.get("quantization"),
        context_length=flags.get("max-model-len"),
        max_batched_tokens=flags.get("max-num-batched-tokens"),
        max_sequences=flags.get("max-num-seqs"),
        memory_share=case.share(device),
    )
    layout = main_layout(config)
    return engine.planner.predict(config, case.name, layout, setup, quantized=bool(layout))


def compare(planned: SchemePlan, seen: Startup) -> dict[str, dict[str, Any]]:
    rows = {}
    for key, tolerance in TOLERANCES.items():
        predicted, logged = getattr(planned, key), getattr(seen, key)
        error = round(predicted / logged - 1, 4) if predicted and logged else None
        within = None if error is None else abs(error) <= tolerance
        rows[key] = {"predicted": predicted, "logged": logged, "error": error, "within": within}
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cases", type=Path, default=Path(__file__).with_name("plan_cases.yaml"))
    parser.add_argument("--only", nargs="+", help="the names of the cases to run")
    parser.add_argument("--import-seconds", type=float, default=120, help="limit for the imports")
    parser.add_argument("--seconds", type=float, default=170, help="limit for all the turns")
    parser.add_argument("--after", type=Path, help="take no turn until this file exists")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the servers are stopped

    cases = [Case(**one) for one in yaml.safe_load(args.cases.read_text())]
    cases = [case for case in cases if not args.only or case.name in args.only]
    folders = [write_config(case, args.configs, args.out) for case in cases]
    machine = this_machine()
    engine, device, passed = DEFAULT_ENGINE.find(None, machine), machine.device, True
    with ExitStack() as stack, (args.out / "results.jsonl").open("a", buffering=1) as results:
        servers, deadline = [], time.monotonic() + args.import_seconds
        for case, folder in zip(cases, folders, strict=True):
            servers.append(PausedServer(engine, device, case, folder))
            stack.callback(servers[-1].stop)
        plans = [predict(engine, device, *pair) for pair in zip(cases, folders, strict=True)]
        for server in servers:
            server.waiting.wait(max(0, deadline - time.monotonic()))
        for server in servers:
            server.send(signal.SIGSTOP)  # one that is late finishes its imports in its own turn
        while args.after and not args.after.exists():
            time.sleep(0.2)
        deadline = time.monotonic() + args.seconds
        for case, server, planned in zip(cases, servers, plans, strict=True):
            start = time.monotonic()
            seen = server.take_turn(min(case.seconds, deadline - start))
            figures = compare(planned, seen)
            passed &= all(one["within"] for one in figures.values())
            row = case.model_dump() | figures | {"gpu": device.name, "vllm": engine.version}
            row["seconds"] = round(time.monotonic() - start, 1)
            if not seen.kv_tokens:
                row["unfinished"] = engine.failure_cause(server.log())
            print(json.dumps(row), flush=True)
            print(json.dumps(row), file=results)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
