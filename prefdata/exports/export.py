"""`prefdata.export`: write shards for another trainer, refusing what would change the method."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np
import pyarrow as pa

from prefdata.errors import require, require_choice
from prefdata.exports.dataset_folders import (
    holds_an_export,
    require_no_foreign_file,
    write_dataset_folder,
)
from prefdata.exports.origins import Origin
from prefdata.exports.sequences import Sequences, longest_side
from prefdata.exports.targets import TARGETS, Target
from prefdata.exports.text_rows import margins_of
from prefdata.exports.trl_text import TrlText
from prefdata.formats.endings import lengths_without_endings, require_one_ending
from prefdata.formats.manifest import FOLDERS, MANIFEST, PACK_FOLDERS
from prefdata.formats.own_files import Output, claim_output, made_as, require_free, require_writable
from prefdata.formats.packs import RC_KINDS, RCBT_KINDS, SIDES
from prefdata.formats.shards import Shards, open_shards
from prefdata.io.writing import write_tables
from prefdata.remedies import for_another_trainer
from prefdata.support.arguments import checked
from prefdata.support.spans import Spans, numbers
from prefdata.support.storage import Location
from prefdata.table.schema import is_kind, mask_of, strings, with_column
from prefdata.tokens.decoder import Decoder
from prefdata.tokens.encoder import FastokensDisagrees

logger = logging.getLogger(__name__)

T = TypeVar("T")
_FEW_INEXACT = 0.05  # Of the pairs. So many are left out, and counted, without being asked.


@checked
def export(
    shards: str | os.PathLike[str] | Shards,
    *,
    format: str,
    out: str | os.PathLike[str],
    split: Literal["train", "eval", "sft"] = "train",
    rc_scoring: Literal["joint", "response"] = "joint",
    ignore_weights: bool = False,
    drop_inexact: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write one split of a prepared folder, and return the counts of what was written.

    `format` is trl-dpo, trl-reward, llamafactory-dpo, llamafactory-reward, parquet or jsonl.
    What a format cannot express is refused, unless `ignore_weights` or `drop_inexact` allows it.
    For LLaMA-Factory, the training pairs bring the held-out ones along as the validation split.
    """
    require_choice("format", format, TARGETS)
    require_choice("split", split, PACK_FOLDERS)
    require_choice("Rc-BT scoring", rc_scoring, ("joint", "response"))
    if not isinstance(shards, Shards):
        shards = open_shards(shards, checksums=True)
    require(
        split in shards.manifest["splits"],
        f"{shards.folder} has no {split} split. "
        f"Choose from: {', '.join(shards.manifest['splits'])}.",
    )
    settings = (format, rc_scoring == "joint", ignore_weights, drop_inexact)
    job = _Export(Origin.of_shards(shards, split), *settings)
    job.refuse_what_cannot_be_expressed()
    place, held_out = _claim(shards, format, out, overwrite), None
    if job.target.writes != "folder":
        job.run(lambda tables: write_tables(tables, place, job.target.writes))
    else:
        if split == "train" and "eval" in shards.manifest["splits"]:
            held_out = _Export(Origin.of_shards(shards, "eval"), *settings)
        validation = held_out.tables(fastokens=True) if held_out else None
        job.run(lambda tables: write_dataset_folder(tables, place, validation))
    unused = (name.lower() for file in shards.manifest["inputs"] for name in file.get("unused", ()))
    if "margin" in unused or 'alias("margin")' in str(shards.manifest["recipe"]):
        logger.warning(
            "the input's column `margin` is left out, since shards do not hold it. To train with "
            'margins in TRL, call tokenize(...).to_trl("reward") in Python'
        )
    return {
        "pairs": job.kinds.total(),
        "kinds": dict(sorted(job.kinds.items())),
        "dropped": dict(+job.dropped),
        "weights_ignored": job.weights_ignored,
        "longest": max(job.longest, (held_out or job).longest),
    } | ({"validation_pairs": held_out.kinds.total()} if held_out else {})


def converted(origin: Origin, format: str, **choices: Any) -> pa.Table:
    """What `export` would write of a pipeline's pairs, in their order."""
    job = _Export(origin, format, True, **choices)
    job.refuse_what_cannot_be_expressed()
    table = job.run(pa.concat_tables)
    if dropped := dict(+job.dropped):
        logger.warning("%s dropped %s", format, dropped)
    return table


