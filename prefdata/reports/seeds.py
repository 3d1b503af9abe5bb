"""Models named NAME/seed-0, NAME/seed-1 and so on are one model, trained with several seeds."""

import re
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def of_a_seed(model: str, seed: int) -> str:
    return f"{model}/seed-{seed}"


def model_of(run: str) -> str:
    return re.sub(r"(?<=.)/seed-\d+$", "", run)


def by_model(runs: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    grouped: dict[str, list[T]] = {}
    for run, own in runs:
        grouped.setdefault(model_of(run), []).append(own)
    return grouped
