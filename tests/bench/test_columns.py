"""`bench --column`, against a scripted server."""

import json

from tests.bench.test_remote import server  # noqa: F401


def test_bench_reads_the_columns_that_are_named(server, tmp_path, tuneship_here):  # noqa: F811
    (data := tmp_path / "rows.jsonl").write_text(json.dumps({"ask": "Why?", "say": "Because."}))
    load = ["--concurrency", 1, "--rounds", 2, "--probe-s", 0.02]
    columns = ["--column", "prompt=ask", "--column", "answer=say"]
    tuneship_here("bench", server.url, "--data", data, *columns, *load)
    assert server.heard[-1]["messages"] == [{"role": "user", "content": "Why?"}]
    assert "--data" in tuneship_here("bench", server.url, *columns, code=2).stderr
