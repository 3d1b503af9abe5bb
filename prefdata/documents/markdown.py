"""A document as GitHub's Markdown, without its charts."""

import re
from collections.abc import Iterable, Iterator

from prefdata.documents.blocks import (
    Block,
    Cards,
    Cell,
    Document,
    Examples,
    Items,
    Lines,
    Note,
    Table,
)
from prefdata.support.terminal import unbroken

_MARKUP = re.compile(r"[\\`*_\[\]<>|#$&~@]|(?<=\w):(?=//)|(?<=www)\.")


def as_markdown(document: Document) -> str:
    parts = [f"# {_text(document.title)}", _text(document.subtitle)]
    for section in document.shown_in("markdown"):
        parts.append(section.title and f"## {_text(section.title)}")
        parts += (part for block in section.blocks for part in _block(block))
    return "\n\n".join(filter(None, parts)) + "\n"


def _block(block: Block) -> Iterator[str]:
    match block:
        case Table(header, _, note, left):
            rule = ["---" if number in left else "--:" for number in range(len(header))]
            rows = [map(_text, header), rule, *(map(_cell, row) for row in block.cells)]
            yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
            yield _text(note)
        case Note(text):
            yield _text(text)
        case Lines(lines):
            yield _code(lines, "")
        case Examples(examples):
            for place, prompt, sides in examples:
                marked = (
                    f"{name}: {a}⟦{m}⟧{b}" if m else f"{name}: {a}{b}"
                    for name, (a, m, b) in sides.items()
                )
                yield _code([place, f"prompt: {prompt}", *marked], "")
        case Items(items, bullet):
            for sentence, *commands in (item.split("\n") for item in items):
                yield "- " * bullet + _text(sentence)
                yield _code(commands, "  " * bullet) if commands else ""
        case Cards(cards):
            for card in cards:
                yield f"**{_text(card.title)}: {_text(card.headline)}.**"
                yield "\n".join(f"- {_text(line)}" for _, line in card.lines)


def _cell(cell: Cell) -> str:
    difference = (
        f"**Δ {_text(cell.difference)}**" if cell.differs else f"Δ {_text(cell.difference)}"
    )
    parts = (_text(cell.value), _text(cell.interval), cell.difference and difference)
    return " ".join(filter(None, parts))


def _code(lines: Iterable[str], indent: str) -> str:
    shown = list(map(unbroken, lines))
    fence = max(["``", *re.findall("`+", " ".join(shown))], key=len) + "`"
    return "\n".join(indent + line for line in (fence, *shown, fence))


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", unbroken(text))
