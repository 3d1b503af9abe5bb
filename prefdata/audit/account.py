"""The account that ends `prepare`: every row from input to shard."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from prefdata.documents.blocks import count_line
from prefdata.documents.text import table_text
from prefdata.formats.manifest import Manifest
from prefdata.formats.packs import KINDS
from prefdata.reading.first_pair import reading_lines
from prefdata.reasons import REASONS, gloss
from prefdata.steps.sample import OF_SOURCE
from prefdata.support.terminal import one_line, printable

_OTHER_SPLITS = {"eval": "Held-out pairs", "sft": "Fine-tuning examples"}
_OF_SOURCES = {"mix": "mixed", "sample": "sampled", "count_sources": "out"}

Line = tuple[str, ...]


def account_text(manifest: Manifest, out: str) -> str:
    counts = manifest["counts"]
    main = [step for step in counts if step["split"] in ("all", "train")]
    lines, train = _from_rows_to_pairs(main), manifest["splits"]["train"]
    lines.append(count_line("Training pairs out", train["pairs"]))
    lines += [count_line(f"  {kind}", count) for kind, count in train["kinds"].items()]
    for split, title in _OTHER_SPLITS.items():
        if steps := [step for step in counts if step["split"] == split and step["in"]]:
            lines += [("", ""), count_line(title, steps[0]["in"])]
            lines += [line for step in steps for line in movements(step)]
            lines.append(count_line("  of those, tokenized for `fit`", steps[-1]["out"]))
    tables = _tables(
        lines, _by_source(main), length_bias(main), [*_tokens(manifest), *_notes(main)]
    )
    return printable(
        "\n\n".join(
            [
                "\n".join(reading_lines(manifest["inputs"])),
                *tables,
                *_form_of_rcbt(manifest),
                f"Wrote {out}",
            ]
        )
    )


def _form_of_rcbt(manifest: Manifest) -> Iterator[str]:
    for step in (step for step in manifest["recipe"] if step["step"] == "rcbt"):
        arms = "crossed arms" if step["arms"] == "crossed" else "the paper's arms"
        fourth = "the fourth pair, rc_both" if step["both"] else "no fourth pair"
        is_published = step["arms"] == "published" and not step["both"]
        yield f"Rc-BT was made with {arms} and {fourth}" + (
            ", as published."
            if is_published
            else ". --rcbt-arms published gives the paper's pairs."
        )


def counts_text(counts: list[dict[str, Any]], out: str) -> str:
    """For a file of text pairs."""
    unit = "Replies" if "left_unpaired" in counts[0]["figures"] else "Pairs"
    lines = [*_from_rows_to_pairs(counts, unit), count_line(f"{unit} out", counts[-1]["out"])]
    bias = length_bias(counts) if unit == "Pairs" else ()
    tables = _tables([*lines, *_notes(counts)], _by_source(counts), bias)
    return printable("\n\n".join([*tables, f"Wrote {out}\n"]))


def _tables(*blocks: Iterable[Sequence[str]]) -> Iterator[str]:
    for rows in map(list, blocks):
        has_glosses = any(row[0].startswith(("Rows in", "Also,")) for row in rows)
        yield from [table_text(rows, left=(0, 2) if has_glosses else (0,))] if rows else ()


def _from_rows_to_pairs(steps: list[dict[str, Any]], unit: str = "Pairs") -> list[Line]:
    lines = [count_line("Rows in", steps[0]["in"]), *movements(steps[0])]
    lines.append(count_line(f"{unit} read", steps[0]["out"]))
    return lines + [line for step in steps[1:] for line in movements(step)]


def movements(step: dict[str, Any]) -> Iterator[Line]:
    of = f" ({one_line(step['source'], 40)})" if "source" in step else ""
    for section, sign in (("dropped", "-"), ("set_aside", "-"), ("added", "+")):
        yield from _lines(step, section, sign, of)


def _lines(step: dict[str, Any], section: str, sign: str = "", of: str = "") -> Iterator[Line]:
    """Each count goes by the name that `dropped/` and the manifest have, and says what it means."""
    for name, count in step[section].items():
        label = f"  {section.replace('_', ' ')} by {step['step']}: {name}{of}"
        yield *count_line(label, count, sign), gloss(name)


def _by_source(steps: list[dict[str, Any]]) -> Iterator[tuple[str, ...]]:
    """Later steps can drop more of one source than of another."""
    columns: dict[str, Counter[str]] = {}
    for step in steps:
        if title := _OF_SOURCES.get(step["step"]):
            for name, count in step["figures"].items():
                if name.startswith(OF_SOURCE):
                    columns.setdefault(title, Counter())[name.removeprefix(OF_SOURCE)] += count
    if columns:
        yield "Pairs by source", *columns
    for source in dict.fromkeys(source for counts in columns.values() for source in counts):
        cells = (f"{own[source]:,} ({own[source] / own.total():.1%})" for own in columns.values())
        yield f"  {one_line(source, 40)}", *cells


def length_bias(steps: list[dict[str, Any]]) -> Iterator[tuple[str, ...]]:
    read, pack = steps[0], steps[-1]
    rows = [("  as read, in words", read, "", read["out"])]
    for check in (step for step in steps if step["step"] == "check_labels"):
        rows.append(("  before the label check, in words", check, "_before", check["in"]))
        rows.append(("  after it", check, "_after", check["out"]))
    if pack["step"] == "pack":
        ordinary = pack["figures"].get("original", 0)
        rows.append(("  ordinary training pairs, in tokens", pack, "_uncut", ordinary))
        rows.append(("  all training pairs, in scored tokens", pack, "_scored", pack["out"]))
    if pack["step"] == "count_lengths":
        rows.append(("  as written, in words", pack, "", pack["out"]))
    is_weighted = any("weight" in step["changed"] for step in steps)
    yield (
        "The chosen side is" + (", not counting weights" if is_weighted else ""),
        "longer",
        "equal",
        "shorter",
    )
    for label, step, suffix, total in rows:
        if total:
            longer, shorter = (
                step["figures"].get(f"chosen_{w}{suffix}", 0) for w in ("longer", "shorter")
            )
            shares = (count / total for count in (longer, total - longer - shorter, shorter))
            yield label, *(f"{share:.1%}" for share in shares)


def _tokens(manifest: Manifest) -> Iterator[Line]:
    train, length = manifest["splits"]["train"], manifest["pack_length"]
    yield count_line("Training tokens", train["tokens"])
    yield (
        "  saved by storing each shared prompt once",
        f"{1 - train['tokens'] / train['flat_tokens']:.1%}",
    )
    yield count_line(f"Packs of up to {length:,} tokens", train["packs"])
    yield "  how full they are", f"{train['tokens'] / (train['packs'] * length):.1%}"


def _notes(steps: list[dict[str, Any]]) -> Iterator[Line]:
    notes = []
    for step in steps:
        notes += [*_lines(step, "changed"), *_lines(step, "skipped")]
        notes += [
            count_line(f"  {REASONS[name].of} that {gloss(name)}", count)
            for name, count in step["figures"].items()
            if name in REASONS and name not in KINDS
        ]
    if notes:
        yield from (("", ""), ("Also, on the way to training", ""), *notes)
