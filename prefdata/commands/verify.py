"""Check a prepared folder's files, and recheck the methods' rules on its pairs."""

import argparse

from prefdata.errors import require
from prefdata.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the --out of `prefdata prepare`")


def run(arguments: argparse.Namespace) -> None:
    from prefdata.checks.verify import verify

    problems = verify(arguments.folder)
    for problem in problems:
        print(printable(problem))
    require(not problems, f"{arguments.folder} is not sound. Restore it, or prepare it again.")
    print(
        printable(f"{arguments.folder} is sound: its files match, and its pairs follow the rules.")
    )
