"""Pairs as text that TRL's own `DPOTrainer`, which takes no ids, turns back into the same ids.

Each part is one message of text that is already rendered, and each row brings a chat template
that only joins them. So TRL adds no turn marker, and no EOS to a response that POET cut.
"""

import dataclasses

import numpy as np
import pyarrow as pa

from prefdata.exports.sequences import Sequences
from prefdata.formats.packs import SIDES
from prefdata.support.spans import Mask
from prefdata.support.tally import Tally
from prefdata.table.conversation import Message
from prefdata.table.schema import messages_column, with_column
from prefdata.tokens.decoder import Decoder
from prefdata.tokens.encoder import Encoder
from prefdata.tokens.tokenizer import ChatTokenizer

# For a model with a processor, TRL first turns each content into a list of parts.
_JOINING_TEMPLATE = (
    "{% for message in messages %}{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for part in message['content'] %}{{ part['text'] }}{% endfor %}{% endif %}"
    "{% endfor %}"
)


class TrlText:
    def __init__(self, tokenizer: ChatTokenizer, fastokens: bool) -> None:
        fastokens = fastokens and tokenizer.use_fastokens
        self._encoder = Encoder(dataclasses.replace(tokenizer, use_fastokens=fastokens))
        self._decoder = Decoder(tokenizer.json)

    def add_to(self, pairs: pa.Table) -> tuple[pa.Table, Mask]:
        """The pairs with TRL's columns, and the rows that it would tokenize or divide otherwise."""
        sides = {side: Sequences.of(pairs, side) for side in SIDES}
        texts: dict[str, list[str]] = {}
        for side, sequences in sides.items():
            prompts, scored = sequences.prompts, sequences.scored
            parts = [
                self._decoder.parts(prompts.row(row).tolist(), scored.row(row).tolist())
                for row in range(len(pairs))
            ]
            texts |= {"prompt": [part[0] for part in parts], side: [part[1] for part in parts]}

        alone = self._encoder.encode(texts["prompt"], Tally("export"))
        exact, boundaries = np.ones(len(pairs), bool), []
        for side, sequences in sides.items():
            chats = list(map(str.__add__, texts["prompt"], texts[side]))
            exact &= self._encoder.encode(chats, Tally("export")).equals(sequences.ids)
            boundaries.append(alone.common_prefix(sequences.ids))
        # TRL starts scoring where the prompt's own ids first differ from either side's.
        exact &= np.minimum(*boundaries) == sides["chosen"].unscored

        for name, column in texts.items():
            role = "user" if name == "prompt" else "assistant"
            pairs = with_column(pairs, name, messages_column([(Message(role, t),) for t in column]))
        template = pa.repeat(pa.scalar({"chat_template": _JOINING_TEMPLATE}), len(pairs))
        return with_column(pairs, "chat_template_kwargs", template), ~exact
