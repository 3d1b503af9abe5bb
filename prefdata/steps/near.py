"""Near-duplicate prompts, by MinHash of their 5-character pieces.

Each part of the data sends in a short signature for each prompt. Sorting them by a window of the
signature makes neighbours of similar prompts, and neighbours whose whole signatures agree enough
are joined. So the work grows with the number of prompts, however many of them share a template.
The sorts go through the disk, and only a number for each prompt stays in memory.
"""

import base64
import functools
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from rensa import RMinHash

from prefdata.steps.settings import NearSettings
from prefdata.support.sorting import Records, Spool, in_order
from prefdata.support.spans import Ints, numbers, offsets_of, owners_of
from prefdata.support.tally import Tally
from prefdata.table.questions import hashes_of, normalised, questions_of
from prefdata.table.schema import ORDER, PROMPT_GROUP, Messages, strings, with_column

MINHASH_VERSION = RMinHash.ALGORITHM_VERSION
_PIECE = 5
_SLOTS = 128  # Each keeps one byte of a minimum, so unrelated ones agree 1 time in 256.
_WINDOW, _STRIDE = 8, 2
_MUST_AGREE = 3  # Slots at the start of a window, for neighbours to be compared.
_AT_ONCE = 1 << 19  # Characters that are hashed.
_PROMPT = np.dtype([("hash", "<u8"), ("order", "<i8"), ("signature", "u1", _SLOTS)])
_ODD = np.uint64(0x9E3779B97F4A7C15)


def sign_prompts(table: pa.Table, settings: NearSettings) -> str:
    """Each distinct prompt's hash, first place in the input and signature."""
    texts, turns, hashes = _compared(table, settings)
    by_place = np.argsort(numbers(table[ORDER]), kind="stable")
    rows = by_place[np.unique(hashes[by_place], return_index=True)[1]]
    prompts = np.empty(len(rows), _PROMPT)
    prompts["hash"], prompts["order"] = hashes[rows], numbers(table[ORDER])[rows]
    # A conversation and its continuation are different prompts, however much they share.
    salts = (turns[rows, None] % 256).astype(np.uint8)
    prompts["signature"] = _signatures([texts[row] for row in rows.tolist()]) + salts
    return base64.b64encode(prompts.tobytes()).decode()


def share_clusters(signed: Sequence[str], settings: NearSettings) -> list[dict[str, Any]]:
    """For each part: its prompts that have near duplicates, and the first prompt of each's kind."""
    with Spool(_PROMPT) as prompts:
        for chunk in _distinct(map(_unpacked, signed)):
            chunk["order"] = prompts.size + np.arange(len(chunk))
            prompts.add(chunk)
        leaders = _leaders(prompts, settings.similarity)
        has_kin = leaders != np.arange(prompts.size)
        has_kin[leaders[has_kin]] = True
        kin = (chunk["hash"][has_kin[chunk["order"]]] for chunk in prompts)
        members = np.concatenate([np.zeros(0, np.uint64), *kin])
    first_of = np.searchsorted(np.flatnonzero(has_kin), leaders[has_kin])
    by_hash = np.argsort(members)
    members, firsts = members[by_hash], members[first_of[by_hash]]

    shares: list[dict[str, Any]] = []
    for own in (np.ascontiguousarray(_unpacked(text)["hash"]) for text in signed):
        found = np.searchsorted(members, own)
        found = found[found != np.searchsorted(members, own, "right")]
        shares.append({"members": members[found], "firsts": firsts[found]})
    shares[0]["largest"] = int(np.bincount(first_of).max(initial=0))  # The parts' are added up.
    return shares


def handle_near_duplicates(
    table: pa.Table,
    tally: Tally,
    settings: NearSettings,
    *,
    minhash: int,
    members: Ints,
    firsts: Ints,
    largest: int = 0,
) -> pa.Table:
    """`members` is sorted. `minhash` is the algorithm's version, on which the result depends."""
    hashes = _compared(table, settings)[2]
    has_kin, leaders = np.isin(hashes, members), hashes.copy()
    leaders[has_kin] = firsts[np.searchsorted(members, hashes[has_kin])]
    tally.count("figures", "largest_near_group", largest)
    if settings.action == "drop":
        return tally.drop(table, {"near_duplicate_prompt": leaders != hashes})
    tally.count("figures", "grouped_by_prompt", has_kin.sum())
    return with_column(table, PROMPT_GROUP, pa.array(leaders, mask=~has_kin).cast(pa.string()))


