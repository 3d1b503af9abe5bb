"""`prefdata verify`."""

from dataclasses import dataclass

from prefdata.errors import require
from prefdata.support.settings import REQUIRED, setting
from prefdata.support.terminal import printable


@dataclass(frozen=True)
class Settings:
    """Check a prepared folder's files, and recheck the methods' rules on its pairs.

    prefdata verify shards
    prefdata verify s3://bucket/shards
    """

    folder: str = setting(
        REQUIRED, "the --out of `prefdata prepare`", metavar="DIR", positional=True
    )


def run(settings: Settings) -> None:
    from prefdata.audit.verify import verify

    problems = verify(settings.folder)
    for problem in problems:
        print(printable(problem))
    require(not problems, f"{settings.folder} is not sound. Restore it, or prepare it again.")
    print(
        printable(f"{settings.folder} is sound: its files match, and its pairs follow the rules.")
    )
