"""A file that is scanned in ranges of bytes reads as the same file does in one go."""

import glob
import gzip
import json
import os
import random
import shutil
from pathlib import Path

import pytest

import prefdata
from prefdata.io.opening import line_blocks
from prefdata.sources.inputs import _matching
from prefdata.support.storage import Location
from tests.support import pair, random_pairs, texts, write_jsonl


def test_ranges_hold_each_line_once(tmp_path, monkeypatch):
    monkeypatch.setattr("prefdata.io.opening._SEEK_BYTES", 3)
    rng, file = random.Random(0), tmp_path / "lines"
    for _ in range(200):
        data, step = bytes(rng.choices(b"abcd\n", k=rng.randint(1, 40))), rng.randint(1, 9)
        file.write_bytes(data)
        parts = [
            b"".join(line_blocks(Location.of(file), start, min(start + step, len(data))))
            for start in range(0, len(data), step)
        ]
        assert b"".join(parts) == data
        assert [line for part in parts for line in part.splitlines(True)] == data.splitlines(True)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_rows_and_their_places_match_one_pass(tmp_path, small_tasks, ending):
    lines = [json.dumps(row, ensure_ascii=False) for row in random_pairs(300)]
    lines[100:100] = ["", "  ", json.dumps(pair(chosen="é " * 30_000), ensure_ascii=False)]
    lines[200:200] = ["{broken", json.dumps(pair(chosen="", rejected="Empty."))]
    lines[-1] = json.dumps(pair("Same?", "Same.", "Same."))
    data = ending.join(lines).encode("utf-8-sig")
    (tmp_path / "plain").write_bytes(data)
    (tmp_path / "packed").write_bytes(gzip.compress(data))

    plain, packed = (
        prefdata.read(tmp_path / name, on_bad_row="skip").clean() for name in ("plain", "packed")
    )
    assert texts(plain) == texts(packed) and len(texts(plain)) == 300
    places = [
        sorted(pairs.dropped().select(["line", "row"]).to_pylist(), key=str)
        for pairs in (plain, packed)
    ]
    assert places[0] == places[1]
    assert [place["line"] for place in places[0]] == [201, 202, 305]
    with pytest.raises(prefdata.PrefdataError, match="plain, line 201: it is not valid JSON"):
        prefdata.read(tmp_path / "plain").collect()


def test_one_file_is_scanned_by_several_tasks(job, tmp_path):
    totals = {}
    job.pipeline().write(tmp_path, progress=lambda phase, _, total: totals.update({phase: total}))
    assert totals["Scanning lines"] == -(-job.data.stat().st_size // 20_000) > 1


def test_a_row_past_the_limit_is_named_by_its_line(tmp_path, small_tasks, monkeypatch):
    monkeypatch.setattr("prefdata.io.json_text.MAX_ROW_BYTES", 5_000)
    file = write_jsonl(tmp_path / "pairs", [*random_pairs(250), pair(chosen="x" * 6_000)])
    with pytest.raises(prefdata.PrefdataError, match="line 251: the row is larger"):
        prefdata.read(file).collect()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_not_cut_by_bytes(tmp_path, small_tasks, encoding):
    rows = [*random_pairs(200), pair(chosen="Café.")]
    file = tmp_path / "pairs"
    file.write_bytes("\n".join(json.dumps(r, ensure_ascii=False) for r in rows).encode(encoding))
    assert texts(prefdata.read(file, encoding=encoding))[-1][1] == "Café."


def test_a_file_replaced_with_its_size_and_time_is_noticed(job, tmp_path):
    data = Path(shutil.copy(job.data, tmp_path / "pairs.jsonl"))

    def replace(phase, done, total):
        if (phase, done) == ("Scanning lines", 1):
            times = data.stat()
            data.write_bytes(data.read_bytes().replace(b"fox", b"cat"))
            os.utime(data, ns=(times.st_atime_ns, times.st_mtime_ns))

    packed = prefdata.read(data).tokenize(job.tokenizer).pack()
    with pytest.raises(prefdata.PrefdataError, match="changed while it was read"):
        packed.write(tmp_path / "out", progress=replace)


def test_two_broken_lines_do_not_make_a_pair(tmp_path):
    lines = [json.dumps(row) for row in random_pairs(20)]
    lines[12] += json.dumps(pair())
    lines[15] = json.dumps(pair(chosen="line one|line two")).replace("|", "\n")
    (tmp_path / "pairs").write_text("\n".join(lines))
    with pytest.raises(prefdata.PrefdataError, match="line 16"):
        prefdata.read(tmp_path / "pairs").collect()


@pytest.mark.parametrize("pattern", ["*.jsonl", "**/*.jsonl", "*/a.*", "o*", ".*/*", "**/d/**/?.*"])
def test_a_glob_in_an_object_store_matches_as_on_a_disk(pattern, tmp_path):
    for name in ("a.jsonl", "b.csv", "old/a.jsonl", "old/d/e/c.jsonl", ".hidden/a.jsonl"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    paths = [path.relative_to(tmp_path) for path in tmp_path.rglob("*")]
    found = set(_matching([str(path) for path in paths if (tmp_path / path).is_file()], pattern))
    assert found == set(glob.glob(pattern, root_dir=tmp_path, recursive=True)) != set()  # noqa: PTH207