def _compared(table: pa.Table, settings: NearSettings) -> tuple[list[str], Ints, Ints]:
    """Each row's text, its number of turns, and a hash of both.

    A split goes by the first user turn. To be dropped, a prompt must be alike in every turn.
    """
    if settings.action == "group":
        texts, turns = questions_of(table), np.ones(len(table), np.int64)
    else:
        messages = Messages(table["prompt"])
        frame = pl.DataFrame({"row": owners_of(messages.sizes), "text": strings(messages.contents)})
        asked = frame.filter(messages.has_role("user")).group_by("row", maintain_order=True)
        rows, joined, counts = asked.agg(pl.col("text").str.join(" "), pl.len())
        texts, turns = [""] * len(table), np.zeros(len(table), np.int64)
        turns[rows.to_numpy()] = counts.to_numpy()
        for row, text in zip(rows.to_list(), joined.to_list(), strict=True):
            texts[row] = normalised(text)
    return texts, turns, hashes_of(texts) + turns.astype(np.uint64)


def _signatures(texts: list[str]) -> Ints:
    padded = [text.ljust(_PIECE) for text in texts]
    sizes = np.array(list(map(len, padded)), np.int64)
    signatures = np.empty((len(texts), _SLOTS), np.uint8)
    chunk_of = np.cumsum(sizes) // _AT_ONCE
    for chunk in np.unique(chunk_of):
        start, end = np.searchsorted(chunk_of, [chunk, chunk + 1])
        points = np.frombuffer("".join(padded[start:end]).encode("utf-32-le"), "<u4")
        hashes = np.zeros(len(points) - _PIECE + 1, np.uint64)
        for shift in range(_PIECE):
            hashes += points[shift : shift + len(hashes)]
            hashes *= _ODD
        hashes ^= hashes >> np.uint64(32)
        pieces = sizes[start:end] - _PIECE + 1
        inside = np.arange(pieces.sum()) + (_PIECE - 1) * owners_of(pieces)
        minima = RMinHash.digest_matrix_from_flat_token_hashes(
            hashes[inside], offsets_of(pieces).astype(np.uint64), _SLOTS, 0
        )
        signatures[start:end] = np.array(minima.to_rows(), np.uint32) % 256
    return signatures


def _unpacked(signed: str) -> Records:
    return np.frombuffer(base64.b64decode(signed), _PROMPT)


def _distinct(prompts: Iterable[Records]) -> Iterator[Records]:
    """Each prompt where it first occurs, in the order of the input."""

    def firsts() -> Iterator[Records]:
        before = np.zeros(0, np.uint64)
        for chunk in in_order(in_order(prompts, itemgetter("order")), itemgetter("hash")):
            is_new = np.r_[chunk["hash"][0] not in before, np.diff(chunk["hash"]) != 0]
            before = chunk["hash"][-1:]
            yield chunk[is_new]

    return in_order(firsts(), itemgetter("order"))


def _leaders(prompts: Spool, similarity: float) -> Ints:
    """For each prompt, the first of those that a chain of near duplicates joins it to."""
    leaders = np.arange(prompts.size)
    for start in range(0, _SLOTS - _WINDOW + 1, _STRIDE):
        window, before = functools.partial(_window, start=start), np.zeros(0, _PROMPT)
        for chunk in in_order(prompts, window):
            for own in (np.concatenate([before, chunk[:1]]), chunk):
                heads = window(own) >> np.uint64(8 * (_WINDOW - _MUST_AGREE))
                left = np.flatnonzero(heads[1:] == heads[:-1])
                left = left[leaders[own["order"][left]] != leaders[own["order"][left + 1]]]
                agree = own["signature"][left] == own["signature"][left + 1]
                left = left[np.count_nonzero(agree, axis=1) >= similarity * _SLOTS]
                _join(leaders, own["order"][left], own["order"][left + 1])
            before = chunk[-1:].copy()
    return _roots(leaders, np.arange(prompts.size))


def _window(prompts: Records, start: int) -> Ints:
    slots = prompts["signature"][:, start : start + _WINDOW]
    return slots.view(">u8")[:, 0].astype(np.uint64)


def _join(leaders: Ints, left: Ints, right: Ints) -> None:
    while ((low := _roots(leaders, left)) != (high := _roots(leaders, right))).any():
        np.minimum.at(leaders, later := np.maximum(low, high), np.minimum(low, high))
        _roots(leaders, later)  # All links of a new chain at once, which halves it at each pass.


def _roots(leaders: Ints, prompts: Ints) -> Ints:
    """Also points each of the prompts straight at its root."""
    while ((above := leaders[leaders[prompts]]) != leaders[prompts]).any():
        leaders[prompts] = above
    return above
