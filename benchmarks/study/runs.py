"""Train and evaluate one model, with the public API and commands. Finished steps are not redone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import prefdata
import prefdata_train
from benchmarks.experiments import command, log_in
from benchmarks.study import data, design


@dataclass(frozen=True)
class Run:
    work: Path
    start: str  # The model that training starts from.
    chat_template: str | None
    name: str
    rate: float
    seed: int

    @property
    def folder(self) -> Path:
        return self.work / "runs" / self.name / f"rate-{self.rate:g}-seed-{self.seed}"

    @property
    def model(self) -> Path:
        return self.folder / "run/model"

    def train(self) -> dict[str, Any]:
        arm = design.ARMS[self.name]
        log_in(self.folder)
        sft = design.SFT_SHARE if arm.family == "policy" else 0
        pairs, _ = data.training_and_validation(self.work / "data", sft)
        tokenized = arm.transform(pairs, self.seed).tokenize(
            self.start, chat_template=self.chat_template
        )
        if arm.poet_eos:
            tokenized = tokenized.poet(eos=arm.poet_eos)
        shards = tokenized.pack().write(self.folder / "shards")
        train = shards.manifest["splits"]["train"]
        return prefdata_train.fit(
            self.folder / "shards",
            model=self.start,
            out=self.folder / "run",
            objective=arm.objective,
            learning_rate=self.rate,
            seed=self.seed,
            precision="fp32",  # Also on a GPU: bf16 cannot hold this model's attention logits.
            epochs=design.EPOCHS,
            batch_size=round(design.SOURCE_PAIRS * train["pairs"] / train["kinds"]["original"]),
            micro_batch_tokens=4096 if arm.family == "reward" else 2048,
            reference_cache=self.work / "reference",
            checkpoint_every=100,
            keep_checkpoints=1,
            eval_every=0,
            eval_pairs=512 if self.name == "sft" else 0,
            **{"stop_weight": 0, **arm.fit},
        )

    def validate(self) -> dict[str, float]:
        """The figures that its learning rate is judged by."""
        last_step = self.train()
        if self.name == "sft":
            return {"log_likelihood": -last_step["eval_loss"]}
        wanted = design.TUNING[self.name].figures
        sets = ["validation", "validation-length"][: len(wanted)]
        metrics = prefdata.report({"model": self._score("validation", *sets)})["metrics"]
        return {figure: metrics[figure]["model"]["value"] for figure in wanted}

    def test(self, benchmarks: list[str]) -> dict[str, Path]:
        """Its files of results, by what they are of."""
        self.train()
        if design.ARMS[self.name].family == "reward":
            return {"test": self._score("test", "test", "test-length")} | {
                name: self._score(f"benchmark-{name}", f"benchmark-{name}") for name in benchmarks
            }
        flags = ("--max-new-tokens", design.NEW_TOKENS, "--batch-size", 32, "--seed", self.seed)
        files = {"replies": self._evaluate("generate", "replies", ["test-prompts"], *flags)}
        return files if self.name == "sft" else files | {"test": self._score("test", "test")}

    def _score(self, out: str, *sets: str) -> Path:
        arm = design.ARMS[self.name]
        flags = ["--reference", self.start] if arm.family == "policy" else []
        return self._evaluate("score", out, list(sets), *flags)

    def _evaluate(self, verb: str, out: str, sets: list[str], *flags: object) -> Path:
        file = self.folder / f"{out}.parquet"
        paths = [self.work / "data" / f"{name}.parquet" for name in sets]
        if not file.exists():
            command("prefdata-train", verb, self.model, *paths, "--out", file, *flags)
        return file
