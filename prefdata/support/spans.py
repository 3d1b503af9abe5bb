"""Many token lists as windows on one flat array, so that sharing and cutting copy nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Ints = NDArray[Any]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def offsets_of(sizes: Ints) -> Ints:
    """[0, sizes[0], sizes[0] + sizes[1], ...]."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def owners_of(sizes: Ints) -> Ints:
    """For each element of consecutive lists with these sizes, the index of its list."""
    return np.repeat(np.arange(len(sizes)), sizes)


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def numbers(column: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    values: NDArray[Any] = one_array(column).to_numpy(zero_copy_only=False)
    return values


def bytes_of(texts: pa.Array) -> tuple[NDArray[np.uint8], Ints]:
    """The UTF-8 of all the texts, uncopied, and their offsets in it."""
    texts = texts.cast(pa.large_string())
    _, offset_buffer, data_buffer = texts.buffers()
    offsets = np.frombuffer(offset_buffer or bytes(8), np.int64)[texts.offset :][: len(texts) + 1]
    data = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    return data, offsets - offsets[0]


def nest(values: pa.Array, sizes: Ints) -> pa.ListArray:
    """Consecutive lists of `values` with these sizes."""
    return pa.ListArray.from_arrays(pa.array(offsets_of(sizes), pa.int32()), values)


@dataclass(frozen=True)
class Spans:
    """List i is `tokens[starts[i] : starts[i] + sizes[i]]`. Lists may overlap."""

    tokens: NDArray[np.int32]
    starts: Ints
    sizes: Ints

    @staticmethod
    def of(column: pa.Array | pa.ChunkedArray) -> "Spans":
        lists = one_array(column)
        starts = numbers(lists.offsets)[: len(lists)].astype(np.int64)
        sizes = numbers(lists.value_lengths()).astype(np.int64)
        return Spans(numbers(lists.values).astype(np.int32, copy=False), starts, sizes)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Ints | slice) -> "Spans":
        return Spans(self.tokens, self.starts[rows], self.sizes[rows])

    def row(self, index: int) -> NDArray[np.int32]:
        return self.tokens[self.starts[index] : self.starts[index] + self.sizes[index]]

    def head(self, sizes: Ints) -> "Spans":
        return Spans(self.tokens, self.starts, np.minimum(self.sizes, sizes))

    def skip(self, sizes: Ints) -> "Spans":
        return Spans(self.tokens, self.starts + sizes, self.sizes - sizes)

    def followed_by(self, other: "Spans") -> "Spans":
        """These lists, and then the other's."""
        tokens, shift = self.tokens, 0
        if (tokens.ctypes.data, len(tokens)) != (other.tokens.ctypes.data, len(other.tokens)):
            tokens, shift = np.concatenate([tokens, other.tokens]), len(tokens)
        starts = np.concatenate([self.starts, other.starts + shift])
        return Spans(tokens, starts, np.concatenate([self.sizes, other.sizes]))

    def flatten(self) -> NDArray[np.int32]:
        data = np.ascontiguousarray(self.tokens).data
        bounds = map(slice, self.starts.tolist(), (self.starts + self.sizes).tolist())
        return np.frombuffer(bytearray().join(map(data.__getitem__, bounds)), np.int32)

    def common_prefix(self, other: "Spans") -> Ints:
        """For each row, how many leading tokens it shares with the other's."""
        shared: Ints = np.minimum(self.sizes, other.sizes)
        offsets = offsets_of(shared)
        differ = np.flatnonzero(self.head(shared).flatten() != other.head(shared).flatten())
        next_difference = np.append(differ, offsets[-1])[np.searchsorted(differ, offsets[:-1])]
        common: Ints = np.minimum(shared, next_difference - offsets[:-1])
        return common

    def common_suffix(self, ids: Sequence[int]) -> Ints:
        """For each row, with how many of the last of these tokens it ends."""
        shared, rows = np.zeros(len(self), np.int64), np.arange(len(self))
        for distance, token in enumerate(reversed(ids), 1):
            rows = rows[self.sizes[rows] >= distance]
            rows = rows[self.tokens[self.starts[rows] + self.sizes[rows] - distance] == token]
            shared[rows] = distance
        return shared

    def equals(self, other: "Spans") -> Mask:
        equal: Mask = self.sizes == other.sizes
        for end in (0, 1):  # Most rows differ at one end, which spares comparing them whole.
            rows = np.flatnonzero(equal & (self.sizes > 0))
            at = end * (self.sizes[rows] - 1)
            equal[rows] = (
                self.tokens[self.starts[rows] + at] == other.tokens[other.starts[rows] + at]
            )
        rows = np.flatnonzero(equal)
        equal[rows] = self[rows].common_prefix(other[rows]) == self.sizes[rows]
        return equal

    def to_views(self) -> pa.LargeListViewArray:
        return pa.LargeListViewArray.from_arrays(self.starts, self.sizes, pa.array(self.tokens))

    def to_lists(self) -> pa.LargeListArray:
        return pa.LargeListArray.from_arrays(offsets_of(self.sizes), pa.array(self.flatten()))


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())
