"""Scored replies whose scorer likes length."""

import math
import random

import numpy as np

from tests.support import WORDS


def samples(prompts=300, replies=5, seed=0, whole=False):
    """A row for each prompt."""
    rng, rows = random.Random(seed), []
    for number in range(prompts):
        sizes = [round(rng.lognormvariate(3, 0.5)) + 1 for _ in range(replies)]
        texts = [f"R{n} " + " ".join(rng.choices(WORDS, k=size)) for n, size in enumerate(sizes)]
        scores = [rng.gauss(0, 1) + 1.5 * math.log(size) for size in sizes]
        scores = list(map(round, scores)) if whole else scores
        rows.append({"prompt": f"Question {number}?", "responses": texts, "scores": scores})
    return rows


def rated(rows, seed=0):
    """A row for each reply, shuffled."""
    flat = [
        {"prompt": row["prompt"], "response": text, "score": score}
        for row in rows
        for text, score in zip(row["responses"], row["scores"], strict=True)
    ]
    random.Random(seed).shuffle(flat)
    return flat


def said(row, side):
    return row[side][-1]["content"]


def lean(pairs, measure=lambda text: len(text.split())):
    """How often the chosen side has more, of unequal pairs; and the mean relative gap."""
    a, b = (np.array([measure(said(row, s)) for row in pairs]) for s in ("chosen", "rejected"))
    return (a > b).sum() / (a != b).sum(), np.mean((a - b) / (a + b + 1))


def margin(pairs):
    return np.mean([row["chosen_score"] - row["rejected_score"] for row in pairs])
