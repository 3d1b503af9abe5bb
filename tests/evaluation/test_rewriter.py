"""The sets that a language model writes, against a scripted server."""

import re

import pytest

import prefdata
from tests.evaluation import made
from tests.evaluation.made import accuracy, rows_of, text, words
from tests.evaluation.scripted import competent, completion, sections

PAIRS = made.make_pairs(6, longest=40)


def write(kind, server, out, **settings):
    model = prefdata.Server(server.url, "scripted", **settings)
    return prefdata.evalset(kind, PAIRS, server=model).write(out)


@pytest.mark.slow
def test_rewrites_take_length_out_of_the_label(server, command, tmp_path):
    source, out = made.write_lines(tmp_path / "pairs.jsonl", PAIRS), tmp_path / "q.parquet"
    command("evalset", "quality,multi-length", source, "--out", out, *server.flags)
    quality, ladders = rows_of(out, "quality"), rows_of(out, "multi-length")
    assert [words(r["chosen"]) > words(r["rejected"]) for r in quality] == [False, True] * 6
    assert (accuracy(quality, made.longer), accuracy(quality, made.knows_quality)) == (0.5, 1)
    assert len(ladders) == 18
    for a, b, c in zip(ladders[::3], ladders[1::3], ladders[2::3], strict=True):
        assert words(a["chosen"]) < words(b["chosen"]) < words(c["chosen"])
        assert a["id"] == b["id"] == c["id"]

    derived = tmp_path / "l.parquet"
    command("evalset", "length,satisfied", out, "--out", derived)
    rows = rows_of(derived, "length")
    assert len(rows) == 12 and {row["id"] for row in rows} == {row["id"] for row in quality}
    assert all(
        text(row[side]).startswith("good") for row in rows for side in ("chosen", "rejected")
    )
    assert (accuracy(rows, made.obeys), accuracy(rows, made.longer)) == (1, 0.5)

    scores = made.scored(rows_of(out) + rows_of(derived), made.longer)
    report = prefdata.report(out, derived, made.write_lines(tmp_path / "m.jsonl", scores))
    value = {name: entries["m"]["value"] for name, entries in report["metrics"].items()}
    assert value["quality_eval_accuracy"] == value["length_eval_accuracy_rewrites"] == 0.5
    assert value["multi_length_slope"] * report["scales"]["m"]["sd"] == pytest.approx(100)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reason", "spoil"),
    [
        ("cut_off", lambda good: completion(good, "length")),
        ("refused", lambda good: completion(good, "content_filter")),
        ("refused", lambda good: completion(None, refusal="No.")),
        ("empty", lambda good: " \n"),
        ("unparseable", lambda good: "I cannot help with that."),
        ("unparseable", lambda good: f"{good} (kept inside </rewrite>"),
        ("wrong_length", lambda good: f"<rewrite>{'word ' * 900}</rewrite>"),
    ],
)
def test_a_bad_rewrite_is_retried_and_then_costs_both_pairs(server, tmp_path, reason, spoil):
    def is_target(body):
        return sections(body).get("RESPONSE") == PAIRS[2]["rejected"]

    server.script = lambda body: spoil(competent(body)) if is_target(body) else competent(body)
    account = write("quality", server, tmp_path / "q.parquet", attempts=2)
    assert account["sets"]["quality"]["skipped"] == {reason: 1}
    assert sum(map(is_target, server.bodies)) == 2
    prompts = [text(row["prompt"]) for row in rows_of(tmp_path / "q.parquet")]
    assert len(prompts) == 10 and PAIRS[2]["prompt"] not in prompts


def test_a_rewrite_that_changes_the_meaning_is_written_again(server, tmp_path):
    def script(body):
        texts = sections(body)
        if "REWRITE" in texts:
            return "Verdict: different" if "lie" in texts["REWRITE"] else "Verdict: same"
        lies = body["temperature"] == 0 or "Question 4" in texts["CONVERSATION"]
        return competent(body).replace("good", "lie") if lies else competent(body)

    server.script = script
    account = write("multi-length", server, tmp_path / "m.parquet")
    assert account["sets"]["multi-length"]["skipped"] == {"meaning_changed": 1}
    assert [text(row["chosen"])[:4] for row in rows_of(tmp_path / "m.parquet")] == ["good"] * 15


@pytest.mark.slow
def test_a_capped_job_resumes_and_pays_for_nothing_twice(server, command, tmp_path):
    source, out = made.write_lines(tmp_path / "pairs.jsonl", PAIRS), tmp_path / "q.parquet"
    job = ("evalset", "quality", source, "--out", out, *server.flags)

    def planned():
        return int(re.search(r"usable +(\d+)", command(*job, "--dry-run").out)[1])

    assert planned() == 48 and not server.bodies
    assert "--max-calls 20" in command(*job, "--max-calls", 20, status=1).err
    assert len(server.bodies) == 20 and not out.exists()
    assert planned() == 28
    command(*job)
    assert len(server.bodies) == len({str(body) for body in server.bodies}) == 48
    first = out.read_bytes()
    command(*job, "--overwrite", "--max-calls", 0)
    assert out.read_bytes() == first


def test_a_key_that_is_a_word_of_the_data_changes_no_row(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PLACEHOLDER", "anything")
    pairs = [{"prompt": "Hi", "chosen": "Ask anything you like and I will help", "rejected": "No"}]
    model = prefdata.Server(server.url, "scripted", api_key_env="PLACEHOLDER")
    rows = prefdata.evalset("multi-length", pairs, server=model).collect().to_pylist()
    assert [text(row["chosen"]).split()[1] for row in rows] == ["anything"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("opening", ["<think>", ""])
def test_a_draft_in_the_reasoning_is_not_the_rewrite(server, tmp_path, opening):
    write("quality", server, tmp_path / "plain.parquet")

    def script(body):
        request = body["messages"][1]["content"]
        return f"{opening}{request}\n<rewrite>a draft</rewrite></think>{competent(body)}"

    server.script = script
    write("quality", server, tmp_path / "thought.parquet", cache=str(tmp_path / "other"))
    assert rows_of(tmp_path / "thought.parquet") == rows_of(tmp_path / "plain.parquet")


def test_a_tag_that_is_part_of_the_data_is_not_taken_for_reasoning(server):
    pairs = [{"prompt": "Hi", "chosen": "Write </think> to end the block", "rejected": "No"}]
    model = prefdata.Server(server.url, "scripted")
    rows = prefdata.evalset("multi-length", pairs, server=model).collect().to_pylist()
    assert [text(row["chosen"]).split()[1] for row in rows] == ["</think>"] * 3
