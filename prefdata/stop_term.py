"""The stop term, as `prefdata-train` and our `DPOTrainer` both add it. See docs/training.md.

torch is imported on use, since only a trainer has it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from prefdata.errors import require
from prefdata.formats.packs import INSTRUCTED, SIDES, meets
from prefdata.support.settings import listed
from prefdata.support.spans import Mask, numbers
from prefdata.table.conversation import LENGTHS

if TYPE_CHECKING:
    from torch import Tensor

# As multiples of the loss's own slope, which for DPO is β. The testbed and the study chose them.
# Stored runs depend on them, so other values must come as another `--stop-form`.
WEIGHTS = {"hold": 30, "limit": 10, "cross_entropy": 3}
# How many more times the decisions to stop count in a pair that holds the reply fixed. They are all
# that a limit should change, and at their own weight the other tokens drown them.
RC_EMPHASIS = 30
BOTH_WEIGHT = 2  # Of Rc-BT's fourth pair, so that quality keeps up with that.
ON_BY_DEFAULT = (
    "These pairs had a length treatment, so the stop term is on: it keeps replies ending as the "
    "starting model's do. %s turns it off."
)


def treats_length(recipe: Iterable[Mapping[str, Any]]) -> bool:
    """Whether these steps, as a manifest records them, do anything about length."""

    def treats(step: Mapping[str, Any]) -> bool:
        if step["step"] == "mix":
            return any(map(treats_length, step.get("sources", ())))
        if step["step"] == "balance":
            return not {*LENGTHS, "tokens"}.isdisjoint(listed(step["on"]) or LENGTHS)
        if step["step"] == "read" and step.get("pairing") == "even":
            return not {*LENGTHS, "tokens"}.isdisjoint(step["pairing_on"] or LENGTHS)
        return step["step"] in ("poet", "rcbt", "lift")

    return any(map(treats, recipe))


@dataclass(frozen=True)
class Ending:
    """Where a policy's probability of ending its reply is read."""

    token: int
    from_end: int  # The token's place in a whole response: 1 if it is the last.
    is_stored: bool = True  # False in pairs made with `--poet-eos drop`.
    stops_generation: bool = True

    @staticmethod
    def of(ids: Sequence[int], stops: Sequence[int], *, is_stored: bool) -> "Ending | None":
        """None if the template's ending, `ids`, has no token at which generation stops."""
        place = next((place for place, token in enumerate(ids) if token in stops), None)
        if place is None:
            return None
        if not is_stored:  # Only the ending's first token follows from what is stored.
            return Ending(ids[0], len(ids), is_stored=False, stops_generation=place == 0)
        return Ending(ids[place], len(ids) - place)


def stop_tokens(ending: Sequence[int], tokenizer: Any, generation: Any) -> list[int]:
    """The model's own, and the ending's first special token, which need not be the EOS."""
    added = tokenizer.added_tokens_decoder
    special = [
        token
        for token in ending
        if token in added and added[token].special and token != tokenizer.unk_token_id
    ]
    own = [*as_ids(getattr(generation, "eos_token_id", None)), *as_ids(tokenizer.eos_token_id)]
    return list(dict.fromkeys([*own, *special[:1]]))


def as_ids(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else ids


def require_a_stop_token(ending: Ending | None, holder: str, without_it: str) -> None:
    """`without_it` is the setting that turns the term off."""
    obstacle = (
        f"The chat template of {holder} ends a reply with no token at which generation stops. "
        "Prepare the data again with a --chat-template that writes one; the template `none` takes "
        "an `ending` in --chat-template-kwargs."
        if ending is None
        else f"There are no endings in {holder}, and the template writes other tokens before the "
        "one at which generation stops. Prepare the data again without --poet-eos drop."
    )
    require(
        ending and ending.stops_generation,
        f"The stop term, which keeps a policy ending its replies, cannot work here. {obstacle} "
        f"To train without the term, pass {without_it}.",
    )


def side_roles(pairs: pa.Table | pa.RecordBatch) -> tuple[Mask, Mask]:
    """[pairs, 2] each: the sides with no word limit, and the sides that meet their limit.

    A side that breaks its limit is neither, since it would teach the model to break limits.
    """
    at_most, limits = numbers(pairs["direction"]) == "less", numbers(pairs["word_limit"])
    has_limit = np.stack([np.isin(numbers(pairs["kind"]), INSTRUCTED[s]) for s in SIDES], axis=1)
    met = [meets(numbers(pairs[f"{side}_words"]), at_most, limits) for side in SIDES]
    return ~has_limit, has_limit & np.stack(met, axis=1)


def drift(odds: "Tensor", start: "Tensor") -> "Tensor":
    """KL(start || policy) of stopping at each token, from the two log-odds of the stop token."""
    from torch.nn.functional import logsigmoid

    stopping = start.sigmoid() * (logsigmoid(start) - logsigmoid(odds))
    going_on = (-start).sigmoid() * (logsigmoid(-start) - logsigmoid(-odds))
    return stopping + going_on


def stop_term(drifts: "Tensor", logps: "Tensor", is_plain: "Tensor", is_met: "Tensor") -> "Tensor":
    """[pairs], from each side's summed `drift`, the log-likelihood of its length, and its role."""
    sides = WEIGHTS["hold"] * is_plain * drifts - WEIGHTS["limit"] * is_met * logps
    return sides.mean(1)
