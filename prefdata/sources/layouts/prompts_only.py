"""An evaluation set read for its prompts alone, whatever else its rows hold."""

from collections.abc import Iterator

from prefdata.sources.layouts.base import Layout, Pair, Row
from prefdata.sources.layouts.prompts import NO_REPLY, PROMPT_NAMES, prompt_of
from prefdata.sources.messages import conversation_of


def _pairs(row: Row) -> Iterator[Pair]:
    value = row.get("prompt")
    if isinstance(value, list) and value and isinstance(value[0], str):  # MT-Bench's `turns`
        yield Pair(conversation_of(value[0], "user", row.name("prompt")), NO_REPLY, NO_REPLY)
    else:
        yield Pair(prompt_of(row), NO_REPLY, NO_REPLY)


LAYOUT = Layout(
    name="prompts",
    roles={"prompt": (*PROMPT_NAMES, "turns", "chosen", "conversation_a"), "input": ("input",)},
    needs=[("prompt",)],
    pairs=_pairs,
)
