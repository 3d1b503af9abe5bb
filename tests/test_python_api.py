"""Looking at pairs, saving them, and calling the library wrongly."""

import dataclasses
import gzip
import html.parser
import inspect
import json
import pickle

import numpy as np
import polars as pl
import pytest
import transformers

import prefdata
import prefdata.cli
import prefdata.transforms
import prefdata_train
from prefdata import PrefdataError
from prefdata_train.config import FitSettings
from prefdata_train.inference.settings import GenerateSettings, ScoreSettings
from tests.support import folder_hashes, pair, random_pairs, texts, write_jsonl
from tests.tokens.test_trajectories import agent_rows

ATTACK = '<script>alert(1)</script><img src=x onerror="alert(2)">'


@pytest.fixture
def rows():
    return [row | {"n": n} for n, row in enumerate(random_pairs(700))]


@pytest.fixture
def data(rows, tmp_path):
    return write_jsonl(tmp_path / "pairs.jsonl", rows)


def tags_in(markup):
    """Also those of a page inside a frame."""
    found, parser = [], html.parser.HTMLParser()

    def start(tag, attributes):
        found.extend([tag, *tags_in(dict(attributes).get("srcdoc", ""))] if attributes else [tag])

    parser.handle_starttag = start
    parser.feed(markup)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps",
    [
        lambda pairs, _: pairs,
        lambda pairs, _: pairs.filter("n % 150 = 149"),
        lambda pairs, _: pairs.filter("n < 0"),
        lambda pairs, _: pairs.clean().dedup().split(0.3)[1],
        lambda pairs, _: pairs.rcbt(draw="near"),
        lambda pairs, tokenizer: pairs.tokenize(tokenizer, max_length=60).poet(),
    ],
)
def test_head_and_len_agree_with_all_the_rows(steps, data, toy_tokenizer, several_tasks):
    pipeline = steps(prefdata.read(data), toy_tokenizer)
    whole = pipeline.collect().to_pylist()
    assert len(pipeline) == len(whole) and pipeline
    for n in (0, 4, 5000):
        assert pipeline.head(n).collect().to_pylist() == whole[:n]


def test_head_spans_files_and_is_a_pipeline(rows, toy_tokenizer, tmp_path):
    files = [write_jsonl(tmp_path / f"{n}.jsonl", rows[n : n + 200]) for n in (0, 200, 400)]
    head = prefdata.read(files).filter("n >= 195").head(300)
    assert head.filter("n % 2 = 0").head(3).collect()["n"].to_pylist() == [196, 198, 200]
    shards = head.tokenize(toy_tokenizer).pack().write(tmp_path / "shards")
    assert shards.manifest["splits"]["train"]["pairs"] == 300
    assert prefdata.verify(shards.folder) == []


@pytest.mark.slow
def test_looking_reads_only_the_start(tmp_path):
    text = "".join(json.dumps(row) + "\n" for row in random_pairs(30_000, most_words=90)).encode()
    (tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(text, 1)[:-5000])
    pairs = prefdata.read(tmp_path / "cut.jsonl.gz").clean()
    assert len(pairs.head(3)) == 3 and "Item 0-4" in pairs._repr_html_()
    with pytest.raises(PrefdataError):
        len(pairs)


def test_repr_says_what_will_run_and_reads_nothing():
    pairs = prefdata.read("missing.jsonl").clean().split(0.2)[1].rcbt(draw="near")
    steps = "read(missing.jsonl) > clean > split(eval=0.2, part='eval') > "
    steps += "rcbt(draw='near', both=True)"
    assert repr(pairs) == f"<Pairs: {steps}>"
    assert "no such file" in pairs._repr_html_()


@pytest.mark.slow
def test_users_text_stays_text_in_a_notebook():
    rows = [
        pair(f"{ATTACK} {n}", ATTACK + " a" * n, "No.", chosen_score=n, rejected_score=3)
        | {ATTACK: ATTACK}
        for n in range(12)
    ]
    pairs = prefdata.read(rows)
    for shown in (pairs, prefdata.inspect(pairs, by=ATTACK), prefdata.report({ATTACK: rows})):
        markup = shown._repr_html_()
        assert "alert(1)" in markup and "table" in tags_in(markup)
        assert not {"script", "img"} & set(tags_in(markup))


