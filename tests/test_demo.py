from pipeline.data.reading import read_examples
from pipeline.demo.show import write_demo
from pipeline.evaluate.general_text import read_general
from pipeline.recipe import load_recipe


def test_the_demo_brings_all_its_text_and_so_samples_none(tmp_path):
    recipe = load_recipe(write_demo(tmp_path))
    assert len(read_examples(recipe.data)) > 1000
    general = read_general(recipe.calibration)
    assert len(general) >= 12  # a third is held out, and the rest fills two windows
    assert all(len(example.text.split()) > 20 for example in general)
