"""The flags after `tuneship serve REF --`."""

import pytest

from pipeline.engines.launch import Flag
from pipeline.engines.vllm.engine import Vllm
from pipeline.errors import BadInput
from pipeline.manifest.serve import added_flags, serve
from tests.releases import release_in
from tests.stand_in_engine import stand_in


def read(line):
    flags = added_flags(Vllm, line.split())
    engine = Vllm(command=("vllm",), version="0.26.0", origin="named")
    engine.refuse_invalid_flags(flags, "After --")
    return flags


def test_flags_are_read_as_vllm_spells_them():
    line = "--max_num_batched_tokens=64 --seed -1 --no-enforce-eager --lora-modules a=b c=d"
    assert read(line) == {
        "max-num-batched-tokens": "64",
        "seed": "-1",
        "enforce-eager": False,
        "lora-modules": ["a=b", "c=d"],
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-num-seq 4", "Did you mean --max-num-seqs"),
        ("--max-num-seqs", "needs a value"),
        ("--max-num-seqs 4 5", "takes one value"),
        ("--enforce-eager yes", "is a switch"),
        ("--port 1", "before the --"),
        ("-tp 2", "long name"),
        ("hunter22", "long name"),
        ("--api_key hunter22", "VLLM_API_KEY"),
        ("--hf-token=hunter22", "may hold a secret"),
        ("--otlp-traces-endpoint https://me:hunter22@traces.example", "may hold a secret"),
    ],
)
def test_bad_flags_are_refused_without_their_secrets(line, message):
    with pytest.raises(BadInput, match=message) as error:
        read(line)
    assert "hunter22" not in str(error.value)


def test_added_flags_override_the_measured_ones_with_a_warning(tmp_path, caplog):
    measured = [Flag(name=name, value=8, reason="") for name in ("max-num-seqs", "seed")]
    release = release_in(tmp_path / "release", flags=measured, request_kind="chat")
    engine, log = stand_in(tmp_path), tmp_path / "log"
    with serve(release, log, port=0, engine=[engine.command], flags=["--max-num-seqs", "4"]):
        (started,) = engine.events("start")
    assert "--max-num-seqs=4 --seed=8" in started
    assert "not measured or checked with --max-num-seqs=4" in caplog.text


def test_the_command_reads_flags_after_two_dashes(tmp_path, tuneship):
    release, engine = release_in(tmp_path / "release"), stand_in(tmp_path)
    words = ["--engine", engine.command, "--", "--max-num-seq", "4"]
    assert "no flag --max-num-seq." in tuneship("serve", release.path, *words, code=2).stderr
    assert not engine.events("start")
