"""A language model as a scorer: a reply's score is the share of its matches that it wins."""

from collections import defaultdict
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa

from prefdata.engine.collect import run_to_tables
from prefdata.engine.plan import Plan, Step
from prefdata.errors import require
from prefdata.formats.packs import SIDES
from prefdata.llm.client import Client
from prefdata.llm.comparing import POINTS, compared
from prefdata.llm.prompting import Unusable, transcript
from prefdata.llm.server import Server
from prefdata.support.spans import Floats, Mask
from prefdata.support.storage import digest
from prefdata.support.tally import Tally
from prefdata.support.terminal import Progress
from prefdata.table.reasoning import divided
from prefdata.table.schema import PAIR_KEY, are_candidates

Place = tuple[int, int]  # A side, and a row.


class Judge:
    def __init__(self, server: Server, seed: int = 0, *, dry_run: bool = False) -> None:
        self.server, self.seed, self._dry_run = server, seed, dry_run
        self.client = Client(server, seed, dry_run=True)  # Which checks the prompts at once.
        self._is_ready = dry_run

    def describe(self) -> dict[str, str]:
        server = self.server
        asking = [server.base_url, server.max_tokens, server.attempts, server.extra_fields()]
        return {"model": server.model, "sha256": digest([*asking, self.client.prompts, self.seed])}

    def scores(self, table: pa.Table, wanted: Mask, tally: Tally, progress: Progress) -> Floats:
        """`wanted` and the result are [sides, rows]. A candidate meets each other one."""
        if not self._is_ready:
            self.client, self._is_ready = Client(self.server, self.seed), True
        self.client.progress = progress
        prompts = table["prompt"].to_pylist()
        replies = [list(map(_as_seen, table[side].to_pylist())) for side in SIDES]

        def points(match: tuple[Place, Place]) -> float:
            first, second = (replies[side][row] for side, row in match)
            verdicts = compared(self.client, transcript(prompts[match[0][1]]), first, second)
            return sum(POINTS[each] for each in verdicts) / 2

        matches, (won, played) = _matches(table, wanted), np.zeros((2, *wanted.shape))
        try:
            outcomes = self.client.map(points, matches, "Judging")
        except BaseException:
            self._is_ready = self._dry_run  # That client has stopped for good.
            raise
        for (first, second), outcome in zip(matches, outcomes, strict=True):
            if isinstance(outcome, Unusable):
                tally.count("skipped", outcome.reason)
                continue
            for place, own in ((first, outcome), (second, 1 - outcome)):
                won[place] += own
                played[place] += 1
        return np.where(played > 0, won / played.clip(1), np.nan)


def planned_usage(plan: Plan) -> dict[str, int]:
    """What the plan's judges would spend. Each verdict that is not cached is taken for a tie."""
    judges: list[Judge] = []

    def dry(step: Step) -> Step:
        if not isinstance(judge := step.context.get("scorer"), Judge):
            return step
        judges.append(Judge(judge.server, judge.seed, dry_run=True))
        return replace(step, context={**step.context, "scorer": judges[-1]})

    def up_to_the_last_measure(plan: Plan, *, is_cut: bool) -> Plan:
        steps, parts = list(map(dry, plan.steps)), plan.parts
        end = max((n + 1 for n, step in enumerate(steps) if step.measure), default=0)
        parts = tuple(up_to_the_last_measure(part, is_cut=False) for part in parts)
        return replace(plan, steps=tuple(steps[:end] if is_cut else steps), parts=parts)

    plan = up_to_the_last_measure(plan, is_cut=True)
    require(judges, "These pairs are not scored by a Server, and so make no calls.")
    with run_to_tables(plan):
        usages = [judge.client.usage() for judge in judges]
    return {name: sum(each[name] for each in usages) for name in usages[0]}


def _matches(table: pa.Table, wanted: Mask) -> list[tuple[Place, Place]]:
    groups: dict[Any, list[Place]] = defaultdict(list)
    keys, is_lone = table[PAIR_KEY].to_pylist(), are_candidates(table)
    for side, row in np.argwhere(wanted).tolist():
        groups[keys[row] if is_lone[row] else row].append((side, row))
    return [match for places in groups.values() for match in combinations(places, 2)]


def _as_seen(messages: list[dict[str, Any]]) -> str:
    """Without its reasoning, as a user would see it."""
    seen = [each | {"content": divided(each["content"])[1]} for each in messages]
    return transcript(seen) if len(seen) > 1 or seen[0].get("tool_calls") else seen[0]["content"]
