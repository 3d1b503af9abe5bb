"""`prefdata.verify`: go through a whole prepared folder, a row group at a time."""

import logging
import os
from collections import Counter
from collections.abc import Iterator

from prefdata.audit.leaks import held_out_questions, trained_among
from prefdata.audit.rules import DecodedRules, broken_rules, structure_problem
from prefdata.errors import PrefdataError
from prefdata.formats.manifest import PACK_FOLDERS, WORK_FOLDER, file_problems, read_manifest
from prefdata.formats.packs import groups_of, pairs_of
from prefdata.formats.shards import Shards, files_in, read_row_groups
from prefdata.support.arguments import checked
from prefdata.support.storage import Location

logger = logging.getLogger(__name__)


@checked
def verify(path: str | os.PathLike[str]) -> list[str]:
    """Return everything that is wrong with a prepared folder; an empty list if it is sound."""
    folder = Location.of(path)
    try:
        shards = Shards(folder, read_manifest(folder))
        if (folder / WORK_FOLDER).files():
            logger.warning(
                "%s also holds an unfinished job, which has not replaced this output", path
            )
        damaged_files = list(file_problems(folder, shards.manifest, checksums=True))
        return damaged_files or list(_content_problems(shards))
    except PrefdataError as error:
        return [str(error).rstrip(".")]


def _content_problems(shards: Shards) -> Iterator[str]:
    manifest, decoded = shards.manifest, DecodedRules(shards)
    held_out = held_out_questions(shards)
    for split in ("train", "sft"):
        if leaked := trained_among(held_out, shards, split):
            yield f"{leaked:,} of the {len(held_out):,} held-out questions are in {split}/ too"
    for split, name in PACK_FOLDERS.items():
        found: Counter[str] = Counter()
        for file in files_in(shards, name):
            broken: Counter[str] = Counter()
            for packs in read_row_groups(file):
                if problem := structure_problem(packs, manifest, decoded.vocabulary):
                    yield f"{file}: {problem}"
                    return
                groups = groups_of(packs)
                pairs = pairs_of(groups)
                rules = broken_rules(pairs, split, manifest, decoded.ending_length)
                rules |= decoded.broken_rules(pairs)
                broken.update({rule: int(mask.sum()) for rule, mask in rules.items()})
                tokens = len(groups["tokens"].flatten())
                found.update(pairs=len(pairs), groups=len(groups), packs=len(packs), tokens=tokens)
            yield from (f"{file}: {count:,} pairs {rule}" for rule, count in (+broken).items())
        stated = dict(manifest["splits"].get(split, {}))
        for what in ("pairs", "groups", "packs", "tokens"):
            if found[what] != stated.get(what, 0):
                yield f"{name}/ has {found[what]:,} {what}, not the manifest's {stated.get(what)}"
