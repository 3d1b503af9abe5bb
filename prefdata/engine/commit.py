"""Run a plan into an output folder, and commit it.

Files are named by their content and staged first. The commit lists them in a journal, moves them
beside any old output, writes the manifest, and only then deletes the old files. The manifest is
the one write that must be atomic, and a single upload to an object store is.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from errno import ENOENT
from typing import Any

import pyarrow as pa

from prefdata.engine.executors import Resources, open_executor
from prefdata.engine.job import Job, Result
from prefdata.engine.lease import lease
from prefdata.engine.mixing import Found, job_for
from prefdata.engine.outputs import build_manifest, require_rows
from prefdata.engine.plan import Plan, with_tokenizer_fallback
from prefdata.engine.promises import require_promises_kept
from prefdata.errors import PrefdataError, Resumable, require
from prefdata.formats.contents import Contents
from prefdata.formats.manifest import (
    DROPPED,
    EVAL_TEXT,
    FOLDERS,
    FORMAT_NAME,
    JOURNAL,
    MANIFEST,
    PACK_FOLDERS,
    WORK_FOLDER,
    Manifest,
    data_files,
    file_problems,
    is_own_path,
    is_prepared,
    journalled_files,
    read_manifest,
)
from prefdata.formats.own_files import Output, locations_of, made_as
from prefdata.formats.shards import stage_table
from prefdata.formats.upgrade import flags_to_repeat
from prefdata.io.opening import InputFile
from prefdata.steps.contents import contents_of
from prefdata.support.storage import Location, digest, is_partial, of_each
from prefdata.support.terminal import os_problem
from prefdata.table.schema import without_bookkeeping

logger = logging.getLogger(__name__)


def publish(plan: Plan, out: Location, resources: Resources, *, overwrite: bool) -> None:
    found = Found.of(plan)
    require(not out.is_file(), f"{out} is a file. Name a folder for the output.")
    files = [source for source in found.inputs if isinstance(source, InputFile)]
    _require_apart(out, files, plan)
    _require_training_data(files, len(found.inputs))
    work = out / WORK_FOLDER
    scratch = work / "scratch"
    if resources.scratch:
        scratch = Location.of(resources.scratch) / f"prefdata-{digest(out.uri)[:12]}"
    with _tidily(out), lease(work / "leases", out) as still_held:
        run = functools.partial(_run, found, out, scratch, resources, overwrite, still_held)
        with_tokenizer_fallback(run, plan)


def _require_apart(out: Location, files: list[InputFile], plan: Plan) -> None:
    own_folders = [out / name for name in (*FOLDERS, WORK_FOLDER)]
    others = [each for each in locations_of(plan.also_reads) if each != out or is_prepared(out)]
    for source in (*(file.location for file in files), *others):
        require(
            source != out and not any(own == source or own.holds(source) for own in own_folders),
            f"The input {source} is part of the output folder. Choose another --out.",
        )


def _require_training_data(files: list[InputFile], inputs: int) -> None:
    """A shell's `*` names our outputs along with the data beside them."""
    kinds = of_each([file.location for file in files], made_as)
    is_mixed = sum(map(bool, kinds)) < inputs
    for file, kind in zip(files, kinds, strict=True):
        require(
            kind != Output.EVALUATION_SET and not (kind and is_mixed),
            f"{file.name} is {kind} that prefdata wrote, and must not be trained on as data. "
            "Leave it out. If you name the folder that holds the data, such files are skipped.",
        )


@contextlib.contextmanager
def _tidily(out: Location) -> Iterator[None]:
    existed = out.is_folder()
    try:
        yield
    except OSError as error:
        hint = (
            " Every worker must see the input, --out and --scratch."
            if error.errno == ENOENT
            else ""
        )
        place = error.filename or out
        raise Resumable(f"Cannot go on with {place}: {os_problem(error)}{hint}") from error
    finally:
        with contextlib.suppress(OSError):
            (out / WORK_FOLDER if existed else out).delete_if_empty()


