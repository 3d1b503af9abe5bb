"""Several responses to one prompt, with scores, ranks, flags or a winner, or listed best first."""

from collections.abc import Iterator
from typing import Any

from prefdata.io.limits import BadRow
from prefdata.io.values import decoded, is_message, is_missing, number_of
from prefdata.layouts.base import Layout, Pair, Record, Row, as_candidates
from prefdata.layouts.labels import is_flag, score_of, winner_among
from prefdata.layouts.messages import held_text, text_keys
from prefdata.layouts.options import UnclearLabel
from prefdata.layouts.prompts import PROMPT_ROLES, each_reply, pair_of
from prefdata.layouts.scored import (
    BLANK_LEFT_OUT,
    count_of,
    pick_pairs,
    require_some,
    without_blanks,
)
from prefdata.table.conversation import reply_column

_SAID = ("role", "from", "content", "value", "messages", "reasoning_content", "tool_calls")
_NOT_SAID = ("role", "from", "type", "model", "id")
_BEST_FIRST = ("output", "ranked_responses", "ranked_outputs")
_SCORE_KEYS = ("score", "overall_score", "rating", "reward", "pm_score")


def _pairs(row: Row) -> Iterator[Pair]:
    name, responses, options = row.name("responses"), responses_of(row), row.options
    texts = list(map(text_of_response, responses))
    if options.ignores_labels:
        texts = [each for each in texts if not is_blank(each)] or [""]
        yield pair_of(row, texts[0], texts[-1], (name, name))
        return
    scores = _scores(row, responses)
    are_numbers = _are_numbers(row, responses)
    if scores is None or options.pairs_later:
        require_some(len(texts) + (len(texts) == 1 and options.lists_candidates))
        columns = (_own_values(row, responses, place, "chosen") for place in range(len(texts)))
        pair, replies = each_reply(row, texts, name)
        yield from as_candidates(pair, replies, 0, scores, are_numbers=are_numbers, columns=columns)
        return
    usable = scores if options.for_scoring else without_blanks(scores, map(is_blank, texts))
    for better, worse in pick_pairs(usable, options.pairing or "best-worst"):
        pair = pair_of(
            *(row, texts[better], texts[worse], (name, name)),
            scores=(scores[better], scores[worse]) if are_numbers else None,
            columns=_own_values(row, responses, better, "chosen")
            | _own_values(row, responses, worse, "rejected"),
            among=count_of(usable),
        )
        yield pair if usable == scores else pair._replace(change=BLANK_LEFT_OUT)


def _own_values(row: Row, responses: list[Any], place: int, side: str) -> Record:
    """What the row says of this reply alone: in the reply's object, or in a list beside it."""
    values, response = {f"{side}_index": place}, responses[place]
    for (column,) in row.conventions.of_each_reply:
        listed = row.record.get(column)
        if isinstance(listed, str) and listed.startswith("["):
            listed = decoded(listed, f"`{column}`")
        if isinstance(listed, list) and len(listed) == len(responses):
            values[f"{side}_{reply_column(column)}"] = listed[place]
    if isinstance(response, dict):
        is_the_score = not verdict_role(row) and verdict_key(responses) == "score"
        said = {*text_keys(response, "assistant")[:1], *_SAID, *["score"] * is_the_score}
        values |= {
            f"{side}_{reply_column(key)}": value
            for key, value in response.items()
            if key not in said
        }
    return values


def _are_numbers(row: Row, responses: list[Any]) -> bool:
    """Whether the data has scores or ranks, and not just a winner or an order."""
    role = verdict_role(row)
    return role in ("scores", "ranks") if role else verdict_key(responses) in (*_SCORE_KEYS, "rank")


def is_blank(response: Any) -> bool:
    if isinstance(response, dict):  # Arrow leaves out a null's key.
        said = (value for key, value in response.items() if key not in _NOT_SAID)
        return all(is_blank(value) or isinstance(value, int | float) for value in said)
    if isinstance(response, list):
        return all(
            map(is_blank, response[-1:] if is_message(response and response[-1]) else response)
        )
    return is_missing(response) or (isinstance(response, str) and not response.strip())


def responses_of(row: Row) -> list[Any]:
    responses = decoded(row.get("responses"), row.name("responses")) or []
    if not isinstance(responses, list):
        raise BadRow(f"{row.name('responses')} is not a list of responses")
    return responses


