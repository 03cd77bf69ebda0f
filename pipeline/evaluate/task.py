"""The user's task: the rows that a server answers, and how its answers are scored."""

import difflib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from pipeline.data.corpus import Row
from pipeline.data.reply import Reply
from pipeline.data.rows import text_of
from pipeline.errors import BadInput
from pipeline.evaluate.accuracy_results import Accuracy
from pipeline.evaluate.answers import Answers, AnswersEvaluator, ServedAnswer, split_reasoning
from pipeline.evaluate.comparison import score_interval
from pipeline.evaluate.scorers import SCORERS, choose_scorer, final_number, json_in, tool_call
from pipeline.evaluate.user_scorer import load_user_scorer
from pipeline.findings import Finding, Rule
from pipeline.recipe.schema import Evaluation
from pipeline.record import Record
from pipeline.runtime.files import digest_of

BYTES_A_TOKEN = 3  # on the low side, for rows that were read with no tokenizer
SHOWN_CHARACTERS = 400
MANY_CUT_OFF = 0.1

REFUSED = Rule(
    "requests-refused",
    "warning",
    "A request that the server refuses scores 0, so the score says less about the model.",
    "The log has the server's message. Correct the rows, or the server's flags.",
)
CUT_OFF = Rule(
    "answers-cut-off",
    "warning",
    "An answer that reaches the token limit is scored as it stands, and is usually wrong.",
    "Raise evaluation.sampling.max_tokens or --max-tokens, and check that the model stops.",
)
TRAINING_DATA = Rule(
    "scored-on-training-data",
    "warning",
    "A model scores higher on rows that it was trained on than it will in production.",
    "Score it on rows that it has not seen.",
)
RULES = [REFUSED, CUT_OFF, TRAINING_DATA]


@dataclass(frozen=True)
class _Defaults:
    samples: int
    concurrency: int
    least_max_tokens: int
    reasoning_max_tokens: int


ON_GPU, ON_CPU = _Defaults(2000, 256, 512, 8192), _Defaults(64, 8, 128, 1024)


class ChangedAnswer(Record):
    """A row that two servers scored differently, shortened for the local report."""

    prompt: str
    expected: str
    reference: str
    candidate: str
    reference_score: float
    candidate_score: float


def _expected(row: Row) -> Reply:
    answer = row.answer or Reply()
    return answer.model_copy(update={"content": split_reasoning(answer.content)[1]})


def _as_text(reply: Reply) -> str:
    if isinstance(reply, ServedAnswer) and reply.refusal:
        return f"Refused: {reply.refusal}"
    calls = (
        f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})"
        for call in reply.tool_calls
    )
    return "\n".join([reply.content, *calls]).strip()


def _shortened(text: str) -> str:
    """Keeps both ends, since an answer's result is often its last line."""
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"


@dataclass(frozen=True)
class Task:
    evaluator: AnswersEvaluator
    scorer: str | None  # a built-in's name, or where the user's function is
    scorer_name: str | None  # as a manifest records it
    description: str

    @property
    def rows(self) -> Sequence[Row]:
        return self.evaluator.rows

    def cache_key(self) -> object:
        return {"answers": self.evaluator.cache_key(), "scorer": self.scorer_name}

    def row_scores(self, answers: Answers) -> list[float]:
        """A score for each row, or none at all if the task has no scorer."""
        if not self.scorer:
            return []
        built_in = SCORERS.get(self.scorer)
        users = None if built_in else load_user_scorer(self.scorer)

        def score(row: Row, answer: ServedAnswer) -> float:
            expected = _expected(row)
            if answer.refusal:
                return 0.0
            if users:
                return users(answer, expected, row)
            return (built_in if built_in and not expected.tool_calls else tool_call)(
                answer, expected
            )

        return [round(score(*pair), 4) for pair in zip(self.rows, answers.rows, strict=True)]

    def score(self, answers: Answers) -> Accuracy | None:
        if not self.scorer_name:
            return None
        scores, ids = self.row_scores(answers), [row.id for row in self.rows]
        return Accuracy(
            scorer=self.scorer_name,
            score=fmean(scores),
            interval=score_interval(scores),
            samples=len(scores),
            rows_digest=digest_of(sorted(ids))[:16],
            row_scores=dict(zip(ids, scores, strict=True)),
            cut_off=sum(answer.cut_off for answer in answers.rows),
            max_tokens=answers.max_tokens or self.evaluator.max_tokens,
        )

    def findings(self, answers: Answers, server: str = "The server") -> list[Finding]:
        """Warnings that the score understates the model. They quote none of the user's text."""
        found, count = [], len(answers.rows)
        if refused := sum(bool(answer.refusal) for answer in answers.rows):
            found.append(REFUSED.found(f"{server} refused {refused} of {count} requests."))
        if (cut_off := sum(answer.cut_off for answer in answers.rows)) > MANY_CUT_OFF * count:
            found.append(
                CUT_OFF.found(f"{server} reached the token limit in {cut_off} of {count} answers.")
            )
        return found

    def changed_answers(
        self, reference: Answers, candidate: Answers, most: int = 10
    ) -> list[ChangedAnswer]:
        """The rows whose scores differ, with the greatest loss first."""
        before, after = self.row_scores(reference), self.row_scores(candidate)
        changed = [at for at in range(len(before)) if before[at] != after[at]]
        return [
            ChangedAnswer(
                prompt=_shortened(_last_turn(self.rows[at])),
                expected=_shortened(_as_text(_expected(self.rows[at]))),
                reference=_shortened(_as_text(reference.rows[at])),
                candidate=_shortened(_as_text(candidate.rows[at])),
                reference_score=before[at],
                candidate_score=after[at],
            )
            for at in sorted(changed, key=lambda at: after[at] - before[at])[:most]
        ]


