import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.errors import EnvironmentFailure
from pipeline.record import Record
from pipeline.store import Store


class Count(Record):
    number: int


def test_two_runs_make_an_entry_once(tmp_path):
    calls = []

    def make(folder):
        calls.append(folder)
        time.sleep(0.2)
        return Count(number=len(calls))

    with ThreadPoolExecutor() as pool:
        built = list(pool.map(lambda _: Store(tmp_path).build("a", [1], Count, make), range(3)))
    assert len(calls) == 1 and sorted(one.cached for one in built) == [False, True, True]


def test_a_step_that_fails_leaves_nothing_to_be_taken_for_whole(tmp_path):
    def make(folder):
        (folder / "half").touch()
        raise OSError("No space left on device")

    with pytest.raises((OSError, EnvironmentFailure), match="No space left"):
        Store(tmp_path).build("a", [1], Count, make)
    assert not Store(tmp_path).find("a", [1], Count) and not list(tmp_path.rglob("half"))


def test_gc_leaves_a_running_run_and_recent_entries_alone(tmp_path):
    store = Store(tmp_path)
    store.build("a", [1], Count, lambda _: Count(number=1))
    with store.in_use(), pytest.raises(EnvironmentFailure, match="A run is using"):
        store.collect(0)
    assert (store.collect(1).entries, store.collect(0).entries) == (0, 1)