def test_pandas_gets_lists_that_read_back(data):
    frame = prefdata.read(data).to_pandas()
    assert frame["prompt"][0] == [{"role": "user", "content": random_pairs(1)[0]["prompt"]}]
    assert prefdata.read(frame).collect().to_pylist() == prefdata.read(data).collect().to_pylist()


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_saved_pairs_read_back_in_their_order(suffix, data, tmp_path, several_tasks):
    pairs = prefdata.read(data).map(chosen_text=pl.col("chosen_text") + "!").dedup().balance()
    counts = pairs.write(out := tmp_path / f"clean.{suffix}")
    assert prefdata.read(out).collect().to_pylist() == pairs.collect().to_pylist()
    assert counts == pairs.counts()
    pairs.write(again := tmp_path / f"again.{suffix}", workers=2)
    assert again.read_bytes() == out.read_bytes()


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_trajectories_and_tools_survive_saving(suffix, tmp_path):
    pairs = prefdata.read(agent_rows(6), responses="trajectory")
    pairs.write(out := tmp_path / f"agents.{suffix}")
    again = prefdata.read(out, responses="trajectory")
    assert again.collect().to_pylist() == pairs.collect().to_pylist()
    if suffix == "jsonl":  # As chat templates take them.
        sides = [json.loads(line)["chosen"] for line in out.read_text().splitlines()]
        calls = [m["tool_calls"] for side in sides for m in side if "tool_calls" in m]
        assert calls and all(isinstance(call, list) for call in calls)


def test_what_cannot_be_saved_changes_nothing(data, tmp_path):
    pairs, before = prefdata.read(data), folder_hashes(tmp_path)
    bad = prefdata.read([pair(), pair("Other?", blob=1)]).map(blob=pl.lit(b"\xff"))
    for source, name, message in (
        (pairs, data.name, "also an input"),
        (pairs, "shards", "must end in .jsonl or .parquet"),
        (pairs.rcbt(), "a.jsonl", "no place for the length instructions"),
        (pairs.filter("n < 0"), "a.jsonl", "Nothing is left to write"),
        (bad, "a.jsonl", "Write .parquet instead"),
    ):
        with pytest.raises(PrefdataError, match=message):
            source.write(tmp_path / name, overwrite=True)
    assert folder_hashes(tmp_path) == before


def test_prepare_saves_text_and_holds_out_only_when_asked(data, tmp_path, capsys):
    def prepare(name, *flags):
        return prefdata.cli.main(
            ["prepare", str(data), "--text", "--out", str(tmp_path / name), *flags]
        )

    pairs = prefdata.read(data).clean().dedup()
    assert prepare("all.jsonl") == prepare("a.parquet", "--eval-fraction", "0.1", "--balance") == 0
    train, held_out = pairs.split(0.1)
    saved = {"all.jsonl": pairs, "a.parquet": train.balance(), "a.eval.parquet": held_out}
    for name, expected in saved.items():
        assert texts(prefdata.read(tmp_path / name)) == texts(expected)
    assert prepare("b.jsonl", "--poet") == prepare("b.jsonl", "--tokenizer", "gpt2") == 1
    assert "--poet is for shards" in capsys.readouterr().err


def test_a_loaded_tokenizer_is_taken_as_it_is_and_left_so(toy_tokenizer):
    tokenizer = transformers.AutoTokenizer.from_pretrained(toy_tokenizer)
    tokenizer.add_tokens(["fox jumps"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|said|>"]})
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "{{ m.role }}", "<|said|>{{ m.role }}"
    )
    tokenizer("a b c", truncation=True, max_length=2)  # This stays set in its backend.
    pairs = prefdata.read([pair(chosen="the fox jumps high"), *random_pairs(5)])
    tokenized = pairs.tokenize(tokenizer).collect().to_pylist()
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 2
    assert tokenizer.convert_tokens_to_ids("fox jumps") in tokenized[0]["chosen_ids"]
    for text, ids in zip(pairs.collect().to_pylist(), tokenized, strict=True):
        whole = tokenizer.apply_chat_template(text["prompt"] + text["chosen"], return_dict=False)
        assert ids["chosen_prompt_ids"] + ids["chosen_ids"] == whole


def test_the_users_columns_outlast_tokenizing(rows, toy_tokenizer):
    pairs = prefdata.read([row | {"chosen_ids": "mine"} for row in rows[:30]])
    numbers = dict(zip(*pairs.collect().select(["id", "n"]).to_pydict().values(), strict=True))
    tokenized = pairs.rcbt().tokenize(toy_tokenizer).poet().collect().to_pylist()
    assert len(tokenized) > 30
    assert all((r["n"], r["source_chosen_ids"]) == (numbers[r["id"]], "mine") for r in tokenized)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: prefdata.read("a", colums={}), "Did you mean 'columns'"),
        (lambda p: prefdata.read("a", columns=["prompt"]), "Pass a dict"),
        (lambda p: p.split("0.1"), "eval='0.1'. Pass a number"),
        (lambda p: p.split(0.1, 0.2), r"Call it as in split\(eval, sft=\.\.\."),
        (lambda p: p.clean(keep_equal_scores="false"), "True or False"),
        (lambda p: p.tokenize(), "missing a required argument: 'tokenizer'"),
        (lambda p: p.tokenize(None), "Pass text or a path or a LoadedTokenizer"),
        (lambda p: p.head(2.5), "a whole number"),
        (lambda p: p.filter(3), "polars expression"),
        (lambda p: p.dedup(keep="first"), "Leave it out"),
        (lambda p: p.batches(batch_size=2), "Leave it out"),
        (lambda p: prefdata.read("a", columns={"prompt": 3}), "a dict of texts"),
        (lambda p: prefdata.Server(url="a"), "Choose from: .*base_url"),
        (lambda p: prefdata.Pairs([]), r"prefdata\.read"),
        (lambda p: p.write(None), "a path"),
        (lambda p: prefdata.evalset("all", p, sample="9"), "a whole number"),
        (lambda p: prefdata.inspect(p, wokers=2), "Did you mean 'workers'"),
        (lambda p: prefdata.transforms.clean([]), "Table"),
        (lambda p: prefdata_train.fit("s", model="m", out="o", lr=1), "unknown key 'lr'"),
        (lambda p: prefdata_train.score(3, p), "Pass text or a path or a Model"),
    ],
)
def test_a_wrong_argument_names_its_remedy(call, message):
    with pytest.raises(PrefdataError, match=message):
        call(prefdata.read([pair()]))


