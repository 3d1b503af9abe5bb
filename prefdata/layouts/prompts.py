"""Put a row's prompt together, and tell it apart from the responses."""

import os
import re
from collections.abc import Iterator
from typing import Any

from prefdata.io.limits import Ambiguous, BadRow
from prefdata.io.values import decoded, is_message, text_of
from prefdata.layouts.base import NO_REPLY, Layout, NoPair, Pair, Row
from prefdata.layouts.messages import content_of, conversation_of, function_list, marked_turns
from prefdata.layouts.options import Responses
from prefdata.table.conversation import Conversation, Message
from prefdata.table.transcripts import ASKING, JOINTS, REPLYING, is_transcript, transcript_turns

PROMPT_NAMES = (
    *("prompt", "instruction", "question", "query", "input", "conversations", "conversation"),
    *("messages", "context_messages", "context", "inputs", "problem", "user_prompt"),
)
PROMPT_ROLES = {
    "prompt": PROMPT_NAMES,
    "input": ("input",),
    "system": (
        *("system", "system_prompt", "system_message"),
        *("system_instruction", "systemInstruction"),
    ),
    "history": ("history",),
    "chat": (),  # The whole conversation, of which the prompt is one turn.
    "tools": ("tools",),
    "media": ("images", "image", "videos", "audios"),
}
_LAST_WORD = re.compile(r"(?:(?<![^\s?!])|(?<=[a-z]\.))(?:(?![?!]|(?<=[a-z])\.)\S)*\Z")
_UP_TO_A_REPLY = re.compile(
    r".*(?:\nAssistant:|\[/INST\]|>(?:assistant|model)\n|<.assistant.>\n?|<\|end_header_id\|>\n\n)",
    re.DOTALL | re.IGNORECASE,
)
_REPLYING = re.compile(rf"\A\s*{REPLYING}\s*")
_ONE_QUESTION = re.compile(rf"(?s)\s*{ASKING}((?:(?!(?<!\w){REPLYING}).)*)(?:{REPLYING}\s*)?")
_CUE = re.compile(r"\s*(?:#+ )?(?:A|Answer|Response|Output|Summary|TL;DR|(?i:assistant)):")


def prompt_of(row: Row) -> Conversation:
    """The system message, history and question that the row's own columns give."""
    value = row.get("prompt")
    prompt = () if value is None else conversation_of(value, "user", row.name("prompt"))
    if isinstance(value, str) and not row.options.verbatim:
        if row.conventions.has_marked_turns:
            prompt = marked_turns(value)
        elif is_transcript(value) and (turns := transcript_turns(value)):
            prompt = turns[:-1] if turns[-1] == NO_REPLY else turns
    if "input" in row.fields:
        prompt = _with_input(prompt, row)
    if "history" in row.fields:
        prompt = _history_of(row) + prompt
    return prompt


def pair_of(row: Row, chosen: Any, rejected: Any, names: tuple[str, str], **rest: Any) -> Pair:
    """Make a pair of two sides, each a reply or a whole conversation."""
    prompt = prompt_of(row)
    if row.conventions.sides_repeat_prompt:
        replies = [after_prompt(side, prompt, row.options.verbatim) for side in (chosen, rejected)]
        if replies != [chosen, rejected]:
            (chosen, rejected), rest["change"] = replies, "prompt_removed_from_responses"
    if row.conventions.names_speakers and (bare := without_speakers(prompt, chosen, rejected)):
        (prompt, chosen, rejected), rest["change"] = bare, "speaker_marks_removed"
    sides = _side_of(chosen, prompt, names[0], row), _side_of(rejected, prompt, names[1], row)
    are_texts = isinstance(chosen, str) and isinstance(rejected, str)
    opening = prompt if prompt or are_texts else _opening_of_one(*sides)
    history, first, second = _divided(opening, *sides, row.options.responses)
    if history:
        prompt = _merge(prompt, history, row)
    elif "prompt" not in row.fields and not (prompt and prompt[-1].role == "user"):
        if row.conventions.has_prompt:
            raise BadRow("it has no prompt column, though other rows do")
        if are_texts:
            end, rest["may_end_at"] = _end_of_prompt(chosen, rejected, row)
            prompt += (Message("user", chosen[:end]),)
            replies = [text[end:] for text in (chosen, rejected)]
            first, second = (
                (Message("assistant", text if row.options.verbatim else text.lstrip()),)
                for text in replies
            )
    elif prompt and prompt[-1] in (first[0], second[0]):
        prompt = prompt[:-1]
    if not history and "chat" in row.fields:
        prompt = _with_earlier_turns(prompt, (first[0], second[0]), row)
    return Pair(with_context(prompt, row), first, second, _tools_of(row), **rest)


