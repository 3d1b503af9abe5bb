"""`inspect`'s figures against plain Python, SciPy, the chat template and `prepare`."""

import json
import random
import shlex
import statistics
import subprocess
import sys

import pytest
from scipy.stats import binomtest

import prefdata
import prefdata_train.cli
from prefdata import PrefdataError
from prefdata.cli import main
from tests.reports.made_up import pairs, run, saved


def outcomes(gaps):
    return [sum(g > 0 for g in gaps), sum(g == 0 for g in gaps), sum(g < 0 for g in gaps)]


def counted(comparison):
    return [comparison[outcome] for outcome in ("more", "equal", "fewer")]


def word_gaps(rows):
    return [len(row["chosen"].split()) - len(row["rejected"].split()) for row in rows]


def advice(rows, **settings):
    return " ".join(prefdata.inspect(rows, **settings).figures["advice"])


def test_words_overall_and_by_source():
    rows = pairs(150, source="a") + pairs(60, longer=0.2, seed=1, source="b") + pairs(9, seed=2)
    rows.append({"prompt": "Tie", "chosen": "a b", "rejected": "c d", "source": "a"})
    figures, gaps = prefdata.inspect(rows).figures, word_gaps(rows)
    words = figures["measures"]["words"]
    assert counted(words) == outcomes(gaps)
    assert words["share"] == words["more"] / (len(rows) - 1)
    assert words["median_gap"] == statistics.median_low(gaps)
    assert words["chosen_total"] == sum(len(row["chosen"].split()) for row in rows)
    assert sum(b["more"] + b["fewer"] for b in words["gaps"]) == len(rows) - 1
    for b in words["gaps"]:
        inside = [gap for gap in gaps if b["from"] <= abs(gap) <= (b["to"] or 10**9)]
        assert [b["more"], 0, b["fewer"]] == outcomes(inside)
    assert list(figures["groups"]) == ["source"]
    assert [group["value"] for group in figures["groups"]["source"]] == ["a", "b", None]
    for group in figures["groups"]["source"]:
        members = [row for row in rows if row.get("source") == group["value"]]
        assert (group["pairs"], counted(group["words"])) == (
            len(members),
            outcomes(word_gaps(members)),
        )


def test_the_interval_is_wilsons_and_counts_a_prompt_once():
    rows = pairs(200)
    words = prefdata.inspect(rows).figures["measures"]["words"]
    wilson = pytest.approx(binomtest(words["more"], 200).proportion_ci(method="wilson"), abs=0.006)
    assert (words["low"], words["high"]) == wilson
    # Ten pairs that agree say no more than one, so the interval must not shrink to a third.
    echoes = [
        row | {side: f"{row[side]} {n}" for side in ("chosen", "rejected")}
        for row in rows
        for n in range(10)
    ]
    words = prefdata.inspect(echoes).figures["measures"]["words"]
    assert words["more"] + words["fewer"] == 2000
    assert (words["low"], words["high"]) == wilson


def test_formatting_is_counted_outside_code():
    rich = "# Title\n## Part\n- one\n  * two\n3. three\n4) **four** and **five six**\n• **7**"
    plain = "#tag -5 a * b ** c ** d\n3.14 is pi\n---\n```\n# comment\n- x**2 + y**2\n```"
    figures = prefdata.inspect([{"prompt": "Q", "chosen": rich, "rejected": plain}]).figures
    totals = {n: (m["chosen_total"], m["rejected_total"]) for n, m in figures["measures"].items()}
    assert [totals[name] for name in ("list_items", "headings", "bold")] == [(5, 0), (2, 0), (3, 0)]


@pytest.fixture
def faulty():
    rows = pairs(80)
    return [
        *rows,
        *rows[:3],
        rows[5] | {"chosen": rows[5]["rejected"], "rejected": rows[5]["chosen"]},
        rows[6] | {"chosen": " "},
        rows[7] | {"rejected": rows[7]["chosen"]},
        {"prompt": "Prefix", "chosen": "sun moon rain", "rejected": "sun moon"},
        {"prompt": "Control", "chosen": "sun </s>", "rejected": "moon"},
        {"prompt": "sun " * 70, "chosen": "tree", "rejected": "moon"},
    ]


