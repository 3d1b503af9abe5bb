"""What goes through the disk, or through many tasks, comes out as it would in one piece."""

import os
import random
import subprocess
import sys
import time
from operator import itemgetter

import numpy as np
import pytest

import prefdata
from prefdata.support import sorting
from prefdata.support.scratch import temporary_folder


@pytest.mark.parametrize("keys", [1, 7, 10**9])
@pytest.mark.parametrize("size", [0, 1, 5000])
def test_the_sort_is_numpys_stable_one(monkeypatch, size, keys):
    monkeypatch.setattr(sorting, "RUN_BYTES", 4000)
    rng = np.random.default_rng(0)
    records = np.rec.fromarrays([rng.integers(keys, size=size), np.arange(size)], names="key,place")
    chunks = np.split(np.asarray(records), np.sort(rng.integers(size + 1, size=40)))
    found = [
        each for chunk in sorting.in_order(chunks, itemgetter("key")) for each in chunk["place"]
    ]
    assert found == np.argsort(records["key"], kind="stable").tolist()


def rows():
    rng = random.Random(0)
    asked = [" ".join(str(rng.random())[2:8] for _ in range(30)) for _ in range(200)]
    for number in range(500):
        sides = {side: f"{side} {number} " * rng.randint(1, 30) for side in ("chosen", "rejected")}
        yield sides | {"prompt": rng.choice(asked) + rng.choice(["", " now", " please"])}


@pytest.mark.parametrize(
    "treat",
    [
        lambda pairs: pairs.balance(),
        lambda pairs: pairs.sample(101),
        lambda pairs: pairs.sample(1100, repeat=True),
        lambda pairs: pairs.near_duplicates(),
    ],
)
def test_the_size_of_a_task_does_not_change_the_pairs(treat, monkeypatch):
    def ids():
        return sorted(treat(prefdata.read(list(rows()))).collect()["id"].to_pylist())

    whole = ids()
    monkeypatch.setenv("PREFDATA_TASK_BYTES", "50000")
    monkeypatch.setattr(sorting, "RUN_BYTES", 4000)
    assert ids() == whole
    assert len(whole) not in (0, 500)


def test_the_next_job_removes_a_killed_ones_folder_and_no_other(tmp_path):
    killed = (
        "import os, sys; from prefdata.support.scratch import temporary_folder\n"
        "with temporary_folder(sys.argv[1]) as f:\n"
        "    (f / 'a').write_bytes(b'a'); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", killed, tmp_path], check=False)
    (left,) = tmp_path.iterdir()
    elsewhere = f"prefdata-{'0' * 12}-{os.getpid()}-%d-{'0' * 8}"
    kept = {tmp_path / "prefdata-mine", tmp_path / (elsewhere % time.time())}
    for folder in (*kept, tmp_path / (elsewhere % 1)):
        folder.mkdir()
    with temporary_folder(tmp_path) as living:
        (living / "a").write_bytes(b"a")
        prefdata.inspect(list(rows())[:20], scratch=tmp_path)
        assert (living / "a").is_file()
    assert set(tmp_path.iterdir()) == kept
    assert not left.exists()
