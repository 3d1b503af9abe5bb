"""When two pairs ask the same question. Splits, exclusion, sets and every check go by this."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from prefdata.schema import PROMPT_MAY_END_AT, QUESTION, Messages, mask_of, strings
from prefdata.sources.messages import transcript_turns
from prefdata.support.spans import Ints, numbers

_MAY_HOLD_TURNS = r"<[|｜]|<extra_id_1>|<start_of_turn>|<user>|\[INST\]|### |(?i-u:human|user):"
_MARK = r"<[|｜][^<>\s]*>|<[^<>\s]*\|>|<end_of_turn>|</s>"
# Each finds the first user turn in text that holds a whole chat.
_FIRST_TURNS = tuple(
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"(?:<[|｜](?i:(?:message_)?user(?:_token)?|prompter)[|｜]>|(?:<\|[\w|]+>|<start_of_turn>)user\b)"
        rf"(?:\s*(?:{_MARK}))*(.*?)(?:{_MARK}|\Z)",
        r"<user>(.*?)</user>\s*<assistant>",
        r"\[INST\](?:\s*<<SYS>>.*?<</SYS>>)?(.*?)\[/INST\]",
        r"\A(?:<extra_id_0>System\n.*?<extra_id_1>User\n)?(.+?)<extra_id_1>",
        r"### Instruction:(.*?)(?:### Input:(.*?))?### Response:\s*\Z",
        r"(?:\A|[\s>])(?:### Human|USER|User):(.*?)(?:<end_of_utterance>)?"
        r"\s(?:### Assistant|ASSISTANT|Assistant):(?:.*(?i:assistant):)?\s*\Z",
        r"\A\s*(?i:human|user):(.*)",
    )
)
_LAST_PLACES = 48  # Where a prompt with an unsure end may really end.


def questions_of(table: pa.Table | pa.RecordBatch) -> list[str]:
    """Each pair's first user turn, without regard to case, spacing, Unicode form or turn marks."""
    return list(map(normalised, first_turns(table["prompt"])))


def question_hashes(table: pa.Table | pa.RecordBatch) -> Ints:
    if QUESTION in table.column_names:
        return numbers(table[QUESTION])
    return hashes_of(questions_of(table))


def shorter_questions(table: pa.Table) -> dict[int, list[str]]:
    """What else the question may be, for rows whose prompt is just what two texts start with."""
    if PROMPT_MAY_END_AT not in table.column_names:
        return {}
    rows = zip(first_turns(table["prompt"]), table[PROMPT_MAY_END_AT].to_pylist(), strict=True)
    found = {}
    for row, (text, joint) in enumerate(rows):
        ends = [match.start() for match in re.finditer(joint, text)] if joint else []
        openings = (normalised(text[:end]) for end in ends[-_LAST_PLACES:])
        found[row] = [each for each in openings if not re.fullmatch("[a-z]*", each)]
    return found


def first_turns(prompts: pa.Array | pa.ChunkedArray) -> list[str]:
    texts = strings(Messages(prompts).user_turn(last=False)).fill_null("")
    turns = texts.to_list()
    for row in np.flatnonzero(mask_of(texts.str.contains(_MAY_HOLD_TURNS))).tolist():
        turns[row] = first_turn_in(turns[row])
    return turns


def first_turn_in(text: str) -> str:
    """Of a transcript or a rendered chat that was left as one text. Any other text is itself."""
    while (inner := _inner_turn(text)).strip() and inner != text:
        text = inner
    return text


def _inner_turn(text: str) -> str:
    is_transcript = text.lstrip().startswith("Human:") or text.rstrip().endswith("\nAssistant:")
    if is_transcript and (turns := transcript_turns(text)):
        return next(turn.content for turn in turns if turn.role == "user")
    found = next(filter(None, (pattern.search(text) for pattern in _FIRST_TURNS)), None)
    return " ".join(found.groups("")) if found else text


def normalised(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold()
    # No white space but the space is printable, and most texts need no splitting.
    return text.strip() if text.isprintable() and "  " not in text else " ".join(text.split())


def hashes_of(questions: Iterable[str]) -> Ints:
    return np.array([xxh3_64_intdigest(each.encode()) for each in questions], np.uint64)
