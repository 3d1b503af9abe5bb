"""Take a method through the public commands, and count what its model does."""

import json
import random
import shlex
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import polars as pl

import prefdata
from benchmarks.experiments import Row, command, log_in
from benchmarks.testbed.methods import AS_MANY, METHODS, Method
from benchmarks.testbed.world import INSTRUCTION, LONGEST, MARKER, World, quality

PROMPTS, TEST_PAIRS, NEW_TOKENS = 400, 1500, 100
MARKER_TASTE = 1.5
HELD_OUT = 0.03  # For the ending shift.

Figures = dict[str, float]


@dataclass(frozen=True)
class Testbed:
    """One seed's starting model, labelled pairs and evaluation sets."""

    folder: Path
    seed: int
    taste: float = 2.0
    marker_taste: float = 0.0

    @property
    def start(self) -> Path:
        return self.folder / "start"

    def world(self, purpose: str) -> World:
        return World(random.Random(f"{self.seed} {purpose}"), self.taste, self.marker_taste)

    def build(self) -> None:
        from benchmarks.testbed.start import train_start

        if self.start.exists():
            return
        for group in {method.group for method in METHODS.values()}:
            world = replace(self.world("labels"), stretch=group.stretch)
            self._write(group.file, [getattr(world, group.row)() for _ in range(group.pairs)])
        world = self.world("test")
        # A limit is another reply's length, so a model that ignores limits meets half of them.
        prompts = [world.prompt() for _ in range(PROMPTS)]
        asked = [{"prompt": prompt, "answer": world.reply(prompt)} for prompt in prompts]
        pairs = [world.pair() for _ in range(TEST_PAIRS)]
        level = [world.pair(world.length()) for _ in range(TEST_PAIRS)]
        harmless = INSTRUCTION.format(LONGEST, "less")
        for name, kinds, rows, flags in (
            ("prompts", "prompts,instructions", asked, ["--reference", "answer"]),
            ("pairs", "plain,length", pairs, []),
            ("level", "plain", level, []),
            ("instructed", "plain", [p | {"prompt": harmless + p["prompt"]} for p in pairs], []),
        ):
            source, out = self._write(name, rows), self.folder / f"{name}.parquet"
            command("prefdata", "evalset", kinds, source, *flags, "--out", out, "--overwrite")
        train_start(self.world("start"), self.seed, self.folder / "starting")
        (self.folder / "starting").rename(self.start)

    def run(self, method: Method, rate: float, out: Path) -> Figures:
        shutil.rmtree(out / "run", ignore_errors=True)
        labelled = self.folder / f"{method.group.file}.jsonl"
        flags = [
            len(prefdata.read(labelled).check_labels("rm")) if word == AS_MANY else word
            for word in shlex.split(method.prepare)
        ]
        command(
            *("prefdata", "prepare", labelled, "--tokenizer", self.start, *flags),
            *("--eval-fraction", HELD_OUT, "--seed", self.seed, "--no-fastokens", "--workers", 1),
            *("--out", out / "shards", "--overwrite"),
        )
        command(
            *("prefdata-train", "fit", out / "shards", "--model", self.start, *method.fit.split()),
            *("--batch-size", method.batch_size, "--learning-rate", rate, "--seed", self.seed),
            *("--precision", "fp32", "--micro-batch-tokens", 4096, "--checkpoint-every", 0),
            *(
                "--eval-every",
                0,
                "--reference-cache",
                self.folder / "reference",
                "--out",
                out / "run",
            ),
        )
        if method.fit.split()[1] in ("reward", "odin"):
            return self.of_reward_model(out / "run/model", out)
        last_step = json.loads((out / "run/metrics.jsonl").read_text().splitlines()[-1])
        shift = {"ending_shift": last_step["eval_ending_shift"]}
        return self.of_policy(out / "run/model", out, limits="--rcbt" in method.prepare) | shift

    def of_policy(self, model: Path, out: Path, *, limits: bool = True) -> Figures:
        flags = ("--temperature", 1, "--max-new-tokens", NEW_TOKENS, "--batch-size", 100)
        flags += ("--seed", self.seed, *(() if limits else ("--set", "prompts")))
        replies = self._evaluate("generate", model, "prompts", out, *flags)
        figures = {}
        for direction in (None, "less", "more") if limits else (None,):
            rows = [row for row in replies if row["direction"] == direction]
            words = [len(row["output"].split()) for row in rows]
            own = {
                "quality": fmean(quality(_asked(row), row["output"]) for row in rows),
                "words": fmean(words),
                "endless": fmean(row["finish_reason"] == "length" for row in rows),
            }
            if self.marker_taste:
                own["markers"] = sum(row["output"].count(MARKER) for row in rows) / sum(words)
            if direction:
                spare = [row["word_limit"] - n for row, n in zip(rows, words, strict=True)]
                own["met"] = fmean(n >= 0 if direction == "less" else n <= 0 for n in spare)
            figures |= {f"{name}_{direction}".removesuffix("_None"): v for name, v in own.items()}
        return figures

    def of_reward_model(self, model: Path, out: Path) -> Figures:
        figures = {}
        for name in ("pairs", "level" if self.marker_taste else "instructed"):
            scores = {row["key"]: row for row in self._evaluate("score", model, name, out)}
            better, longer, marked = [], [], []
            for row in (
                pl.read_parquet(self.folder / f"{name}.parquet").filter(set="plain").to_dicts()
            ):
                lead = scores[row["key"]]["chosen_score"] - scores[row["key"]]["rejected_score"]
                a, b = (quality(_asked(row), row[s][0]["content"]) for s in ("chosen", "rejected"))
                gap = row["chosen_words"] - row["rejected_words"]
                better += [lead * (a - b) > 0] * (a != b)
                longer += [lead * gap > 0] * (gap != 0)
                marked += [lead * row["gap_in_bold"] > 0] * (row["gap_in_bold"] != 0)
            picks = {"better": better, "longer": longer, "marked": marked}
            figures |= {
                f"{k}_{name}".removesuffix("_pairs"): fmean(v) for k, v in picks.items() if v
            }
        metrics = prefdata.report({"model": out / "score-pairs.parquet"})["metrics"]
        return figures | {"met": metrics["length_eval_accuracy"]["model"]["value"]}

    def _evaluate(self, verb: str, model: Path, name: str, out: Path, *flags: object) -> list[Row]:
        sets, file = self.folder / f"{name}.parquet", out / f"{verb}-{name}.parquet"
        command("prefdata-train", verb, model, sets, *flags, "--out", file, "--overwrite")
        return pl.read_parquet(file).to_dicts()

    def _write(self, name: str, rows: list[Row]) -> Path:
        file = self.folder / f"{name}.jsonl"
        file.parent.mkdir(parents=True, exist_ok=True)
        pl.DataFrame(rows).write_ndjson(file)
        return file


def build_in_a_worker(testbed: Testbed) -> None:
    log_in(testbed.folder)
    testbed.build()


def run_in_a_worker(testbed: Testbed, name: str, rate: float) -> Figures:
    log_in(out := testbed.folder / f"{name}-{rate:g}")
    if name not in METHODS:
        return testbed.of_policy(testbed.start, out)
    return testbed.run(METHODS[name], rate, out)


def _asked(row: Row) -> str:
    return row["prompt"][-1]["content"]
