"""Every part of a row reaches the model, or is named in a refusal or in the log."""

import json
import logging

import pytest

from pipeline.data.reading import read_examples
from pipeline.errors import BadInput
from pipeline.recipe import Columns
from pipeline.runtime import progress


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.fixture
def read(tmp_path):
    def read(content, name="rows.jsonl", **columns):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_text(text)
        return read_examples(tmp_path / name, Columns(**columns))

    return read


def texts(examples):
    return sorted([message["content"] for message in one.messages] for one in examples)


Q, A = turn("user", "Q"), turn("assistant", "A")
PROSE = "The parcel left the depot on Monday and has not been seen since."
RESPONSE = {"choices": [{"message": A | {"refusal": None}, "finish_reason": "stop"}]}
LAYOUTS = [
    ({"chosen": [Q, A], "rejected": [Q, turn("assistant", "B")]}, [Q, A]),
    ({"prompt": "Q", "chosen": [Q, A]}, [Q, A]),
    ({"prompt": [Q], "chosen": [A]}, [Q, A]),
    ({"conversations": [Q], "chosen": {"from": "gpt", "value": "A"}}, [Q, A]),
    ({"question": "Q", "chosen": "A", "rejected": "B"}, [Q, A]),
    ({"problem": "Q", "solution": "A", "answer": "1"}, [Q, A]),
    ({"prompt": "Q", "messages": [Q, A]}, [Q, A]),
    ({"instruction": "Q", "output": "A", "text": f"{PROSE} Q A"}, [Q, A]),
    ({"instruction": "Q", "input": "A", "output": "A"}, [turn("user", "Q\n\nA"), A]),
    ({"prompt": f"Say: {PROSE}", "question": PROSE}, [turn("user", f"Say: {PROSE}")]),
    ({"text": "Q", "response": "A"}, [Q, A]),
    ({"prompt": [Q]}, [Q]),
    ({"question": "Q"}, [Q]),
    ({"custom_id": "1", "body": {"messages": [Q]}}, [Q]),
    ({"request": json.dumps({"messages": [Q]}), "response": json.dumps(RESPONSE)}, [Q, A]),
    ({"body": {"messages": [Q]}, "response": {"status_code": 200, "body": RESPONSE}}, [Q, A]),
    ({"request": {"messages": [Q]}, "response": {"error": {"code": 429}}}, [Q]),
    ({"contents": [{"role": "user", "parts": [{"text": "Q"}]}]}, [Q]),
    ({"messages": [{"from": "human", "text": "Q"}, turn("Chatbot", "A")]}, [Q, A]),
    ({"context": "C", "question": "Q", "answer": "A"}, [turn("user", "C\n\nQ"), A]),
    ({"instruction": "Q", "context": "C", "response": "A"}, [turn("user", "Q\n\nC"), A]),
    ({"prompt": "Q", "input": "I", "completion": "A"}, [turn("user", "Q\n\nI"), A]),
    ({"prompt": "Q", "completion": "    x\n"}, [Q, turn("assistant", "    x\n")]),
    ({"prompt": "Q", "completion": 0}, [Q, turn("assistant", "0")]),
    ({"input": "Q", "output": {"role": "user"}}, [Q, turn("assistant", '{"role": "user"}')]),
    ({"input": "Q", "output": [{"image": "a"}]}, [Q, turn("assistant", '[{"image": "a"}]')]),
    ({"input": "Q", "output": "A", "history": [["Q", "A"]]}, [Q, A, Q, A]),
]


@pytest.mark.parametrize(("row", "messages"), LAYOUTS)
def test_a_layout_gives_its_conversation(read, row, messages):
    assert list(read([row])[0].messages) == messages


CALL = {"name": "stock", "arguments": {"sku": 7}}
AGENT_TURNS = {
    "openai": [turn("assistant", None, tool_calls=[{"function": CALL}]), turn("tool", "3")],
    "legacy": [turn("assistant", None, function_call=CALL), turn("function", "3")],
    "roles": [turn("tool_call", json.dumps(CALL)), turn("tool_response", "3")],
    "anthropic": [
        turn("assistant", [{"type": "tool_use", "name": "stock", "input": {"sku": 7}}]),
        turn("user", [{"type": "tool_result", "content": [{"type": "text", "text": "3"}]}]),
    ],
    "gemini": [
        {"role": "model", "parts": [{"functionCall": {"name": "stock", "args": {"sku": 7}}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "stock", "response": 3}}]},
    ],
}


@pytest.mark.parametrize("name", AGENT_TURNS)
def test_tool_calls_in_any_format_become_the_same_request(read, name):
    row = {"messages": [Q, *AGENT_TURNS[name]], "tools": json.dumps([{"name": "stock"}])}
    function = {"name": "stock", "arguments": '{"sku": 7}'}
    call = {"id": "call00001", "type": "function", "function": function}
    (example,) = read([row])
    assert example.fields == {"tools": [{"type": "function", "function": {"name": "stock"}}]}
    assert example.messages[1:] == (
        turn("assistant", None, tool_calls=[call]),
        turn("tool", "3", tool_call_id="call00001"),
    )


