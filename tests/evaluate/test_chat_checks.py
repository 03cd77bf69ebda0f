"""The chat checks, against a server that gives each fault on demand."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pipeline.data.corpus import Row
from pipeline.data.reply import Reply, ToolCall
from pipeline.engines.client import Endpoint
from pipeline.engines.vllm.dialect import VllmDialect
from pipeline.evaluate.accuracy_results import ChatCheck
from pipeline.evaluate.chat_checks import CITY, ChatCheckEvaluator, warm_up_chat
from tests import agent, tiny

PRIVATE = "my account is 4711"
CALL = [{"function": {"name": "count", "arguments": "{}"}}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}


def row(answer, **fields):
    request = {"messages": [{"role": "user", "content": PRIVATE}], **fields}
    return Row(tokens=[1, 2, 3], prompt_length=2, is_chat=True, request=request, answer=answer)


PLAIN = row(Reply(content="Yes."))
ROWS = {
    "tool-call": row(Reply(tool_calls=[ToolCall(name="count", arguments={})]), tools=agent.TOOLS),
    "reasoning": row(Reply(content="Yes.", reasoning="Well.")),
    "json-schema": row(Reply(content="{}"), response_format=FORMAT),
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, answer = 200, {"count": 10, "max_model_len": self.server.context}
        if self.path != "/tokenize":
            self.server.asked.append(body)
            message = self.server.message
            choice = {"message": message, "finish_reason": message and message.get("end", "stop")}
            status, answer = (200, {"choices": [choice]}) if message else (400, body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(agent.TEMPLATE)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.context, server.message = [], 100, None
        server.endpoint = Endpoint(
            f"http://127.0.0.1:{server.server_port}", "m", None, VllmDialect()
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def checks(server, folder, rows):
    return {c.name: c for c in ChatCheckEvaluator(rows, folder).evaluate(server.endpoint).checks}


@pytest.mark.parametrize(
    ("name", "message", "outcome"),
    [
        ("tool-call", {"tool_calls": CALL}, "passed"),
        ("tool-call", None, "failed"),
        ("tool-call", {"content": '<tool_call>{"name": "count"}</tool_call>'}, "failed"),
        ("tool-call", {"tool_calls": [{"function": {"arguments": "{"}}]}, "failed"),
        ("tool-call", {"content": "<tool_call>{", "end": "length"}, "missing"),
        ("tool-call", {"content": "I would rather not."}, "missing"),
        ("reasoning", {"reasoning": "Well.", "content": "Yes."}, "passed"),
        ("reasoning", {"reasoning_content": "Well.", "tool_calls": CALL}, "passed"),
        ("reasoning", {"content": "Well.</think>Yes."}, "failed"),
        ("reasoning", {"reasoning": "Well", "end": "length"}, "missing"),
        ("reasoning", {"content": "Yes."}, "missing"),
        ("json-schema", {"content": '{"city": "Oslo"}'}, "passed"),
        ("json-schema", {"content": '{"city": 4711}'}, "failed"),
        ("json-schema", {"content": "Oslo"}, "failed"),
        ("json-schema", {"content": '{"city', "end": "length"}, "missing"),
        ("json-schema", None, "failed"),
    ],
)
def test_a_fault_fails_only_a_feature_that_the_rows_use(server, tmp_path, name, message, outcome):
    server.message = message
    used = checks(server, tmp_path, [ROWS[name]])[name]
    assert used.outcome == outcome
    assert "4711" not in used.detail
    unused = checks(server, tmp_path, [PLAIN])[name]
    assert unused.outcome == outcome.replace("failed", "missing")


def test_an_unknown_tool_format_says_to_set_the_parser(server, tmp_path):
    assert "tool-call-parser in engine.flags" in checks(server, tmp_path, [])["tool-call"].detail


def test_a_parser_that_swallows_plain_answers_fails(server, tmp_path):
    server.message = {"reasoning": "Yes.", "content": None}
    check = checks(server, tmp_path, [PLAIN])["reasoning"]
    assert check.outcome == "failed"
    assert "null" in check.detail


def test_features_that_the_template_lacks_are_not_tried(server, tmp_path):
    (tmp_path / "chat_template.jinja").write_text(tiny.TEMPLATE)
    assert {check.outcome for check in checks(server, tmp_path, [PLAIN]).values()} == {"missing"}
    assert ["response_format" in body for body in server.asked] == [True]
    assert server.asked[0]["max_tokens"] == 90


def test_a_row_that_fills_the_context_is_no_fault_of_the_server(server, tmp_path):
    server.context = 12
    assert {one.outcome for one in checks(server, tmp_path, ROWS.values()).values()} == {"missing"}


def test_warm_up_uses_only_the_features_that_passed(server, tmp_path):
    outcomes = {"tool-call": "passed", "json-schema": "missing"}
    known = [ChatCheck(name=name, outcome=outcome) for name, outcome in outcomes.items()]
    warm_up_chat(server.endpoint, tmp_path, known)
    assert ["tools" in body for body in server.asked] == [True, False]
