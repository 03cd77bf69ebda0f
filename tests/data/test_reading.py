import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from pipeline.data import reading
from pipeline.data.corpus import render
from pipeline.data.reading import read_examples
from pipeline.data.trace import read_trace
from pipeline.errors import BadInput
from pipeline.evaluate.general_text import build_corpus
from pipeline.recipe import Calibration, Quality
from tests import tiny

ASKED, SAID = "天空是什么颜色; why", "Blue"
TURNS = ({"role": "user", "content": ASKED}, {"role": "assistant", "content": SAID})
SHARE_GPT = [{"from": "human", "value": ASKED}, {"from": "GPT", "value": SAID}]
FILES = {
    "messages.jsonl": "\n" + json.dumps({"messages": TURNS}) + "\n\n",
    "sharegpt.json": json.dumps([{"conversations": SHARE_GPT}], indent=2),
    "alpaca.json": json.dumps({"data": [{"instruction": ASKED, "input": "", "output": SAID}]}),
    "pairs.JSONL": json.dumps({"Prompt": ASKED, "Completion": SAID}, ensure_ascii=False),
    "plain.csv": f"question,answer\n{ASKED},{SAID}\n",
    "my sheet.csv": f'Export of May\n\nQuestion;Answer\n;\n"{ASKED}";{SAID}\n',
    "tabs.tsv": f"id\tQUESTION\tANSWER\n1\t{ASKED}\t{SAID}",
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_every_shape_gives_the_same_conversation(name, encoding, newline, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding=encoding, newline=newline)
    assert [example.messages for example in read_examples(tmp_path / name)] == [TURNS]


def test_parquet(tmp_path):
    table = pyarrow.Table.from_pylist([{"messages": list(TURNS)}])
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    assert read_examples(tmp_path / "rows.parquet")[0].messages == TURNS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"title": "b"}', "line 2: its keys are title"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", b"\n\n", "holds no rows"),
        ("a.csv", b"question,answer\na,b,c", "line 2: 3 cells under 2 columns"),
        ("a.json", b'\n[\n"a",\n"b"\n"c"]', "line 5: not valid JSON"),
        ("a.txt", "é".encode("latin-1"), "line 1: this is not UTF-8"),
        pytest.param("a.csv", b"text\n" + b"a\n" * 9000 + b"\xe9", "line 9002.*UTF-8", id="late"),
        ("a.parquet", b"PAR1", "not a readable Parquet file"),
        ("a.xlsx", b"", "expected one of"),
    ],
)
def test_a_bad_file_is_named_with_its_line(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=f"{name}.*{cause}"):
        read_examples(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "rows"), [("\na\nb\n\n", {"a", "b"}), ("a\nb\n \n\nc", {"a\nb", "c"})]
)
def test_text_is_paragraphs_or_else_lines(text, rows, tmp_path):
    (tmp_path / "a.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert {example.text for example in read_examples(tmp_path / "a.txt")} == rows


def test_json_lines_may_hold_a_row_that_spans_several(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{\n "text": "b"\n}\n{"text": "c"}\n')
    assert sorted(one.text for one in read_examples(tmp_path / "a.jsonl")) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("suffix", "header", "row"),
    [(".jsonl", "", '{"text": "%s"}\n'), (".csv", "text\n", "%s\n"), (".txt", "", "%s\n")],
)
def test_a_long_file_is_sampled_by_content_and_never_held(
    suffix, header, row, tmp_path, monkeypatch
):
    monkeypatch.setattr(reading, "KEPT_ROWS", 20)
    rows, path = [row % f"{number:01000}" for number in range(3000)], tmp_path / f"rows{suffix}"
    path.write_text(header + "".join(rows))
    tracemalloc.start()
    kept, peak = read_examples(path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(kept) == 20 and peak < path.stat().st_size / 10
    assert {int(example.text) // 1000 for example in kept} == {0, 1, 2}
    path.write_text(header + "".join(reversed(rows)))
    assert read_examples(path) == kept


@pytest.mark.parametrize("row", [{"text": "cut \ud83d"}, {"prompt": "cut \ud83d", "response": "a"}])
def test_half_an_emoji_is_tokenized(row, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    (example,), tokenizer = read_examples(tmp_path / "a.jsonl"), tiny.tokenizer()
    assert "cut ?" in tokenizer.decode(render(example, tokenizer).tokens)


def test_a_trace_leaves_out_failed_requests_and_totals(tmp_path):
    rows = "Requests\ntime;Input Length;Output Length\n1;120;30\n2;15;0\n\n3;7.0;9\nTotal:;142;39\n"
    (tmp_path / "trace.csv").write_text(rows)
    assert read_trace(str(tmp_path / "trace.csv")) == [(120, 30), (7, 9)]


def test_a_trace_keeps_requests_that_only_mention_a_sum(tmp_path):
    (trace := tmp_path / "trace.csv").write_text(
        "id,task,input_length,output_length\n1,sum,1.2E+03,5"
    )
    assert read_trace(str(trace)) == [(1200, 5)]
    trace.write_text("input_length;output_length\n1.000;5")
    with pytest.raises(BadInput, match="line 2"):
        read_trace(str(trace))


def test_no_held_out_row_calibrates_even_if_rows_repeat(fine_tune):
    examples = read_examples(fine_tune / "chats.jsonl")
    settings = Calibration(samples=1000, length=64), Quality()
    corpus = build_corpus(fine_tune / "base", examples * 2, [], *settings)
    seen = "".join(chr(token) for window in corpus.calibration for token in window)
    assert len(seen) > 10_000 and len(corpus.held_out) >= 64
    assert not [row for row in corpus.held_out if "".join(map(chr, row.tokens)) in seen]
    assert build_corpus(fine_tune / "base", examples[::-1] * 2, [], *settings) == corpus


@pytest.mark.parametrize("part", ["text", "answer", "tool_calls"])
def test_a_row_past_the_limit_is_refused_by_its_line(tmp_path, part):
    long = "x" * 2_000_001
    rows = {
        "text": {"text": long},
        "answer": {"question": "Why?", "answer": long},
        "tool_calls": {
            "messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": long}]}]
        },
    }
    path = tmp_path / "rows.jsonl"
    path.write_text(f"{json.dumps({'text': long[1:]})}\n{json.dumps(rows[part])}\n")
    with pytest.raises(BadInput, match=r"line 2: the row has 2,000,\d\d\d characters"):
        read_examples(path)