def test_faults_and_shared_prompts(faulty, tmp_path):
    held_out = saved([{"prompt": p} for p in (" q0.10", "Q0.11", "Other")], tmp_path / "e.jsonl")
    rows = [*faulty, faulty[10] | {"chosen": "another"}]
    figures = prefdata.inspect(rows, eval_sets=held_out).figures
    assert figures["dropped"] == {
        "duplicate": 3,
        "contradictory_labels": 2,
        "empty_response": 1,
        "identical_responses": 1,
    }
    assert (figures["rows"], figures["pairs"]) == (len(rows), len(rows) - 7)
    overlap = {"name": str(held_out), "prompts": 3, "shared_prompts": 2, "pairs": 3}
    assert figures["eval_sets"][0].items() >= overlap.items()
    excluded = prefdata.read(rows).clean().dedup().exclude_prompts(held_out).counts()[-1]
    assert excluded["dropped"] == {"prompt_in_eval_set": 3}
    assert "shares prompts with 3 pairs" in " ".join(figures["advice"])


def test_the_advised_command_excludes_what_was_found(tmp_path, toy_tokenizer, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    asked = [" ".join(f"w{n}x{k}" for k in range(12)) for n in range(60)]
    rows = [{"prompt": prompt, "chosen": "sun moon rain", "rejected": "sun"} for prompt in asked]
    saved(rows, tmp_path / "pairs.jsonl")
    saved([{"prompt": f"Please answer. {prompt}"} for prompt in asked[:10]], tmp_path / "e.jsonl")
    flags = ["--eval-set", "e.jsonl", "--exclude-match", "ngrams", "--tokenizer", toy_tokenizer]
    assert main(["inspect", "pairs.jsonl", *flags, "--json"]) == 0
    lines = "\n".join(json.loads(capsys.readouterr().out)["advice"]).split("\n")
    command = next(line for line in lines if line.startswith("prefdata prepare"))
    assert main(shlex.split(command)[1:]) == 0
    steps = {each["step"]: each for each in prefdata.open_shards("shards").manifest["counts"]}
    assert steps["exclude_prompts"]["out"] == 50


@pytest.mark.parametrize("eos", ["keep", "drop"])
def test_it_foretells_what_prepare_does(faulty, tokenizer, tmp_path, capsys, eos):
    common = [saved(faulty, tmp_path / "in.jsonl"), "--tokenizer", tokenizer, "--max-length", 50]
    told = json.loads(run(capsys, "inspect", *common, "--poet-eos", eos, "--json").out)[
        "tokenizing"
    ]

    def prepare(name, *flags):
        run(capsys, "prepare", *common, "--eval-fraction", 0, "--out", tmp_path / name, *flags)
        return {c["step"]: c for c in prefdata.open_shards(tmp_path / name).manifest["counts"]}

    plain, poet = prepare("plain"), prepare("poet", "--poet", "--poet-eos", eos)
    assert told["dropped"] == plain["tokenize"]["dropped"] == {"control_token_in_text": 1}
    assert told["max_length"]["dropped"] == plain["limit_length"]["dropped"]
    assert told["max_length"]["dropped"].keys() == {"too_long", "prompt_too_long"}
    assert told["max_length"]["dropped_after_poet"] == poet["limit_length"]["dropped"]
    assert told["poet"] == {
        "eos": eos,
        "pairs_cut": poet["poet"]["changed"]["cut"],
        "tokens_cut": poet["poet"]["figures"]["tokens_cut"],
        "left_without_an_answer": 0,
        "dropped": poet["poet"]["dropped"],
    }
    assert told["poet"]["dropped"] == ({"identical_after_cut": 1} if eos == "drop" else {})


def test_tokens_are_the_chat_templates(tokenizer):
    from transformers import AutoTokenizer

    rows, oracle = pairs(40, source="a"), AutoTokenizer.from_pretrained(tokenizer)

    def length(row, side):
        chat = [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row[side]},
        ]
        return len(oracle.apply_chat_template(chat)["input_ids"])

    lengths = [(length(row, "chosen"), length(row, "rejected")) for row in rows]
    figures = prefdata.inspect(rows, tokenizer=tokenizer, by="source").figures
    expected = outcomes([a - b for a, b in lengths])
    assert counted(figures["measures"]["tokens"]) == expected
    assert counted(figures["groups"]["source"][0]["tokens"]) == expected
    assert figures["tokenizing"]["longer_side"]["max"] == max(map(max, lengths))
    assert figures["tokenizing"]["poet"]["tokens_cut"] == sum(abs(a - b) for a, b in lengths)


