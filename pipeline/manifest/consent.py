"""Which of a manifest's flags and variables need --trust.

Whatever is not known to be inert needs it: vLLM takes prefixes of flags, and many of its flags
and variables name a class, a plugin or a file to load. A known name is not enough, because vLLM
turns a config file back into words, where a value can become a flag of its own.
"""

import re

from pipeline.manifest.environment import CORES, NUMBER, SWITCH, is_listed, is_withheld
from pipeline.manifest.schema import Profile

SWITCH_FLAGS = {
    "async-scheduling",
    "enable-auto-tool-choice",
    "enable-chunked-prefill",
    "enable-expert-parallel",
    "enable-prefix-caching",
    "enforce-eager",
}
NUMBER_FLAGS = {
    "block-size",
    "data-parallel-size",
    "gpu-memory-utilization",
    "kv-cache-memory-bytes",
    "max-cudagraph-capture-size",
    "max-logprobs",
    "max-model-len",
    "max-num-batched-tokens",
    "max-num-seqs",
    "pipeline-parallel-size",
    "seed",
    "stream-interval",
    "tensor-parallel-size",
}
WORD_FLAGS = {
    "attention-backend",
    "dtype",
    "kv-cache-dtype",
    "linear-backend",
    "moe-backend",
    "performance-mode",
    "reasoning-parser",
    "tool-call-parser",
}
NGRAM_NUMBERS = {"num_speculative_tokens", "prompt_lookup_max", "prompt_lookup_min"}
FLAG_NUMBER = r"-?[0-9]+(\.[0-9]+)?|[0-9]*\.?[0-9]+[kKmMgGtT]?|auto"  # vLLM also reads 32k
WORD = r"[A-Za-z][A-Za-z0-9_-]*"  # without the dots, colons and slashes of an import path
INERT_VARIABLES = {
    r"VLLM_CPU_KVCACHE_SPACE": NUMBER,
    r"VLLM_CPU_OMP_THREADS_BIND": CORES,
    r"VLLM_CPU_INT4_W4A8": SWITCH,
    r"VLLM_DISABLED_KERNELS": r"[A-Za-z0-9_, ]*",
    r"VLLM_\w*(FLASHINFER|DEEP_GEMM|TRTLLM)\w*": SWITCH,  # kernels that are compiled with nvcc
}


def _is_inert_flag(name: str, value: object) -> bool:
    if name.removeprefix("no-") in SWITCH_FLAGS:
        return value is None or isinstance(value, bool)
    if name in NUMBER_FLAGS:
        return value is None or bool(re.fullmatch(FLAG_NUMBER, str(value)))
    if name in WORD_FLAGS:
        return value is None or (isinstance(value, str) and bool(re.fullmatch(WORD, value)))
    if name == "speculative-config" and isinstance(value, dict):
        return value.get("method") == "ngram" and all(
            key in NGRAM_NUMBERS and (number is None or re.fullmatch("[0-9]+", str(number)))
            for key, number in value.items()
            if key != "method"
        )
    return False


def needs_consent(profile: Profile) -> list[str]:
    """A withheld variable needs none: its value is the user's own, which vLLM inherits anyway."""
    flags = profile.flag_values.items()
    return [f"--{name}" for name, value in flags if not _is_inert_flag(name, value)] + [
        name
        for name, value in profile.env.items()
        if not is_withheld(name, value) and not is_listed(name, value, INERT_VARIABLES)
    ]
