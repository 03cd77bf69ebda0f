"""Which chunks of a stream count as tokens. Here a chunk arrives each second."""

import json

import pytest

from pipeline.bench.stream import Sample, StreamReader


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def text(piece, finish=None):
    return {"choices": [{"text": piece, "finish_reason": finish}]}


def usage(tokens):
    return {"choices": [], "usage": {"completion_tokens": tokens}}


ROLE, WORD, STOP, PAUSE = delta(role="assistant", content=""), delta(content="a"), delta("stop"), {}


def read(events):
    reader = StreamReader(Sample(0), "delta" in str(events), limit=99)
    for now, event in enumerate(events):
        line = f"data: {json.dumps(event)}\r\n\r\n".encode()
        reader.feed(line[:9], now)
        reader.feed(line[9:], now)
    reader.close(len(events))
    return reader.sample


@pytest.mark.parametrize(
    ("events", "chunks", "tokens"),
    [
        ([ROLE, WORD, WORD, PAUSE, STOP, usage(2)], [1, 2], 2),
        ([ROLE, WORD, WORD, PAUSE, PAUSE, STOP, usage(3)], [1, 2, 3], 3),  # with the stop token
        ([ROLE, delta(reasoning="a"), delta("tool_calls", tool_calls=[{}]), usage(9)], [1, 2], 9),
        ([delta(reasoning_content="a"), STOP, usage(1) | delta()], [0], 1),
        ([WORD, WORD, STOP, {"usage": {"total_tokens": 9}}], [0, 1], 2),
        ([ROLE, STOP, usage(1)], [1], 1),
        ([text(""), text("a"), text(""), text("", "length"), usage(2)], [1, 2], 2),
        ([text(""), text("a"), text("", "length"), usage(3)], [0, 1, 2], 3),  # special tokens
    ],
)
def test_only_output_is_timed(events, chunks, tokens):
    sample = read(events)
    assert (sample.chunks, sample.tokens) == (chunks, tokens)


@pytest.mark.parametrize(
    ("events", "cause"), [([WORD, delta("abort")], "was cut"), ([[1]], "unexpected event")]
)
def test_a_broken_stream_is_named(events, cause):
    with pytest.raises(ValueError, match=cause):
        read(events)
