"""What every pipeline can do: run, and give its rows, its counts or a preview."""

import logging
import operator
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from prefdata.engine.collect import run_to_tables
from prefdata.engine.plan import Census, Plan, Step
from prefdata.errors import PrefdataError, WrongStage, import_extra, require
from prefdata.exports.frames import for_users, noting, to_dataset, to_pandas, with_plain_lists
from prefdata.exports.preview import outline, preview
from prefdata.formats.manifest import DROPPED
from prefdata.layouts.options import ReadOptions
from prefdata.steps.head import first_places, share_places, take_first
from prefdata.support.arguments import checked
from prefdata.support.keywords import in_python, worded
from prefdata.support.spans import one_array
from prefdata.support.tally import DROPPED_SCHEMA, Tally
from prefdata.table.schema import CONVERSATION_COLUMNS, ORDER, in_input_order, with_column

logger = logging.getLogger(__name__)

_PREVIEWED_ROWS = 256
_PASSED_OVER = {"not_in_a_ranked_pair"}


class Pipeline:
    _NOT_YET: ClassVar[dict[str, str]] = {}  # The steps of other stages, and where each belongs.
    _iterated: Any = None  # A weak reference to rows that an iterator holds.

    def __init__(self, plan: Plan) -> None:
        require(isinstance(plan, Plan), "Start a pipeline with prefdata.read(...).")
        self._plan = plan

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {outline(self._whole_plan())}>"

    if not TYPE_CHECKING:  # Which should still find a misspelt method.

        def __getattr__(self, name: str) -> Any:
            if name in self._NOT_YET:
                raise WrongStage(f"{name}() {self._NOT_YET[name]}.")
            return object.__getattribute__(self, name)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Run the pipeline, and give each row of `collect` as a dict."""
        table = self.collect()
        self._iterated = weakref.ref(table)  # `list` asks for the length next.
        starts = range(0, len(table), _PREVIEWED_ROWS)
        return (row for at in starts for row in table.slice(at, _PREVIEWED_ROWS).to_pylist())

    @in_python()
    def __len__(self) -> int:
        """Run the pipeline, and count the rows that `collect` would return."""
        if self._iterated and (table := self._iterated()) is not None:
            return len(table)
        with run_to_tables(self._whole_plan().then(Step("count", _bare, output="rows"))) as tables:
            return sum(file["rows"] for file in tables.result.files if file["output"] == "rows")

    def __bool__(self) -> bool:
        """Always true, so that `if pairs:` runs nothing."""
        return True

    @checked
    def collect(self) -> pa.Table:
        """Run the pipeline, and return all of its rows; pairs come in the input's order."""
        table = pa.concat_tables(self._tables())
        table = in_input_order(table) if ORDER in table.column_names else table
        return noting(for_users(table), self._plan.options)

    @checked
    def batches(self) -> Iterator[pa.RecordBatch]:
        """Run the pipeline, and stream its rows in flat memory, in a fixed but shuffled order."""
        for table in self._tables():
            yield from noting(for_users(table), self._plan.options).to_batches()

    @checked
    def to_polars(self) -> pl.DataFrame:
        """The rows as a polars frame."""
        return pl.DataFrame(self.collect())

    @checked
    def to_pandas(self) -> Any:
        """The rows as a pandas frame, in which chats and ids are Python lists."""
        return to_pandas(import_extra("pandas", "datasets"), self.collect())

    @checked
    def to_dataset(self) -> Any:
        """The rows as a `datasets.Dataset`."""
        return to_dataset(import_extra("datasets", "datasets"), self.collect())

    @checked
    def counts(self) -> list[dict[str, Any]]:
        """Run the pipeline, and return each step's rows in, out and dropped, as in a manifest."""
        with run_to_tables(self._whole_plan()) as tables:
            return tables.result.counts

    @checked
    def dropped(self) -> pa.Table:
        """Run the pipeline, and return the place, reason and text of everything that it drops."""
        plan = self._whole_plan()
        steps = list(plan.steps)
        for place in [n for n, step in enumerate(steps) if step.name == "tokenize"]:
            steps.insert(place, Step("keep", _detached, output="texts"))
        with run_to_tables(replace(plan, steps=tuple(steps))) as tables:
            dropped = pa.concat_tables([DROPPED_SCHEMA.empty_table(), *tables.of(DROPPED)])
            return _with_texts(dropped, tables.of("texts"))

    def _whole_plan(self) -> Plan:
        return self._plan

    def _once(self, step: Step) -> Plan:
        require(not self._plan.last(step.name), f"This pipeline already has {step.name}().")
        return self._plan.then(step)

    def _tables(self) -> Iterator[pa.Table]:
        plan = self._whole_plan()
        collecting = plan.then(Step("collect", _detached, output="rows"))
        with in_python(), run_to_tables(collecting) as tables:
            log_drops(plan, tables.result.counts)
            yield from tables.of("rows")


