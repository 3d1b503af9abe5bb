"""What `prefdata.report` returns, and how it reads."""

from collections.abc import Iterator

from prefdata.documents.blocks import (
    Block,
    Card,
    Cards,
    Document,
    Items,
    Lines,
    Note,
    Only,
    Section,
    Tone,
)
from prefdata.documents.shown import Shown
from prefdata.reports.catalogue import ReportJson
from prefdata.reports.charts import Charts
from prefdata.reports.tables import (
    WORD_COUNTER,
    decisive_figures,
    length_changes,
    metric_sections,
    verdicts,
)

_PAIRS = (
    "Each model saw pairs of replies, one labelled better than the other. They are weighted so "
    "that the better one is as often the shorter as the longer: counting words is no help."
)
_KEY_IN_TEXT = (
    "Brackets hold 95% intervals. A second line is the difference from the first model, with * "
    "where its interval leaves out zero."
)
_KEY = (
    "Brackets and bands are 95% intervals. Δ is the difference from the first model on the same "
    "rows, in bold where chance is unlikely to explain it."
)
_COUNTER = f" The column “{WORD_COUNTER}” is a model that only counts words."


class Report(Shown, ReportJson):
    """A dict of the figures, as `--json` gives them. It prints as the terminal's report."""

    def __init__(self, _figures: ReportJson) -> None:
        super().__init__(_figures)

    def _document(self) -> Document:
        return report_document(self)


def report_document(report: ReportJson) -> Document:
    cards, tables, charts = verdicts(report), metric_sections(report), Charts(report)
    drawn, sections = charts.by_section(), list(_decision(report))
    if cards:
        sections.append(Section("models", "", [Cards(cards)]))
        sections.append(Section("lean", "How often it picks the longer reply", [charts.lean()]))
    if changes := length_changes(report):
        sections.append(Section("policies", "", [Cards(changes)]))
    counter = _COUNTER if report["pick_the_longer"] else ""
    if (seeds := max(report.get("seeds", {}).values(), default=1)) > 1:
        counter += f" Figures are means over up to {seeds} seeds, which the intervals cover too."
    if tables:
        sections.append(Section("key", "", [Only(["html", "markdown"], Note(_KEY + counter))]))
    sections += (each._replace(blocks=[*each.blocks, *drawn.pop(each.name, ())]) for each in tables)
    sections += (Section(name, "", own) for name, own in drawn.items())
    if tables:
        sections.append(Section("key", "", [Only(["text"], Note(_KEY_IN_TEXT + counter))]))
    if runs := [_ends_of(run, curves) for run, curves in report["training"].items()]:
        summary = Only(["text", "markdown"], Lines(runs))
        sections.append(Section("training", "Training", [summary, *charts.training()]))
    if report["notes"]:
        notes = [note.replace("\n", " ") for note in report["notes"]]
        sections.append(Section("notes", "Notes", [Items(notes)]))
    if "decision" in report:
        return Document("Which treatment wins?", "", sections)
    if cards:
        return Document("Did it learn quality, or length?", _PAIRS, sections)
    return Document("Evaluation report", "", sections)


def _decision(report: ReportJson) -> Iterator[Section]:
    if not (decision := report.get("decision")):
        return
    seeds = max(report["seeds"].values())
    title = f"The decision, over {seeds} seeds" if seeds > 1 else "The decision"
    lines: list[tuple[Tone, str]] = [("plain", each) for each in decision["reasons"]]
    card = Card(title, decision["headline"], "good" if report["winner"] else "plain", lines)
    lead = f"For the full run of {decision['chosen']}:"
    lead = lead if report["winner"] else f"To go on all the same, with {decision['chosen']}:"
    commands = [Items(["\n".join([lead, *decision["commands"]])], bullet=False)]
    blocks: list[Block] = [
        Cards([card]),
        *commands * bool(decision["commands"]),
        decisive_figures(report),
    ]
    yield Section("decision", "", blocks)


def _ends_of(run: str, curves: ReportJson) -> str:
    ends = [f"{n} {p[0]['value']:.3f} to {p[-1]['value']:.3f}" for n, p in curves.items()]
    return f"Training of {run}: {'; '.join(ends) or 'no steps yet'}"
