"""What the study trains, and the settings that validation chooses among."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import prefdata

REPLY_WORDS, PROMPT_WORDS = 120, 150  # The longest that count as short.
TEST_SHARE, VALIDATION_SHARE, SFT_SHARE = 0.25, 0.16, 0.3  # Each of what the one before leaves.
LENGTH_SET_GAP = 10  # Words between the replies of a pair that is asked with a limit.
EPOCHS = 2
SOURCE_PAIRS = 8  # In a step, besides those made from them, so that methods take as many steps.
GENERATED_PROMPTS, NEW_TOKENS = 96, 192


@dataclass(frozen=True)
class Arm:
    """A model of the study."""

    title: str
    tuned_as: str  # The arm on which its learning rate is chosen.
    versus: tuple[str, ...] = ()  # The arms that it is compared with.
    objective: str = "reward"
    transform: Callable[[prefdata.Pairs, int], prefdata.Pairs] = lambda pairs, seed: pairs
    poet_eos: Literal["keep", "drop"] | None = None  # None for no POET.
    fit: Mapping[str, Any] = field(default_factory=dict)  # Without `_STOP`, as published.

    @property
    def family(self) -> str:
        return "reward" if self.objective in ("reward", "odin") else "policy"


def _rcbt(
    arms: str = "published", **options: Any
) -> Callable[[prefdata.Pairs, int], prefdata.Pairs]:
    return lambda pairs, seed: pairs.rcbt(arms=arms, seed=seed, **options)


_STOP: dict[str, Any] = {"stop_weight": 1}

ARMS = {
    "baseline": Arm("Baseline", "baseline"),
    "rc": Arm("Rc-RM, `corpus`", "rc", ("baseline", "rc-near", "lift-plus"), transform=_rcbt()),
    "rc-near": Arm("Rc-RM, `near`", "rc", ("baseline",), transform=_rcbt(draw="near")),
    "rc-crossed": Arm(
        "Rc-RM, crossed arms", "rc", ("baseline", "rc"), transform=_rcbt("crossed", both=False)
    ),
    "rc-ours": Arm(
        "Rc-RM, crossed arms and the fourth pair", "rc", ("baseline",), transform=_rcbt("crossed")
    ),
    "rc-chosen": Arm("`rc_chosen` alone", "rc", ("baseline",), transform=_rcbt(rejected_share=0)),
    "rc-rejected": Arm("`rc_rejected` alone", "rc", ("baseline",), transform=_rcbt(chosen_share=0)),
    "lift-plus": Arm(
        "LIFT-plus",
        "rc",
        ("baseline",),
        transform=lambda pairs, seed: pairs.lift(plus=True, seed=seed),
    ),
    "odin": Arm("ODIN", "baseline", ("baseline",), "odin"),
    "balanced": Arm(
        "Length-balanced",
        "baseline",
        ("baseline",),
        transform=lambda pairs, seed: pairs.balance(seed=seed),
    ),
    "poet": Arm("POET", "baseline", ("baseline",), poet_eos="drop"),
    "sft": Arm("SFT", "sft", objective="sft"),
    "dpo": Arm("DPO", "dpo", ("sft",), "dpo"),
    "dpo-poet": Arm("DPO, POET", "dpo", ("dpo",), "dpo", poet_eos="keep"),
    "dpo-poet-stop": Arm(
        "DPO, POET, stop term", "dpo", ("sft",), "dpo", poet_eos="keep", fit=_STOP
    ),
    "dpo-poet-hold": Arm(
        "DPO, POET, stop term with no cross-entropy",
        "dpo",
        ("sft",),
        "dpo",
        poet_eos="keep",
        fit=_STOP | {"nll_weight": 0},
    ),
    "dpo-poet-likelihood": Arm(
        "DPO, POET, stop term in the likelihood form",
        "dpo",
        ("sft",),
        "dpo",
        poet_eos="keep",
        fit=_STOP | {"stop_form": "likelihood"},
    ),
    "dpo-poet-drop": Arm("DPO, POET, no ending", "dpo", ("dpo-poet",), "dpo", poet_eos="drop"),
    "simpo": Arm("SimPO", "simpo", ("sft",), "simpo"),
    "simpo-poet": Arm("SimPO, POET", "simpo", ("simpo",), "simpo", poet_eos="keep"),
    "simpo-poet-stop": Arm(
        "SimPO, POET, stop term", "simpo", ("sft",), "simpo", poet_eos="keep", fit=_STOP
    ),
    "simpo-poet-drop": Arm(
        "SimPO, POET, no ending", "simpo", ("simpo-poet",), "simpo", poet_eos="drop"
    ),
    "rdpo": Arm("R-DPO", "dpo", ("dpo",), "rdpo"),
    "rc-dpo": Arm("Rc-DPO, joint", "rc-dpo-response", ("dpo", "rc-dpo-response"), "dpo", _rcbt()),
    "rc-dpo-response": Arm(
        "Rc-DPO, response only",
        "rc-dpo-response",
        ("dpo",),
        "dpo",
        _rcbt(),
        fit={"rc_scoring": "response"},
    ),
    "rc-dpo-ours": Arm(
        "Rc-DPO, POET, stop term, crossed arms and the fourth pair",
        "rc-dpo-response",
        ("sft",),
        "dpo",
        _rcbt("crossed"),
        "keep",
        _STOP,
    ),
}


@dataclass(frozen=True)
class Tuning:
    """The rate with the highest mean of these validation figures wins."""

    rates: tuple[float, ...]
    figures: tuple[str, ...] = ("accuracy",)


TUNING = {
    "sft": Tuning((3e-5, 1e-4, 3e-4), ("log_likelihood",)),
    "rc": Tuning((3e-5, 1e-4, 3e-4, 1e-3), ("accuracy", "length_eval_accuracy")),
    "baseline": Tuning((3e-5, 1e-4, 3e-4)),
    "rc-dpo-response": Tuning((3e-5, 1e-4), ("accuracy", "length_eval_accuracy")),
    "dpo": Tuning((1e-5, 5e-5)),
    "simpo": Tuning((1e-5, 5e-5)),
}
