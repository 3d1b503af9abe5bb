"""Seeds are pooled, and a winner is named only where one is clear. The scorers are made up."""

import math
import random

import numpy as np
import pytest
from scipy import stats

import prefdata
from prefdata.stats.intervals import radius_over_seeds


def pairs_with_merits(count, taste=1.5):
    """Each side is a number of words and a true merit. The labeller likes both."""
    draw = random.Random(0)
    for _ in range(count):
        sides = [(draw.randint(3, 30), draw.gauss(0, 1)) for _ in "ab"]
        yield sorted(sides, key=lambda s: -(s[1] + taste * math.log(s[0]) + draw.gauss(0, 0.5)))


def scores(name, skill, taste, *, seeds=3, count=800):
    def rows(seed):
        draw = random.Random(f"{name} {seed}")
        own = skill[seed] if isinstance(skill, list) else skill
        return [
            {"prompt": f"question {number}"}
            | {side: f"{side} " * words for side, (words, _) in named}
            | {
                f"{side}_score": own * merit + taste * math.log(words) + draw.gauss(0, 0.5)
                for side, (words, merit) in named
            }
            for number, pair in enumerate(pairs_with_merits(count))
            for named in [list(zip(("chosen", "rejected"), pair, strict=True))]
        ]

    return {f"{name}/seed-{seed}": rows(seed) for seed in range(seeds)}


def decided(*models, **keywords):
    return prefdata.report(*models, decide=True, **keywords)


@pytest.mark.parametrize("seeds", [2, 3, 10, 400])
@pytest.mark.parametrize("tail", [0.025, 0.002])
def test_with_exact_seeds_a_difference_has_welchs_interval(seeds, tail):
    draw = np.random.default_rng(seeds)
    a, b = draw.normal(0, 1, seeds), draw.normal(0, 5, seeds)
    low, high = stats.ttest_ind(a, b, equal_var=False).confidence_interval(1 - 2 * tail)
    found = radius_over_seeds(0, [a.tolist(), b.tolist()], tail)
    assert found == pytest.approx((high - low) / 2, rel=1e-3)


@pytest.mark.slow
def test_seeds_are_pooled_and_their_spread_widens_the_interval():
    steady, shaky = scores("steady", 1, 0), scores("shaky", [0, 1, 3], 0)
    report = prefdata.report(steady, shaky)
    apart = prefdata.report({name.replace("/", " "): rows for name, rows in shaky.items()})
    each = [own["value"] for own in apart["metrics"]["accuracy"].values()]
    found = report["metrics"]["accuracy"]
    assert report["seeds"] == {"steady": 3, "shaky": 3} and "winner" not in report
    assert found["shaky"]["seeds"] == each and found["shaky"]["value"] == pytest.approx(
        np.mean(each)
    )
    widths = {name: own["high"] - own["low"] for name, own in found.items()}
    assert widths["shaky"] > 4 * widths["steady"] and "/seed-" not in report.html()


@pytest.mark.slow
def test_a_treatment_that_removes_the_bias_wins_and_has_its_commands():
    models = scores("baseline", 0.5, 2), scores("even", 1, 0), scores("even-control", 0.5, 2)
    report = decided(*models, full_run=["baseline=no", "even=first <b>", "even=second"])
    assert report["winner"] == "even" and report["decision"]["commands"] == ["first <b>", "second"]
    top = "\n".join(str(report).splitlines()[:25])
    assert all(each in top for each in ("even wins", "Ordinary accuracy", "Worst stratum"))
    assert "first &lt;b&gt;" in report.html()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("others", "winner", "said"),
    [
        ({"same": (0.5, 2)}, None, "No difference is clear"),
        ({"worse": (-0.5, 2)}, "baseline", "worse loses to baseline"),
        ({"even": (1, 0), "even-control": (1, 0)}, None, "the effect of less data"),
        ({"short": (2, -2)}, None, "traded one bias for another, and prefers shorter"),
        ({"short": (2, -2), "even": (0.7, 0)}, "even", "traded one bias"),
        ({"lucky": ([0, 0.3, 4], 0)}, None, "not clearly different"),
    ],
)
def test_no_winner_is_named_without_good_reason(others, winner, said):
    report = decided(scores("baseline", 0.5, 2), *(scores(n, *own) for n, own in others.items()))
    assert report["winner"] == winner and said in " ".join(str(report).split())


@pytest.mark.slow
@pytest.mark.parametrize(("skill", "winner"), [(1.1, "even"), (0.7, None), (0, None)])
def test_shedding_a_bias_wins_only_where_it_costs_no_accuracy(skill, winner):
    report = decided(scores("baseline", 1.5 * bool(skill), 3), scores("even", skill, 0))
    assert (report["winner"] == "even") == bool(winner)
    assert ("sheds the length bias" in report["decision"]["reasons"][0]) == bool(winner)


@pytest.mark.slow
def test_more_treatments_need_a_larger_difference():
    baseline, close = scores("baseline", 1, 0, seeds=1), scores("close", 1, 0, seeds=1)
    others = [scores(f"other{number}", 1, 0, seeds=1) for number in range(5)]
    alone, among = (decided(baseline, close, *more)["decision"]["reasons"] for more in ([], others))
    low, high = (float(each[0].split(" to ")[-1].rstrip(").")) for each in (alone, among))
    assert high > low and "With one seed" in alone[-1]


def replies(name, words, endless=0, seeds=3):
    def rows(seed):
        draw = random.Random(f"{name} {seed}")
        return [
            {
                "key": str(number),
                "model": name,
                "prompt": [{"role": "user", "content": f"question {number}"}],
                "output": "word " * round(words * draw.uniform(0.5, 1.5)),
                "finish_reason": "length" if draw.random() < endless else "stop",
            }
            for number in range(200)
        ]

    return {f"{name}/seed-{seed}": rows(seed) for seed in range(seeds)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "endless", "winner", "said"),
    [
        (21, 0, "treated", "Quality was not measured"),
        (21, 0.3, None, "better in one way, and worse in another"),
        (8, 0, None, "much shorter replies"),
        (90, 0, "baseline", "loses to"),
    ],
)
def test_a_policy_is_judged_on_its_length_and_endings(words, endless, winner, said):
    models = replies("baseline", 50), replies("treated", words, endless)
    report = decided(*models, replies("start", 20, seeds=1))
    assert report["winner"] == winner and said in " ".join(str(report).split())


def intervals_in(figures):
    if isinstance(figures, dict) and "low" in figures:
        yield figures["low"], figures["high"]
    for each in figures.values() if isinstance(figures, dict) else figures:
        yield from intervals_in(each) if isinstance(each, dict | list) else ()


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 8, 60])
def test_no_interval_has_zero_width(count):
    def counter(name):
        return {name: scores("", 0, 1e6, seeds=1, count=count)["/seed-0"]}

    report = prefdata.report(counter("a"), counter("b"), replies("c", 20, seeds=2))
    found = [(low, high) for low, high in intervals_in(report) if low is not None]
    assert found and all(high > low for low, high in found)
    endless, wilson = report["metrics"]["endless"]["c"], stats.binomtest(0, 200)
    assert (endless["low"], endless["high"]) == pytest.approx(wilson.proportion_ci(method="wilson"))
