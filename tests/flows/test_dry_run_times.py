"""The times that a dry run predicts for steps that have never run."""

from types import SimpleNamespace

from pipeline.recipe import load_recipe
from pipeline.steps.dry_run.times import _estimate


def seconds(step, gpu=False, **calibration):
    recipe = load_recipe({"name": "bot", "base": "owner/model", "calibration": calibration})
    run = SimpleNamespace(recipe=recipe, compute=SimpleNamespace(gpu=gpu))
    return _estimate(run, step, 2**30, 0)


def test_calibrating_on_a_cpu_takes_longer_the_more_text_it_reads():
    for step in ("sample general text", "quantize gptq"):
        assert seconds(step) > 5 * seconds(step, samples=8) > 5 * seconds(step, gpu=True)
    for step in ("quantize fp8", "quantize gguf-q8_0", "merge"):
        assert seconds(step) == seconds(step, samples=8)
