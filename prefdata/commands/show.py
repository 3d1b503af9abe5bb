"""`prefdata show`."""

from dataclasses import dataclass
from typing import Literal

from prefdata.commands.reading import ReadFlags
from prefdata.errors import require
from prefdata.support.settings import changed_keys, flag, included, setting


@dataclass(frozen=True)
class Settings:
    """Print pairs as they are read; or from shards, marking what is scored, cut and added.

    prefdata show pairs.jsonl
    prefdata show shards --count 1
    """

    COMMON = ("split", "kind", "id", "skip", "count", "column")

    shards: str | None = setting(
        None, "a prepared folder, or any input", metavar="INPUT", positional=True
    )
    split: str | None = setting(
        None, "of shards: train, eval or sft. Or of a data set (default: train)", metavar="NAME"
    )
    kind: Literal["original", "rc_chosen", "rc_rejected", "rc_both", "lift", "sft"] | None = (
        setting(None, "only pairs of this kind")
    )
    id: str = setting("", "only pairs whose id starts so", metavar="PREFIX")
    skip: int = setting(0, "pairs to pass over")
    count: int = setting(3, "pairs to print")
    reading: ReadFlags = included(group="reading")


def run(settings: Settings) -> None:
    require(settings.shards, "Name an input, or the --out folder of `prefdata prepare`.")
    from prefdata.audit.show import holds_shards, show

    source, split = str(settings.shards), settings.split or "train"
    picks = {key: getattr(settings, key) for key in ("kind", "id", "skip", "count")}
    if not holds_shards(source):
        show(settings.reading.pairs_in(source), **picks)
        return
    for key in set(changed_keys(settings.reading)) - {"split"}:
        require(False, f"{source} holds shards, which {flag(key)} does not apply to. Leave it out.")
    show(source, split=split, **picks)
