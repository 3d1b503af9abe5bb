"""All the findings, worst first, and one remedy that has been tried on the sample."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import pyarrow as pa

from prefdata.audit.advice import Figures, Lean, has_reasoning
from prefdata.audit.findings import faults
from prefdata.audit.findings.finding import Finding, Remedy
from prefdata.audit.findings.junk import Junk
from prefdata.audit.findings.marks import SPACE_AFTER, SPACE_BEFORE, Mark
from prefdata.audit.findings.mend import Mend, can_be_removed, flags_of
from prefdata.audit.findings.search import Search, Terms
from prefdata.formats.packs import SIDES
from prefdata.layouts.options import ReadOptions
from prefdata.steps.settings import MAX_MEASURES
from prefdata.table.conversation import LENGTHS
from prefdata.table.measures import ANSWER
from prefdata.table.questions import question_hashes
from prefdata.table.schema import QUESTION, TRIMMED, with_column, without

_ROUNDS = 4
_FEWEST_KEPT, _LEAST_SHARE_KEPT = 30, 0.15  # For balancing on a mark to be worth advising.
_COSTLY = 0.25  # Of the pairs. A mark that balancing would lose more to is removed, if it can be.
_APART = "It is nearly always on one side, so the sides seem to come from different models."
_NO_WAY = "Balancing on it would keep too few pairs. Sample both sides from one model."


def gather(
    figures: Figures,
    sample: pa.Table,
    dropped: Callable[[], Iterator[pa.Table]],
    terms: Terms,
    options: ReadOptions,
) -> Figures:
    """The keys that this adds to `inspect`'s figures, and `fair`: those with no junk in them."""
    found = [*faults.of_drops(figures, dropped)]
    if not len(sample):
        return {"findings": found, "searched": 0, "predictable": None, "remedy": None}
    sample = with_column(sample, QUESTION, question_hashes(sample))
    first = Search(sample, terms, figures)
    start = Mend(filters=tuple(junk.keeps for junk in first.junk if junk.is_rare))
    mend, last, marks = _worked_out(start, first, terms, options)
    found += [*faults.of_overlaps(figures), *faults.of_labels(figures)]
    found += faults.of_near_duplicates(sample, figures["pairs"]) if terms.may_be_parted else ()
    found += [each | {"remedy": _remedy(cause, first, mend)} for cause, each in first.findings()]
    left = (
        [each for cause, each in last.findings() if cause not in list(last.trimmed)] if last else []
    )
    now = first.predictable()
    tested = sum(each["exact_pairs"] + each["near_pairs"] for each in figures["eval_sets"])
    untested = max(0, figures["pairs"] - tested)
    return {
        "findings": _worst_first(found),
        "searched": len(sample),
        "predictable": {"now": now, "after": last.predictable(marks) if last else None},
        "remedy": {
            "flags": mend.flags(),
            "balance_on": list(mend.balanced),
            "balance_within": mend.within,
            "pairs": round(len(last.table) * untested / len(sample)) if last else 0,
            "left": [each["sentence"] for each in _worst_first(left)],
            "sides_differ": any(map(first.is_one_sided, first.marks)),
        },
        "fair": first.figures,
    }


def _worst_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: -each["severity"])


def _worked_out(
    mend: Mend, first: Search, terms: Terms, options: ReadOptions
) -> tuple[Mend, Search | None, tuple[Mark, ...]]:
    """Mending one thing can uncover another, so each round searches what the last one left.

    Also returns that last search, if any pair is left; and every mark that was seen.
    """
    last, seen, tried = first, list(first.marks), Mend()
    for _ in range(_ROUNDS):
        mend = _with_removals(mend, last) if not mend.balanced else mend
        has_removed = mend.removals != tried.removals
        selected = mend.selected(_as_cleaned(first.table), options)
        mend = mend if has_removed else _with_balancing(mend, last, selected)
        if mend == tried:
            break
        if not len(table := mend.evened(selected)):
            return mend, None, tuple(seen)
        last, tried = Search(table, terms), mend
        seen += last.marks
    if last is first and first.trimmed:
        last = Search(_as_cleaned(first.table), terms)
    return tried, last, tuple(seen)