@pytest.mark.slow
def test_many_buckets_give_the_figures_of_one(faulty, tokenizer, monkeypatch):
    rows = faulty + pairs(600, seed=1, source="a") + pairs(2, seed=2, source="b")
    random.Random(0).shuffle(rows)
    settings = {"tokenizer": tokenizer, "max_length": 50, "eval_sets": [rows[:20]]}
    whole, phases = prefdata.inspect(rows, **settings), {}
    monkeypatch.setenv("PREFDATA_TASK_BYTES", "60000")
    parts = prefdata.inspect(rows, **settings, progress=lambda p, _, n: phases.update({p: n}))
    assert phases["Processing"] > 3
    assert parts.figures == whole.figures


def test_any_column_groups():
    rows = pairs(5, meta={"n": 1}, good=True) + pairs(3, seed=1, meta={"n": 2}, good=False)
    groups = prefdata.inspect(rows, by=["meta", "good"]).figures["groups"]
    assert {name: [(g["value"], g["pairs"]) for g in found] for name, found in groups.items()} == {
        "meta": [('{"n": 1}', 5), ('{"n": 2}', 3)],
        "good": [("true", 5), ("false", 3)],
    }


def test_a_column_of_unique_values_is_refused_only_if_asked_for():
    rows = [row | {"source": row["prompt"]} for row in pairs(1001)]
    assert prefdata.inspect(rows).figures["groups"] == {}
    with pytest.raises(PrefdataError, match="'source' has over 1,000 values"):
        prefdata.inspect(rows, by="source")


@pytest.mark.slow
@pytest.mark.parametrize(("longer", "remedy"), [(0.68, "--balance"), (1, "--poet")])
def test_the_advised_commands_read_the_input_as_it_was_inspected(
    tokenizer, tmp_path, monkeypatch, capsys, longer, remedy
):
    monkeypatch.chdir(tmp_path)
    rows = [
        {"q": r["prompt"], "good": r["chosen"], "bad": r["rejected"]}
        for r in pairs(200, longer=longer)
    ]
    columns = ("--column=prompt=q", "--column=chosen=good", "--column=rejected=bad")
    flags = (*columns, "--tokenizer", tokenizer, "--max-length", 300)
    printed = run(
        capsys, "inspect", saved(rows, tmp_path / "my pairs.jsonl"), *flags, "--details"
    ).out
    lines = [shlex.split(line) for line in printed.splitlines() if line.startswith("    prefdata")]
    (shards, *texts), lines = lines[:-4], lines[-4:]
    assert shards == lines[0] and len(texts) == (longer < 1)  # Else balancing would keep nothing.
    assert all("--max-length" not in text and "prompt=q" in text for text in texts)
    assert [line[1] for line in lines] == ["prepare", "fit"] * 2 and remedy in lines[2]
    for prepare, fit in (lines[:2], lines[2:]):
        run(capsys, *prepare[1:])
        assert prefdata.open_shards(fit[2]).manifest["max_length"] == 300
        assert prefdata_train.cli.build_parser().parse_args(fit[1:]).model == tokenizer
    assert "prefdata prepare" not in advice(pairs(200, longer=0.5))


