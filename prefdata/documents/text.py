"""A document in a terminal. rich is imported on use, so that `--help` stays quick."""

import io
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from prefdata.documents.blocks import (
    Block,
    Cards,
    Cell,
    Document,
    Example,
    Examples,
    Items,
    Lines,
    Note,
    Table,
)
from prefdata.support.terminal import one_line, printable, unbroken

_PROSE_WIDTH, _NAME_WIDTH, _ANY_WIDTH = 96, 60, 10_000
_EXCERPT = 54
_STYLES = {"plain": "", "good": "bold green", "bad": "bold red"}


def as_text(document: Document) -> str:
    return _plain(_drawn(document))


def print_document(document: Document) -> None:
    """A terminal gets colours, and tables that fit its width."""
    from rich.console import Console
    from rich.table import Table as Grid

    if not sys.stdout.isatty():
        print(as_text(document))
        return
    console = Console()
    for each in _drawn(document):
        console.print(each, soft_wrap=not isinstance(each, Grid))


def table_text(rows: Iterable[Sequence[str]], *, left: Sequence[int] = (0,)) -> str:
    return _plain([_grid(([_text(cell) for cell in row] for row in rows), left)])


def _plain(drawn: Iterable[Any]) -> str:
    from rich.console import Console

    text = io.StringIO()
    console = Console(file=text, width=_ANY_WIDTH, color_system=None, force_jupyter=False)
    for each in drawn:
        console.print(each)
    return "\n".join(line.rstrip() for line in text.getvalue().rstrip().split("\n"))


def _drawn(document: Document) -> Iterator[Any]:
    for section in document.shown_in("text"):
        first = section.blocks[0]
        has_own_title = isinstance(first, Lines) or (isinstance(first, Table) and first.header[0])
        if section.title and not has_own_title:
            yield _text(section.title, "bold")
        for block in section.blocks:
            yield from _block(block)
            yield _text("")


def _block(block: Block) -> Iterator[Any]:
    match block:
        case Table(header, _, note, left):
            titles = [_text(title, "bold") for title in header]
            rows = (
                [_text(f"  {one_line(name.value, _NAME_WIDTH)}"), *map(_cell, cells)]
                for name, *cells in block.cells
            )
            yield _grid([titles, *rows], left)
            yield from _wrapped(note, "  ", "  ")
        case Note(text):
            yield from _wrapped(text, "", "")
        case Lines(lines):
            yield from map(_text, lines)
        case Examples(examples, lead):
            yield from _wrapped(lead, "", "   ")
            for example in examples:
                yield from _example(example, is_brief=bool(lead))
        case Items(items, bullet):
            for sentence, *commands in (item.split("\n") for item in items):
                yield from _wrapped(sentence, "- " * bullet, "  ")
                yield from (_text(f"    {each}") for each in commands)  # Whole, so that they paste.
        case Cards(cards):
            for card in cards:
                yield _text(f"{card.title}: {card.headline}", _STYLES[card.tone] or "bold")
                yield from (_text(f"  {line}", _STYLES[tone]) for tone, line in card.lines)


def _example(example: Example, *, is_brief: bool) -> Iterator[Any]:
    """A mark stands between ⟦ and ⟧, which show without colours too."""
    marked = {name: side for name, side in example.sides.items() if side[1]}
    place = one_line(example.place, _NAME_WIDTH)
    if is_brief and not marked:
        yield _text(f"   As in {place}: {one_line(example.prompt, _EXCERPT)}", "dim")
        return
    lines = marked if is_brief else {"prompt": (example.prompt, "", ""), **example.sides}
    yield from () if is_brief else [_text(f"   {place}", "dim")]
    for name, (before, mark, after) in lines.items():
        before = before[-_EXCERPT // 3 :] if mark else before[:_EXCERPT]
        line = _text(f"   {place}, {name}: " if is_brief else f"     {name:<9}", "dim")
        line.append(_text(before))
        if mark:
            line.append(_text(f"⟦{mark[:_EXCERPT]}⟧", "bold yellow"))
            line.append(_text(after[: max(0, _EXCERPT - len(before) - len(mark))]))
        yield line


def _grid(rows: Iterable[Sequence[Any]], left: Sequence[int]) -> Any:
    from rich.table import Table as Grid

    grid = Grid.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*row)
    for number, column in enumerate(grid.columns):
        column.justify, column.overflow = "left" if number in left else "right", "fold"
    return grid


def _cell(cell: Cell) -> Any:
    text = _text(cell.value)
    if cell.interval:
        text.append(f" {cell.interval}", "dim")
    if cell.differs:
        text.append(f"\n* {cell.difference}")
    elif cell.difference:
        text.append(f"\n{cell.difference}", "dim")
    return text


def _wrapped(text: str, first: str, later: str) -> Iterator[Any]:
    indents = {"initial_indent": first, "subsequent_indent": later}
    unsplit = {"break_on_hyphens": False, "break_long_words": False}
    wrapper = textwrap.TextWrapper(_PROSE_WIDTH, **indents, **unsplit)  # type: ignore[arg-type]
    return map(_text, wrapper.wrap(printable(text)))


def _text(text: str, style: str = "") -> Any:
    from rich.text import Text

    return Text(unbroken(text), style)
