"""What an output must live up to, checked on the output itself before it is committed."""

import logging
from collections.abc import Iterable

import numpy as np

from prefdata.engine.plan import Plan
from prefdata.errors import require
from prefdata.formats.contents import Contents
from prefdata.table.measures import measure_of

logger = logging.getLogger(__name__)

# Sampling a balanced set leaves it even only to within chance.
_DEVIATIONS, _SLIGHT = 4, 0.01


def require_promises_kept(
    plan: Plan, trained: Iterable[Contents], held_out: Iterable[Contents] | None
) -> None:
    """`held_out` is None if no pairs were to be held out."""
    training = Contents.total(trained)
    if held_out is not None:
        _require_held_out(plan, training, Contents.total(held_out))
    balances = [step.settings.measures for step in plan.all_steps if step.name == "balance"]
    names = max(reversed(balances), key=len, default=())
    for name, (more, fewer, squares) in zip(names, training.leans, strict=False):
        require(
            abs(more - fewer) <= max(_DEVIATIONS * squares**0.5, 2 * _SLIGHT * (more + fewer)),
            f"The pairs are balanced no longer: the side with more {measure_of(name).unit} wins "
            f"{more / (more + fewer or 1):.0%} of the time. Call balance() after any filter or "
            "weight.",
        )


def _require_held_out(plan: Plan, training: Contents, held_out: Contents) -> None:
    shared = np.intersect1d(training.questions, held_out.questions)
    require(
        not len(shared),
        f"{len(shared):,} held-out questions would be trained on too. Call split() after any step "
        "that rewrites prompts, and do not change the input while it is read.",
    )
    if not len(held_out.questions):
        problem = (
            f"o pair is held out, since none of the {len(training.questions):,} questions was drawn"
        )
        require(
            plan.may_hold_out_nothing,
            f"N{problem}. Raise the eval fraction, try another seed, or make it 0 to do without.",
        )
        logger.warning("n%s. To test on some, raise --eval-fraction", problem)
