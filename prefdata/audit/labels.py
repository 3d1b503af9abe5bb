"""How far each scorer agrees with the labels, and the pairs that they dispute most."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.audit.findings.examples import EXCERPT
from prefdata.formats.packs import SIDES
from prefdata.steps.check_labels import scales_from, squares_of, support_of
from prefdata.support.tally import FILE, LINE, ROW
from prefdata.table.measures import gaps_of, paired_columns
from prefdata.table.schema import CONVERSATION_COLUMNS, Messages, scorers_in, strings

_MARGIN, _SHOWN = "margin of ", "shown "  # These start the names of columns.
_NAMED_AS_A_SCORER = re.compile(r"reward|judge|(?<![a-z])rm(?![a-z])")
_MOST_LISTED = 10
_GAP = pl.col("chosen_words") - pl.col("rejected_words")
_WHERE = {"all": pl.lit(True), "chosen_shorter": _GAP < 0, "chosen_longer": _GAP > 0}


def margin_columns(table: pa.Table, named: Sequence[str], added: Sequence[str]) -> dict[str, Any]:
    """With none `named`, the scorers are those that were `added`, and any whose names say so."""
    paired = paired_columns(table)
    numeric = [n for n in paired if pl.Series(table[f"chosen_{n}"][:0]).dtype.is_numeric()]
    likely = [*added, *scorers_in(table), *filter(_NAMED_AS_A_SCORER.search, numeric), "score"]
    names = list(named) or [name for name in dict.fromkeys(likely) if name in paired]
    if not (named or "score" not in names or _are_finite(table)):
        names.remove("score")
    return {_MARGIN + name: own for name, own in gaps_of(table, names).items()}


def shown_columns(table: pa.Table, rows: Any) -> dict[str, pl.Series]:
    """The place and the start of each of these pairs, for use as an example."""
    known = {"file": FILE, "line": LINE, "row": ROW, "id": "id"}
    shown = {name: strings(table[column]) for name, column in known.items()}
    for name in CONVERSATION_COLUMNS:
        said = Messages(table[name]).turn("assistant" if name in SIDES else "user", last=True)
        shown[name] = strings(said).str.head(EXCERPT)
    return {
        _SHOWN + n: pl.select(pl.when(pl.Series(rows)).then(own)).to_series()
        for n, own in shown.items()
    }


def shown_in(pairs: pl.DataFrame) -> list[dict[str, Any]]:
    return pairs.select(pl.col(f"^{_SHOWN}.*$").name.replace(_SHOWN, "")).to_dicts()


def _are_finite(table: pa.Table) -> bool:
    sides = [strings(table[f"{side}_score"]) for side in SIDES]
    return all(each.dtype.is_float() and not each.is_infinite().any() for each in sides)


def label_figures(frames: Callable[[], Iterator[pl.DataFrame]]) -> dict[str, Any] | None:
    """None if there is no scorer. The data's own scores are one only if they ever disagree."""
    totals: dict[str, Any] = {}
    for frame in frames():
        for column in (name for name in frame.columns if name.startswith(_MARGIN)):
            totals[column] = totals.get(column, 0) + _agreement(frame, column)
    own = totals.get(f"{_MARGIN}score")
    if own is not None and not own[0, 2]:
        del totals[f"{_MARGIN}score"]
    if not totals:
        return None

    def margins(frame: pl.DataFrame) -> Any:
        nothing = np.full(len(frame), np.nan)
        return np.array([frame[c].to_numpy() if c in frame.columns else nothing for c in totals])

    scales = scales_from([squares_of(margins(frame)) for frame in frames()])
    worst, leans, disputed = list[pl.DataFrame](), np.zeros((2, 2), np.int64), 0
    for frame in frames():
        frame = frame.with_columns(support=support_of(margins(frame), scales))
        kept, doubted = (frame.filter((pl.col("support") < 0) == each) for each in (False, True))
        leans += [
            own.select(a=(_GAP > 0).sum(), b=(_GAP < 0).sum()).row(0) for own in (frame, kept)
        ]
        disputed += len(doubted)
        listed = doubted.select("support", pl.col(f"^({_MARGIN}|{_SHOWN}).*$"))
        worst = [pl.concat([*worst, listed], how="diagonal").sort("support", maintain_order=True)]
        worst = [worst[0].head(_MOST_LISTED)]
    before, after = (float(own[0] / own.sum()) if own.any() else None for own in leans)
    return {
        "scorers": {name.removeprefix(_MARGIN): _shares(own) for name, own in totals.items()},
        "disputed": disputed,
        "longer_wins": {"before": before, "after": after},
        "most_disputed": [_listed(row, totals) for row in worst[0].iter_rows(named=True)],
    }


def _agreement(frame: pl.DataFrame, column: str) -> Any:
    """[where, (agrees, ties, disagrees)]."""
    signs = [frame.filter(where)[column].drop_nans().sign() for where in _WHERE.values()]
    return np.array([[(own == sign).sum() for sign in (1, 0, -1)] for own in signs])


def _shares(counts: Any) -> dict[str, Any]:
    """A tie is half right."""
    return {
        where: {"pairs": sum(own), "agrees": (own[0] + own[1] / 2) / sum(own) if any(own) else None}
        for where, own in zip(_WHERE, counts.tolist(), strict=True)
    }


def _listed(row: dict[str, Any], scorers: Any) -> dict[str, Any]:
    shown = {key.removeprefix(_SHOWN): value for key, value in row.items() if _SHOWN in key}
    margins = {name.removeprefix(_MARGIN): row.get(name) for name in scorers}
    known = {name: own for name, own in margins.items() if own is not None and not np.isnan(own)}
    return shown | {"margins": known}
