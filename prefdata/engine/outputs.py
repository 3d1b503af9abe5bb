"""What a pipeline puts in a prepared folder: its parts, and their manifest."""

from dataclasses import replace
from typing import Any, cast

from prefdata.engine.job import Job, Result
from prefdata.engine.plan import Branch, Plan, Step
from prefdata.errors import PrefdataError
from prefdata.formats.manifest import (
    EVAL_TEXT,
    FORMAT_NAME,
    FORMAT_VERSION,
    PACK_FOLDERS,
    TOKENIZER,
    TRAJECTORY_VERSION,
    FileEntry,
    Manifest,
    PoetEntry,
    SplitEntry,
    TokenizerEntry,
    seal,
    usual_ending,
)
from prefdata.formats.packs import KINDS
from prefdata.formats.shards import stage_bytes
from prefdata.reasons import REASONS
from prefdata.steps.poet import drop_endings
from prefdata.steps.sample import tally_sources
from prefdata.steps.split import PARTS
from prefdata.support.storage import Location


def with_outputs(plan: Plan) -> Plan:
    """Write the packs; and the other parts of the last split, without POET or augmentation."""
    last = {step.name: step for step in plan.steps}
    tokenize, limit, pack = last["tokenize"], last["limit_length"], last["pack"]
    changes = {id(pack): replace(pack, output=PACK_FOLDERS["train"])}
    if (split := last.get("split")) and split.context["part"] == "train":
        has_no_endings = "poet" in last and last["poet"].settings.eos == "drop"
        held_out = (
            tokenize,
            *([Step("drop_endings", drop_endings)] if has_no_endings else []),
            replace(limit, settings=replace(limit.settings, truncate=False)),
            replace(pack, output=PACK_FOLDERS["eval"]),
        )
        chosen_only = replace(tokenize, context={**tokenize.context, "chosen_only": True})
        sft = (chosen_only, limit, replace(pack, output=PACK_FOLDERS["sft"]))
        branches = (Branch("eval", held_out, EVAL_TEXT), Branch("sft", sft))
        wanted = tuple(branch for branch in branches if getattr(split.settings, branch.part))
        changes[id(split)] = replace(split, branches=wanted)
    *earlier, packing = (changes.get(id(step), step) for step in plan.steps)
    return with_source_counts(replace(plan, steps=tuple(earlier))).then(packing)


def with_source_counts(plan: Plan) -> Plan:
    """Count what is left of each source of a mix."""
    is_mix = plan.parts or any(s.name == "sample" and s.settings.shares for s in plan.steps)
    return plan.then(Step("count_sources", tally_sources)) if is_mix else plan


def require_rows(result: Result, output: str, purpose: str) -> None:
    if any(file["output"] == output and file["rows"] for file in result.files):
        return
    losses: dict[str, int] = {}
    for counts in result.counts:
        if counts["split"] in ("all", "train") or output != "train":
            losses |= {reason: losses.get(reason, 0) + n for reason, n in counts["dropped"].items()}
            if counts["step"] == "split":
                losses |= counts["set_aside"]
    reasons = sorted(losses, key=lambda reason: -losses[reason])
    remedies = (REASONS[reason].remedy for reason in reasons if reason in REASONS)
    remedy = next(filter(None, remedies), "Check the input")
    lost = (
        f"{losses[each]:,} {'set aside for ' if each in PARTS else ''}{each}" for each in reasons
    )
    first = result.examples[0] if result.examples else None
    example = f" At line {first['line'] or first['row']}: {first['detail']}." if first else ""
    raise PrefdataError(
        f"Nothing is left {purpose} from {', '.join(i['name'] for i in result.inputs[:3])}: "
        f"of {result.counts[0]['in']:,} rows, "
        f"{', '.join(lost)}.{example} {remedy}."
    )


def build_manifest(job: Job, plan: Plan, result: Result, staged: Location) -> Manifest:
    steps = {step.name: step for step in plan.steps}
    tokenizer, poet = steps["tokenize"].context["tokenizer"], steps.get("poet")
    files = [*result.files, stage_bytes(staged, TOKENIZER, 0, ".json", tokenizer.json.encode(), 0)]
    entries = [
        FileEntry(path=file["path"], bytes=file["bytes"], sha256=file["sha256"], rows=file["rows"])
        for file in files
    ]
    packed = [counts for counts in result.counts if counts["step"] == "pack" and counts["out"]]
    # The pipeline's own end is the training split, whichever part of a split it took.
    splits = {c["split"] if index else "train": _split_entry(c) for index, c in enumerate(packed)}
    return seal(
        {
            "format": FORMAT_NAME,
            "format_version": TRAJECTORY_VERSION
            if plan.options.responses == "trajectory"
            else FORMAT_VERSION,
            "job": job.id,
            "versions": job.versions,
            "inputs": result.inputs,
            "recipe": job.recipe,
            "tokenizer": _with_usual_ending(tokenizer.entry(), result),
            "word_counter": plan.options.word_counter,
            "max_length": steps["limit_length"].settings.max_length,
            "pack_length": steps["pack"].settings.length,
            "poet": _poet_entry(poet, result) if poet else None,
            "counts": result.counts,
            "splits": splits,
            "files": sorted(entries, key=lambda entry: entry["path"]),
        }
    )


def _with_usual_ending(entry: TokenizerEntry, result: Result) -> TokenizerEntry:
    if usual := usual_ending(result.counts):
        entry["reply_ending"] = usual
    return entry


def _poet_entry(poet: Step, result: Result) -> PoetEntry:
    figures = next(counts["figures"] for counts in result.counts if counts["step"] == "poet")
    facts = {"equal_lengths": "reasoning_left_whole" not in figures}
    return cast(PoetEntry, vars(poet.settings) | facts)


def _split_entry(counts: dict[str, Any]) -> SplitEntry:
    figures = counts["figures"]
    return {
        "pairs": counts["out"],
        "kinds": {kind: figures[kind] for kind in KINDS if kind in figures},
        "groups": figures["groups"],
        "packs": figures["packs"],
        "tokens": figures["tokens"],
        "flat_tokens": figures["flat_tokens"],
    }
