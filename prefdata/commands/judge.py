"""`prefdata judge`."""

from dataclasses import dataclass

from prefdata.commands.reading import ReadFlags
from prefdata.documents.blocks import count_line
from prefdata.documents.text import table_text
from prefdata.errors import require
from prefdata.llm.server import Server
from prefdata.support.settings import changed_keys, included, setting
from prefdata.support.terminal import printable, progress_display

INTERRUPTED = "Interrupted. Any replies are cached: the same command does not pay for them again."


@dataclass(frozen=True)
class Settings:
    """Have a language model judge a policy's replies, or score pairs or candidates.

    prefdata judge after.jsonl --baseline before.jsonl --base-url URL --model M --out wins.jsonl
    prefdata judge after.jsonl --criterion safety --base-url URL --model M --dry-run
    prefdata judge pairs.jsonl --add judge --base-url URL --model M --out scored.jsonl
    """

    COMMON = (
        "baseline",
        "criterion",
        "add",
        "out",
        "overwrite",
        "dry_run",
        "base_url",
        "model",
        "api_key_env",
        "max_calls",
    )

    generations: str = setting(
        "", "generations, pairs or candidates", metavar="INPUT", positional=True
    )
    baseline: str | None = setting(None, "generations to compare them with", metavar="FILE")
    criterion: str | None = setting(
        None, "pass or fail each instead: `safety`, or one in --prompts", metavar="NAME"
    )
    add: str | None = setting(
        None, "write pairs or candidates back, with their scores under this name", metavar="NAME"
    )
    out: str | None = setting(None, "the verdicts: .parquet or .jsonl (required)", metavar="FILE")
    overwrite: bool = setting(False, "replace that file")
    seed: int = setting(0, "sent with each request")
    dry_run: bool = setting(False, "count the calls and tokens, and make none")
    server: Server | None = included()
    reading: ReadFlags = included(group="reading, with --add")


def run(settings: Settings) -> None:
    require(settings.generations, "Name a file of generations to judge.")
    server = settings.server or Server()  # Which says what is missing.
    if settings.add:
        _add_scores(settings, server, settings.add)
        return
    require(not changed_keys(settings.reading), "The flags for reading need --add NAME.")

    from prefdata.evalsets.judging import judge

    with progress_display() as progress:
        account = judge(
            settings.generations,
            settings.out,
            server,
            baseline=settings.baseline,
            criterion=settings.criterion,
            seed=settings.seed,
            overwrite=settings.overwrite,
            dry_run=settings.dry_run,
            progress=None if settings.dry_run else progress,
        )
    lines = [
        count_line("Verdicts" + (" to expect" if settings.dry_run else ""), account["verdicts"]),
        *(count_line(f"  skipped: {why}", count) for why, count in account["skipped"].items()),
        ("", ""),
        *usage_lines(account["usage"], dry_run=settings.dry_run),
    ]
    print(table_text(lines))
    if not settings.dry_run:
        print(printable(f"\nWrote {settings.out}"))


def _add_scores(settings: Settings, server: Server, name: str) -> None:
    require(
        not (settings.baseline or settings.criterion),
        "--add compares an input's own replies. Leave out --baseline and --criterion.",
    )
    require(settings.out or settings.dry_run, "Name the file to write with --out.")

    from prefdata.commands.adding import scored_as_given, write_scored
    from prefdata.scorers.judge import Judge

    judge = Judge(server, settings.seed)
    pairs = scored_as_given(settings.reading.pairs_in(settings.generations), judge, name)
    if settings.dry_run:
        print(table_text(usage_lines(pairs.dry_run(), dry_run=True)))
        return
    print(
        write_scored(pairs, str(settings.out), settings.overwrite, [server.prompts, server.cache])
    )
    print(table_text(usage_lines(judge.client.usage())))


def usage_lines(usage: dict[str, int], *, dry_run: bool = False) -> list[tuple[str, str]]:
    about = ", estimated" if dry_run else ""
    labels = {
        "calls": "Calls to make, if every reply is usable" if dry_run else "Calls made",
        "input_tokens": f"  tokens in{about}",
        "output_tokens": f"  tokens out{about}",
        "cached": "Replies from the cache",
    }
    return [count_line(label, usage[name]) for name, label in labels.items()]
