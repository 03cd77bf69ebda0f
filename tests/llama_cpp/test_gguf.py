"""GGUF artifacts, made by the real converter and quantizer."""

import shutil

import pytest
import torch

from pipeline.checkpoint import values
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.gguf_weights import stored_weights
from pipeline.checks import check
from pipeline.engines.llama_cpp.conversion import tensor_map
from pipeline.errors import BadInput
from pipeline.quantize import quantize
from pipeline.recipe import Calibration
from tests import tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """The converter adds 1 to Gemma's norms, and leaves out its tied head."""
    folder = tmp_path_factory.mktemp("gguf {braces}")
    source = tiny.make(folder / "source", "gemma3_text", torch.bfloat16)
    quantize(source, "gguf-bf16", folder / "gguf")
    return source, folder / "gguf"


def test_the_round_trip_of_gguf_bf16_is_exact(gemma, monkeypatch):
    source, read = Checkpoint(gemma[0]), values.read
    # No value may come from the source.
    monkeypatch.setattr(values, "read", lambda slot: torch.full_like(read(slot), torch.nan))
    file = Checkpoint(gemma[1]).gguf
    stored = stored_weights(file, source, tensor_map(source, None), torch.float32)
    for name, slot in source.tensors.items():
        rows = len(tiny.tokenizer()) if "embed_tokens" in name else None  # it drops the padding
        assert torch.equal(stored[name][:rows], read(slot).float()[:rows]), name


def test_check_reads_what_the_file_holds(gemma, tmp_path):
    checked = check(gemma[1])
    assert checked.passed and "gguf-not-read" in {found.rule for found in checked.findings}
    copy = shutil.copytree(gemma[1], tmp_path / "copy")
    (copy / "chat_template.jinja").write_text("System. " + tiny.TEMPLATE)
    assert "gguf-stale" in {found.rule for found in check(copy).findings}
    (copy / "model.gguf").write_bytes((copy / "model.gguf").read_bytes()[:-100])
    assert "shard-damaged" in {found.rule for found in check(copy).findings}


def test_an_unknown_architecture_is_refused_before_any_work(llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    tiny.edit(model / "config.json", architectures=["NovelForCausalLM"])
    with pytest.raises(BadInput, match="doesn't know the architecture NovelForCausalLM"):
        quantize(model, "gguf-q4_k_m", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("context", "length", "tokens"),
    [(4096, 2048, 32_768), (512, 2048, 32_768), (4096, 768, 49_152)],
)
def test_as_much_general_text_is_sampled_as_fills_the_importance_matrix(
    context, length, tokens, gemma, tmp_path, monkeypatch
):
    def stop(_model, tokens, *_):
        raise InterruptedError(tokens)

    monkeypatch.setattr("pipeline.quantize.step.sample_general_text", stop)
    model = shutil.copytree(gemma[0], tmp_path / "model")
    tiny.edit(model / "config.json", max_position_embeddings=context)
    with pytest.raises(InterruptedError) as asked:
        quantize(model, "gguf-q4_k_m", tmp_path / "out", calibration=Calibration(length=length))
    assert tokens <= asked.value.args[0] < tokens + 1000  # with no data, all of the text is general
