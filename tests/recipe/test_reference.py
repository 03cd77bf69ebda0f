from pathlib import Path

from pipeline.recipe import Recipe
from pipeline.recipe.reference import COMMAND, reference_page

PAGE = Path(__file__).parents[2] / "docs/recipe-reference.md"


def test_the_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == reference_page(), f"Run: {COMMAND}"


def test_every_key_has_a_description_and_a_row():
    recipe, page = Recipe.model_json_schema(), reference_page()
    for section in (recipe, *recipe["$defs"].values()):
        rows = page.split(section["description"] + "\n\n| Key")[1].split("\n\n")[0]
        for name, key in section["properties"].items():
            assert key.get("description", "").endswith("."), f"{section['title']}.{name}"
            assert f"\n| `{name}` |" in rows