def test_a_logged_request_keeps_the_fields_that_shape_its_answer(read):
    kept = {"temperature": 0, "min_p": 0.1, "logit_bias": {"5": 1}, "stop": "\n"}
    kept |= {"response_format": {"type": "json_object"}, "chat_template_kwargs": {"a": False}}
    other = {"model": "m", "stream": True, "n": 2, "user": "ann", "chat_template": "x"}
    (example,) = read([{"request": {"messages": [Q, A, Q], **kept, **other}}])
    assert example.request == {"messages": [Q, A, Q], **kept} and example.answer is None


def test_a_mapping_names_the_columns(read):
    table = "Ticket;Mail;Rules;Why;Reply;Text\nT;M;S;R;A;x"
    columns = {"prompt": ["ticket", "Mail"], "system": "rules", "reasoning": "why"}
    (example,) = read(table, "rows.csv", answer="reply", ignore="text", **columns)
    assert example.request == {"messages": [turn("system", "S"), turn("user", "T\n\nM")]}
    assert (example.answer.content, example.answer.reasoning) == ("A", "R")
    with pytest.raises(BadInput, match="names reply, and the row's keys are prompt"):
        read([{"prompt": "Q"}], answer="reply")


def test_unknown_text_is_refused_with_mappings_that_work(read):
    rows = [{"ticket": PROSE, "question": "Q", "answer": "A"}]
    with pytest.raises(BadInput, match=r"prompt: \[ticket, question\].*ignore: \[ticket\]"):
        read(rows)
    assert texts(read(rows, prompt=["ticket", "question"])) == [[f"{PROSE}\n\nQ", "A"]]
    assert texts(read(rows, ignore="ticket")) == [["Q", "A"]]


def test_bookkeeping_is_named_once(read, caplog, monkeypatch):
    monkeypatch.setattr(progress, "log", logging.getLogger("test"))
    caplog.set_level(logging.INFO, "test")
    for _ in range(2):
        read([{"id": at, "prompt": "Q", "chosen": "A", "rejected": PROSE} for at in range(3)])
    assert caplog.text.count("not sent to the model: id, rejected.") == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [turn("user", [{"type": "image_url", "image_url": {}}])]}, "text only"),
        ({"messages": [turn("user", [{"type": "input_audio"}])]}, "text only"),
        ({"messages": [Q, A], "images": ["a.png"]}, "has images"),
        ({"messages": [Q, A], "context": "C"}, "system: context"),
        ({"messages": [{"role": "user", "body": "Q"}]}, "no content, only body"),
        ({"messages": [Q], "tools": ["stock"]}, "a function with a name"),
        ({"custom_id": "1", "response": {"status_code": 200, "body": RESPONSE}}, "input file"),
        ({"src": "Q", "tgt": "A"}, "prompt: src, answer: tgt"),
    ],
)
def test_what_cannot_reach_the_model_is_refused(read, row, cause):
    with pytest.raises(BadInput, match=f"line 1: .*{cause}"):
        read([row])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '{"question": {"0": "Q", "1": "R"}, "answer": {"0": "A", "1": "B"}}'),
        ("a.json", '{"question": ["Q", "R"], "answer": ["A", "B"]}'),
        ("a.json", '{"columns": ["input", "output"], "data": [["Q", "A"], ["R", "B"]]}'),
        ("a.json", '{"a": [{"input": "Q", "output": "A"}], "b": [{"input": "R", "output": "B"}]}'),
        ("a.csv", "```csv\nquestion,answer\nQ,A\nR,B\n```"),
        ("a.csv", "role,content\nuser,Q\nassistant,A\nuser,R\nassistant,B"),
        ("a.csv", "chat_id,role,content\n1,user,Q\n2,user,R\n1,assistant,A\n2,assistant,B"),
        ("a.csv", f'messages\n"{[Q, A]}"\n"{[turn("user", "R"), turn("assistant", "B")]}"'),
    ],
)
def test_a_file_layout_gives_its_rows(read, name, content):
    assert texts(read(content, name)) == [["Q", "A"], ["R", "B"]]


@pytest.mark.parametrize(
    ("lines", "rows"),
    [
        ('"Q\tA\n5"\tB', [['"Q', "A"], ['5"', "B"]]),
        ('"Emma" is by?\tA', [['"Emma" is by?', "A"]]),
        ('"Q\nR"\t"say ""A"""', [["Q\nR", 'say "A"']]),
    ],
)
def test_quotes_in_a_tsv_file_swallow_no_rows(read, lines, rows):
    assert texts(read(f"question\tanswer\n{lines}", "a.tsv")) == rows


def test_an_ambiguous_header_is_refused(read):
    with pytest.raises(BadInput, match="two columns named text"):
        read("text,label,Text\na,1,b", "a.csv")
    table = "kind,body\nlink,a\ntext,b"
    with pytest.raises(BadInput, match="'kind, body'"):
        read(table, "a.csv")
    assert sorted(one.text for one in read(table, "a.csv", text="body")) == ["a", "b"]


def test_a_stray_empty_line_does_not_join_lines(read):
    assert len(read("a\n" * 50 + "\n" + "b\n" * 50, "a.txt")) == 100


def test_a_footer_is_not_read_as_a_prompt(read):
    with pytest.raises(BadInput, match="line 3: 1 cell under 2 columns"):
        read("question,answer\nQ,A\nExported in May", "a.csv")
