"""OpenAssistant's ranked replies: as flat messages with parents, or as trees."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from prefdata.io.limits import MAX_NESTING, BadRow
from prefdata.io.values import decoded, label_of, number_of, text_of
from prefdata.layouts.base import Layout, NoPair, Outcome, Pair, Record, Row, as_candidates
from prefdata.layouts.options import ReadOptions
from prefdata.layouts.scored import count_of, pick_pairs, require_some
from prefdata.table.conversation import Conversation, Message

_MESSAGE_ROLES = ("message_id", "parent_id", "text", "role", "rank", "deleted")


def _message(node: Record) -> Message:
    role = label_of(node.get("role"))
    if role not in ("prompter", "user", "assistant"):
        raise BadRow(f"it has a message with the unknown role {role[:40]!r}")
    return Message(
        "assistant" if role == "assistant" else "user", text_of(node.get("text"), "`text`")
    )


def _is_deleted(node: Record) -> bool:
    return label_of(node.get("deleted")) in ("true", "1")


def _score(node: Record) -> float | None:
    rank = number_of(node.get("rank"), "`rank`")
    return None if rank is None or _is_deleted(node) else 0 - rank


def _pairs_among(
    prompt: Conversation, replies: list[Record], options: ReadOptions, group: Hashable
) -> list[tuple[int, int, Pair]]:
    """Each with the places of its replies. By default rank 0 against rank 1, as in the Rc-BT
    paper: rank 2 stands in for neither."""
    scores, pairing = list(map(_score, replies)), options.pairing or "top-two"
    among = count_of(scores)
    if pairing == "top-two":
        scores = [score if score in (0, -1) else None for score in scores]

    def pair(a: int, b: int) -> Pair:
        sides = (_message(replies[a]),), (_message(replies[b]),)
        return Pair(prompt, *sides, scores=(scores[a], scores[b]), among=among)

    if not options.pairs_later:
        return [(a, b, pair(a, b)) for a, b in pick_pairs(scores, pairing)]
    require_some(count_of(scores))
    ranked = [n for n, score in enumerate(scores) if score is not None]
    said, own = ([(_message(replies[n]),) for n in ranked], [scores[n] for n in ranked])
    candidates = as_candidates(Pair(prompt, (), ()), said, group, own)
    return list(zip(ranked, ranked, candidates, strict=True))


def _join_messages(rows: Sequence[Row]) -> list[Outcome]:
    """A pair belongs to the row of its chosen reply. Every other row is in it, or has a reason."""
    nodes = [{role: row.get(role) for role in _MESSAGE_ROLES} for row in rows]
    outcomes: list[Outcome] = [NoPair("not_in_a_ranked_pair")] * len(rows)
    messages: dict[int, Message] = {}
    row_of: dict[str, int] = {}
    replies: dict[str, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        try:
            message, _ = _message(node), _score(node)
            node["parent_id"] = text_of(node["parent_id"], "`parent_id`")
            if _is_deleted(node):
                raise NoPair("deleted")
            if row_of.setdefault(text_of(node["message_id"], "`message_id`"), index) != index:
                raise NoPair("repeated_message_id")
        except (BadRow, NoPair) as error:
            outcomes[index] = error
            continue
        messages[index] = message
        replies[node["parent_id"]].append(index)

    def ancestors(parent_id: str) -> list[int]:
        path: list[int] = []
        while parent_id:
            if parent_id not in row_of or len(path) > MAX_NESTING:
                raise NoPair("parent_missing_or_deleted")
            path.append(row_of[parent_id])
            parent_id = nodes[path[-1]]["parent_id"]
        return path[::-1]

    options = rows[0].options
    pairs: dict[int, list[Pair]] = {}
    for parent_id, siblings in replies.items():
        try:
            path = ancestors(parent_id)
            if len(path) > 1 and options.turns == "first":
                raise NoPair("later_turn")
            if not path or messages[path[-1]].role != "user":
                continue
            prompt = tuple(messages[index] for index in path)
            picks = _pairs_among(prompt, [nodes[i] for i in siblings], options, parent_id)
        except (BadRow, NoPair) as error:
            for index in siblings:
                outcomes[index] = error
            continue
        for chosen, rejected, pair in ((siblings[a], siblings[b], pair) for a, b, pair in picks):
            for index in (*path, chosen, rejected):
                pairs.setdefault(index, [])
            pairs[chosen].append(pair)
    return [pairs.get(index, outcome) for index, outcome in enumerate(outcomes)]


def _tree_pairs(row: Row) -> list[Pair]:
    groups = itertools.count()

    def walk(node: Any, history: Conversation) -> Iterator[Pair]:
        replies = node.get("replies") or [] if isinstance(node, dict) else None
        if not (isinstance(replies, list) and all(isinstance(reply, dict) for reply in replies)):
            raise BadRow(f"{row.name('tree')} is not a message with `replies`")
        if _is_deleted(node):
            return
        prompt = (*history, _message(node))
        with contextlib.suppress(NoPair):
            answers = replies if prompt[-1].role == "user" else []
            yield from (
                each[2] for each in _pairs_among(prompt, answers, row.options, next(groups))
            )
        if row.options.turns == "all":
            for reply in replies:
                yield from walk(reply, prompt)

    if "replies" in row.fields:  # The row is itself the first message.
        root = row.record | {"replies": decoded(row.get("replies"), row.name("replies"))}
    else:
        root = decoded(row.get("tree"), row.name("tree"))
    pairs = list(walk(root, ()))
    if not pairs:
        raise NoPair("fewer_than_two_ranked_responses")
    return pairs


LAYOUTS = [
    Layout(
        name="oasst-messages",
        roles={role: (role,) for role in _MESSAGE_ROLES},
        needs=[("message_id", "text", "role")],
        join=_join_messages,
        kept=("message_id", "parent_id"),
        order=4,
        holds="several replies",
    ),
    Layout(
        name="oasst-trees",
        roles={"tree_id": ("message_tree_id",), "tree": ("prompt",), "replies": ()},
        needs=[("tree_id", "tree"), ("replies",)],
        pairs=_tree_pairs,
        kept=("tree_id",),
        order=3,
        holds="several replies",
    ),
]
