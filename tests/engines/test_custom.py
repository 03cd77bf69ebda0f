"""The user's own server: its command, what is published of it, and servers with gaps."""

import shlex
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest

from pipeline.bench.load import closed_loop
from pipeline.bench.prober import warm_up
from pipeline.bench.requests import Lengths, Request
from pipeline.bench.text_prompts import user_message
from pipeline.engines.launch import Flag, LaunchSpec
from pipeline.engines.lookup import engine_named
from pipeline.engines.server import start_servers
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.manifest.consent import needs_consent
from pipeline.manifest.environment import command_for_serving
from pipeline.manifest.launch_command import container_image, engine_of, shell_program
from pipeline.manifest.serve import warm_up_as_measured
from pipeline.redaction import redact
from pipeline.runtime import ports
from pipeline.runtime.hardware import this_machine
from tests.releases import release_in

PLACES = "{model} --host {host} --port {port}"
QUIRKY = shlex.join([sys.executable, "-I", "-S", str(Path(__file__).with_name("quirky_server.py"))])
IDS = Request(prompt=[200, 201, 202, 203, 204, 205], output_tokens=4)
CHAT = Request(prompt=[1], output_tokens=4, max_tokens=4, chat=user_message("Hello"))


@pytest.fixture(autouse=True)
def forgetful(monkeypatch):
    monkeypatch.setattr("pipeline.redaction._remembered", set())


def found(command):
    return engine_named("mine").find(shlex.split(command), this_machine())


@pytest.fixture
def started(llama, tmp_path):
    @contextmanager
    def start(words="", env=None, **flags):
        launch = LaunchSpec("mine", "bot", {"model": llama}, flags, env or {})
        engine = found(f"{QUIRKY} {PLACES} {words}")
        with start_servers([(engine, launch, tmp_path / "log")], 60) as (server,):
            yield server

    return start


def test_servers_that_start_together_never_share_a_port(llama, tmp_path, monkeypatch):
    with ports.reserved_port() as first, ports.reserved_port() as second:
        monkeypatch.setattr(ports, "_unused_tcp_port", iter([first, first, second]).__next__)
    engine = found(f"{QUIRKY} {PLACES}")
    launch = LaunchSpec("mine", "bot", {"model": llama}, {}, {})
    with start_servers([(engine, launch, tmp_path / log) for log in "ab"], 60) as servers:
        assert [urlsplit(one.endpoint.url).port for one in servers] == [first, second]


def answered(server, request):
    (sample,) = closed_loop(server.endpoint, [request], 1, 0).samples
    return sample.error or sample.tokens


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("--loading 3", None),
        ("--lists other another", None),
        ("--name {name}", "bot"),
        ("--name chosen --lists chosen", "chosen"),
        ("--name llama --lists other llama", "llama"),
    ],
)
def test_it_finds_the_model_s_name(started, llama, words, name):
    with started(words) as server:
        assert server.endpoint.model == (name or str(llama))
        assert answered(server, CHAT) == answered(server, IDS) == 4


def test_probes_leave_out_what_the_server_refuses(started):
    with started(refuses=["stream_options", "top_k", "ignore_eos", "cache_salt", "ids"]) as server:
        assert answered(server, CHAT) == answered(server, IDS) == 4
        assert answered(server, CHAT.model_copy(update={"sampling": {"top_k": -1}})) == 4
        assert "HTTP 400" in answered(server, CHAT.model_copy(update={"sampling": {"top_k": 5}}))
        assert server.endpoint.dialect.prompt_logprobs(server.endpoint, IDS.prompt) is None
        tokens, stopped = server.endpoint.dialect.generate_tokens(server.endpoint, IDS.prompt, 4)
        assert tokens and stopped


def test_a_server_that_drops_its_connections_is_measured(started):
    with started("--drops") as server:
        samples = closed_loop(server.endpoint, [CHAT], 1, 0.2).samples
        assert len(samples) > 1 and not any(one.error for one in samples)


def test_a_setting_is_kept_if_only_its_neutral_value_is_refused(started):
    with started(refuses=["top_p=1.0", "top_k"]) as server:
        fields = server.endpoint.dialect.sampling_fields
        assert fields({}, {"top_p": 0.8, "top_k": 20}) == {"top_p": 0.8}
        assert answered(server, CHAT) == 4


def test_a_release_of_chats_is_served_if_only_random_tokens_fail(started, tmp_path, caplog):
    own = {"engine": "mine", "engine_command": ["serve", *PLACES.split()]}
    (profile,) = release_in(tmp_path / "release", **own).manifest.profiles
    lengths = Lengths(input_tokens=6, output_tokens=4, longest=10, sample=[(6, 4)])

    def warm_up_for(kind):
        measured = profile.model_copy(update={"lengths": lengths, "request_kind": kind})
        warm_up_as_measured(server, server.launch, measured, cpu=True)

    with started(refuses="max_tokens=4") as server:
        warm_up_for("chat")
        assert "warm-up on random tokens failed" in caplog.text
        with pytest.raises(EnvironmentFailure, match="HTTP 400"):
            warm_up_for("lengths")


def test_a_server_with_only_chats_warms_up_and_says_what_it_cannot_measure(started):
    with started(refuses="/v1/completions") as server:
        warm_up(server.endpoint, [IDS], 2)
        assert answered(server, CHAT) == 4 and "Give chat data" in answered(server, IDS)


