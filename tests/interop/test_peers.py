"""Real AutoAWQ and AutoGPTQ read the native layouts, and tuneship reads theirs."""

import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.loading import load_model
from pipeline.checks import check
from pipeline.quantize import Job, quantize_into
from tests.adapters import TOKENS, logits

PYTHON = Path(__file__).parents[2] / ".venv-interop/bin/python"
pytestmark = [
    pytest.mark.skipif(not PYTHON.exists(), reason="`make interop` installs the two tools"),
    pytest.mark.filterwarnings("ignore"),
]


def peer(*words):
    subprocess.run([PYTHON, Path(__file__).with_name("peer.py"), *words], check=True)


def assert_read_alike(tool, model, artifact):
    """The two readings are far closer to each other than either is to the unquantized model."""
    peer("read", tool, artifact, saved := artifact.with_name("logits"))
    exact, ours = (logits(load_model(folder, Compute())) for folder in (model, artifact))
    assert (load_file(saved)["logits"] - ours).norm() < 0.2 * (exact - ours).norm()


@pytest.mark.parametrize(("scheme", "tool"), [("awq", "awq"), ("gptq", "gptq"), ("gptq8", "gptq")])
def test_each_tool_reads_its_layout(scheme, tool, llama, tmp_path):
    job = Job(scheme=scheme, format="native")
    quantize_into(llama, job, TOKENS.tolist(), tmp_path / "ours", Compute())
    assert_read_alike(tool, llama, tmp_path / "ours")


@pytest.mark.parametrize("made", ["awq", "gptq", "gptq act-order"])
def test_a_checkpoint_from_each_tool_is_read(made, llama, tmp_path):
    tool, *options = made.split()
    peer("write", tool, llama, tmp_path / "theirs", *options)
    assert check(tmp_path / "theirs", base=llama).passed
    assert_read_alike(tool, llama, tmp_path / "theirs")
