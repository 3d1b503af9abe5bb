"""`inspect`'s figures as a document."""

import os
from collections.abc import Iterator, Sequence

from prefdata.audit.advice import Figures, shown_groups, shown_measures
from prefdata.audit.answer import answer_sections
from prefdata.audit.bias import OUTCOMES
from prefdata.documents.blocks import (
    Block,
    Chart,
    Document,
    Items,
    Lines,
    Note,
    Only,
    Section,
    Table,
)
from prefdata.documents.charts import bar_chart, interval_chart
from prefdata.reading.first_pair import reading_lines
from prefdata.reasons import gloss
from prefdata.support.keywords import worded
from prefdata.support.tally import CONVERSATION_COLUMNS
from prefdata.support.terminal import one_line
from prefdata.table.conversation import LENGTHS
from prefdata.table.measures import MEASURES, measure_of, span_text

_GROUPS_SHOWN, _DISPUTES_SHOWN = 20, 5
_BAR_WIDTH = 24
_HINT = "For the tables, more examples and further advice, add --details."
_INTERVAL = "Of unequal pairs (95% interval)"
_FAULTS = {
    "duplicate": "duplicates",
    "contradictory_labels": "contradictory labels",
    "empty_response": "empty responses",
    "identical_responses": "identical responses",
}


def inspection_document(figures: Figures, *, details: bool) -> Document:
    """A page always has the details."""
    reading = list(reading_lines(figures["inputs"]))
    later = [
        Section("advice", "Notes and further advice", [Items(figures["advice"])]),
        Section("faults", "Faults and shared prompts", [_account(figures), *_overlaps(figures)]),
        *(_of_pairs(figures) if figures["pairs"] else ()),
    ]
    if not details:
        later = [each._replace(blocks=[Only(["html"], b) for b in each.blocks]) for each in later]
        later.append(Section("hint", "", [Only(["text"], Note(worded(_HINT)))]))
    as_read = Section(
        "reading", "How the input was read", [Lines(reading)] * (not figures["prepared"])
    )
    files = "; ".join(line for line in reading if line[0] != " ")
    sections = [*answer_sections(figures, details=details), as_read, *later]
    return Document("What would a model learn from these pairs?", files, sections)


def _of_pairs(figures: Figures) -> Iterator[Section]:
    measures = shown_measures(figures)
    by_measure = _intervals(
        [(measure_of(name).unit, measure) for name, measure in measures.items()],
        "Unequal pairs in which the chosen side has more",
        "With no bias, each dot would lie on the dashed line. The bands are 95% intervals.",
    )
    yield Section("measures", "Length and formatting", [*by_measure, _measures(figures)])
    by_effect = _intervals(
        [
            (unit, {"share": each["wins"], "low": each["wins_low"], "high": each["wins_high"]})
            for unit, each in _own_effects(figures).items()
        ],
        "How often the side with more wins, with all else equal",
        "Longer replies have more of most things. One fit on all measures tells them apart.",
    )
    yield Section("effects", "With all else equal", [*by_effect, *_effects(figures)])
    yield Section("labels", "Labels and scorers", list(_labels(figures["labels"])))
    for number, column in enumerate(shown_groups(figures), 1):
        by_group = _intervals(
            [(name, group["words"]) for name, group in _largest(figures, column)],
            "Unequal pairs in which the chosen side has more words",
        )
        blocks = [*by_group, *_group(figures, column)]
        yield Section(f"group-{number}", f"Length by {column}", blocks)
    gaps = [_gap_chart(name, each) for name, each in measures.items() if each["share"] is not None]
    bars = Only(["text"], _gap_bars(measures["words"]))
    counts = Only(["markdown"], _gap_chart("words", measures["words"]).counts)
    yield Section("gaps", "How far apart the sides are", [bars, counts, *gaps])
    yield Section("tokenizing", "The length limit and POET", list(_tokenizing(figures)))


def _intervals(rows: list[tuple[str, Figures]], label: str, caption: str = "") -> list[Block]:
    known = [(n, c["share"], c["low"], c["high"]) for n, c in rows if c["share"] is not None]
    chart = Chart(lambda: interval_chart(label, known, x_label=label), caption=caption)
    return [chart] if known else []


def _gap_chart(name: str, measure: Figures) -> Chart:
    unit, bins = measure_of(name).unit, _bins(measure)
    series = {f"Chosen has {o}": [b[o] for _, b in bins] for o in ("more", "fewer")}

    def draw() -> str:
        title, labels = f"Pairs by their gap in {unit}", [label for label, _ in bins]
        return bar_chart(title, labels, series, x_label=f"Gap in {unit}", y_label="Pairs")

    rows = [(label, f"{b['more']:,}", f"{b['fewer']:,}") for label, b in bins]
    caption = "With no bias, the two bars of each gap would be as tall."
    return Chart(draw, unit.capitalize(), caption, Table((f"Gap in {unit}", *series), rows))


