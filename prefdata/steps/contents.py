"""Sum up the pairs of an output, for the checks before it is committed."""

import json

import numpy as np
import pyarrow as pa

from prefdata.formats.contents import Contents
from prefdata.steps.balance import leans_of
from prefdata.table.questions import question_hashes

_KEY = b"prefdata.contents"


def contents_of(table: pa.Table) -> Contents:
    """Of pairs, or of packs that `noting_contents` has seen."""
    if noted := (table.schema.metadata or {}).get(_KEY):
        return Contents.from_json(json.loads(noted))
    return Contents(np.unique(question_hashes(table)), leans_of(table))


def noting_contents(packs: pa.Table, pairs: pa.Table) -> pa.Table:
    return packs.replace_schema_metadata({_KEY: json.dumps(contents_of(pairs).to_json())})
