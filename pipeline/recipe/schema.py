"""The keys of a recipe.

docs/recipe-reference.md comes from the docstrings here and in engines.py.
"""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from pipeline.recipe.engines import EngineEntry, EngineSettings
from pipeline.recipe.section import (
    NAME_PATTERN,
    Lower,
    Name,
    Section,
    as_list,
    lower_case,
    normal_key,
    on_or_off,
    whole_number,
)

SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_p": (1e-9, 1),
    "top_k": (-1, 10**9),
    "min_p": (0, 1),
    "repetition_penalty": (1e-9, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "max_tokens": (1, 10**9),
}


def _sampling(given: dict[str, float]) -> dict[str, float]:
    settings = {normal_key(name): value for name, value in given.items()}
    for name, value in settings.items():
        if name not in SAMPLING_RANGES:
            raise ValueError(f"unknown key {name!r}. Known: {', '.join(SAMPLING_RANGES)}")
        low, high = SAMPLING_RANGES[name]
        if not low <= value <= high:
            raise ValueError(f"{name} is {value}, and must be from {low:g} to {high:g}")
        if name in ("top_k", "max_tokens"):
            settings[name] = int(value)
    return settings


Sampling = Annotated[dict[str, int | float], AfterValidator(_sampling)]
Share = Annotated[float, Field(ge=0, le=1)]
SchemeName = Literal[
    "bf16", "fp8", "fp8-static", "fp8-block", "int8", "awq", "gptq", "gptq8", "autoround",
    "nvfp4", "gguf-bf16", "gguf-f16", "gguf-q8_0", "gguf-q6_k", "gguf-q5_k_m", "gguf-q4_k_m",
    "gguf-q4_0", "gguf-iq4_xs", "gguf-q3_k_m",
]  # fmt: skip
Format = Literal["compressed-tensors", "native"]


class Adapter(Section):
    """A LoRA adapter to merge into the base."""

    path: str
    """A hub id, an adapter's folder, or a trainer's output folder."""
    weight: float = 1.0
    """The factor by which this adapter's LoRA update is multiplied."""


