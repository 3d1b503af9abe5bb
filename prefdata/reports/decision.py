"""Which model wins: the first, which is the baseline, or one of the treatments after it."""

import math
from collections.abc import Iterator
from typing import Any

from prefdata.errors import require
from prefdata.reports.catalogue import METRICS, ReportJson
from prefdata.reports.comparing import Measured
from prefdata.reports.criteria import QUALITY, WORDS, Criterion, criteria_for
from prefdata.reports.settings import CONTROL, START, DecisionSettings, rivals_among
from prefdata.reports.verdict import RATES
from prefdata.stats.resampling import Estimate
from prefdata.table.measures import measure_of

_TAIL = 0.025
_STRONG_LEAN = 0.1  # From a half, in both rates of picking the longer. It counts even if unsure.
_NO_COST = 0.01  # In accuracy.
_MUCH_SHORTER = 0.75  # Of the starting model's length.
_NO_QUALITY = (
    "Quality was not measured, only length and endings, so a model that learned nothing would do "
    "well. Name a judge or a reward model to measure it."
)
_ONE_SEED = (
    "With one seed, the intervals cover only the choice of test prompts. Another may differ."
)


def decision_on(report: ReportJson, measured: Measured, settings: DecisionSettings) -> ReportJson:
    contest = _Contest(report, measured, settings.decide_by)
    baseline, treatments = contest.baseline, contest.treatments
    objections = {model: contest.objection_to(model) for model in treatments}
    ahead = [model for model in treatments if contest.beats(model, baseline, contest.tail)]
    sound = sorted((m for m in ahead if not objections[m]), key=contest.merits, reverse=True)
    winner = sound[0] if sound else None
    if all(contest.beats(baseline, model, contest.tail) for model in treatments):
        winner = baseline

    reasons = [contest.account_of(model, objections[model]) for model in treatments]
    reasons += (
        f"{winner} is not clearly better than {model}, so either will do."
        for model in sound[1:]
        if not contest.beats(sound[0], model, _TAIL)
    )
    chosen, headline = winner or baseline, f"{winner} wins"
    if winner is None:
        headline = "No treatment wins" if ahead else "No difference is clear"
        if safer := contest.safer_than_the_baseline():
            chosen = safer
            reasons.append(f"{baseline} is biased by length. {safer} is not, at no clear cost.")
    reasons += contest.cautions()
    commands = (each.partition("=") for each in settings.full_run)
    return {
        "winner": winner,
        "decision": {
            "headline": headline,
            "reasons": reasons,
            "judged_on": [each.figure for each in contest.criteria],
            "chosen": chosen,
            "commands": [command for name, _, command in commands if name == chosen],
        },
    }


