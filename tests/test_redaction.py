"""Secrets are hidden by shape and by value, and ordinary text is left alone."""

import logging

import pytest

from pipeline import redaction
from pipeline.errors import BadInput
from pipeline.recipe import Tuning, Workload, load_recipe
from pipeline.redaction import redact, redacting_logs, remember
from pipeline.runtime import progress
from pipeline.search.single_server import bench_url

ORDINARY = [
    "hf://acme/bot@production and mlflow://bot@champion",
    "oci://127.0.0.1:5000/acme/bot@sha256:" + "ab12" * 16,
    "oci://registry:5000/acme/bot@production",
    "https://hub.example/Qwen/Qwen2.5-7B-Instruct/resolve/" + "ab12" * 10 + "/config.json",
    "See https://docs.example/page#the-engine, or http://[::1]:8000/v1?recursive=true.",
    'eos_token=<|im_end|>, "pad_token": "<pad>", max_tokens=100000, token=5',
    "/data/production/v1 has 1 file for bot@production",
    'HF_TOKEN="${HF_TOKEN}" vllm serve; Bearer authentication failed',
    "/tmp/run-2024a/Support-Bot2/report.html",
]


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at 'https://me:pw@host/api'.", "at 'https://***@host/api'."),
        ("https://me:p@s/s#w@host:4200/api", "https://***@host:4200/api"),
        ("https://me:12/ss@host/api", "https://***@host/api"),
        ("postgresql+psycopg://me:p%40w@db/x", "postgresql+psycopg://***@db/x"),
        ("https://sometoken@host", "https://***@host"),
        ("oci://me:pw@host/bot@production", "oci://***@host/bot@production"),
        ("https://host/a?X-Amz-Signature=ab&x=abcdefg", "https://host/a?X-Amz-Signature=***&x=***"),
        ("https://host/#access_token=abc", "https://host/#access_token=***"),
        ("https://host/hooks/T0a1B2c3D4e5F6g7H8/x", "https://host/hooks/***/x"),
        (
            "exceeded with url: /api?code=abcdefgh (Caused",
            "exceeded with url: /api?code=*** (Caused",
        ),
        ("Authorization: Basic dXNlcjpwdw==", "Authorization: Basic ***"),
        ("{'api_key': 'abc'} PGPASSWORD=abc", "{'api_key': '***'} PGPASSWORD=***"),
    ],
)
def test_a_secret_is_found_by_its_shape(text, expected):
    assert redact(text) == expected == redact(expected)


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_stays(text, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:////tmp/run-2024a/mlflow.db")
    monkeypatch.setenv("CI_PROJECT_URL", "https://git.example/acme/Support-Bot2")
    for value in ("1", "production", "/data/production"):
        remember("SETTING", value)
    assert redact(text) == text


@pytest.mark.parametrize(
    ("name", "value", "quoted"),
    [
        ("PREFECT_API_URL", "https://me:hunter2/x@host/api", "hunter2"),
        ("MLFLOW_TRACKING_URI", "https://me:hun%40ter2@host", "hun@ter2"),
        ("HF_ENDPOINT", "https://host/t/my-path-key-1", "my-path-key-1"),
        ("https_proxy", "me:hunter 2@proxy:3128", "hunter%202"),
        ("AWS_SECRET_KEY", "a/b+c=1234", "a%2Fb%2Bc%3D1234"),
    ],
)
def test_a_secret_in_the_environment_is_found_by_its_value(name, value, quoted, monkeypatch):
    monkeypatch.setenv(name, value)
    assert redact(f"refused '{quoted}'") == "refused '***'"


def test_log_records_are_redacted(caplog):
    progress.log.addHandler(caplog.handler)
    progress.log.warning("%s", "http://me:hunter2@ours")
    progress.log.removeHandler(caplog.handler)
    with redacting_logs():
        error = ValueError("http://me:hunter2@theirs")
        logging.getLogger("library").error("failed", exc_info=error)
    assert "@ours" in caplog.text and "@theirs" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("more", "overrides"),
    [
        ("engine: {env: {A: *hunter2}}", []),
        ("engine: {env: {A: !hunter2 }}", []),
        ("engine: {env: {A: !!int hunter2}}", []),
        ("engine: {env: {a:hunter2}}", []),
        ("engine: {env: A=hunter2}", []),
        ("format: https://me:hunter2@host", []),
        ("", ["engine.env.A hunter2"]),
        ("", ["name.A=hunter2"]),
    ],
)
def test_a_recipes_error_quotes_no_secret(more, overrides, tmp_path):
    (tmp_path / "r.yaml").write_text(f"name: bot\nbase: acme/base\n{more}")
    with pytest.raises(BadInput) as refusal:
        load_recipe(tmp_path / "r.yaml", overrides)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("url", ["http://:pw@127.0.0.1", "http://127.0.0.1/v1?key=pw"])
def test_bench_refuses_a_secret_in_its_url(url):
    with pytest.raises(BadInput, match="give the key in VLLM_API_KEY"):
        bench_url(url, Workload(), Tuning())


def test_a_commands_error_is_redacted(tuneship):
    done = tuneship("run", "no-such-password=hunter2", "--json", code=2)
    assert "password=***" in done.json["error"] and "hunter2" not in done.stderr
