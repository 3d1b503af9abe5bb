"""Well-known data, each as the options that a user would otherwise give."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from prefdata.io.fields import find_field
from prefdata.layouts.base import Record
from prefdata.recognition.contents import Contents

_BELOW_ZERO_IS_FIRST = ("<0", ">0", "0")


@dataclass(frozen=True)
class KnownSet:
    layout: str
    signature: tuple[str, ...]  # The fields that give it away.
    columns: Mapping[str, str]
    winner_values: tuple[str, ...] = ()
    has_marked_turns: bool = False
    restatements: tuple[str, ...] = ()  # Columns that only say what its label does.
    title: str | None = None  # A field that the people who labelled it saw above the prompt.


KNOWN_SETS = {
    "HelpSteer 3": KnownSet(
        "winner",
        ("context", "response1", "response2", "overall_preference"),
        {"winner": "overall_preference"},
        _BELOW_ZERO_IS_FIRST,
    ),
    "HelpSteer 2, preferences": KnownSet(
        "winner",
        ("prompt", "response_1", "response_2", "preference_strength"),
        {"winner": "preference_strength"},
        _BELOW_ZERO_IS_FIRST,
        has_marked_turns=True,
    ),
    # It has five ratings, so the user must name one.
    "HelpSteer 2, ratings": KnownSet(
        "rated", ("prompt", "response", "helpfulness", "verbosity"), {}, has_marked_turns=True
    ),
    "Arena": KnownSet(
        "winner", ("winner_model_a", "winner_model_b"), {}, restatements=("winner_tie",)
    ),
    "SHP": KnownSet(
        "winner",
        ("history", "human_ref_A", "human_ref_B", "labels"),
        {"prompt": "history", "winner": "labels"},
        ("1", "0"),
        restatements=("score_A", "score_B", "score_ratio"),
    ),
    "WebGPT": KnownSet(
        "winner", ("question.full_text", "answer_0", "answer_1"), {"prompt": "question.full_text"}
    ),
    "OpenAI's summaries": KnownSet(
        "ranked",
        ("info", "summaries", "choice"),
        {"prompt": "info.post|article", "responses": "summaries", "winner": "choice"},
        ("0", "1"),
        title="info.title",
    ),
    "Bedrock": KnownSet(
        "ranked",
        ("messages.-1.candidates",),
        {"prompt": "messages.:-1", "responses": "messages.-1.candidates"},
    ),
    "Label Studio": KnownSet("winner", ("data", "annotations"), {"winner": "annotations"}),
    "ms-swift, query": KnownSet("pairs", ("response", "rejected_response"), {"chosen": "response"}),
    "ms-swift": KnownSet("pairs", ("messages", "rejected_response"), {"chosen": "messages"}),
    "ms-swift, whole": KnownSet("pairs", ("messages", "rejected_messages"), {"chosen": "messages"}),
}


def known_set(records: Sequence[Record]) -> KnownSet | None:
    def has(name: str) -> bool:
        field = find_field(name, records[0])
        return field is not None and (not field.keys or bool(Contents(field, records).values))

    return next((known for known in KNOWN_SETS.values() if all(map(has, known.signature))), None)


def is_known_header(names: Iterable[str]) -> bool:
    columns = list(names)
    signatures = (known.signature for known in KNOWN_SETS.values() if len(known.signature) > 1)
    return any(all(find_field(name, columns) for name in each) for each in signatures)
