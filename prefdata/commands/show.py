"""`prefdata show`."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from prefdata.errors import require
from prefdata.support.settings import setting


@dataclass(frozen=True)
class Settings:
    """Print pairs from shards, marking what is scored, cut and added."""

    shards: str | None = setting(None, "a prepared folder", metavar="DIR", positional=True)
    split: Literal["train", "eval", "sft"] = setting("train", "which pairs")
    kind: Literal["original", "rc_chosen", "rc_rejected", "rc_both", "lift", "sft"] | None = (
        setting(None, "only pairs of this kind")
    )
    id: str = setting("", "only pairs whose id starts so", metavar="PREFIX")
    skip: int = setting(0, "pairs to pass over")
    count: int = setting(3, "pairs to print")


def run(settings: Settings) -> None:
    require(settings.shards, "Name the --out folder of `prefdata prepare`.")

    from prefdata.audit.show import show

    show(**dataclasses.asdict(settings))
