"""The one way to read a label: which response it names, or whether it flags one as good."""

import contextlib
import functools
import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from prefdata.io.fields import Field
from prefdata.io.limits import Ambiguous, BadRow
from prefdata.io.values import NO_VALUE, decoded, label_of, number_of
from prefdata.layouts.base import NoPair, Row, Tie
from prefdata.layouts.options import UnclearLabel, UnknownLabel

RESPONSE_STEMS = (
    *("response", "output", "answer", "completion", "conversation", "summary", "human_ref"),
)
MODEL_ROLES = ("model_a", "model_b")
_TIE = re.compile(r"tie.*|draw|both.*|neither|equal|same")
_WITHDRAWN = re.compile(
    r"(?:is_|was_)?(?:discard(?:ed)?|draft|skip(?:ped)?|cancell?ed|deleted|spam)"
)
_NOT_CAST = re.compile(
    r"pending|rejected|invalid"
)  # Of a vote. A whole row may be so in other senses.
_CAST = re.compile(
    r"|submitted|completed?|done|accepted|approved|final|valid|ok|annotated|labell?ed"
)
_STATE_KEYS = ("status", "state")
_NUMBER = re.compile(r"[\d.,+-]+|true|false")
_STEM = rf"(?:(?:{'|'.join(RESPONSE_STEMS)}|model|assistant|option|candidate)_?)?"
_MARK = rf"{_STEM}([a-z]|\d|left|right|first|second)"
_PICK = re.compile(rf"{_MARK}(?:(?:_is)?(?:_much|_slightly)?_(?:better|best|wins?|preferred))?")
_COMPARISON = re.compile(rf"{_MARK}_?(>+|<+|=|~)_?{_MARK}")
_OWN_MARK = re.compile(r"(?:(?<![^_])(?:[a-z]|left|right)|\d)$|^(?:[ab]|left|right)(?=_)")
_PLACES = {"first": 0, "second": 1}
_SIDES = {"left": 0, "right": 1}
_BOUND = re.compile(r"([<>])\s*(-?\d+(?:\.\d+)?)")

_FLAGS = {
    **dict.fromkeys(("true", "yes", "preferred", "chosen", "accepted", "winner"), 1.0),
    **dict.fromkeys(("false", "no", "non_preferred", "dispreferred", "rejected", "loser"), 0.0),
}
_FLAG_KEY = re.compile(r"(is_?)?(chosen|selected|preferred|accepted|best|winner|correct)")
_LABEL_KEY = re.compile(r"(preference_?)?label|preference")

Places = Set[int | None]  # None is a tie.


def winner_among(row: Row, responses: Sequence[Field]) -> int:
    """The place of the response that the row's label names. Several votes go by their majority."""
    value = _unsaved(row.get("winner"), row.name("winner"))
    if is_withdrawn(row.record):
        raise NoPair("vote_discarded")
    if isinstance(value, list):  # A flat export has the votes' states in a column beside them.
        name = row.fields["winner"].name
        keys = (f"{stem}{key}" for stem in (f"{name}.", f"{name}_", "") for key in _STATE_KEYS)
        states = (_unsaved(row.record.get(key), f"`{key}`") for key in keys)
        value = {"value": value, "status": next((s for s in states if isinstance(s, list)), None)}
    votes = list(votes_in(value)) if isinstance(value, list | dict) else [value]
    are_numbers = len(votes) > 1 and all(_NUMBER.fullmatch(label_of(vote)) for vote in votes)
    if are_numbers and not row.options.winner_values:
        raise UnclearLabel(
            f"{row.name('winner')} holds a list of numbers",
            "If they are votes, say what each means with --winner-values FIRST,SECOND[,TIE]",
        )
    tally = Counter(_place(vote, responses, row) for vote in votes).most_common()
    if not tally:
        raise NoPair("no_label")
    place, count = tally[0]
    if place is None or 2 * count <= len(votes):
        raise Tie("tie")
    return place


