"""The Markdown, as a parser reads it."""

from markdown_it import MarkdownIt

import prefdata
from tests.reports.made_up import pairs

MARKUP = "<b>a|b</b> *c* [d](e) `f`"


def test_it_has_the_figures_and_keeps_data_as_text():
    rows = pairs(90, longer=0.9, source=MARKUP) + pairs(50, longer=0.1, seed=1, source="other")
    inspection = prefdata.inspect(rows)
    tokens = MarkdownIt("commonmark").enable("table").parse(inspection.details().markdown())
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    cells = [child.content for child in inline]
    assert cells[cells.index(MARKUP) + 1] == "90"
    assert cells[cells.index("Usable pairs") + 1] == "140"
    commands = [line for item in inspection.figures["advice"] for line in item.split("\n")[1:]]
    fenced = "".join(token.content for token in tokens if token.type == "fence")
    assert commands and all(command in fenced for command in commands)
