import os
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

import prefdata
from prefdata.cli import main
from tests.support import folder_hashes, random_pairs, write_jsonl


@dataclass
class SmallJob:
    """A job of several pieces and buckets, and the files that an undisturbed run gives."""

    data: Path
    tokenizer: str
    expected: dict

    def arguments(self, *more):
        return [
            "prepare",
            str(self.data),
            "--tokenizer",
            self.tokenizer,
            "--poet",
            "--rcbt",
            *map(str, more),
        ]

    def pipeline(self):
        train, _ = prefdata.read(str(self.data)).clean().dedup().split(0.1)
        return train.rcbt().tokenize(self.tokenizer).poet().pack()


@pytest.fixture(scope="package")
def _small_job(toy_tokenizer, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("job"), random_pairs(110)
    job = SmallJob(write_jsonl(folder / "pairs.jsonl", rows + rows[:9]), toy_tokenizer, {})
    with mock.patch.dict(os.environ, PREFDATA_TASK_BYTES="20000"):
        assert main(job.arguments("--out", folder / "out", "--workers", 1)) == 0
    job.expected = folder_hashes(folder / "out")
    assert sum(path.startswith("train/") for path in job.expected) == 4
    return job


@pytest.fixture
def job(_small_job, small_tasks):
    return _small_job
