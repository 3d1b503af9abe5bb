"""Run several jobs in one launch, since starting the ranks takes longer than training."""

import contextlib
import functools
import gc
import json
import shutil
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

from torch.distributed.distributed_c10d import _set_pg_timeout

import prefdata_train
from prefdata_train.engine import Ranks
from prefdata_train.model import load_model

PATIENCE = 15  # Seconds.


def copy_unfinished(source, target):
    shutil.copytree(source, target)
    shutil.rmtree(Path(target) / "model")


@contextlib.contextmanager
def slow_first_rank():
    def load_slowly(*arguments):
        assert Ranks.join().is_first
        time.sleep(PATIENCE + 2)
        return load_model(*arguments)

    _set_pg_timeout(timedelta(seconds=PATIENCE))
    with mock.patch("prefdata_train.train.load_model", load_slowly):
        yield


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[1]).read_text()):
        print(job, flush=True)
        if source := job.pop("copy_of", None):
            Ranks.join().first_does(functools.partial(copy_unfinished, source, job["out"]))
        with slow_first_rank() if job.pop("slow_first_rank", None) else contextlib.nullcontext():
            prefdata_train.fit(**job)
        gc.freeze()  # ZeRO-3 collects garbage often, and would go through all that is imported.
    Ranks.leave()
