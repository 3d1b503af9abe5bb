"""A tokenizer and its chat template as plain data, which a worker can use without transformers."""

import hashlib
from dataclasses import dataclass, field

from prefdata.shards.manifest import TokenizerEntry


@dataclass(frozen=True)
class ChatTokenizer:
    name: str
    fingerprint: str
    json_sha256: str
    template: str = field(repr=False)
    tool_template: str | None = field(repr=False)  # Used instead for chats that define tools.
    template_date: str
    special_tokens: tuple[tuple[str, str], ...]
    added_tokens: tuple[tuple[str, bool], ...] = field(repr=False)  # (text, whether special)
    json: str = field(repr=False, compare=False)
    use_fastokens: bool = True

    def entry(self) -> TokenizerEntry:
        templates = self.template + (self.tool_template or "")
        return {
            "name": self.name,
            "fingerprint": self.fingerprint,
            "chat_template": self.template,
            "template_fingerprint": hashlib.sha256(templates.encode()).hexdigest(),
            "template_date": self.template_date,
            "special_tokens": dict(self.special_tokens),
        }

    @staticmethod
    def from_entry(entry: TokenizerEntry, tokenizer_json: str) -> "ChatTokenizer":
        """What a prepared folder keeps: enough to render chats that have no tools."""
        return ChatTokenizer(
            name=entry["name"],
            fingerprint=entry["fingerprint"],
            json_sha256=hashlib.sha256(tokenizer_json.encode()).hexdigest(),
            template=entry["chat_template"],
            tool_template=None,
            template_date=entry["template_date"],
            special_tokens=tuple(entry["special_tokens"].items()),
            added_tokens=(),
            json=tokenizer_json,
        )
