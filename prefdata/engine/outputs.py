"""Which tables of a pipeline go into which part of a prepared folder."""

from dataclasses import replace
from typing import Any

from prefdata.engine.plan import Plan
from prefdata.engine.steps import Branch, Step
from prefdata.shards.format import EVAL_TEXT, PACK_FOLDERS
from prefdata.transforms.cutting import drop_endings


def with_outputs(plan: Plan) -> Plan:
    """Write the packs; and the other parts of the last split, without POET or augmentation."""
    last = {step.name: step for step in plan.steps}
    tokenize, limit, pack = last["tokenize"], last["limit_length"], last["pack"]
    changes = {id(pack): replace(pack, output=PACK_FOLDERS["train"])}
    if (split := last.get("split")) and split.options["part"] == "train":
        has_no_endings = "poet" in last and last["poet"].options["eos"] == "drop"
        held_out = (
            tokenize,
            *[Step("drop_endings", drop_endings)] * has_no_endings,
            _with(limit, truncate=False),
            replace(pack, output=PACK_FOLDERS["eval"]),
        )
        sft = (_with(tokenize, chosen_only=True), limit, replace(pack, output=PACK_FOLDERS["sft"]))
        branches = (Branch("eval", held_out, EVAL_TEXT), Branch("sft", sft))
        wanted = tuple(branch for branch in branches if split.options[branch.part])
        changes[id(split)] = replace(split, branches=wanted)
    return replace(plan, steps=tuple(changes.get(id(step), step) for step in plan.steps))


def _with(step: Step, **options: Any) -> Step:
    return replace(step, options={**step.options, **options})
