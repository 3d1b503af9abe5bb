"""Even pairing and the label check, on real judges' scores and people's labels.

python -m benchmarks.pairing SCORED_FOLDER
"""

import argparse
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import polars as pl

import prefdata
from benchmarks.measure import print_header, print_row
from prefdata.formats.length_fit import LengthFit

JUDGES = {"gpt4": "gpt-4-turbo", "gpt35": "gpt-3.5-turbo", "mistral": "mistral-7b-instruct"}
FLIPPED, DRAWS = 0.2, 20
_ALL_OBJECT = " AND ".join(f"chosen_{name} < rejected_{name}" for name in JUDGES)
TREATMENTS = {
    "no check": lambda pairs: pairs,
    "Mistral 7B": lambda pairs: pairs.check_labels("mistral"),
    "the mean of three judges": lambda pairs: pairs.check_labels(list(JUDGES)),
    "the same, with `flip`": lambda pairs: pairs.check_labels(list(JUDGES), flip=True),
    "a filter, where all three object": lambda pairs: pairs.filter(f"NOT ({_ALL_OBJECT})"),
}


class Checked(NamedTuple):
    kept: float
    right: float
    longer_wins: float


def longer_wins(pairs: prefdata.Pairs) -> float:
    """Of the pairs of unequal length."""
    gaps = pairs.map(gap="chosen_words - rejected_words").to_polars()["gap"]
    return (gaps > 0).sum() / (gaps != 0).sum()


def tulu(folder: Path) -> pl.DataFrame:
    chance = pl.col("score__gpt4_turbo_p_beats_gpt35").clip(1e-9, 1 - 1e-9)
    rows = pl.read_parquet(folder / "tulu_best_of_16.parquet")
    return rows.select("prompt", "response", score=(chance / (1 - chance)).log())


def hanna(folder: Path) -> pl.DataFrame:
    """It has no text, so each story gets as many words as it had."""
    rows = pl.read_parquet(folder / "hanna_bon.parquet")
    stories = [f"story{n}" + " word" * (int(words) - 1) for n, words in enumerate(rows["length"])]
    return rows.select(
        prompt=pl.col("prompt_id").cast(pl.String),
        response=pl.Series(stories),
        score="score__Beluga-13B_prompt1",
        people="human_mean",
    )


def print_pairings(name: str, rows: pl.DataFrame) -> None:
    usual, even = (
        prefdata.read(rows, columns={"score": "score"}, pairing=p) for p in (None, "even")
    )
    ways = (usual, usual.balance(), even)
    frames = [each.to_polars() for each in ways]
    print_header(name, "Best against worst", "That, balanced", "Even pairing")
    print_row("Pairs", *map(len, frames))
    print_row("The chosen is longer", *(f"{longer_wins(each):.0%}" for each in ways))
    margins = ((each["chosen_score"] - each["rejected_score"]).mean() for each in frames)
    print_row("Mean score margin", *(f"{margin:.2f}" for margin in margins))
    if "people" in rows.columns:
        leads = ((each["chosen_people"] - each["rejected_people"]).sign() for each in frames)
        print_row("People agree", *(f"{(lead.mean() + 1) / 2:.0%}" for lead in leads))


def judged_pairs(folder: Path) -> pl.DataFrame:
    """With each judge's probability for each reply."""
    rows = pl.read_parquet(folder / "judge_probs_human.parquet")
    chances = {name: pl.col(f"p_a__{judge}") for name, judge in JUDGES.items()}
    return rows.select(
        "prompt",
        "response_a",
        "response_b",
        "truth",
        **{f"{name}_a": chance for name, chance in chances.items()},
        **{f"{name}_b": 1 - chance for name, chance in chances.items()},
        right_a=pl.col("truth") == "a",
        right_b=pl.col("truth") == "b",
    )


def checked_labels(judged: pl.DataFrame, treatment: str, seed: int) -> Checked:
    is_flipped = np.random.default_rng(seed).permutation(len(judged)) < FLIPPED * len(judged)
    winners = np.where(judged["right_a"].to_numpy() != is_flipped, "a", "b")
    pairs = prefdata.read(judged.with_columns(winner=winners), columns={"winner": "winner"})
    right = (pairs := TREATMENTS[treatment](pairs)).to_polars()["chosen_right"]
    return Checked(len(right) / len(judged), right.mean(), longer_wins(pairs))


def print_length_fits(judged: pl.DataFrame) -> None:
    """No model can be run on a judge's behalf, so this calls the fit itself."""
    rows = prefdata.read(judged.with_columns(winner="truth"), columns={"winner": "winner"})
    rows = rows.map(a="chosen_words", b="rejected_words").to_polars()
    words, prompts = rows.select("a", "b").to_numpy(), np.arange(len(rows)).repeat(2)
    print_header(
        "A judge", "Picks the longer", "Less its fit", "Agrees with people", "Less its fit"
    )
    for name, judge in JUDGES.items():
        scores = rows.select(f"chosen_{name}", f"rejected_{name}").to_numpy()
        fit = LengthFit.of(prompts, words.ravel(), scores.ravel(), judge)
        gaps, *leads = (
            np.sign(each[:, 0] - each[:, 1]) for each in (words, scores, scores - fit.at(words))
        )
        shares = [(lead * gaps)[gaps != 0] for lead in leads] + leads
        print_row(judge, *(f"{(each.mean() + 1) / 2:.0%}" for each in shares))


def main(folder: Path) -> None:
    print_pairings("`tulu_best_of_16`", tulu(folder))
    print_pairings("`hanna_bon`", hanna(folder))
    judged = judged_pairs(folder)
    print_header("`judge_probs_human`, checked by", "Pairs kept", "Labels right", "The longer wins")
    for treatment in TREATMENTS:
        draws = [checked_labels(judged, treatment, seed) for seed in range(DRAWS)]
        print_row(treatment, *(f"{fmean(each):.0%}" for each in zip(*draws, strict=True)))
    print_length_fits(judged)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with the three Parquet files that it names")
    main(parser.parse_args().folder)
