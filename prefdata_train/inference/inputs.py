"""The rows that a command works on, and the account of those that it had to skip."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from prefdata.errors import require, suggestion
from prefdata.formats.sets import REASONING, TEXTS, EvalSetFile
from prefdata.tokens.template import ARGUMENTS

Row = dict[str, Any]

logger = logging.getLogger(__name__)
_ROWS_AT_ONCE = 1024
_STALE = (
    "%s has reasoning, and an earlier release counted its words without regard to that. Make it "
    "again with `prefdata evalset`, or the report can miss a length bias"
)
_REMEDIES = {
    "too_long": "they are longer than the model reads, or than --max-length; score has --truncate",
    "control_token_in_text": "--allow-control-tokens keeps them",
    "rendered_already": "--chat-template none takes their text as it is",
    "template_refused": "--chat-template sets another template",
}


class Outcome(NamedTuple):
    rows: pa.Table
    account: dict[str, Any]  # What the command prints.


class SetRows:
    """The rows of the wanted sets in some files, each key once."""

    def __init__(
        self, files: Sequence[EvalSetFile], asked: Sequence[str], suits: Callable[[str], bool]
    ):
        self._files = files
        sets: dict[str, str] = {}
        for file in self._files:
            facts = file.facts()
            sets.update(zip(facts["key"].to_pylist(), facts["set"].to_pylist(), strict=True))
        counts = Counter(sets.values())
        usable = [name for name in counts if suits(name)]
        require(
            usable or not files,
            f"This command has no use for the sets {', '.join(counts)}. `generate` answers "
            "`prompts` and `instructions`, and `score` scores the others.",
        )
        for name in asked:
            require(name in usable, f"There is no set {name!r} to use. {suggestion(name, usable)}")
        self._wanted = set(asked or usable)
        self.count = sum(counts[name] for name in self._wanted)

    def __iter__(self) -> Iterator[Row]:
        seen = set()
        for file in self._files:
            may_be_stale = REASONING[0] not in file.fact_columns
            for table in file.tables(
                _ROWS_AT_ONCE, [*file.fact_columns, *TEXTS, "tools", ARGUMENTS]
            ):
                for row in table.to_pylist():
                    if may_be_stale and any(map(_reasons, row["chosen"])):
                        logger.warning(_STALE, file.name)
                        may_be_stale = False
                    if row["set"] in self._wanted and row["key"] not in seen:
                        seen.add(row["key"])
                        yield row | {"evalset": file.name}


def _reasons(message: Row) -> bool:
    return bool(message.get("reasoning_content")) or "</think>" in message["content"]


def account_for(skipped: Counter[str], total: int) -> dict[str, Any]:
    """Warn of each reason for skipping, and fail if nothing else is left."""
    for reason, count in sorted(skipped.items()):
        remedy = f": {_REMEDIES[reason]}" if reason in _REMEDIES else ""
        logger.warning("skipped %d of %d rows as %s%s", count, total, reason, remedy)
    require(skipped.total() < total, f"Every row was skipped: {dict(skipped)}. Nothing is written.")
    return {"rows": total, "skipped": dict(sorted(skipped.items()))}
