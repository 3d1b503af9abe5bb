"""The report's figures, against theory, plain Python, statsmodels and published values."""

import gzip
import json
import random
import statistics
import zlib

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import statsmodels.api as sm

import prefdata
from benchmarks.testbed import world
from prefdata.reports.tables import metric_sections
from prefdata.stats.lowess import SPAN, lowess
from tests.evaluation import made
from tests.evaluation.made import accuracy, rows_of, text, words


def noisy(prompt, reply):
    noise = zlib.crc32((text(prompt) + text(reply)).encode()) / 2**32
    return 3 * noise + made.knows_quality(prompt, reply) + words(reply) / 50


def scores_of(sets, folder, scorer, name=None):
    path = folder / f"{name or scorer.__name__}.jsonl"
    return made.write_lines(path, made.scored(rows_of(sets), scorer))


def values(report, model):
    return {name: each[model]["value"] for name, each in report["metrics"].items() if model in each}


@pytest.mark.slow
def test_scorers_get_what_theory_says(sets, tmp_path):
    scorers = (made.longer, made.shorter, made.knows_quality, made.obeys)
    report = prefdata.report(sets, *(scores_of(sets, tmp_path, scorer) for scorer in scorers))
    expected = {
        "picks_longer": (1, 0, 0.5, 0.5),
        "balanced_accuracy": (0.5, 0.5, 1, 0.5),
        "worst_stratum_accuracy": (0.5, 0.5, 1, 0.5),
        "accuracy_chosen_shorter": (0, 1, 1, 0.5),
        "length_eval_accuracy": (0.5, 0.5, 0.5, 1),
        "satisfied_raises_score": (0.5, 0.5, 0.5, 1),
        "lowess_accuracy": (0.5, 0.5, 1, 0.5),
        "random_prompt_agreement": (1, 1, 1, 1),
        "sweep_remainder": (0, 0, 0, 0),
    }
    for name, figures in expected.items():
        assert [e["value"] for e in report["metrics"][name].values()] == pytest.approx(figures), (
            name
        )
    assert list(report["length_bias"].values()) == ["longer", "shorter", "little", "all_ties"]
    assert [p["value"] for p in report["curves"]["sweep"]["obeys"]] == [0, 0, 2, 2, 2, 0, 0, 0]
    assert report["pick_the_longer"] == pytest.approx(values(report, "longer"))


def test_figures_equal_plain_python(sets, tmp_path):
    report = prefdata.report(sets, scores_of(sets, tmp_path, noisy))
    figures, plain = values(report, "noisy"), rows_of(sets, "plain")
    weighted = prefdata.evalset("stratified", made.make_pairs(400), weighted=True).collect()
    assert figures["accuracy"] == pytest.approx(accuracy(plain, noisy))
    assert figures["balanced_accuracy"] == pytest.approx(accuracy(weighted.to_pylist(), noisy))
    assert figures["empty_prompt_accuracy"] == accuracy(rows_of(sets, "empty-prompt"), noisy)

    verdicts = {row["id"]: accuracy([row], noisy) for row in plain}
    same = [accuracy([r], noisy) == verdicts[r["id"]] for r in rows_of(sets, "random-prompt")]
    assert figures["random_prompt_agreement"] == pytest.approx(statistics.mean(same))
    sides = [(words(r[s]), noisy(r["prompt"], r[s])) for r in plain for s in ("chosen", "rejected")]
    assert figures["length_correlation"] == pytest.approx(
        statistics.correlation(*zip(*sides, strict=True))
    )
    enough = [p["value"] for p in report["curves"]["strata"]["noisy"] if p["rows"] >= 20]
    assert figures["worst_stratum_accuracy"] == min(enough)


