"""Charts as inline SVG. Labels stay text: escaped, searchable, and never read as mathematics."""

import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

from prefdata.support.terminal import one_line, printable

# They differ in lightness too, for readers who see few colours.
COLOURS = ("#2563a8", "#e8912d", "#3d9970", "#8e5aa8", "#c8463c", "#8a94a1")
_INK, _FAINT, _RULE = "#1d2530", "#5b6675", "#dde2e8"
_WIDTH_INCHES = 8.5
_LABEL_CHARACTERS = 32
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "prefdata",  # The same figures give the same page.
    "text.parse_math": False,
    "text.color": _INK,
    "font.size": 9.5,
    "axes.prop_cycle": f"cycler(color={[colour[1:] for colour in COLOURS]})",
    "axes.axisbelow": True,
    "axes.edgecolor": _RULE,
    "axes.labelcolor": _FAINT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": _RULE,
    "legend.frameon": False,
    "xtick.color": _RULE,
    "xtick.labelcolor": _INK,
    "ytick.color": _RULE,
    "ytick.labelcolor": _INK,
}


def chart(description: str, draw: Callable[[Any], object], *, height: float = 3.0) -> Markup:
    """A `figure` element with what `draw` puts on the axes. Pass data's text through `label`."""
    import matplotlib.style
    from matplotlib.figure import Figure

    svg = io.StringIO()
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the letters.
        figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
        draw(figure.add_subplot())
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    # Each chart numbers its groups from 1, and a page must not repeat an id.
    element = re.sub(r'<g id="\w+"', "<g", svg.getvalue()[svg.getvalue().index("<svg") :])
    frame = Markup('<figure role="img" aria-label="{}">{}</figure>')
    return frame.format(printable(description), Markup(element))


def label(text: str) -> str:
    """Any text as one short line."""
    return one_line(text, _LABEL_CHARACTERS)


def bar_chart(
    description: str,
    categories: Sequence[str],
    series: Mapping[str, Sequence[float]],
    *,
    x_label: str,
    y_label: str,
) -> Markup:
    """For each category, one bar from each series of counts."""

    def draw(axes: Any) -> None:
        places, width = np.arange(len(categories)), 0.8 / len(series)
        bars = [
            axes.bar(places - 0.4 + (index + 0.5) * width, values, width)
            for index, values in enumerate(series.values())
        ]
        axes.set_xticks(places, [label(category) for category in categories])
        axes.set(xlabel=label(x_label), ylabel=label(y_label))
        axes.locator_params("y", nbins=5, steps=[1, 2, 5, 10], integer=True)
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.grid(axis="y")
        if len(series) > 1:
            names = [label(name) for name in series]
            axes.legend(bars, names, loc="lower left", bbox_to_anchor=(0, 1), ncols=len(names))

    return chart(description, draw)


def interval_chart(
    description: str,
    rows: Sequence[tuple[str, float, float, float]],
    *,
    x_label: str,
    reference: float = 0.5,
) -> Markup:
    """One line for each (name, share, low, high), from 0 to 100%, with a rule at `reference`."""

    def draw(axes: Any) -> None:
        names, shares, lows, highs = zip(*rows, strict=True)
        places = np.arange(len(rows))
        axes.axvline(reference, color=_FAINT, linestyle="--", linewidth=1)
        axes.hlines(places, lows, highs, color=COLOURS[0], linewidth=5, alpha=0.35)
        axes.plot(shares, places, "o", markersize=5, clip_on=False)
        axes.set_yticks(places, [label(name) for name in names])
        axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5), xlabel=printable(x_label))
        axes.xaxis.set_major_formatter("{x:.0%}")
        axes.grid(axis="x")

    return chart(description, draw, height=0.7 + 0.27 * len(rows))
