import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.errors import BadInput
from pipeline.runtime.files import new_folder

NAMES = ["a.json", "m.json", "weights"]
WRITE = """
import os, signal, sys
from pathlib import Path
from pipeline.runtime.files import new_folder

target, moves = Path(sys.argv[1]), int(sys.argv[2])
rename = Path.rename

def rename_until_killed(path, to):
    global moves
    if moves == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    moves -= 1
    return rename(path, to)

with new_folder(target, last="m.json") as draft:
    print("working")
    (draft / "weights").mkdir()
    for name in ("a.json", "m.json", "weights/shard"):
        (draft / name).write_text("first")
    if moves == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    Path.rename = rename_until_killed
"""


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def write(target):
    with new_folder(target) as draft:
        (draft / "new").write_text("second")


def killed_after(moves, target):
    ended = subprocess.run([sys.executable, "-c", WRITE, target, str(moves)], check=False)
    assert ended.returncode == -signal.SIGKILL


def test_the_working_directory_is_filled_in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lost+found").mkdir()
    write(Path())
    assert listing(Path()) == ["lost+found", "new"]


@pytest.mark.parametrize("name", [".", "out"])
def test_a_failure_leaves_nothing(tmp_path, name):
    with pytest.raises(KeyError), new_folder(tmp_path / name) as draft:
        (draft / "half").touch()
        raise KeyError
    assert not listing(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [(".", "holds mine"), ("mine", "not a folder"), ("mine/out", "is a file")]
)
def test_an_unusable_target_is_refused_before_the_work(tmp_path, name, message):
    (tmp_path / "mine").touch()
    with pytest.raises(BadInput, match=message), new_folder(tmp_path / name):
        pytest.fail("The work began.")


def test_a_file_that_appears_during_the_work_is_not_overwritten(tmp_path):
    with pytest.raises(BadInput, match="holds new"), new_folder(tmp_path) as draft:
        (draft / "new").write_text("ours")
        (tmp_path / "new").write_text("mine")
    assert (tmp_path / "new").read_text() == "mine"


def test_the_next_command_removes_an_abandoned_draft_and_never_a_live_one(tmp_path):
    with new_folder(tmp_path / "live") as draft:
        (draft / "kept").touch()
        killed_after(0, tmp_path / "dead")
        assert len(listing(tmp_path)) == 2
        write(tmp_path / "next")
    assert listing(tmp_path) == ["live", "next"] and listing(tmp_path / "live") == ["kept"]


def test_a_draft_without_a_lock_is_removed_once_it_is_old(tmp_path):
    for name in (".old.partial-0123abcd", ".recent.partial-0123abcd"):
        (tmp_path / name).mkdir()
    os.utime(tmp_path / ".old.partial-0123abcd", (0, 0))
    write(tmp_path / "out")
    assert listing(tmp_path) == [".recent.partial-0123abcd", "out"]


@pytest.mark.parametrize("name", [".", "out"])
def test_a_second_writer_is_refused_before_its_work(tmp_path, name):
    with new_folder(tmp_path / name), pytest.raises(BadInput, match="Another command"):
        write(tmp_path / name)


@pytest.mark.parametrize("moves", [0, 1, 2])
def test_a_kill_while_filling_neither_passes_for_whole_nor_blocks_a_retry(tmp_path, moves):
    killed_after(moves, tmp_path)
    assert len(listing(tmp_path)) == 1 + moves and "m.json" not in listing(tmp_path)
    write(tmp_path)
    assert listing(tmp_path) == ["new"]


def test_a_retry_spares_what_the_user_changed_after_the_kill(tmp_path):
    killed_after(2, tmp_path)
    (tmp_path / "a.json").write_text("mine")
    with pytest.raises(BadInput, match=r"holds a\.json"):
        write(tmp_path)
    assert listing(tmp_path) == ["a.json"]


@pytest.fixture
def with_mounts(tmp_path):
    """Runs a shell script in a mount namespace of its own."""

    def run(script):
        command = ["sh", "-c", 'unshare -rm sh -ec "$0"', script]
        env = os.environ | {"PYTHON": sys.executable, "WRITE": WRITE, "TOP": str(tmp_path)}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    if (probe := run('mount -t tmpfs none "$TOP"')).returncode:
        pytest.skip(f"This user can't mount a tmpfs: {probe.stderr.strip()}")
    return run


def test_a_mount_point_in_a_read_only_parent_is_filled(with_mounts):
    ended = with_mounts("""
        mount -t tmpfs none "$TOP"; mkdir "$TOP/volume"; mount -o remount,ro "$TOP"
        mount -t tmpfs none "$TOP/volume"; mkdir "$TOP/volume/lost+found"
        "$PYTHON" -c "$WRITE" "$TOP/volume" -1; ls -A "$TOP/volume"
    """)
    assert set(ended.stdout.split()) == {"working", "lost+found", *NAMES}, ended.stderr


def test_a_read_only_mount_is_refused_before_the_work(with_mounts):
    ended = with_mounts('mount -t tmpfs -o ro none "$TOP"; "$PYTHON" -c "$WRITE" "$TOP" -1')
    assert "Read-only file system. Name another folder." in ended.stderr and not ended.stdout
