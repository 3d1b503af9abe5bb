"""`prefdata.mix`: one pipeline from several."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from prefdata.engine.plan import Plan, Step
from prefdata.errors import require
from prefdata.layouts.options import ReadOptions
from prefdata.pipeline import Pairs, is_grouped, ordinary_pairs, plan_of
from prefdata.sources.selection import Selection
from prefdata.steps.groups import MAX_GROUPS
from prefdata.steps.sample import name_source
from prefdata.support.arguments import checked

logger = logging.getLogger(__name__)


@checked
def mix(
    sources: Sequence[Any] | Mapping[str, Any],
    shares: Sequence[float] | Mapping[str, float] | None = None,
    size: int | None = None,
    *,
    repeat: bool = False,
    seed: int = 0,
) -> Pairs:
    """Join pipelines of text pairs, or inputs of `read`, and name each in the column `source`.

    A dict names the sources; in a list, they go by their files' names. `shares` and `size` give
    each an exact number of pairs, as `Pairs.sample` does. With neither, the mix has all pairs.
    """
    require(
        isinstance(sources, list | tuple | Mapping) and 1 <= len(sources) <= MAX_GROUPS,
        f"mix() takes a list or a dict of 1 to {MAX_GROUPS:,} sources.",
    )
    given = sources.values() if isinstance(sources, Mapping) else sources
    plans = [plan_of(ordinary_pairs(each, "mix")) for each in given]
    names = list(sources) if isinstance(sources, Mapping) else _default_names(plans)
    require(all(isinstance(name, str) for name in names), "A source's name must be text.")
    pairs = Pairs(_joined(plans, names))
    if shares is None and size is None:
        require(not repeat, "repeat=True does nothing without shares or a size.")
        return pairs
    return pairs.sample(size, shares=shares_by_source(pairs, shares), repeat=repeat, seed=seed)


def shares_by_source(
    pairs: Pairs, shares: Sequence[float] | Mapping[str, float] | None
) -> Mapping[str, float] | None:
    """For a mix, the shares are checked against its sources before anything is read."""
    names = plan_of(pairs).part_names
    if shares is not None and not isinstance(shares, Mapping):
        require(
            len(shares) == len(names),
            f"There are {len(shares)} shares for {len(names)} sources. Give one for each source.",
        )
        shares = dict(zip(names, shares, strict=True))
    require(
        shares is None or not names or shares.keys() == set(names),
        f"Give a share for each of the sources, and for no other: {', '.join(names)}.",
    )
    return shares


def _joined(plans: list[Plan], names: list[str]) -> Plan:
    require(
        not any(map(is_grouped, plans)),
        'Call near_duplicates("group") on the mix, so that it sees the prompts of every source.',
    )
    splits = [[(s.settings, s.context) for s in p.all_steps if s.name == "split"] for p in plans]
    if any(own != splits[0] for own in splits):
        logger.warning(
            "the sources were not all split alike, so a prompt that one holds out may be trained "
            "on through another. Mix them first, and split the mix"
        )
    counter = plans[0].options.word_counter
    require(
        all(plan.options.word_counter == counter for plan in plans),
        "Read all sources of a mix with the same word_counter.",
    )
    has_trajectories = any(plan.options.responses == "trajectory" for plan in plans)
    options = ReadOptions(
        word_counter=counter, verbatim=all(plan.options.verbatim for plan in plans)
    )
    is_weighted = any(plan.gives_weights for plan in plans)
    return Plan(
        sources=tuple(source for plan in plans for source in plan.sources),
        selection=Selection(),
        options=replace(options, responses="trajectory") if has_trajectories else options,
        also_reads=tuple(name for plan in plans for name in plan.also_reads),
        parts=tuple(
            plan.then(Step("mix", name_source, None, {"source": name, "is_weighted": is_weighted}))
            for plan, name in zip(plans, names, strict=True)
        ),
    )


def _default_names(plans: list[Plan]) -> list[str]:
    """The files' own names; their paths where those are alike; and else numbers."""
    numbered = [f"source_{number}" for number in range(1, len(plans) + 1)]
    paths = [
        os.fspath(plan.sources[0]).rstrip("/")
        if len(plan.sources) == 1 and isinstance(plan.sources[0], str | os.PathLike)
        else name
        for plan, name in zip(plans, numbered, strict=True)
    ]
    choices = (list(map(os.path.basename, paths)), paths, numbered)
    return next(names for names in choices if len(set(names)) == len(names))
