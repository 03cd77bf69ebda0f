"""The load generator against a stand-in that injects faults. The flow's tests use real vLLM."""

import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pipeline.bench import load, sender
from pipeline.bench.requests import Request
from pipeline.bench.stats import percentile, summarize
from pipeline.engines.client import Endpoint
from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.recipe import Slo

REQUESTS = [Request(prompt=[5, 6], output_tokens=2)]
TOKEN, LAST = {"choices": [{"text": "a"}]}, {"choices": [{"finish_reason": "length"}]}


@pytest.fixture
def answering():
    """One request at a time, with these events after this delay."""
    heard, script = [], {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            time.sleep(script["delay"])
            self.send_response(200)
            self.end_headers()
            self.wfile.writelines(f"data: {json.dumps(e)}\n\n".encode() for e in script["events"])

    def start(events, delay=0):
        script.update(events=events, delay=delay)
        return Endpoint(
            f"http://127.0.0.1:{server.server_port}", "model", dialect=DEFAULT_ENGINE.dialect
        ), heard

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield start
        server.shutdown()


@pytest.mark.parametrize(
    ("events", "delay", "cause"),
    [
        ([TOKEN], 0, "cut after 1 chunks"),
        ([TOKEN, {"error": "engine dead"}], 0, "engine dead"),
        ([LAST], 0, "1 of 2 tokens"),
        ([], 1, "sent nothing"),
    ],
)
def test_a_faulty_stream_is_a_failure(events, delay, cause, answering, monkeypatch):
    monkeypatch.setattr(sender, "SILENCE_SECONDS", 0.5 if delay else 60)
    figures = summarize([load.closed_loop(answering(events, delay)[0], REQUESTS, 1, 0)], Slo())
    assert figures.attainment == 0 and cause in figures.first_failure


def test_an_open_loop_counts_the_queue_and_never_repeats_a_salt(answering):
    endpoint, heard = answering([TOKEN, LAST], 0.1)
    probe = load.open_loop(endpoint, REQUESTS, rate=400, seconds=0.01)
    assert max(sample.ttft for sample in probe.samples) > 0.38
    assert len({body["cache_salt"] for body in heard}) == 4


def test_a_percentiles_interval_covers_the_truth():
    dice = random.Random(0)
    found = [percentile(sorted(dice.random() for _ in range(200)), 0.95) for _ in range(300)]
    assert 0.93 < sum(one.low <= 0.95 <= one.high for one in found) / 300 < 0.995
    assert percentile(range(20), 0.99).high is None


@pytest.mark.parametrize("seconds", [0.1, 0.25, 0.5])
def test_a_closed_loop_ends_on_a_whole_wave(seconds, answering):
    probe = load.closed_loop(answering([TOKEN, LAST], 0.05)[0], REQUESTS, 3, seconds)
    assert len(probe.samples) % 3 == 0 and probe.loaded_seconds < probe.seconds
    assert min(sample.due for sample in probe.samples[-3:]) < seconds + 0.05 <= probe.seconds + 0.05
