"""Have a language model compare a policy's replies with a baseline's, or pass or fail them."""

import argparse
from dataclasses import dataclass

from prefdata.errors import require
from prefdata.llm.server import Server
from prefdata.settings import add_flags, load, setting
from prefdata.terminal import printable

INTERRUPTED = "Interrupted. Any replies are cached: the same command does not pay for them again."


@dataclass(frozen=True)
class JudgeSettings:
    generations: str = setting("", "the replies to judge", metavar="GENERATIONS", positional=True)
    baseline: str | None = setting(None, "generations to compare them with", metavar="FILE")
    criterion: str | None = setting(
        None, "pass or fail each instead: `safety`, or one in --prompts", metavar="NAME"
    )
    out: str | None = setting(None, "the verdicts: .parquet or .jsonl (required)", metavar="FILE")
    overwrite: bool = setting(False, "replace that file")
    seed: int = setting(0, "sent with each request")
    dry_run: bool = setting(False, "count the calls and tokens, and make none")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, JudgeSettings, recipe=False)
    add_flags(parser, Server, recipe=False)


def run(arguments: argparse.Namespace) -> None:
    settings = load(JudgeSettings, arguments, "judge")
    require(settings.generations, "Name a file of generations to judge.")
    server = load(Server, arguments, "judge")

    from prefdata.commands.progress import progress_display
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
        count_line("Verdicts" + " to expect" * settings.dry_run, account["verdicts"]),
        *(count_line(f"  skipped: {why}", count) for why, count in account["skipped"].items()),
        "",
        usage_text(account["usage"], dry_run=settings.dry_run),
        *([] if settings.dry_run else ["", f"Wrote {settings.out}"]),
    ]
    print(printable("\n".join(lines)))


def count_line(label: str, count: int, sign: str = "") -> str:
    return f"{label:<56}{sign + f'{count:,}':>12}"


def usage_text(usage: dict[str, int], *, dry_run: bool = False) -> str:
    about = ", estimated" * dry_run
    labels = {
        "calls": "Calls to make, if every reply is usable" if dry_run else "Calls made",
        "input_tokens": f"  tokens in{about}",
        "output_tokens": f"  tokens out{about}",
        "cached": "Replies from the cache",
    }
    return "\n".join(count_line(label, usage[name]) for name, label in labels.items())
