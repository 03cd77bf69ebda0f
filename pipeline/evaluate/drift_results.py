"""Drift figures, and the verdict on them."""

from pipeline.findings import Finding, Rule
from pipeline.recipe import Quality
from pipeline.record import Record

GENERAL_WARNING = 0.25

GENERAL_DRIFT = Rule(
    "general-drift",
    "warning",
    "An artifact can hold up on the fine-tune's own data and still lose general ability.",
    "Raise calibration.general_share, or gate on it with quality.max_general_kl.",
)
NO_USER_DATA = Rule(
    "no-user-data",
    "warning",
    "Without data, calibration, drift and the benchmark use general text, which says little about "
    "the fine-tune's own task. Retention is then reported and not gated.",
    "Set data to a file of training or production examples.",
)
NEVER_STOPS = Rule(
    "never-stops",
    "error",
    "After a finished answer from the held-out data, the tuned model must give its stop tokens a "
    "real chance. It doesn't when training masked them as padding, or never saw them.",
    "Train again with a pad token that differs from eos, and with the end-of-turn token in the "
    "labels. No change to the files repairs it.",
)
SELDOM_STOPS = Rule(
    "seldom-stops",
    "warning",
    "Fewer than half of the tuned model's own answers end within the token limit, so the check "
    "that a server's answers stop has little to compare with.",
    "If your answers are that long, raise quality.generation_tokens. If they are not, the model "
    "rambles: check that training had the end-of-turn token in its labels.",
)
NO_ANSWERS = Rule(
    "no-answers-scored",
    "warning",
    "Drift on prompts or plain text says less about what the model will write than drift on "
    "answers does, and quality.max_answer_kl can't be applied.",
    "Use rows that end with the assistant's answer.",
)
RULES = [NEVER_STOPS, SELDOM_STOPS, GENERAL_DRIFT, NO_ANSWERS, NO_USER_DATA]


class WorstToken(Record):
    kl: float
    context: str
    expected: str
    got: str


class Drift(Record):
    """Over the whole vocabulary, at each scored token. KL is KL(reference, candidate), in nats."""

    kl_mean: float
    kl_interval: tuple[float, float] | None  # 95%, over rows; None for a single row
    kl_p99: float
    top1: float
    perplexity_ratio: float
    tokens: int
    worst: list[WorstToken] = []


class Drifts(Record):
    held_out: Drift
    general: Drift | None = None
    answers: Drift | None = None  # the answers' tokens among `held_out`; None if no row has one


class Verdict(Record):
    passed: bool
    reasons: list[str]
    held_out: Drift
    general: Drift | None
    retention: float | None
    findings: list[Finding]
    answers: Drift | None = None

    def without_text(self) -> "Verdict":
        """The same figures without the worst tokens, which quote the user's data."""
        parts = {name: part for name, part in self if isinstance(part, Drift)}
        return self.model_copy(
            update={name: part.model_copy(update={"worst": []}) for name, part in parts.items()}
        )


def judge(
    drifts: Drifts, quality: Quality, effect_kl: float | None = None, from_user: bool = True
) -> Verdict:
    """`effect_kl` is KL(tuned, base) on the same rows."""
    own, general, reasons, findings = drifts.held_out, drifts.general, [], []
    if not own.kl_mean <= quality.max_kl:
        reasons.append(f"mean KL {own.kl_mean:.3g} is above {quality.max_kl:g}")
    if not own.top1 >= quality.min_top1:
        reasons.append(f"top-1 agreement {own.top1:.1%} is below {quality.min_top1:.1%}")
    answers, answer_limit = drifts.answers, quality.answer_kl_limit
    if answers and not answers.kl_mean <= answer_limit:
        reasons.append(f"mean KL on the answers {answers.kl_mean:.3g} is above {answer_limit:g}")
    if from_user and not answers:
        findings.append(
            NO_ANSWERS.found(
                "The held-out rows are prompts or plain text, so no answer was scored."
            )
        )
    retention = 1 - own.kl_mean / effect_kl if effect_kl else None
    least = quality.min_retention if from_user else None
    if retention is not None and least is not None and retention < least:
        reasons.append(
            f"retention {retention:.0%} is below {least:.0%}: quantizing moved it by a KL of "
            f"{own.kl_mean:.3g}, and the fine-tune itself is only {effect_kl:.3g} from the base"
        )
    if general and quality.max_general_kl and not general.kl_mean <= quality.max_general_kl:
        limit = quality.max_general_kl
        reasons.append(f"mean KL on general text {general.kl_mean:.3g} is above {limit:g}")
    elif general and not quality.max_general_kl and general.kl_mean > GENERAL_WARNING:
        message = f"Mean KL on general text is {general.kl_mean:.3g}."
        findings.append(GENERAL_DRIFT.found(message, kl=general.kl_mean))
    return Verdict(
        passed=not reasons,
        reasons=reasons,
        held_out=own,
        answers=answers,
        general=general,
        retention=retention,
        findings=findings,
    )