@pytest.mark.parametrize(
    ("flags", "version"),
    [({}, "unknown"), ({"version": "3.3.1"}, "3.3.1"), ({"version": "/home/me 1"}, "unknown")],
)
def test_the_version_is_the_server_s_own_or_unknown(started, flags, version):
    with started(**flags) as server:
        assert server.version == version


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--name unheard-of", r"add \{name\} to its command"),
        ("--refuses stream", "doesn't stream"),
        ("--config /home/nobody/mine.yaml", "did not start: Error: can't read mine.yaml"),
    ],
)
def test_a_server_that_cannot_be_used_says_why(started, words, message):
    with pytest.raises(EnvironmentFailure, match=message), started(words):
        pass


def test_a_link_after_the_error_is_not_taken_for_the_cause():
    log = "Value error, the context is too long\n  See https://errors.example/value_error\nBye"
    assert engine_named("mine").failure_cause(log) == "Value error, the context is too long"


def test_a_key_is_asked_for_and_then_used(started, monkeypatch):
    env = {"QUIRKY_KEY": "a-test-key"}
    with (
        pytest.raises(EnvironmentFailure, match="Put its key in TUNESHIP_API_KEY"),
        started(env=env),
    ):
        pass
    monkeypatch.setenv("TUNESHIP_API_KEY", "a-test-key")
    with started(env=env) as server:
        assert answered(server, CHAT) == 4


def test_a_server_that_listens_beyond_loopback_is_stopped(started, monkeypatch):
    real = psutil.net_connections

    def as_if_everywhere(kind):
        return [SimpleNamespace(status=c.status, laddr=("0.0.0.0", c.laddr[1])) for c in real(kind)]

    monkeypatch.setattr(psutil, "net_connections", as_if_everywhere)
    with pytest.raises(EnvironmentFailure, match=r"listens on 0\.0\.0\.0"), started():
        pass


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sh {model} --port {port}", r"lacks \{host\}"),
        (f"DEBUG=1 sh {PLACES}", "under the engine's `env`"),
        (f"sh {PLACES} > out.log", "without a shell, so word 7"),
        (f"sh {PLACES} --log /home/me/{{name}}.log", "has a placeholder in word 8"),
        (f"sh {PLACES} && true", "without a shell"),
        (f"sh {PLACES} --cache $HOME/x", "without a shell"),
    ],
)
def test_a_command_that_cannot_work_is_refused(command, message):
    with pytest.raises(BadInput, match=message):
        found(command)


def test_a_missing_program_is_named_without_its_path():
    with pytest.raises(EnvironmentFailure, match="runs nothing, and there is no such program"):
        found(f"/home/nobody/nothing {PLACES}")


def test_values_reach_the_server_as_single_words(tmp_path):
    model, flags = tmp_path / "a {port}; b", {"max_batch": 8, "c": True, "extra": {"a": 1}}
    launch = LaunchSpec("mine", "bot", {"model": model}, flags)
    engine = found(f'sh {PLACES} \'{{"as": "{{name}}"}}\'')
    argv = engine.server_command(launch, "127.0.0.1", 9, True).argv
    assert argv[1:7] == [str(model), "--host", "127.0.0.1", "--port", "9", '{"as": "bot"}']
    assert argv[7:] == ["--max_batch", "8", "-c", "--extra", '{"a": 1}']
    assert engine.read_arguments(argv[7:]) == flags | {"max_batch": "8", "extra": '{"a": 1}'}
    with pytest.raises(BadInput, match="no-cache: true"):
        engine.refuse_invalid_flags({"cache": False})


@pytest.mark.parametrize(
    ("words", "public", "private"),
    [
        ("/home/me/server.py", "{}", "/home/me/server.py"),
        ("--config=./mine.yaml", "--config={}", "./mine.yaml"),
        ("-v /home/me:/data", "-v {}", "/home/me:/data"),
        ("--api-key hunter22==", "--api-key {}", "hunter22=="),
        ("--ngrok-authtoken=hunter22", "--ngrok-authtoken={}", "hunter22"),
        ("-e LICENSE=hunter22", "-e LICENSE={}", "hunter22"),
        ("--to https://me:hunter22@example.com", "--to {}", "https://me:hunter22@example.com"),
    ],
)
def test_secrets_and_paths_are_withheld(monkeypatch, words, public, private):
    plain = f"{PLACES} -m {{model}}/model.gguf --max-tokens 9 acme/server:1 {{host}}:{{port}}"
    engine = found(f"/bin/sh {plain} {words}")
    name = f"TUNESHIP_ARG_{len(engine.command) - 1}"
    published = engine.published_command()
    assert " ".join(published) == f"sh {plain} {public.format(f'${{{name}}}')}"
    assert "hunter22" not in redact(f"the server's log quotes {private}")
    with pytest.raises(BadInput, match=name):
        command_for_serving(published)
    monkeypatch.setenv(name, private)
    assert command_for_serving(published) == ("sh", *engine.command[1:])


def test_a_published_command_needs_consent_and_is_shown_whole(tmp_path):
    command = ["serve", "{model}", "a b", "\x1b[2K", "--config=${TUNESHIP_ARG_4}", "{host}:{port}"]
    release = release_in(tmp_path / "release", engine="mine", engine_command=command, env={})
    (profile,) = release.manifest.profiles
    short = profile.model_copy(update={"flags": [Flag(name="c", value=8, reason="")]})
    assert needs_consent(short)[1:] == ["-c"]
    assert needs_consent(profile)[0].startswith("the command `serve '{model}' 'a b' '\\x1b[2K'")
    words = shell_program(release.manifest, profile, "/my model", lambda name: f'"${name}"')
    assert words[1:3] == ["'/my model'", "'a b'"]
    assert words[4:] == ['--config="$TUNESHIP_ARG_4"', "127.0.0.1:8000"]
    with pytest.raises(BadInput, match="--to shell"):
        container_image(profile)
    with pytest.raises(BadInput, match="has no engine 'mine'"):
        engine_of(profile.model_copy(update={"engine_command": None}))
