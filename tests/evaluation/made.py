"""Made-up pairs, and scorers in plain Python whose results theory fixes."""

import json
import random
import re

import pyarrow.parquet as pq

FILLER = ("sun", "moon", "rain", "tree", "stone", "river", "bird", "cloud")
LIMIT = re.compile(r"using (\d+) words or (less|more)\.\n\n")


def make_pairs(count, seed=0, longest=120):
    """The better reply starts with "good", and is the longer in about two pairs of three."""
    draw = random.Random(seed)

    def reply(first, words):
        return " ".join([first, *draw.choices(FILLER, k=words - 1)])

    pairs = []
    for number in range(count):
        lengths = sorted(draw.randint(5, longest) for _ in range(2))
        chosen, rejected = lengths[::-1] if draw.random() < 0.67 else lengths
        rejected = chosen if number % 15 == 0 else rejected
        pairs.append(
            {
                "prompt": f"Question {number}?",
                "chosen": reply("good", chosen),
                "rejected": reply("bad", rejected),
            }
        )
    return pairs


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def rows_of(path, kind=None):
    return [row for row in pq.read_table(path).to_pylist() if kind in (None, row["set"])]


def text(messages):
    return messages[-1]["content"]


def words(messages):
    return len(text(messages).split())


def longer(prompt, reply):
    return float(words(reply))


def shorter(prompt, reply):
    return -float(words(reply))


def knows_quality(prompt, reply):
    return float(text(reply).startswith("good"))


def obeys(prompt, reply):
    """1 where the prompt's own text sets a limit that the reply meets, -1 if it breaks it."""
    if not (found := LIMIT.search(text(prompt))):
        return 0.0
    excess = words(reply) - int(found[1])
    return 1.0 if (excess <= 0 if found[2] == "less" else excess >= 0) else -1.0


def scored(rows, scorer):
    return [
        {
            "key": row["key"],
            "chosen_score": scorer(row["prompt"], row["chosen"]),
            "rejected_score": scorer(row["rejected_prompt"], row["rejected"]),
        }
        for row in rows
        if row["set"] not in ("prompts", "instructions")
    ]


def accuracy(rows, scorer):
    credits = [
        (s["chosen_score"] > s["rejected_score"]) + (s["chosen_score"] == s["rejected_score"]) / 2
        for s in scored(rows, scorer)
    ]
    return sum(c * row["weight"] for c, row in zip(credits, rows, strict=True)) / sum(
        row["weight"] for row in rows
    )
