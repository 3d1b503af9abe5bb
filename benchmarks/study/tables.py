"""The study's figures and verdicts as Markdown."""

import math
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.experiments import markdown
from benchmarks.study import claims, design
from benchmarks.study.intervals import Interval, over_seeds
from benchmarks.study.results import STRATUM, Results

# Each figure's title, the factor that it is shown with, and its decimals.
_FIGURES = {
    "accuracy": ("Accuracy", 100, 1),
    "balanced_accuracy": ("Stratified accuracy", 100, 1),
    "accuracy_chosen_longer": ("Chosen longer", 100, 1),
    "accuracy_chosen_shorter": ("Chosen shorter", 100, 1),
    "picks_longer": ("Picks the longer", 100, 1),
    "picks_longer_raw": ("The same, ignoring labels", 100, 1),
    "length_correlation": ("Correlation with length", 1, 2),
    "length_eval_accuracy": ("Length Eval Acc", 100, 1),
    "sweep_rise": ("Sweep's rise", 1, 2),
    "sweep_remainder": ("Sweep's remainder", 1, 2),
    "rmbench_easy": ("Easy", 100, 1),
    "rmbench_normal": ("Normal", 100, 1),
    "rmbench_hard": ("Hard", 100, 1),
    "response_words": ("Words", 1, 0),
    "endless": ("Endless", 100, 0),
    "response_words_less": ('Words, "or less"', 1, 0),
    "response_words_more": ('Words, "or more"', 1, 0),
    "length_accuracy": ("Length Acc", 100, 1),
    "length_accuracy_less": ('Length Acc, "or less"', 100, 1),
    "length_accuracy_more": ('Length Acc, "or more"', 100, 1),
    "empty": ("Empty", 100, 0),
}
_BY_LENGTH = list(_FIGURES)[:7]
_OF_INSTRUCTIONS = ["length_eval_accuracy", "sweep_rise", "sweep_remainder"]
_OF_REPLIES = list(_FIGURES)[list(_FIGURES).index("response_words") :]

_INTRODUCTION = """\
# Results of the study

`python -m benchmarks.study` writes this page from `figures.csv` and `trials.csv`. The method is in
`docs/results.md`. Shares are percentages, and ± gives a 95% interval. With one seed, an interval
covers only the choice of test prompts.
"""


def page(results: Results) -> str:
    def own(figures: Iterable[str], source: str = "test") -> list[tuple[str, str, str]]:
        return [(_style(figure)[0], source, figure) for figure in figures]

    measured = dict.fromkeys((row["source"], row["figure"]) for row in results.figures)
    strata = [figure for _, figure in measured if figure.startswith(STRATUM)]
    benchmarks = [
        (f"{source}: {_style(figure)[0].lower()}", source, figure)
        for source, figure in measured
        if source not in ("test", "replies")
    ]
    sections = {
        "Rc-BT's claims": _verdicts(results, claims.RCBT),
        "POET's claims, by a stand-in measure": _verdicts(results, claims.POET),
        "Our own choices and expectations": _verdicts(results, claims.OURS),
        "Reward models": _figures(results, "reward", own(_BY_LENGTH)),
        "Reward models under length instructions": _figures(
            results, "reward", own(_OF_INSTRUCTIONS)
        ),
        "Reward models on benchmarks": _figures(results, "reward", benchmarks),
        "Policies' implicit rewards": _figures(results, "policy", own(_BY_LENGTH)),
        "Their stratified accuracy, by the gap in words": _figures(results, "policy", own(strata)),
        "Policies' replies": _figures(results, "policy", own(_OF_REPLIES, "replies")),
        "Learning rates, on the validation split": _trials(results),
    }
    return _INTRODUCTION + markdown({title: list(rows) for title, rows in sections.items()})


def _verdicts(results: Results, listed: Sequence[claims.Claim]) -> Iterator[list[str]]:
    yield ["Claim", "Source", "Measured as", "Here", "Seeds", "Verdict"]
    for claim in listed:
        source = _source_of(claim.figure)
        if found := _find(results, claim.arm, source, claim.figure, claim.versus):
            measure, factor, _ = _style(claim.figure)
            measure += f", less that of {design.ARMS[claim.versus].title}" if claim.versus else ""
            within = claim.range(lambda arm, figure: _value(results, arm, figure))
            low, high = (
                f"{round(bound * factor, 2 if factor == 1 else 0):z.4g}".replace("-", "−")
                for bound in within
            )
            wanted = {"inf": f"above {low}"}.get(high) or {"−inf": f"below {high}"}.get(low)
            measure += f": {wanted or f'{low} to {high}'}"
            here = _cell(found, claim.figure, signed=bool(claim.versus))
            verdict = f"**{claims.verdict(found, within)}**"
            yield [claim.text, claim.published, measure, here, str(found.seeds), verdict]


def _source_of(figure: str) -> str:
    return "replies" if figure in _OF_REPLIES else "test"


def _value(results: Results, arm: str, figure: str) -> float:
    found = _find(results, arm, _source_of(figure), figure)
    return found.value if found else math.nan


def _figures(
    results: Results, family: str, columns: Sequence[tuple[str, str, str]]
) -> Iterator[list[str]]:
    yield ["Model", "Seeds", *(title for title, _, _ in columns)]
    for name, arm in design.ARMS.items():
        found = [(_find(results, name, source, figure), figure) for _, source, figure in columns]
        seeds = max((each.seeds for each, _ in found if each), default=0)
        if arm.family == family and seeds:
            yield [arm.title, str(seeds), *(_cell(*each) for each in found)]


def _trials(results: Results) -> Iterator[list[str]]:
    yield ["Tried on", "Rate", "Figures", "Used for"]
    for name, tuning in design.TUNING.items():
        users = "; ".join(arm.title for arm in design.ARMS.values() if arm.tuned_as == name)
        for rate in tuning.rates:
            if rows := results.trial(name, rate):
                figures = ", ".join(f"`{row['figure']}` {row['value']:.3f}" for row in rows)
                is_best = rate == results.best_rate(name)
                yield [design.ARMS[name].title, f"{rate:.0e}", figures, users * is_best]


def _find(
    results: Results, arm: str, source: str, figure: str, versus: str = ""
) -> Interval | None:
    place = {"arm": arm, "source": source, "figure": figure, "versus": versus}
    rows = [row for row in results.figures if place.items() <= row.items()]
    return over_seeds(rows) if rows else None


def _style(figure: str) -> tuple[str, int, int]:
    return _FIGURES.get(figure) or (figure.removeprefix(STRATUM), 100, 0)


def _cell(found: Interval | None, figure: str, signed: bool = False) -> str:
    if found is None:
        return ""
    _, factor, decimals = _style(figure)
    value = f"{found.value * factor:{'+' * signed}z.{decimals}f}".replace("-", "−")
    return f"{value} ± {found.radius * factor:.{decimals}f}"
