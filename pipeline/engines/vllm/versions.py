"""The vLLM versions that tuneship drives, and where their behaviour changes."""

from packaging.version import InvalidVersion, Version

from pipeline.errors import BadInput

OLDEST, NEWEST = Version("0.26"), Version("0.36")
GPU_VERSION = "0.26.0"
CPU_VERSION = "0.32.0+cpu"
TESTED = (GPU_VERSION, CPU_VERSION)

ACT_ORDER_REMOVED = Version("0.32")
YARN_LENGTH_IS_FINAL = Version("0.35")  # before, it multiplies the length by the factor
SHARED_KV_NORM_NEEDED_BEFORE, SHARED_KV_NORM_UNUSED_FROM = Version("0.27"), Version("0.32")
KV_CACHE_FILLS_THE_GPU = Version("0.35")  # before, gpu-memory-utilization defaults to 0.92


def target_version(given: str | None, cpu: bool = False) -> str:
    default = CPU_VERSION if cpu else GPU_VERSION
    try:
        version = Version(given or default)
    except InvalidVersion:
        version = None
    if version is None or version < OLDEST:
        raise BadInput(f"Expected a vLLM version from {OLDEST} to {NEWEST}, and found {given!r}.")
    return version.base_version
