"""When two pairs ask the same question. Splits, exclusion, sets and every check go by this."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from prefdata.support.spans import Ints, numbers
from prefdata.table.schema import PROMPT_MAY_END_AT, QUESTION, Messages, mask_of, strings
from prefdata.table.transcripts import ASKING, JOINTS, REPLYING, transcript_turns

_MAY_HOLD_TURNS = rf"<[|｜]|<extra_id_1>|<start_of_turn>|<user>|\[INST\]|### |{ASKING}|^\s*Q\w*:"
_MARK = r"<[|｜][^<>\s]*>|<[^<>\s]*\|>|<end_of_turn>|</s>"
# A chat starts with a mark, or ends by asking for a reply. A question about marks does neither.
_IS_A_CHAT = r"(?:\A(?=\s*\W)|\A(?=.*(?:>|\]|assistant|model)\s*\Z)).*?"
_REPLY = rf"(?:<end_of_utterance>)?\s*(?<!\w){REPLYING}"
# Each finds the first user turn in a text that holds more than that.
_FIRST_TURNS = tuple(
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rf"{_IS_A_CHAT}(?:<[|｜](?i:(?:message_)?user(?:_token)?|prompter)[|｜]>"
        rf"|(?:<\|[\w|]+>|<start_of_turn>)user\b)(?:\s*(?:{_MARK}))*(.*?)(?:{_MARK}|\Z)",
        rf"{_IS_A_CHAT}<user>(.*?)</user>\s*<assistant>",
        rf"{_IS_A_CHAT}\[INST\](?:\s*<<SYS>>.*?<</SYS>>)?(.*?)\[/INST\]",
        r"\A(?:<extra_id_0>System\n.*?<extra_id_1>User\n)?(.+?)<extra_id_1>",
        r"\A(?=.*### Response:\s*\Z).*?### Instruction:(.*?)(?:### Input:(.*?))?### Response:",
        rf"\A\s*{ASKING}(.*?)(?:{_REPLY}|\Z)",
        rf"\A(?=.*{REPLYING}\s*\Z).*?(?<!\w){ASKING}(.*?){_REPLY}",
        # These marks also set out examples and choices, so only those at the ends go.
        r"\A\s*Q(?:uestion)?:(.*?)(?:\nA(?:nswer)?:)?\s*\Z",
    )
)
_LAST_PLACES = 48  # Where a prompt with an unsure end may really end.


class Opening(NamedTuple):
    """What a question may be, if the prompt goes on into words that open both replies."""

    text: str
    is_likely: bool  # A line or a sentence ends there.


def questions_of(table: pa.Table | pa.RecordBatch) -> list[str]:
    """Each pair's first user turn, without regard to case, spacing, Unicode form or turn marks."""
    return list(map(normalised, first_turns(table["prompt"])))


def question_hashes(table: pa.Table | pa.RecordBatch) -> Ints:
    if QUESTION in table.column_names:
        return numbers(table[QUESTION])
    return hashes_of(questions_of(table))


def shorter_questions(table: pa.Table) -> dict[int, list[Opening]]:
    """For each row whose prompt is just what two texts start with."""
    if PROMPT_MAY_END_AT not in table.column_names:
        return {}
    rows = zip(first_turns(table["prompt"]), table[PROMPT_MAY_END_AT].to_pylist(), strict=True)
    return {
        row: _openings(text, joint) for row, (text, joint) in enumerate(rows) if joint in JOINTS
    }


def _openings(text: str, joint: str) -> list[Opening]:
    by_lines = joint in ("paragraph", "line")
    ends = [found.start() for found in re.finditer(JOINTS[joint if by_lines else "word"], text)]
    openings = {
        normalised(text[:end]): by_lines
        or text[end - 1] in ".?!:。？！"
        or text[end : end + 1] == "\n"
        for end in reversed(ends[-_LAST_PLACES:])
    }
    return [Opening(*each) for each in openings.items() if each[0]]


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
    found = next(filter(None, (pattern.match(text) for pattern in _FIRST_TURNS)), None)
    return " ".join(found.groups("")) if found else text


def normalised(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold()
    # No white space but the space is printable, and most texts need no splitting.
    return text.strip() if text.isprintable() and "  " not in text else " ".join(text.split())


def hashes_of(questions: Iterable[str]) -> Ints:
    return np.array([xxh3_64_intdigest(each.encode()) for each in questions], np.uint64)
