"""What a recipe would train on, and how small a difference it could show. Nothing is written."""

import math
from statistics import NormalDist
from typing import NamedTuple

from prefdata.commands.prepare import packed_pairs
from prefdata.documents.text import table_text
from prefdata.errors import require
from prefdata.formats.length_fit import FEWEST_REPLIES
from prefdata.recipes.commands import Command
from prefdata.recipes.fairness import require_like_controls
from prefdata.recipes.recipe import Recipe
from prefdata.recipes.workflow import Workflow
from prefdata.reports.settings import START, rivals_among

_DISAGREEING = 0.25  # The share of pairs on which two models are taken to differ.
_POWER = 0.8
_OF_TWO_SEEDS = " Two seeds say little of their own spread, so three give far narrower intervals."


class Prepared(NamedTuple):
    pairs: int
    tokens: int
    held_out: int
    too_long: int
    balanced: float  # About the share of its pairs that count once lengths are balanced.


class Costs:
    def __init__(self) -> None:
        self._known: dict[str, Prepared] = {}

    def of(self, prepare: Command) -> Prepared:
        key = repr(sorted((k, v) for k, v in prepare.values.items() if k != "out"))
        if key not in self._known:
            counts = packed_pairs(prepare.settings()).counts()
            steps = {each["step"]: each for each in counts}
            drops = (each["dropped"] for each in counts if each["split"] != "eval")
            too_long = sum(n for each in drops for why, n in each.items() if "too_long" in why)
            pairs, figures = steps["pack"]["out"], steps["pack"]["figures"]
            longer, shorter = (
                figures.get(f"chosen_{way}_uncut", 0) for way in ("longer", "shorter")
            )
            held_out = steps["split"]["set_aside"].get("eval", 0)
            balanced = 1 - abs(longer - shorter) / max(1, pairs)
            self._known[key] = Prepared(
                pairs, figures.get("tokens", 0), held_out, too_long, balanced
            )
        return self._known[key]

    def text(self, recipe: Recipe, workflow: Workflow) -> str:
        rows, runs, total = [("Model", "Pairs", "Over --max-length", "Runs", "Tokens a run")], 0, 0
        require_like_controls({m: self.of(workflow.prepare(m)).pairs for m in recipe.models})
        for model in recipe.models:
            data, fits = self.of(workflow.prepare(model)), list(workflow.fits(model).values())
            fit = fits[0].settings()
            steps = (fit.max_steps or math.inf) * fit.batch_size / max(1, data.pairs)
            tokens = round(data.tokens * min(steps, fit.epochs or (steps if fit.max_steps else 1)))
            rows.append(
                (model, f"{data.pairs:,}", f"{data.too_long:,}", str(len(fits)), f"{tokens:,}")
            )
            runs, total = runs + len(fits), total + len(fits) * tokens
        is_a_policy = fits[0].objective.head == "policy"
        shown = _resolution(self.of(workflow.prepare(START)), recipe, is_a_policy=is_a_policy)
        shown += _OF_TWO_SEEDS * (len(fits) == 2)
        cost = f"That is {runs} runs, which train on {total:,} tokens in all."
        return f"{cost}\n\n{table_text(rows)}\n\n{shown}"


def _resolution(shared: Prepared, recipe: Recipe, *, is_a_policy: bool) -> str:
    tested = min(shared.held_out, recipe.table("evalset").get("sample") or shared.held_out)
    require(
        2 * tested >= FEWEST_REPLIES
        or not recipe.has("reward")
        or "length_fit" in recipe.table("reward"),
        f"{tested} held-out pairs are too few to take length out of a reward model's scores, which "
        f"needs {FEWEST_REPLIES // 2}. Raise --size or --eval-fraction.",
    )
    treatments, quantile = max(1, len(rivals_among(recipe.models)) - 1), NormalDist().inv_cdf
    errors = quantile(1 - 0.025 / treatments) + quantile(_POWER)
    counting = tested * (1 if is_a_policy else shared.balanced)
    points = 100 * errors * math.sqrt(_DISAGREEING / max(1, counting))
    what = "a share, such as a win rate" if is_a_policy else "balanced accuracy"
    if points >= 50:
        return f"{tested:,} held-out pairs are too few to show a difference. Give it more data."
    return (
        f"{tested:,} held-out pairs can show a difference of about {max(1, points):.0f} points in "
        f"{what}. Seeds that disagree raise that."
    )
