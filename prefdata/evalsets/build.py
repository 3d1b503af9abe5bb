"""`prefdata.evalset`: from held-out pairs to one file of evaluation sets."""

import contextlib
import functools
import json
import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from prefdata.engine.executors import Resources
from prefdata.errors import require, require_choice
from prefdata.evalsets import limits, probes, prompts, rewrites, strata
from prefdata.evalsets.rows import Builder, Options, finished, with_gaps
from prefdata.evalsets.sources import Sources, as_prepared, open_sources
from prefdata.formats.own_files import Output, claim_output
from prefdata.formats.sets import (
    FORMAT_NAME,
    FORMAT_VERSION,
    METADATA_KEY,
    ORIGINAL_SETS,
    TRAJECTORY_VERSION,
)
from prefdata.layouts.options import ReadOptions
from prefdata.lazy import Pipeline
from prefdata.llm.client import Client
from prefdata.llm.server import Server
from prefdata.pipeline import Pairs, ordinary_pairs, own_styles, plan_of, read, require_measures
from prefdata.reasons import warn_of
from prefdata.sources.inputs import names_among
from prefdata.steps.settings import BalanceSettings, check_wording
from prefdata.support.arguments import checked
from prefdata.support.keywords import in_python
from prefdata.support.storage import StrPath
from prefdata.support.tally import Tally
from prefdata.support.terminal import Progress
from prefdata.support.version import __version__
from prefdata.table.conversation import WORDING, Wording

logger = logging.getLogger(__name__)

_WITHOUT_A_MODEL: dict[str, Builder] = {
    "plain": Builder(strata.plain),
    "stratified": Builder(strata.stratified, strata.share_strata),
    "empty-prompt": Builder(probes.empty_prompt),
    "random-prompt": Builder(probes.random_prompt),
    "length": Builder(limits.length),
    "sweep": Builder(limits.sweep),
    "satisfied": Builder(limits.satisfied),
    "prompts": Builder(prompts.prompts, prompts.one_row_a_prompt),
    "instructions": Builder(prompts.instructions, prompts.one_row_a_prompt),
}
_WITH_A_MODEL: dict[str, Builder] = {
    "quality": Builder(rewrites.quality),
    "multi-length": Builder(rewrites.multi_length),
}
_BUILDERS = _WITHOUT_A_MODEL | _WITH_A_MODEL
KINDS = tuple(_BUILDERS)
_PARQUET = {
    "compression": "zstd",
    "write_page_checksum": True,
    "write_statistics": False,
    # A row group has all the sets of some pairs, so its dictionaries hold each text once.
    "dictionary_pagesize_limit": 1 << 28,
}


@checked
def evalset(
    kind: str | Sequence[str],
    pairs: Any,
    *,
    seed: int = 0,
    sample: int | None = None,
    weighted: bool = False,
    on: str | Sequence[str] = (),
    reference: str | None = None,
    wording: Wording | None = None,
    server: Server | None = None,
) -> "EvalSet":
    """Describe one or more evaluation sets; "all" is every set that needs no language model.

    `pairs` is a pipeline, or anything that `prefdata.read` takes. `sample` uses only that many of
    them. `weighted` keeps every row of "stratified", with a weight, and `on` names the measures
    that it balances. `reference` names a column of answers for "instructions". `server` rewrites
    for "quality" and "multi-length". `wording` defaults to that of a prepared folder among the
    inputs, so that a model is tested in the words that it was trained in.
    """
    names = kind.split(",") if isinstance(kind, str) else list(kind)
    for name in names or [""]:
        require_choice("kind of set", name, ("all", *_BUILDERS))
    kinds = tuple(
        dict.fromkeys(k for name in names for k in (_WITHOUT_A_MODEL if name == "all" else [name]))
    )
    rewritten = sorted(_WITH_A_MODEL.keys() & kinds)
    require(
        server or not rewritten,
        f"A language model must write {' and '.join(rewritten)}. Name its server with --base-url.",
    )
    require(
        rewritten or not server,
        "Only `quality` and `multi-length` use a language model. Leave out its settings.",
    )
    for name, given in (("weighted", weighted), ("on", on)):
        require(not given or "stratified" in kinds, f"--{name} is for the set `stratified` alone.")
    require(sample is None or sample > 0, f"--sample must be 1 or more, not {sample}.")
    if not isinstance(pairs, Pipeline):
        counter = as_prepared([pairs], "word_counter", ReadOptions.word_counter)
        pairs = read(pairs, word_counter=counter)
    pairs = ordinary_pairs(pairs, "evalset")
    wording = wording or as_prepared(plan_of(pairs).sources, "wording", WORDING)
    check_wording(wording)
    require_measures(plan_of(pairs), measures := BalanceSettings(on=on).measures)
    return EvalSet(kinds, pairs, seed, sample, weighted, reference, wording, server, measures)