def _account(figures: Figures) -> Table:
    # The usual faults are listed even at zero, to show that they were looked for.
    dropped = dict.fromkeys(_FAULTS, 0) | figures["dropped"]
    rows: list[Sequence[str]] = [("Rows in", f"{figures['rows']:,}", "")]
    for verb, counts, sign in (
        ("Added", figures["added"], "+"),
        ("Set aside", figures["set_aside"], "-"),
        ("Dropped", dropped, "-"),
    ):
        rows += [
            (f"{verb}: {_reason(why)}", f"{sign}{n:,}" if n else "0", gloss(why) if n else "")
            for why, n in counts.items()
        ]
    rows.append(("Usable pairs", f"{figures['pairs']:,}", ""))
    return Table(("Cleaning", "Count", "They"), rows, left=(0, 2))


def _measures(figures: Figures) -> Table:
    rows: list[Sequence[str]] = []
    for name, measure in shown_measures(figures).items():
        if total := _total(measure):
            shares = (f"{measure[outcome] / total:.1%}" for outcome in OUTCOMES)
            digits = ",.1f" if name in MEASURES else ",.3g"
            means = (
                f"{measure[f'{side}_total'] / total:{digits}}" for side in ("chosen", "rejected")
            )
            rows.append((measure_of(name).unit, *shares, _interval(measure), " vs ".join(means)))
    note = "The shares of unequal pairs and the effects are by weight. All else counts pairs."
    header = ("The chosen side has", "More", "Equal", "Fewer", _INTERVAL, "Means")
    return Table(header, rows, note if figures["weighted"] else "")


def _own_effects(figures: Figures) -> Figures:
    effects = figures["style"]["effects"] if figures["style"] else {}
    return {measure_of(name).unit: each for name, each in effects.items() if each}


def _effects(figures: Figures) -> Iterator[Table]:
    rows = [
        (
            unit,
            f"{each['pairs']:,}",
            "{effect:+z.2f} ({effect_low:+z.2f} to {effect_high:+z.2f})".format(**each),
            "{wins:.1%} ({wins_low:.1%} to {wins_high:.1%})".format(**each),
        )
        for unit, each in _own_effects(figures).items()
    ]
    if rows:
        style, of_length = figures["style"], figures["style"]["accuracy_of_length"]
        note = (
            "The last column is how often, at the usual gap, with its 95% interval. The log-odds "
            "are for the gap as a share of both sides' sum. These measures together predict "
            f"{style['accuracy']:.1%} of held-out labels"
        ) + ("." if of_length is None else f", and length alone {of_length:.1%}.")
        header = (
            "With all else equal",
            "Pairs that differ",
            "Log-odds",
            "The reply with more wins",
        )
        yield Table(header, rows, note)


def _labels(labels: Figures | None) -> Iterator[Block]:
    if not labels:
        return

    def shares(scorer: Figures) -> Iterator[str]:
        return (
            "–" if each["agrees"] is None else f"{each['agrees']:.1%}" for each in scorer.values()
        )

    header = ("Agrees with the label", "Pairs", "Overall", "Chosen shorter", "Chosen longer")
    rows = [(n, f"{own['all']['pairs']:,}", *shares(own)) for n, own in labels["scorers"].items()]
    yield Table(header, rows, "A tie counts as half.")
    lines = [f"The most disputed of the {labels['disputed']:,} that the scorers doubt:"]
    for pair in labels["most_disputed"][:_DISPUTES_SHOWN]:
        place = f"line {pair['line']}" if pair["line"] else f"row {pair['row']}"
        margins = ", ".join(f"{name} {margin:+.3g}" for name, margin in pair["margins"].items())
        lines.append(f"  {one_line(pair['file'], 200)}, {place}: chosen less rejected is {margins}")
        lines += (f"    {name:<9}{one_line(pair[name] or '', 80)}" for name in CONVERSATION_COLUMNS)
    if labels["disputed"]:
        yield Lines(lines)


def _group(figures: Figures, column: str) -> Iterator[Table]:
    groups = figures["groups"][column]
    lengths = [name for name in ("words", "tokens") if name in figures["measures"]]
    rows = [
        (name, f"{group['pairs']:,}", *(_interval(group[n]) for n in lengths))
        for name, group in _largest(figures, column)
    ]
    header = (f"By {column}", "Pairs", *(f"Longer in {name}" for name in lengths))
    hidden = len(groups) - len(rows)
    note = f"{hidden:,} smaller groups are in the JSON. " if hidden > 0 else ""
    yield Table(
        header, rows, note + "How often the chosen side is longer, of unequal pairs (95% interval)."
    )
    styles = [
        name
        for name, each in figures["measures"].items()
        if name not in (*LENGTHS, "tokens") and each["share"] is not None
    ]
    rows = [
        (name, *(_share(group[style]) for style in styles))
        for name, group in _largest(figures, column)
    ]
    if styles:
        note = "How often the chosen side has more, of unequal pairs. * is clearly not a half."
        yield Table((f"By {column}", *(measure_of(name).unit for name in styles)), rows, note)


