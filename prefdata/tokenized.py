"""Pipelines of tokenized and of packed pairs."""

import dataclasses
import functools
from typing import Any, Literal

from prefdata.engine.commit import publish
from prefdata.engine.executors import Resources
from prefdata.engine.outputs import with_outputs
from prefdata.engine.plan import Plan, Step
from prefdata.errors import import_extra, require, require_choice
from prefdata.exports.export import converted
from prefdata.exports.frames import RESPONSE_COLUMNS, to_dataset
from prefdata.exports.origins import Origin
from prefdata.formats.shards import Shards, open_shards
from prefdata.lazy import Pipeline, Rows
from prefdata.steps.pack import fill_packs
from prefdata.steps.poet import cut_to_shorter
from prefdata.steps.screen import LaterSteps, screen_pairs
from prefdata.steps.settings import (
    PackSettings,
    PoetSettings,
)
from prefdata.support.arguments import checked, takes
from prefdata.support.storage import Location, StrPath
from prefdata.support.terminal import Progress


class TokenizedPairs(Rows):
    """Pairs as token ids."""

    _NOT_YET = {"write": "needs packs. Call pack() first"} | dict.fromkeys(
        (
            "clean",
            "dedup",
            "filter",
            "map",
            "split",
            "balance",
            "rcbt",
            "lift",
            "inspect",
            "score",
            "check_labels",
        ),
        "works on text. Call it before tokenize()",
    )

    def __init__(self, plan: Plan, limit: Step, *_heads: Step) -> None:
        super().__init__(plan)
        self._limit, self._heads = limit, _heads

    @checked
    def head(self, n: int = 5) -> "TokenizedPairs":
        """The first `n` pairs, as with `Pairs.head`."""
        options, step = self._head(n)
        plan = dataclasses.replace(self._plan, options=options)
        return TokenizedPairs(plan, self._limit, *self._heads, step)

    @checked
    def to_dataset(self) -> Any:
        """The rows as a `datasets.Dataset`, for `prefdata.exports.trl.DPOTrainer`.

        The responses are in `chosen_response_ids` and `rejected_response_ids`, since TRL's own
        trainers take `chosen_ids` for a whole sequence. For those trainers, use `to_trl`.
        """
        datasets = import_extra("datasets", "datasets")
        require(len(pairs := self.collect()), "No pair is left. Call dropped() to see why.")
        pairs = self._origin().with_preparation(pairs)
        return to_dataset(datasets, pairs.rename_columns(RESPONSE_COLUMNS))

    @checked
    def to_trl(
        self,
        trainer: Literal["reward", "dpo"],
        *,
        ignore_weights: bool = False,
        drop_inexact: bool = False,
    ) -> Any:
        """The `datasets.Dataset` with which TRL's `RewardTrainer` or `DPOTrainer` gets these ids.

        It is what `export` writes as trl-reward or trl-dpo, and the keywords are those of `export`.
        """
        require_choice("trainer", trainer, ("reward", "dpo"))
        datasets = import_extra("datasets", "datasets")
        choices = {"ignore_weights": ignore_weights, "drop_inexact": drop_inexact}
        return datasets.Dataset(converted(self._origin(), f"trl-{trainer}", **choices))

    @takes(PoetSettings)
    def poet(self, settings: PoetSettings) -> "TokenizedPairs":
        """Score both sides of each ordinary pair on as many tokens as the shorter has."""
        require(not self._heads, "Call poet() before head(), since it decides which pairs fit.")
        # See `upgrade.has_mixed_endings`.
        revision = int(settings.eos == "drop" and self._plan.is_augmented)
        step = Step("poet", cut_to_shorter, settings, revision=revision)
        return TokenizedPairs(self._once(step), self._limit)

    @takes(PackSettings)
    def pack(self, settings: PackSettings) -> "PackedPairs":
        """Fill packs with whole groups of pairs, in which shared tokens are stored once."""
        length = settings.length or max(4096, 2 * self._limit.settings.max_length)
        step = Step("pack", fill_packs, dataclasses.replace(settings, length=length))
        return PackedPairs(_screened(self._plan.then(self._limit, *self._heads, step)))

    def _origin(self) -> Origin:
        return Origin.of_pipeline(self._plan, functools.cache(self.collect), self.counts)

    def _whole_plan(self) -> Plan:
        return _screened(self._plan.then(self._limit, *self._heads))


def _screened(plan: Plan) -> Plan:
    """With a trial of the steps from `tokenize` on before any that counts the training pairs."""
    own = {step.name: step for step in plan.steps}
    poet, pack = (own[name].settings if name in own else None for name in ("poet", "pack"))
    limit = own["limit_length"].settings
    pack = pack if pack and pack.length < 2 * limit.max_length else None
    later = LaterSteps(own["tokenize"].settings, poet, limit, pack)
    screen = Step("screen", screen_pairs, later, own["tokenize"].context, is_costly=True)

    def with_screen(plan: Plan) -> Plan:
        names = [step.name for step in plan.steps]
        counting = (
            place
            for place, name in enumerate(names)
            if name == "balance" or (name == "sample" and "split" in names[:place])
        )
        if (at := next(counting, None)) is None:
            return dataclasses.replace(plan, parts=tuple(map(with_screen, plan.parts)))
        return dataclasses.replace(plan, steps=(*plan.steps[:at], screen, *plan.steps[at:]))

    return with_screen(plan)


class PackedPairs(Pipeline):
    """Pairs in packs, ready to be written."""

    @checked
    def write(
        self,
        out: StrPath,
        *,
        overwrite: bool = False,
        workers: int | None = 1,
        executor: Literal["local", "ray"] = "local",
        scratch: StrPath | None = None,
        progress: Progress | None = None,
    ) -> Shards:
        """Write the shards to a folder or an `s3://` prefix. An interrupted job is resumed.

        `workers=None` uses every core. `progress` gets a phase, its tasks done and its total.
        """
        resources = Resources(workers, executor, scratch, progress)
        publish(with_outputs(self._plan), Location.of(out), resources, overwrite=overwrite)
        return open_shards(out)