def _unsaved(value: Any, name: str) -> Any:
    is_saved = isinstance(value, str) and value.startswith(("[{", "['", '["', "[]", "{'", '{"'))
    return decoded(value, name) if is_saved else value


def is_label_word(value: Any) -> bool:
    """Whether this could name a response, as `B`, `left`, `A>B` and `tie` do."""
    label = _bare(label_of(value))
    return any(pattern.fullmatch(label) for pattern in (_PICK, _COMPARISON, _TIE))


def is_tie(value: Any) -> bool:
    return bool(_TIE.fullmatch(label_of(value)))


def is_flag_word(value: Any) -> bool:
    return label_of(value) in _FLAGS


def is_flag(key: str, value: Any) -> bool:
    """Whether this entry of a response says if it is the good one. A `label` of 0 may be a rank."""
    key = label_of(key)
    if _FLAG_KEY.fullmatch(key):
        return is_flag_word(value) or label_of(value) in ("0", "1")
    return bool(_LABEL_KEY.fullmatch(key)) and is_flag_word(value)


def score_of(value: Any, name: str) -> float | None:
    """A number, or 1 or 0 for a flag such as `preferred` or `false`."""
    is_word = isinstance(value, str) and is_flag_word(value)
    return _FLAGS[label_of(value)] if is_word else number_of(value, name)


def votes_in(value: Any) -> Iterator[Any]:
    """Each label in a list, in Label Studio's annotations or in Argilla's responses."""
    if (ranking := _ranking_in(value)) is not None:
        best = min((rank for rank, _ in ranking), default=None)
        firsts = [label for rank, label in ranking if rank == best]
        yield from firsts if len(firsts) < 2 else ["tie"]
    elif isinstance(value, list):
        for item in value:
            yield from votes_in(item)
    elif not isinstance(value, dict):
        yield from [value] if label_of(value) else ()
    elif keys := [key for key in ("result", "value", "selected") if key in value]:
        inner, state = value[keys[0]], next(filter(None, map(value.get, _STATE_KEYS)), None)
        if isinstance(state, list) and isinstance(inner, list) and len(state) == len(inner):
            for vote, own in zip(inner, state, strict=True):
                yield from votes_in({"value": vote, "status": own})
        elif not (is_withdrawn(value) or value.get("type", "pairwise") != "pairwise"):
            yield from votes_in(inner) if _was_cast(state) else ()
    else:
        yield str(value)


def is_withdrawn(holder: Mapping[str, Any]) -> bool:
    """Whether a row or a vote has a status such as `discarded`, or a flag of such a name."""
    return any(
        _WITHDRAWN.fullmatch(label_of(value)) if is_state else label_of(value) in ("true", "1")
        for key, is_state in _telling_keys(tuple(holder))
        if not isinstance(value := holder[key], list | dict)
    )


@functools.lru_cache(maxsize=1024)
def _telling_keys(keys: tuple[str, ...]) -> list[tuple[str, bool]]:
    kinds = ((key, label_of(key).endswith(_STATE_KEYS)) for key in keys)
    return [(key, kind) for key, kind in kinds if kind or _WITHDRAWN.fullmatch(label_of(key))]


def _was_cast(state: Any) -> bool:
    if not (_CAST.fullmatch(label := label_of(state)) or _NOT_CAST.fullmatch(label)):
        raise Ambiguous(
            f"a vote has the status {label[:40]!r}, and may or may not count",
            "Change it to `submitted` or `discarded`",
        )
    return not _NOT_CAST.fullmatch(label)


def _ranking_in(value: Any) -> list[tuple[float, Any]] | None:
    """One person's ranks and labels: a list of objects, or an object of two lists."""
    if isinstance(value, dict) and all(isinstance(value.get(k), list) for k in ("rank", "value")):
        ranked = list(zip(value["rank"], value["value"], strict=False))
    elif isinstance(value, list) and value and all(map(_is_ranked, value)):
        ranked = [(item["rank"], item["value"]) for item in value]
    else:
        return None
    numbered = ((number_of(rank, "a rank"), label) for rank, label in ranked)
    return [(rank, label) for rank, label in numbered if rank is not None]


