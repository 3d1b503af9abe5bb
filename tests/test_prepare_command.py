import re

import pytest

import prefdata
from prefdata.cli import main
from tests.support import pair, random_pairs, shard_pairs, words_in, write_jsonl

ROWS = [*random_pairs(80), *random_pairs(3), pair(chosen=""), pair("Q", " fox" * 400, " dog" * 400)]


@pytest.fixture
def prepare(tmp_path, toy_tokenizer, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "pairs.jsonl", ROWS)

    def run(line):
        status = main(["prepare", "--tokenizer", toy_tokenizer, "--out", "out", *line.split()])
        return status, *capsys.readouterr()

    return run


def test_the_account_adds_up(prepare):
    status, account, progress = prepare(
        "pairs.jsonl --poet --rcbt --max-length 300 --sft-fraction 0.2"
    )
    assert status == 0 and "tasks done" not in progress
    shards = prefdata.open_shards("out")
    rows = shard_pairs(shards)

    def figure(label):
        return float(re.search(rf"{label} +([-+\d,.]+)", account)[1].replace(",", ""))

    movements = re.findall(
        r" ([-+]\d+)(?:  |$)", account[: account.index("Training pairs out")], re.MULTILINE
    )
    assert figure("Rows in") == len(ROWS)
    assert len(ROWS) + sum(map(int, movements)) == figure("Training pairs out") == len(rows)
    assert (figure("duplicate"), figure("empty_response")) == (-3, -1)
    assert figure("\n  rc_chosen") == sum(row["kind"] == "rc_chosen" for row in rows)
    longer = sum(words_in(row["chosen"]) > words_in(row["rejected"]) for row in ROWS)
    assert figure("as read, in words") == round(100 * longer / len(ROWS), 1)
    longer = sum(len(row["chosen_ids"]) > len(row["rejected_ids"]) for row in rows)
    assert figure("in scored tokens") == round(100 * longer / len(rows), 1)
    packs = [
        sum(map(len, pack)) for batch in shards.packs() for pack in batch["tokens"].to_pylist()
    ]
    assert (figure("Training tokens"), figure("how full they are")) == (
        sum(packs),
        round(sum(packs) / len(packs) / 40.96, 1),
    )

    dropped = [row for batch in shards.dropped() for row in batch.to_pylist()]
    assert len(dropped) == sum(sum(step["dropped"].values()) for step in shards.manifest["counts"])
    assert {(row["line"], row["reason"]) for row in dropped} >= {
        (81, "duplicate"),
        (84, "empty_response"),
        (85, "too_long"),
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.jsonl", "missing.jsonl: there is no such file"),
        ("broken.jsonl", "broken.jsonl, line 2: .* --on-bad-row skip"),
        ("columns.jsonl", "columns.jsonl, line 1: it has no `rejected` column.*--column rejected="),
        ("empty.jsonl", "Nothing is left to train on from empty.jsonl.*1 empty_response"),
        ("pairs.jsonl --max-length 6", "Nothing is left.*prompt_too_long.*Raise --max-length"),
        ("pairs.jsonl --chat-template gone.jinja", "chat template gone.jinja"),
        (
            "pairs.jsonl --chat-template broken.jinja",
            "broken.jinja: the chat template fails at line 1",
        ),
        ("pairs.jsonl --poet-eos drop", "--poet-eos does nothing without --poet"),
        (
            "pairs.jsonl --recipe typo.toml",
            "typo.toml: unknown key 'max_lenght'. Did you mean 'max_length'",
        ),
        ("pairs.jsonl --recipe type.toml", "type.toml: Expected `bool`, got `str` for `poet`"),
        ("escape.jsonl", r"columns: '\\x1b\[2J'"),
        pytest.param(
            "pairs.jsonl --tokenizer ./nowhere",
            "Cannot load the tokenizer ./nowhere",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(prepare, tmp_path, line, message):
    write_jsonl(tmp_path / "columns.jsonl", [{"prompt": "a", "chosen": "b", "worse": "c"}])
    write_jsonl(tmp_path / "empty.jsonl", [pair(chosen=" ")])
    write_jsonl(tmp_path / "escape.jsonl", [{"\x1b[2J": 1}])
    (tmp_path / "broken.jsonl").write_text((tmp_path / "empty.jsonl").read_text() + "{\n")
    (tmp_path / "broken.jinja").write_text("{% for")
    (tmp_path / "typo.toml").write_text("max_lenght = 3")
    (tmp_path / "type.toml").write_text("poet = 'no'")
    status, output, errors = prepare(line)
    (said,) = [line for line in errors.splitlines() if "tasks done" not in line]
    assert (status, output) == (1, "") and re.match(f"error: .*{message}", said)
    assert not (tmp_path / "out").exists()


def test_flags_win_over_the_recipe(prepare, tmp_path):
    (tmp_path / "recipe.toml").write_text(
        "[prepare]\ninputs = ['pairs.jsonl']\npoet = true\nrcbt = true\nrcbt_arms = 'published'\n"
        "rcbt-weight = 2\nmax_length = 100\n"
        "filter = ['chosen_words > 20']\naugmented_only = true\n[fit]\nobjective = 'dpo'\n"
    )
    assert prepare("--recipe recipe.toml --no-poet --max-length 500")[0] == 0
    shards = prefdata.open_shards("out")
    assert (shards.manifest["poet"], shards.manifest["max_length"]) == (None, 500)
    rows = shard_pairs(shards)
    assert {(row["kind"], row["weight"]) for row in rows} == {("rc_chosen", 1), ("rc_rejected", 2)}
    assert all(row["chosen_words"] > 20 for row in rows if row["kind"] == "rc_chosen")


def test_a_finished_output_is_replaced_only_on_request(prepare, tmp_path):
    account = prepare("pairs.jsonl")[1]
    written = (tmp_path / "out/manifest.json").stat().st_mtime_ns
    assert prepare("pairs.jsonl")[:2] == (0, account)
    assert prepare("pairs.jsonl --poet")[0] == 1
    assert (tmp_path / "out/manifest.json").stat().st_mtime_ns == written
    assert prepare("pairs.jsonl --poet --overwrite")[0] == 0
    assert prefdata.open_shards("out").manifest["poet"]
