"""Near-duplicate prompts, by MinHash of their 5-character pieces.

Each part of the data sends in a short signature for each prompt. Sorting them by a window of the
signature makes neighbours of similar prompts, and neighbours whose whole signatures agree enough
are joined. So the work grows with the number of prompts, however many of them share a template.
"""

import base64
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from rensa import RMinHash

from prefdata.steps.settings import NearSettings
from prefdata.support.spans import Ints, numbers, offsets_of, owners_of
from prefdata.support.tally import Tally
from prefdata.table.questions import hashes_of, normalised, questions_of
from prefdata.table.schema import ORDER, PROMPT_GROUP, Messages, strings, with_column

MINHASH_VERSION = RMinHash.ALGORITHM_VERSION
_PIECE = 5
_SLOTS = 128  # Each keeps one byte of a minimum, so unrelated ones agree 1 time in 256.
_WINDOW, _STRIDE = 8, 2
_MUST_AGREE = 3  # Slots at the start of a window, for neighbours to be compared.
_AT_ONCE = 1 << 19  # Characters that are hashed, and bytes of signatures that are compared.
_PROMPT = np.dtype([("hash", "<u8"), ("order", "<i8"), ("signature", "u1", _SLOTS)])
_ODD = np.uint64(0x9E3779B97F4A7C15)


def sign_prompts(table: pa.Table, settings: NearSettings) -> str:
    """Each distinct prompt's hash, first place in the input and signature."""
    texts, turns, hashes = _compared(table, settings)
    in_order = np.argsort(numbers(table[ORDER]), kind="stable")
    rows = in_order[np.unique(hashes[in_order], return_index=True)[1]]
    prompts = np.empty(len(rows), _PROMPT)
    prompts["hash"], prompts["order"] = hashes[rows], numbers(table[ORDER])[rows]
    # A conversation and its continuation are different prompts, however much they share.
    salts = (turns[rows, None] % 256).astype(np.uint8)
    prompts["signature"] = _signatures([texts[row] for row in rows.tolist()]) + salts
    return base64.b64encode(prompts.tobytes()).decode()


def share_clusters(signed: list[str], settings: NearSettings) -> list[dict[str, Any]]:
    """For each part: its prompts that have near duplicates, and the first prompt of each's kind."""
    sizes = np.array([len(text) * 3 // 4 // _PROMPT.itemsize for text in signed])
    prompts, starts = np.empty(sizes.sum(), _PROMPT), offsets_of(sizes)
    for text, start, end in zip(signed, starts, starts[1:], strict=False):
        prompts[start:end] = np.frombuffer(base64.b64decode(text), _PROMPT)
    in_order = np.argsort(prompts["order"], kind="stable")
    hashes, first = np.unique(prompts["hash"][in_order], return_index=True)
    by_place = np.argsort(first)
    leaders = _leaders(prompts["signature"][in_order[first[by_place]]], settings.similarity)
    members = np.bincount(leaders, minlength=1)
    leader_of = leaders[np.argsort(by_place)]

    shares: list[dict[str, Any]] = []
    for own in np.split(prompts["hash"], starts[1:-1]):
        found = leader_of[np.searchsorted(hashes, own)]
        has_kin = members[found] > 1
        shares.append({"members": own[has_kin], "firsts": hashes[by_place[found[has_kin]]]})
    shares[0]["largest"] = int(members.max())  # The parts' figures are added up.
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
    tally.count("figures", "largest_near_group", largest if largest > 1 else 0)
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


def _leaders(signatures: Ints, similarity: float) -> Ints:
    """For each prompt, the first of those that a chain of near duplicates joins it to."""
    leaders = np.arange(len(signatures))
    for left, right in _neighbours(signatures):
        apart = leaders[left] != leaders[right]
        left, right = left[apart], right[apart]
        is_near = np.empty(len(left), bool)
        for at in range(0, len(left), step := _AT_ONCE // _SLOTS):
            agree = signatures[left[at : at + step]] == signatures[right[at : at + step]]
            is_near[at : at + step] = np.count_nonzero(agree, axis=1) >= similarity * _SLOTS
        left, right = left[is_near], right[is_near]
        while (leaders[left] != leaders[right]).any():
            roots = np.sort([leaders[left], leaders[right]], axis=0)
            np.minimum.at(leaders, roots[1], roots[0])
            while ((above := leaders[leaders]) != leaders).any():
                leaders[:] = above
    return leaders


def _neighbours(signatures: Ints) -> Iterator[tuple[Ints, Ints]]:
    for start in range(0, _SLOTS - _WINDOW + 1, _STRIDE):
        window = np.ascontiguousarray(signatures[:, start : start + _WINDOW])
        keys = window.view(">u8").ravel().astype(np.uint64)
        order = np.argsort(keys, kind="stable")
        heads = keys[order] >> np.uint64(8 * (_WINDOW - _MUST_AGREE))
        alike = np.flatnonzero(heads[1:] == heads[:-1])
        yield order[alike], order[alike + 1]
