"""Length instructions in other languages."""

import pyarrow.parquet as pq
import pytest

import prefdata
from prefdata import PrefdataError
from prefdata.cli import main
from tests.support import pair, random_pairs, write_jsonl

CHINESE = {"less": "请用不超过{N}字回答。", "more": "请用至少{N}字回答。"}
ROWS = [pair(f"第{n}题：天为什么是蓝的？", "因为散射" * (n + 5), "不知道") for n in range(30)]


def test_each_direction_has_its_own_text(warned):
    pairs = prefdata.read(ROWS)
    added = (
        pairs.rcbt(wording=CHINESE).lift(plus=True, wording=CHINESE).filter("kind != 'original'")
    )
    tables = {
        "length_instruction": added.collect(),
        "prompt": prefdata.evalset("length,instructions", pairs, wording=CHINESE).collect(),
    }
    for column, table in tables.items():
        assert set(table["direction"].to_pylist()) == set(CHINESE)
        for row in table.to_pylist():
            assert CHINESE[row["direction"]].format(N=row["word_limit"]) in str(row[column])
    assert not warned


def test_the_flags_reach_the_shards_and_their_sets(toy_tokenizer, tmp_path, capsys):
    data, out, sets = (
        write_jsonl(tmp_path / "zh.jsonl", ROWS),
        tmp_path / "out",
        tmp_path / "sets.parquet",
    )
    flags = [
        "--wording-less",
        CHINESE["less"],
        "--wording-more",
        CHINESE["more"],
        "--eval-fraction",
        "0.4",
    ]
    assert (
        main(
            [
                "prepare",
                str(data),
                "--tokenizer",
                toy_tokenizer,
                "--rcbt",
                *flags,
                "--out",
                str(out),
            ]
        )
        == 0
    )
    assert prefdata.verify(out) == []
    assert main(["show", str(out), "--kind", "rc_rejected"]) == 0
    assert "instruction | 请用" in capsys.readouterr().out
    assert main(["evalset", "length", str(out), "--out", str(sets)]) == 0
    assert all(
        prompt[0]["content"].startswith("请用")
        for prompt in pq.read_table(sets)["prompt"].to_pylist()
    )
    assert (
        main(
            ["prepare", str(data), "--tokenizer", toy_tokenizer, "--rcbt", *flags[:2], "--out", "x"]
        )
        == 1
    )


@pytest.mark.parametrize(
    "wording",
    [{"less": "{N}"}, {"less": "{N}", "more": "more"}, {"less": "{N}", "more": "{N}"}, "{N}字"],
)
def test_a_wording_that_cannot_teach_both_directions_is_refused(wording):
    with pytest.raises(PrefdataError, match="wording"):
        prefdata.read(ROWS).rcbt(wording=wording)


GERMAN = (
    "Der Himmel ist blau, weil kurze Wellen des Lichts stärker gestreut werden als lange Wellen."
)
CODE = "def f(x):\n    return {k: v ** 2 for k, v in x.items() if k > 0 or v < 0}  # squares"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "warns"),
    [
        (ROWS, True),
        ([pair("Warum ist der Himmel blau?", GERMAN, "Nein.")], True),
        ([pair("Почему небо голубое?", "Из-за рассеяния света.", "Не знаю.")], True),
        (random_pairs(40) + ROWS[:10], False),
        ([pair("Square a dict's values", CODE, "No.")], False),
        ([pair("What is 你好世界?", "It is how you greet the world.", "No.")], False),
    ],
)
def test_english_wording_on_other_data_is_warned_of(warned, rows, warns):
    prefdata.read(rows).rcbt().collect()
    prefdata.evalset("length", rows).collect()
    assert sum("wording=" in warning for warning in warned) == 2 * warns


@pytest.mark.parametrize(
    ("file", "warns"), [("sharegpt_zh.json.gz", True), ("ultrafeedback_flat.jsonl.gz", False)]
)
def test_on_real_data(real_data, warned, file, warns):
    prefdata.read(real_data / "pairs" / file).lift().counts()
    assert any("wording=" in warning for warning in warned) == warns


def test_a_set_made_in_python_takes_the_wording_of_its_folder(toy_tokenizer, tmp_path):
    train, _ = prefdata.read(random_pairs(40)).split(0.5)
    train.rcbt(wording=CHINESE).tokenize(toy_tokenizer).pack().write(tmp_path)
    for source in (tmp_path, prefdata.read(tmp_path).filter("chosen_words > 1")):
        for given, expected in ((None, "请用"), ("Use {N} words or {direction}.", "Use ")):
            rows = prefdata.evalset("length", source, wording=given).collect().to_pylist()
            assert rows and all(row["prompt"][-1]["content"].startswith(expected) for row in rows)