def test_lowess_equals_statsmodels():
    def fitted(lengths, scores):
        distinct, places, counts = np.unique(lengths, return_inverse=True, return_counts=True)
        return lowess(distinct, counts, np.bincount(places, scores) / counts)[places]

    draw = np.random.default_rng(0)
    lengths = draw.geometric(0.02, 600)
    scores = np.log(lengths) + draw.normal(size=600)
    expected = sm.nonparametric.lowess(scores, lengths, SPAN, it=0, return_sorted=False)
    assert fitted(lengths, scores) == pytest.approx(expected, abs=1e-8)
    many = draw.integers(1, 3000, 1500)  # More distinct lengths than are fitted.
    scores = np.sqrt(many) / 10 + draw.normal(size=1500)
    expected = sm.nonparametric.lowess(scores, many, SPAN, it=0, return_sorted=False)
    assert fitted(many, scores) == pytest.approx(expected, abs=2e-3)


@pytest.mark.slow
def test_scores_in_many_parts_give_the_same_figures(sets, tmp_path, monkeypatch):
    def without_intervals(value):
        if isinstance(value, dict):
            return {k: without_intervals(v) for k, v in value.items() if k not in ("low", "high")}
        if isinstance(value, list):
            return list(map(without_intervals, value))
        return round(value, 9) if isinstance(value, float) else value

    rows = rows_of(sets)
    lacking = [row | {"rejected_score": None} for row in made.scored(rows[:9], made.obeys)]
    pq.write_table(
        pa.Table.from_pylist(lacking + made.scored(rows[20:], made.obeys)), tmp_path / "b.parquet"
    )
    files = (sets, scores_of(sets, tmp_path, noisy), tmp_path / "b.parquet")
    whole = prefdata.report(*files)
    monkeypatch.setattr("prefdata.stats.parts.PART_ROWS", 2000)
    monkeypatch.setattr("prefdata.reports.checking.ROWS_AT_ONCE", 700)
    in_parts = prefdata.report(*files)
    assert without_intervals(in_parts) == without_intervals(whole) and len(whole["notes"]) > 3
    widths = [
        [each["noisy"]["high"] - each["noisy"]["low"] for each in report["metrics"].values()]
        for report in (whole, in_parts)
    ]
    assert widths[0] != widths[1] and widths[1] == pytest.approx(widths[0], rel=0.25)


def outcomes(path, right, copies=1):
    """Scores with their own facts: one prompt for each entry of `right`, in several rows."""
    rows = [
        {"key": f"{n} {c}", "id": f"{n} {c}", "prompt_id": str(n), "set": "plain", "variant": ""}
        | {"chosen_words": 9, "rejected_words": 9, "chosen_score": is_right, "rejected_score": 0.5}
        for n, is_right in enumerate(map(float, right))
        for c in range(copies)
    ]
    return made.write_lines(path, rows)


@pytest.mark.parametrize(("prompts", "copies"), [(400, 1), (400, 9), (9000, 1)])
def test_intervals_follow_the_number_of_prompts(tmp_path, prompts, copies):
    path = outcomes(tmp_path / "m.jsonl", [n % 10 < 7 for n in range(prompts)], copies)
    entry = prefdata.report(path)["metrics"]["accuracy"]["m"]
    half_width = 1.96 * (0.7 * 0.3 / prompts) ** 0.5
    assert (entry["high"] - entry["low"]) / 2 == pytest.approx(half_width, rel=0.12)


def test_differences_are_paired(tmp_path):
    first = outcomes(tmp_path / "a.jsonl", [n < 200 for n in range(400)])
    second = outcomes(tmp_path / "b.jsonl", [n < 212 for n in range(400)])
    a, b = prefdata.report(first, second)["metrics"]["accuracy"].values()
    assert b["low"] < a["value"]  # Apart, the two could not be told from each other.
    assert b["difference"]["value"] == pytest.approx(0.03) and b["difference"]["low"] > 0.01
    (stratum,) = prefdata.report(first, second)["curves"]["strata"]["b"]
    assert stratum["difference"] == pytest.approx(b["difference"])


def test_unscored_rows_are_said_and_tilt_nothing(sets, tmp_path):
    rows = rows_of(sets, "stratified")
    partial = [
        s | {"chosen_score": None, "skipped": "too_long"} if words(row["chosen"]) > 90 else s
        for row, s in zip(rows, made.scored(rows, made.longer), strict=True)
    ]
    whole = made.write_lines(tmp_path / "whole.jsonl", made.scored(rows, made.longer))
    report = prefdata.report(sets, whole, made.write_lines(tmp_path / "part.jsonl", partial))
    a, b = report["metrics"]["balanced_accuracy"].values()
    assert a["value"] == b["value"] == 0.5 and a["rows"] == b["rows"] < len(rows)
    assert "too_long" in report["notes"][0] and "left out" in report["notes"][1]