def each_reply(row: Row, replies: list[Any], name: str) -> tuple[Pair, list[Conversation]]:
    """A pair with the prompt that the replies share, and each of them as a response."""
    others = [*replies[1:], replies[0]]
    first = pair_of(row, replies[0], others[0], (name, name))
    may_be_cut = row.conventions.sides_repeat_prompt or row.conventions.names_speakers
    are_bare = all(isinstance(each, str) and not is_transcript(each) for each in replies)
    if are_bare and not may_be_cut and "prompt" in row.fields and "chat" not in row.fields:
        return first, [(Message("assistant", each),) for each in replies]
    pairs = [pair_of(row, *sides, (name, name)) for sides in zip(replies, others, strict=True)]
    start = min(len(pair.prompt) for pair in pairs)
    if first.may_end_at:
        raise Ambiguous(
            "its responses can be paired in this way only beside their prompt",
            "Give the rows a column `prompt`",
        )
    if row.options.responses == "last" and any(pair.prompt != first.prompt for pair in pairs):
        raise NoPair("histories_differ")
    return first._replace(prompt=first.prompt[:start]), [p.prompt[start:] + p.chosen for p in pairs]


def after_prompt(side: Any, prompt: Conversation, verbatim: bool) -> Any:
    """A plain text without the prompt that it starts with. Any other side stays as it is."""
    if not (isinstance(side, str) and prompt) or (is_transcript(side) and not verbatim):
        return side
    question = prompt[-1].content
    text, question = (side, question) if verbatim else (side.lstrip(), question.strip())
    reply = text.removeprefix(question)
    is_mid_word = re.fullmatch(r"\w\w", question[-1:] + reply[:1], re.ASCII)
    if reply == text or is_mid_word:
        return side
    return reply if verbatim else reply.lstrip()


def _opening_of_one(first: Conversation, second: Conversation) -> Conversation:
    """Where one side alone is a whole conversation, the other stands in for its last reply.

    As in ms-swift, that reply is all that follows the last turn of a user or a tool.
    """
    whole = [side for side in (first, second) if _is_a_chat(side)]
    if len(whole) != 1:
        return ()
    last = max(index for index, message in enumerate(whole[0]) if message.role != "assistant")
    return whole[0][: last + 1]


def _is_a_chat(side: Conversation) -> bool:
    return side[0].role != "assistant" or any(message.role == "user" for message in side)


def _with_earlier_turns(prompt: Conversation, replies: Conversation, row: Row) -> Conversation:
    """The row's whole conversation, if the replies answer it and it is more than the prompt."""
    chat = row.get("chat")
    turns = conversation_of(chat, "user", row.name("chat")) if isinstance(chat, list) else ()
    is_answered = False
    if turns and turns[-1].role == "assistant":
        turns, is_answered = turns[:-1], turns[-1] in replies
    asked, asked_in_chat = (
        [m.content.strip() for m in each if m.role == "user"][-1:] for each in (prompt, turns)
    )
    return turns if len(turns) > len(prompt) and (is_answered or asked == asked_in_chat) else prompt


def _side_of(value: Any, prompt: Conversation, name: str, row: Row) -> Conversation:
    """Beside a prompt, text is a transcript only if it holds that prompt. It may be a reply's."""
    asked = [message.content.strip() for message in prompt if message.role == "user"]
    is_text = isinstance(value, str) and not row.options.verbatim
    if is_text and (not asked or (is_transcript(value) and asked[-1] in value)):
        return transcript_turns(value) or (Message("assistant", value),)
    return conversation_of(value, "assistant", name) or (NO_REPLY,)


def with_context(prompt: Conversation, row: Row) -> Conversation:
    if "media" in row.fields and row.get("media") not in (None, "", [], "[]"):
        raise BadRow(f"it has {row.name('media')}; only text is supported")
    if "system" not in row.fields:
        return prompt
    system = content_of(row.get("system"), row.name("system"))
    if not system.strip():
        return prompt
    if prompt and prompt[0].role == "system":
        if prompt[0].content.strip() != system.strip():
            raise BadRow(f"{row.name('system')} differs from the conversation's own system message")
        return prompt
    return (Message("system", system), *prompt)


def _tools_of(row: Row) -> str | None:
    prompt = row.get("prompt")
    tools = prompt.get("tools") if isinstance(prompt, dict) else None
    tools = tools or row.get("tools")
    return None if tools is None else function_list(tools, row.name("tools"))


def _with_input(prompt: Conversation, row: Row) -> Conversation:
    """Alpaca's `input` follows its `instruction` on a new line, as in LLaMA-Factory."""
    extra = text_of(row.get("input"), row.name("input"))
    if not extra:
        return prompt
    if not prompt or not prompt[-1].content:
        return (*prompt[:-1], Message("user", extra))
    return (*prompt[:-1], prompt[-1]._replace(content=f"{prompt[-1].content}\n{extra}"))


def _history_of(row: Row) -> Conversation:
    name = row.name("history")
    history = decoded(row.get("history"), name) or []
    if isinstance(history, list) and all(map(is_message, history)):
        return conversation_of(history, "user", name)
    if not (
        isinstance(history, list) and all(isinstance(t, list) and len(t) == 2 for t in history)
    ):
        raise BadRow(f"{name} holds neither messages nor [question, answer] lists")
    roles = ("user", "assistant")
    return tuple(Message(roles[i], text_of(turn[i], name)) for turn in history for i in (0, 1))


