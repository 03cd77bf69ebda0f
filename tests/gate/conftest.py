import pytest

from pipeline.registry import promote, publish
from tests.gate.measurements import STEADY, measured
from tests.releases import release_in


@pytest.fixture
def production(tmp_path):
    release = release_in(tmp_path / "old", 1, measured=measured(STEADY))
    promote(publish(release.path, tmp_path / "registry").reference, "production")
    return f"{tmp_path}/registry/colours@production"
