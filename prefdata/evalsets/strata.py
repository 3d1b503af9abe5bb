"""The source pairs themselves: as they are, or balanced in each stratum of gap."""

import functools
import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from prefdata.evalsets.rows import Options
from prefdata.evalsets.sources import Sources
from prefdata.steps.balance import Balanced, Key, balance_pairs, count_cells, place
from prefdata.steps.settings import BalanceSettings
from prefdata.support.tally import Tally
from prefdata.table.measures import measure_of, strata_of
from prefdata.table.schema import with_column

logger = logging.getLogger(__name__)

STRATA = strata_of("words")
FEW_PAIRS = 20  # A stratum with fewer, once balanced, has an interval of over 20 points each way.


def plain(part: pa.Table, options: Options, tally: Tally) -> pa.Table:
    return part


def stratified(
    part: pa.Table,
    options: Options,
    tally: Tally,
    *,
    quotas: Mapping[Key, int],
    chances: Mapping[Key, float],
) -> pa.Table:
    settings = BalanceSettings(on=options.on, seed=options.seed)
    if options.weighted:
        return with_column(part, "weight", place(part, settings).each_row(chances))
    return balance_pairs(part, tally, settings, quotas=quotas)


def share_strata(sources: Sources, options: Options) -> list[dict[str, Any]]:
    settings = BalanceSettings(on=options.on, seed=options.seed)
    parts = list(sources.map(functools.partial(count_cells, settings=settings)))
    cells = Balanced((counts for counts, _ in parts), settings)
    _warn_of_thin_strata(cells, options.on)
    # A row's weight is its chance of being in the sampled form, so both forms measure one thing.
    chances = {key: cells.kept[key] / count for key, count in cells.pairs.items()}
    return [share | {"chances": chances} for share in cells.quotas(parts)]


def _warn_of_thin_strata(cells: Balanced, on: tuple[str, ...]) -> None:
    found, kept = Counter[int](), Counter[int]()
    for key, count in cells.pairs.items():
        found[stratum := key[1] // 3 ** len(on)] += count
        kept[stratum] += cells.kept[key]
    names = strata_of(on[0])
    if thin := [
        f"{names[stratum]} ({kept[stratum]} of {found[stratum]})"
        for stratum in sorted(found)
        if kept[stratum] < FEW_PAIRS
    ]:
        logger.warning(
            "too few pairs (under %d once balanced) at these gaps in %s: %s",
            FEW_PAIRS,
            measure_of(on[0]).unit,
            ", ".join(thin),
        )
