"""From messages to ids, by the model's own tokenizer and chat template."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from prefdata.errors import PrefdataError, require
from prefdata.tokens.template_file import read_template
from prefdata_train.evaluation.common import ModelSettings

Messages = Sequence[Mapping[str, Any]]
Ids = tuple[int, ...]

_MARKER = [{"role": "assistant", "content": "PrefdataReplyMarker"}]


class Skip(Exception):
    """A row that gets no result. The message is the reason that it is counted under."""


class Chat(NamedTuple):
    """Joined, these are the ids of the whole conversation."""

    prompt: Ids
    body: Ids
    ending: Ids  # What the template writes after a reply.


class ChatEncoder:
    def __init__(self, tokenizer: Any, settings: ModelSettings) -> None:
        self.tokenizer = tokenizer
        self.is_pair = settings.chat_template == "pair"
        if settings.chat_template and not self.is_pair:
            tokenizer.chat_template = read_template(settings.chat_template)
        require(
            self.is_pair or tokenizer.chat_template,
            f"{settings.model} has no chat template. Pass --chat-template with a Jinja file, with "
            "`plain` for User: and Assistant: turns, or with `pair` for a cross-encoder.",
        )
        try:
            self._today = datetime.datetime.fromisoformat(settings.template_date)
        except ValueError as error:
            raise PrefdataError("Write --template-date as YYYY-MM-DD.") from error
        added = tokenizer.added_tokens_decoder.values()
        self._controls = [
            t.content for t in added if t.special and not settings.allow_control_tokens
        ]
        question = [{"role": "user", "content": "Question"}]
        try:
            self.ending = self.chats(question, [_MARKER], None)[0].ending
        except Skip as error:
            raise PrefdataError(
                f"The chat template fails on a simple chat ({error.__cause__ or error})"
                ". Pass another with --chat-template."
            ) from error

    def asking(self, prompt: Messages, tools: str | None) -> Ids:
        """The ids after which a policy writes its reply."""
        self._check(prompt, tools)
        return self._ids(self._render(prompt, tools, ask=True))

    def chats(self, prompt: Messages, replies: Sequence[Messages], tools: str | None) -> list[Chat]:
        """One prompt with each reply. As in training, all of them start at the same token."""
        self._check([*prompt, *(message for reply in replies for message in reply)], tools)
        if self.is_pair:
            return [self._text_pair(prompt, reply) for reply in replies]
        asking, marked = (
            self._render(prompt, tools, ask=True),
            self._render([*prompt, *_MARKER], tools),
        )
        before, found, after = marked.rpartition(_MARKER[0]["content"])
        if not found:
            raise Skip("template_refused")
        opening = self._ids(asking if before.startswith(asking) else before)
        wholes = [self._ids(self._render([*prompt, *reply], tools)) for reply in replies]
        # A prompt's last characters can merge into a reply's first token.
        start = min(shared_length(opening, whole) for whole in wholes)
        backwards = self._ids(after)[::-1]
        ends = (len(whole) - shared_length(backwards, whole[start:][::-1]) for whole in wholes)
        return [
            Chat(whole[:start], whole[start:end], whole[end:])
            for whole, end in zip(wholes, ends, strict=True)
        ]

    def reply_type(self) -> int | None:
        """The token type of a reply, for a cross-encoder that takes types."""
        types = self.tokenizer("a", "b").get("token_type_ids") if self.is_pair else None
        return types[-1] if types else None

    def _text_pair(self, prompt: Messages, reply: Messages) -> Chat:
        question = "\n\n".join(message["content"] for message in prompt)
        encoded = self.tokenizer(question, reply[0]["content"], truncation=False, verbose=False)
        ids = tuple(encoded["input_ids"])
        inside = [place for place, part in enumerate(encoded.sequence_ids()) if part == 1]
        if not inside:
            raise Skip("empty_response")
        return Chat(ids[: inside[0]], ids[inside[0] : inside[-1] + 1], ids[inside[-1] + 1 :])

    def _check(self, messages: Messages, tools: str | None) -> None:
        text = "\0".join(filter(None, [tools, *(v for m in messages for v in m.values())]))
        if any(token in text for token in self._controls):
            raise Skip("control_token_in_text")

    def _render(self, messages: Messages, tools: str | None, *, ask: bool = False) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                [_for_template(message) for message in messages],
                tools=json.loads(tools) if tools else None,
                add_generation_prompt=ask,
                tokenize=False,
                strftime_now=self._today.strftime,
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise Skip("template_refused") from error
        return text

    def _ids(self, text: str) -> Ids:
        encoded = self.tokenizer(text, add_special_tokens=False, truncation=False, verbose=False)
        return tuple(encoded["input_ids"])


def shared_length(first: Ids, second: Ids) -> int:
    """How many leading ids the two have in common."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _for_template(message: Mapping[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in message.items() if value is not None}
    if "tool_calls" in fields:
        fields["tool_calls"] = json.loads(fields["tool_calls"])
    if "reasoning_content" in fields:
        fields["thinking"] = fields["reasoning_content"]
    return fields