def _share(comparison: Figures) -> str:
    if comparison["share"] is None:
        return _interval(comparison)
    is_clear = not comparison["low"] <= 0.5 <= comparison["high"]
    return f"{'* ' if is_clear else ''}{comparison['share']:.1%}"


def _largest(figures: Figures, column: str) -> list[tuple[str, Figures]]:
    """The groups that are shown, by name. Files go without the folder that they all share."""
    groups = figures["groups"][column][:_GROUPS_SHOWN]
    names = [_name(group["value"]) for group in groups]
    start = os.path.commonprefix(names).rfind("/") + 1 if column == "file" else 0
    return [(name[start:], group) for name, group in zip(names, groups, strict=True)]


def _gap_bars(words: Figures) -> Table:
    bins = _bins(words)
    tallest = max((max(counts["more"], counts["fewer"]) for _, counts in bins), default=1)

    def bar(count: int) -> str:
        return "#" * round(_BAR_WIDTH * count / tallest)

    rows = [
        (
            label,
            f"{counts['fewer']:,}",
            f"{bar(counts['fewer']):>{_BAR_WIDTH}}|{bar(counts['more'])}",
            f"{counts['more']:,}",
        )
        for label, counts in bins
    ]
    return Table(("Gap in words", "Chosen shorter", "", "Chosen longer"), rows, left=(0, 2))


def _overlaps(figures: Figures) -> Iterator[Table]:
    rows = [
        (found["name"], *(f"{found[key]:,}" for key in ("prompts", "shared_prompts", "pairs")))
        for found in figures["eval_sets"]
    ]
    if rows:
        yield Table(("Evaluation set", "Prompts", "Also in the data", "Pairs with them"), rows)


def _tokenizing(figures: Figures) -> Iterator[Table]:
    if not ((tokenizing := figures["tokenizing"]) and figures["pairs"]):
        return
    limit, poet, lengths = tokenizing["max_length"], tokenizing["poet"], tokenizing["longer_side"]
    flag, tokens = f"--max-length {limit['tokens']}", figures["measures"]["tokens"]
    poet_drops = {"identical_after_cut": 0} | poet["dropped"]
    counts = {
        **{f"Tokenizing drops: {_reason(r)}": n for r, n in tokenizing["dropped"].items()},
        f"{flag} drops": sum(limit["dropped"].values()),
        f"{flag} drops, after POET": sum(limit["dropped_after_poet"].values()),
        "POET cuts": poet["pairs_cut"],
        **(
            {"POET leaves a side with no answer": n}
            if (n := poet["left_without_an_answer"])
            else {}
        ),
        **{f"POET drops: {_reason(r)}": n for r, n in poet_drops.items()},
    }
    rows = [
        (what, f"{count:,}", f"{count / figures['pairs']:.1%}") for what, count in counts.items()
    ]
    note = f"With {one_line(tokenizing['tokenizer'], 200)}."
    if tokenizing["pairs"]:
        note += (
            f" POET cuts {poet['tokens_cut']:,} of "
            f"{tokens['chosen_total'] + tokens['rejected_total']:,} response tokens. The longer "
            f"side, with its prompt, has {lengths['median']:,} tokens at the median, "
            f"{lengths['p99']:,} at the 99th percentile and {lengths['max']:,} at most."
        )
    yield Table(("What prepare would do", "Pairs", "Share"), rows, note)


def _bins(measure: Figures) -> list[tuple[str, Figures]]:
    """Each bin of gap with its label, up to the last that holds a pair."""
    bins = list(measure["gaps"])
    while bins and not bins[-1]["more"] + bins[-1]["fewer"]:
        bins.pop()
    return [(span_text(counts["from"], counts["to"]), counts) for counts in bins]


def _total(comparison: Figures) -> int:
    return int(sum(comparison[outcome] for outcome in OUTCOMES))


def _interval(comparison: Figures) -> str:
    if comparison["share"] is None:
        return "all equal" if comparison["equal"] else "no values"
    return "{share:.1%} ({low:.1%} to {high:.1%})".format(**comparison)


def _reason(reason: str) -> str:
    return _FAULTS.get(reason, reason.replace("_", " "))


def _name(value: str | None) -> str:
    return "(no value)" if value is None else one_line(value, 200) or "(blank)"