def _is_ranked(item: Any) -> bool:
    return isinstance(item, dict) and item.keys() >= {"rank", "value"} and not _ranking_in(item)


def _place(value: Any, responses: Sequence[Field], row: Row) -> int | None:
    """None is a tie."""
    label, given = label_of(value), row.options.winner_values
    if given:
        places = _places_given(value, given, len(responses))
    else:
        places = _places_named(label, tuple(responses))
    if len(places) == 1:
        return next(iter(places))
    if label in NO_VALUE:
        raise NoPair("no_label")
    if _TIE.fullmatch(label):
        return None
    # A label may also quote the winner, or name the model that wrote it.
    for aliases in ([f.value_in(row.record) for f in responses], [row.get(r) for r in MODEL_ROLES]):
        if aliases.count(value) == 1 and not _NUMBER.fullmatch(label):
            return aliases.index(value)
    names = " or ".join(dict.fromkeys(f"`{response.name}`" for response in responses))
    raise (UnclearLabel if _NUMBER.fullmatch(label) else UnknownLabel)(
        f"{row.name('winner')} holds {str(value)[:40]!r}, which does not name one response "
        f"of {names}",
        "Say what the values mean with --winner-values FIRST,SECOND[,TIE]",
    )


def _places_given(value: Any, given: Sequence[str], count: int) -> Places:
    """The places that `--winner-values` gives this value. An exact match outranks a bound."""
    label = label_of(value)
    entries = [(place if place < 2 else None, entry) for place, entry in enumerate(given)]
    places = {
        place for place, entry in entries if label in map(label_of, (entry, *entry.split("|")))
    }
    places = places or {place for place, entry in entries if _is_within(value, entry)}
    first, second = map(label_of, given[:2])
    if not places and all(map(str.isdecimal, (label, first, second))):
        is_counting = int(second) == int(first) + 1 and int(label) > int(second)
        places = {int(label) - int(first)} if is_counting else set()
    return {place for place in places if place is None or place < count}


def _is_within(value: Any, entry: str) -> bool:
    with contextlib.suppress(BadRow):
        bound = _BOUND.fullmatch(entry.strip())
        if bound and (number := number_of(value, "")) is not None:
            return number < float(bound[2]) if bound[1] == "<" else number > float(bound[2])
    return False


@functools.lru_cache(maxsize=1024)
def _places_named(label: str, responses: tuple[Field, ...]) -> Places:
    """A number counts only where it ends a response's own name, as labels count from 0 or 1."""
    names = [label_of(response.own_name) for response in responses]
    if names.count(label) == 1:
        return {names.index(label)}
    found = [(mark, place) for place, name in enumerate(names) for mark in _OWN_MARK.findall(name)]
    counts = Counter(mark for mark, _ in found)
    own = {mark: place for mark, place in found if counts[mark] == 1}
    has_letters = not own.keys().isdisjoint(string.ascii_lowercase)
    letters = "" if has_letters else string.ascii_lowercase[: len(names)]
    marks = {letter: place for place, letter in enumerate(letters)}
    marks |= (_PLACES if len(names) > 1 else {}) | (_SIDES if len(names) == 2 else {}) | own

    if (pick := _PICK.fullmatch(_bare(label))) and pick[1] in marks:
        return {marks[pick[1]]}
    if len(names) == 2 and (comparison := _COMPARISON.fullmatch(_bare(label))):
        one, sign, other = comparison.groups()
        if {marks.get(one), marks.get(other)} == {0, 1}:
            return {{">": marks[one], "<": marks[other]}.get(sign[0])}
    return set()


def _bare(label: str) -> str:
    """Without the brackets of a judge's `[[A]]` or `Output (a)`."""
    return re.sub(r"[][()]", "", label)