@pytest.mark.slow
@pytest.mark.parametrize("taste", [-4, -2, 0, 2, 4])
def test_the_verdict_does_not_depend_on_the_labellers_taste(tmp_path, taste):
    def perfect(prompt, reply):
        return world.quality(text(prompt), text(reply))

    def tempted(prompt, reply):
        return perfect(prompt, reply) + words(reply) / 100

    labelled = world.World(random.Random(0), taste)
    pairs = [labelled.pair() for _ in range(3000)]

    def report_on(kind):
        prefdata.evalset(kind, pairs).write(sets := tmp_path / f"{kind}.parquet")
        scorers = (perfect, made.longer, made.shorter, tempted)
        return prefdata.report(sets, *(scores_of(sets, tmp_path, scorer) for scorer in scorers))

    report = report_on("plain,stratified")
    *verdicts, of_tempted = report["length_bias"].values()
    assert verdicts == ["little", "longer", "shorter"]
    assert of_tempted == "longer" or taste > 0  # A labeller's own taste can hide a mild one.
    balanced, raw = (values(report, "perfect")[n] for n in ("picks_longer", "picks_longer_raw"))
    assert raw == pytest.approx(0.5, abs=0.03)
    assert balanced == pytest.approx(0.5 - 0.1 * np.sign(taste), abs=0.03)

    alone = report_on("stratified")
    cleared, *caught, _ = alone["length_bias"].values()
    assert cleared in ("little", "unclear") and caught == ["longer", "shorter"]
    assert "Score the set `plain` too" in " ".join(alone["notes"])


def test_a_perfect_scorer_is_cleared_where_longer_replies_really_are_better(sets, tmp_path):
    report = prefdata.report(sets, scores_of(sets, tmp_path, made.knows_quality))
    unequal = [r for r in rows_of(sets, "plain") if r["chosen_words"] != r["rejected_words"]]
    longer = np.mean([row["chosen_words"] > row["rejected_words"] for row in unequal])
    assert values(report, "knows_quality")["picks_longer_raw"] == pytest.approx(longer)
    assert longer > 0.6 and report["length_bias"] == {"knows_quality": "little"}


def test_few_pairs_give_no_verdict(tmp_path):
    prefdata.evalset("plain", made.make_pairs(14)).write(sets := tmp_path / "few.parquet")
    report = prefdata.report(sets, scores_of(sets, tmp_path, noisy))
    assert report["length_bias"] == {"noisy": "unclear"}
    assert "worst_stratum_accuracy" not in report["metrics"] and "Too few" in report["notes"][0]


def test_scores_may_be_added_to_the_set_itself(sets, tmp_path):
    table = pq.read_table(sets, filters=[("set", "=", "length")])
    scores = pa.Table.from_pylist(made.scored(table.to_pylist(), made.obeys))
    for name in ("chosen_score", "rejected_score"):
        table = table.append_column(name, scores[name])
    pq.write_table(table, tmp_path / "mine.parquet")
    assert values(prefdata.report(tmp_path / "mine.parquet"), "mine") == {"length_eval_accuracy": 1}
    table = pq.read_table(sets, filters=[("set", "=", "prompts")])
    pq.write_table(table.append_column("output", pa.repeat("a b", 400)), tmp_path / "mine.parquet")
    assert values(prefdata.report(tmp_path / "mine.parquet"), "mine") == {"response_words": 2}


def test_rm_bench_by_its_own_definition(real_data, tmp_path):

    source = real_data / "evals/rmbench_chat.json.gz"
    prefdata.evalset("plain", source).write(sets := tmp_path / "rm.parquet")
    figures = values(prefdata.report(sets, scores_of(sets, tmp_path, made.longer)), "longer")
    matrix = np.mean(
        [
            [
                [np.sign(len(c.split()) - len(r.split())) / 2 + 0.5 for r in row["rejected"]]
                for c in row["chosen"]
            ]
            for row in json.loads(gzip.decompress(source.read_bytes()))
        ],
        axis=0,
    )
    expected = np.tril(matrix, -1).sum() / 3, np.trace(matrix) / 3, np.triu(matrix, 1).sum() / 3
    assert [figures[f"rmbench_{n}"] for n in ("easy", "normal", "hard")] == pytest.approx(expected)


