"""How large a row may be, and what is raised for one that cannot be read."""

# Far above real data, whose largest rows are about a megabyte and a few dozen levels deep.
MAX_ROW_BYTES = 32 << 20
MAX_NESTING = 100
MAX_COLUMNS = 1000
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"


class BadRow(Exception):
    """A row that cannot be read. The reader adds its place, and stops or skips it."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause}. {advice}" if advice else cause)
        self.cause = cause
        self.advice = advice  # General, for where no remedy could be tried on the data.


class Ambiguous(BadRow):
    """A row that casts doubt on how the whole file is read, so that skipping it is no remedy."""
