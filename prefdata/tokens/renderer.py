"""Apply a chat template, and find where the prompt ends and what ends a reply."""

import contextlib
import functools
import itertools
import json
import logging
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jinja2

from prefdata.errors import PrefdataError, require
from prefdata.table.conversation import Conversation, Message, as_dict
from prefdata.table.reasoning import (
    CLOSING,
    FIELD,
    OPENING,
    TAGS,
    divided,
    in_tags,
    parts_of,
    with_parts,
)
from prefdata.tokens.jinja import chat_environment
from prefdata.tokens.shapes import KnownShapes
from prefdata.tokens.slots import Conditions, as_format_string, holds_placeholder, placeholder
from prefdata.tokens.splice import WatchedTemplate
from prefdata.tokens.template import ARGUMENTS, ChatTemplate, arguments_in

logger = logging.getLogger(__name__)

_QUESTION = Message("user", "Question")
_MARKER, _THOUGHT = "PrefdataReplyMarker", "PrefdataThoughtMarker"
_HIDDEN_CLOSING = "PrefdataClosingMarker"  # Which no template looks for.
_CALL = {
    "id": "prefdata1",
    "type": "function",
    "function": {"name": "f", "arguments": {"k": _MARKER}},
}
_SPLICES_KEPT = 1024


class TemplateRefusal(Exception):
    """The template raised an error for one chat."""


class Extras(NamedTuple):
    """What a row shows the template beside its messages, each as JSON."""

    tools: str | None = None
    arguments: str | None = None


NO_EXTRAS = Extras()


@dataclass(frozen=True)
class Splice:
    prompt: str  # A format string with a field for each message.
    asking: str  # Likewise.
    lead: str  # What the template writes between the prompt and the reply's text.
    ending: str
    conditions: Conditions


class Frame(NamedTuple):
    """A rendered prompt, ready for a reply."""

    prompt: Conversation
    extras: Extras
    text: str
    asking: str  # What a model is given when it is to write the reply.
    ending: str
    splice: Splice | None = None


class _CallForm(NamedTuple):
    """How a template wants a tool call, where that is not as transformers documents it."""

    text_arguments: bool = False
    null_content: bool = False


@functools.lru_cache(maxsize=8)
def renderer_for(template: ChatTemplate) -> "Renderer":
    return Renderer(template)


