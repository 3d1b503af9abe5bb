"""Pairs under the wrong prompt. A model that reads prompts should lose its verdicts here."""

import numpy as np
import pyarrow as pa

from prefdata.evalsets.rows import Options
from prefdata.steps.lift import EMPTY_PROMPT
from prefdata.support.draws import uniform
from prefdata.support.tally import Tally
from prefdata.table.conversation import Message
from prefdata.table.schema import messages_column, with_column


def empty_prompt(part: pa.Table, options: Options, tally: Tally) -> pa.Table:
    prompt = messages_column([(Message("user", EMPTY_PROMPT),)])
    if "tools" in part.column_names:
        part = with_column(part, "tools", pa.nulls(len(part), pa.string()))
    return with_column(part, "prompt", prompt.take(np.zeros(len(part), int)))


def random_prompt(part: pa.Table, options: Options, tally: Tally) -> pa.Table:
    """Put a part's distinct prompts in a random ring, and give each row the next one."""
    draws = uniform(part["prompt_id"].to_pylist(), options.seed, "evalset/random-prompt")
    _, first_rows, places = np.unique(draws, return_index=True, return_inverse=True)
    if len(first_rows) == 1:
        tally.count("skipped", "no_other_prompt", len(part))
        return part[:0]
    lenders = np.roll(first_rows, -1)[places]
    for name in {"prompt", "tools"} & set(part.column_names):
        part = with_column(part, name, part[name].take(lenders))
    return part