def test_advice_follows_the_figures(tokenizer):
    assert "The longer response wins 100.0%" in advice(pairs(200, longer=1))
    assert "The shorter response wins 100.0%" in advice(pairs(200, longer=0))
    assert "too few prompts" in advice(pairs(4, longer=0.5))
    mixed = advice(pairs(99, longer=1, source="a") + pairs(99, longer=0, seed=1, source="b"))
    assert "length says little" in mixed
    assert "100.0% in 'a' and 0.0% in 'b'" in mixed
    assert "formatting" not in mixed
    bold = [row | {"chosen": f"**{row['chosen']}**"} for row in pairs(30)]
    assert "the winner tends to have more bold spans (9" in advice(bold)
    prefixes = [row | {"chosen": row["rejected"] + " sun"} for row in pairs(30)]
    assert "POET may not suit" in advice(prefixes, tokenizer=tokenizer, poet_eos="drop")
    assert "POET may not suit" not in advice(pairs(30), tokenizer=tokenizer, poet_eos="drop")


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"chosen": "same", "rejected": "same"}, "No pair is usable"),
        ({"chosen": "sun", "rejected": "moon"}, "no bias in words"),
        ({"chosen": "sun </s>", "rejected": "moon"}, "Tokenizing would drop 1 pair"),
    ],
)
def test_data_with_nothing_to_measure(tokenizer, row, said):
    inspection = prefdata.inspect([row | {"prompt": "Q"}], tokenizer=tokenizer, by="file")
    assert said in str(inspection.details())
    assert said in inspection.html()
    assert json.loads(json.dumps(inspection.figures, allow_nan=False)) == inspection.figures


def test_data_cannot_steer_the_terminal(tmp_path, capsys):
    rows = pairs(40, longer=1, source="\x1b[2J\nAdvice") + pairs(40, longer=0, source="[red]\u202e")
    out = run(capsys, "inspect", saved(rows, tmp_path / "in.jsonl"), "--details").out
    assert "\\x1b[2J Advice" in out
    assert "[red]\\u202e" in out
    assert out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--by", "sorce"], "no column 'sorce'. Did you mean 'source'?"),
        (["--max-length", 64], "Add --tokenizer"),
        (["--html", "in.jsonl"], "in.jsonl is also an input"),
    ],
)
def test_wrong_settings(tmp_path, capsys, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    before = saved(pairs(3, source="a"), tmp_path / "in.jsonl").read_bytes()
    assert message in run(capsys, "inspect", "in.jsonl", *flags, status=1).err
    assert (tmp_path / "in.jsonl").read_bytes() == before


def test_augmented_and_tokenized_pairs_are_refused(tokenizer):
    for pipeline in (prefdata.read(pairs(3)).rcbt(), prefdata.read(pairs(3)).tokenize(tokenizer)):
        with pytest.raises(PrefdataError, match="Call it before"):
            prefdata.inspect(pipeline)


@pytest.mark.slow
def test_the_terminal_report_loads_no_slow_library(tmp_path):
    code = (
        "import sys, prefdata.cli; assert prefdata.cli.main(['inspect', sys.argv[1]]) == 0; "
        "assert not {'torch', 'transformers', 'matplotlib', 'scipy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, saved(pairs(3), tmp_path / "a.jsonl")], check=True)


@pytest.mark.parametrize(
    ("name", "count", "longer"), [("hh_helpful", 2339, 0.590), ("oasst1_messages", 185, 0.638)]
)
def test_real_data(real_data, name, count, longer):
    figures = prefdata.inspect(real_data / "pairs" / f"{name}.jsonl.gz").figures
    assert (figures["pairs"], round(figures["measures"]["words"]["more"] / count, 3)) == (
        count,
        longer,
    )
    moved = [sum(figures[section].values()) for section in ("added", "set_aside", "dropped")]
    assert figures["rows"] + moved[0] - moved[1] - moved[2] == count