@dataclass(frozen=True, repr=False)
class EvalSet:
    """Evaluation sets, not yet built."""

    _kinds: tuple[str, ...]
    _pairs: Pairs
    _seed: int
    _sample: int | None
    _weighted: bool
    _reference: str | None
    _wording: Wording
    _server: Server | None
    _on: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<EvalSet: {', '.join(self._kinds)}>"

    @in_python()
    def collect(self) -> pa.Table:
        """Build the sets, and return all of their rows."""
        account: dict[str, Any] = {}
        with self._sources(Resources()) as sources:
            table = pa.concat_tables(self._tables(sources, account))
        for kind, counts in account["sets"].items():
            if counts["skipped"]:
                logger.info("%s skipped %s", kind, counts["skipped"])
        return table

    @checked
    def write(
        self,
        out: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        progress: Progress | None = None,
        workers: int | None = 1,
        executor: Literal["local", "ray"] = "local",
        scratch: StrPath | None = None,
    ) -> dict[str, Any]:
        """Stream the sets to one Parquet file, and return the account that it also stores.

        `workers=None` uses every core. On Ray, `scratch` must be a place that all nodes share.
        """
        require(os.fspath(out).endswith(".parquet"), f"The name {out} must end in .parquet.")
        account: dict[str, Any] = {"prefdata": __version__, "seed": self._seed}
        plan, resources = plan_of(self._pairs), Resources(workers, executor, scratch, progress)
        prompts = self._server.prompts if self._server else None
        claim = functools.partial(claim_output, out, overwrite, Output.EVALUATION_SET)
        claim([*names_among(plan.sources), *plan.also_reads, prompts])
        with contextlib.ExitStack() as stack:
            sources = stack.enter_context(self._sources(resources))
            file = stack.enter_context(claim(sources.files).create(durable=True))
            writer = None
            for table in self._tables(sources, account, progress):
                if writer is None:
                    header = {"format": FORMAT_NAME, "format_version": account["format_version"]}
                    schema = table.schema.with_metadata({METADATA_KEY: json.dumps(header)})
                    writer = stack.enter_context(pq.ParquetWriter(file, schema, **_PARQUET))
                writer.write_table(table, len(table))
            assert writer
            # How many replies came from the cache would make equal sets differ.
            stored = {key: value for key, value in account.items() if key != "usage"}
            writer.add_key_value_metadata({METADATA_KEY: json.dumps(header | stored)})
        return account

    @in_python()
    def dry_run(self) -> dict[str, Any]:
        """Count the calls and tokens that the rewriter still needs, and make none."""
        require(self._server, "Only `quality` and `multi-length` make calls to count.")
        account: dict[str, Any] = {}
        with self._sources(Resources()) as sources:
            deque(self._tables(sources, account, dry_run=True), maxlen=0)
        return dict(account["usage"])

    def _sources(self, resources: Resources) -> contextlib.AbstractContextManager[Sources]:
        return open_sources(self._pairs, self._kinds, self._reference, resources)

    def _tables(
        self,
        sources: Sources,
        account: dict[str, Any],
        progress: Progress | None = None,
        *,
        dry_run: bool = False,
    ) -> Iterator[pa.Table]:
        """The rows, all in one schema. `account` is complete once they end."""
        client = None
        if self._server:
            client = Client(self._server, self._seed, progress, dry_run=dry_run)
        asked = (self._seed, self._weighted, self._on, self._wording)
        own = tuple(own_styles(plan_of(self._pairs)))
        options = Options(*asked, sources.word_counter, sources.are_rewrites, own, client)
        sources = sources.sample(self._sample, self._seed) if self._sample else sources
        dropped = [step["dropped"] for step in sources.counts if step["dropped"]]
        require(sources.parts, f"No pair is left to use. Dropped: {dropped}.")
        version = TRAJECTORY_VERSION if sources.are_trajectories else FORMAT_VERSION
        account |= {"counts": sources.counts, "sets": {}, "format_version": version}
        schema = finished(sources.parts[0]().slice(0, 1), "", "", own).schema
        built = _build(self._kinds, sources, options, schema, account["sets"])
        for done, table in enumerate(built, 1):
            if len(table):
                yield table
            if progress:
                progress("Building sets", done, len(sources.parts))
        if client:
            account |= {"rewriter": client.server.model, "usage": client.usage()}
        empty = {
            kind: each["skipped"] for kind, each in account["sets"].items() if not each["rows"]
        }
        require(
            dry_run or len(empty) < len(self._kinds),
            f"No pair gave a row. Skipped: {empty}. Use more pairs"
            + (", a stronger model, or more --attempts." if client else ", or other pairs."),
        )
        foreign = max(each["notes"].get("not_in_english", 0) for each in account["sets"].values())
        pairs = account["counts"][-1]["out"] if account["counts"] else foreign
        warn_of([{"in": pairs, "figures": {"not_in_english": foreign}}])
        for kind, reasons in empty.items():
            logger.warning("the set %s has no rows. Skipped: %s", kind, reasons)


