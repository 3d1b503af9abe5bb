"""White space at the ends of a reply, which can give a label away in one token."""

import re

_BLANK_LINES = re.compile(r"\A\s*\n")
_INDENTED = re.compile(
    r"\t| {4}|\u3000"  # The last is how Chinese and Japanese paragraphs start.
    r"|  +[a-z]"
    r"|( +)[^\n]*\n\1|(  +)[^\w\s][^\n]*\n\s*\n\2"
)


def trimmed(reply: str) -> str:
    """Indentation stays: a tab, four spaces, two before code, or as much as the next line has."""
    text = _BLANK_LINES.sub("", reply).rstrip()
    return text if _INDENTED.match(text) else text.lstrip()