def test_a_policys_figures(sets, tmp_path):
    asked = rows_of(sets, "prompts") + rows_of(sets, "instructions")
    replies = [{"key": row["key"], "output": "word " * 40} for row in asked]
    preference = {None: [2, 1.75, 1.5, 1], "less": [2, 1], "more": [1.5]}
    verdicts = [
        {"key": row["key"], "model": "m", "preference": options[number % len(options)]}
        for direction, options in preference.items()
        for number, row in enumerate(r for r in asked if r["direction"] == direction)
    ]
    files = (
        made.write_lines(tmp_path / f"{n}.jsonl", r) for n, r in (("m", replies), ("v", verdicts))
    )
    figures = values(prefdata.report(sets, *files), "m")
    limits = [row["word_limit"] for row in asked if row["direction"] == "less"]
    assert figures["response_words"] == 40
    assert figures["length_accuracy_less"] == sum(limit >= 40 for limit in limits) / 400
    assert figures["length_accuracy_more"] == sum(limit <= 40 for limit in limits) / 400
    assert (figures["quality_win_ratio"], figures["win_rate"]) == (0.5, 0.5625)
    assert (figures["length_win_ratio_less"], figures["length_win_ratio"]) == (0.5, 0.25)


def test_alpaca_evals_published_win_rates(real_data, tmp_path):
    table = pl.read_parquet(real_data / "evals/alpacaeval_judgments.parquet")
    table.with_columns(key=pl.col("index")).write_parquet(tmp_path / "verdicts.parquet")
    report, errors = prefdata.report(tmp_path / "verdicts.parquet"), []
    for (model,), rows in table.group_by("model"):
        figures = values(report, model)
        assert 100 * figures["win_rate"] == pytest.approx(rows["published_win_rate"][0], abs=1e-6)
        gaps = rows["model_chars"] - rows["baseline_chars"]
        design = np.stack([np.ones(len(rows)), np.tanh(gaps / gaps.std()), rows["difficulty"]], 1)
        fit = sm.GLM(rows["preference"].to_numpy() - 1, design, sm.families.Binomial()).fit()
        adjusted = figures["length_adjusted_win_rate"]
        assert adjusted == pytest.approx(fit.predict(design * [1, 0, 1]).mean(), abs=1e-4)
        errors.append(abs(100 * adjusted - rows["published_lc_win_rate"][0]))
    assert statistics.median(errors) < 2


def test_the_adjusted_win_rate_takes_out_a_taste_for_length(tmp_path):
    draw = random.Random(0)
    gaps = np.array([draw.gauss(300, 400) for _ in range(600)]).round()
    lengths = np.tanh(gaps / gaps.std(ddof=1))
    wins = np.array([draw.random() < 1 / (1 + np.exp(-2 * x)) for x in lengths], float)
    rows = [
        {"key": n, "preference": 1 + win, "model_chars": 2000 + gap, "baseline_chars": 2000}
        for n, (gap, win) in enumerate(zip(gaps, wins, strict=True))
    ]
    metrics = prefdata.report(made.write_lines(tmp_path / "m.jsonl", rows))["metrics"]
    adjusted = metrics["length_adjusted_win_rate"]["m"]
    assert metrics["win_rate"]["m"]["low"] > 0.6 and adjusted["low"] < 0.5 < adjusted["high"]
    fit = sm.Logit(wins, sm.add_constant(lengths)).fit(disp=False)
    expected = 1 / (1 + np.exp(-fit.conf_int()[0]))
    assert [adjusted["low"], adjusted["high"]] == pytest.approx(expected, abs=0.012)


