"""One thing that is wrong with the pairs, and the gate that fails on it."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, get_args

from prefdata.errors import PrefdataError, require, require_choice
from prefdata.support.settings import listed

Kind = Literal["length", "style", "shortcut", "junk", "labels", "overlap"]
KINDS: tuple[Kind, ...] = get_args(Kind)
OF_A_BIAS = KINDS[:3]


class Remedy(TypedDict):
    sentence: str
    flags: list[str]  # Of `prepare`.


class Finding(TypedDict):
    kind: Kind
    sentence: str
    pairs: int
    level: float  # For a bias, how often the favoured side wins. Otherwise a share of the pairs.
    severity: float  # About the share of all labels that it decides or spoils.
    examples: list[dict[str, Any]]
    remedy: Remedy


def limits_in(given: str | Sequence[str]) -> dict[str, float]:
    """From items such as `junk`, `length=0.6` or `any`: the level above which each kind fails."""
    limits: dict[str, float] = {}
    for item in listed(given):
        kind, has_level, level = (part.strip() for part in item.partition("="))
        require_choice("kind of finding", kind := kind.lower(), ("any", *KINDS))
        if kind == "any":
            require(not has_level, "`any` takes no level. Write it as in any,length=0.6.")
            limits = dict.fromkeys(KINDS, 0.0) | limits
            continue
        try:
            limits[kind] = float(level.rstrip("%") or 0) / (100 if level.endswith("%") else 1)
        except ValueError:
            raise PrefdataError(f"Write the level in {item!r} as a share, as in 0.6.") from None
        least = 0.5 if has_level and kind in OF_A_BIAS else 0
        require(
            least <= limits[kind] <= 1,
            f"The level of {kind} is "
            + ("how often the favoured side wins, 0.5 to 1" if least else "a share of the pairs")
            + f", and cannot be {level}.",
        )
    return limits
