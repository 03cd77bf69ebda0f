"""The flags and variables of vLLM that may be published, and those that need no --trust.

vLLM takes prefixes of flags, and many of its flags and variables name a class, a plugin or a file
to load. A known name is not enough, because vLLM turns a config file back into words, where a
value can become a flag of its own.
"""

import re
from typing import Any

from pipeline.engines.chat_format import THINKING_SWITCHES
from pipeline.engines.launch import DRAFT, reference_to
from pipeline.engines.serving import CORES, LOG_LEVEL, NUMBER, QUANTITY_SUFFIX, SWITCH
from pipeline.engines.vllm.flags import LORA_MODULES
from pipeline.engines.vllm.full_graphs import COMPILATION, GRAPH_MODES, MODE
from pipeline.engines.vllm.lora_modules import module_of

SWITCH_FLAGS = {
    "async-scheduling",
    "enable-auto-tool-choice",
    "enable-chunked-prefill",
    "enable-expert-parallel",
    "enable-lora",
    "enable-prefix-caching",
    "enforce-eager",
}
NUMBER_FLAGS = {
    "block-size",
    "data-parallel-size",
    "gpu-memory-utilization",
    "kv-cache-memory-bytes",
    "max-cpu-loras",
    "max-cudagraph-capture-size",
    "max-logprobs",
    "max-lora-rank",
    "max-loras",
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
SPECULATION_METHODS = ("ngram", "eagle", "eagle3", "dflash", "mtp", "medusa", "draft_model")
SPECULATION_NUMBERS = {
    "num_speculative_tokens",
    "prompt_lookup_max",
    "prompt_lookup_min",
    "draft_tensor_parallel_size",
    "max_model_len",
}
FLAG_NUMBER = r"-?[0-9]+(\.[0-9]+)?|[0-9]*\.?[0-9]+[kKmMgGtT]?|auto"  # vLLM also reads 32k
WORD = r"[A-Za-z][A-Za-z0-9_-]*"  # without the dots, colons and slashes of an import path
INERT_VARIABLES = {
    r"VLLM_CPU_KVCACHE_SPACE": NUMBER,
    r"VLLM_CPU_OMP_THREADS_BIND": CORES,
    r"VLLM_CPU_INT4_W4A8": SWITCH,
    r"VLLM_DISABLED_KERNELS": r"[A-Za-z0-9_, ]*",
    r"VLLM_\w*(FLASHINFER|DEEP_GEMM|TRTLLM)\w*": SWITCH,  # kernels that are compiled with nvcc
}
TUNING_VARIABLES = {
    r"VLLM_\w+": SWITCH,
    rf"VLLM_\w+_{QUANTITY_SUFFIX}|VLLM_CPU_NUM_OF_RESERVED_CPU": NUMBER,
    r"VLLM_CPU_OMP_THREADS_BIND": CORES,
    r"VLLM_DISABLED_KERNELS": r"([A-Z][A-Za-z0-9]*Kernel(, ?)?)*",
    r"VLLM_ATTENTION_BACKEND": r"(FLASH|TRITON|TORCH|XFORMERS|FLEX|CUTLASS|ROCM)[A-Z_]{0,24}",
    r"VLLM_FLASHINFER_MOE_BACKEND": r"throughput|latency|masked_gemm",
    r"VLLM_DEEP_GEMM_WARMUP": r"skip|full|relax",
    r"VLLM_WORKER_MULTIPROC_METHOD": r"fork|spawn",
    r"VLLM_LOGGING_LEVEL": LOG_LEVEL,
}


def _is_inert_speculation(key: str, value: Any) -> bool:
    if key == "method":
        return value in SPECULATION_METHODS
    if key == "model":  # only the release's own draft, whose digests are verified
        return bool(value == reference_to(DRAFT))
    is_number = value is None or bool(re.fullmatch("[0-9]+", str(value)))
    return key in SPECULATION_NUMBERS and is_number


def is_inert_flag(name: str, value: object) -> bool:
    if name.removeprefix("no-") in SWITCH_FLAGS:
        return value is None or isinstance(value, bool)
    if name in NUMBER_FLAGS:
        return value is None or bool(re.fullmatch(FLAG_NUMBER, str(value)))
    if name in WORD_FLAGS:
        return value is None or (isinstance(value, str) and bool(re.fullmatch(WORD, value)))
    if name == "speculative-config" and isinstance(value, dict):
        return "method" in value and all(_is_inert_speculation(*pair) for pair in value.items())
    if name == COMPILATION:  # its other keys can name a backend or a pass to import
        return any(value == {MODE: mode} for mode in GRAPH_MODES)
    if name == "distributed-executor-backend":  # others name a class, or join a cluster
        return value in ("mp", "uni")
    if name == LORA_MODULES and isinstance(value, list):  # only the release's own adapters
        names = [str(one).partition("=")[0] for one in value]
        return all(re.fullmatch(r"\w[\w.-]*", one) for one in names) and value == [
            *map(module_of, names)
        ]
    if name == "default-chat-template-kwargs" and isinstance(value, dict):
        return all(key in THINKING_SWITCHES and isinstance(on, bool) for key, on in value.items())
    return False
