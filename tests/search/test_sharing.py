"""The KV cache of a server that shares the GPU."""

import random

import pytest

from pipeline.bench.requests import Request
from pipeline.search.sharing import SPARE_TOKENS, tokens_per_stream


def chat(prompt, limit):
    return Request(prompt=[5] * prompt, output_tokens=50, chat={}, max_tokens=limit)


def test_equal_requests_each_get_their_whole_length():
    requests = [Request(prompt=[5] * 1024, output_tokens=128)] * 3
    assert tokens_per_stream(requests, 64) == 1152 + SPARE_TOKENS


def test_one_long_request_among_many_does_not_size_every_stream():
    requests = [chat(100, 400)] * 1000 + [chat(100, 1300)]
    assert tokens_per_stream(requests, 64) < 700


@pytest.mark.parametrize("streams", [8, 64, 256])
def test_answers_that_all_run_to_their_limits_fit(streams):
    chance = random.Random(0)
    requests = [chat(20, round(chance.lognormvariate(6, 0.6))) for _ in range(500)]
    lengths, stays = [one.length for one in requests], [one.limit for one in requests]
    in_flight = (chance.choices(lengths, stays, k=streams) for _ in range(500))
    assert max(map(sum, in_flight)) <= streams * tokens_per_stream(requests, streams)
