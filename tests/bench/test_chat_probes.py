"""Probes of the user's own requests, whose answers end where they end."""

import json
import resource
import subprocess
from contextlib import ExitStack

import pytest

from pipeline.bench.load import Probe, Sample, closed_loop
from pipeline.bench.measure import Benchmarker
from pipeline.bench.requests import Request, build_requests, lengths_of, request_kind
from pipeline.bench.stats import request_ms, summarize, tokens_per_s
from pipeline.bench.turns import finish
from pipeline.data.corpus import Row
from pipeline.engines.client import Endpoint
from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.errors import BadInput
from pipeline.recipe import Slo, Tuning, Workload
from pipeline.runtime.hardware import this_machine
from pipeline.runtime.ports import free_port
from pipeline.search.single_server import bench_release
from tests.releases import release_in
from tests.servers import until
from tests.stand_in_engine import stand_in


def row(question="Why?", prompt=10, answer=20, **fields):
    request = {"messages": [{"role": "user", "content": question}], **fields}
    return Row(tokens=[7] * (prompt + answer), prompt_length=prompt, is_chat=True, request=request)


REQUESTS = build_requests(Workload(), [row(f"Question {number}") for number in range(50)], 2048)


@pytest.fixture
def serving(tmp_path):
    with ExitStack() as stack:

        def start(**rule):
            port = free_port()
            command = [stand_in(tmp_path, {"": rule}).command, "serve", "model", f"--port={port}"]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
            endpoint = Endpoint(f"http://127.0.0.1:{port}", "model", None, DEFAULT_ENGINE.dialect)
            until(endpoint.is_healthy, 30)
            return endpoint

        yield start


def test_a_limit_is_generous_and_fits_the_context():
    rows = [row(), row(prompt=470), row(prompt=490), row(max_tokens=5, n=3, tools=[{}])]
    usual, tight, logged = requests = build_requests(Workload(), rows, 500)
    assert request_kind(requests) == "chat" and lengths_of(requests).longest == 500
    assert (usual.output_tokens, usual.max_tokens, tight.max_tokens) == (20, 64, 30)
    assert logged.max_tokens == 5 and set(logged.chat) == {"messages", "tools"}
    assert build_requests(Workload(sampling={"max_tokens": 99}), rows, 500)[2].max_tokens == 99
    with pytest.raises(BadInput, match="fits the context of 20 tokens"):
        build_requests(Workload(), rows, 20)


@pytest.mark.parametrize(
    ("given", "rows"),
    [
        ({"output_tokens": 9}, [row()]),
        ({"input_tokens": 9}, [row()]),
        ({}, [Row(tokens=[7] * 9, prompt_length=4)]),
    ],
)
def test_given_lengths_and_plain_text_stay_fixed(given, rows):
    assert request_kind(build_requests(Workload(**given), rows, 500)) == "lengths"


def test_stopping_early_or_rambling_leaves_the_latency_score():
    def score(tokens):
        chunks = [0.1 + 0.01 * number for number in range(tokens)]
        return request_ms(Probe([Sample(0, chunks, tokens)], 1, 1), answer_tokens=21)

    assert [score(3), score(21), score(300)] == pytest.approx([300] * 3)
    assert score(1) > 300


def test_the_window_has_every_stream_busy(serving):
    """Each stream is always within a request, so the window is as full as the requests are."""
    endpoint = serving(answer_tokens=[6, 12, 90], chunk_tokens=3)
    probe = closed_loop(endpoint, REQUESTS, 8, 0.5)
    samples, figures = probe.samples, summarize([probe], Slo())
    assert len(samples) % 8 == 0 and probe.seconds >= 0.5
    assert {one.tokens for one in samples} == {6, 12, 64}  # none of the shortened first answers
    assert figures.cut_off_share == sum(one.tokens == 64 for one in samples) / len(samples)
    of_one_stream = sum(one.tokens for one in samples) / sum(one.end_to_end for one in samples)
    assert tokens_per_s(probe) == pytest.approx(8 * of_one_stream, rel=0.3)


def test_a_server_that_dies_in_the_window_is_a_failure(serving):
    assert summarize([closed_loop(serving(dies="under load"), REQUESTS, 4, 60)], Slo()).failures


def test_a_benchmark_of_tool_calls(serving):
    answer = {"reasoning": "Look it up.", "tool_calls": [("forecast", {"day": 1})]}
    endpoint, workload = serving(answers={"Question": answer}), Workload(objective="latency")
    benchmarker = Benchmarker(endpoint, REQUESTS, workload, Tuning(probe_s=0.05), 1)
    benchmarker.warm_up()
    measured = finish(benchmarker.measure(2))
    assert (measured.figures.output_tokens, measured.figures.cut_off_share) == (4, 0)
    assert measured.rounds == [request_ms(probe, 20) for probe in benchmarker.probes]
    whole = json.loads(endpoint.request("/v1/chat/completions", REQUESTS[0].chat))["choices"][0]
    assert whole["message"]["tool_calls"][0]["function"]["name"] == "forecast"


def test_more_streams_than_the_soft_limit_on_open_files(serving):
    endpoint, limits = serving(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    try:
        probe = closed_loop(endpoint, [Request(prompt=[5], output_tokens=2)], 200, 0)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [one.error for one in probe.samples] == [None] * 200


@pytest.mark.parametrize("kind", ["chat", "lengths"])
def test_a_release_without_its_data_says_if_it_is_not_like_for_like(kind, idle_device, tmp_path):
    facts = {"workload": Workload(), "lengths": lengths_of(REQUESTS), "machine": this_machine()}
    release = release_in(tmp_path / "release", request_kind=kind, **facts)
    engine = [stand_in(tmp_path).command]
    result = bench_release(release, None, Tuning(rounds=2, probe_s=0.01), engine=engine)
    assert result.measured.figures.output_tokens == 20
    assert ("not-like-for-like" in [one.rule for one in result.findings]) == (kind == "chat")
