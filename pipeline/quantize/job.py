"""What to make, what it takes, and what came of it."""

import math

from pydantic import Field

from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.gguf_file import GGUF_SCHEMES
from pipeline.checkpoint.layout import Layout, layout_for
from pipeline.data.corpus import Tokens
from pipeline.findings import Finding, Rule
from pipeline.recipe import Format
from pipeline.record import Record
from pipeline.runtime.hardware import GIB

BATCH_TOKENS = 2**14
# AWQ fits one number for each group of layers, on twenty passes over its text. An importance
# matrix is a mean for each input, and is often measured on a CPU. Little text is enough for both.
AWQ_WINDOW, AWQ_WINDOWS = 512, 64

FALLBACK = Rule(
    "quantizer-fallback",
    "warning",
    "llm-compressor rounds a layer plainly, or skips its scaling, when calibration fails for it.",
    "Give it more, and more varied, calibration text.",
)
THIN = Rule(
    "calibration-thin",
    "warning",
    "With fewer calibration tokens than a layer has inputs, GPTQ fits the text and not the task.",
    "Raise calibration.samples or calibration.length, or give more data.",
)
REPAIRED = Rule(
    "layers-kept",
    "info",
    "The 4-bit artifact missed the drift gate, so its most sensitive layers stay in 16 bits.",
    "Nothing to do. quality.repair turns this off.",
)
RECOVERED = Rule(
    "recovered",
    "info",
    "The 4-bit artifact was distilled against the unquantized model. Its format and size are the "
    "same.",
    "Nothing to do. `recovery: off` turns this off, and recovery.budget_s sets its time.",
)
NOT_RECOVERED = Rule(
    "not-recovered",
    "info",
    "Recovery is left out where it is unlikely to change the winner or can't run, and its result "
    "is discarded unless it is better on held-out rows.",
    "If you need this candidate, list no other 4-bit one in candidates, and give recovery more "
    "data or a larger recovery.budget_s.",
)
UNSMOOTHED = Rule(
    "smoothing-skipped",
    "info",
    "Moving scales out of this module would change what the model computes, so it keeps its own.",
    "Nothing to do. If the artifact drifts too far, try gptq or fp8, which don't smooth.",
)
TYPE_FALLBACK = Rule(
    "gguf-type-fallback",
    "warning",
    "llama.cpp's K types need rows that are a multiple of 256 wide. It stores other matrices in "
    "other types, mostly larger ones, so the file is not what the scheme's name says.",
    "Compare its size and speed with gguf-q4_0 and gguf-q8_0, which need only a multiple of 32.",
)
NO_KV_SCALES = Rule(
    "kv-scales-left-out",
    "warning",
    "Scales for an FP8 KV cache were asked for, and this artifact has none. The native AWQ and "
    "GPTQ layouts have no place for them, and AutoRound calibrates none.",
    "Use the compressed-tensors format, with any scheme but autoround.",
)
RULES = [
    FALLBACK,
    THIN,
    RECOVERED,
    NOT_RECOVERED,
    REPAIRED,
    UNSMOOTHED,
    TYPE_FALLBACK,
    NO_KV_SCALES,
]


def windows_for_importance(length: int) -> int:
    """How many calibration windows of that length hold all that an importance matrix reads."""
    usable = length - length % min(AWQ_WINDOW, length)
    return math.ceil(AWQ_WINDOWS * AWQ_WINDOW / usable)


class Job(Record):
    scheme: str
    format: Format = "compressed-tensors"
    group_size: int | None = None  # None: the scheme's own
    kv_scales: bool = False
    smooths: bool = True  # False: int8 moves no scales, so unmerged adapters still fit
    fast: bool = True  # False: llm-compressor's own settings, to compare with
    # The server whose build makes a GGUF file. It is a path, so it is kept out of cache keys.
    llama_cpp: tuple[str, ...] | None = Field(default=None, exclude=True)

    @property
    def is_gguf(self) -> bool:
        return self.scheme in GGUF_SCHEMES

    @property
    def layout(self) -> Layout:
        layout = layout_for(self.scheme, self.format)
        regrouped = self.group_size and layout.scales == "group"
        return layout.grouped(self.group_size) if self.group_size and regrouped else layout

    @property
    def has_kv_scales(self) -> bool:
        """NO_KV_SCALES says why some artifacts can't."""
        is_wanted = self.kv_scales and self.scheme != "autoround"
        return is_wanted and self.layout.container not in ("awq", "gptq")

    @property
    def calibrates(self) -> bool:
        if self.is_gguf:  # with 8 bits or more, llama.cpp uses no importance matrix
            return GGUF_SCHEMES[self.scheme] < 8
        return self.has_kv_scales or self.scheme not in ("fp8", "fp8-block")

    @property
    def uses_gptq(self) -> bool:
        return self.scheme in ("gptq", "gptq8", "int8", "nvfp4")

    @property
    def is_tuned_for_speed(self) -> bool:
        """AutoRound makes its own batches, and keeps its activations in main memory."""
        return self.fast and self.scheme != "autoround"

    def text(self, windows: list[Tokens]) -> list[Tokens]:
        """The part of the calibration windows that this scheme reads."""
        if not self.calibrates:
            return []
        if not (self.scheme == "awq" or self.is_gguf) or not self.fast:
            return windows
        size = min(AWQ_WINDOW, len(windows[0]))
        pieces = [w[at : at + size] for w in windows for at in range(0, len(w) - size + 1, size)]
        count = min(len(pieces), AWQ_WINDOWS * AWQ_WINDOW // size)
        return [pieces[at * len(pieces) // count] for at in range(count)]


class Recovery(Record):
    """A distillation that was kept. The KL is on rows that were held out from it."""

    seconds: float
    steps: int
    kl_before: float
    kl_after: float


class Artifact(Record):
    scheme: str
    format: str
    group_size: int | None = None
    calibration_tokens: int = 0
    kept_layers: list[int] = []  # in 16 bits
    recovery: Recovery | None = None
    seconds: float = 0.0
    findings: list[Finding] = []


def resident_bytes(model: Checkpoint, job: Job, tokens: int) -> int:
    """GPU memory that lets the weights and all activations stay there."""
    return int(1.2 * model.weights_bytes) + calibration_bytes(model, job, tokens)


def calibration_bytes(model: Checkpoint, job: Job, tokens: int) -> int:
    """The same without the weights."""
    hidden = model.config.get("hidden_size", 4096)
    widest = model.config.get("intermediate_size", 4 * hidden)
    experts = (
        model.config.get("num_experts", 0) * model.config.get("moe_intermediate_size", widest) ** 2
    )
    activations = 2 * tokens * (3 * hidden + 2 * widest * (job.scheme == "awq"))
    batch = 16 * min(tokens, BATCH_TOKENS) * widest
    if job.scheme == "autoround":  # the activations stay in main memory, and a batch has gradients
        activations, batch = 0, 4 * batch
    hessians = (
        4 * (5 * widest**2 + experts + 8 * hidden * widest) * (job.scheme not in ("awq", "fp8"))
    )
    return int(activations + batch + hessians + 2 * GIB)
