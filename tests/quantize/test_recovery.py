"""Recovery on a tiny fine-tune. What it wrote is read back from the files."""

import pytest
import torch

from pipeline.checkpoint import values
from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.loading import load_model, skeleton
from pipeline.checkpoint.tokenizer import load_tokenizer
from pipeline.checks import check
from pipeline.data.corpus import rendered
from pipeline.data.reading import read_examples
from pipeline.errors import BadInput
from pipeline.evaluate.general_text import build_corpus
from pipeline.evaluate.logits import compare
from pipeline.quantize import Job, quantize, quantize_into
from pipeline.quantize.recovery import distil
from pipeline.quantize.recovery.memory import MemoryPlan, plan_memory
from pipeline.quantize.recovery.settings import Settings
from pipeline.quantize.recovery.step import recover_into
from pipeline.quantize.recovery.student import load_student
from pipeline.quantize.recovery.text import Passage, RecoveryText, recovery_text
from pipeline.recipe import Calibration, Quality
from pipeline.runtime.hardware import GIB
from tests import tiny
from tests.adapters import logits

pytestmark = pytest.mark.filterwarnings("ignore")

WINDOWS = torch.randint(4, 370, (24, 64), generator=torch.Generator().manual_seed(0)).tolist()
RANDOM_TEXT = RecoveryText(*([Passage(w[:8], w[8:]) for w in part] for part in (WINDOWS, WINDOWS)))
AMPLE_S = 600  # the epochs end first, so a slow machine gives the same result
BRIEF = Settings(most_epochs=2)


def plain(model, folder, scheme="gptq", format="compressed-tensors"):
    return quantize_into(model, Job(scheme=scheme, format=format), WINDOWS[:4], folder, Compute())


def changed_parts(before, after):
    old, new = Checkpoint(before).tensors, Checkpoint(after).tensors
    return {
        ".".join(name.split(".")[-2:]) if "norm" in name else name.rpartition(".")[2]
        for name in old
        if not torch.equal(values.read(old[name]), values.read(new[name]))
    }


@pytest.fixture(scope="module")
def text(merged, fine_tune):
    return recovery_text(merged, read_examples(fine_tune / "chats.jsonl")[:200], [])


@pytest.mark.parametrize(
    "scheme, format, trained",
    [
        ("awq", "compressed-tensors", {"weight_scale"}),
        ("awq", "native", {"scales"}),
        ("gptq", "native", {"scales"}),
        ("autoround", "native", {"scales"}),  # in GPTQ's format, and with negative scales
    ],
)
def test_recovery_lowers_the_kl_and_keeps_the_layout(
    scheme, format, trained, merged, text, tmp_path, monkeypatch
):
    monkeypatch.setattr("pipeline.quantize.modifiers.AUTOROUND_ITERATIONS", 2)
    before, after = tmp_path / "plain", tmp_path / "recovered"
    artifact = plain(merged, before, scheme, format)
    recovery = recover_into(
        merged, before, artifact, text, AMPLE_S, after, Compute(), BRIEF
    ).recovery

    def listing(folder):
        slots = Checkpoint(folder).tensors.items()
        sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
        return sizes, {name: (slot.dtype, slot.shape) for name, slot in slots}

    assert listing(after) == listing(before) and check(after, base=merged).passed
    assert (after / "config.json").read_bytes() == (before / "config.json").read_bytes()
    changed = changed_parts(before, after)
    assert {part for part in changed if "norm" not in part} == trained
    assert "input_layernorm.weight" in changed

    exact, *rounded = (load_model(folder, Compute()) for folder in (merged, before, after))
    rows = [passage.prompt + passage.answer for passage in text.held_out]
    old, new = (compare(exact, one, rows, "").kl_mean for one in rounded)
    assert new < 0.7 * old
    assert (recovery.kl_before, recovery.kl_after) == pytest.approx((old, new), rel=0.1)


