"""Find the parts of a response in its rendered chat: reasoning, answer, and context."""

import itertools
import json
import os
import re
from typing import NamedTuple

from prefdata.table.conversation import Conversation, Message
from prefdata.table.reasoning import TAGS, parts_of, with_parts
from prefdata.tokens.renderer import Frame, Renderer, TemplateRefusal

_START, _STOP, _SAID = "PrefdataContextStart", "PrefdataContextStop", "PrefdataSaid"
_FIRST_MARK = re.compile(r"<[^<>]+>\s*")
_LOSSES = {"keep": ["lost_earlier_reasoning"], "drop": []}
_MARKS = re.compile(f"{_START}|{_STOP}")


class Outline(NamedTuple):
    """Places are in characters, from the start of the chat."""

    answer_start: int = 0  # After the last reasoning, if the text shows any.
    context: tuple[
        int, ...
    ] = ()  # Where each stretch that is not the assistant's starts and stops.
    is_altered: bool = False  # The template changed the answer's words.
    lost: tuple[str, ...] = ()  # Reasoning, or text beside a tool call, that the chat lacks.
    loses_text: bool = False  # That, or a part of the answer.
    doubts: tuple[str, ...] = ()  # Names of `reasons.REASONS`.


PLAIN = Outline()


def outline_of(
    renderer: Renderer, frame: Frame, response: Conversation, text: str, *, is_trajectory: bool
) -> Outline:
    is_as_asked, context = text.startswith(frame.asking), tuple[int, ...]()
    if is_trajectory:
        context, is_as_asked = _context_in(renderer, frame, response, text)
    start = context[1] if context else shared_length(frame.text, text)
    said = [parts_of(message) for message in response if message.role == "assistant"]
    mode = renderer.template.reasoning
    doubts = [] if is_as_asked else ["prompt_differs_at_inference"]
    place, lost = start, []
    for thought in (reasoning for reasoning, _ in said if reasoning):
        if mode != "drop" and (end := _end_of(renderer, thought, said, text, place)):
            place = end
            doubts += ["reasoning_misplaced"] * _is_misplaced(renderer, thought, text, end)
        else:
            lost.append(thought)
            doubts += _LOSSES.get(mode, ["lost_reasoning"])
    if altered := [answer for _, answer in said if text.rfind(answer.strip(), start) < 0]:
        doubts.append("text_altered")
        calls = any("tool_calls" in dict(message.fields) for message in response)
        lost += altered * calls  # Beside a call, text is printed whole or not at all.
    is_shortened = any(_letters(answer) not in _letters(text[start:]) for answer in altered)
    doubts += ["lost_system_text"] * renderer.lacks_system_text(frame.prompt, text)
    doubts += ["lost_tools"] * _loses_tools(renderer, frame)
    if place == start and (
        empty := _empty_block(renderer, text, context[-1] if context else start, said[-1][1])
    ):
        place = start if is_trajectory else empty  # Earlier turns are no reasoning.
        doubts += ["empty_reasoning_scored"] if renderer.closing not in response[-1].content else []
    return Outline(
        answer_start=place * (place > start),
        context=context,
        is_altered=bool(altered),
        lost=tuple(lost),
        loses_text=bool(lost) or is_shortened,
        doubts=tuple(dict.fromkeys(doubts)),
    )


def _letters(text: str) -> str:
    """What is left of a text whichever way a template spaces, quotes or escapes it."""
    return re.sub(r"\\[nrt]|\W", "", text).casefold()


def _empty_block(renderer: Renderer, text: str, turn: int, answer: str) -> int | None:
    """Where a think block ends that precedes a turn's answer, or its tool calls."""
    stop = max(0, text.rfind(answer.strip(), turn)) if answer.strip() else len(text)
    found = renderer.closes_reasoning.search(text, turn, stop)
    return found.end() if found else None


def _is_misplaced(renderer: Renderer, thought: str, text: str, end: int) -> bool:
    """Whether reasoning follows a block that is closed, or has tags where a template has marks."""
    place = text.rindex(thought, 0, end)
    before = text[max(0, place - 200) : place].rstrip()
    if renderer.closing not in TAGS.values():
        return before.endswith(tuple(TAGS))
    return before.removesuffix(renderer.opening).rstrip().endswith(renderer.closing)


def _loses_tools(renderer: Renderer, frame: Frame) -> bool:
    if frame.extras.tools and "tools" not in renderer.variables:
        return True
    fields = (message.fields for message in frame.prompt if message.fields)
    return not renderer.prints_calls and any("tool_calls" in dict(each) for each in fields)


def shared_length(first: str, second: str) -> int:
    return len(first if second.startswith(first) else os.path.commonprefix([first, second]))


