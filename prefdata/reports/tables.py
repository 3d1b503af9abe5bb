"""A report's figures as rows of text, for both the terminal and the page."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from prefdata.evalsets.strata import FEW_PAIRS
from prefdata.measures import MEASURES, measure_of, strata_of
from prefdata.reports.catalogue import (
    BIAS,
    PARTS,
    REPLY_STYLE_METRICS,
    SECTIONS,
    SOURCE_METRICS,
    STYLE_BIAS,
    STYLE_METRICS,
    Metric,
    ReportJson,
)
from prefdata.reports.verdict import RATES, lean_of

WORD_COUNTER = "Pick the longer"
_OF_A_PART = {"longer": "a bias", "shorter": "a bias", "little": "no bias", "unclear": "unclear"}
_IN_A_WORD = {"little": "none shown", "unclear": "unclear"} | {
    side: f"toward {side}" for side in ("longer", "shorter", "more", "fewer")
}


class Cell(NamedTuple):
    value: str = ""
    interval: str = ""
    difference: str = ""
    differs: bool = False  # The difference's interval leaves out zero.


class Line(NamedTuple):
    metric: Metric
    cells: list[Cell]
    rows: int


class Table(NamedTuple):
    title: str
    context: str
    columns: list[str]
    lines: list[Line]


class Verdict(NamedTuple):
    model: str
    bias: str
    headline: str
    quality: str
    explanation: str
    styles: list[tuple[str, str]]  # For each other measure: its verdict, and that in words.


def verdicts(report: ReportJson) -> list[Verdict]:
    def one(model: str, bias: str) -> Verdict:
        longer, shorter, balanced = (
            report["metrics"][name][model]
            for name in ("accuracy_chosen_longer", "accuracy_chosen_shorter", "balanced_accuracy")
        )
        beats_chance = (balanced["low"] or 0) > 0.5
        quality = (
            f"Finds the better reply {balanced['value']:.0%} of the time: "
            f"{'above' if beats_chance else 'not clearly above'} chance."
        )
        picks, raw = (report["metrics"].get(name, {}).get(model) for name in RATES)
        explanation = (
            f"Right {longer['value']:.0%} of the time when that is the longer reply, and "
            f"{shorter['value']:.0%} when it is the shorter. Picks the longer reply in "
            f"{picks['value']:.0%} of pairs balanced by label"
            + (f", and in {raw['value']:.0%} of the pairs as they are." if raw else ".")
        )
        if raw and bias in ("little", "unclear") and (side := lean_of(raw)):
            explanation += f" That is a bias too, unless {side} replies really are better."
        for measure, own in report.get("length_bias_by_measure", {}).get(model, {}).items():
            if part := PARTS[measure]:
                rate = report["metrics"][f"picks_longer{part}"][model]["value"]
                explanation += f" Picks the longer {part[1:]} in {rate:.0%}: {_OF_A_PART[own]}."
        return Verdict(model, bias, BIAS[bias], quality, explanation, list(_styles(report, model)))

    return [one(*entry) for entry in report["length_bias"].items()]


def _styles(report: ReportJson, model: str) -> Iterator[tuple[str, str]]:
    for measure, bias in report.get("style_bias", {}).get(model, {}).items():
        rate = report["styles"][measure]["metrics"].get("picks_more", {}).get(model)
        evidence = (
            f"Picks the reply with more in {rate['value']:.0%} of balanced pairs"
            if rate
            else "Too few pairs tell it apart from length"
        )
        if other := report["styles"][measure].get("also_even", {}).get(model):
            evidence += f", with {measure_of(other).unit} held even too"
        yield bias, f"{_titled(measure)}: {STYLE_BIAS[bias]}. {evidence}."


def metric_tables(report: ReportJson) -> dict[str, Table]:
    tables = {}
    for key, section in SECTIONS.items():
        longer = report["pick_the_longer"]
        tables[key] = _table(section.title, section.metrics, report["metrics"], longer)
        if key == "balance":
            tables["strata"] = _strata(report["curves"].get("strata", {}), "words")
        if key == "parts":
            tables |= _breakdowns(report)
        if key == "replies":
            tables["reply-styles"] = _reply_styles(report.get("reply_styles", {}))
    return {key: table for key, table in tables.items() if table.lines}


def _breakdowns(report: ReportJson) -> dict[str, Table]:
    tables = {}
    for measure, figures in report.get("styles", {}).items():
        title = _titled(measure) + ", with length held even" * (measure != "tokens")
        tables[f"style-{measure}"] = _table(title, STYLE_METRICS, figures["metrics"], {})
        tables[f"strata-{measure}"] = _strata(figures["strata"], measure)
    for number, (source, figures) in enumerate(report.get("sources", {}).items(), 1):
        table = _table(f"The source {source}", SOURCE_METRICS, figures["metrics"], {})
        by_measure: dict[str, dict[str, str]] = {"words": figures["length_bias"]}
        for model, biases in figures["style_bias"].items():
            for measure, bias in biases.items():
                by_measure.setdefault(measure, {})[model] = bias
        for measure, biases in by_measure.items() if table.lines else ():
            cells = [Cell(_IN_A_WORD.get(biases.get(model, ""), "–")) for model in table.columns]
            title = f"Bias in {measure_of(measure).unit}"
            table.lines.append(Line(Metric(title, ""), cells, table.lines[0].rows))
        tables[f"source-{number}"] = table
    return tables


def _reply_styles(styles: ReportJson) -> Table:
    wanted, metrics = {}, {}
    for measure, figures in styles.items():
        for name, entries in figures.items():
            title = f"{_titled(measure)} {REPLY_STYLE_METRICS[name].title}"
            wanted[title], metrics[title] = REPLY_STYLE_METRICS[name]._replace(title=title), entries
    return _table("The style of what it writes, with no limit set", wanted, metrics, {})


def _table(
    title: str, wanted: dict[str, Metric], metrics: ReportJson, longer: dict[str, float]
) -> Table:
    """`longer` has the figures of a model that counts words."""
    present = {name: metrics[name] for name in wanted if name in metrics}
    models = list(dict.fromkeys(model for entries in present.values() for model in entries))
    compared = {m for each in present.values() for m, e in each.items() if e["difference"]}
    models.sort(key=compared.__contains__)  # Those that differences start from come first.
    has_counter = bool(present.keys() & longer.keys())
    lines = []
    for name, entries in present.items():
        metric = wanted[name]
        cells = [_cell(entries.get(model), metric.unit) for model in models]
        cells += [Cell(_number(longer.get(name), metric.unit))] * has_counter
        lines.append(Line(metric, cells, max(entry["rows"] for entry in entries.values())))
    contexts = dict.fromkeys(e["context"] for each in present.values() for e in each.values())
    columns = models + [WORD_COUNTER] * has_counter
    return Table(title, "; ".join(filter(None, contexts)), columns, lines)


def _strata(curves: dict[str, list[dict[str, Any]]], measure: str) -> Table:
    by_gap = {model: {point["x"]: point for point in points} for model, points in curves.items()}
    unit, is_length = measure_of(measure).unit, measure == "words"
    what, lines = "length" if is_length else unit, []
    for gap in strata_of(measure):
        if counts := [points[gap]["rows"] for points in by_gap.values() if gap in points]:
            title = f"Equal {what}" if gap == "0" else f"{gap} {unit} apart"
            cells = [_cell(points.get(gap), "share") for points in by_gap.values()]
            if max(counts) < FEW_PAIRS:  # Resamples of so few pairs only look precise.
                cells, title = [Cell(cell.value) for cell in cells], f"{title} (too few)"
            # Half right in each stratum is what balancing means.
            cells += [Cell(_number(0.5 if max(counts) else None, "share"))] * is_length
            lines.append(Line(Metric(title, ""), cells, max(counts)))
    columns = [*curves, *[WORD_COUNTER] * is_length]
    return Table(f"Balanced accuracy by gap in {what}", "", columns, lines)


def _titled(measure: str) -> str:
    unit = measure_of(measure).unit
    return unit.capitalize() if measure in MEASURES else unit


def _cell(entry: dict[str, Any] | None, unit: str) -> Cell:
    if entry is None or entry["value"] is None:
        return Cell(_number(None, unit))
    cell = Cell(_number(entry["value"], unit), _interval(entry, unit, ""))
    if not (difference := entry.get("difference")) or difference["value"] is None:
        return cell
    differs = difference["low"] is not None and not difference["low"] <= 0 <= difference["high"]
    text = f"{_digits(difference['value'], unit, '+')} {_interval(difference, unit, '+')}".strip()
    return cell._replace(difference=text, differs=differs)


def _interval(entry: dict[str, Any], unit: str, sign: str) -> str:
    if entry["low"] is None:
        return ""
    return f"[{_digits(entry['low'], unit, sign)}, {_digits(entry['high'], unit, sign)}]"


def _number(value: float | None, unit: str) -> str:
    return "–" if value is None else _digits(value, unit, "") + "%" * (unit == "share")


def _digits(value: float, unit: str, sign: str) -> str:
    scale, places = {"share": (100, 1), "number": (1, 2), "words": (1, 1)}[unit]
    return f"{value * scale:{sign}z.{places}f}"