class Rows(Pipeline):
    """A pipeline whose rows are pairs, and so have an order."""

    @in_python()
    def __getitem__(self, place: int | slice) -> Any:
        """A pair as a dict, or a list of them. It reads only as far as it must, as `head` does."""
        require(not isinstance(place, str), f"For a column, call to_polars()[{place!r}].")
        if not isinstance(place, slice):
            place = operator.index(place)
            if found := self[place : place + 1 or None]:
                return found[0]
            raise IndexError(f"There is no pair {place}.")
        is_near = place.stop is not None and min(place.start or 0, place.stop, place.step or 1) >= 0
        table = self._start(place.stop)[1] if is_near else self.collect()
        return table.take(pa.array(range(len(table))[place], pa.int64())).to_pylist()

    @property
    @in_python()
    def columns(self) -> list[str]:
        """Their names, going by the first rows."""
        return list(self._start(1)[1].column_names)

    def _repr_html_(self) -> str:
        plan = self._whole_plan()
        if plan.needs_all_rows:
            note = "A mix or a sample reads all of its input. To see pairs, call head().collect()."
            return preview(repr(self)[1:-1], None, note)
        plan = plan.reading(first_rows=plan.options.first_rows or _PREVIEWED_ROWS)
        shown = Step("preview", _detached, output="rows")
        try:
            with run_to_tables(plan.then(shown)) as tables:
                rows = for_users(in_input_order(pa.concat_tables(tables.of("rows"))))
                read = tables.result.counts[0]["in"]
        except PrefdataError as error:
            return preview(repr(self)[1:-1], None, worded(str(error)))
        note = f"{min(len(rows), 5)} of the {len(rows):,} pairs that the first {read:,} rows give."
        return preview(repr(self)[1:-1], rows.slice(0, 5), note)

    def _head(self, n: int) -> tuple[ReadOptions, Step]:
        """How much of the input gives `n` rows, and the step that keeps those."""
        require(n >= 0, f"head() takes 0 rows or more, not {n}.")
        options = self._plan.options
        return (options if self._reads_a_set_amount else self._start(n)[0]), _head_step(n)

    @property
    def _reads_a_set_amount(self) -> bool:
        return bool(self._plan.options.first_rows or self._plan.needs_all_rows)

    def _start(self, n: int) -> tuple[ReadOptions, pa.Table]:
        """How much of the input gives `n` rows, and those rows."""
        plan = self._whole_plan().then(_head_step(n), Step("collect", _detached, output="rows"))
        wanted = max(_PREVIEWED_ROWS, 2 * int(n))
        while True:
            trial = plan if self._reads_a_set_amount else plan.reading(first_rows=wanted)
            with run_to_tables(trial) as tables:
                read, *_, last = tables.result.counts
                if trial is plan or read["in"] < wanted or last["out"] >= n:
                    rows = in_input_order(pa.concat_tables(tables.of("rows")))
                    return trial.options, for_users(rows)
            wanted *= 8


def _head_step(n: int) -> Step:
    census = Census.of(first_places, share_places, n=int(n))
    return Step("head", take_first, None, {"n": int(n)}, census, selects=True)


def log_drops(plan: Plan, steps: list[dict[str, Any]]) -> None:
    selecting = {step.name for step in plan.all_steps if step.selects}
    for counts in steps:
        if counts["dropped"]:
            is_meant = counts["step"] in selecting or counts["dropped"].keys() <= _PASSED_OVER
            level = logging.INFO if is_meant else logging.WARNING
            logger.log(level, "%s dropped %s", counts["step"], counts["dropped"])


def _with_texts(dropped: pa.Table, pairs: Iterable[pa.Table]) -> pa.Table:
    """A pair that is dropped as tokens has no text left, and gets that of the pair with its id."""
    ids, names = one_array(dropped["id"]), ["id", *CONVERSATION_COLUMNS]
    schema = pa.schema(map(DROPPED_SCHEMA.field, names))
    found = (each.select(names).filter(pc.is_in(each["id"], ids)).cast(schema) for each in pairs)
    texts = pa.concat_tables([schema.empty_table(), *found])
    texts = texts.take(pc.index_in(ids, one_array(texts["id"])))
    for name in CONVERSATION_COLUMNS:
        dropped = with_column(dropped, name, pc.coalesce(dropped[name], texts[name]))
    return dropped


def _bare(table: pa.Table, tally: Tally) -> pa.Table:
    return pa.table({"row": pa.nulls(len(table))})


def _detached(table: pa.Table, tally: Tally) -> pa.Table:
    return with_plain_lists(table)