def _as_cleaned(table: pa.Table) -> pa.Table:
    return without(table, TRIMMED)


def _with_removals(mend: Mend, search: Search) -> Mend:
    one_sided = filter(search.is_one_sided, search.marks)
    marks = [mark for mark in one_sided if can_be_removed(mark, search.fit.texts[ANSWER])]
    cost = sum(abs(search.fit.features[mark.name].mean()) for mark in marks)
    is_worth_it = cost >= _COSTLY or mend.removals  # The next may be what the last one hid.
    written = (mark.written for mark in marks if is_worth_it)
    return replace(mend, removals=tuple(dict.fromkeys([*mend.removals, *written])))


def _with_balancing(mend: Mend, search: Search, selected: pa.Table) -> Mend:
    if not (search.leans or search.marks):
        return mend
    style = search.figures["style"]
    lengths = LENGTHS if has_reasoning(search.figures) else LENGTHS[:1]
    on = tuple(dict.fromkeys([*mend.on, *style["balance_on"], *lengths]))
    wider = replace(mend, on=on, within=mend.within or style["balance_within"])
    is_needed, fewest = bool(search.leans), max(_FEWEST_KEPT, _LEAST_SHARE_KEPT * len(selected))
    for mark in search.marks:
        trial = replace(wider, marks=(*wider.marks, mark))
        is_new = mark.name not in wider.balanced and len(trial.balanced) <= MAX_MEASURES
        if is_new and len(trial.evened(selected)) >= fewest:
            wider, is_needed = trial, True
    return wider if is_needed else mend


def _remedy(cause: Junk | Lean | Mark, first: Search, mend: Mend) -> Remedy:
    if isinstance(cause, Junk) and not cause.is_rare:
        return {"sentence": "That is too many to drop. Generate them again.", "flags": []}
    if isinstance(cause, Junk):
        return {"sentence": "Drop those pairs:", "flags": ["--filter", cause.keeps]}
    if isinstance(cause, Lean):
        within = flags_of("--balance-within", [cause.within] if cause.within else [])
        if cause.measure in LENGTHS:
            return {"sentence": "Balance the lengths:", "flags": ["--balance", *within]}
        on = f"words,{cause.measure}"
        return {
            "sentence": "Unless it is a merit, balance it:",
            "flags": ["--balance-on", on, *within],
        }
    if cause in first.trimmed:
        return {"sentence": "prepare removes it by itself, and other tools keep it.", "flags": []}
    if cause in (SPACE_BEFORE, SPACE_AFTER):
        strips = [f"TRIM({side}_text) AS {side}_text" for side in SIDES]
        why = "Cleaning keeps indentation, and keeps everything with --verbatim."
        return {"sentence": f"{why} To strip it:", "flags": flags_of("--map", strips)}
    apart = f"{_APART} " * bool(
        first.is_one_sided(cause) and abs(first.fit.features[cause.name].mean()) >= _COSTLY / 2
    )
    if cause.written in mend.removals:
        return {"sentence": f"{apart}Remove it:", "flags": ["--remove", cause.written]}
    alone = Mend(on=LENGTHS[:1], marks=(cause,))
    if len(alone.evened(first.fair)) < max(_FEWEST_KEPT, _LEAST_SHARE_KEPT * len(first.fair)):
        return {"sentence": apart + _NO_WAY, "flags": []}
    flags = [
        "--measure",
        f"{cause.name}={cause.definition}",
        "--balance-on",
        ",".join(alone.balanced),
    ]
    return {"sentence": f"{apart}Unless it is a merit, balance it:", "flags": flags}
