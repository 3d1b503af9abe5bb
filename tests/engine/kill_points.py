"""Kill `prepare` at chosen writes, and run it again. Prints one JSON line for each point.

Each run is a fork of this process, which spares a hundred runs their imports.
"""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import pandas  # noqa: F401  # pyarrow imports it, where it is installed.
import rich.console  # noqa: F401

import prefdata.pipeline
from prefdata.cli import main
from prefdata.support.storage import Location
from tests.support import folder_hashes


def run(arguments, log, kill_at=None):
    """Return the exit status and the writes, moves and deletes that the run finished."""
    log.write_text("")
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), log.read_text().splitlines()
    seen = 0

    def reach(location):
        nonlocal seen
        seen += "leases" not in location.uri
        if seen == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def note(location):
        if "leases" not in location.uri:
            with log.open("a") as file:
                print(location.uri, file=file)

    create, move_to, delete = Location.create, Location.move_to, Location.delete

    @contextlib.contextmanager
    def watched_create(location, **options):
        with create(location, **options) as file:
            yield file
            reach(location)  # With the temporary file written, but not in place.
        note(location)

    Location.create = watched_create
    Location.move_to = lambda self, target: (reach(self), move_to(self, target), note(self))
    Location.delete = lambda self: (reach(self), delete(self), note(self))
    sys.stdout = sys.stderr
    os._exit(main(arguments))


def tasks(writes):
    return [path.split("/receipts/")[1] for path in writes if "/receipts/" in path]


if __name__ == "__main__":
    import random
    import shutil

    old, out, count, *arguments = sys.argv[1:]
    arguments += ["--out", out, "--workers", "1", "--overwrite"]
    log = Path(f"{out}.log")
    shutil.copytree(old, out)
    _, writes = run(arguments, log)
    rng = random.Random(0)
    commit = next(n for n, path in enumerate(writes, 1) if path.endswith("journal.json"))
    points = rng.sample(range(1, commit), int(count) // 2)
    points += rng.sample(range(commit, len(writes) + 1), int(count) - len(points))
    for point in points:
        shutil.rmtree(out)
        shutil.copytree(old, out)
        killed, before = run(arguments, log, point)
        meanwhile = json.loads(Path(out, "manifest.json").read_text())["sha256"]
        prefdata.open_shards(out, checksums=True)
        finished, after = run(arguments, log)
        is_each_task_once = sorted(tasks(before + after)) == sorted(tasks(writes))
        outcome = [point, killed, meanwhile, finished, is_each_task_once, folder_hashes(out)]
        print(json.dumps(outcome), flush=True)
