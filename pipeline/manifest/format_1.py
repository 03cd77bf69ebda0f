"""Format 1 of manifest.json, as tuneship 0.1.0 wrote it. Frozen: never change these types.

They import nothing from the rest of tuneship, so that its classes can change while stored
manifests still open. schema.py says what each field means.
"""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
)

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=96)]
FileName = Annotated[str, StringConstraints(pattern=r"^[\w][\w .+-]*$", max_length=200)]
FlagName = Annotated[str, StringConstraints(pattern=r"^[a-z][A-Za-z0-9_.-]*$")]
Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Origin(Frozen):
    name: str
    digest: str


class AdapterLineage(Origin):
    weight: float = 1.0


class Finding(Frozen):
    rule: str
    severity: Literal["error", "warning", "info"]
    message: str
    fix: str
    values: dict[str, Any] = {}
    fixable: bool = False


class Lineage(Frozen):
    base: Origin
    adapters: list[AdapterLineage]
    data: Origin | None
    libraries: dict[str, str]
    merge_kl: float | None
    fixes: list[Finding]


class FileDigest(Frozen):
    sha256: str
    size: int


class WorstToken(Frozen):
    kl: float
    context: str
    expected: str
    got: str


class Drift(Frozen):
    kl_mean: float
    kl_interval: tuple[float, float] | None
    kl_p99: float
    top1: float
    perplexity_ratio: float
    tokens: int
    worst: list[WorstToken] = []


class Verdict(Frozen):
    passed: bool
    reasons: list[str]
    held_out: Drift
    general: Drift | None
    retention: float | None
    findings: list[Finding]


class Weights(Frozen):
    scheme: str
    format: str
    group_size: int | None = None
    kept_layers: list[int] = []
    files: Annotated[dict[FileName, FileDigest], Field(min_length=1)]
    drift: Verdict | None


class Device(Frozen):
    name: str
    capability: int
    memory_bytes: int
    bandwidth_gbps: float | None = None
    tflops: float | None = None
    avx512: bool = True


class Machine(Frozen):
    device: Device
    count: int = 1
    driver: str | None = None
    cuda: int | None = None


class Flag(Frozen):
    name: FlagName
    value: Any
    reason: str


class Startup(Frozen):
    kernels: list[str] = []
    attention: str | None = None
    weights_bytes: int | None = None
    kv_tokens: int | None = None
    kv_bytes: int | None = None
    context: int | None = None
    padded: bool = False
    cuda_graphs: bool = False


class Slo(Frozen):
    ttft_ms: PositiveFloat | None = None
    tpot_ms: PositiveFloat | None = None
    attainment: Annotated[float, Field(gt=0, le=1)] = 0.95


class Workload(Frozen):
    preset: Literal["chat", "long-documents", "batch"] | None = None
    objective: Literal["goodput", "latency", "throughput"] | None = None
    slo: Slo = Field(default_factory=Slo)
    concurrency: PositiveInt | None = None
    rate: PositiveFloat | None = None
    input_tokens: PositiveInt | None = None
    output_tokens: Annotated[int, Field(ge=2)] | None = None
    prefix_tokens: NonNegativeInt = 0
    trace: str | None = None


class Lengths(Frozen):
    input_tokens: int
    output_tokens: int
    longest: int
    prefix_tokens: int = 0
    sample: list[tuple[int, int]]


class ServedDrift(Frozen):
    top1: float
    perplexity_ratio: float
    answers: int
    stopped: int
    reference_stopped: int
    degenerate: int
    reference_degenerate: int


class Estimate(Frozen):
    value: float
    low: float | None = None
    high: float | None = None


class Latency(Frozen):
    mean: float
    p50: Estimate
    p95: Estimate
    p99: Estimate


class ServerSide(Frozen):
    queue_ms: float
    prefill_ms: float
    decode_ms: float
    preemptions: int
    prefix_hit_share: float
    kv_use: float | None = None


class Figures(Frozen):
    streams: int | None = None
    rate: float | None = None
    requests: int
    failures: int
    first_failure: str | None = None
    requests_per_s: float
    tokens_per_s: Estimate
    ttft: Latency | None
    tpot: Latency | None
    itl: Latency | None
    end_to_end: Latency | None
    attainment: float
    client_bound: bool
    server: ServerSide | None = None
    rounds: list[dict[str, float]] = []


class Measurement(Frozen):
    objective: str
    score: Estimate
    meets_slo: bool
    complete: bool = True
    rounds: list[float] = []
    figures: Figures
    curve: list[Figures] = []
    first_request_ms: float | None = None


class Profile(Frozen):
    name: Name
    weights: Name
    machine: Machine
    vllm: str
    vllm_tested: bool
    flags: list[Flag]
    env: dict[Variable, str]
    startup: Startup
    workload: Workload
    lengths: Lengths
    served_drift: ServedDrift
    measured: Measurement
    baseline: Measurement | None
    measured_at: str
    why: str


class Manifest(Frozen):
    format_version: Literal[1] = 1
    name: Name
    lineage: Lineage
    weights: dict[Name, Weights]
    profiles: Annotated[list[Profile], Field(min_length=1)]
