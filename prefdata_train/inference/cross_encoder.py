"""`--chat-template pair`: a cross-encoder reads the prompt and the reply as two plain texts."""

from collections.abc import Sequence
from typing import Any

from prefdata.tokens.renderer import Extras
from prefdata.tokens.rows import Chat, Skip, StoredMessages


class PairEncoder:
    def __init__(self, tokenizer: Any, *, allow_control_tokens: bool) -> None:
        self._tokenizer, added = tokenizer, tokenizer.added_tokens_decoder.values()
        self._refused = [t.content for t in added if t.special and not allow_control_tokens]

    def reply_type(self) -> int | None:
        """The token type of a reply, if the model takes types."""
        types = self._tokenizer("a", "b").get("token_type_ids")
        return types[-1] if types else None

    def chats(
        self, sides: Sequence[tuple[StoredMessages, StoredMessages]], extras: Extras
    ) -> list[Chat]:
        return [self._chat(prompt, _joined(reply)) for prompt, reply in sides]

    def _chat(self, prompt: StoredMessages, reply: str) -> Chat:
        question = _joined(prompt)
        if any(token in text for token in self._refused for text in (question, reply)):
            raise Skip("control_token_in_text")
        encoded = self._tokenizer(question, reply, truncation=False, verbose=False)
        ids = tuple(encoded["input_ids"])
        inside = [place for place, part in enumerate(encoded.sequence_ids()) if part == 1]
        if not inside:
            raise Skip("empty_response")
        return Chat(ids[: inside[0]], ids[inside[0] : inside[-1] + 1], ids[inside[-1] + 1 :])


def _joined(messages: StoredMessages) -> str:
    return "\n\n".join(message["content"] for message in messages)
