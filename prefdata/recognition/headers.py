"""Open a file of pairs, whose header is the line that names a layout's columns."""

from collections import Counter

from prefdata.io.files import OpenFile, open_rows
from prefdata.io.limits import BadRow
from prefdata.io.opening import InputFile
from prefdata.layouts import bind
from prefdata.layouts.options import ReadOptions
from prefdata.recognition.known_sets import is_known_header


def open_pairs(file: InputFile, options: ReadOptions, notes: Counter[str], size: int) -> OpenFile:
    def is_header(names: tuple[str, ...]) -> bool:
        try:
            return is_known_header(names) or bool(bind(names, options))
        except BadRow:
            return False

    stops = options.on_bad_row == "stop"
    return open_rows(file, notes, size, is_header=is_header, encoding=options.encoding, stops=stops)
