"""Build evaluation sets that length cannot game."""

import argparse
import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prefdata.commands.judge import INTERRUPTED as INTERRUPTED
from prefdata.commands.judge import count_line, usage_text
from prefdata.commands.reading import ReadSettings
from prefdata.errors import require
from prefdata.llm.server import Server
from prefdata.settings import add_flags, flag, load, setting
from prefdata.terminal import printable

logger = logging.getLogger(__name__)

_KINDS = (
    "`all` (every set that needs no language model), or any of these, joined by commas: plain, "
    "stratified, empty-prompt, random-prompt, length, sweep, satisfied, prompts, instructions; "
    "with a language model, quality and multi-length"
)


@dataclass(frozen=True)
class EvalsetSettings(ReadSettings):
    out: str = setting("", "the file to write (required)", metavar="FILE.parquet")
    overwrite: bool = setting(False, "replace that file")
    seed: int = setting(0, "for every random choice")
    sample: int | None = setting(None, "use only this many source pairs")
    filter: tuple[str, ...] = setting((), "keep rows for which this holds", metavar="SQL")
    weighted: bool = setting(False, "`stratified` keeps every row, with a weight")
    reference: str | None = setting(
        None, "for `instructions`, a column of answers (default: output)", metavar="NAME"
    )
    wording: str | None = setting(None, "of the length instruction, with {N} and {direction}")
    dry_run: bool = setting(False, "count the rewriter's calls and tokens, and make none")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", metavar="KIND", help=_KINDS)
    add_flags(parser, EvalsetSettings, recipe=False)
    add_flags(parser, Server, recipe=False)


def run(arguments: argparse.Namespace) -> None:
    settings = load(EvalsetSettings, arguments, "evalset")
    require(settings.out or settings.dry_run, "Name the file to write with --out FILE.parquet.")
    uses_server = any(field.name in arguments for field in dataclasses.fields(Server))
    server = load(Server, arguments, "evalset") if uses_server else None

    from prefdata.commands.progress import progress_display
    from prefdata.evalsets.build import evalset
    from prefdata.transforms.instructions import WORDING

    settings = _as_prepared(settings, arguments)
    pairs = settings.read()
    for condition in settings.filter:
        pairs = pairs.filter(condition)
    sets = evalset(
        arguments.kind,
        pairs,
        seed=settings.seed,
        sample=settings.sample,
        weighted=settings.weighted,
        reference=settings.reference,
        wording=settings.wording or WORDING,
        server=server,
    )
    if settings.dry_run:
        print(usage_text(sets.dry_run(), dry_run=True))
        return
    with progress_display() as progress:
        account = sets.write(settings.out, overwrite=settings.overwrite, progress=progress)
    print(printable("\n".join([*_account(account), "", f"Wrote {settings.out}"])))


def _as_prepared(settings: EvalsetSettings, flags: argparse.Namespace) -> EvalsetSettings:
    """A model is tested in the terms that it was trained in, unless a flag says otherwise."""
    from prefdata.shards.format import FORMAT_NAME, MANIFEST
    from prefdata.shards.manifest import read_manifest
    from prefdata.storage import Location

    manifests = [
        read_manifest(folder)
        for folder in map(Location.of, settings.inputs)
        if folder.is_folder()
        and (folder / MANIFEST).is_file()
        and FORMAT_NAME.encode() in (folder / MANIFEST).read_bytes()
    ]
    used: dict[str, set[Any]] = {
        "word_counter": {manifest["word_counter"] for manifest in manifests},
        "wording": {s["wording"] for each in manifests for s in each["recipe"] if "wording" in s},
    }
    for name, values in used.items():
        if values and name not in flags:
            require(
                len(values) == 1,
                f"The data was prepared with {sorted(values)}. Choose one with {flag(name)}.",
            )
            (value,) = values
            logger.info("using %s %r, as the data was prepared", flag(name), value)
            settings = dataclasses.replace(settings, **{name: value})
    return settings


def _account(account: dict[str, Any]) -> Iterator[str]:
    if counts := account["counts"]:
        yield count_line("Rows in", counts[0]["in"])
        for step in counts:
            for section, sign in (("dropped", "-"), ("set_aside", "-"), ("added", "+")):
                for reason, count in step[section].items():
                    label = f"  {section.replace('_', ' ')} by {step['step']}: {reason}"
                    yield count_line(label, count, sign)
        yield count_line("Sources", counts[-1]["out"])
        yield ""
    for kind, each in account["sets"].items():
        yield count_line(f"Rows of {kind}", each["rows"])
        for reason, count in each["skipped"].items():
            yield count_line(f"  sources skipped: {reason}", count)
        for note, count in each["notes"].items():
            yield count_line(f"  {note.replace('_', ' ')}", count)
    if "usage" in account:
        yield from ("", usage_text(account["usage"]))