def _claim(shards: Shards, format: str, out: str | os.PathLike[str], overwrite: bool) -> Location:
    target = Location.of(out)
    require(target.is_local, f"export writes to this machine, not to {out}. Name a local path.")
    names = (*FOLDERS, MANIFEST, *(file["path"] for file in shards.manifest["files"]))
    own = tuple(f"{Location.of(str(shards.folder / name))}/" for name in names)  # Past any link.
    require(not f"{target}/".startswith(own), f"{out} is part of the shards. Choose another --out.")
    written = TARGETS[format].writes
    if written == "folder":
        require(not target.is_file(), f"{out} is a file, and {format} writes a folder. Name one.")
        require_no_foreign_file(target)
        require_free(out, overwrite or not holds_an_export(target))
        require_writable(target / "any")
        return target
    misleading = {".jsonl", ".json", ".parquet", ".csv", ".arrow", ".gz", ".zst"} - {written}
    require(
        not target.uri.lower().endswith(tuple(misleading)),
        f"{format} writes a {written} file, and {out} is named as another kind. Rename it.",
    )
    inputs = () if made_as(target) else (each["name"] for each in shards.manifest["inputs"])
    return claim_output(out, overwrite, Output.EXPORT, (n for n in inputs if "://" not in n))


@dataclass
class _Export:
    origin: Origin
    format: str
    joint: bool
    ignore_weights: bool
    drop_inexact: bool

    kinds: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    last_tokens: Counter[int] = field(default_factory=Counter)
    weights_ignored: int = 0
    longest: int = 0

    @property
    def target(self) -> Target:
        return TARGETS[self.format]

    @property
    def removes_endings(self) -> bool:
        return self.target.trains == "reward" and self.origin.poet_eos == "keep"

    def refuse_what_cannot_be_expressed(self) -> None:
        origin, folder, format = self.origin, self.origin.name, self.format
        require(
            origin.split != "sft" or not self.target.trains,
            f"The sft split has no rejected side, which {format} needs. Use parquet or jsonl.",
        )
        if self.removes_endings and origin.tokenizer().template.is_verbatim:
            require_one_ending(origin.counts(), folder)
        require(
            not (self.target.as_text and origin.has_trajectories),
            f"{folder} holds trajectories, and {format} would score their tool results and users' "
            "turns too. Use --format parquet with prefdata.exports.trl.DPOTrainer, which does not.",
        )
        require(
            self.joint or self.target.masks_prompts,
            f"Only llamafactory-dpo can mask two different prompts, and {format} cannot. "
            "Leave out --rc-scoring response.",
        )
        require(
            not self.drop_inexact or self.target.as_text,
            f"{format} holds ids, so every pair is exact. Leave out --drop-inexact.",
        )
        require(
            self.target.columns or not self.ignore_weights,
            f"{format} keeps the weights in a column. Leave out --ignore-weights.",
        )

    def run(self, take: Callable[[Iterator[pa.Table]], T]) -> T:
        """Hand `take` the tables; afresh, if fastokens proves wrong on the way."""
        try:
            result = take(self.tables(fastokens=True))
        except FastokensDisagrees:
            self.kinds, self.dropped, self.last_tokens = Counter(), Counter(), Counter()
            self.weights_ignored = self.longest = 0
            result = take(self.tables(fastokens=False))
        self.warn()
        return result

    def tables(self, *, fastokens: bool) -> Iterator[pa.Table]:
        text = TrlText(self.origin.tokenizer(), fastokens) if self.target.as_text else None
        for batches in self.origin.parts():
            for pairs in self._with_text(batches, text) if text else batches:
                pairs = self._without_endings(pairs) if self.removes_endings else pairs
                if len(pairs):
                    self._count(pairs)
                    yield self._columns(pairs)
        inexact = self.dropped["text_encodes_differently"]
        require(
            self.drop_inexact or inexact <= _FEW_INEXACT * (inexact + self.kinds.total()),
            f"{inexact:,} pairs would reach TRL with other token ids: their text encodes "
            "differently once decoded, as after a cut inside a character. Keep the ids with "
            "--format parquet and prefdata.exports.trl.DPOTrainer, or pass --drop-inexact to leave "
            "out and count so many.",
        )
        require(
            self.kinds, "No pair survives as text. Use prefdata.exports.trl, which takes the ids."
        )

    def warn(self) -> None:
        """Say what the other trainer's own settings could still change."""
        target, has_rcbt = self.target, bool(self.kinds.keys() & RC_KINDS)
        if target.past_1024_tokens and self.longest > 1024:
            logger.warning(
                "the longest side has %s tokens, and TRL by default %s past 1,024; "
                "set max_length=None",
                f"{self.longest:,}",
                target.past_1024_tokens,
            )
        if target.cross_entropy and self.origin.poet_eos and self.origin.split == "train":
            logger.warning(for_another_trainer(target.cross_entropy, has_rcbt=has_rcbt))
        if target.trains == "policy" and self.joint and has_rcbt:
            logger.warning(
                "Rc-BT's pairs are scored on their prompts too; keep the sigmoid loss, since one "
                "that divides by length or has no reference would be another method"
            )
        if not target.columns and self.origin.has_trajectories:
            logger.warning(
                "these are trajectories: a policy's loss must leave out the stretches in "
                "`chosen_context` and `rejected_context`, as prefdata.exports.trl.DPOTrainer does"
            )
        if target.skips_padding:
            tokenizer = self.origin.tokenizer()
            special = dict(tokenizer.template.special_tokens)
            pad = special.get("pad_token") or special.get("eos_token")
            pad_id = Decoder(tokenizer.json).tokenizer.token_to_id(pad) if pad else None
            if pad_id is not None and pad_id in self.last_tokens:
                logger.warning(
                    "%s sides end with %s, which TRL pads with and so skips when it reads a "
                    "reward; give its tokenizer another pad_token",
                    f"{self.last_tokens[pad_id]:,}",
                    pad,
                )

    def _without_endings(self, pairs: pa.Table) -> pa.Table:
        lengths, is_spoilt = lengths_without_endings(pairs, self.origin.ending, self.origin.split)
        for name, own in zip(("chosen_ids", "rejected_ids"), lengths, strict=True):
            pairs = with_column(pairs, name, Spans.of(pairs[name]).head(own).to_lists())
        self.dropped["identical_without_endings"] += int(is_spoilt.sum())
        return pairs.filter(~is_spoilt)

    def _with_text(self, batches: Iterator[pa.Table], text: TrlText) -> Iterator[pa.Table]:
        """Takes a whole file, since the pairs made from one row may lie in several of its packs."""
        checked, spoilt = [], set[str]()
        for pairs in batches:
            pairs, inexact = text.add_to(pairs)
            ids = strings(pairs["id"])
            self.dropped["text_encodes_differently"] += int(inexact.sum())
            spoilt.update(ids.filter(inexact & is_kind(pairs, *RCBT_KINDS)))
            checked.append(pairs.filter(~inexact))
        for pairs in checked:  # One of Rc-BT's pairs alone would teach the wrong lesson.
            widowed = is_kind(pairs, *RCBT_KINDS) & mask_of(
                strings(pairs["id"]).is_in(list(spoilt))
            )
            self.dropped["rc_partner_dropped"] += int(widowed.sum())
            yield pairs.filter(~widowed)

    def _count(self, pairs: pa.Table) -> None:
        self.kinds.update(pairs["kind"].to_pylist())
        self.longest = max(self.longest, longest_side(pairs))
        if not self.target.columns:
            return
        weights = numbers(pairs["weight"])
        odd = np.flatnonzero(weights != 1)
        require(
            self.ignore_weights or not len(odd),
            f"{self.origin.name} has pairs of weight {weights[odd[:1]].sum():g}, and "
            f"{self.format} has no weights. Prepare the data again without --weight, "
            "--balance-weighted and --rcbt-weight; or pass --ignore-weights to count every pair "
            "alike, which undoes a balance by weights.",
        )
        self.weights_ignored += len(odd)
        for responses in (Spans.of(pairs[f"{side}_ids"]) for side in SIDES):
            ends = responses.starts + responses.sizes
            self.last_tokens.update(responses.tokens[ends - 1].tolist())

    def _columns(self, pairs: pa.Table) -> pa.Table:
        if not self.target.columns:
            return self.origin.with_preparation(pairs)
        sides = {side: Sequences.of(pairs, side, joint=self.joint) for side in SIDES}
        columns = {"id": pairs["id"], "kind": pairs["kind"], **self.target.columns(pairs, sides)}
        if self.target.takes_margins and "margin" in pairs.column_names:  # Shards hold none.
            columns["margin"] = margins_of(pairs)
        return pa.table(columns)