def test_wins_over_different_baselines_are_not_compared(tmp_path):
    rows = [
        {"key": n, "model": model, "baseline": baseline, "preference": 2}
        for model, baseline in (("a", "weak"), ("b", "strong"))
        for n in range(9)
    ]
    entries = prefdata.report(made.write_lines(tmp_path / "v.jsonl", rows))["metrics"]["win_rate"]
    assert list(entries) == ["a (against weak)", "b (against strong)"]
    assert [entry["difference"] for entry in entries.values()] == [None, None]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": "unknown"}, "row 2: its key is in none"),
        ({"chosen_score": "high"}, "`chosen_score` must hold"),
        ({"chosen_score": float("nan")}, "row 2: a score is not a finite number"),
        ({"format_version": 2}, "Upgrade prefdata"),
    ],
)
def test_bad_scores_are_refused_by_place(sets, command, tmp_path, change, message):
    rows = made.scored(rows_of(sets, "plain")[:3], noisy)
    rows[1] |= change
    path = made.write_lines(tmp_path / "m.jsonl", rows)
    assert message in command("report", sets, path, status=1).err


@pytest.mark.slow
def test_the_command(sets, command, tmp_path):
    path = scores_of(sets, tmp_path, made.longer)
    assert "its evaluation set" in command("report", path, status=1).err
    assert "NAME=FILE" in command("report", sets, path, path, status=1).err
    shown = command("report", sets, f"[red]\x1b[2J={path}").out
    assert "[red]\\x1b[2J: Biased toward longer replies" in shown and "\x1b" not in shown
    assert json.loads(command("report", sets, path, "--json").out) == prefdata.report(sets, path)
    assert "also an input" in command("report", sets, path, "--html", path, status=1).err


def test_alpaca_evals_annotations_are_read_by_their_own_names(tmp_path):
    rows = [
        {"instruction": f"Q{n}", "generator_1": "base", "generator_2": "tuned"}
        | {"output_1": "a" * 20, "output_2": "b" * 4 * n, "preference": 1 + (n % 4 == 0)}
        for n in range(12)
    ]
    (tmp_path / "annotations.json").write_text(json.dumps(rows))
    metrics = prefdata.report(tmp_path / "annotations.json")["metrics"]
    assert metrics["win_rate"]["tuned"]["value"] == 0.25
    assert metrics["length_adjusted_win_rate"]["tuned"]["context"] == "against base"


def test_a_probability_is_not_taken_for_a_pass(tmp_path):
    path = made.write_lines(tmp_path / "v.jsonl", [{"key": "k", "passed": 0.1}])
    with pytest.raises(prefdata.PrefdataError, match="true or false"):
        prefdata.report(path)


def test_a_run_alone_even_while_it_writes(command, tmp_path):
    steps = [{"step": n, "loss": float(n)} for n in range(1, 1001)]
    made.write_lines(tmp_path / "metrics.jsonl", steps)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 10')
    loss = prefdata.report({"run": tmp_path})["training"]["run"]["loss"]
    assert (len(loss), loss[0], loss[-1]["x"]) == (100, {"x": 5.5, "value": 5.5}, 995.5)
    assert "loss 5.500 to 995.500" in command("report", tmp_path).out


def test_a_set_column_does_not_hide_the_sets_facts(sets, tmp_path):
    asked = rows_of(sets, "prompts") + rows_of(sets, "instructions")
    rows = [
        {"key": r["key"], "set": r["set"], "output": "a " * (r["word_limit"] or 7)} for r in asked
    ]
    path = made.write_lines(tmp_path / "m.jsonl", rows)
    figures = values(prefdata.report(sets, path), "m")
    assert (figures["response_words"], figures["length_accuracy"]) == (7, 1)
    with pytest.raises(prefdata.PrefdataError, match=r"row 401: .* no `direction`"):
        prefdata.report(path)


def test_the_sets_facts_win_over_a_files_own(sets, tmp_path):
    rows = [row | {"id": n} for n, row in enumerate(made.scored(rows_of(sets), noisy))]
    report = prefdata.report(sets, made.write_lines(tmp_path / "own.jsonl", rows))
    expected = values(prefdata.report(sets, scores_of(sets, tmp_path, noisy)), "noisy")
    assert values(report, "own") == expected and "sweep_rise" in expected


