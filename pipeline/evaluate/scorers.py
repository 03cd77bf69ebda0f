"""The built-in scorers. Each compares an answer with the expected one, and gives 0 to 1."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from pipeline.data.reply import Reply

MOST_ROWS = 0.9  # `auto` picks a scorer that suits this share of the rows
SHORT_WORDS, SHORT_BYTES = 5, 48
# A minus that follows a word or a digit is a hyphen or a subtraction.
NUMBER = re.compile(
    r"(?P<minus>(?<![A-Za-z\d)])-)?[$€£]?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})\b)?(?:/(?P<denominator>\d+))?"
)
# Words after the number make it a Markdown heading, unless the text ends there.
FINAL_ANSWER = re.compile(
    r"####[ \t]*(?P<after>[-$€£]*[\d.](?:[\d.,/%]*[ \t]*$|.*\Z))"
    r"|\\boxed\{(?P<boxed>(?:[^{}]|\{[^{}]*\})*)",
    re.M,
)
LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
CODE_FENCE = re.compile(r"```\w*\s*(.*?)```", re.S)


def _normalized(text: str) -> str:
    """Without differences of letter case, spacing, Unicode form, or a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".。")


def exact(answer: Reply, expected: Reply) -> float:
    return float(_normalized(answer.content) == _normalized(expected.content))


def contains(answer: Reply, expected: Reply) -> float:
    """The expected text is in the answer, and not as part of a longer Latin word or number."""
    if not (wanted := _normalized(expected.content)):
        return exact(answer, expected)
    before = r"(?<![a-z0-9])(?<!\d[.,])" if re.match("[a-z0-9]", wanted[0]) else ""
    after = r"(?![a-z0-9]|[.,]\d)" if re.match("[a-z0-9]", wanted[-1]) else ""
    return float(bool(re.search(before + re.escape(wanted) + after, _normalized(answer.content))))


def _marked_number(text: str) -> re.Match[str] | None:
    marked = (NUMBER.search(one["after"] or one["boxed"]) for one in FINAL_ANSWER.finditer(text))
    return next(filter(None, reversed([*marked])), None)


def _plain_digits(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    return LATEX_FRACTION.sub(r"\1/\2", re.sub(r"\{,\}|,\\!|\\,", ",", text)).replace(r"\$", "$")


def final_number(text: str) -> Fraction | None:
    """The number after `####` or in `\\boxed{}`, and otherwise the last one."""
    text = _plain_digits(text)
    if not (found := _marked_number(text) or next(reversed([*NUMBER.finditer(text)]), None)):
        return None
    try:
        value = Fraction(f"{found['digits'].replace(',', '')}e{found['exponent'] or 0}")
        return (-value if found["minus"] else value) / int(found["denominator"] or 1)
    except (ValueError, ZeroDivisionError):  # ValueError: more digits than Python converts
        return None


def number(answer: Reply, expected: Reply) -> float:
    if (wanted := final_number(expected.content)) is None:
        return exact(answer, expected)
    return float(final_number(answer.content) == wanted)


def _canonical(value: Any) -> str:
    """JSON in which the order of keys doesn't matter, 1.0 is 1, and true is not."""

    def whole(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    return json.dumps(json.loads(json.dumps(value), parse_float=whole), sort_keys=True)


def json_in(text: str) -> str | None:
    """The text's JSON in a canonical form: the whole text, or else its last code fence."""
    for candidate in (text, *reversed(CODE_FENCE.findall(text))):
        try:
            return _canonical(json.loads(candidate))
        except (ValueError, RecursionError):
            continue
    return None


def same_json(answer: Reply, expected: Reply) -> float:
    if (wanted := json_in(expected.content)) is None:
        return exact(answer, expected)
    return float(json_in(answer.content) == wanted)


def tool_call(answer: Reply, expected: Reply) -> float:
    """1 for the same calls in any order, and a half for the right tools with other arguments.

    Arguments that are free text seldom match, and would otherwise hide the choice of tool.
    """
    made, wanted = (
        sorted((call.name, _canonical(call.arguments or {})) for call in reply.tool_calls)
        for reply in (answer, expected)
    )
    same_tools = [name for name, _ in made] == [name for name, _ in wanted]
    return (same_tools + (made == wanted)) / 2


def chrf(answer: Reply, expected: Reply) -> float:
    """The F-score of character n-grams, which needs no word breaks and so suits any language."""
    from sacrebleu.metrics.chrf import CHRF

    if not expected.content.strip():
        return exact(answer, expected)
    given, wanted = (unicodedata.normalize("NFC", one.content) for one in (answer, expected))
    return min(1.0, float(CHRF().sentence_score(given, [wanted]).score) / 100)


SCORERS: dict[str, Callable[[Reply, Reply], float]] = {
    "exact": exact,
    "number": number,
    "contains": contains,
    "json": same_json,
    "tool-call": tool_call,
    "chrf": chrf,
}


def _has_final_number(text: str) -> bool:
    plain = _plain_digits(text).strip()
    return bool(_marked_number(plain) or NUMBER.fullmatch(plain.rstrip(".%")))


def choose_scorer(expected: Sequence[Reply]) -> tuple[str, str]:
    """The scorer that suits these answers, and why."""
    texts = [reply.content for reply in expected if not reply.tool_calls]

    def most(suits: Callable[[str], bool]) -> bool:
        return sum(map(suits, texts)) >= MOST_ROWS * len(texts)

    if len(texts) <= MOST_ROWS * len(expected):
        return "tool-call", f"{len(expected) - len(texts)} of them expect tool calls"
    if most(lambda text: (json_in(text) or "").startswith(("{", "["))):
        return "json", "their answers are JSON"
    if most(_has_final_number):
        return "number", "their answers end in a number"
    if most(
        lambda text: (
            len(text.split()) <= SHORT_WORDS and len(text.encode(errors="replace")) <= SHORT_BYTES
        )
    ):
        return "exact", "their answers are short"
    return "chrf", "their answers are free text"