def _divided(
    prompt: Conversation, first: Conversation, second: Conversation, responses: Responses
) -> tuple[Conversation, Conversation, Conversation]:
    """The history that two sides share, and the response of each."""
    if responses == "trajectory":
        return divided_into_trajectories(prompt, first, second)
    if first[-1].role != "assistant" or second[-1].role != "assistant":
        raise NoPair("ends_without_a_reply")
    histories = {first[:-1], second[:-1]}
    if len(histories) > 1 and prompt:  # One side may repeat the prompt, and the other not.
        histories = {history or prompt for history in histories}
    if len(histories) > 1:
        raise NoPair("histories_differ")
    return histories.pop(), first[-1:], second[-1:]


def divided_into_trajectories(
    prompt: Conversation, first: Conversation, second: Conversation
) -> tuple[Conversation, Conversation, Conversation]:
    """The responses start at the last place where both have a turn of the assistant's to come."""
    if not all(any(m.role == "assistant" for m in side) for side in (first, second)):
        raise NoPair("ends_without_a_reply")
    if (first[0].role == "assistant") != (second[0].role == "assistant"):
        first, second = (prompt + s if s[0].role == "assistant" else s for s in (first, second))
    start = None
    for place, (one, other) in enumerate(zip(first, second, strict=False)):
        if one.role == other.role == "assistant":
            start = place
        if one != other:
            break
    if start is None:
        raise NoPair("prompts_differ")
    return first[:start], first[start:], second[start:]


def _merge(prompt: Conversation, history: Conversation, row: Row) -> Conversation:
    """Join the prompt column with the turns that both sides start with, holding each turn once."""
    if history[: len(prompt)] == prompt:
        return history
    if prompt[-len(history) :] == history:
        return prompt
    if history[0].role not in ("user", "system") or prompt[-1].role != "user":
        return prompt + history
    question = " ".join(prompt[0].content.split())
    if len(prompt) == 1 and any(question in " ".join(m.content.split()) for m in history):
        return history  # A lone question beside whole conversations only names them.
    raise BadRow(
        f"{row.name('prompt')} is not in the conversations of its responses",
        "To read the conversations alone, pass --column prompt=",
    )


def without_speakers(
    prompt: Conversation, chosen: Any, rejected: Any
) -> tuple[Conversation, str, str] | None:
    """None unless the question starts with a mark such as "Human:", or a reply with its own."""
    if not (prompt and isinstance(chosen, str) and isinstance(rejected, str)):
        return None
    asked = _ONE_QUESTION.fullmatch(prompt[-1].content)
    replies = _REPLYING.sub("", chosen), _REPLYING.sub("", rejected)
    if is_transcript(chosen) or not (asked or replies != (chosen, rejected)):
        return None
    if asked:
        prompt = (*prompt[:-1], prompt[-1]._replace(content=asked[1].strip()))
    return prompt, *replies


def after_joint(shared: str, joint: str) -> int | None:
    """Where a prompt ends, in what two texts share. A mark such as `Answer:` belongs to it."""
    ends = [found.start() for found in re.finditer(JOINTS[joint], shared)]
    if not (ends and shared[: ends[-1]].strip()):
        return None
    cue = _CUE.match(shared, ends[-1])
    return cue.end() if cue else len(shared[: ends[-1]].rstrip())


def _end_of_prompt(chosen: str, rejected: str, row: Row) -> tuple[int, str | None]:
    """With no prompt column, plain texts share their prompt; and perhaps some words after it.

    Also returns the kind of place at which it may end instead.
    """
    shared, joint = os.path.commonprefix([chosen, rejected]), row.conventions.joint
    if row.options.verbatim and (asking := _UP_TO_A_REPLY.match(shared)):
        return asking.end(), None
    if joint and (end := after_joint(shared, joint)):
        return end, joint
    is_mid_word = any(text[len(shared) : len(shared) + 1].strip() for text in (chosen, rejected))
    if is_mid_word and (shared.isascii() or " " in shared):
        shared = _LAST_WORD.sub("", shared)
    return len(shared.rstrip()), "word"


def _prompt_alone(row: Row) -> Iterator[Pair]:
    value = row.get("prompt")
    if isinstance(value, list) and value and isinstance(value[0], str):  # MT-Bench's `turns`
        yield Pair(conversation_of(value[0], "user", row.name("prompt")), (NO_REPLY,), (NO_REPLY,))
    else:
        yield Pair(prompt_of(row), (NO_REPLY,), (NO_REPLY,))


# For an evaluation set that is read for its prompts, whatever else its rows hold.
PROMPTS_ONLY = Layout(
    name="prompts",
    roles={
        "prompt": (*PROMPT_NAMES, "turns", "chosen", "conversation_a"),
        "input": ("input",),
        "history": ("history",),
    },
    needs=[("prompt",)],
    pairs=_prompt_alone,
)
