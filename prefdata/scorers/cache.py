"""Scores that have been paid for, by the hash of what was scored."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from prefdata.errors import PrefdataError

Outcome = float | str  # A score, or why there is none.
_PATIENCE = 600  # Seconds to wait for another job that shares the file.


class ScoreCache:
    def __init__(self, path: Path | None) -> None:
        """With no path, they are kept in a temporary file for as long as this object lives."""
        self._path = path
        with self._naming_the_file():
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
            self._store = sqlite3.connect(path or "", _PATIENCE, check_same_thread=False)
            self._store.execute(
                "CREATE TABLE IF NOT EXISTS scores (key BLOB PRIMARY KEY, outcome) WITHOUT ROWID"
            )

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError):
            self._store.close()

    def known(self, keys: Iterable[bytes]) -> dict[bytes, Outcome]:
        query = "SELECT key, outcome FROM scores WHERE key = ?"
        with self._naming_the_file():
            return dict(row for key in keys for row in self._store.execute(query, (key,)))

    def add(self, keys: Sequence[bytes], outcomes: Sequence[Outcome]) -> None:
        with self._naming_the_file(), self._store:
            rows = zip(keys, outcomes, strict=True)
            self._store.executemany("INSERT OR REPLACE INTO scores VALUES (?, ?)", rows)

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise PrefdataError(
                f"Cannot keep scores in {self._path or 'a temporary file'}: {error}. Make room, or "
                "name another file as the cache."
            ) from error
