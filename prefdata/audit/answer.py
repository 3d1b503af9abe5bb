"""What `inspect` says first: a verdict, the findings, and the command that mends them."""

from collections.abc import Iterator

from prefdata.audit.advice import LEFT_TO_THE_USER, Figures, notes_on
from prefdata.audit.findings.finding import Finding
from prefdata.documents.blocks import (
    Block,
    Card,
    Cards,
    Example,
    Examples,
    Items,
    Note,
    Only,
    Section,
)
from prefdata.formats.packs import SIDES
from prefdata.support.keywords import worded
from prefdata.support.terminal import for_a_shell

_ON_A_SCREEN, _FEW, _MUCH = 5, 100, 0.6
_LEARNED = {"length": "length", "style": "style", "shortcut": "a shortcut", "junk": "junk replies"}
_FAULTS = {"labels": "Some labels are in doubt", "overlap": "Some prompts overlap"}


def answer_sections(figures: Figures, *, details: bool) -> list[Section]:
    findings = figures["findings"]
    sections = [Section("verdict", "", [Cards([_verdict(figures)])])]
    has_a_command = bool(figures["remedy"] and figures["remedy"]["commands"])
    for number, each in enumerate(findings, 1):
        blocks = list(_finding(each, number, details=details, has_a_command=has_a_command))
        if number > _ON_A_SCREEN and not details:
            blocks = [Only(["html", "markdown"], block) for block in blocks]
        sections.append(Section(f"finding-{number}", "", blocks))
    if len(findings) > _ON_A_SCREEN and not details:
        more = Note(f"And {len(findings) - _ON_A_SCREEN} more.")
        sections.append(Section("more", "", [Only(["text"], more)]))
    remedy = [Items(items)] if (items := list(_remedy(figures))) else []
    notes = [] if details else [worded(each) for each in notes_on(figures)]
    also = [Only(["text", "markdown"], Items(notes))] * bool(notes)
    return [*sections, Section("remedy", "The remedy", remedy), Section("also", "Also", also)]


def _verdict(figures: Figures) -> Card:
    findings, predictable = figures["findings"], figures["predictable"]
    title = (
        f"{figures['pairs']:,} pair{'s' * (figures['pairs'] != 1)}"
        + " for training" * figures["prepared"]
    )
    if not predictable:
        return Card(title, "No pair is usable", "bad", [("plain", figures["advice"][0])])
    learned = dict.fromkeys(_LEARNED[f["kind"]] for f in findings if f["kind"] in _LEARNED)
    headline = "Nothing gives the labels away"
    if learned:
        *first, last = list(learned)[:3]
        headline = (
            f"A model could learn {', '.join(first)}{' or ' * bool(first)}{last}, not quality"
        )
        if fault := _FAULTS.get(findings[0]["kind"]):
            headline = f"{fault}, and a{headline[1:]}"
    elif findings:
        headline += ", but there are other faults"
    line = f"Without reading the prompt, {predictable['now']:.0%} of the labels can be predicted."
    if (commands := figures["remedy"]["commands"]) and predictable["after"] is not None:
        only_cuts = "--poet" in commands["shards"] and "--balance" not in commands["shards"]
        where = "after balancing" if only_cuts else "after the remedy"
        line = f"{line[:-1]}, and {predictable['after']:.0%} {where}."
    lines = [line]
    if figures["searched"] < figures["pairs"]:
        lines.append(f"Shortcuts and junk were sought in a sample of {figures['searched']:,}.")
    if figures["searched"] < _FEW:
        lines.append("So few pairs can show only a strong bias.")
    if figures["held_out"]:
        lines.append("These are held-out pairs, which are neither balanced nor cut.")
    return Card(title, headline, "bad" if findings else "good", [("plain", each) for each in lines])


def _finding(
    finding: Finding, number: int, *, details: bool, has_a_command: bool
) -> Iterator[Block]:
    remedy, text = (
        finding["remedy"],
        f"{number}. {finding['kind'].capitalize()}. {finding['sentence']}",
    )
    with_flags = Items(
        ["\n".join(filter(None, (f"{text} {remedy['sentence']}", for_a_shell(remedy["flags"]))))],
        bullet=False,
    )
    examples = list(map(_example, finding["examples"]))
    if details:
        yield from (with_flags, Examples(examples))
        return
    said, flags = remedy["sentence"], for_a_shell(remedy["flags"])
    if flags.startswith(LEFT_TO_THE_USER) or (flags and not has_a_command):
        said = f"{said} {flags}"
    elif flags:  # They are in the one command.
        said = "".join(said.rpartition(". ")[:2])
    yield Only(["text"], Examples(examples[:1], f"{text} {said}".strip()))
    yield from (Only(["html", "markdown"], each) for each in (with_flags, Examples(examples)))


def _example(example: Figures) -> Example:
    place = f"line {example['line']}" if example["line"] else f"row {example['row']}"
    sides = {}
    for side in SIDES:
        start, end = example["mark"] if side == example["side"] and example["mark"] else (0, 0)
        text = example[side] or ""
        sides[side] = (text[:start], text[start:end], text[end:])
    return Example(f"{example['file']}, {place}", example["prompt"] or "", sides)


def _remedy(figures: Figures) -> Iterator[str]:
    if not (remedy := figures["remedy"]) or not remedy["commands"]:
        return
    shards, text = remedy["commands"]["shards"], remedy["commands"]["text"]
    yield f"To make shards for prefdata-train:\n{shards}"
    if text:
        yield f"Or, to keep your own trainer, a file with {_kept(figures, text)}:\n{text}"
    else:
        yield "A file of text cannot be mended, since balancing would keep no pair."
    if remedy["left"] or (
        remedy["sides_differ"] and (figures["predictable"]["after"] or 0) > _MUCH
    ):
        why = (
            "The two sides seem to come from different models, and differ in too many ways. Sample "
            "both from one model, and have them judged."
            if remedy["sides_differ"]
            else "To remove the rest would leave too few pairs."
        )
        stays = f" What stays: {remedy['left'][0]}" if remedy["left"] else ""
        yield f"No command can mend everything. {why}{stays}"


def _kept(figures: Figures, command: str) -> str:
    if "--pairing even" in command:
        return "a pair for each prompt"
    is_rough = figures["searched"] < figures["pairs"] or "--exclude-prompts" in command
    return f"{'about ' * is_rough}{figures['remedy']['pairs']:,} of the pairs"
