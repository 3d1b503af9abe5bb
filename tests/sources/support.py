import re
import shlex

from prefdata.cli import COMMANDS, build_parser
from prefdata.support.flags import load
from tests.support import texts

Q, GOOD, BAD, FAIR = "Where is Oslo?", "In Norway, of course.", "Near Rome, maybe.", "Up north."
RIGHT = ([Q], GOOD, BAD)
SWAPPED = ([Q], BAD, GOOD)


def both_ways(row):
    """Two rows from `row(first, second, place)`, where the good response is at that place."""
    return [row(GOOD, BAD, 0), row(BAD, GOOD, 1)]


def offers_in(message):
    """The flags that a message offers, by the condition that it gives for them."""
    found = re.findall(r"Pass (--.*?) if (.*?)\.(?= Pass |$)", message)
    return {condition: shlex.split(flags) for flags, condition in found}


def read_with_flags(path, flags):
    arguments = build_parser().parse_args(["inspect", str(path), *flags])
    return texts(load(COMMANDS["inspect"], arguments).selection.reading.read())
