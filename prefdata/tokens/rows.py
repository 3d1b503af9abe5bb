"""`Chats` for one row at a time, with a tokenizer that transformers has loaded."""

import functools
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from prefdata.errors import PrefdataError
from prefdata.support.tally import Tally
from prefdata.table.conversation import Message, from_stored
from prefdata.table.reasoning import in_tags
from prefdata.tokens.chats import Chats
from prefdata.tokens.encoder import LoadedEncoder
from prefdata.tokens.rendered import RENDERED
from prefdata.tokens.renderer import Extras, TemplateRefusal, renderer_for
from prefdata.tokens.template import ARGUMENTS, chat_template_of, template_facts

Ids = tuple[int, ...]
StoredMessages = Sequence[Mapping[str, Any]]
# What a model must be tested with, beside its template, if it was trained with it.
TERMS = (ARGUMENTS, "reasoning", "reply_ending")


class Skip(Exception):
    """A row that gets no ids. The message is the reason that it is counted under."""


class Chat(NamedTuple):
    """Joined, the first three are the ids of the whole conversation."""

    prompt: Ids
    body: Ids
    ending: Ids  # What the template writes after a reply.
    context: frozenset[int] = frozenset()  # The places in `body` that are not the assistant's.


def extras_of(row: Mapping[str, Any]) -> Extras:
    arguments = row.get(ARGUMENTS)
    if isinstance(arguments, list) and all(isinstance(each, tuple) for each in arguments):
        arguments = dict(arguments)  # Arrow's map.
    is_json = isinstance(arguments, str | None)
    return Extras(row.get("tools"), arguments if is_json else json.dumps(arguments, default=str))


class ChatEncoder:
    def __init__(
        self, tokenizer: Any, terms: Mapping[str, Any], *, allow_control_tokens: bool = False
    ) -> None:
        """`terms` are as in a manifest's `tokenizer`. The template defaults to the tokenizer's."""
        facts = {**terms, **template_facts(tokenizer)}
        if "chat_template" in terms:
            facts["templates"] = {"default": terms["chat_template"]}
        self.template = chat_template_of(facts, tokenizer.name_or_path, terms["template_date"])
        self.tokenizer, self.reply_ending = tokenizer, str(terms.get("reply_ending", ""))
        self.renderer, self._encoder = renderer_for(self.template), LoadedEncoder(tokenizer)
        self.doubts: Counter[str] = Counter()  # Of all the chats so far.
        self._allows_control_tokens = allow_control_tokens

    def chats(
        self, sides: Sequence[tuple[StoredMessages, StoredMessages]], extras: Extras
    ) -> list[Chat]:
        """The prompt and response of one side or both, as `prepare` would tokenize that pair."""
        read = [(tuple(map(from_stored, p)), tuple(map(from_stored, r))) for p, r in sides]
        messages = [message for prompt, response in read for message in (*prompt, *response)]
        chats, tally = Chats(self.renderer, 1), Tally("encode")
        chats.add([(0, 0, read, extras, self._is_prerendered(messages, extras))], tally)
        if chats.refusals[0] is not None:
            raise Skip("template_refused")
        encoded, found = chats.encode(self._encoder, tally), []
        self.doubts.update(doubt for outline in chats.outlines.values() for doubt in outline.doubts)
        for chat in chats.side_chats[0, : len(sides)]:
            prompt, response = (tuple(part.row(chat).tolist()) for part in encoded[:2])
            body = len(response) - encoded.ending_lengths[chat]
            found.append(
                Chat(prompt, response[:body], response[body:], encoded.context.places(chat))
            )
        return found

    def asking(self, prompt: StoredMessages, extras: Extras) -> Ids:
        """The ids after which a policy writes its reply."""
        renderer, messages = self.renderer, tuple(map(from_stored, prompt))
        try:
            if self._is_prerendered(messages, extras):
                no_reply = (Message("assistant", ""),)
                messages, _ = renderer.without_repeated_marks(messages, no_reply, extras)
            text = renderer.render(messages, extras, add_generation_prompt=True)
        except TemplateRefusal as refusal:
            raise Skip("template_refused") from refusal
        return tuple(self._encoder.reference_ids(text))

    def reply_text(self, asked: Ids, written: Sequence[int]) -> str:
        """What a policy wrote, with no special token, and with any reasoning in the usual tags."""
        tokenizer = self.tokenizer
        is_open = self.renderer.opens_reasoning(tokenizer.decode(asked))
        reasoning, answer = self.renderer.written_parts(tokenizer.decode(written), is_open=is_open)
        if not reasoning and answer == tokenizer.decode(written):
            return str(tokenizer.decode(written, skip_special_tokens=True)).strip()
        specials = [re.escape(text) for text, special in self.template.added_tokens if special]
        bare = functools.partial(re.compile("|".join(specials)).sub, "")
        return in_tags(bare(reasoning), answer and bare(answer)).strip()

    def as_response(self, prompt: StoredMessages, output: str, extras: Extras) -> StoredMessages:
        """Undo `reply_text`. With no template, a reply gets the ending that training's text had."""
        try:
            frame = self.renderer.frame(tuple(map(from_stored, prompt)), extras)
        except TemplateRefusal as refusal:
            raise Skip("template_refused") from refusal
        role, content, fields = self.renderer.as_written(frame, output)
        return [{"role": role, "content": content + self.reply_ending, **dict(fields)}]

    def ending(self) -> Ids:
        """What ends an ordinary reply."""
        question = [{"role": "user", "content": "Text"}]
        reply = [{"role": "assistant", "content": "Text" + self.reply_ending}]
        try:
            return self.chats([(question, reply)], Extras())[0].ending
        except Skip as reason:
            raise PrefdataError(
                f"The chat template fails on a simple chat ({reason}). Pass --chat-template."
            ) from reason

    def ending_text(self) -> str:
        return self.renderer.frame((Message("user", "Text"),), Extras()).ending

    def _is_prerendered(self, messages: Sequence[Message], extras: Extras) -> bool:
        if self.template.is_verbatim:
            return False
        parts = (text for m in messages for text in (m.content, *dict(m.fields).values()))
        text = "\0".join([extras.tools or "", *parts])
        found = any(token in text for token in self.renderer.control_tokens)
        if not self._allows_control_tokens:
            first = next((message.content for message in messages if message.role == "user"), "")
            if self.renderer.marks_turns and re.match(RENDERED, first):
                raise Skip("rendered_already")
            if found:
                raise Skip("control_token_in_text")
        return found