def verdict_role(row: Row) -> str | None:
    """The role that orders the responses: the one that was named, or else the first it has."""
    present = [role for role in ("scores", "ranks", "order", "winner") if role in row.fields]
    return max(present, key=row.was_named, default=None)


def verdict_key(responses: list[Any]) -> str | None:
    """The key that orders responses which are objects."""
    objects = [response for response in responses if isinstance(response, dict)]
    for key in (*_SCORE_KEYS, "rank"):
        if any(key in each for each in objects):
            return key
    flags = {key: value for each in objects for key, value in each.items() if is_flag(key, value)}
    if len(flags) > 1:
        raise UnclearLabel(
            f"the responses have several labels ({', '.join(flags)})",
            "Name one with --column scores=COLUMN.KEY",
        )
    return next(iter(flags), None)


def _scores(row: Row, responses: list[Any]) -> list[float | None] | None:
    """None if they have no label, and will be scored."""

    def signed(values: Any, sign: int, name: str) -> list[float | None]:
        if not isinstance(values, list) or len(values) != len(responses):
            raise BadRow(f"{name} does not have one entry for each of {row.name('responses')}")
        return [None if (n := score_of(value, name)) is None else sign * n for value in values]

    role = verdict_role(row)
    if role == "winner":
        listed = row.fields["responses"]
        winner = winner_among(row, listed.parts if listed.others else [listed] * len(responses))
        return [float(place == winner) for place in range(len(responses))]
    if role == "order":
        return _scores_by_order(decoded(row.get(role), row.name(role)), len(responses), row)
    if role:
        values = decoded(row.get(role), row.name(role)) or []
        return signed(values, -1 if role == "ranks" else 1, row.name(role))
    if key := verdict_key(responses):
        values = [each.get(key) if isinstance(each, dict) else None for each in responses]
        if key in (*_SCORE_KEYS, "rank"):
            return signed(values, -1 if key == "rank" else 1, f"`{key}`")
        return signed([value or False for value in values], 1, f"`{key}`")
    named_so = row.fields["responses"].own_name.strip().casefold() in _BEST_FIRST
    # A list of numbers beside them may be scores, ranks or an order; only the user can tell.
    beside = (value for value in row.record.values() if isinstance(value, list) and value)
    has_numbers = any(isinstance(value[0], int | float) for value in beside)
    if responses and (has_numbers or not named_so) and row.options.layout != "ranked":
        if row.options.pairing_by or (row.options.scorers and not has_numbers):
            return None
        raise UnclearLabel(
            f"{row.name('responses')} has no scores or ranks",
            "Name them with --column scores=NAME, or as `ranks`, `order` or `winner`; or pass "
            "--layout ranked if the responses are listed best first",
        )
    return [float(-index) for index in range(len(responses))]


def _scores_by_order(order: Any, count: int, row: Row) -> list[float | None]:
    listed = order if isinstance(order, list) else []
    places = [number_of(place, row.name("order")) for place in listed]
    for first in (0, 1):
        if len(places) == count and set(places) == {*range(first, first + count)}:
            return [-float(places.index(first + place)) for place in range(count)]
    raise BadRow(f"{row.name('order')} does not list each place in {row.name('responses')} once")


def text_of_response(response: Any) -> Any:
    keys = text_keys(response, "assistant")
    # Beside a score, `reasoning` is as likely the judge's.
    return held_text(response, keys[0], but="reasoning") if keys else response


LAYOUTS = [
    Layout(
        name="ranked",
        roles={
            "responses": (
                *("responses", "completions", "answers", "generations", "outputs", "candidates"),
                *("all_generated_responses", *_BEST_FIRST),
            ),
            "scores": (
                "scores",
                "ratings",
                "rewards",
                "all_rm_scores",
                "score",
                "rating",
                "reward",
            ),
            "ranks": ("ranks", "rank"),
            "order": (),  # The responses' places, best first.
            "winner": (),  # Such a column is as often a category, so its values must show it.
            **PROMPT_ROLES,
        },
        needs=[("prompt", "responses"), ("responses", "scores"), ("responses", "ranks")],
        pairs=_pairs,
        kept=("scores", "ranks", "order", "winner"),
        order=5,
        holds="several replies",
    )
]
