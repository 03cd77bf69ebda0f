import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.errors import EnvironmentFailure
from pipeline.record import Record
from pipeline.runtime import store as store_module
from pipeline.runtime.files import digest_file, link_or_copy
from pipeline.runtime.store import Store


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
    assert not Store(tmp_path).find("a", [1], Count, make) and not list(tmp_path.rglob("half"))


def test_gc_leaves_a_running_run_and_recent_entries_alone(tmp_path):
    store = Store(tmp_path)
    store.build("a", [1], Count, lambda _: Count(number=1))
    with store.in_use(), pytest.raises(EnvironmentFailure, match="A run is using"):
        store.collect(0)
    assert (store.collect(1).entries, store.collect(0).entries) == (0, 1)


def write_weights(folder):
    (folder / "weights").write_bytes(b"w" * 2**21)
    return Count(number=1)


def build_two_that_share_weights(root):
    store = Store(root)
    first = store.build("a", [1], Count, write_weights)

    def link(folder):
        link_or_copy(first.folder / "weights", folder / "weights")
        return Count(number=2)

    return first, store.build("b", [first.digest], Count, link)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("result.json", b""),
        ("result.json", b'{"numb'),
        ("result.json", b'{"number": 7}'),
        ("result.json", None),
        ("digests.json", b"\xff"),
        ("digests.json", None),
        ("weights", None),
        ("added.safetensors", b""),
    ],
)
def test_a_damaged_entry_is_built_again(tmp_path, caplog, name, content):
    path = Store(tmp_path).build("a", [1], Count, write_weights).folder / name
    path.unlink(missing_ok=True)
    if content is not None:
        path.write_bytes(content)
    assert not Store(tmp_path).find("a", [1], Count, write_weights)
    again = Store(tmp_path).build("a", [1], Count, write_weights)
    assert not again.cached and again.result.number == 1
    assert "is damaged, so it is built again" in caplog.text and name in caplog.text
    assert Store(tmp_path).build("a", [1], Count, write_weights).cached


def test_damage_that_keeps_the_mtime_rebuilds_every_entry_that_shares_it(tmp_path):
    path = build_two_that_share_weights(tmp_path)[0].folder / "weights"
    before = path.stat()
    path.chmod(0o644)
    with path.open("r+b") as file:
        file.write(bytes(16))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for entry in build_two_that_share_weights(tmp_path):
        assert not entry.cached and set((entry.folder / "weights").read_bytes()) == set(b"w")


def test_a_run_hashes_shared_weights_once(tmp_path, monkeypatch):
    hashed = []

    def counting(path):
        hashed.append(path.name)
        return digest_file(path)

    monkeypatch.setattr(store_module, "digest_file", counting)
    for runs, cached in ((1, False), (2, True)):
        assert [entry.cached for entry in build_two_that_share_weights(tmp_path)] == [cached] * 2
        assert hashed.count("weights") == runs
