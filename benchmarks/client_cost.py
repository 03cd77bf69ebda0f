"""What the load generator costs, against a server that only plays back chat chunks on a clock.

python -m benchmarks.client_cost [--streams 64] [--tokens-per-s 15000]
"""

import argparse
import asyncio
import json
import multiprocessing
import socket
import time
from contextlib import suppress

from aiohttp import web

from pipeline.bench.load import closed_loop
from pipeline.bench.requests import Request
from pipeline.bench.stats import tokens_per_s
from pipeline.bench.text_prompts import user_message
from pipeline.engines.client import Endpoint

LENGTHS = (40, 90, 150, 220, 500)


def chunk(finish_reason: str | None) -> bytes:
    choice = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "token_ids": None}
    event = {"id": "chatcmpl-" + "0" * 32, "object": "chat.completion.chunk", "model": "model"}
    text = json.dumps(event | {"choices": [choice | {"finish_reason": finish_reason}]})
    return f"data: {text}\n\n".encode()


def serve(listener: socket.socket, step: float) -> None:
    word, last = chunk(None), chunk("stop")

    async def answer(request: web.Request) -> web.StreamResponse:
        tokens, start = (await request.json())["max_tokens"], time.monotonic()
        await (response := web.StreamResponse()).prepare(request)
        with suppress(ConnectionError):  # a probe hangs up on the requests that it doesn't measure
            for number in range(1, tokens + 1):
                await asyncio.sleep(start + number * step - time.monotonic())
                await response.write(last if number == tokens else word)
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    web.run_app(app, sock=listener, print=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens-per-s", type=float, default=15_000)
    given = parser.parse_args()
    listener = socket.create_server(("127.0.0.1", 0), backlog=given.streams)
    step = given.streams / given.tokens_per_s
    multiprocessing.Process(target=serve, args=(listener, step), daemon=True).start()
    endpoint = Endpoint(f"http://127.0.0.1:{listener.getsockname()[1]}", "model")
    chat = user_message("word " * 200)
    requests = [Request(prompt=[], output_tokens=n, chat=chat, max_tokens=n) for n in LENGTHS]
    for seed in range(3):
        used, started = time.thread_time(), time.monotonic()
        probe = closed_loop(endpoint, requests, given.streams, 3, seed)
        share = (time.thread_time() - used) / (time.monotonic() - started)
        print(
            f"{tokens_per_s(probe):,.0f} tokens/s, on {share:.0%} of a core "
            f"({probe.client_load:.0%} with its waits for one)"
        )


if __name__ == "__main__":
    main()
