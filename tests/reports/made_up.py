"""Pairs whose figures are known, and a way to run the command on them."""

import json
import random

from prefdata.cli import main

WORDS = ("sun", "moon", "rain", "tree", "stone", "river", "bird", "cloud")


def pairs(count, *, longer=0.7, seed=0, **columns):
    """The chosen side is the longer with about that chance. Each pair has its own prompt."""
    draw, rows = random.Random(seed), []
    for number in range(count):
        short, long = sorted(draw.sample(range(3, 60), 2))
        sizes = (long, short) if draw.random() < longer else (short, long)
        chosen, rejected = (" ".join(draw.choices(WORDS, k=size)) for size in sizes)
        rows.append({"prompt": f"Q{seed}.{number}", "chosen": chosen, "rejected": rejected})
    return [row | columns for row in rows]


def saved(rows, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(capsys, *arguments, status=0):
    assert main([str(argument) for argument in arguments]) == status, capsys.readouterr().err
    return capsys.readouterr()
