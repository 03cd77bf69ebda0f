"""`bench URL` against servers that are not vLLM."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pipeline.bench.remote import served_model
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.recipe import Tuning, Workload
from pipeline.search.single_server import bench_url

TUNING = Tuning(rounds=2, probe_s=0.02)
LENGTHS = Workload(input_tokens=20, output_tokens=6, concurrency=2)
EXTRA = {"ignore_eos", "cache_salt"}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, text=""):
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": "model", "owned_by": self.server.owner}]}))

    def do_POST(self):
        server, is_chat = self.server, "chat" in self.path
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.heard.append(body)
        if server.chat_only and not is_chat:
            self.reply(404)
        elif server.refused & set(body):
            self.reply(400, "unknown field")
        elif body["max_tokens"] == server.limited_at:
            server.limited_at = None
            self.reply(429)
        else:
            is_fixed = body.get("ignore_eos") and server.fixes
            tokens = body["max_tokens"] if is_fixed else min(3, body["max_tokens"])
            token = {"delta": {"content": "a"}} if is_chat else {"text": "a"}
            events = [{"choices": [token]}] * tokens + [{"choices": [{"finish_reason": "stop"}]}]
            events.append({"usage": {"prompt_tokens": 77, "completion_tokens": tokens}})
            self.reply(200, "".join(f"data: {json.dumps(event)}\n\n" for event in events))


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.owner, server.chat_only, server.refused, server.fixes = "acme", False, set(), True
        server.heard, server.limited_at = [], None
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None  # a probe hangs up on unmeasured requests
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def data(tmp_path):
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    (path := tmp_path / "chats.jsonl").write_text(
        json.dumps({"messages": messages, "temperature": 0.9, "top_p": 0.5})
    )
    return str(path)


def rules(result):
    return [one.rule for one in result.findings if one.rule != "client-bound"]


@pytest.mark.parametrize(
    ("traits", "fields", "tokens", "found"),
    [
        ({"owner": "vllm"}, EXTRA, 6, []),
        ({}, EXTRA, 6, ["prefix-cache-shared"]),
        ({"owner": "vllm", "refused": {"cache_salt"}}, {"ignore_eos"}, 6, ["prefix-cache-shared"]),
        ({"owner": "vllm", "chat_only": True}, EXTRA, 6, ["lengths-not-fixed"]),
        ({"refused": EXTRA}, set(), 3, ["lengths-not-fixed", "prefix-cache-shared"]),
        ({"fixes": False}, {"cache_salt"}, 3, ["lengths-not-fixed", "prefix-cache-shared"]),
    ],
)
def test_probes_have_the_fields_that_work(traits, fields, tokens, found, server):
    vars(server).update(traits)
    result = bench_url(server.url, LENGTHS, TUNING)
    assert EXTRA & set(server.heard[-1]) == fields and rules(result) == found
    assert result.measured.figures.output_tokens == tokens


def test_openai_never_gets_an_extra_field(server):
    server.owner, server.chat_only = "openai", True
    assert "lengths-not-fixed" in rules(bench_url(server.url, LENGTHS, TUNING))
    assert not any(EXTRA & set(body) for body in server.heard)


def test_data_needs_no_tokenizer_and_one_429_is_reported(server, data, tuneship):
    server.owner, server.chat_only, server.limited_at = "vllm", True, 64
    load = ["--concurrency", 1, "--rounds", 2, "--probe-s", 0.02]
    sampling = ["--temperature", 0, "--sampling", "top_k=5"]
    result = tuneship("bench", server.url, "--data", data, *load, *sampling, "--json").json
    assert result["request_kind"] == "chat" and result["lengths"]["input_tokens"] == 77
    assert "rate-limited" in [one["rule"] for one in result["findings"]]
    body = server.heard[-1]
    assert body["messages"] == [{"role": "user", "content": "Why?"}] and "ignore_eos" not in body
    assert (body["temperature"], body["top_p"], body["top_k"]) == (0, 0.5, 5)


def test_lengths_from_data_need_a_tokenizer(server, data):
    with pytest.raises(BadInput, match="--tokenizer"):
        bench_url(server.url, LENGTHS, TUNING, data=data)


def test_a_server_that_takes_neither_form_names_both_refusals(server):
    server.chat_only, server.refused = True, {"messages"}
    with pytest.raises(EnvironmentFailure, match=r"HTTP 404.*As a chat: HTTP 400"):
        bench_url(server.url, LENGTHS, TUNING)


def test_no_connection_to_llama_cpp_is_used_twice(server):
    assert served_model(server.url, None, None).endpoint.keeps_alive
    server.owner = "llamacpp"
    assert not served_model(server.url, None, None).endpoint.keeps_alive
