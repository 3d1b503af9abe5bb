"""The testbed's figures as Markdown."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from benchmarks.experiments import Row, markdown
from benchmarks.testbed.methods import (
    DOUBTFUL,
    LIMITS,
    LONG_POLICIES,
    MARKED_POLICIES,
    MARKED_REWARDS,
    METHODS,
    OF_REWARDS,
    POLICIES,
    REWARDS,
    SAMPLED_POLICIES,
    SAMPLED_REWARDS,
    Group,
)

STARTS = {False: "start", True: "marker-start"}  # By whether the world has a marker.

# Each column's title and format.
_OF_REPLIES = {
    "quality": ("True quality", ".2f"),
    "words": ("Words", ".0f"),
    "endless": ("Endless", ".1%"),
    "ending_shift": ("Ending shift", "z.1f"),
}
_OF_LIMITS = {
    "met_less": ('"Or less" met', ".0%"),
    "quality_less": ("Its quality", ".2f"),
    "met_more": ('"Or more" met', ".0%"),
    "quality_more": ("Its quality", ".2f"),
    "endless_more": ("Its endless", ".0%"),
}
_OF_SCORES = {
    "better": ("Picks the truly better", ".1%"),
    "longer": ("Picks the longer", ".1%"),
    "met": ("Length Eval Acc", ".1%"),
    "better_instructed": ("The truly better, under a limit that both meet", ".1%"),
}
_OF_MARKED_REPLIES = {"markers": ("Markers, of all words", ".1%")} | _OF_REPLIES
_OF_PICKS = {name: _OF_SCORES[name] for name in ("better", "longer")}
_OF_MARKED_SCORES = _OF_PICKS | {
    "marked_level": ("At equal length: picks more markers", ".1%"),
    "better_level": ("At equal length: the truly better", ".1%"),
}
_INTRODUCTION = """\
# Results of the testbed

`python -m benchmarks.testbed` writes this page from `figures.csv`. The method is in
`docs/results.md`. A cell holds the mean over seeds, and in brackets the lowest and the highest.
"""

Figures = dict[tuple[str, float], dict[str, list[float]]]


def by_run(rows: Sequence[Row]) -> Figures:
    """For each method and rate, each figure's value in each seed."""
    figures: Figures = defaultdict(lambda: defaultdict(list))
    for row in rows:
        figures[row["method"], row["rate"]][row["figure"]].append(row["value"])
    return dict(figures)


def page(rows: Sequence[Row]) -> str:
    figures = by_run(rows)
    tables = {
        POLICIES.title: _table(figures, POLICIES, _OF_REPLIES),
        "Policies, each at the rate that gives it the best quality": _table(
            figures, POLICIES, _OF_REPLIES, best="quality"
        ),
        LONG_POLICIES.title: _table(figures, LONG_POLICIES, _OF_REPLIES),
        LIMITS.title: _table(figures, LIMITS, _OF_LIMITS),
        "The same, with no limit set": _table(figures, LIMITS, _OF_REPLIES),
        REWARDS.title: _table(figures, REWARDS, _OF_SCORES),
        MARKED_POLICIES.title: _table(figures, MARKED_POLICIES, _OF_MARKED_REPLIES),
        MARKED_REWARDS.title: _table(figures, MARKED_REWARDS, _OF_MARKED_SCORES),
        SAMPLED_POLICIES.title: _table(figures, SAMPLED_POLICIES, _OF_REPLIES),
        SAMPLED_REWARDS.title: _table(figures, SAMPLED_REWARDS, _OF_PICKS),
        DOUBTFUL.title: _table(figures, DOUBTFUL, _OF_PICKS),
    }
    return _INTRODUCTION + markdown({title: list(table) for title, table in tables.items()})


def _table(
    figures: Figures, group: Group, columns: dict[str, tuple[str, str]], best: str | None = None
) -> Iterator[list[str]]:
    def line(labels: list[str], own: dict[str, list[float]]) -> list[str]:
        return labels + [_cell(own.get(name), style) for name, (_, style) in columns.items()]

    yield ["`prepare`", "`fit`", "Rate", *(title for title, _ in columns.values())]
    lines = []
    for name, method in METHODS.items():
        rates = [rate for rate in group.rates if method.group is group and (name, rate) in figures]
        if best and rates:
            rates = [max(rates, key=lambda rate, name=name: fmean(figures[name, rate][best]))]
        flags = [f"`{flags}`" if flags else "" for flags in (method.prepare, method.fit)]
        lines += [line([*flags, f"{rate:.0e}"], figures[name, rate]) for rate in rates]
    if lines and group not in OF_REWARDS:
        yield line(["", "The starting model", ""], figures[STARTS[group.has_marker], 0])
    yield from lines


def _cell(values: list[float] | None, style: str) -> str:
    if not values:
        return ""
    mean, low, high = (format(summary(values), style) for summary in (fmean, min, max))
    return f"{mean} ({low.rstrip('%')} to {high.rstrip('%')})".replace("-", "−")
