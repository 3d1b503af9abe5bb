"""A report on scores that come with their text, and best-of-n accuracy."""

import json
import random

import polars as pl
import pytest

import prefdata
from prefdata import PrefdataError
from tests.support import pair, random_pairs, write_jsonl


def scored(rows, reward):
    return [row | {f"{s}_score": reward(row[s]) for s in ("chosen", "rejected")} for row in rows]


def noisy_length(text):
    return round(len(text.split()) + random.Random(text).gauss(0, 8), 2)


@pytest.fixture(scope="module")
def rows():
    return scored(random_pairs(300), noisy_length)


def value(figures, name, model="scores"):
    return figures["metrics"][name][model]["value"]


@pytest.mark.slow
def test_plain_rows_give_the_figures_of_a_set(rows, tmp_path):
    prefdata.evalset("plain", rows).write(tmp_path / "set.parquet")
    keyed = [
        {"key": row["key"]}
        | {f"{s}_score": noisy_length(row[s][0]["content"]) for s in ("chosen", "rejected")}
        for row in prefdata.evalset("plain", rows).collect().to_pylist()
    ]
    expected = prefdata.report(
        tmp_path / "set.parquet", write_jsonl(tmp_path / "scores.jsonl", keyed)
    )
    assert expected["length_bias"] == {"scores": "longer"}

    frame = pl.DataFrame(rows)
    titled = frame.rename(lambda name: name.replace("_", " ").title())
    titled.write_csv(tmp_path / "scores.csv", separator=";", decimal_comma=True)
    frame.write_parquet(tmp_path / "scores.parquet")
    files = (tmp_path / "scores.csv", tmp_path / "scores.parquet")
    for source in (rows, frame, frame.to_arrow(), frame.to_pandas(), prefdata.read(rows), *files):
        found = prefdata.report(source)
        assert found["length_bias"] == expected["length_bias"]
        for name, entries in expected["metrics"].items():
            for key in ("value", "low", "high", "rows"):
                assert found["metrics"][name]["scores"][key] == pytest.approx(
                    entries["scores"][key]
                )


def test_the_scorers_columns_outrank_the_data_sets_ratings():
    rated = [row | {"score_chosen": 9, "score_rejected": 2} for row in random_pairs(20)]
    judged = [row | {"chosen_score": 0, "rejected_score": 1} for row in rated]
    assert value(prefdata.report(judged), "accuracy") == 0
    assert "those in `score_chosen` and `score_rejected`" in " ".join(
        prefdata.report(rated)["notes"]
    )


def test_ties_repeats_and_missing_scores_all_count(warned):
    rows = [
        *[pair("A?", chosen_score=1, rejected_score=0)] * 2,
        pair("B?", chosen_score=0, rejected_score=0),
        *(pair(f"{n}?", chosen_score=0, rejected_score=1) for n in range(40)),
        pair("Total", "", "", chosen_score=2, rejected_score=41),
        pair("D?", chosen_score=None, rejected_score=1),
    ]
    figures = prefdata.report(rows)
    assert value(figures, "accuracy") == pytest.approx(2.5 / 43)
    assert "1 of 44 rows have no result" in " ".join(figures["notes"])
    assert "(no_replies: 1)" in " ".join(figures["notes"])
    with pytest.raises(PrefdataError, match="no pair to report on"):
        prefdata.report(rows[-2:-1])
    assert not warned  # A bad scorer is no sign that the labels are swapped.


def test_models_line_up_by_name_or_by_column(rows):
    shorter = scored(rows, lambda text: -len(text))
    by_name = prefdata.report({"long": rows, "short": shorter[::-1]})
    long_form = [r | {"model": "long"} for r in rows] + [r | {"model": "short"} for r in shorter]
    assert by_name["length_bias"] == {"long": "longer", "short": "shorter"}
    assert prefdata.report(long_form)["metrics"]["accuracy"].keys() == {"long", "short"}
    assert by_name["metrics"]["accuracy"]["short"]["difference"]["from"] == "long"


def test_the_command_and_print_give_the_verdict(rows, command, tmp_path):
    file = write_jsonl(tmp_path / "judge.jsonl", rows)
    printed = command("report", file).out
    assert "judge: Biased toward longer replies" in printed
    assert f"{(figures := prefdata.report(file))}\n" == printed
    assert json.loads(json.dumps(figures)) == json.loads(command("report", file, "--json").out)


def test_a_wrong_score_names_its_row(rows):
    with pytest.raises(PrefdataError, match=r"301: `chosen_score` holds 'good'"):
        prefdata.report([*rows, pair(chosen_score="good", rejected_score=1)])


def test_best_of_n_is_rewardbench_2s_rule():
    draw = random.Random(0)
    rows = [
        {
            "prompt": f"Question {n % 50}?",  # Rows that share a prompt stay apart.
            "chosen": [f"Right {n}"],
            "rejected": [f"Wrong {n} {'no ' * k}" for k in range(3)],
            "chosen_score": [draw.randint(1, 4)],
            "rejected_score": [draw.randint(0, 3) for _ in range(3)],
        }
        for n in range(80)
    ]

    def credit(row):
        scores = row["chosen_score"] + row["rejected_score"]
        return (scores[0] == max(scores)) / scores.count(max(scores))

    assert value(prefdata.report(rows), "best_of_n_accuracy") == pytest.approx(
        sum(map(credit, rows)) / 80
    )
    thinned = prefdata.report(prefdata.read(rows).filter("rejected_index < 2"))
    assert "best_of_n_accuracy" not in thinned["metrics"]  # Best of three would flatter it.
    rows[0]["rejected_score"][1] = None  # The reply with no score might have won.
    figures = prefdata.report(rows)
    assert value(figures, "best_of_n_accuracy") == pytest.approx(sum(map(credit, rows[1:])) / 79)
    assert "Best of n leaves out 1 prompts" in " ".join(figures["notes"])


def test_a_data_sets_own_scores_are_not_taken_for_the_models(tmp_path, command):
    rows = [
        row
        | {"score_chosen": 9, "score_rejected": 1}
        | {f"{side}_reward": len(row[side].split()) for side in ("chosen", "rejected")}
        for row in random_pairs(100)
    ]
    assert value(prefdata.report(rows), "picks_longer") == 1

    renamed = pl.DataFrame(rows).rename(lambda name: name.replace("_reward", "_logits"))
    assert value(prefdata.report(renamed), "picks_longer") == 1
    with pytest.raises(PrefdataError, match='"chosen_score": "chosen_mine"'):
        prefdata.report(renamed.rename(lambda name: name.replace("_logits", "_mine")))

    both = [row | {"chosen_score": 9, "rejected_score": 1} for row in rows]
    file = write_jsonl(tmp_path / "scores.jsonl", both)
    flags = "--column chosen_score=chosen_reward --column rejected_score=rejected_reward"
    assert flags in command("report", file, status=1).err
    printed = command("report", file, *flags.split(), "--json")
    assert value(json.loads(printed.out), "picks_longer") == 1 and not printed.err
