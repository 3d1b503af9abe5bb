"""A function with TRL's signature for rewards, called once for each reply."""

import inspect
import math
import numbers
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from xxhash import xxh3_128_digest

from prefdata.errors import PrefdataError, require
from prefdata.formats.packs import SIDES
from prefdata.scorers.cache import Outcome, ScoreCache
from prefdata.support.spans import Floats, Mask
from prefdata.support.storage import StrPath, cache_folder
from prefdata.support.tally import Tally, place_of
from prefdata.support.terminal import Progress
from prefdata.table.conversation import with_parsed_calls
from prefdata.table.schema import Messages
from prefdata.tokens.template import ARGUMENTS

_REPLIES_AT_ONCE = 64
_MANY = 20
_GIVEN = ("prompts", "completions")


class FunctionScorer:
    """A scorer of ours may have `fingerprint`, `replies_at_once` and `outcomes`.

    The first says that its scores may be kept for good. The last is called in its place, and gives
    a reason where a reply cannot be scored.
    """

    def __init__(self, function: Callable[..., Any], name: str, cache: StrPath | None) -> None:
        self._call, self._name = getattr(function, "outcomes", function), name
        self._at_once = getattr(function, "replies_at_once", _REPLIES_AT_ONCE)
        self._fingerprint: str | None = getattr(function, "fingerprint", None)
        self._parameters = inspect.signature(self._call).parameters
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        require(
            self._takes_any or "completions" in self._parameters,
            f"The scorer {name!r} must take the keyword `completions`, and may take `prompts`.",
        )
        if cache is None and self._fingerprint:
            cache = cache_folder("scores") / f"{self._fingerprint}.sqlite"
        self._cache = ScoreCache(None if cache is None else Path(cache))

    def describe(self) -> dict[str, str]:
        """What another function will do cannot be hashed, so a job with one is always new."""
        return {"sha256": self._fingerprint or uuid.uuid4().hex}

    def scores(self, table: pa.Table, wanted: Mask, tally: Tally, progress: Progress) -> Floats:
        """`wanted` and the result are [sides, rows]."""
        prompts, owner = Messages(table["prompt"]).digests(), self._fingerprint or self._name
        keys: dict[tuple[int, int], bytes] = {}
        for number, side in enumerate(SIDES):
            rows = np.flatnonzero(wanted[number])
            texts = Messages(table[side].take(rows)).digests()
            columns = [each.take(rows).to_pylist() for each in self._columns(table, side).values()]
            for row, text, *rest in zip(rows.tolist(), texts, *columns, strict=True):
                others = orjson.dumps([owner, len(text), *rest], str, orjson.OPT_SORT_KEYS)
                keys[number, row] = xxh3_128_digest(prompts[row] + text + others)
        known = self._cache.known(set(keys.values()))
        # A model reads a prompt once for all the replies that come with it.
        places = sorted(keys, key=lambda place: (prompts[place[1]], keys[place]))
        new = list({keys[place]: place for place in places if keys[place] not in known}.items())
        for start in range(0, len(new), self._at_once):
            some, own = zip(*new[start : start + self._at_once], strict=True)
            self._cache.add(some, outcomes := self._outcomes(table, own))
            known |= zip(some, outcomes, strict=True)
            progress(f"Scoring with {self._name}", start + len(some), len(new))
        scores = np.full(wanted.shape, np.nan)
        for place, key in keys.items():
            if isinstance(outcome := known[key], str):
                tally.count("skipped", outcome)
            else:
                scores[place] = outcome
        if len(known) >= _MANY and len(set(known.values())) == 1:
            tally.count("figures", "one_score_for_all", (~np.isnan(scores)).sum())
        return scores

    def _columns(self, table: pa.Table, side: str) -> dict[str, pa.ChunkedArray]:
        """Those that the function names. A reply's own value comes before its row's."""
        names = [*self._parameters, *(("tools", ARGUMENTS) if self._takes_any else ())]
        return {
            name: table[column]
            for name in names
            for column in (name, f"{side}_{name}")
            if column in table.column_names and name not in _GIVEN
        }

    def _outcomes(self, table: pa.Table, places: tuple[tuple[int, int], ...]) -> list[Outcome]:
        rows = table.take([row for _, row in places])
        by_side = [
            {name: column.to_pylist() for name, column in self._columns(rows, side).items()}
            | {"completions": _chats(rows[side])}
            for side in SIDES
        ]
        given = {
            name: [by_side[s][name][n] for n, (s, _) in enumerate(places)] for name in by_side[0]
        }
        if self._takes_any or "prompts" in self._parameters:
            given["prompts"] = _chats(rows["prompt"])
        where = f"The scorer {self._name!r}, on a batch that starts at {place_of(rows, 0)},"
        try:
            results = self._call(**given)
            results = results.tolist() if hasattr(results, "tolist") else list(results)
        except (PrefdataError, MemoryError):
            raise
        except Exception as error:
            raise PrefdataError(
                f"{where} raised {error!r}. It gets lists of `prompts` and `completions`, each "
                "a list of messages, and the columns that it names. It must return a list."
            ) from error
        require(
            len(results) == len(places),
            f"{where} gave {len(results)} scores for {len(places)} replies. Return one for each.",
        )
        return [self._outcome(each, where) for each in results]

    def _outcome(self, result: Any, where: str) -> Outcome:
        result = result.tolist() if hasattr(result, "tolist") else result
        if isinstance(result, Unscored):
            return str(result)
        require(
            result is None or isinstance(result, numbers.Real),
            f"{where} gave a {type(result).__name__}. Return a number or None for each reply.",
        )
        return float(result) if result is not None and math.isfinite(result) else "score_not_finite"


class Unscored(str):
    """Why a reply has no score."""


def _chats(column: pa.ChunkedArray) -> list[list[dict[str, Any]]]:
    return [list(map(with_parsed_calls, chat)) for chat in Messages(column).to_python()]