def _adapter(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


class Variant(Section):
    """A fine-tune that is served as an unmerged LoRA adapter. A path alone sets `path`."""

    path: str
    """A hub id, an adapter's folder, or a trainer's output folder."""
    data: str | None = None
    """A file or hub data set of rows that it was not trained on, which measure its accuracy and
    supply its requests. The default is the recipe's held-out rows."""


def _named_variants(value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError("give each variant the name that clients ask for, as in {acme: out/acme}")
    return value


VariantName = Annotated[str, Field(pattern=NAME_PATTERN, max_length=80)]


class Prebuilt(Section):
    """A checkpoint that another tool quantized, to check and race like any other candidate."""

    name: Name
    """The candidate's name in the report. It can't be `bf16`."""
    path: str
    """The hub id or folder of a checkpoint that AutoAWQ, AutoGPTQ or llm-compressor made from the
    same fine-tune."""


class Calibration(Section):
    """The text on which a quantizer chooses its scales and its rounding."""

    samples: PositiveInt = 128
    """The number of calibration windows. Rows are joined end to end, and cut into windows."""
    length: Annotated[int, Field(ge=16)] = 2048
    """The number of tokens in each window, or the model's context if that is shorter."""
    general_share: Share = 0.25
    """The share of windows that hold general text instead of your data, so that the quantized model
    keeps abilities that your data doesn't use."""
    general_data: str | None = None
    """A file or hub data set of general text. By default, the base model writes it."""
    group_size: Annotated[Literal[32, 64, 128] | None, BeforeValidator(whole_number)] = None
    """How many weights share one scale in `awq`, `gptq`, `gptq8` and `autoround`. Smaller
    groups drift less and take more bytes. Default: the largest that fits the model."""
    kv_scales: bool = False
    """Whether to calibrate scales for an FP8 KV cache. vLLM then uses such a cache by default."""
    seed: int = 0
    """The seed for splitting the data and for sampling general text."""


class Quality(Section):
    """How far a candidate's predictions may drift from those of the merged model."""

    max_kl: PositiveFloat = 0.10
    """The limit on the mean KL divergence from the merged model to the candidate, in nats for each
    token of the held-out rows."""
    max_answer_kl: PositiveFloat | None = None
    """The limit on mean KL over the answers' tokens alone. Default: a fifth of `max_kl`."""
    min_top1: Share = 0.88
    """The smallest share of positions at which both models must rank the same token first."""
    min_retention: Annotated[float, Field(le=1)] | None = 0.5
    """The smallest share of the fine-tune's effect that must remain, which is 1 - KL(merged,
    candidate) / KL(merged, base). With `null`, it is only reported."""
    max_general_kl: PositiveFloat | None = None
    """The limit on the mean KL divergence on general text. By default there is no limit, and a
    value above 0.25 gives a warning."""
    samples: PositiveInt = 64
    """The number of held-out rows on which drift is measured."""
    length: Annotated[int, Field(ge=16)] = 1024
    """The most tokens that are scored in each row: the answer, and then the prompt's end."""
    generations: PositiveInt = 16
    """The number of held-out prompts that each server answers. Its answers must stop about as often
    as the merged model's, and repeat themselves no more."""
    generation_tokens: Annotated[int, Field(ge=8)] = 256
    """The most tokens that each of those answers may have."""
    repair: bool = True
    """Whether to keep the most sensitive layers in 16 bits when a 4-bit candidate misses a
    limit, and recovery has not brought it within."""

    @property
    def answer_kl_limit(self) -> float:
        return self.max_answer_kl or self.max_kl / 5


class Evaluation(Section):
    """Accuracy on your own task, measured on each candidate's answers in the real engine."""

    data: str | None = None
    """A file or hub data set that the model was not trained on. Its rows then judge accuracy,
    drift and speed. Default: rows held out from `data`."""
    scorer: str = "auto"
    """`exact`, `number`, `contains`, `json`, `tool-call`, `chrf`, or your own function as
    `file.py:name`. `auto` chooses one that suits the rows, and `none` skips accuracy."""
    samples: PositiveInt | None = None
    """The most rows to score. Default: 2,000 on a GPU, and 64 on a CPU."""
    max_drop: Share = 0.03
    """A candidate is rejected if it is shown to score this much below the unquantized model.
    Scores run from 0 to 1, so 0.03 is three points."""
    sampling: Sampling = {}
    """How the scored answers are sampled. Default: greedy, with a `max_tokens` that leaves room
    for the rows' own answers."""


class Columns(Section):
    """A mapping for data whose columns tuneship doesn't recognize, or would read otherwise."""

    prompt: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """The column that holds the user's turn. Several are joined, with an empty line between."""
    answer: str | None = None
    """The column that holds the expected answer."""
    system: str | None = None
    """The column that holds the system prompt."""
    messages: str | None = None
    """The column that holds a whole conversation, in place of `prompt`."""
    reasoning: str | None = None
    """The column that holds the answer's reasoning."""
    tools: str | None = None
    """The column that holds the tools' definitions."""
    text: str | None = None
    """The column that holds plain text, in place of `prompt` and `answer`."""
    ignore: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """Columns that are not meant to reach the model."""


class Slo(Section):
    """The service-level objective (SLO): the latency that requests must stay within."""

    ttft_ms: PositiveFloat | None = None
    """The limit on the time to the first token (TTFT), in milliseconds. By default there is
    none."""
    tpot_ms: PositiveFloat | None = None
    """The limit on a request's mean time per output token (TPOT) after the first, in milliseconds.
    By default there is none."""
    attainment: Annotated[float, Field(gt=0, le=1)] = 0.95
    """The share of requests that must meet every limit."""


PRESETS = {
    "chat": {"input_tokens": 512, "output_tokens": 256, "prefix_tokens": 128},
    "long-documents": {"input_tokens": 6144, "output_tokens": 256, "concurrency": 8},
    "batch": {"input_tokens": 1024, "output_tokens": 128, "concurrency": 256},
}


class Workload(Section):
    """The traffic under which candidates are measured, and what the fastest means."""

    preset: Annotated[Literal["chat", "long-documents", "batch"], Lower] | None = None
    """Typical values for the lengths and the concurrency. A key that you give overrides its preset
    value."""
    objective: Annotated[Literal["goodput", "latency", "throughput"], Lower] | None = None
    """What the winner is best at. `throughput` is output tokens a second, `latency` is the mean
    time of a request, and `goodput` is the highest request rate that meets the SLO. The default is
    `goodput` if there is an SLO, and otherwise `throughput`."""
    slo: Slo = Slo()
    """The latency that requests must stay within."""
    concurrency: PositiveInt | None = None
    """The number of requests in flight at once. The default is 64 on a GPU and 4 on a CPU, or 1 for
    the latency objective."""
    rate: PositiveFloat | None = None
    """Requests a second, arriving at random, in place of a fixed concurrency. It needs the latency
    objective."""
    input_tokens: PositiveInt | None = None
    """The length of each prompt. By default, the prompts in the data are sent as they are."""
    output_tokens: Annotated[int, Field(ge=2)] | None = None
    """A fixed length for each answer. By default, probes send your own requests to the chat
    endpoint, and answers end where the model ends them."""
    prefix_tokens: NonNegativeInt = 0
    """How many of the `input_tokens` are the same in all prompts, as a system prompt is."""
    trace: str | None = None
    """A file of recorded requests, each with an `input_length` and an `output_length` in tokens. It
    takes the place of a preset and of the token counts."""
    sampling: Sampling = {}
    """Sampling for the probes' requests, as in `{temperature: 0.7}`. Default: each logged
    request's own, and else the model's generation config."""

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        keys = {normal_key(key): value for key, value in given.items() if value is not None}
        preset = PRESETS.get(str(lower_case(keys.get("preset"))), {})
        return given | {key: value for key, value in preset.items() if key not in keys}

    @property
    def has_slo(self) -> bool:
        return bool(self.slo.ttft_ms or self.slo.tpot_ms)

    @property
    def goal(self) -> str:
        return self.objective or ("goodput" if self.has_slo else "throughput")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.objective == "goodput" and not self.has_slo:
            raise ValueError("goodput needs an SLO, such as slo: {ttft_ms: 500, tpot_ms: 30}")
        if self.rate and self.goal != "latency":
            raise ValueError(f"rate goes with objective: latency, and this one is {self.goal}")
        if self.prefix_tokens and self.prefix_tokens >= (self.input_tokens or 0):
            raise ValueError("prefix_tokens is a part of input_tokens, so that must be larger")
        if self.trace and (self.input_tokens or self.output_tokens):
            raise ValueError("a trace gives the lengths; remove the preset or the token counts")
        return self


class Target(Section):
    """The hardware that will serve the model, and on which the race is run."""

    gpu: str | None = None
    """A card's name such as `A10`, a description such as `sm=8.6,memory=48`, or `cpu`. The default
    is this machine's. For any other, a run prepares the candidates and stops before the race."""
    count: PositiveInt = 1
    """The number of GPUs that one deployment uses."""
    max_memory_gib: PositiveFloat | None = None
    """The most memory that any step may use on each GPU, in GiB. By default there is no cap."""
    price_per_hour: PositiveFloat | None = None
    """What one GPU costs an hour, in any currency. With it, the result table and the report show
    the cost of a million output tokens, and `tuneship size` needs no `--price`."""


class PoolTarget(Target):
    """One of several targets, with the Prefect work pool that measures on it."""

    pool: Name
    """The Prefect work pool whose workers have this GPU."""
    workload: Workload | None = None
    """The workload for this target. The default is the recipe's."""


def _name_alone(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


class Speculation(Section):
    """Speculative decoding with a draft model. `auto`, `on` or `off` alone sets `mode`."""

    mode: Annotated[Literal["auto", "on", "off"], BeforeValidator(on_or_off)] = "auto"
    """`auto` trains a draft on a GPU where the plan predicts a gain for the workload. `on` trains
    one wherever the engine can use it. Either way, it ships only if it wins the race."""
    budget_s: Annotated[float, Field(ge=1, le=86400)] = 300
    """Seconds for making the draft: the model's answers, and then training on them."""
    draft: str | None = None
    """An existing draft to race, as a folder or a hub id. None is trained then."""
    start_from: str | None = None
    """A draft to go on training, or `scratch`. Default: that of the last release, if it has one."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.draft and self.start_from:
            raise ValueError("draft is raced as it is, and start_from is trained further; give one")
        return self


class Recovery(Section):
    """Distilling a 4-bit candidate that misses a gate. `auto`, `on` or `off` alone sets `mode`."""

    mode: Annotated[Literal["auto", "on", "off"], BeforeValidator(on_or_off)] = "auto"
    """`auto` recovers on a GPU only. `on` does so on a CPU too, where it suits only very small
    models."""
    budget_s: Annotated[float, Field(ge=1, le=86400)] = 120
    """Seconds for recovering one candidate. With little data it ends sooner."""


def _mode_alone(value: Any) -> Any:
    return {"mode": value} if isinstance(value, str | bool) else value


class Tuning(Section):
    """How much time the race spends on measuring and on trying flags."""

    probe_s: PositiveFloat = 3
    """How many seconds a probe, which is one short measurement, keeps sending requests."""
    rounds: Annotated[int, Field(ge=2)] = 3
    """The number of probes of a server each time that it is started."""
    starts: PositiveInt = 2
    """How many times the finalists and the baseline are started afresh, to confirm the winner. A
    close race gets up to three times as many starts."""
    flags: bool = True
    """Whether to try engine flags as well as candidates. Flags in `engine.flags` are never
    changed."""
    budget_s: PositiveFloat = 1800
    """After this many seconds, the race tries no more flags and adds no extra starts."""


class Recipe(Section):
    """What to ship, on which hardware, and where to publish it."""

    version: Literal[1] = 1
    """The version of the recipe format."""
    name: Name
    """The name under which the model is published and served. It may hold letters, digits, `.`, `_`
    and `-`."""
    base: str
    """The base model: a folder, or a hub id with an optional `@revision`."""
    adapters: Annotated[
        tuple[Annotated[Adapter, BeforeValidator(_adapter)], ...], BeforeValidator(as_list)
    ] = ()
    """The LoRA adapters to merge. Each is a path, or a section with a path and a weight. Several
    are summed into one model. With none, the base is shipped as it is."""
    variants: Annotated[
        dict[VariantName, Annotated[Variant, BeforeValidator(_adapter)]],
        BeforeValidator(_named_variants),
    ] = {}
    """Fine-tunes that are served side by side on one base, unmerged, each under its own name. Only
    vLLM serves them."""
    data: str | None = None
    """A file or hub data set of your examples. It is split into calibration text and held-out rows,
    which measure drift and supply the benchmark's prompts. Without it, general text is used."""
    columns: Columns = Columns()
    """Which column of your data holds what. Default: recognized by their names."""
    candidates: (
        Annotated[
            tuple[Annotated[SchemeName | Prebuilt, Lower], ...],
            BeforeValidator(as_list),
            Field(min_length=1),
        ]
        | None
    ) = None
    """The versions of the model that may win. Each is a quantization scheme, or a section that
    names a checkpoint which is already quantized. `bf16` is measured as the baseline even if it is
    not listed. The default is the schemes that suit the target."""
    format: Annotated[Format, Lower] = "compressed-tensors"
    """How quantized weights are stored. `native` means the layouts of AutoAWQ, AutoGPTQ and vLLM's
    FP8, for the schemes that have one."""
    context_length: PositiveInt | None = None
    """The context to serve, in tokens. The default is the model's own, or less if the KV cache
    can't hold that. For more than the model's own, YaRN rope scaling is written into its config."""
    trust_remote_code: bool = False
    """Whether Python files that come with the model may run."""
    ignore: Annotated[tuple[Annotated[str, Lower], ...], BeforeValidator(as_list)] = ()
    """The names of rules that are neither reported nor fixed."""
    calibration: Calibration = Calibration()
    """The text that the quantizers calibrate on."""
    quality: Quality = Quality()
    """The limits on drift from the merged model."""
    recovery: Annotated[Recovery, BeforeValidator(_mode_alone)] = Recovery()
    """Whether a 4-bit candidate that misses a gate is distilled against the merged model."""
    evaluation: Evaluation = Evaluation()
    """How accuracy on your own task is measured, and how much of it a candidate may lose."""
    workload: Workload = Workload()
    """The traffic to measure under, and the objective."""
    target: Target = Target()
    """The hardware that will serve the model."""
    targets: tuple[PoolTarget, ...] = ()
    """Several targets, in place of `target`. Each is raced on its own Prefect work pool, and one
    manifest holds all the winners."""
    engine: EngineSettings = EngineSettings()
    """vLLM's command, flags and environment."""
    engines: Annotated[
        tuple[Annotated[EngineEntry, BeforeValidator(_name_alone)], ...],
        BeforeValidator(as_list),
        Field(min_length=1),
    ] = Field(default=("vllm",), validate_default=True)
    """The engines to race. Each is a name, or a section with its settings. The baseline is the
    unquantized model on the first."""
    speculation: Annotated[Speculation, BeforeValidator(_mode_alone)] = Speculation()
    """Whether a draft model is trained and raced, and for how long."""
    tuning: Tuning = Tuning()
    """How much time the race spends."""
    publish: Annotated[tuple[str, ...], BeforeValidator(as_list)] | None = None
    """The registries to publish to: folders, or `hf://`, `mlflow://` and `oci://` addresses. The
    default is the folder `registry` in `--out`, and `[]` publishes nothing."""

    @model_validator(mode="after")
    def _one_kind_of_target(self) -> Self:
        if self.targets and self.target != Target():
            raise ValueError("give target or targets, not both")
        return self

    @model_validator(mode="after")
    def _distinct_candidates(self) -> Self:
        names = [c if isinstance(c, str) else c.name for c in self.candidates or ()]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"candidates lists {twice} twice")
        if any(isinstance(c, Prebuilt) and c.name == "bf16" for c in self.candidates or ()):
            raise ValueError("bf16 names the unquantized weights; give the checkpoint another name")
        return self

    @model_validator(mode="after")
    def _consistent_engines(self) -> Self:
        names = [entry.name for entry in self.engines]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"engines lists {twice} twice")
        if self.engine != EngineSettings():
            if "vllm" not in names:
                raise ValueError(
                    "engine holds vLLM's settings, and engines doesn't list vllm. Move them into "
                    f"the entry that they are meant for, as in {{name: {names[0]}, flags: ...}}"
                )
            if self.engines[names.index("vllm")].settings != EngineSettings():
                raise ValueError("give vLLM's settings in engine or in engines, not in both")
        prebuilt = [c.name for c in self.candidates or () if isinstance(c, Prebuilt)]
        known = [*get_args(SchemeName), *prebuilt]
        for entry in self.engines:
            for name in entry.candidates or ():
                if name not in map(str.lower, known):
                    raise ValueError(
                        f"the engine {entry.name} lists the unknown candidate {name!r}. "
                        f"Known: {', '.join(known)}"
                    )
        return self

    @model_validator(mode="after")
    def _servable_variants(self) -> Self:
        names = [name.lower() for name in self.variants]
        if self.name.lower() in names:
            raise ValueError(
                f"the base is served as {self.name}, so no variant can have that name. Rename one"
            )
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"variants lists {twice} twice, in different letter cases")
        others = [entry.name for entry in self.engines if entry.name != "vllm"]
        if self.variants and others:
            raise ValueError(
                f"only vLLM serves variants, and engines lists {others[0]}. Remove it, or give "
                "each fine-tune a recipe of its own, with its adapter under adapters"
            )
        return self

    @property
    def has_bare_base(self) -> bool:
        """Its fine-tunes are all variants, so the model under them has not learned the task."""
        return bool(self.variants) and not self.adapters

    def on_engine(self, name: str) -> Self:
        """The recipe as one of its engines sees it: alone, and with its settings in `engine`."""
        entry = next(entry for entry in self.engines if entry.name == name)
        if name == "vllm" and self.engine != EngineSettings():
            entry = entry.model_copy(update=dict(self.engine))
        return self.model_copy(update={"engine": entry.settings, "engines": (entry,)})
