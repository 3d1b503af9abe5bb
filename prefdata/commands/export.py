"""`prefdata export`."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from prefdata.documents.blocks import count_line
from prefdata.documents.text import table_text
from prefdata.errors import require
from prefdata.exports.targets import TARGETS
from prefdata.support.settings import setting
from prefdata.support.terminal import printable


@dataclass(frozen=True)
class Settings:
    """Write prepared pairs for TRL or LLaMA-Factory, or as flat Parquet or JSONL.

    prefdata export shards --format trl-reward --out train.parquet
    prefdata export shards --format llamafactory-dpo --out tokenized
    """

    shards: str | None = setting(None, "a prepared folder", metavar="DIR", positional=True)
    format: str | None = setting(None, "(required)", choices=TARGETS)
    out: str | None = setting(None, "a file; a folder for LLaMA-Factory (required)", metavar="PATH")
    split: Literal["train", "eval", "sft"] = setting("train", "which pairs")
    rc_scoring: Literal["joint", "response"] = setting(
        "joint", "whether DPO scores the prompts of Rc-BT's pairs too"
    )
    ignore_weights: bool = setting(False, "count every pair alike where a format has no weights")
    drop_inexact: bool = setting(
        False, "for trl-dpo: drop pairs whose text gives other ids, even over 5 in 100"
    )
    overwrite: bool = setting(False, "replace an earlier export")


def run(settings: Settings) -> None:
    require(
        settings.shards and settings.format and settings.out,
        "Name a prepared folder, and pass both --format F and --out PATH.",
    )

    from prefdata.exports.export import export

    counts = export(**dataclasses.asdict(settings))
    lines = {
        "Pairs written": counts["pairs"],
        **{f"  {kind}": count for kind, count in counts["kinds"].items()},
        "Validation pairs written": counts.get("validation_pairs", 0),
        **{f"Dropped: {reason}": count for reason, count in counts["dropped"].items()},
        "Weights ignored": counts["weights_ignored"],
        "Tokens in the longest side": counts["longest"],
    }
    print(table_text(count_line(label, count) for label, count in lines.items() if count))
    print(printable(f"Wrote {settings.out}"))
