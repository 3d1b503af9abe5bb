"""Conversations that are written as one text."""

import re
from typing import Any

from prefdata.table.conversation import Conversation, Message

# The marks that plain text may have before a turn.
ASKING, REPLYING = (
    rf"(?:### ?)?<?(?i:{names})>? ?[:：]"
    for names in ("human|user|用户", "assistant|ai|bot|gpt|chatgpt|助手")
)
# Where a prompt may end, in a text that holds its reply too.
JOINTS = {
    "paragraph": r"\n\r?\n",
    "line": r"\n",
    "sentence": r"(?<=[.?!])\s|(?<=[。？！])",
    "word": r"\s|(?<=[.?!:])|(?<=[^\0-\u024f])",
}
_TRANSCRIPT = re.compile(r"\s*Human:.*?\n\r?\nAssistant:", re.DOTALL)


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and _TRANSCRIPT.match(value) is not None


def transcript_turns(text: str) -> Conversation | None:
    """Split `Human:` and `Assistant:` text. What precedes the first turn is a system message.

    Turns are set apart by a blank line, as Anthropic's are, or else by a line break. Space around a
    turn is not part of it.
    """
    gap = "\n\n" if "\n\nAssistant:" in text else r"\n\r?\n" if "\n\r\nAssistant:" in text else "\n"
    opening, *parts = re.split(rf"{gap}(Human|Assistant):", "\n\n" + text.lstrip())
    if parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return None
    turns = [("system", opening)] if opening.strip() else []
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    turns += zip(roles, parts[1::2], strict=True)
    return tuple(Message(role, content.strip()) for role, content in turns)
