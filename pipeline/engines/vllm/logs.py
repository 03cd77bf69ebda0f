"""Facts from a server's log. Every version's wording is read, whichever version wrote it."""

import re

from pipeline.engines.protocol import Startup
from pipeline.runtime.hardware import GIB

_KERNELS = (
    r"Using (\w+Kernel) for \w+",
    r"Selected (\w+Kernel) for \w+",
    r"\blinear\s*\|\s*\d+\s*\|\s*(?!unquantized)(\w+)",
)
_ATTENTION = (r"Using (\w+) attention backend", r"\battention\s*\|\s*\d+\s*\|\s*(\w+)")
_PREFIX = re.compile(r"^(\(\w+ pid=\d+\)\s*)*([A-Z]+ \d\d-\d\d [\d:]+ \[[^\]]*\]\s?)?")
_ERROR = re.compile(r"^\s*([\w.]*(Error|Exception)\b.*|.*\berror: .*|Value error, .*)$")
# These only say that something else went wrong.
_ECHOES = (
    "Engine core initialization failed",
    "WorkerProc initialization failed",
    "validation error",
    "EngineDeadError",
)
_HINTS = {
    "less than desired GPU memory utilization": (
        "Something else is using the GPU. Stop it, or set target.max_memory_gib."
    ),
    "No available memory for the cache blocks": "The weights leave no room for a KV cache.",
    "To serve at least one request": "Lower context_length.",
    "unrecognized arguments": "This vLLM has no such flag: check engine.flags.",
    "out of memory": "Lower max-num-batched-tokens or max-num-seqs in engine.flags.",
}


def _last(pattern: str, log: str) -> str | None:
    found = re.findall(pattern, log)
    return found[-1].replace(",", "") if found else None


def read_startup(log: str) -> Startup:
    kernels = [name for pattern in _KERNELS for name in re.findall(pattern, log)]
    weights = _last(r"Model loading took ([\d.]+) GiB", log)
    tokens = _last(r"[GC]PU KV cache size: ([\d,]+) tokens", log)
    cache = _last(
        r"(?:Available KV cache memory: |KV cache blocks \(|Explicitly set \()([\d.]+)(?: GiB|/)",
        log,
    )
    context = _last(r"Using max model len (\d+)", log)
    return Startup(
        kernels=list(dict.fromkeys(kernels)),
        attention=next(filter(None, (_last(pattern, log) for pattern in _ATTENTION)), None),
        weights_bytes=round(float(weights) * GIB) if weights else None,
        kv_tokens=int(tokens) if tokens else None,
        kv_bytes=round(float(cache) * GIB) if cache else None,
        context=int(context) if context else None,
        padded="Marlin requires thread-tile padding" in log,
        cuda_graphs="Graph capturing finished" in log,
    )


def failure_cause(log: str) -> str:
    """The exception behind a failure: the last one that doesn't just point at another."""
    plain = re.sub(r"\x1b\[[\d;]*m", "", log)
    lines = [_PREFIX.sub("", line).rstrip() for line in plain.splitlines()]
    errors = [line.strip() for line in lines if _ERROR.match(line)]
    causes = [line for line in errors if not any(echo in line for echo in _ECHOES)]
    cause = (causes or errors or [line for line in lines if line] or ["it printed nothing"])[-1]
    cause = cause.split(" [type=value_error")[0][:600]
    return " ".join([cause, *(hint for sign, hint in _HINTS.items() if sign in cause)])
