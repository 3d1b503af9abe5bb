"""The audit's fit of the labels on all measures."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import prefdata
import prefdata.cli
from prefdata import PrefdataError
from tests.evaluation import made
from tests.styled import STYLES, relative_gap, share_with_more, styled_pairs
from tests.support import write_jsonl


@pytest.fixture(scope="module")
def rows():
    return styled_pairs(4000, {"words": 3, "list_items": 1})


@pytest.fixture(scope="module")
def figures(rows):
    return prefdata.inspect(rows).figures


def test_the_fit_is_that_of_statsmodels(rows, figures):
    from statsmodels.discrete.discrete_model import Logit

    gaps = np.array([[relative_gap(r["chosen"], r["rejected"], m) for m in STYLES] for r in rows])
    first_won = np.arange(len(rows)) % 2
    fit = Logit(first_won, gaps * (2 * first_won[:, None] - 1)).fit(disp=False)
    for name, effect, (low, high) in zip(STYLES, fit.params, fit.conf_int(), strict=True):
        own = figures["style"]["effects"][name]
        assert own["effect"] == pytest.approx(effect, abs=0.005)
        assert own["effect_high"] - own["effect_low"] == pytest.approx(high - low, rel=0.1)
    assert figures["style"]["accuracy"] == pytest.approx((gaps @ fit.params > 0).mean(), abs=0.01)
    assert figures["style"]["accuracy_of_length"] < figures["style"]["accuracy"] - 0.005


def test_bold_is_not_blamed_for_length(figures):
    assert figures["measures"]["bold"]["low"] > 0.6
    for name, taste in {"words": 3, "bold": 0, "list_items": 1}.items():
        effect = figures["style"]["effects"][name]
        assert effect["effect_low"] < taste < effect["effect_high"]
    assert figures["style"]["effects"]["headings"] is None
    assert any("more bold spans, but no clear effect" in item for item in figures["advice"])


def test_the_accuracy_is_of_labels_that_the_fit_has_not_seen():
    noise = np.random.default_rng(0).random((40, 15, 2))
    pairs = prefdata.read(
        [
            row
            | {
                f"{s}_m{m}": x[m, n]
                for m in range(15)
                for n, s in enumerate(("chosen", "rejected"))
            }
            for row, x in zip(styled_pairs(40, {}), noise, strict=True)
        ]
    )
    for number in range(15):
        pairs = pairs.measure(f"m{number}")
    assert prefdata.inspect(pairs).figures["style"]["accuracy"] < 0.65  # It fits 80% of them.


def follow(figures, rows, folder, *own_flags):
    """The flags that are advised for a reward model, and the file that they give."""
    file, out = write_jsonl(folder / "pairs.jsonl", rows), str(folder / "even.jsonl")
    (item,) = (item for item in figures["advice"] if "for a reward model:" in item)
    flags = shlex.split(re.search(r" MODEL (.*) --out ", item)[1])
    command = ["prepare", str(file), *own_flags, *flags, "--text", "--out", out, "--overwrite"]
    assert prefdata.cli.main(command) == 0
    return " ".join(flags), out


@pytest.mark.parametrize(("measure", "flag"), [("bold", ",bold"), ("words", "--balance")])
def test_sources_that_lean_in_opposite_ways_are_advised_apart(measure, flag, tmp_path):
    rows = styled_pairs(900, {measure: 4}, source="fond")
    rows += styled_pairs(900, {measure: -4}, 1, source="averse")
    if measure == "words":
        rows = [r | {s: re.sub(r"\*|\n", "", r[s]) for s in ("chosen", "rejected")} for r in rows]
    flags, out = follow(prefdata.inspect(rows).figures, rows, tmp_path)
    assert flags.endswith(f"{flag} --balance-within source")
    after = prefdata.inspect(out).figures
    assert [group[measure]["share"] for group in after["groups"]["source"]] == [0.5, 0.5]
    assert after["style"]["balance_within"] is None


def test_advice_on_a_measure_from_0_to_1_comes_to_an_end(tmp_path):
    draw, rows = np.random.default_rng(0), []
    for row in styled_pairs(4000, {}):
        tones = sorted(draw.random(2), reverse=bool(draw.random() < 0.5))
        if draw.random() < abs(tones[0] - tones[1]):  # The wider the gap, the surer the win.
            tones = sorted(tones, reverse=True)
        rows.append(row | dict(zip(("chosen_tone", "rejected_tone"), tones, strict=True)))
    advised = []
    while (figures := prefdata.inspect(prefdata.read(rows).measure("tone")).figures)["style"][
        "balance_on"
    ]:
        flags, out = follow(figures, rows, tmp_path, "--measure", "tone")
        advised.append(flags)
        assert len(advised) < 3
        rows = made.read_lines(Path(out))
    assert advised == ["--balance-on tone,words"]
    assert abs(figures["style"]["effects"]["tone"]["wins"] - 0.5) < 0.01


def test_what_would_mislead_is_said(rows, toy_tokenizer, tmp_path):
    def advice(pairs):
        return "\n".join(prefdata.inspect(pairs).figures["advice"])

    pairs = prefdata.read([row | {"weight": 2} for row in rows[:400]])
    assert 'weight("weight")' in advice(pairs) and "weight(" not in advice(pairs.weight("weight"))
    assert "words and size nearly always" in advice(pairs.measure("size", "LENGTH(text)"))
    assert "nearly always" not in advice(pairs)
    assert "commonest reason" not in advice(pairs.sample(100))
    pairs.split(0.5)[0].balance().tokenize(toy_tokenizer).pack().write(tmp_path / "shards")
    of_folder = advice(prefdata.read(tmp_path / "shards"))
    assert "neither balanced nor cut" in of_folder and "prefdata prepare" not in of_folder


def test_following_the_advice_leaves_no_effect(rows, figures, tmp_path):
    flags, out = follow(figures, rows, tmp_path)
    assert flags == "--balance-on words,list_items"
    after = prefdata.inspect(out).figures
    assert after["pairs"] == figures["style"]["balanced_pairs"]
    assert after["style"]["balance_on"] == [] and abs(after["style"]["accuracy"] - 0.5) < 0.03


def test_replies_that_reason_are_not_advised_to_be_cut():
    rows = [
        row
        | {
            side: f"<think>{'So. ' * (n % k + 1)}</think>{row[side]}"
            for side, k in (("chosen", 5), ("rejected", 4))
        }
        for n, row in enumerate(styled_pairs(1000, {"bold": 3}))
    ]
    advice = "\n".join(prefdata.inspect(rows).figures["advice"])
    assert "--balance-on bold,words,reasoning_words,answer_words" in advice
    assert "--poet" not in advice


def test_a_balance_by_weights_shows_in_the_audit(rows):
    after = prefdata.inspect(prefdata.read(rows).balance(on=STYLES, weighted=True)).figures
    assert [after["measures"][name]["share"] for name in STYLES] == pytest.approx([0.5] * 3)
    assert after["style"]["balance_on"] == []


@pytest.mark.slow
def test_a_mix_is_broken_down_by_source_in_any_measure(several_tasks):
    sources = {"fond": styled_pairs(300, {"bold": 3}), "averse": styled_pairs(200, {"bold": -3}, 1)}
    mixed = prefdata.mix(sources).measure("stars", pl.col("text").str.count_matches(r"\*"))
    inspection = prefdata.inspect(mixed, on=["words", "stars"])
    assert list(inspection.figures["style"]["effects"]) == ["words", "stars"]
    for group, (name, rows) in zip(
        inspection.figures["groups"]["source"], sources.items(), strict=True
    ):
        assert (group["value"], group["pairs"]) == (name, len(rows))
        assert group["stars"]["share"] == pytest.approx(share_with_more(rows, "bold"))
    assert all(
        "stars" in view and "averse" in view for view in (repr(inspection), inspection.html())
    )
    assert "By file" not in repr(inspection)


@pytest.mark.parametrize(("on", "message"), [("bolt", "list_items"), ("tokens", "--tokenizer")])
def test_an_unknown_measure_is_refused(rows, on, message):
    with pytest.raises(PrefdataError, match=message):
        prefdata.inspect(rows[:5], on=on)


def test_the_command_weighs_pairs_by_a_column(rows, tmp_path, capsys):
    trusted = [row | {"trust": 1 + 3 * (n % 2)} for n, row in enumerate(rows[:400])]
    file = write_jsonl(tmp_path / "pairs.jsonl", trusted)
    assert prefdata.cli.main(["inspect", str(file), "--weight", "trust", "--json"]) == 0
    share = json.loads(capsys.readouterr().out)["measures"]["bold"]["share"]
    repeated = [row for row in trusted for _ in range(row["trust"])]
    assert share == pytest.approx(share_with_more(repeated, "bold"))
    assert share != pytest.approx(share_with_more(trusted, "bold"))
    printed = repr(prefdata.inspect(prefdata.read(trusted).weight("trust")).details())
    assert "are by weight" in printed and "would change the weights" in printed


def test_a_source_that_lacks_a_measure_is_not_called_equal_in_it(rows):
    toned = [row | {"chosen_tone": 1, "rejected_tone": 0} for row in rows[:50]]
    blank = [row | {"chosen_tone": None, "rejected_tone": None} for row in rows[50:100]]
    pairs = prefdata.mix({"toned": prefdata.read(toned), "blank": prefdata.read(blank)})
    assert re.search(r"blank .*no values", repr(prefdata.inspect(pairs.measure("tone")).details()))


def test_a_mix_that_repeats_is_audited_as_it_will_be_trained_on():
    sources = {"fair": styled_pairs(1000, {}), "fond": styled_pairs(100, {"bold": 6}, 1)}
    mixed = prefdata.mix(sources, [0.5, 0.5], repeat=True)
    figures, trained_on = prefdata.inspect(mixed).figures, mixed.collect().to_pylist()
    assert figures["pairs"] == len(trained_on) == 2000
    assert figures["measures"]["bold"]["share"] == pytest.approx(
        share_with_more(trained_on, "bold")
    )


def test_the_advice_leaves_a_fair_source_fair(tmp_path):
    fair = styled_pairs(1500, {}, source="fair")
    rows = fair + styled_pairs(1500, {"bold": 4}, 1, source="fond")
    figures = prefdata.inspect(rows).figures
    assert any("differs by source" in item for item in figures["advice"])
    after = made.read_lines(Path(follow(figures, rows, tmp_path)[1]))
    for source in ("fair", "fond"):
        assert share_with_more([r for r in after if r["source"] == source], "bold") == 0.5

    alike = [row | {"source": f"s{n % 8}"} for n, row in enumerate(rows)]
    assert prefdata.inspect(alike).figures["style"]["balance_within"] is None


def test_a_bias_that_the_advice_cannot_remove_is_named():
    rows = [
        row | {"source": f"s{bold}", "topic": f"t{lists}"}
        for seed, (bold, lists) in enumerate([(4, 4), (4, -4), (-4, 4), (-4, -4)])
        for row in styled_pairs(400, {"bold": bold, "list_items": lists}, seed)
    ]
    advice = prefdata.inspect(rows, by=["source", "topic"]).figures["advice"]
    left = [item for item in advice if "Balancing in each source leaves" in item]
    assert all("by topic" in item for item in left) and any("list items" in item for item in left)
