"""Pairs as text that TRL's own `DPOTrainer`, which takes no ids, turns back into the same ids.

Each part is one message of text that is already rendered, and each row brings a chat template
that only joins them. So TRL adds no turn marker, and no EOS to a response that POET cut.
"""

import numpy as np
import pyarrow as pa

from prefdata.exports.decoding import Decoder, shared_length
from prefdata.exports.sequences import Sequences
from prefdata.schema import Message, messages_column
from prefdata.shards.format import SIDES
from prefdata.spans import Mask

_JOINING_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def as_text(pairs: pa.Table, decoder: Decoder) -> tuple[dict[str, pa.Array], Mask]:
    """The columns, and the rows that TRL would tokenize or divide differently."""
    sides = {side: Sequences.of(pairs, side) for side in SIDES}
    texts: dict[str, list[str]] = {"prompt": [], "chosen": [], "rejected": []}
    inexact = np.zeros(len(pairs), bool)
    for row, boundary in enumerate(sides["chosen"].unscored.tolist()):
        wholes = [sequences.ids.row(row).tolist() for sequences in sides.values()]
        (prompt, chosen), (_, rejected) = (
            decoder.parts(ids[:boundary], ids[boundary:]) for ids in wholes
        )
        for name, text in zip(texts, (prompt, chosen, rejected), strict=True):
            texts[name].append(text)
        # TRL starts scoring where the prompt's own ids first differ from either side's.
        alone = decoder.encode(prompt)
        inexact[row] = (
            wholes != [decoder.encode(prompt + chosen), decoder.encode(prompt + rejected)]
            or min(shared_length(alone, ids) for ids in wholes) != boundary
        )
    columns = {
        name: messages_column(
            [(Message("user" if name == "prompt" else "assistant", text),) for text in column]
        )
        for name, column in texts.items()
    }
    template = pa.repeat(pa.scalar({"chat_template": _JOINING_TEMPLATE}), len(pairs))
    return columns | {"chat_template_kwargs": template}, inexact
