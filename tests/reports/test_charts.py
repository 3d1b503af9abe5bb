import pytest

from prefdata.documents.charts import bar_chart, interval_chart
from tests.browser import texts

NAMES = ["$x^2$ and $\\bad{$", "</svg><script>1</script>", "_hidden & 你好", '"><img src=x>']


@pytest.mark.slow
def test_labels_stay_text(open_page, tmp_path):
    bars = bar_chart(NAMES[3], NAMES, {name: [0.1] * 4 for name in NAMES}, x_label="x", y_label="y")
    lines = interval_chart("lines", [(name, 0.5, 0.4, 0.6) for name in NAMES], x_label="x")
    (tmp_path / "page.html").write_text(f"<meta charset=utf-8>{bars}{lines}", encoding="utf-8")
    page = open_page(tmp_path / "page.html")
    assert [text for text in texts(page, "svg text") if text in NAMES] == NAMES * 3
    assert page.find_element("css selector", "figure").accessible_name == NAMES[3]


def test_the_same_figures_give_the_same_chart():
    first, second = (interval_chart("a", [("b", 0.5, 0.4, 0.6)], x_label="c") for _ in range(2))
    assert first == second
