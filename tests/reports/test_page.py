"""`inspect --html`, in Chromium."""

import json

import pytest

from tests.browser import texts
from tests.reports.made_up import pairs, run, saved

MARKUP = "<img src=x onerror=alert(1)>$a$"


@pytest.fixture
def report(tmp_path, tokenizer, capsys):
    rows = pairs(90, longer=0.9, source=MARKUP) + pairs(
        50, longer=0.1, seed=1, source="\u202e" + "w" * 300
    )
    data = saved([*rows, rows[0]], tmp_path / "<b>data.jsonl")
    flags = ["--tokenizer", tokenizer, "--eval-set", saved(rows[:4], tmp_path / "e.jsonl")]
    printed = run(capsys, "inspect", data, *flags, "--json", "--html", tmp_path / "page.html")
    return tmp_path / "page.html", json.loads(printed.out)


def test_the_page_shows_the_figures_and_keeps_data_as_text(report, open_page):
    path, figures = report
    page, words = open_page(path), figures["measures"]["words"]
    assert "length" in texts(page, ".headline")[0]
    assert f"{words['share']:.1%}" in " ".join(texts(page, ".lead"))
    assert texts(page, "#advice li") == figures["advice"]
    assert texts(page, "#faults tbody tr")[1] == "Dropped: duplicates-1repeat an earlier pair"
    assert texts(page, "#faults tbody td")[-3:] == ["4", "4", "4"]
    assert str(figures["tokenizing"]["poet"]["pairs_cut"]) in texts(page, "#tokenizing td")
    assert texts(page, "#gaps h3") == ["Words", "Tokens"]

    # The drawn bars, not only the table under them, have the data's proportions.
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.getBBox().height)"
    heights = page.execute_script(
        script, "#gaps figure:first-of-type path[clip-path][style^=fill]:not([style*=none])"
    )
    counts = [b[o] for o in ("more", "fewer") for b in words["gaps"] if b["more"] + b["fewer"]]
    assert [h / max(heights) for h in heights] == pytest.approx(
        [c / max(counts) for c in counts], abs=1e-3
    )

    assert texts(page, "#group-1 tbody th")[0] == MARKUP
    assert MARKUP in texts(page, "#group-1 svg text")
    assert "<b>data.jsonl" in texts(page, "header")[0]
    assert "\u202e" not in texts(page, "body")[0]
    open_page(path, width=375)
