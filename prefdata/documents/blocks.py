"""The parts of a document. All of their text is data, and stays text wherever it is drawn."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

Medium = Literal["text", "html", "markdown"]
Tone = Literal["plain", "good", "bad"]


class Cell(NamedTuple):
    value: str = ""
    interval: str = ""
    difference: str = ""
    differs: bool = False  # The difference's interval leaves out zero.
    hint: str = ""  # For a page, which has room for it.


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    note: str = ""
    left: Sequence[int] = (0,)  # The other columns are aligned to the right.

    @property
    def cells(self) -> list[list[Cell]]:
        return [[Cell(each) if isinstance(each, str) else each for each in r] for r in self.rows]


class Note(NamedTuple):
    text: str


class Lines(NamedTuple):
    """Already laid out."""

    lines: Sequence[str]


class Items(NamedTuple):
    """An item's lines after its first are commands."""

    items: Sequence[str]
    bullet: bool = True


class Example(NamedTuple):
    place: str
    prompt: str
    sides: Mapping[str, tuple[str, str, str]]  # The text before a mark, the mark, and the rest.


class Examples(NamedTuple):
    examples: Sequence[Example]
    lead: str = ""  # With this sentence before it, each takes as few lines as it can.


class Card(NamedTuple):
    title: str
    headline: str
    tone: Tone = "plain"
    lines: Sequence[tuple[Tone, str]] = ()


class Cards(NamedTuple):
    cards: Sequence[Card]


class Chart(NamedTuple):
    """Only a page draws it, since matplotlib is slow to import."""

    draw: Callable[[], str]
    title: str = ""
    caption: str = ""
    counts: Table | None = None


class Only(NamedTuple):
    media: Sequence[Medium]
    block: Any


Block = Table | Note | Lines | Items | Examples | Cards | Chart | Only


class Section(NamedTuple):
    name: str
    title: str
    blocks: Sequence[Block]


class Document(NamedTuple):
    title: str
    subtitle: str
    sections: Sequence[Section]

    def shown_in(self, medium: Medium) -> list[Section]:
        own = (each._replace(blocks=list(_shown(each.blocks, medium))) for each in self.sections)
        return [section for section in own if section.blocks]


def _shown(blocks: Iterable[Block], medium: Medium) -> Iterator[Block]:
    for block in blocks:
        if isinstance(block, Only):
            yield from _shown([block.block] if medium in block.media else [], medium)
        elif medium == "html" or not isinstance(block, Chart):
            yield block


def count_line(label: str, count: int, sign: str = "") -> tuple[str, str]:
    return label, f"{sign}{count:,}"
