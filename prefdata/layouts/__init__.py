"""Recognise a row's layout by its column names."""

import functools
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module

from prefdata.io.fields import Field, find_field, plain_name
from prefdata.io.limits import BadRow
from prefdata.layouts.base import SCORE_ROLES, Layout
from prefdata.layouts.options import ReadOptions
from prefdata.layouts.prompts import PROMPTS_ONLY


def _find_layouts() -> dict[str, Layout]:
    """Each module here lists its own as `LAYOUTS`."""
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    found = [each for name in names for each in getattr(import_module(name), "LAYOUTS", ())]
    assert len({layout.name for layout in found}) == len(found), "two layouts have one name"
    return {layout.name: layout for layout in sorted(found, key=lambda layout: layout.order)}


LAYOUTS = _find_layouts()
ROLES = sorted({role for layout in LAYOUTS.values() for role in layout.roles})

_ONE_RESPONSE = {"completion", "response", "output", "answer", "messages", "conversations", "text"}
_VERDICTS = {"label", "kto_tag", "labels", "thumbs_up"}
_RATINGS = {"score", "rating", "reward", "helpfulness"}
# Roles whose usual names are too common to show which layout was meant.
_COMMON_NAMES = {"prompt", "tree", "text", "response", "scores", "ranks"}


@dataclass(frozen=True)
class Binding:
    """A layout, and the field that plays each of its roles."""

    layout: Layout
    fields: Mapping[str, Field]
    others: tuple[str, ...]  # The columns that play no role, and are kept.


@functools.lru_cache(maxsize=1024)
def bind(columns: tuple[str, ...], options: ReadOptions) -> Binding:
    candidates = [LAYOUTS[options.layout]] if options.layout else list(LAYOUTS.values())
    if options.prompts_only:
        candidates = [LAYOUTS["oasst-trees"], LAYOUTS["oasst-messages"], PROMPTS_ONLY]
    names = {plain_name(column) for column in columns}
    mapped = {role for role, column in options.columns if find_field(column, columns)}
    is_unpaired = bool(names & _ONE_RESPONSE and names & _VERDICTS) and "responses" not in mapped
    # A prompt that is switched off is inside the responses.
    given = {"prompt"} if ("prompt", "") in options.columns and not options.prompts_only else set()
    given |= {"score"} if options.needs_no_labels else set()
    for layout in sorted(candidates, key=lambda layout: not mapped <= layout.roles.keys()):
        fields = match_roles(layout, columns, options)
        if not any(set(needed) <= fields.keys() | given for needed in layout.needs):
            continue
        if layout.name == "ranked" and is_unpaired and "output" in names and not options.layout:
            break
        taken = (field for role, field in fields.items() if role not in (*layout.kept, "chat"))
        used = {part.column for field in taken for part in field.parts if not part.keys}
        if not options.for_scoring:  # Numbers replace these.
            used |= {role for role in SCORE_ROLES if fields.get(role) == Field(role)}
        return Binding(layout, fields, tuple(column for column in columns if column not in used))

    shown = ", ".join(repr(column[:40]) for column in columns[:20]) or "none"
    if options.prompts_only:
        raise BadRow(f"it has no `prompt` column (columns: {shown})", "Call that column `prompt`")
    if is_unpaired or (names & _ONE_RESPONSE and names & _RATINGS):
        raise BadRow(
            f"this looks like unpaired feedback, one response and a label to a row "
            f"(columns: {shown})",
            "prefdata needs two responses to one prompt. If rows share their prompts, pair them "
            "with --column score=NAME. For whole conversations, add --column response=NAME "
            "--column prompt=",
        )
    missing = _missing_roles(candidates, columns, options)
    raise BadRow(
        f"it has no {' or '.join(f'`{role}`' for role in missing)} column (columns: {shown})",
        f"If that has another name, pass --column {missing[0]}=NAME",
    )


def match_roles(layout: Layout, columns: tuple[str, ...], options: ReadOptions) -> dict[str, Field]:
    given = {
        role: find_field(name, columns) for role, name in options.columns if role in layout.roles
    }
    fields = {role: field for role, field in given.items() if field}
    switched_off = {role for role, name in options.columns if not name}
    for role, names in layout.roles.items():
        # `input` extends the prompt in Alpaca's layout alone.
        is_idle = role == "input" and not (
            "prompt" in fields and plain_name(fields["prompt"].column) == "instruction"
        )
        if role not in fields and role not in switched_off and not is_idle:
            found = (find_field(name, columns) for name in names)
            if field := next(
                (each for each in found if each and each not in fields.values()), None
            ):
                fields[role] = field
    return fields


def _missing_roles(
    layouts: list[Layout], columns: tuple[str, ...], options: ReadOptions
) -> list[str]:
    """What the nearest layout lacks."""
    lacks: list[tuple[int, int, list[str]]] = []
    for layout in layouts:
        fields = match_roles(layout, columns, options)
        for needed in layout.needs:
            found = sum(role in fields for role in needed if role not in _COMMON_NAMES)
            lacks.append((-found, len(lacks), [role for role in needed if role not in fields]))
    return min(lacks)[2]