class Renderer:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.splice = functools.lru_cache(_SPLICES_KEPT)(self._learn_splice)
        self._shapes = KnownShapes(self._as_dict)
        self.runs = 0  # How often the template itself has run.
        self._arguments, self._call_form = json.loads(template.arguments), _CallForm()
        self._environment = chat_environment(template.date, dict(template.special_tokens))
        try:
            self._template = self._tool_template = self._environment.from_string(template.text)
            if template.for_tools:
                self._tool_template = self._environment.from_string(template.for_tools)
            self._watched = WatchedTemplate(self._environment, template.text)
            sample = self.render((_QUESTION, Message("assistant", _MARKER)))
        except (jinja2.TemplateError, TemplateRefusal) as error:
            line = (
                f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            )
            problem = f"{template.name}: the chat template fails{line}: {error}. Correct it."
            raise PrefdataError(problem) from error
        require(
            all(text.lower() in sample.lower() for text in (_QUESTION.content, _MARKER)),
            f"{template.name}: the chat template does not print the messages. "
            "It must loop over `messages`, and take each `content` as plain text, which some "
            "vision models' templates do not.",
        )
        # Some tokenizers leave their turn markers unflagged. Reasoning tags belong in users' text.
        self.control_tokens = [
            text
            for text, special in template.added_tokens
            if (special or (text in sample and text[0] in "<[" and "think" not in text.lower()))
            and text not in (*TAGS, *TAGS.values())
        ]
        self.marks_turns = bool(
            sample.partition(_QUESTION.content)[2].partition(_MARKER)[0].strip()
        )
        self.prints_calls = self._learn_call_form()
        self._prints_field, self.opening, self.closing = self._learn_reasoning_marks()
        closings = dict.fromkeys([self.closing, *TAGS.values()])
        self.closes_reasoning = re.compile(rf"(?:{'|'.join(map(re.escape, closings))})\s*")

    def frame(self, prompt: Conversation, extras: Extras) -> Frame:
        roles, contents, fields = zip(*prompt, strict=True) if prompt else ((), (), ())
        splice = None if extras.tools or any(fields) else self.splice(roles, extras.arguments)
        if splice and all(map(splice.conditions.allow, contents)):
            text = splice.prompt.format(*contents)
            asking = text if splice.asking == splice.prompt else splice.asking.format(*contents)
            return Frame(prompt, extras, text, asking, splice.ending, splice)
        asking = self.render(prompt, extras, add_generation_prompt=True)
        answered = self._answered(prompt, (Message("assistant", _MARKER),), extras)
        text, _, ending = _divide(asking, answered, _MARKER)
        return Frame(prompt, extras, text, asking, ending)

    def chat(self, frame: Frame, response: Conversation) -> str:
        """The whole chat as text."""
        if self.template.moves_reasoning:
            is_open = self.template.is_verbatim and self.opens_reasoning(frame.text)
            response = tuple(self._with_reasoning_as_asked(m, is_open=is_open) for m in response)
        splice, reply = frame.splice, response[0]
        if (
            splice
            and len(response) == 1
            and not reply.fields
            and splice.conditions.allow(reply.content)
        ):
            text = f"{frame.text}{splice.lead}{reply.content}{splice.ending}"
        else:
            text = self._answered(frame.prompt, response, frame.extras)
        if any("tool_calls" in dict(message.fields) for message in response if message.fields):
            self._require_every_call(frame, response)
        return text.replace(_HIDDEN_CLOSING, CLOSING) if self.template.reasoning == "keep" else text

    def _answered(self, prompt: Conversation, response: Conversation, extras: Extras) -> str:
        """Some templates write the system text only while a user's turn is last. It stays there."""
        text = self.render((*prompt, *response), extras)
        if self.template.reasoning != "auto" or not self.lacks_system_text(prompt, text):
            return text
        asking, bare = (
            self.render(each, extras, add_generation_prompt=True) for each in (prompt, prompt[1:])
        )
        return asking + text[len(bare) :] if text.startswith(bare) else text

    def lacks_system_text(self, prompt: Conversation, text: str) -> bool:
        has_one = len(prompt) > 1 and prompt[0].role == "system"
        return has_one and self._drops_system_text and prompt[0].content.strip() not in text

    @functools.cached_property
    def _drops_system_text(self) -> bool:
        chat = (Message("system", _THOUGHT), _QUESTION, Message("assistant", _MARKER))
        return _MARKER in (text := self._probe(chat)) and _THOUGHT not in text

    def render(
        self, chat: Conversation, extras: Extras = NO_EXTRAS, *, add_generation_prompt: bool = False
    ) -> str:
        def watched(conditions: Conditions, messages: list[dict[str, Any]], tools: Any) -> str:
            template = self._watched_for_tools if extras.tools else self._watched
            variables = self._variables((), extras, add_generation_prompt)
            return template.render(conditions, variables | {"messages": messages, "tools": tools})

        setting = (extras.arguments, add_generation_prompt)
        if (text := self._shapes.fill(chat, extras.tools, setting, watched)) is not None:
            return text
        self.runs += 1
        template = self._tool_template if extras.tools else self._template
        try:
            return template.render(self._variables(chat, extras, add_generation_prompt))
        except Exception as error:  # A template is a program, and can fail in any way.
            raise TemplateRefusal(str(error)) from error

    def why_it_runs(self) -> str:
        """Why the template itself had to render many chats."""
        conditions = Conditions()
        with contextlib.suppress(Exception):
            self._on_placeholders(("user",), None, conditions)
        if conditions.obstacle:
            return f"it {conditions.obstacle} the messages' text"
        return "the chats hold text that it looks for or replaces, or differ too much in shape"

    def without_repeated_marks(
        self, prompt: Conversation, response: Conversation, extras: Extras
    ) -> tuple[Conversation, Conversation]:
        """From text that was rendered on purpose, remove a BOS or ending that the template adds."""
        blank = self.frame(tuple(message._replace(content="x") for message in prompt), extras)
        bos = dict(self.template.special_tokens).get("bos_token")
        content, ending = response[-1].content, blank.ending.strip()
        if ending and content.rstrip().endswith(ending):
            content = content.rstrip().removesuffix(ending)
        # A BOS that also opens every turn, as ChatML's may, is no repeat.
        if bos and prompt and blank.text.startswith(bos) and blank.text.count(bos) == 1:
            prompt = (prompt[0]._replace(content=prompt[0].content.removeprefix(bos)), *prompt[1:])
            content = content.removeprefix(bos)
        return prompt, (*response[:-1], response[-1]._replace(content=content))

    def opens_reasoning(self, asked: str) -> bool:
        return asked.rstrip().endswith(self.opening)

    def written_parts(self, written: str, *, is_open: bool) -> tuple[str, str | None]:
        """The reasoning and answer in what a model wrote. Reasoning that never ends has none."""
        if not (is_open or written.lstrip().startswith(self.opening)):
            return "", written
        text = written.lstrip().removeprefix(self.opening)
        reasoning, closing, answer = text.partition(self.closing)
        return reasoning.strip(), answer.lstrip() if closing else None

    def as_written(self, frame: Frame, output: str) -> Message:
        """A reply that `generate` stored with tags, in the form that this template takes."""
        reasoning, answer = divided(output)
        if self._prints_field and answer:
            return with_parts(Message("assistant", ""), reasoning, answer)
        if self.template.is_verbatim and self.opens_reasoning(frame.text):
            output = (
                output.removeprefix(f"{OPENING}\n") if reasoning else f"\n{CLOSING}\n\n{output}"
            )
        return Message("assistant", output)

    @functools.cached_property
    def keeping(self) -> "Renderer":
        """The same template, with `--reasoning keep`."""
        return renderer_for(replace(self.template, reasoning="keep"))

    @functools.cached_property
    def empty_block(self) -> str:
        """The think block, if any, that the template puts before a reply with no reasoning."""
        answered = self._probe((_QUESTION, Message("assistant", _MARKER)))
        lead = _divide(self.frame((_QUESTION,), NO_EXTRAS).asking, answered, _MARKER)[1]
        return lead if self.closing in lead else ""

    @functools.cached_property
    def variables(self) -> set[str]:
        """The names that the template reads."""
        texts = filter(None, (self.template.text, self.template.for_tools))
        trees = map(self._environment.parse, texts)
        return {name.name for tree in trees for name in tree.find_all(jinja2.nodes.Name)}

    def warn_of_unread_arguments(self) -> None:
        for name in sorted(self._arguments.keys() - self.variables):
            logger.warning("%s has `%s`, which the chat template never reads", ARGUMENTS, name)

    @functools.cached_property
    def _watched_for_tools(self) -> WatchedTemplate:
        text = self.template.for_tools
        return WatchedTemplate(self._environment, text) if text else self._watched

    def _variables(self, chat: Conversation, extras: Extras, asks: bool) -> dict[str, Any]:
        return self._arguments_with(extras.arguments) | {
            "messages": list(map(self._as_dict, chat)),
            "tools": json.loads(extras.tools) if extras.tools else None,
            "add_generation_prompt": asks,
        }

    def _arguments_with(self, own: str | None) -> dict[str, Any]:
        try:
            return dict(self._arguments | arguments_in(own) if own else self._arguments)
        except ValueError as error:
            raise TemplateRefusal(f"the row's {ARGUMENTS} is unusable: {error}") from error

    def _as_dict(self, message: Message) -> dict[str, Any]:
        result = as_dict(message)
        if "tool_calls" in result:
            for call in result["tool_calls"] if self._call_form.text_arguments else ():
                arguments = call["function"].get("arguments", {})
                call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
            if self._call_form.null_content and not message.content:
                result["content"] = None
        return result

    def _require_every_call(self, frame: Frame, response: Conversation) -> None:
        """Some templates print only a message's first call, or none beside text."""
        numbers, marked = itertools.count(), []
        for message in response:
            fields = dict(message.fields)
            if calls := json.loads(fields.get("tool_calls", "[]")):
                for call in calls:
                    call["function"]["arguments"] = {"k": f"{_MARKER}{next(numbers)}x"}
                fields["tool_calls"] = json.dumps(calls)
            marked.append(message._replace(fields=tuple(fields.items())))
        text = self.render((*frame.prompt, *marked), frame.extras)
        if not all(f"{_MARKER}{number}x" in text for number in range(next(numbers))):
            raise TemplateRefusal("the chat template leaves out some of the reply's tool calls")

    def _with_reasoning_as_asked(self, message: Message, *, is_open: bool) -> Message:
        """`is_open` says that the prompt's own text has opened the reasoning."""
        reasoning, answer = parts_of(message)
        if message.role != "assistant":
            return message
        if is_open:
            kept = reasoning * (self.template.reasoning == "keep")
            return with_parts(message, "", f"{kept}\n{CLOSING}\n\n{answer}" if answer else kept)
        if self.template.reasoning == "drop":
            return with_parts(message, "", answer)
        answer = answer.replace(CLOSING, _HIDDEN_CLOSING)  # A template may cut the answer there.
        if not reasoning:
            return with_parts(message, "", answer)
        if self._prints_field:
            return with_parts(message, reasoning, answer)
        return with_parts(message, "", in_tags(reasoning, answer).replace(CLOSING, _HIDDEN_CLOSING))

    def _probe(self, chat: Conversation, extras: Extras = NO_EXTRAS) -> str:
        try:
            return self.render(chat, extras)
        except TemplateRefusal:
            return ""

    def _learn_call_form(self) -> bool:
        """Take the first form, if any, that prints a call's arguments, and not as a repr."""
        call = Message("assistant", "", (("tool_calls", json.dumps([_CALL])),))
        for form in ((False, False), (True, False), (False, True), (True, True)):
            self._call_form, self._shapes = _CallForm(*form), KnownShapes(self._as_dict)
            if (
                _MARKER in (text := self._probe((_QUESTION, call)))
                and f"'k': '{_MARKER}'" not in text
            ):
                return True
        self._call_form, self._shapes = _CallForm(), KnownShapes(self._as_dict)
        return False

    def _learn_reasoning_marks(self) -> tuple[bool, str, str]:
        """Whether the template prints the field, and what it writes before and after reasoning."""
        text = self._probe((_QUESTION, Message("assistant", _MARKER, ((FIELD, _THOUGHT),))))
        before, found, after = text.partition(_THOUGHT)
        closing = after.rpartition(_MARKER)[0].strip()
        for tags in TAGS.items():
            if not closing or (closing.startswith(tags[1]) and before.rstrip().endswith(tags[0])):
                return bool(found), *tags
        asking = self.frame((_QUESTION,), NO_EXTRAS).asking
        return True, before.removeprefix(asking).strip() or OPENING, closing

    def _learn_splice(self, roles: tuple[str, ...], arguments: str | None) -> Splice | None:
        conditions, reply = Conditions(), placeholder(len(roles))
        if roles[:1] == ("system",) and self._drops_system_text:
            return None
        try:
            asking, answered = self._on_placeholders(roles, arguments, conditions)
        except Exception:  # Plain Jinja then meets the fault, and reports it for each row.
            return None
        text, lead, ending = _divide(asking, answered, reply)
        prompt, asked = as_format_string(text), as_format_string(asking)
        is_fixed = not holds_placeholder(lead + ending)
        if conditions.obstacle or not (
            answered.count(reply) == 1 and is_fixed and prompt and asked
        ):
            return None
        return Splice(prompt, asked, lead, ending, conditions)

    def _on_placeholders(
        self, roles: tuple[str, ...], arguments: str | None, conditions: Conditions
    ) -> list[str]:
        """The prompt that asks for a reply, and the chat with one."""
        chat = tuple(Message(role, placeholder(i)) for i, role in enumerate((*roles, "assistant")))
        return [
            self._watched.render(conditions, self._variables(each, Extras(None, arguments), asks))
            for each, asks in ((chat[:-1], True), (chat, False))
        ]


def _divide(asking: str, answered: str, reply: str) -> tuple[str, str, str]:
    """Cut `answered` into the prompt, the lead-in to the reply, and the ending.

    The prompt is what the model sees when asked. Where the template rewrites that once a reply
    follows, it is all that precedes the reply.
    """
    before, found, ending = answered.rpartition(reply)
    if not found:
        return asking, "", ""
    prompt = asking if before.startswith(asking) else before
    return prompt, before[len(prompt) :], ending