@pytest.mark.parametrize(
    "family, dtype, plan",
    [
        ("llama", torch.float16, MemoryPlan(256, False)),
        ("gemma2", torch.bfloat16, MemoryPlan(256, True)),
        ("mixtral", torch.bfloat16, MemoryPlan(256, True)),
    ],
)
def test_the_student_computes_with_what_is_stored(family, dtype, plan, tmp_path, monkeypatch):
    """In 16 bits, as on a GPU."""
    model, before = tiny.make(tmp_path / "model", family, dtype=dtype), tmp_path / "plain"
    plain(model, before, "awq")
    monkeypatch.setattr("pipeline.checkpoint.loading.working_dtype", lambda *_: dtype)
    student = load_student(before, plan, BRIEF, Compute())
    torch.testing.assert_close(logits(student.model), logits(load_model(before, Compute())))
    offsets = {round(float((one.effect - one.first).mean())) for one in student.norms.values()}
    assert offsets == {1 if family == "gemma2" else 0}

    targets = distil.teacher_targets(model, RANDOM_TEXT, AMPLE_S, Compute(), BRIEF)
    distil.train(student, targets.training, AMPLE_S, BRIEF)
    student.save(after := tmp_path / "recovered")
    assert "weight_scale" in changed_parts(before, after)
    torch.testing.assert_close(logits(student.model), logits(load_model(after, Compute())))


def test_a_worse_result_is_discarded(llama, tmp_path):
    before, after = tmp_path / "plain", tmp_path / "recovered"
    reckless = Settings(scale_rate=3, most_epochs=1)
    artifact = recover_into(
        llama, before, plain(llama, before), RANDOM_TEXT, AMPLE_S, after, Compute(), reckless
    )
    assert artifact.recovery is None and not after.exists()
    assert "discarded" in artifact.findings[-1].message


def test_answers_to_held_out_prompts_are_not_trained_on(merged, fine_tune):
    examples = read_examples(fine_tune / "chats.jsonl")
    answers = [(row.prompt, [7, 7, 7]) for row in rendered(examples, load_tokenizer(merged))]
    text = recovery_text(merged, examples, [], answers)
    learned, judging = ({tuple(p.prompt) for p in part} for part in (text.training, text.held_out))
    assert judging and learned.isdisjoint(judging)
    assert {tuple(p.prompt) for p in text.training if p.answer == [7, 7, 7]} == learned


def test_prompts_without_answers_get_the_teachers(merged, text):
    prompts = RecoveryText([Passage(one.prompt, []) for one in text.training[:8]], text.held_out)
    targets = distil.teacher_targets(merged, prompts, AMPLE_S, Compute(), BRIEF)
    assert any((batch.kinds == 2).any() for batch in targets.training)


def test_the_command_never_trains_on_the_rows_that_judge(
    merged, fine_tune, tuneship_here, tmp_path, monkeypatch
):
    data, seen, train = fine_tune / "chats.jsonl", [], distil.train

    def watched(student, batches, seconds, _):
        seen.extend(row for batch in batches for row in batch.tokens.tolist())
        return train(student, batches, seconds, BRIEF)

    monkeypatch.setattr(distil, "train", watched)
    artifact = tuneship_here(
        *("quantize", merged, "--scheme", "awq", "--data", data, "--samples", 2, "--length", 64),
        *("--recover", "--recover-budget-s", AMPLE_S, "--out", tmp_path / "out", "--json"),
    ).json
    assert artifact["recovery"]["kl_after"] < artifact["recovery"]["kl_before"]
    assert "recovered" in {finding["rule"] for finding in artifact["findings"]}
    assert all(path.is_file() for path in (tmp_path / "out").iterdir())
    judging = build_corpus(
        merged, read_examples(data), [], Calibration(samples=1), Quality()
    ).held_out
    assert seen and judging
    assert not any(row[: one.prompt_length] == one.prompt for one in judging for row in seen)


def test_recovery_refuses_what_it_cannot_do(llama, tmp_path):
    with pytest.raises(BadInput, match=r"4-bit integer weights .*awq, gptq.*not for fp8"):
        quantize(llama, "fp8", tmp_path / "out", recover=True)
    with pytest.raises(BadInput, match="Add --recover"):
        quantize(llama, "awq", tmp_path / "out", recover_budget_s=10)


def test_a_seven_b_is_planned_to_fit_the_card(seven_b):
    model = skeleton(Checkpoint(seven_b()), False).to(torch.bfloat16)
    small, large = (plan_memory(model, size * GIB, 6144) for size in (21, 79))
    assert small.checkpointing and small.batch_tokens >= 1024
    assert not large.checkpointing and large.batch_tokens >= 4096
    with pytest.raises(BadInput, match="larger GPU"):
        plan_memory(model, 7 * GIB, 6144)