class _Contest:
    def __init__(self, report: ReportJson, measured: Measured, of_scorers: str) -> None:
        self._report, self._models = report, [name for name in report["seeds"] if name != START]
        rivals = rivals_among(self._models)
        require(len(rivals) > 1, "There is nothing to decide between. Name two models or more.")
        self.baseline, *self.treatments = rivals
        self._estimates: dict[str, dict[str, Estimate]] = {}
        contexts: dict[str, str] = {}  # Only what one judge or scorer said can be compared.
        for model, context, own in measured:
            for name, each in own.metrics.items():
                if math.isfinite(each.value) and contexts.setdefault(name, context) == context:
                    each = each.as_a_share() if METRICS[name].unit == "share" else each
                    self._estimates.setdefault(name, {})[model] = each
        self.criteria = list(criteria_for(self._models, self._estimates, of_scorers))
        self._are_policies = self.baseline in self._estimates.get(WORDS, {})
        self._picks = Criterion(RATES[0], self._estimates.get(RATES[0], {}))
        # Bonferroni: each treatment, on each criterion, is a chance to win by luck.
        self.tail = _TAIL / max(1, len(self.treatments) * len(self._shown(self.baseline)))

    def merits(self, model: str) -> list[float]:
        return [each.merit(model) for each in self.criteria]

    def beats(self, model: str, other: str, tail: float) -> bool:
        """Clearly better at something, and clearly worse at nothing."""
        is_better = any(each.lead(model, other, tail) > 0 for each in self.criteria)
        is_better = is_better or self._sheds_bias(model, other, tail)
        return is_better and not self._is_worse(model, other)

    def objection_to(self, model: str) -> str:
        control = model + CONTROL
        if bias := self._new_bias(model):
            return f"it has traded one bias for another, and {bias}"
        if control in self._models and not self.beats(model, control, _TAIL):
            return (
                "it does not clearly beat as many pairs drawn at random, so the gain may be the "
                f"effect of less data: {self._figures(model, control, _TAIL)}"
            )
        return ""

    def account_of(self, model: str, objection: str) -> str:
        baseline = self.baseline
        leads = {each.lead(model, baseline, self.tail) for each in self.criteria}
        is_ahead = self.beats(model, baseline, self.tail)
        verb = "is not clearly different from"
        if is_ahead or self.beats(baseline, model, self.tail):
            verb = "beats" if is_ahead else "loses to"
            if is_ahead and not any(leads):
                verb = "keeps the accuracy and sheds the length bias of"
        elif any(leads):
            verb = "is better in one way, and worse in another, than"
        text = f"{model} {verb} {baseline}: {self._figures(model, baseline, self.tail)}."
        if is_ahead and objection:
            return f"{text} But {objection}."
        has_control = is_ahead and model + CONTROL in self._models
        return text + " It beats as many pairs drawn at random, too." * has_control

    def safer_than_the_baseline(self) -> str | None:
        if self._are_policies or not self._is_biased(self.baseline):
            return None
        fair = (m for m in self.treatments if not (self._is_biased(m) or self._new_bias(m)))
        level = (model for model in fair if self.merits(model) >= self.merits(self.baseline))
        return max(level, key=self.merits, default=None)

    def cautions(self) -> Iterator[str]:
        if not self.criteria:
            yield "The models share no figure to be judged on. Score them on more pairs."
        if self._are_policies and not any(each.figure in QUALITY for each in self.criteria):
            yield _NO_QUALITY
        if min(self._report["seeds"][model] for model in self._models) == 1:
            yield _ONE_SEED

    def _is_worse(self, model: str, other: str) -> bool:
        return any(each.lead(model, other, _TAIL) < 0 for each in self.criteria)

    def _sheds_bias(self, model: str, other: str, tail: float) -> bool:
        """Labels that like length score a biased model nearly as high as a fair one, even on
        balanced pairs. So it is a gain to be as accurate without the bias."""
        if self._picks not in self._shown(other) or self._is_biased(model):
            return False
        accuracy = self.criteria[0]
        least, _ = accuracy.estimates[model].interval() or (0, 0)
        is_level = least > 0.5 and accuracy.merit(model) >= accuracy.merit(other) - _NO_COST
        return is_level and self._picks.lead(model, other, tail) != 0

    def _shown(self, rival: str) -> list[Criterion]:
        """The lean toward length counts only against a scorer that has one."""
        is_known = self.criteria and {*self._models} <= self._picks.estimates.keys()
        counts = bool(is_known) and not self._are_policies and self._is_biased(rival)
        return self.criteria + [self._picks] * counts

    def _figures(self, model: str, other: str, tail: float) -> str:
        figures = (each.against(model, other, tail) for each in self._shown(other))
        return "; ".join(figures) or "no figure"

    def _new_bias(self, model: str) -> str:
        if self._are_policies:
            words = {name: each.value for name, each in self._estimates[WORDS].items()}
            is_short = words[model] < min(words[self.baseline], _MUCH_SHORTER * words.get(START, 0))
            return "writes much shorter replies than the starting model" * is_short
        lean = self._lean(model)
        if self._is_biased(model) and lean * self._lean(self.baseline) < lean**2:
            return f"prefers {'longer' if lean > 0 else 'shorter'} replies"
        ours, theirs = (self._report["style_bias"].get(m, {}) for m in (model, self.baseline))
        for measure, side in ours.items():
            if {side, theirs.get(measure)} == {"more", "fewer"}:
                return f"prefers {side} {measure_of(measure).unit}"
        return ""

    def _is_biased(self, model: str) -> bool:
        is_sure = self._report["length_bias"].get(model) in ("longer", "shorter")
        return is_sure or abs(self._lean(model)) >= _STRONG_LEAN

    def _lean(self, model: str) -> float:
        """Toward longer replies, as far as both rates agree."""
        rates: Any = (self._estimates.get(name, {}).get(model) for name in RATES)
        leans = [rate.value - 0.5 for rate in rates if rate] or [0.0]
        return float(min(leans, key=abs)) if min(leans) * max(leans) > 0 else 0.0
