"""The charts of a report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from prefdata.documents.blocks import Chart
from prefdata.documents.charts import COLOURS, chart, label
from prefdata.evalsets.strata import FEW_PAIRS, STRATA
from prefdata.reports.catalogue import ReportJson
from prefdata.reports.verdict import RATES

Points = Sequence[Mapping[str, Any]]

_GREY = "#5b6675"
_TONES = {"longer": "#b3362d", "shorter": "#b3362d", "little": "#23754f"}
_RATE_STYLES = ((-0.16, "o", "Pairs balanced by label"), (0.16, "D", "Pairs as they are"))
_MARKERS = "osD^vP"
_IN_SD = "Score, in standard deviations"
_LEAD = "Better reply's lead, in SD"
_SWEEP_ZONES = {"Neither fits": 1.5, "Only the better reply fits": 4, "Both fit": 7}
_TRAINING = {
    "Loss": {"loss": "training", "eval_loss": "held out"},
    "Held-out accuracy": {
        "eval_accuracy_chosen_longer": "better is longer",
        "eval_accuracy_chosen_shorter": "better is shorter",
    },
    "Correlation of score with length": {"eval_length_correlation": ""},
    "Change in the ending's log-probability": {"eval_ending_shift": ""},
}


class Series(NamedTuple):
    model: str
    points: Points
    note: str = ""
    dashed: bool = False
    shift: float = 0.0
    scale: float = 1.0


class Charts:
    def __init__(self, report: ReportJson) -> None:
        self._report = report
        groups = (*report["metrics"].values(), *report["curves"].values(), report["training"])
        # A model has one colour on the whole page.
        self._models = list(dict.fromkeys(model for group in groups for model in group))

    def lean(self) -> Chart:
        entries = self._report["length_bias"]

        def draw(axes: Any) -> None:
            axes.axvspan(0.45, 0.55, color="#3d9970", alpha=0.12, linewidth=0)
            axes.axvline(0.5, color=_GREY, linestyle="--", linewidth=1)
            for name, (offset, marker, caption) in zip(RATES, _RATE_STYLES, strict=True):
                for model, entry in self._report["metrics"].get(name, {}).items():
                    if model not in entries:
                        continue
                    place, tone = (
                        list(entries).index(model) + offset,
                        _TONES.get(entries[model], _GREY),
                    )
                    if entry["low"] is not None:
                        axes.hlines(place, entry["low"], entry["high"], tone, lw=7, alpha=0.3)
                    axes.plot(entry["value"], place, marker, color=tone, ms=6, clip_on=False)
                axes.plot([], [], marker, color=_GREY, label=caption)
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
            axes.set_yticks(range(len(entries)), [_short(model) for model in entries])
            ticks = ["Always the\nshorter", "25%", "Neutral\n50%", "75%", "Always the\nlonger"]
            axes.set_xticks([0, 0.25, 0.5, 0.75, 1], ticks)
            axes.set(xlim=(0, 1), ylim=(len(entries) - 0.5, -0.5))

        title = "How often each model picks the longer reply"
        caption = "A model is called biased only if both rates lean the same way."
        return Chart(lambda: chart(title, draw, height=1.05 + 0.42 * len(entries)), "", caption)

    def by_section(self) -> dict[str, list[Chart]]:
        drawings = {
            "balance": self._lines(
                "Score against length",
                "The mean score in each tenth of the replies. A rising line pays for words.",
                self._series("score_by_words", centred=True),
                ("Words in the reply", _IN_SD),
            ),
            "strata": self._lines(
                "Accuracy by which reply is longer",
                "Without length bias, a model's two lines lie together. Points with under "
                f"{FEW_PAIRS // 2} pairs are left out.",
                self._strata(),
                ("Gap in words", "Accuracy"),
                _as_strata,
            ),
            "rewrites": self._lines(
                "One reply, rewritten at three lengths",
                "The meaning is the same, so the line should be flat.",
                self._series("multi_length", centred=True),
                ("Mean words in the rewrite", _IN_SD),
            ),
            "limits": self._lines(
                "The eight-point sweep",
                "The word limit rises past both replies. The lead should rise, and then return.",
                self._series("sweep"),
                ("Word limit, from tightest to loosest", _LEAD),
                _as_sweep,
            ),
            "prefixes": self._lines(
                "The lead after the first tokens",
                "If the line is high early, cutting replies as POET does loses little.",
                self._series("margin_by_prefix"),
                ("Tokens read of each reply", _LEAD),
                _as_doublings,
            ),
            "scored_replies": self._lines(
                "The score of a reply's first tokens",
                "A higher line means stronger openings.",
                self._series("reply_score_by_prefix"),
                ("Tokens read of the reply", "Mean score"),
                _as_doublings,
            ),
        }
        return {section: [drawing] for section, drawing in drawings.items() if drawing}

    def training(self) -> Iterator[Chart]:
        for title, curves in _TRAINING.items():
            series = [
                Series(run, own[name], note, dashed=index > 0)
                for run, own in self._report["training"].items()
                for index, (name, note) in enumerate(curves.items())
                if name in own
            ]
            if drawing := self._lines(title, "", series, ("Step", title), _as_steps):
                yield drawing

    def _series(self, curve: str, *, centred: bool = False) -> list[Series]:
        series = []
        for model, points in self._report["curves"].get(curve, {}).items():
            scale = self._report["scales"].get(model) if curve != "reply_score_by_prefix" else None
            shift, sd = (scale["mean"] * centred, scale["sd"] or 1) if scale else (0, 1)
            series.append(Series(model, points, shift=shift, scale=sd))
        return series

    def _strata(self) -> list[Series]:
        return [
            Series(model, placed, f"better is {side}", dashed=side == "shorter")
            for side in ("longer", "shorter")
            for model, points in self._report["curves"].get(f"strata_chosen_{side}", {}).items()
            if (
                placed := [
                    {"x": STRATA.index(point["x"]), "value": point["value"]}
                    for point in points
                    if point["rows"] >= FEW_PAIRS // 2
                ]
            )
        ]

    def _lines(
        self,
        title: str,
        caption: str,
        series: list[Series],
        labels: tuple[str, str],
        finish: Callable[[Any, list[float]], None] | None = None,
    ) -> Chart | None:
        def draw(axes: Any) -> None:
            lines, names = [], []
            for each in sorted(series, key=lambda each: self._models.index(each.model)):
                x = [point["x"] for point in each.points]
                value, low, high = (
                    (np.array([p.get(key) for p in each.points], float) - each.shift) / each.scale
                    for key in ("value", "low", "high")
                )
                style, size = self._style(each.model), 4 if len(x) <= 30 else 0
                lines += axes.plot(x, value, "--" if each.dashed else "-", markersize=size, **style)
                axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
                names.append(_short(each.model) + (f"\n{each.note}" if each.note else ""))
            axes.set(xlabel=labels[0], ylabel=labels[1])
            axes.grid(axis="y")
            axes.legend(lines, names, loc="upper left", bbox_to_anchor=(1.01, 1), handlelength=3)
            if finish:
                finish(axes, sorted({point["x"] for each in series for point in each.points}))

        height = max(2.9, 0.4 * len(series) + 0.5)
        return Chart(lambda: chart(title, draw, height=height), title, caption) if series else None

    def _style(self, model: str) -> dict[str, Any]:
        turn, place = divmod(self._models.index(model), len(COLOURS))
        return {"color": COLOURS[place], "marker": _MARKERS[(place + turn) % len(_MARKERS)]}


def _short(model: str) -> str:
    """Names are often paths, which differ at their end."""
    return label(model if len(model) <= 32 else "…" + model[-30:])


def _as_strata(axes: Any, places: list[float]) -> None:
    axes.set_xticks(places, [STRATA[int(place)] for place in places])
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter("{x:.0%}")


def _as_sweep(axes: Any, places: list[float]) -> None:
    axes.axvspan(2.5, 5.5, color=_GREY, alpha=0.08, linewidth=0)
    for text, middle in _SWEEP_ZONES.items():
        axes.text(
            middle, 1.02, text, ha="center", color=_GREY, transform=axes.get_xaxis_transform()
        )


def _as_doublings(axes: Any, places: list[float]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(places, [str(place) for place in places])
    axes.minorticks_off()


def _as_steps(axes: Any, places: list[float]) -> None:
    axes.locator_params("x", integer=True, steps=[1, 2, 5, 10])