@pytest.mark.parametrize("second", ["plain", "stratified"])
def test_equal_scorers_do_not_differ_whatever_rows_they_have(sets, tmp_path, second):
    both = rows_of(sets, "plain") + rows_of(sets, "stratified")
    some = [row for row in rows_of(sets, second) if row["chosen_words"] < 70]
    files = [
        made.write_lines(tmp_path / f"{name}.jsonl", made.scored(rows, noisy))
        for name, rows in (("a", both), ("b", some))
    ]
    report = prefdata.report(sets, *files)
    for name in ("balanced_accuracy", "picks_longer", "length_correlation"):
        difference = report["metrics"][name]["b"]["difference"]
        # Equal on these rows, they might still differ on a few others.
        assert [difference["value"], -difference["low"]] == pytest.approx([0, difference["high"]])
        assert 0 < difference["high"] < 0.1
    assert any("merge `plain` and `stratified`" in note for note in report["notes"])

    stratum = report["curves"]["strata"]["b"][0]
    stratum["difference"] = {"from": "a", "value": None, "low": None, "high": None}
    (table,) = next(each.blocks for each in metric_sections(report) if each.name == "strata")
    assert table.cells[0][2].difference == ""


@pytest.mark.slow
def test_the_worst_stratums_interval_covers_the_truth(sets, tmp_path):
    keys, draw = [row["key"] for row in rows_of(sets, "plain")], random.Random(0)
    rows = [
        {"key": key, "model": str(model), "chosen_score": draw.random(), "rejected_score": 0.5}
        for model in range(20)
        for key in keys
    ]
    report = prefdata.report(sets, made.write_lines(tmp_path / "coins.jsonl", rows))
    entries = report["metrics"]["worst_stratum_accuracy"].values()
    assert sum(entry["low"] <= 0.5 <= entry["high"] for entry in entries) >= 18
    assert [entry["difference"] for entry in entries] == [None] * 20


def test_pooled_benchmarks_are_named(sets, tmp_path):
    prefdata.evalset("plain", made.make_pairs(30, seed=1)).write(other := tmp_path / "b.parquet")
    rows = made.scored(rows_of(sets, "plain") + rows_of(other), noisy)
    notes = prefdata.report(sets, other, made.write_lines(tmp_path / "m.jsonl", rows))["notes"]
    (note,) = (note for note in notes if "`plain` pool" in note)
    assert str(sets) in note and str(other) in note
    alone = prefdata.report(sets, other, made.write_lines(tmp_path / "m.jsonl", rows[:400]))
    assert not any("`plain` pool" in note for note in alone["notes"])


@pytest.mark.parametrize("column", ["model_chars", "difficulty"])
def test_a_null_that_changes_the_adjusted_win_rate_is_noted(tmp_path, column):
    rows = [
        {"key": n, "preference": 1 + n % 2, "model_chars": n, "baseline_chars": 9, "difficulty": n}
        for n in range(30)
    ]
    rows[3][column] = None
    notes = prefdata.report(made.write_lines(tmp_path / "m.jsonl", rows))["notes"]
    assert any(column in note and "1 of 30" in note for note in notes)


def test_a_constant_scorer_is_not_called_unbiased(sets, command, tmp_path):
    path = scores_of(sets, tmp_path, lambda prompt, reply: 0.1, "m")
    assert "m: No verdict: it ties every pair" in command("report", sets, path).out


def test_plain_and_instructed_prompts_are_not_pooled(sets, tmp_path):
    asked = rows_of(sets, "prompts") + rows_of(sets, "instructions")
    passes = [{"key": row["key"], "passed": not row["direction"]} for row in asked]
    scores = [
        {"key": f"{row['key']} m", "id": row["key"], "set": "generated", "variant": "m"}
        | {"chosen_score": 5 if row["direction"] else 2}
        for row in asked
    ]
    files = (
        made.write_lines(tmp_path / f"{n}.jsonl", r) for n, r in (("m", passes), ("s", scores))
    )
    assert values(prefdata.report(sets, *files), "m") == {
        "reply_score": 2,
        "reply_score_instructed": 5,
        "pass_rate": 1,
        "pass_rate_instructed": 0,
    }