def test_calls_that_worked_still_do():
    pairs = prefdata.read(random_pairs(30))
    assert texts(pairs.split(np.float64(0.5), seed=np.int64(1))[0]) == texts(
        pairs.split(0.5, seed=1)[0]
    )
    assert len(prefdata.transforms.clean(next(pairs.batches()))) == 30
    with pytest.raises(TypeError):
        pairs.clean(wrong=1)
    assert pickle.loads(pickle.dumps(prefdata.read)) is prefdata.read


@pytest.mark.parametrize(
    ("name", "settings"),
    [("fit", FitSettings), ("score", ScoreSettings), ("generate", GenerateSettings)],
)
def test_every_flag_is_a_documented_keyword(name, settings):
    function = getattr(prefdata_train, name)
    parameters = inspect.signature(function).parameters
    for field in dataclasses.fields(settings):
        if not field.metadata["flag"].positional and field.name != "out":
            assert parameters[field.name].default == field.default
            assert field.metadata["flag"].help in function.__doc__


def test_a_plain_function_sees_each_pair_once_however_many_steps_follow(small_tasks):
    rows, seen = random_pairs(200), []

    def is_short(pair):
        seen.append(pair["id"])
        return pair["chosen_words"] < 40

    pairs = prefdata.read(rows).filter(is_short).measure("foxes", lambda text: text.count("fox"))
    found = list(pairs.sample(100).balance(on="foxes").rcbt())
    assert len(seen) == len(set(seen)) == 200
    originals = [each for each in found if each["kind"] == "original"]
    assert originals and all(len(each["chosen"][0]["content"].split()) < 40 for each in found[:1])
    assert all(p["chosen_foxes"] == p["chosen"][0]["content"].count("fox") for p in originals)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_map_takes_a_function_of_a_value_or_of_a_dict(tmp_path, small_tasks, workers):
    def shout(pair):
        pair["chosen_text"] = pair["chosen_text"].upper()
        return pair

    rows = random_pairs(120)
    pairs = prefdata.read(rows).map(shout, rare=lambda p: 1 if "0-7:" in p["prompt_text"] else None)
    pairs.write(tmp_path / "out.parquet", workers=workers)
    saved = prefdata.read(tmp_path / "out.parquet")
    assert [chosen for _, chosen, _ in texts(saved)] == [row["chosen"].upper() for row in rows]
    assert saved.to_polars()["rare"].sum() == 1 and "chosen_words" not in saved.columns
    with pytest.raises(PrefdataError, match=r"<rows>, line \d+: <lambda> raised KeyError"):
        prefdata.read(rows).filter(lambda pair: pair["topic"]).collect()


def test_a_pipeline_can_be_looked_into(toy_tokenizer):
    pairs = prefdata.read([row | {"n": n} for n, row in enumerate(random_pairs(9))])
    assert [pairs[0]["n"], pairs[-1]["n"], *(p["n"] for p in pairs[2:6:2])] == [0, 8, 2, 4]
    assert [pair["n"] for pair in pairs] == list(range(9))
    assert pairs.columns == ["id", "prompt", "chosen", "rejected", "n"]
    assert pairs.inspect(by="n").figures == prefdata.inspect(pairs, by="n").figures
    assert pairs.tokenize(toy_tokenizer)[3]["n"] == 3
    with pytest.raises(IndexError):
        pairs[9]
    with pytest.raises(PrefdataError, match=r"poet\(\) works on tokens. Call tokenize"):
        pairs.poet()
