"""Signs in a file's first rows that the layout which fits its column names would misread it."""

from typing import Any

from prefdata.sources.layouts import Binding, plain_name
from prefdata.sources.layouts.base import Row
from prefdata.sources.layouts.prompts import PROMPT_NAMES
from prefdata.sources.messages import is_saved_messages, transcript_turns


def _single_responses(binding: Binding, sample: list[Row]) -> str | None:
    if binding.layout.name != "ranked":
        return None
    values = _cells(sample, "responses")
    if any(not isinstance(value, str) or value.lstrip()[:1] in "[{" for value in values):
        return None
    return (
        f"{sample[0].name('responses')} holds one response to a row, as in data for fine-tuning. "
        "prefdata needs two responses to one prompt, and which is better."
    )


def _unnamed_prompt(binding: Binding, sample: list[Row]) -> str | None:
    """Plain replies beside a column of prose: that column is probably their prompt."""
    sides = [role for role in ("chosen", "response_a") if role in binding.paths]
    if not sides or sample[0].habits.has_prompt or ("prompt", "") in sample[0].options.columns:
        return None
    texts = (value for value in _cells(sample, sides[0]) if isinstance(value, str))
    has_plain = any(not (is_saved_messages(text) or transcript_turns(text)) for text in texts)
    prose = [c for c in binding.riders if any(_is_prose(row.record[c]) for row in sample)]
    if not (has_plain and prose):
        return None
    return (
        f"no column is named as a prompt. If {prose[0]!r} holds it, pass --column "
        f"prompt={prose[0]}; if both responses start with it, pass --column prompt=."
    )


def _sides_that_point_elsewhere(binding: Binding, sample: list[Row]) -> str | None:
    if "chosen" not in binding.paths or sample[0].options.layout:
        return None
    labels = [str(value) for value in _cells(sample, "chosen")]
    lists = [c for c in binding.riders if str(sample[0].record[c]).startswith("[")]
    if not (set(labels) <= set(binding.riders) or (lists and all(map(str.isdigit, labels)))):
        return None
    return (
        f"{sample[0].name('chosen')} seems to point to a response, not to hold one. Pass --layout "
        "winner if it names one of two columns, or --layout pairs if it is the response."
    )


def _a_third_response(binding: Binding, sample: list[Row]) -> str | None:
    if "response_b" not in binding.paths or sample[0].options.layout:
        return None
    second = plain_name(binding.paths["response_b"][0])
    third = second[:-1] + chr(ord(second[-1]) + 1)
    if third not in map(plain_name, binding.riders):
        return None
    return f"`{third}` would be ignored. Put all responses in one list, or pass --layout winner."


def _already_augmented(binding: Binding, sample: list[Row]) -> str | None:
    if not {"chosen_prompt", "rejected_prompt"} <= set(binding.riders):
        return None
    return (
        "each side has a prompt of its own, as after Rc-BT or LIFT, and the labels would be wrong "
        "under the shared one. Read the pairs from before that step."
    )


# Each returns what is wrong and what to do, or None.
DOUBTS = (
    _already_augmented,
    _single_responses,
    _sides_that_point_elsewhere,
    _a_third_response,
    _unnamed_prompt,
)


def unused_column(binding: Binding, sample: list[Row]) -> str | None:
    """A warning of a column that rides along, though its name says that it shapes the prompt."""
    for column in binding.riders:
        if column == "chat_template_kwargs" and any(row.record[column] for row in sample):
            return (
                f"`{column}` is not passed to the chat template. Set those values in the template"
            )
        if plain_name(column) in PROMPT_NAMES and "prompt" in binding.paths:
            cells = zip(
                (row.record[column] for row in sample), _cells(sample, "prompt"), strict=True
            )
            if any(_is_prose(text) and text not in str(prompt) for text, prompt in cells):
                return (
                    f"the prompt is {sample[0].name('prompt')}, and `{column}` is not part of it. "
                    f"To add that after the prompt, pass --column input={column}"
                )
    return None


def _cells(sample: list[Row], role: str) -> list[Any]:
    return [row.record[row.paths[role][0]] for row in sample]


def _is_prose(value: Any) -> bool:
    is_text = isinstance(value, str) and not is_saved_messages(value)
    return is_text and (" " in value.strip() or not value.isascii())
