"""Asking and scoring, against a scripted server that injects what real ones seldom do."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pipeline.data.corpus import Row
from pipeline.data.reply import Reply, ToolCall
from pipeline.engines.client import Endpoint
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.evaluate.answers import Answers, ServedAnswer
from pipeline.evaluate.lm_eval import find_lm_eval, run_lm_eval
from pipeline.evaluate.task import refuse_bad_scorer, task_for
from pipeline.gate.evaluation import evaluate
from pipeline.recipe import Evaluation


def said(content, finish_reason="stop", **more):
    choice = {"index": 0, "message": {"content": content, **more}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"completion_tokens": 3}}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, document):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def do_GET(self):
        self.reply(200, {"data": [{"id": "bot"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        if answer := self.server.script(body["messages"][-1]["content"], body):
            self.reply(*answer)


@pytest.fixture
def server():
    """Repeats each prompt, until a test gives it another `script`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.script = [], lambda prompt, body: said(prompt)
        server.endpoint = Endpoint(f"http://127.0.0.1:{server.server_address[1]}", "bot")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def row(prompt, answer, length=20, **fields):
    return Row(
        tokens=[1] * length,
        prompt_length=10,
        request={"messages": [{"role": "user", "content": prompt}], **fields},
        answer=Reply(content=answer) if isinstance(answer, str) else answer,
    )


def task_of(*rows, context=4096, **settings):
    return task_for(rows, Evaluation(**settings), context=context, cpu=True)


def answers_of(*texts):
    return Answers(rows=[ServedAnswer(content=text) for text in texts], seconds=0)


def test_rows_are_asked_greedily_and_within_the_context(server):
    logged = row("red", "red", temperature=1, max_tokens=1, stream=True, n=4, stop=["!"])
    task = task_of(logged, logged, row("long", "x", length=101), row("open", None), context=100)
    accuracy = task.score(task.evaluator.evaluate(server.endpoint))
    assert (accuracy.score, accuracy.samples, accuracy.row_scores) == (1, 1, {logged.id: 1})
    assert "context of 100 tokens: 1." in task.description and "answer: 1." in task.description
    (body,) = server.bodies
    del body["messages"]
    assert body == {"model": "bot", "temperature": 0, "max_tokens": 90, "stop": ["!"]}

    sampled = task_of(logged, sampling={"temperature": 0.7, "max_tokens": 5})
    sampled.evaluator.evaluate(server.endpoint)
    assert (server.bodies[1]["temperature"], server.bodies[1]["max_tokens"]) == (0.7, 5)
    assert sampled.cache_key() != task_of(logged).cache_key()


def test_the_token_limit_follows_the_rows_answers():
    assert task_of(row("a", "b", length=310)).evaluator.max_tokens == 600


def test_rows_with_no_request_or_no_answer_have_no_score():
    assert task_of(Row(tokens=[1, 2], prompt_length=1)) is None
    for task in (task_of(row("a", None)), task_of(row("a", "b"), scorer="none")):
        assert task.scorer_name is None and task.score(answers_of("b")) is None
        assert task.changed_answers(answers_of("a"), answers_of("b")) == []


def test_a_refused_request_counts_as_zero(server):
    server.script = lambda prompt, body: (400, "secret") if prompt == "b" else said(prompt)
    task = task_of(row("a", "a"), row("b", "b"))
    answers = task.evaluator.evaluate(server.endpoint)
    assert task.row_scores(answers) == [1, 0]
    assert [one.message for one in task.findings(answers)] == [
        "The server refused 1 of 2 requests."
    ]


def test_a_limit_that_the_server_has_no_room_for_is_left_to_it(server):
    server.script = lambda prompt, body: (400, "too long") if "max_tokens" in body else said(prompt)
    task = task_of(row("a", "a"))
    assert task.score(task.evaluator.evaluate(server.endpoint)).score == 1


@pytest.mark.parametrize("answer", [None, (500, "dead"), (200, {"choices": []})])
def test_a_failing_server_gives_no_score(server, answer):
    server.script = lambda prompt, body: answer
    with pytest.raises(EnvironmentFailure, match="/v1/chat/completions"):
        task_of(row("a", "a"), row("b", "b")).evaluator.evaluate(server.endpoint)


def test_a_model_that_reasons_gets_room_and_its_reasoning_is_not_scored(server):
    def script(prompt, body):
        finishes = prompt == "quick" or (prompt == "slow" and body["max_tokens"] > 128)
        return said("It is 7</think>Seven: 7") if finishes else said("It is 7", "length")

    server.script = script
    task = task_of(row("quick", "7"), row("slow", "7"), row("endless", "7"))
    answers = task.evaluator.evaluate(server.endpoint)
    assert task.row_scores(answers) == [1, 1, 0] and len(server.bodies) == 5
    assert (task.score(answers).cut_off, task.score(answers).max_tokens) == (1, 1024)
    assert [found.rule for found in task.findings(answers)] == ["answers-cut-off"]


def test_tool_calls_are_decoded_and_scored_under_any_scorer(server):
    server.script = lambda prompt, body: said(
        None, tool_calls=[{"function": {"name": "find", "arguments": prompt}}]
    )
    expected = Reply(tool_calls=[ToolCall(name="find", arguments={"id": 1})])
    for scorer in ("auto", "exact"):
        task = task_of(row('{"id":1}', expected), row('{"id":', expected), scorer=scorer)
        assert task.row_scores(task.evaluator.evaluate(server.endpoint)) == [1, 0.5]


