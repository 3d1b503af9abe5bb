"""Two responses, and a winner column, a score for each, or an arena's flags."""

import contextlib
from collections.abc import Iterator
from typing import Any

from prefdata.io.limits import BadRow
from prefdata.io.values import decoded, label_of, number_of
from prefdata.layouts.base import Layout, NoPair, Pair, Row, Tie
from prefdata.layouts.labels import MODEL_ROLES, RESPONSE_STEMS, winner_among
from prefdata.layouts.prompts import PROMPT_ROLES, pair_of
from prefdata.table.conversation import reply_column

_SCORE_STEMS = ("score", "rating", "reward")
_VERDICTS = (("winner",), ("a_wins", "b_wins"), ("score_a", "score_b"))
_FLAGS = {"1": True, "true": True, "0": False, "false": False}


def _names(stems: tuple[str, ...], *marks: str) -> tuple[str, ...]:
    return tuple(f"{stem}{gap}{mark}" for stem in stems for mark in marks for gap in ("_", ""))


def _pairs(row: Row) -> Iterator[Pair]:
    try:
        first_wins = row.options.ignores_labels or _first_wins(row)
    except Tie as tie:
        with contextlib.suppress(BadRow, NoPair):
            tie.pair = _pair(row, first_wins=True)
        raise
    yield _pair(row, first_wins=first_wins)


def _pair(row: Row, *, first_wins: bool) -> Pair:
    roles = ("response_a", "response_b")[:: 1 if first_wins else -1]
    chosen, rejected = (_side(row, role) for role in roles)
    if _is_turn_list(row.get("prompt")) and isinstance(chosen, list):  # The sides now hold it.
        row = row._replace(fields={role: f for role, f in row.fields.items() if role != "prompt"})
    places = (0, 1) if first_wins else (1, 0)
    columns = {
        f"{side}_{reply_column(name)}": row.record.get(both[place])
        for name, *both in row.conventions.of_each_reply
        for side, place in zip(("chosen", "rejected"), places, strict=True)
    }
    names = row.name(roles[0]), row.name(roles[1])
    return pair_of(row, chosen, rejected, names, scores=_scores(row, places), columns=columns)


def _scores(row: Row, places: tuple[int, int]) -> tuple[float | None, float | None] | None:
    """Beside a label they decide nothing, and need not be numbers."""
    with contextlib.suppress(BadRow):
        both = [number_of(row.get(role), "") for role in ("score_a", "score_b")]
        return None if both == [None, None] else (both[places[0]], both[places[1]])
    return None


def verdict_roles(row: Row) -> tuple[str, ...]:
    """The roles that decide this row: those that the user named, or else the first that it has."""
    present = [roles for roles in _VERDICTS if all(role in row.fields for role in roles)]
    return max(present, key=lambda roles: any(map(row.was_named, roles)))


def _first_wins(row: Row) -> bool:
    verdict = verdict_roles(row)
    if "winner" in verdict:
        return winner_among(row, [row.fields["response_a"], row.fields["response_b"]]) == 0
    if "a_wins" in verdict:
        flags = [_FLAGS.get(label_of(row.get(role))) for role in ("a_wins", "b_wins")]
        if None in flags or all(flags):
            raise BadRow(
                f"{row.name('a_wins')} and {row.name('b_wins')} must be 1 and 0, or both 0"
            )
        if not any(flags):
            raise Tie("tie")
        return bool(flags[0])
    first, second = (number_of(row.get(role), row.name(role)) for role in ("score_a", "score_b"))
    if first is None or second is None:
        raise NoPair("no_label")
    if first == second:
        raise Tie("equal_scores")
    return first > second


def _side(row: Row, role: str) -> Any:
    """A side; an arena's JSON lists of each turn's question and answer become a conversation."""
    questions, answers = row.get("prompt"), row.get(role)
    if not (_is_turn_list(questions) and _is_turn_list(answers)):
        return answers
    questions, answers = decoded(questions, row.name("prompt")), decoded(answers, row.name(role))
    if len(questions) != len(answers):
        raise BadRow(f"{row.name(role)} does not have an answer for each turn of the prompt")
    return [
        {"role": speaker, "content": text}
        for turn in zip(questions, answers, strict=True)
        for speaker, text in zip(("user", "assistant"), turn, strict=True)
    ]


def _is_turn_list(value: Any) -> bool:
    return (
        isinstance(value, str)
        and value.startswith(('["', "[null"))
        and value.endswith(('"]', "null]"))
    )


LAYOUTS = [
    Layout(
        name="winner",
        # A column is taken once, so `_1` is the second of 0 and 1, but the first of 1 and 2.
        roles={
            "response_a": _names(RESPONSE_STEMS, "a", "0", "1"),
            "response_b": _names(RESPONSE_STEMS, "b", "1", "2"),
            "winner": (
                *("winner", "label", "labels", "preference", "better_response_id", "choice"),
                *("preferred", "chosen", "human_preference", "vote"),
            ),
            "a_wins": ("winner_model_a",),
            "b_wins": ("winner_model_b",),
            "score_a": _names(_SCORE_STEMS, "a", "0", "1"),
            "score_b": _names(_SCORE_STEMS, "b", "1", "2"),
            **{role: (role,) for role in MODEL_ROLES},
            **PROMPT_ROLES,
        },
        needs=[("response_a", "response_b", *verdict) for verdict in _VERDICTS],
        pairs=_pairs,
        kept=("winner", "a_wins", "b_wins", "score_a", "score_b", *MODEL_ROLES),
        order=2,
    )
]