def _last_turn(row: Row) -> str:
    return text_of(row.request["messages"][-1]) if row.request else ""


def default_samples(evaluation: Evaluation, cpu: bool) -> int:
    return evaluation.samples or (ON_CPU if cpu else ON_GPU).samples


def _scorer_named(name: str) -> str:
    if ":" in name:
        return name.strip()
    known, spelled = [*SCORERS, "auto", "none"], name.strip().lower().replace("_", "-")
    if spelled not in known:
        hint = "".join(
            f" Did you mean {one}?" for one in difflib.get_close_matches(spelled, known, 1)
        )
        raise BadInput(
            f"There is no scorer {name!r}.{hint} Use {', '.join(known)}, or your own function "
            "as file.py:function."
        )
    return spelled


def refuse_bad_scorer(name: str) -> None:
    """Raise BadInput for an unknown name, or for a function that doesn't load."""
    if ":" in (scorer := _scorer_named(name)):
        load_user_scorer(scorer)


def _refuse_unsuited(scorer: str, expected: Sequence[Reply]) -> None:
    read = {"number": final_number, "json": json_in}.get(scorer)
    if read and all(read(reply.content) is None for reply in expected):
        raise BadInput(
            f"The {scorer} scorer finds no {scorer} in any expected answer, such as "
            f"{expected[0].content[:60]!r}. Try {choose_scorer(expected)[0]}."
        )


def _fits(row: Row, context: int) -> bool:
    return row.prompt_length < context and len(row.tokens) <= context


def _answer_tokens(row: Row) -> int:
    if row.tokens or not row.answer:
        return len(row.tokens) - row.prompt_length
    text = row.answer.reasoning + _as_text(row.answer)
    return len(text.encode(errors="replace")) // BYTES_A_TOKEN


def _evaluator(
    rows: Sequence[Row], evaluation: Evaluation, context: int, cpu: bool
) -> AnswersEvaluator:
    defaults = ON_CPU if cpu else ON_GPU
    lengths = sorted(map(_answer_tokens, rows))
    roomy = max(defaults.least_max_tokens, 2 * lengths[math.ceil(0.99 * len(lengths)) - 1])
    given = int(evaluation.sampling.get("max_tokens", 0))
    return AnswersEvaluator(
        rows=rows,
        max_tokens=min(given or roomy, context),
        context=context,
        concurrency=defaults.concurrency,
        sampling=evaluation.sampling,
        reasoning_max_tokens=0 if given else min(defaults.reasoning_max_tokens, context),
    )


def task_for(
    rows: Sequence[Row], evaluation: Evaluation, *, context: int, cpu: bool
) -> Task | None:
    """The task that held-out rows make. None if no row has a chat request that fits the context."""
    scorer = _scorer_named(evaluation.scorer)
    asked = [*{row.id: row for row in rows if row.request}.values()]
    fitting = [row for row in asked if _fits(row, context)]
    if not fitting:
        return None
    answered = [row for row in fitting if row.answer]
    samples = default_samples(evaluation, cpu)
    if scorer == "none" or not answered:
        why = "the scorer is none" if answered else "no row has an expected answer"
        evaluator = _evaluator(fitting[:samples], evaluation, context, cpu)
        return Task(evaluator, None, None, f"Accuracy is not scored, because {why}.")

    expected, reason = [_expected(row) for row in answered[:samples]], "it was asked for"
    if scorer == "auto":
        scorer, reason = choose_scorer(expected)
    _refuse_unsuited(scorer, expected)
    name = scorer if scorer in SCORERS else load_user_scorer(scorer).name
    description = f"{len(expected):,} rows are scored with {name}, because {reason}."
    if scorer == "tool-call":
        description += " The right tool with other arguments scores a half."
    if too_long := len(asked) - len(fitting):
        description += f" Left out as longer than the context of {context:,} tokens: {too_long:,}."
    if unanswered := len(fitting) - len(answered):
        description += f" Left out for having no expected answer: {unanswered:,}."
    return Task(_evaluator(answered[:samples], evaluation, context, cpu), scorer, name, description)
