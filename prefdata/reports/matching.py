"""Keep the rows on which models can be compared, and note what that leaves out."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from prefdata.errors import require
from prefdata.formats.results import GENERATED, Kind
from prefdata.formats.sets import ORIGINAL_SETS, STYLES

PAIR = ["id", *STYLES]  # Names a source pair, in whichever set.
_NOTHING_SHARED = (
    "The models' {} have no {} in common. Use one evaluation set for all. If a column `model` "
    "does not name the models under test, rename it."
)
_ENTRY = ["model", "context", "set"]


class LineUp:
    """Shown all the rows of a kind, it then takes them in parts that keep each pair's together."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self.entries: dict[tuple[str, str, str], None] = {}  # Of `_ENTRY`, in the order given.
        self._kept, self._lost, self._pairs = Counter[Any](), Counter[Any](), Counter[bool]()
        self._origins = set[tuple[str, str, str]]()

    def identified(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The rows with `context`, and with the `model`, `set` and `key` that they line up on."""
        rows = rows.with_columns(**_identities(self._kind))
        self.entries |= dict.fromkeys(rows.select(_ENTRY).unique(maintain_order=True).rows())
        return rows

    def lined_up(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Of each set, the rows that all of its models have, so that their figures compare."""
        if rows["prompt_id"].has_nulls():  # A row is in one resample, whoever wrote its file.
            known = (pl.col(name).min().over("key") for name in ("prompt_id", "id"))
            rows = rows.with_columns(prompt_id=pl.coalesce(*known, "key"))
        keys = rows.select("model", "context", "key")
        for (model, _), own in keys.partition_by("model", "context", as_dict=True).items():
            require(
                own["key"].n_unique() == len(own),
                f"There are two sets of {self._kind} for the same rows of {model!r}. Leave one "
                "out, or name each file's model, as in NAME=FILE.",
            )
        if len({entry[:2] for entry in self.entries}) > 1:
            rows = self._shared(rows)
        return self._with_common_pairs(rows) if self._kind == "scores" else rows

    def notes(self) -> Iterator[str]:
        """Once every part is lined up."""
        why = "another model has no result for their rows"
        for context, name in dict.fromkeys(entry[1:] for entry in self.entries):
            what = f"{self._kind} of the set {name}" if name else self._kind
            if lost := self._lost[context, name]:
                require(self._kept[context, name], _NOTHING_SHARED.format(what, "row"))
                yield f"{lost:,} {what} are left out, as {why}."
        if lost := self._pairs[False]:
            require(self._pairs[True], _NOTHING_SHARED.format("scores", "pair"))
            yield (
                f"{lost:,} of {self._pairs.total():,} pairs are left out of the figures that merge "
                "`plain` and `stratified`, as a model has no score for them."
            )
        # Benchmarks share the names of sets, so only their files tell them apart.
        origins = itertools.groupby(sorted(self._origins), lambda origin: origin[:2])
        pooled = {(name, *(file for *_, file in own)) for (_, name), own in origins}
        yield from (
            f"The figures of `{name}` pool the rows of {' and '.join(files)}. If these are "
            "different benchmarks, score and report each by itself."
            for name, *files in sorted(pooled)
            if len(files) > 1
        )

    def _shared(self, rows: pl.DataFrame) -> pl.DataFrame:
        group = _ENTRY[1:]
        entries = pl.DataFrame(list(self.entries), dict.fromkeys(_ENTRY, pl.String), orient="row")
        models = entries.group_by(group).agg(models=pl.len())
        marked = rows.select(*group, has=pl.len().over(*group, "key"))
        marked = marked.join(models, group, how="left", nulls_equal=True, maintain_order="left")
        marked = marked.select(*group, is_shared=pl.col("has") == pl.col("models"))
        for context, name, is_shared, count in marked.group_by(pl.all()).len().rows():
            (self._kept if is_shared else self._lost)[context, name] += count
        return rows.filter(marked["is_shared"])

    def _with_common_pairs(self, scores: pl.DataFrame) -> pl.DataFrame:
        """Balanced figures merge the original sets, so models must line up on their union too."""
        of_pairs = scores.select("model", "set", "evalset").filter(pl.col("set") != GENERATED)
        self._origins.update(of_pairs.unique().rows())
        is_original = pl.col("set").is_in(ORIGINAL_SETS)
        entries = [entry for entry in self.entries if entry[2] in ORIGINAL_SETS]
        models, sets = (len({entry[place] for entry in entries}) for place in (0, 2))
        if models < 2 or sets < 2:
            return scores.with_columns(is_common=is_original)
        originals = scores.select("model", "set", *PAIR).filter(is_original)
        pairs = originals.unique(["model", *PAIR]).group_by(PAIR).agg(is_common=pl.len() == models)
        self._pairs.update(dict(pairs["is_common"].value_counts().rows()))
        scores = scores.join(pairs, PAIR, how="left", nulls_equal=True, maintain_order="left")
        return scores.with_columns(is_common=is_original & pl.col("is_common"))


def _identities(kind: Kind) -> Mapping[str, pl.Expr]:
    if kind == "generations":
        return {"context": pl.lit(""), "set": _prompt_set()}
    if kind == "verdicts":
        task = pl.when(pl.col("preference").is_not_null())
        against = task.then("against " + pl.col("baseline").fill_null("the baseline"))
        task_name = against.otherwise(pl.col("criterion").fill_null("pass or fail"))
        context = task_name + (", judged by " + pl.col("judge")).fill_null("")
        return {"context": context, "set": _prompt_set()}
    # Where a reward model scored policies' replies, those policies are what is compared.
    replies = pl.when(pl.col("set") == GENERATED)
    return {
        "context": replies.then("scored by " + pl.col("model")).otherwise(pl.lit("")),
        "model": replies.then("variant").otherwise("model"),
        "key": replies.then("id").otherwise("key"),
    }


def _prompt_set() -> pl.Expr:
    is_plain = pl.col("direction").is_null()
    return pl.when(is_plain).then(pl.lit("prompts")).otherwise(pl.lit("instructions"))