def _run(
    found: Found,
    out: Location,
    scratch: Location,
    resources: Resources,
    overwrite: bool,
    still_held: Callable[[], None],
    plan: Plan,
) -> None:
    old_files = _replaceable_files(out)
    job = job_for(plan, found, scratch)
    if (out / MANIFEST).is_file():
        manifest = _intact_manifest_of_the_input(job, out)
        flags = flags_to_repeat(manifest, job.recipe) if manifest else None
        # Unless told to overwrite, an upgrade leaves a folder valid, so that its runs can resume.
        if manifest and flags == [] and (manifest["job"] == job.id or not overwrite):
            logger.info("%s already holds the output of this input and these settings", out)
            if manifest["versions"] != job.versions:
                logger.warning(
                    "other versions made it; --overwrite makes it again with these. The changelog "
                    "says when you should"
                )
            _clean_up(out, scratch, manifest)
            return
        if not overwrite:
            (scratch / "inputs").delete()
            made_with = (
                f" It was made with {' '.join(flags)}: add that to keep it." if flags else ""
            )
            raise PrefdataError(
                f"{out} already holds a finished output, which differs from this job's.{made_with} "
                "Pass --overwrite to replace it, or choose another --out."
            )
    for name in {path.split("/")[0] for path in scratch.files()} - {"inputs"}:
        if scratch / name != job.folder:
            logger.info("The input or settings have changed: discarding an unfinished job")
            (scratch / name).delete()

    staged = job.folder / "staged"
    try:
        with open_executor(resources) as executor:
            result = job.run(executor, functools.partial(_stage, staged), resources.progress)
        require_rows(result, "train", "to train on")
        _require_promises_kept(plan, result)
    except FileNotFoundError as error:
        if job.folder.uri.split("://")[-1] not in str(error):
            raise
        still_held()
        job.folder.delete()  # Its receipts would promise those files for ever.
        raise Resumable(
            f"Temporary files have gone from {scratch}: the job starts over."
        ) from error
    except PrefdataError as error:
        if not isinstance(error, Resumable):  # The job would fail again, so its work is of no use.
            still_held()
            scratch.delete()
        raise
    _warn_of_losses(result)
    manifest = build_manifest(job, plan, result, staged)
    still_held()
    _move_into_place(out, job.folder, manifest, old_files)
    still_held()  # In an object store, moving is copying, and takes long.
    (out / WORK_FOLDER / MANIFEST).write_json(manifest, durable=True)
    (out / WORK_FOLDER / MANIFEST).move_to(out / MANIFEST)
    _clean_up(out, scratch, manifest)


def _stage(staged: Location, folder: str, number: int, table: pa.Table) -> dict[str, Any] | None:
    if not len(table):
        return None
    contents = {} if folder == DROPPED else contents_of(table).to_json()
    table = without_bookkeeping(table)
    return stage_table(staged, folder, number, table, contents.get("questions")) | contents


def _require_promises_kept(plan: Plan, result: Result) -> None:
    def of(*outputs: str) -> list[Contents]:
        return [Contents.from_json(file) for file in result.files if file["output"] in outputs]

    holds_out = any(branch.part == "eval" for step in plan.steps for branch in step.branches)
    trained = of(PACK_FOLDERS["train"], PACK_FOLDERS["sft"])
    require_promises_kept(plan, trained, of(EVAL_TEXT) if holds_out else None)


def _replaceable_files(out: Location) -> set[str]:
    """The files that prefdata wrote here. Any other among them stops the job, and is left alone."""
    own = journalled_files(out)
    present = data_files(out)
    if (out / MANIFEST).is_file():
        text = (out / MANIFEST).read_bytes().decode(errors="replace")
        require(
            FORMAT_NAME in text,
            f"{out / MANIFEST} was not written by prefdata. Move it, or choose another --out.",
        )
        # By name rather than by parsing, so that a damaged folder can still be replaced.
        named = set(text.split('"'))
        own |= {path for path in present if is_own_path(path) and path in named}
    if foreign := sorted(present.keys() - own):
        raise PrefdataError(
            f"{out / foreign[0]} is not part of a prefdata output, and would be mistaken for one. "
            "Move it, or choose another --out."
        )
    return own


def _intact_manifest_of_the_input(job: Job, out: Location) -> Manifest | None:
    try:
        manifest = read_manifest(out)
    except PrefdataError:
        return None
    is_same = job.inputs == [(each["name"], each["xxh128"]) for each in manifest["inputs"]]
    return manifest if is_same and not any(file_problems(out, manifest, checksums=True)) else None


def _move_into_place(
    out: Location, job_folder: Location, manifest: Manifest, old_files: set[str]
) -> None:
    paths = [entry["path"] for entry in manifest["files"]]
    (out / JOURNAL).write_json(sorted({*old_files, *paths}), durable=True)
    staged = job_folder / "staged"
    waiting = staged.files()
    for path in paths:
        if path in waiting:
            (staged / path).move_to(out / path)
    if problem := next(file_problems(out, manifest, checksums=False), None):
        job_folder.delete()
        raise Resumable(f"The job's files in {out} were disturbed: {problem}.")


def _clean_up(out: Location, scratch: Location, manifest: Manifest) -> None:
    for path in journalled_files(out) - {entry["path"] for entry in manifest["files"]}:
        (out / path).delete()
    scratch.delete()
    for name in (WORK_FOLDER, *FOLDERS):
        for path in filter(is_partial, (out / name).files()):  # What a kill left behind.
            (out / name / path).delete()
    for name in ("scratch", MANIFEST):
        (out / WORK_FOLDER / name).delete()
    (out / JOURNAL).delete()
    for name in FOLDERS:
        (out / name).delete_if_empty(nested=False)


def _warn_of_losses(result: Result) -> None:
    packed = next(counts["figures"] for counts in result.counts if counts["step"] == "pack")
    for counts in result.counts:
        if counts["step"] in ("rcbt", "lift") and not packed.keys() & counts["added"].keys():
            logger.warning(
                "the output holds no pair made by %s; the account says why", counts["step"]
            )
    for row in result.examples:
        place = f"line {row['line']}" if row["line"] else f"row {row['row']}"
        logger.warning(
            "%s, %s, dropped as %s: %s", row["file"], place, row["reason"], row["detail"]
        )
