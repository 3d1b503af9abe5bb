"""The one way from a conversation to ids, for `prepare`, `fit`, `score` and `generate`.

`Chats` renders and encodes pairs in bulk, and `ChatEncoder`, in `rows.py`, gives it one at a time.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from prefdata.formats.context import Context
from prefdata.support.spans import Ints, Mask, Spans
from prefdata.support.tally import Tally
from prefdata.table.conversation import Conversation, Message
from prefdata.table.reasoning import CLOSING, may_hold_a_tag
from prefdata.tokens.encoder import TextEncoder
from prefdata.tokens.outline import Outline, outline_of
from prefdata.tokens.places import token_places
from prefdata.tokens.renderer import Extras, Frame, Renderer, Splice, TemplateRefusal

# A pair's row; its group, whose pairs follow each other and share what they can; each side's prompt
# and response; what else the template sees; and whether its text holds control tokens on purpose.
TextPair = tuple[int, int, Sequence[tuple[Conversation, Conversation]], Extras, bool]

_LONGEST_ENDING = 200  # Characters.


class Encoded(NamedTuple):
    """A row for each chat. Places count from the start of its response."""

    prompts: Spans
    responses: Spans
    ending_lengths: Ints
    answer_starts: Ints
    context: Context
    stepped_back: Mask  # The prompt is shorter than its own tokens.


class Chats:
    """The distinct prompts and chats of some pairs, as text.

    Prompt 0 and chat 0 are empty, in a group of their own, and stand for what was refused.
    """

    def __init__(self, renderer: Renderer, rows: int, *, to_train_on: bool = False) -> None:
        """What is only scored is never refused for text that the template loses."""
        self.renderer = renderer
        self._refuses_losses = to_train_on and renderer.template.reasoning == "auto"
        self.side_chats = np.zeros((rows, 2), np.int64)
        self.refusals: list[str | None] = [None] * rows
        self.prompts, self.prompt_group = [""], [-1]
        self.texts, self.endings, self.chat_prompt = [""], [""], [0]
        self.outlines: dict[int, Outline] = {}  # Of the chats that are not plain.
        # Within a group, each prompt has a number, a frame, and the responses rendered in it.
        self._seen: dict[object, tuple[int, Frame, list[Conversation], list[int]]] = {}

    def add(self, pairs: Iterable[TextPair], tally: Tally) -> None:
        last_group = -1
        for row, group, sides, extras, is_prerendered in pairs:
            if group != last_group:
                self._seen, last_group = {}, group
            try:
                if is_trajectory := len(sides[0][1]) > 1 or len(sides[-1][1]) > 1:
                    given, sides = list(sides), [(p, _up_to_last_reply(r)) for p, r in sides]
                    tally.count("changed", "trailing_context_left_out", sides != given)
                if is_prerendered:
                    given = list(sides)
                    sides = [self.renderer.without_repeated_marks(*side, extras) for side in given]
                    tally.count("changed", "repeated_bos_or_eos_removed", sides != given)
                self.side_chats[row] = [
                    self._chat(*side, extras, group, is_trajectory) for side in sides
                ]
            except TemplateRefusal as refusal:
                self.refusals[row] = str(refusal)

    def _chat(
        self,
        prompt: Conversation,
        response: Conversation,
        extras: Extras,
        group: int,
        is_trajectory: bool,
    ) -> int:
        if (entry := self._seen.get((prompt, extras))) is None:
            frame = self.renderer.frame(prompt, extras)
            entry = self._seen[prompt, extras] = (len(self.prompts), frame, [], [])
            self.prompts.append(frame.text)
            self.prompt_group.append(group)
        number, frame, known_responses, known_chats = entry
        if response in known_responses:
            return known_chats[known_responses.index(response)]
        if is_trajectory or not _is_plain(frame, response[0]):
            text, outline = _outlined(self.renderer, frame, response, is_trajectory)
            if outline.loses_text and self._refuses_losses:
                raise TemplateRefusal(
                    "the chat template leaves out some of the reply's text or reasoning. Pass "
                    "another --chat-template, or --reasoning template to do without that text"
                )
            self.outlines[len(self.texts)] = outline
        else:
            text = self.renderer.chat(frame, response)
        known_responses.append(response)
        known_chats.append(len(self.texts))
        self.texts.append(text)
        self.endings.append(frame.ending)
        self.chat_prompt.append(number)
        return known_chats[-1]

    def encode(self, encoder: TextEncoder, tally: Tally, *, for_sft: bool = False) -> Encoded:
        """Fine-tuning must teach all that a model has to write, an empty think block included."""
        chat_prompt = np.array(self.chat_prompt)
        groups = np.array(self.prompt_group)[chat_prompt] + 1
        if self.renderer.template.reasoning == "auto" and self.renderer.empty_block and not for_sft:
            self._leave_empty_blocks_unscored(groups, tally)
        encoded = encoder.encode(self.prompts + self.texts, tally)
        prompts, chats = encoded[chat_prompt], encoded[len(self.prompts) :]

        # A prompt's last characters can merge into a response's first token. The boundary then
        # moves back for the whole group, so that its sides still share one prompt.
        step_back = np.zeros(groups.max() + 1, np.int64)
        np.maximum.at(step_back, groups, prompts.sizes - prompts.common_prefix(chats))
        boundaries = np.maximum(0, prompts.sizes - step_back[groups])
        responses = chats.skip(boundaries)

        if self.renderer.template.is_verbatim:
            self.endings = _own_endings(self.texts, self.renderer.control_tokens, self.endings)
        answer_starts, stretches = np.zeros(len(chats), np.int64), []
        wanted = {chat: (each.answer_start, *each.context) for chat, each in self.outlines.items()}
        for chat, places in token_places(self.texts, chats, wanted, encoder).items():
            outline, boundary = self.outlines[chat], boundaries[chat]
            answer_starts[chat] = max(0, places[outline.answer_start] - boundary)
            bounds = [max(0, places[place] - boundary) for place in outline.context]
            stretches += [(chat, *pair) for pair in zip(bounds[::2], bounds[1::2], strict=True)]
        ending_lengths = _ending_lengths(responses, self.endings, encoder)
        context = Context.of_stretches(len(chats), stretches)
        return Encoded(
            prompts.head(boundaries),
            responses,
            ending_lengths,
            answer_starts,
            context,
            boundaries < prompts.sizes,
        )

    def _leave_empty_blocks_unscored(self, groups: Ints, tally: Tally) -> None:
        """Scored, one teaches not to think. Where no reply thinks, it joins the prompt."""
        block, chats = self.renderer.empty_block, zip(self.texts, self.chat_prompt, strict=True)
        has_it = np.array([text.startswith(block, len(self.prompts[p])) for text, p in chats])
        has_it[[chat for chat, outline in self.outlines.items() if outline.context]] = False
        moved = np.flatnonzero(~np.isin(groups, groups[~has_it])).tolist()
        tally.count("figures", "empty_reasoning_in_prompt", len(moved))
        for prompt in {self.chat_prompt[chat] for chat in moved}:
            self.prompts[prompt] += block
        for chat in self.outlines.keys() & moved:
            doubts = set(self.outlines[chat].doubts) - {"empty_reasoning_scored"}
            self.outlines[chat] = self.outlines[chat]._replace(doubts=tuple(sorted(doubts)))


def _outlined(
    renderer: Renderer, frame: Frame, response: Conversation, is_trajectory: bool
) -> tuple[str, Outline]:
    def by(own: Renderer) -> tuple[str, Outline]:
        text = own.chat(frame, response)
        return text, outline_of(own, frame, response, text, is_trajectory=is_trajectory)

    text, outline = by(renderer)
    is_harmed = outline.lost or outline.is_altered or "reasoning_misplaced" in outline.doubts
    if is_harmed and renderer.template.reasoning == "auto":
        return by(renderer.keeping)
    return text, outline


def outline_of_splice(splice: Splice) -> Outline:
    """For any reply with no reasoning. Both sides have one lead, so its place does not matter."""
    doubts = {
        "prompt_differs_at_inference": splice.asking != splice.prompt,
        "empty_reasoning_scored": CLOSING in splice.lead,
    }
    return Outline(doubts=tuple(name for name, holds in doubts.items() if holds))


def _is_plain(frame: Frame, reply: Message) -> bool:
    """Whether the reply was spliced in as it is, with nothing to find in it or to warn of."""
    if not (splice := frame.splice) or reply.fields or may_hold_a_tag(reply.content):
        return False
    is_as_asked = frame.asking is frame.text and CLOSING not in splice.lead
    return is_as_asked and splice.conditions.allow(reply.content)


def _up_to_last_reply(response: Conversation) -> Conversation:
    last = max(place for place, message in enumerate(response) if message.role == "assistant")
    return response[: last + 1]


def _own_endings(texts: list[str], control_tokens: list[str], added: list[str]) -> list[str]:
    """With no template, a reply's ending is the control tokens with which its text ends."""
    if not control_tokens:
        return added
    ending = re.compile(rf"(?:(?:{'|'.join(map(re.escape, control_tokens))})\s*)+\Z")
    found = (ending.search(text[-_LONGEST_ENDING:]) for text in texts)
    return [own[0] if own else other for own, other in zip(found, added, strict=True)]


def _ending_lengths(responses: Spans, texts: list[str], encoder: TextEncoder) -> Ints:
    """How many tokens of its ending each response ends with."""
    lengths = np.zeros(len(responses), np.int64)
    distinct = {ending: number for number, ending in enumerate(dict.fromkeys(texts))}
    endings = np.fromiter(map(distinct.__getitem__, texts), np.int64)
    for ending, number in distinct.items():
        rows = np.flatnonzero(endings == number)
        lengths[rows] = responses[rows].common_suffix(encoder.reference_ids(ending))
    return lengths