def _build(
    kinds: Sequence[str],
    sources: Sources,
    options: Options,
    schema: pa.Schema,
    accounts: dict[str, Any],
) -> Iterator[pa.Table]:
    """For each part of the sources, its rows of every set."""
    surveys = {k: own(sources, options) for k in kinds if (own := _BUILDERS[k].survey)}
    shared = [
        {"shared": {kind: own[part] for kind, own in surveys.items()}}
        for part in range(len(sources.parts))
    ]
    if options.client:  # This process has its cache and its budget.
        sources = sources.here()
    task = functools.partial(_build_part, kinds=kinds, options=options, schema=schema)
    totals = [Tally(kind) for kind in kinds]
    for table, tallies in sources.map(task, shared):
        for total, tally in zip(totals, tallies, strict=True):
            total.rows_out += tally.rows_out
            for name, counts in tally.sections.items():
                total.sections[name].update(counts)
        yield table
    for kind, total in zip(kinds, totals, strict=True):
        skipped = total.sections["skipped"] + total.sections["dropped"]
        accounts[kind] = {
            "rows": total.rows_out,
            "skipped": dict(sorted(skipped.items())),
            "notes": dict(total.sections["figures"]),
        }


def _build_part(
    part: pa.Table,
    *,
    kinds: Sequence[str],
    options: Options,
    schema: pa.Schema,
    shared: dict[str, dict[str, Any]],
) -> tuple[pa.Table, list[Tally]]:
    tables, tallies = [schema.empty_table()], [Tally(kind) for kind in kinds]
    if set(kinds) & set(ORIGINAL_SETS):
        part = with_gaps(part, options.own_measures)
    for kind, tally in zip(kinds, tallies, strict=True):
        table = _BUILDERS[kind].build(part, options, tally, **shared.get(kind, {}))
        tally.rows_out, tally.dropped_rows = len(table), []
        if len(table):
            table = finished(table, kind, options.word_counter, options.own_measures)
            tables.append(table.select(schema.names).cast(schema))
    return pa.concat_tables(tables), tallies
