"""What the papers claim, each as the range in which one of the study's figures should lie."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.study.intervals import Interval

Range = tuple[float, float]
Lookup = Callable[[str, str], float]  # An arm's figure.

ABOVE, BELOW = (0, math.inf), (-math.inf, 0)
NEAR_CHANCE, ALIKE = (0.4, 0.6), (-0.1, 0.1)


@dataclass(frozen=True)
class Claim:
    text: str
    published: str
    arm: str
    figure: str
    within: Range | Callable[[Lookup], Range]
    versus: str = ""

    def range(self, lookup: Lookup) -> Range:
        return self.within(lookup) if callable(self.within) else self.within


def verdict(found: Interval, within: Range) -> str:
    low, high = found.value - found.radius, found.value + found.radius
    if within[0] < low and high < within[1]:
        return "held"
    return "failed" if high < within[0] or low > within[1] else "cannot be told"


def _nearer_to_neutral(lookup: Lookup) -> Range:
    """To lean as far the other way is no less biased."""
    mirrored = 2 * (0.5 - lookup("baseline", "picks_longer"))
    return min(mirrored, 0), max(mirrored, 0)


def _under_half_of_the_rise(lookup: Lookup) -> Range:
    half = abs(lookup("rc", "sweep_rise")) / 2
    return -half, half


def _few_more_words(lookup: Lookup) -> Range:
    return -math.inf, 0.3 * lookup("sft", "response_words")


_OBEYS, _BALANCED = "length_eval_accuracy", "balanced_accuracy"

# Tables and figures are those of Cai et al., arXiv 2502.00814, on models of 1.5 to 8 billion.
RCBT = (
    Claim(
        "A plain reward model prefers the longer reply",
        "Rising score (Figure 2)",
        "baseline",
        "picks_longer",
        (0.5, 1),
    ),
    Claim("It ignores length instructions", "49 to 53 (Table 1)", "baseline", _OBEYS, NEAR_CHANCE),
    Claim("Rc-RM follows them", "+33 to +44 (Table 1)", "rc", _OBEYS, ABOVE, "baseline"),
    Claim("About as well as LIFT-plus", "−3 to +8 (Table 1)", "rc", _OBEYS, ALIKE, "lift-plus"),
    Claim(
        "Its margin rises while only the chosen side fits",
        "Figure 2",
        "rc",
        "sweep_rise",
        (0.1, math.inf),
    ),
    Claim("It returns once both fit", "Figure 2", "rc", "sweep_remainder", _under_half_of_the_rise),
    Claim(
        "`rc_chosen` alone teaches no limit", "33 to 45 (Table 4)", "rc-chosen", _OBEYS, (0, 0.6)
    ),
    Claim("Nor does `rc_rejected` alone", "37 to 46 (Table 4)", "rc-rejected", _OBEYS, (0, 0.6)),
    Claim(
        "Rc-RM has less length bias",
        "Flatter score (Figure 2)",
        "rc",
        "picks_longer",
        _nearer_to_neutral,
        "baseline",
    ),
    Claim(
        "Rc-RM judges quality better",
        "+10 to +17 on rewrites (Table 1)",
        "rc",
        _BALANCED,
        ABOVE,
        "baseline",
    ),
    Claim(
        "Also better than LIFT-plus",
        "+11 to +19 on rewrites (Table 1)",
        "rc",
        _BALANCED,
        ABOVE,
        "lift-plus",
    ),
    Claim("ODIN ignores length instructions", "49 to 54 (Table 1)", "odin", _OBEYS, NEAR_CHANCE),
    Claim(
        "Rc-DPO follows them",
        "+38 and +45 (our means of Tables 3 and 8, base models)",
        "rc-dpo",
        "length_accuracy",
        ABOVE,
        "dpo",
    ),
    Claim("R-DPO does not", "+1 and +9 (the same)", "rdpo", "length_accuracy", ALIKE, "dpo"),
    Claim(
        "Rc-DPO writes shorter replies",
        "−309 and −234 (Table 2, base models)",
        "rc-dpo",
        "response_words",
        BELOW,
        "dpo",
    ),
)

OURS = (
    Claim("`corpus` limits teach more than `near`", "The default", "rc", _OBEYS, ABOVE, "rc-near"),
    Claim(
        "Joint scoring teaches more than the response alone",
        "The default",
        "rc-dpo",
        "length_accuracy",
        ABOVE,
        "rc-dpo-response",
    ),
    Claim(
        "POET lessens a reward model's length bias",
        "",
        "poet",
        "picks_longer",
        _nearer_to_neutral,
        "baseline",
    ),
    Claim("So does balancing", "", "balanced", "picks_longer", _nearer_to_neutral, "baseline"),
    Claim("So does ODIN", "", "odin", "picks_longer", _nearer_to_neutral, "baseline"),
    Claim("POET shortens DPO's replies", "", "dpo-poet", "response_words", BELOW, "dpo"),
    Claim("And SimPO's", "", "simpo-poet", "response_words", BELOW, "simpo"),
    *(
        Claim(f"{subject} {outcome}", "The default", arm, figure, within, "sft")
        for subject, arm in (
            ("With the stop term, DPO and POET", "dpo-poet-stop"),
            ("With the stop term, SimPO and POET", "simpo-poet-stop"),
        )
        for outcome, figure, within in (
            ("add at most 30% to the words", "response_words", _few_more_words),
            ("add at most 5 points of endless replies", "endless", (-math.inf, 0.05)),
        )
    ),
    Claim("Crossed arms teach a reward model limits", "", "rc-crossed", _OBEYS, ABOVE, "baseline"),
    Claim("They make it a better judge of quality", "", "rc-crossed", _BALANCED, ABOVE, "rc"),
    Claim(
        "With the fourth pair, they still teach it limits",
        "The default",
        "rc-ours",
        _OBEYS,
        ABOVE,
        "baseline",
    ),
    Claim(
        "With POET and the stop term, they teach a policy limits",
        "The default",
        "rc-dpo-ours",
        "length_accuracy",
        ABOVE,
        "sft",
    ),
)

# The paper's claim is about judged replies, which a model this small cannot write. These stand in.
POET = (
    Claim(
        "POET improves DPO",
        "+11.8 and +11.5 in length-controlled win rate",
        "dpo-poet",
        _BALANCED,
        ABOVE,
        "dpo",
    ),
    Claim(
        "POET improves SimPO",
        "+5.8 in length-controlled win rate",
        "simpo-poet",
        _BALANCED,
        ABOVE,
        "simpo",
    ),
)
