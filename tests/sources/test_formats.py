import csv
import gzip
import io
import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import zstandard

import prefdata
from prefdata import PrefdataError
from tests.support import assistant, pair, random_pairs, texts, user

ROWS = [
    pair("Code?", "007", "NA"),
    pair('Say "hi"; twice,\tplease', "None", "first line\n\nthird line"),
    pair("Café?", "=1+1", " padded \\n "),
    pair("Null?", "null", "1.50"),
]
EXPECTED = [([row["prompt"]], row["chosen"], row["rejected"]) for row in ROWS]
CHATS = [
    pair(
        [user(r["prompt"]), assistant("it's"), user("so")],
        [assistant(r["chosen"])],
        [assistant(r["rejected"])],
    )
    for r in ROWS
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FRAME = pd.DataFrame(ROWS)


def as_csv(rows=ROWS, header=("prompt", "chosen", "rejected"), **dialect):
    buffer = io.StringIO()
    writer = csv.writer(buffer, **{"lineterminator": "\n"} | dialect)
    writer.writerows([header, *(row.values() for row in rows)])
    return buffer.getvalue()


def binary(write, table=None):
    buffer = io.BytesIO()
    write(pa.Table.from_pylist(ROWS) if table is None else table, buffer)
    return buffer.getvalue()


def write_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def halves(make):
    return make(ROWS[:2]) + make(ROWS[2:])


def with_a_long_window(data):
    """As from a pipe, where the size is unknown and the header asks for the whole window."""
    options = zstandard.ZstdCompressionParameters(window_log=31, hash_log=10, chain_log=10)
    stream = zstandard.ZstdCompressor(compression_params=options).compressobj()
    packed = stream.compress(data) + stream.flush()
    assert zstandard.get_frame_parameters(packed).window_size == 1 << 31
    return packed


FILES = {
    "jsonl": JSONL,
    "jsonl, no last newline": JSONL.rstrip(),
    "jsonl, windows": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "jsonl, old mac": JSONL.replace("\n", "\r"),
    "jsonl, blank lines": "\n  \n" + JSONL.replace("\n", "\n\n"),
    "jsonl, utf-16": JSONL.encode("utf-16"),
    "jsonl, utf-16 unmarked": JSONL.encode("utf-16-le"),
    "jsonl, cat of marked files": "".join("\ufeff" + line for line in JSONL.splitlines(True)),
    "jsonl, cat without newlines": halves(lambda rows: "\n".join(map(json.dumps, rows))),
    "json": json.dumps(ROWS),
    "json, indented": json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "json, cat of arrays": halves(json.dumps),
    "json, jq": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "json, wrapped": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "json, columns as lists": json.dumps(FRAME.to_dict("list")),
    **{
        f"pandas json, {o}": FRAME.to_json(orient=o) for o in ("columns", "index", "split", "table")
    },
    "csv": as_csv(),
    "csv, pandas index": FRAME.to_csv(),
    "csv, excel": "\ufeff" + as_csv(lineterminator="\r\n"),
    "csv, all line ends converted": as_csv().replace("\n", "\r\n"),
    "csv, doubled returns": as_csv(lineterminator="\r\n").replace("\n", "\r\n"),
    "csv, old mac": as_csv().replace("\n", "\r"),
    "csv, semicolons and a hint": "sep=;\n" + as_csv(delimiter=";"),
    "csv, pipes": as_csv(delimiter="|"),
    "csv, title and empty rows": "Our pairs, second try\n,,\n\n" + as_csv() + ",,\n\n",
    "csv, header case": as_csv(header=("PROMPT", " Chosen", "Rejected ")),
    "csv, cat": halves(lambda rows: "\ufeff" + as_csv(rows, quoting=csv.QUOTE_ALL)),
    "csv, cat of other orders": as_csv(ROWS[:2])
    + as_csv([dict(reversed(row.items())) for row in ROWS[2:]], ("Rejected", "Chosen", "Question")),
    "tsv": as_csv(delimiter="\t"),
    "tsv, excel unicode": as_csv(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "parquet": binary(pq.write_table),
    "parquet, text as bytes": binary(
        pq.write_table,
        pa.Table.from_pylist(ROWS).cast(pa.schema(dict.fromkeys(pair(), pa.binary()))),
    ),
    "arrow file": binary(pyarrow.feather.write_feather),
    "arrow stream": binary(write_stream),
    "polars categories": binary(
        lambda _, sink: pl.DataFrame(ROWS).cast({"prompt": pl.Categorical}).write_ipc(sink)
    ),
    "gzip, cat": gzip.compress(JSONL[:50].encode()) + gzip.compress(JSONL[50:].encode()),
    "zstd, cat": zstandard.compress(JSONL[:50].encode()) + zstandard.compress(JSONL[50:].encode()),
    "gzip, padded with zeros": gzip.compress(JSONL.encode()) + bytes(512),
    "zstd --long=31": with_a_long_window(JSONL.encode()),
    "zstd, after a skippable frame": b"\x50\x2a\x4d\x18"
    + bytes(4)
    + zstandard.compress(JSONL.encode()),
    "csv, utf-16 unmarked, title": ("№ 2\n" + as_csv()).encode("utf-16-le"),
    "csv, utf-16 unmarked, Han title": ("唯一\n" + as_csv()).encode("utf-16-le"),
    "jsonl, utf-16 big-endian": JSONL.encode("utf-16-be"),
    "jsonl, utf-32": JSONL.encode("utf-32"),
    "gzipped csv": gzip.compress(as_csv().encode()),
    "zstd json": zstandard.compress(json.dumps(ROWS).encode()),
    "gzipped parquet": gzip.compress(binary(pq.write_table)),
}


@pytest.fixture
def read(tmp_path):
    def read_content(content, **options):
        path = tmp_path / "named.jsonl"  # Whatever it holds.
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return prefdata.read(path, **options)

    return read_content


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_every_way_to_save_gives_the_same_pairs(read, name):
    assert texts(read(FILES[name])) == EXPECTED


@pytest.mark.parametrize("how", ["repr", "json", "numpy"])
def test_message_lists_in_csv_cells(read, how):
    frame = pa.Table.from_pylist(CHATS).to_pandas() if how == "numpy" else pd.DataFrame(CHATS)
    frame = frame.map(json.dumps) if how == "json" else frame
    assert read(frame.to_csv(index=False)).collect() == prefdata.read(CHATS).collect()


def test_numpy_lists_of_strings_are_not_joined(read):
    table = pa.Table.from_pylist([{"prompt": "Q", "responses": ["a", "b's"], "scores": [1.0, 2.5]}])
    assert texts(read(table.to_pandas().to_csv())) == [(["Q"], "b's", "a")]


def test_styles_and_parts_in_csv_cells(read):
    styles = pd.DataFrame([pair("Q", ["a", "b"], ["c"])])
    assert texts(read(styles.to_csv())) == [(["Q"], "a", "c"), (["Q"], "b", "c")]
    parts = pd.DataFrame([pair([{"name": "n"} | user("Q")], [{"type": "text", "text": "a"}], "b")])
    assert texts(read(parts.to_csv())) == [(["Q"], "a", "b")]


def test_json_inside_a_csv_cell_stays_text(read):
    row = pair("Give JSON", "Here:\n{}\ndone", '[{"value": 1}]')
    assert texts(read(as_csv([row]))) == [(["Give JSON"], row["chosen"], row["rejected"])]


def test_a_response_that_is_json_stays_text(read):
    rows = [pair(chosen=json.dumps([user("hi")])), pair(chosen="Plain.")]
    assert texts(read(json.dumps(rows)))[0][1] == rows[0]["chosen"]


def test_bytes_are_text_at_any_depth_where_they_can_be(read):
    def row(chosen):
        asked = [{"role": b"user", "content": "Café?".encode()}]
        return pair(asked, chosen, b"No.", source=b"web", digest=b"\xff\x00")

    content = binary(pq.write_table, pa.Table.from_pylist([row(b"Yes."), row(b"\xe9")]))
    with pytest.raises(PrefdataError, match="row 2: `chosen` holds bytes that are not UTF-8"):
        read(content).collect()
    pairs = read(content, on_bad_row="skip")
    assert texts(pairs) == [(["Café?"], "Yes.", "No.")]
    kept = pairs.collect().select(["source", "digest"]).to_pylist()
    assert kept == [{"source": "web", "digest": b"\xff\x00"}]


def test_a_field_that_is_always_null_inside_a_list_is_read():
    frame = pl.DataFrame(
        [pair([user(text) | {"name": None} for text in ("Hi", "Yes?", "Why?")])] * 2
    )
    assert texts(prefdata.read(frame))[1][0] == ["Hi", "Yes?", "Why?"]


def test_a_row_of_words_that_name_columns_is_data(read):
    rows = [pair("Query", "Rejected", "Preferred"), pair("a", "b", "c")]
    assert texts(read(as_csv(rows))) == [(["Query"], "Rejected", "Preferred"), (["a"], "b", "c")]


def test_a_row_that_may_be_a_header_and_would_swap_the_sides_is_refused(read):
    with pytest.raises(PrefdataError, match=r"line 2: .* may be a row of data"):
        read(as_csv([pair("query", "rejected", "preferred"), pair()])).collect()
    joined = as_csv([pair("query", "preferred", "rejected"), pair("a", "b", "c")])
    assert texts(read(joined)) == [(["a"], "b", "c")]


def test_a_legacy_encoding_must_be_named(read):
    content = as_csv().encode("cp1252")
    with pytest.raises(PrefdataError, match=r"line 6.*--encoding"):
        read(content).collect()
    assert texts(read(content, encoding="cp1252")) == EXPECTED


GOOD = json.dumps(pair()) + "\n"
BAD_ROWS = {
    "not json": (GOOD + "{oops\n" + GOOD, "line 2: it is not valid JSON"),
    "bad first line": ('{"prompt": "x\n' + GOOD * 2, "line 1: it is not valid JSON"),
    "not an object": (GOOD + "[1]\n" + GOOD, "line 2: it is not a JSON object"),
    "high surrogate": (GOOD * 2 + GOOD.replace("No.", "\\ud83d"), r"line 3.*surrogate \\ud83d"),
    "low surrogate": (GOOD * 2 + GOOD.replace("No.", "\\udc00"), "line 3.*surrogate"),
    "missing side": (GOOD * 2 + '{"prompt": "a", "chosen": "b"}', "line 3: it has no `rejected`"),
    "missing prompt": (
        GOOD * 2 + '{"chosen": "a b", "rejected": "a c"}',
        "line 3: it has no prompt",
    ),
    "unknown role": (
        GOOD * 2 + json.dumps(pair([{"role": "x", "content": ""}])),
        "line 3.*role 'x'",
    ),
    "deep": (GOOD * 2 + '{"x": ' + "[" * 200_000 + "]" * 200_000 + "}", "line 3.*nested deeper"),
    "a little deep": (GOOD * 2 + '{"x": ' + "[" * 101 + "]" * 101 + "}", "line 3.*nested deeper"),
    "huge": (GOOD + json.dumps(pair(chosen="x" * (33 << 20))) + "\n" + GOOD, "line 2.*32 MiB"),
    "ragged": ("prompt,chosen,rejected\na,b,c\na,b, or so,c\nd,e,f\n", "line 3: it has 4 cells"),
}


@pytest.mark.parametrize("name", BAD_ROWS)
def test_a_bad_row_stops_the_job_or_is_kept_with_its_reason(read, name):
    content, message = BAD_ROWS[name]
    with pytest.raises(PrefdataError, match=f"named.jsonl, {message}"):
        read(content).collect()
    skipping = read(content, on_bad_row="skip")
    (dropped,) = skipping.dropped().to_pylist()
    assert (dropped["reason"], dropped["line"]) == ("bad_row", int(message[5]))
    assert dropped["detail"] and len(skipping.collect()) == 2


def test_a_late_bad_row_has_its_own_line_number(read, small_tasks):
    with pytest.raises(PrefdataError, match="line 701:"):
        read(GOOD * 700 + "{oops\n" + GOOD).collect()


LONG = "".join(json.dumps(row) + "\n" for row in random_pairs(3000)).encode()
BROKEN_FILES = {
    "cut gzip": (gzip.compress(LONG)[:-5000], r"line \d{4}: the compressed file ends too soon"),
    "cut gzip trailer": (gzip.compress(LONG)[:-4], "ends too soon"),
    "cut zstd": (zstandard.compress(LONG)[:-5000], "ends too soon"),
    "cut second zstd": (zstandard.compress(LONG) + zstandard.compress(LONG)[:2], "ends too soon"),
    "zstd and garbage": (zstandard.compress(LONG) + b"something else", "is damaged"),
    "cut array": (json.dumps(ROWS, indent=1)[:-2], r"line \d+: the file ends inside its array"),
    "cut parquet": (FILES["parquet"][:-20], "cut short or damaged"),
    "joined parquet": (FILES["parquet"] * 2, "several files joined"),
    "joined arrow": (FILES["arrow file"] * 2, "several files joined"),
    "cut arrow": (FILES["arrow stream"][:-40], "cut short or damaged"),
    "open quote": ('prompt,chosen,rejected\na,"b,c\nd,e,f\n', "line 2: it is not valid CSV"),
    "repeated column": ("prompt,chosen,chosen,rejected\na,b,c,d\n", "'chosen' twice"),
    "empty": ("", "has no rows"),
    "header only": ("prompt,chosen,rejected\n", "has no rows"),
    "workbook": (b"PK\x03\x04" + bytes(40), "Excel"),
    "lfs": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("name", BROKEN_FILES)
def test_a_broken_file_never_becomes_a_shorter_one(read, name):
    content, message = BROKEN_FILES[name]
    with pytest.raises(PrefdataError, match=f"named.jsonl.*{message}"):
        read(content, on_bad_row="skip").collect()
