import json
import shutil

from pipeline.merge import merge
from tests import tiny
from tests.adapters import adapt


def read(path):
    return json.loads(path.read_text())


def test_training_files_are_carried_over_byte_for_byte(llama, tmp_path):
    adapter, out = tmp_path / "adapter", tmp_path / "out"
    adapt(llama, adapter)
    tiny.save_tokenizer(adapter)
    (adapter / "chat_template.jinja").write_text("Be brief.\n" + tiny.TEMPLATE)
    (adapter / "generation_config.json").write_text('{"eos_token_id": 2,   "top_k": 7}')
    merge([adapter], out)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (out / name).read_bytes() == (adapter / name).read_bytes()
    assert read(out / "generation_config.json")["top_k"] == 7
    assert (out / "config.json").read_bytes() == (llama / "config.json").read_bytes()


def test_the_bases_stop_tokens_survive_a_new_eos(llama, tmp_path):
    adapter = tmp_path / "adapter"
    adapt(llama, adapter)
    tiny.save_tokenizer(adapter)
    tiny.edit(adapter / "tokenizer_config.json", eos_token="<|endoftext|>")
    (adapter / "generation_config.json").write_text('{"eos_token_id": 0}')
    merge([adapter], tmp_path / "out")
    stops = read(tmp_path / "out/generation_config.json")["eos_token_id"]
    assert stops == [tiny.END_OF_TEXT, tiny.END]


def test_a_longer_training_context_is_reported(llama, tmp_path):
    adapt(llama, tmp_path / "adapter")
    shutil.copy(llama / "config.json", tmp_path / "adapter")
    tiny.edit(tmp_path / "adapter/config.json", max_position_embeddings=1024)
    (finding,) = merge([tmp_path / "adapter"], tmp_path / "out").findings
    assert finding.rule == "training-context" and "1024" in finding.message


def test_digests_follow_content_and_name_no_path(llama, tmp_path, tuneship_here):
    adapt(llama, tmp_path / "a")
    moved = merge([shutil.copytree(tmp_path / "a", tmp_path / "b")], tmp_path / "out b")
    tuneship_here("merge", "--adapter", tmp_path / "a", "--out", tmp_path / "out a")
    record = tmp_path / "out a/tuneship-merge.json"
    assert read(record)["adapters"][0]["digest"] == moved.adapters[0].digest
    assert read(record)["base"]["digest"] == moved.base.digest
    assert str(tmp_path.parent) not in record.read_text()

    adapt(llama, tmp_path / "b", seed=2)
    assert merge([tmp_path / "b"], tmp_path / "out c").adapters != moved.adapters