def test_changed_answers_start_with_the_lost_ones():
    task = task_of(row("gained", "a"), row("same", "a"), row("lost", "a"))
    changed = task.changed_answers(answers_of("x", "a", "a"), answers_of("a", "a", "y" * 9000))
    assert [one.prompt for one in changed] == ["lost", "gained"] and len(changed[0].candidate) < 500


def test_a_users_scorer_is_named_by_its_source_and_not_its_folder(tmp_path):
    file, tasks = tmp_path / "mine.py", []
    for part in (0.5, 0.25):
        body = f"return {part} * (answer == request['messages'][0]['content'])"
        file.write_text(f"def score(answer, expected, request):\n    {body}", "utf-8-sig")
        tasks.append(task_of(row("a", "b"), scorer=f"{file}:score"))
        accuracy = tasks[-1].score(answers_of("a"))
        assert accuracy.score == part and accuracy.scorer.startswith("mine.py:score@")
    assert tasks[0].cache_key() != tasks[1].cache_key()
    assert [*tmp_path.iterdir()] == [file]
    assert task_of(row("a", "b"), scorer="operator:eq").score(answers_of("b")).score == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(:", "does not load: SyntaxError"),
        ("other = 1", "no function 'score'"),
        ("def score(answer): pass", r"can't be called as score\(answer, expected\)"),
        ("def score(a, b): return 1 / 0", "expects 'b'.*ZeroDivisionError"),
        ("def score(a, b): return 87", "returned 87"),
        ("def score(a, b): return float('nan')", "returned nan"),
        ("def score(a, b): pass", "returned None"),
    ],
)
def test_a_faulty_scorer_is_explained(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(BadInput, match=message):
        task_of(row("a", "b"), scorer=f"{tmp_path}/mine.py:score").score(answers_of("a"))


def test_a_scorer_that_is_unknown_or_unsuited_is_refused():
    refuse_bad_scorer(" Tool_Call")
    with pytest.raises(BadInput, match="Did you mean number"):
        refuse_bad_scorer("numbers")
    with pytest.raises(BadInput, match=r"absent\.py does not exist"):
        refuse_bad_scorer("absent.py:score")
    with pytest.raises(BadInput, match="finds no number"):
        task_of(row("a", "red"), scorer="number")


def test_a_missing_lm_eval_says_how_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(EnvironmentFailure, match=r"lm-eval\[api\]"):
        find_lm_eval()


@pytest.mark.skipif(not shutil.which("lm_eval"), reason="lm-eval is not installed")
def test_lm_eval_scores_a_local_task(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    rows = tmp_path / "rows.jsonl"
    rows.write_text(
        "".join(json.dumps({"q": q, "a": a}) + "\n" for q, a in ["aa", "bb", "cc", "dx"])
    )
    task = {
        "task": "echo",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(rows)}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "{{q}}",
        "doc_to_target": "{{a}}",
        "metric_list": [{"metric": "exact_match"}],
    }
    (tmp_path / "echo.yaml").write_text(json.dumps(task))
    arguments = ["--include_path", str(tmp_path)]
    result = run_lm_eval(server.endpoint, "echo", concurrency=2, max_tokens=9, arguments=arguments)
    assert (result.scorer, result.score, result.samples) == ("lm-eval:echo:exact_match", 0.75, 4)
    assert server.bodies[0]["max_tokens"] == 9


def test_eval_of_a_url_needs_no_tokenizer(server, tuneship, tmp_path):
    data, answers = tmp_path / "test.csv", tmp_path / "answers.jsonl"
    data.write_text('Aufgabe,Lösung\n"#### 1,200",1200\nIt is 3,3\nIt is 4,4\nNo idea,5\n', "utf-8")
    columns = ["--column", "prompt=Aufgabe", "--column", "answer=Lösung"]
    url = f"{server.endpoint.url}/v1"
    result = tuneship("eval", url, "--data", data, *columns, "--answers", answers, "--json").json
    assert (result["score"], result["samples"], result["scorer"]) == (0.75, 4, "number")
    assert result["interval"] == pytest.approx([0.30, 0.95], abs=0.01)
    lines = map(json.loads, answers.read_text().splitlines())
    assert [line["answer"]["content"] for line in lines if not line["score"]] == ["No idea"]


def test_eval_explains_what_it_cannot_score(server, tmp_path):
    data, url = tmp_path / "test.jsonl", server.endpoint.url
    data.write_text('{"text": "Only a document."}')
    with pytest.raises(BadInput, match="No row has both"):
        evaluate(url, data)
    data.write_text('{"prompt": "a", "completion": "a"}')
    with pytest.raises(BadInput, match="would overwrite the data"):
        evaluate(url, data, answers_file=data)
    with pytest.raises(BadInput, match="returned 'aa'"):
        evaluate(url, data, scorer="operator:add", answers_file=tmp_path / "answers.jsonl")
    assert json.loads((tmp_path / "answers.jsonl").read_text())["answer"]["content"] == "a"
    server.script = lambda prompt, body: (400, "no chat template")
    with pytest.raises(BadInput, match=r"refused every request.*no chat template"):
        evaluate(url, data)
