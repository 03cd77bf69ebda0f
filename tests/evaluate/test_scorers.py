import pytest

from pipeline.data.reply import Reply, ToolCall
from pipeline.evaluate.answers import split_reasoning
from pipeline.evaluate.scorers import SCORERS, choose_scorer


@pytest.mark.parametrize(
    ("scorer", "answer", "expected", "right"),
    [
        ("exact", " Billing.\n", "billing", True),
        ("exact", "cafe\u0301", "café", True),
        ("exact", "billing issue", "billing", False),
        ("exact", "C", "C++", False),
        ("number", "3 * 4 = 12\n#### 1,234\nThat took 2 steps.", "#### 1234", True),
        ("number", "So it costs $1,234.50.", "#### 1234.5", True),
        ("number", "#### 1. Add\n#### 2. Double\nThe answer is 18.", "#### 18", True),
        ("number", r"\boxed{\frac{1}{2}} after 3 tries", "0.5", True),
        ("number", r"\boxed{\$1{,}000}", "1000", True),
        ("number", "It falls to \N{MINUS SIGN}5", "#### -5", True),
        ("number", "A loss: -$5", "-5", True),
        ("number", "答案是-5", "-5", True),
        ("number", "It is 5", "#### -5", False),
        ("number", "pages 3-5", "5", True),
        ("number", "about .5", "0.50", True),
        ("number", "#### 72", "72 / 2 = 36\n#### 36", False),
        ("number", "100000000000000001", "100000000000000000", False),
        ("number", "I don't know", "0", False),
        ("number", "1/0", "1", False),
        ("number", "9" * 5000, "9", False),
        ("contains", "It is Paris, of course", "paris", True),
        ("contains", "首都是北京。", "北京", True),
        ("contains", "I do not know", "no", False),
        ("contains", "It is 12.5", "12", False),
        ("json", 'Here:\n```json\n{"b": [1.0], "a": null}\n```', '{"a": null, "b": [1]}', True),
        ("json", '{"a": true}', '{"a": 1}', False),
        ("json", "[2, 1]", "[1, 2]", False),
        ("json", '{"a": 1', '{"a": 1}', False),
        ("chrf", "Привет, мир", "Привет, мир", True),
        ("chrf", "你好", "你好", True),
        ("chrf", "", "Hello", False),
    ],
    ids=lambda value: str(value)[:24],
)
def test_text_scorers(scorer, answer, expected, right):
    assert SCORERS[scorer](Reply(content=answer), Reply(content=expected)) == right


def test_chrf_gives_more_to_the_closer_answer():
    close, far = (
        SCORERS["chrf"](Reply(content=text), Reply(content="The parcel arrives on Monday."))
        for text in ("Your parcel arrives Monday.", "We have no record of that.")
    )
    assert 0 < far < close < 1


def calls(*arguments):
    return Reply(tool_calls=[ToolCall(name="weather", arguments=one) for one in arguments])


def test_tool_calls_match_in_any_order_and_the_right_tool_is_half():
    oslo, rome, score = {"city": "Oslo", "days": 2}, {"city": "Rome"}, SCORERS["tool-call"]
    assert score(calls(rome, {"days": 2.0, "city": "Oslo"}), calls(oslo, rome)) == 1
    assert score(calls(oslo), calls(oslo, rome)) == score(calls(rome, rome), calls(rome)) == 0
    assert score(calls(oslo), calls(rome)) == 0.5
    assert score(Reply(content="Hello"), Reply(content="Hi")) == 1
    assert score(calls(rome), Reply(content="Hi")) == 0


@pytest.mark.parametrize(
    ("scorer", "expected"),
    [
        ("tool-call", [calls({}), Reply(content="Hi")]),
        ("json", [Reply(content='{"total": 3}')]),
        ("number", [Reply(content="2 + 2 = 4\n#### 4"), Reply(content="-7.5")]),
        ("exact", [Reply(content="billing"), Reply(content="route 66")]),
        ("chrf", [Reply(content="Your parcel left today, and it will arrive on May 3")]),
        ("chrf", [Reply(content="#### 1. Unplug it\nThen wait for a minute, and plug it in.")]),
        ("chrf", [Reply(content="您的包裹今天已经发出了预计将会在下周一送到您的家中")]),
    ],
)
def test_auto_picks_by_the_expected_answers(scorer, expected):
    assert choose_scorer(expected)[0] == scorer


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("<think>\n7?\n</think>\n\n8", ("7?", "8")),
        ("7?</think>8", ("7?", "8")),
        ("[THINK]7?[/THINK]8", ("7?", "8")),
        ("<think>7?", ("7?", "")),
        ("8", ("", "8")),
    ],
)
def test_reasoning_is_split_from_the_answer(text, parts):
    assert split_reasoning(text) == parts
