"""Messages, and the length instruction that Rc-BT and LIFT put into a prompt."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

WORDING = "Answer the following instruction using {N} words or {direction}."
DIRECTIONS = ("less", "more")
LENGTHS = ("words", "reasoning_words", "answer_words")  # Of a reply, and of its two parts.
# One text for both directions, or a text for each.
Wording = str | Mapping[str, str]
SCORED_BY = "scored_by"  # In a file: the names of the scorers that were added, with commas between.
SCORED_AMONG = "scored_among"  # Beside it: equal for the replies that may be paired.
# Columns of prefdata's own have these after `chosen_`.
OF_A_SIDE = ("text", "reasoning", "prompt", "ids", "context", "index", "style", "candidate")


def reply_column(name: str) -> str:
    """What follows `chosen_` in the name of a column of one reply's."""
    is_ours = name in (*OF_A_SIDE, *LENGTHS, "score", "tokens")
    return f"source_{name}" if is_ours else name


class Message(NamedTuple):
    role: str
    content: str
    fields: tuple[tuple[str, str], ...] = ()  # Such as `tool_calls`, which holds JSON.


Conversation = tuple[Message, ...]


def from_stored(message: Mapping[str, Any]) -> Message:
    """A message as a row of a table holds it."""
    fields = {key: value for key, value in message.items() if value is not None}
    return Message(fields.pop("role"), fields.pop("content"), tuple(fields.items()))


def with_parsed_calls(message: Message) -> dict[str, Any]:
    result: dict[str, Any] = {
        "role": message.role,
        "content": message.content,
        **dict(message.fields),
    }
    if "tool_calls" in result:
        result["tool_calls"] = json.loads(result["tool_calls"])
    return result


def as_dict(message: Message) -> dict[str, Any]:
    """A message as `apply_chat_template` passes it to a template."""
    result = with_parsed_calls(message)
    if "reasoning_content" in result:
        result["thinking"] = result["reasoning_content"]
    return result


def instruction_text(wording: Wording, limit: int, direction: str) -> str:
    text = wording if isinstance(wording, str) else wording[direction]
    return text.replace("{N}", str(limit)).replace("{direction}", direction)
