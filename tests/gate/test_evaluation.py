import json

import pytest

from pipeline.checkpoint.source import Origin
from pipeline.data.reading import read_examples
from pipeline.gate.evaluation import evaluate
from pipeline.manifest import load_manifest, write_release
from pipeline.runtime.files import digest_files, digest_of, files_in
from tests import tiny
from tests.releases import FORMAT_1
from tests.stand_in_engine import stand_in


@pytest.mark.vllm
def test_a_fine_tune_gives_its_own_answers_and_not_the_bases(merged, tuneship, tmp_path):
    data, answers = tmp_path / "test.jsonl", tmp_path / "answers.jsonl"
    # The tiny model learns each answer's wording, but not which thing to name in it.
    tuned = tiny.conversations("Name the colour by the")[::72]
    untuned = tiny.conversations("is")[1::216]
    tiny.write_rows(data, tuned + untuned)
    words = ["--data", data, "--scorer", "contains", "--answers", answers, "--json"]
    result = tuneship("eval", merged, *words).json
    assert (result["score"], result["samples"], result["cut_off"]) == (0.75, 16, 0)
    for line in map(json.loads, answers.read_text().splitlines()):
        assert line["answer"]["tokens"] > 1
        assert line["score"] == (line["expected"]["content"] != "is")


def test_a_release_scored_on_its_own_data_gets_a_warning(llama, idle_device, tmp_path):
    own, other = tmp_path / "renamed.jsonl", tmp_path / "test.jsonl"
    tiny.write_rows(own, tiny.conversations()[:3])
    tiny.write_rows(other, tiny.conversations()[3:6])
    manifest = load_manifest(FORMAT_1)
    data = Origin(
        name="train.jsonl", digest="sha256:" + digest_of([*map(repr, read_examples(own))])
    )
    files = {"files": digest_files(llama, files_in(llama))}
    changes = {
        "weights": {"bf16": manifest.weights["bf16"].model_copy(update=files)},
        "lineage": manifest.lineage.model_copy(update={"data": data}),
    }
    write_release(manifest.model_copy(update=changes), {"bf16": llama}, tmp_path / "release")
    options = {"engine": [stand_in(tmp_path).command], "profile": manifest.profiles[0].name}
    seen, unseen = (evaluate(tmp_path / "release", rows, **options) for rows in (own, other))
    assert [found.rule for found in seen.findings] == ["scored-on-training-data"]
    assert not unseen.findings and unseen.samples == 3