def _end_of(
    renderer: Renderer, thought: str, said: list[tuple[str, str]], text: str, start: int
) -> int | None:
    """Where the text has done with this reasoning, its closing mark and the space after that."""
    earliest = max(start, text.find(thought[:20], start)) + len(thought)  # The search is slow.
    for closing in renderer.closes_reasoning.finditer(text, earliest):
        if text[start : closing.start()].rstrip().endswith(thought):
            return closing.end()
    if text.count(thought, start) > sum(answer.count(thought) for _, answer in said):
        return text.index(thought, start) + len(thought)
    return None


def _context_in(
    renderer: Renderer, frame: Frame, response: Conversation, text: str
) -> tuple[tuple[int, ...], bool]:
    """The context's bounds, and whether each turn follows what the model would be given for it.

    Templates rewrite earlier turns as a chat grows, so a shorter chat is no prefix of the whole.
    The others' words are marked instead, and short chats show what the template puts around them.
    """
    if not frame.prompt:
        raise TemplateRefusal("the trajectory has no prompt")
    prompt = (*frame.prompt[:-1], _marked(frame.prompt[-1]))
    marked = tuple(m if m.role == "assistant" else _marked(m) for m in response)
    whole = renderer.chat(Frame(prompt, frame.extras, "", "", ""), marked)
    pieces, count = _MARKS.split(whole), 1 + sum(m.role != "assistant" for m in response)
    if "".join(pieces) != text or _MARKS.findall(whole) != [_START, _STOP] * count:
        raise TemplateRefusal(
            "the chat template leaves out or moves a tool's result or a user's turn"
        )
    places = list(itertools.accumulate(map(len, pieces)))

    def render(chat: Conversation, ask: bool = False) -> str:
        return renderer.render(chat, frame.extras, add_generation_prompt=ask)

    def stop_after(asking: str, mark: int) -> int:
        wanted = asking.rpartition(_STOP)[2]
        found = _whole_marks(wanted, text[places[mark] :])
        matches.append(found == len(wanted))
        return places[mark] + found

    matches: list[bool] = []
    bounds, mark, before = [0, stop_after(render(prompt, ask=True), 1)], 2, frame.prompt
    runs = [tuple(run) for _, run in itertools.groupby(response, lambda m: m.role == "assistant")]
    for own, others in zip(runs[::2], runs[1::2], strict=False):
        turn = (*before, *map(_outlined, own))
        asking = render((*turn, *map(_marked, others)), ask=True)
        followed = asking.partition(_START)[0].rpartition(_SAID)[2]
        header = followed[_end_of_turn(render(turn).rpartition(_SAID)[2], followed, asking) :]
        start = places[mark] - shared_length(header[::-1], text[bounds[-1] : places[mark]][::-1])
        mark += 2 * len(others)
        bounds += [start, stop_after(asking, mark - 1)]
        if (
            before is frame.prompt
        ):  # Some templates treat the first tool's result in a way of its own.
            before = (*before, *own, *others)
    return tuple(bounds), all(matches) and text.startswith(frame.asking[: places[1]])


def _end_of_turn(alone: str, followed: str, asking: str) -> int:
    """Where a turn's ending stops in `followed`, given how it ends a chat when it is the last."""
    shared = _whole_marks(alone, followed)
    if shared < len(alone) and asking.endswith(alone[shared:]):  # It always asks for another.
        return _whole_marks(alone[: shared - 1] + "\0", followed)
    if alone and not shared and (own := _FIRST_MARK.match(followed)):  # Only the last has the EOS.
        return own.end()
    return shared


def _whole_marks(expected: str, text: str) -> int:
    """How much of `expected` the text starts with. `<tool_call>` is no part of `<think>`."""
    shared = shared_length(expected, text)
    return (
        shared if shared == len(expected) else max(text.rfind(end, 0, shared) for end in "\n>]") + 1
    )


def _marked(message: Message) -> Message:
    """With the marks inside any space around it, which a template may trim."""
    core = message.content.strip()
    lead, _, trail = message.content.partition(core) if core else (message.content, "", "")
    return message._replace(content=f"{lead}{_START}{core}{_STOP}{trail}")


def _outlined(message: Message) -> Message:
    """With no reasoning, and a known text as the last thing that it says."""
    fields = dict(with_parts(message, "", "").fields)
    if "tool_calls" not in fields:
        return Message(message.role, _SAID, tuple(fields.items()))
    calls = json.loads(fields["tool_calls"])
    calls[-1]["function"]["arguments"] = {"k": _SAID}
    return Message(message.role, "", tuple((fields | {"tool_calls": json.dumps(calls)}).items()))
