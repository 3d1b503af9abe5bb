"""The HTML report, in Chromium."""

import pytest

from tests.browser import texts
from tests.evaluation import made

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=alert(1)>$a_b$"


def test_the_first_screen_says_which_model_is_biased(sets, command, tmp_path, open_page):
    rows = made.rows_of(sets)
    prefixes = {"prefix_tokens": [8, 16], "chosen_cut_score": 1, "rejected_cut_score": 0}
    prefixes |= {"chosen_prefix_scores": [0, 1], "rejected_prefix_scores": [0, 0]}
    files = [
        made.write_lines(
            tmp_path / f"{scorer.__name__}.jsonl",
            [row | prefixes | {"model": name} for row in made.scored(rows, scorer)],
        )
        for name, scorer in ((HOSTILE, made.longer), ("fair", made.knows_quality))
    ]
    steps = [{"step": n, "loss": 1 / n, "eval_accuracy_chosen_longer": 0.9} for n in (1, 2, 3)]
    made.write_lines(tmp_path / "metrics.jsonl", steps)
    command("report", sets, *files, f"fair={tmp_path}", "--html", tmp_path / "report.html")

    page = open_page(tmp_path / "report.html")
    assert texts(page, ".card h2") == [HOSTILE, "fair"]
    assert texts(page, ".headline") == ["Biased toward longer replies", "No length bias shown"]
    assert ["not clearly" in line for line in texts(page, ".headline + p")] == [True, False]
    biased, fair = page.find_elements("css selector", ".headline")
    assert biased.value_of_css_property("color") != fair.value_of_css_property("color")
    lean = page.find_element("css selector", "#lean").rect
    assert lean["y"] + lean["height"] < 900
    assert texts(page, "#balance tbody tr:first-child .value")[:3] == ["100.0%", "50.0%", "100.0%"]
    assert texts(page, "#balance .differs")[0].startswith("Δ -50.0")
    for section in ("balance", "strata", "limits", "prefixes", "training"):
        assert "fair" in texts(page, f"#{section} svg text")
    open_page(tmp_path / "report.html", width=380)


def test_a_page_for_a_policy_alone(command, tmp_path, open_page):
    rows = [{"key": n, "preference": 1 + n % 2, "baseline": "start"} for n in range(20)]
    verdicts = made.write_lines(tmp_path / "tuned.jsonl", rows)
    command("report", verdicts, "--html", tmp_path / "report.html")
    page = open_page(tmp_path / "report.html")
    assert texts(page, "#verdicts .value")[::2] == ["50.0%", "0.0%", "50.0%"]
    assert texts(page, "#verdicts p.note") == ["Against start."]


def test_a_models_name_is_not_broken_across_lines(command, tmp_path, open_page):
    names = [f"runs/a-rather-long-name-for-model-{n}" for n in range(4)]
    rows = [{"key": n, "model": name, "preference": 2} for name in names for n in range(6)]
    command("report", made.write_lines(tmp_path / "v.jsonl", rows), "--html", tmp_path / "r.html")
    page = open_page(tmp_path / "r.html")
    lines = page.execute_script(
        """return [...document.querySelectorAll("th + th:has(+ th)")].map(head => {
            const range = document.createRange();
            range.selectNodeContents(head);
            return new Set([...range.getClientRects()].map(box => box.top)).size;
        })"""
    )
    assert texts(page, "th + th:has(+ th)") == names and lines == [1] * 4
