"""A report's figures as cards and tables."""

from collections.abc import Iterator
from typing import Any

from prefdata.documents.blocks import Card, Cell, Section, Table, Tone
from prefdata.evalsets.strata import FEW_PAIRS
from prefdata.reports.catalogue import (
    BIAS,
    METRICS,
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
from prefdata.table.measures import MEASURES, measure_of, strata_of

WORD_COUNTER = "Always the longer"
_BESIDE_ACCURACY = ("accuracy", "worst_stratum_accuracy", "picks_longer_raw")
_SHORT = {
    "stratified_accuracy": "With styles balanced too",
    "worst_stratum_accuracy": "Worst stratum",
    "picks_longer_raw": "Longer, ignoring labels",
}
_OF_A_PART = {"longer": "a bias", "shorter": "a bias", "little": "no bias", "unclear": "unclear"}
_TONES: dict[str, Tone] = {"longer": "bad", "shorter": "bad", "little": "good"}
_IN_A_WORD = {"little": "none shown", "unclear": "unclear"} | {
    side: f"toward {side}" for side in ("longer", "shorter", "more", "fewer")
}


def verdicts(report: ReportJson) -> list[Card]:
    def one(model: str, bias: str) -> Card:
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
        lines: list[tuple[Tone, str]] = [("plain", quality), ("plain", explanation)]
        return Card(model, BIAS[bias], _TONES.get(bias, "plain"), [*lines, *_styles(report, model)])

    def of_its_own_labels(model: str, bias: str) -> Card:
        rate = report["metrics"][RATES[1]][model]["value"]
        lines: list[tuple[Tone, str]] = [
            ("plain", "It agrees with every label. If the labels are its own, no accuracy counts."),
            ("plain", f"Picks the longer reply in {rate:.0%} of the pairs."),
        ]
        return Card(model, BIAS[bias], _TONES.get(bias, "plain"), lines)

    own = set(report.get("self_labelled", ())) & report["metrics"].get(RATES[1], {}).keys()
    return [
        (of_its_own_labels if model in own else one)(model, bias)
        for model, bias in report["length_bias"].items()
    ]


def length_changes(report: ReportJson) -> list[Card]:
    """For each policy after the first, whether its replies grew."""
    cards = []
    for model, words in report["metrics"].get("response_words", {}).items():
        if not (change := words["difference"]) or change["low"] is None:
            continue
        way = "longer" if change["low"] > 0 else "shorter" if change["high"] < 0 else None
        line = (
            f"It writes {words['value']:.0f} words, which is {change['value']:+z.0f} from the "
            f"first model, with a 95% interval of {change['low']:+z.0f} to {change['high']:+z.0f}."
        )
        headline = f"Writes {way} replies" if way else "No clear change in length"
        cards.append(Card(model, headline, "plain", [("plain", line)]))
    return cards


def decisive_figures(report: ReportJson) -> Table:
    """What the decision rests on, beside what would show a bias that was only traded."""
    names = report["decision"]["judged_on"]
    is_of_policies = "response_words" in report["metrics"]
    beside = ("response_words", "endless") if is_of_policies else _BESIDE_ACCURACY
    metrics = {name: report["metrics"].get(name, {}) for name in (*names, *beside)}
    rows: list[list[str | Cell]] = [
        [
            model,
            *(_number(m.get(model, {}).get("value"), METRICS[n].unit) for n, m in metrics.items()),
        ]
        for model in report["seeds"]
    ]
    return Table(["", *(_SHORT.get(name, METRICS[name].title) for name in metrics)], rows)


def _styles(report: ReportJson, model: str) -> Iterator[tuple[Tone, str]]:
    for measure, bias in report.get("style_bias", {}).get(model, {}).items():
        rate = report["styles"][measure]["metrics"].get("picks_more", {}).get(model)
        evidence = (
            f"Picks the reply with more in {rate['value']:.0%} of balanced pairs"
            if rate and rate["rows"] >= FEW_PAIRS
            else "Too few pairs tell it apart from length"
        )
        if other := report["styles"][measure].get("also_even", {}).get(model):
            evidence += f", with {measure_of(other).unit} held even too"
        tone: Tone = "bad" if bias in ("more", "fewer") else "plain"
        yield tone, f"{_titled(measure)}: {STYLE_BIAS[bias]}. {evidence}."


def metric_sections(report: ReportJson) -> list[Section]:
    tables = []
    for key, section in SECTIONS.items():
        longer = report["pick_the_longer"]
        tables.append((key, section.title, _table(section.metrics, report["metrics"], longer)))
        if key == "balance":
            tables.append(("strata", *_strata(report["curves"].get("strata", {}), "words")))
        if key == "parts":
            tables += _breakdowns(report)
        if key == "replies":
            title = "The style of what it writes, with no limit set"
            tables.append(("reply-styles", title, _reply_styles(report.get("reply_styles", {}))))
    return [Section(key, title, [table]) for key, title, table in tables if table.rows]


def _breakdowns(report: ReportJson) -> Iterator[tuple[str, str, Table]]:
    for measure, figures in report.get("styles", {}).items():
        title = _titled(measure) + ("" if measure == "tokens" else ", with length held even")
        yield f"style-{measure}", title, _table(STYLE_METRICS, figures["metrics"], {})
        yield f"strata-{measure}", *_strata(figures["strata"], measure)
    for number, (source, figures) in enumerate(report.get("sources", {}).items(), 1):
        table = _table(SOURCE_METRICS, figures["metrics"], {})
        by_measure: dict[str, dict[str, str]] = {"words": figures["length_bias"]}
        for model, biases in figures["style_bias"].items():
            for measure, bias in biases.items():
                by_measure.setdefault(measure, {})[model] = bias
        rows = list(table.rows)
        for measure, biases in by_measure.items() if rows else ():
            cells = (_IN_A_WORD.get(biases.get(model, ""), "–") for model in table.header[1:-1])
            rows.append([f"Bias in {measure_of(measure).unit}", *cells, rows[0][-1]])
        yield f"source-{number}", f"The source {source}", table._replace(rows=rows)


def _reply_styles(styles: ReportJson) -> Table:
    wanted, metrics = {}, {}
    for measure, figures in styles.items():
        for name, entries in figures.items():
            title = f"{_titled(measure)} {REPLY_STYLE_METRICS[name].title}"
            wanted[title], metrics[title] = REPLY_STYLE_METRICS[name]._replace(title=title), entries
    return _table(wanted, metrics, {})


def _table(wanted: dict[str, Metric], metrics: ReportJson, longer: dict[str, float]) -> Table:
    """`longer` has the figures of a model that counts words."""
    present = {name: metrics[name] for name in wanted if name in metrics}
    models = list(dict.fromkeys(model for entries in present.values() for model in entries))
    compared = {m for each in present.values() for m, e in each.items() if e["difference"]}
    models.sort(key=compared.__contains__)  # Those that differences start from come first.
    counter = [WORD_COUNTER] if present.keys() & longer.keys() else []
    rows: list[list[str | Cell]] = [
        [
            Cell(wanted[name].title, hint=wanted[name].meaning),
            *(_cell(entries.get(model), wanted[name].unit) for model in models),
            *(_number(longer.get(name), wanted[name].unit) for _ in counter),
            f"{max(entry['rows'] for entry in entries.values()):,}",
        ]
        for name, entries in present.items()
    ]
    contexts = dict.fromkeys(e["context"] for each in present.values() for e in each.values())
    context = "; ".join(filter(None, contexts))
    note = context and f"{context[0].upper()}{context[1:]}."
    return Table(["", *models, *counter, "Rows"], rows, note)


def _strata(curves: dict[str, list[dict[str, Any]]], measure: str) -> tuple[str, Table]:
    by_gap = {model: {point["x"]: point for point in points} for model, points in curves.items()}
    unit, counter = measure_of(measure).unit, [WORD_COUNTER] if measure == "words" else []
    what, rows = "length" if counter else unit, list[list[str | Cell]]()
    for gap in strata_of(measure):
        if counts := [points[gap]["rows"] for points in by_gap.values() if gap in points]:
            title = {"0": f"Equal {what}", "1": "1 apart"}.get(gap, f"{gap} {unit} apart")
            cells = [_cell(points.get(gap), "share") for points in by_gap.values()]
            if max(counts) < FEW_PAIRS:  # Resamples of so few pairs only look precise.
                cells, title = [Cell(cell.value) for cell in cells], f"{title} (too few)"
            # Half right in each stratum is what balancing means.
            half = [_number(0.5 if max(counts) else None, "share") for _ in counter]
            rows.append([title, *cells, *half, f"{max(counts):,}"])
    if not counter and all(str(row[0]).endswith("(too few)") for row in rows):
        rows = []
    return f"Balanced accuracy by gap in {what}", Table(["", *curves, *counter, "Rows"], rows)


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
    return "–" if value is None else _digits(value, unit, "") + ("%" if unit == "share" else "")


def _digits(value: float, unit: str, sign: str) -> str:
    scale, places = {"share": (100, 1), "number": (1, 2), "words": (1, 1)}[unit]
    return f"{value * scale:{sign}z.{places}f}"
