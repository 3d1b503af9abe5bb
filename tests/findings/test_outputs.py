"""The answer in a terminal, on a page and in Markdown; prepared folders; and data cards."""

import shlex

import pytest

import prefdata
from prefdata.audit.card import public_names
from prefdata.cli import main
from tests.browser import browser, open_page  # noqa: F401
from tests.findings.conftest import follow, kinds
from tests.findings.made import fair_pairs, longer_wins, planted
from tests.support import folder_hashes, write_jsonl

MARKUP = "<img src=x onerror=alert(1)> ``` \x1b[31m @someone"


@pytest.fixture
def data(tmp_path):
    rows = planted(list(longer_wins(fair_pairs(300), 0.8)), "rejected", "Sure! {}".format, 3)
    rows[0] = rows[0] | {"chosen": f"{MARKUP} {rows[0]['chosen']}"}
    (tmp_path / "private").mkdir()
    return write_jsonl(tmp_path / "private/pairs.jsonl", rows)


def test_the_answer_comes_first_and_fits_a_screen(data, capsys):
    assert main(["inspect", str(data)]) == 0
    brief = capsys.readouterr().out
    lines = brief.splitlines()
    assert "A model could learn" in lines[0] and "Log-odds" not in brief
    assert next(n for n, line in enumerate(lines) if "--text --out" in line) < 24
    assert main(["inspect", str(data), "--details"]) == 0
    whole = capsys.readouterr().out
    assert whole.splitlines()[0] == lines[0] and "Log-odds" in whole and "\x1b" not in whole


@pytest.mark.slow
def test_the_page_shows_pairs_side_by_side(data, tmp_path, open_page):  # noqa: F811
    assert main(["inspect", str(data), "--html", str(tmp_path / "page.html")]) == 0
    page = open_page(tmp_path / "page.html")
    mark = page.find_element("css selector", ".rejected mark")
    chosen, rejected = mark.find_elements("xpath", "ancestor::div[@class='sides']/div")
    assert mark.text == "Sure!" and "<img src=x" in chosen.text
    assert chosen.location["y"] == rejected.location["y"]
    assert chosen.location["x"] < rejected.location["x"]
    assert not page.find_elements("css selector", "img")


def test_markdown_keeps_data_in_code_blocks(data, tmp_path):
    markdown_it = pytest.importorskip("markdown_it")
    out = tmp_path / "findings.md"
    assert main(["inspect", str(data), "--markdown", str(out)]) == 0
    html = markdown_it.MarkdownIt("commonmark", {"html": True}).render(out.read_text())
    assert "&lt;img src=x" in html and "<img" not in html and "--remove" in html


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["", "--poet", "--balance", "--balance --balance-weighted --rcbt"]
)
def test_a_prepared_folder_is_described_as_it_is_trained_on(
    method, inspected, toy_tokenizer, tmp_path
):
    data = write_jsonl(tmp_path / "pairs.jsonl", longer_wins(fair_pairs(300), 0.8))
    assert (
        main(["prepare", str(data), "--tokenizer", toy_tokenizer, *method.split(), "--out", "out"])
        == 0
    )
    figures, shards = inspected("out"), prefdata.open_shards("out")
    assert figures["pairs"] == shards.manifest["splits"]["train"]["kinds"]["original"]
    assert kinds(figures) == ([] if method else ["length"])
    assert (figures["measures"]["tokens"]["equal"] == figures["pairs"]) == (method == "--poet")
    assert prefdata.inspect(shards).figures["measures"] == figures["measures"]
    assert prefdata.read("out").inspect().figures["held_out"]


def test_a_cards_sources_are_distinct_and_name_no_folder_above(data, monkeypatch):
    monkeypatch.chdir(data.parents[1])
    data.rename(data.with_suffix(".txt"))
    names = ["/home/me/a/x.jsonl", "/home/me/b/x.jsonl", "/home/[ab]/y.csv", "private/pairs.txt"]
    shown = ["a/x.jsonl", "b/x.jsonl", "[ab]/y.csv", "pairs.txt", "owner/set"]
    assert public_names([*names, "owner/set"]) == shown


@pytest.mark.slow
def test_the_advised_shards_have_no_finding(data, inspected, toy_tokenizer):
    follow(inspected(data, "--tokenizer", toy_tokenizer), "shards")
    assert inspected("shards")["findings"] == []


@pytest.mark.slow
@pytest.mark.parametrize("out", ["made", "made/clean.jsonl"])
def test_the_card_suits_the_hub_and_makes_the_data_again(
    out, data, toy_tokenizer, tmp_path, monkeypatch
):
    hub, datasets = map(pytest.importorskip, ("huggingface_hub", "datasets"))
    form = ["--text"] if out.endswith("jsonl") else ["--tokenizer", toy_tokenizer]
    flags = [*form, "--balance", "--eval-fraction", "0.1", "--out", str(tmp_path / out)]
    command = ["prepare", str(data), *flags, "--card", str(tmp_path / "made/README.md")]
    assert main(command) == 0
    text = (tmp_path / "made/README.md").read_text()
    card = hub.DatasetCard(text)
    assert card.data.size_categories == ["n<1K"] and "balance" in card.text
    assert tmp_path.name not in text and toy_tokenizer not in text and "Sure" not in text
    loaded = datasets.load_dataset(str(tmp_path / "made"), cache_dir=str(tmp_path / "cache"))
    assert set(loaded) == {"train", "test"}

    monkeypatch.chdir(data.parent)
    (data.parent / toy_tokenizer.rpartition("/")[2]).symlink_to(toy_tokenizer)
    again = shlex.split(next(line for line in text.splitlines() if line.startswith("prefdata ")))
    assert main(again[1:]) == 0
    if "--text" in form:
        assert (data.parent / "clean.jsonl").read_bytes() == (tmp_path / out).read_bytes()
    else:
        assert folder_hashes("made/train") == folder_hashes(tmp_path / "made/train")
        assert tmp_path.name not in prefdata.open_shards(tmp_path / out).card()
    assert main([*command, "--overwrite", "--card-examples", "30"]) == 0
    assert "Sure" in (tmp_path / "made/README.md").read_text()
