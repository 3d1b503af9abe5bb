"""The ways that a job divides large or awkward inputs change nothing in what it gives."""

import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prefdata
from prefdata.engine import exchange, pieces, tasks
from tests.support import folder_hashes, pair, random_pairs, texts, write_jsonl


@pytest.mark.slow
@pytest.mark.parametrize("fan_out", [2, 3, 5])
def test_rounds_of_relays_give_the_same_bytes(tmp_path, toy_tokenizer, monkeypatch, fan_out):
    monkeypatch.setenv("PREFDATA_TASK_BYTES", "8000")
    rows = random_pairs(160)
    rows = [row | {"note": n if n < 99 else "text"} for n, row in enumerate(rows + rows[:20])]
    pairs = prefdata.read(write_jsonl(tmp_path / "pairs.jsonl", rows))
    pairs = pairs.map("TRIM(chosen_text) AS chosen_text").dedup()  # Which exchanges them twice.
    packed = pairs.split(0.2)[0].balance().tokenize(toy_tokenizer).pack()
    totals = {}
    packed.write(tmp_path / "direct")
    monkeypatch.setattr(exchange, "FAN_OUT", fan_out)
    packed.write(tmp_path / "relayed", progress=lambda name, _, total: totals.update({name: total}))
    assert totals["Exchanging"] and totals["Processing"] > 2 * fan_out
    assert folder_hashes(tmp_path / "relayed") == folder_hashes(tmp_path / "direct")


@pytest.mark.parametrize("count", [1, 128, 129, 1000, 20_000])
def test_the_exchange_reads_few_batches_for_each_piece(tmp_path, count):
    folder, read = exchange.Location.of(tmp_path), []
    pairs = exchange.Scattered(tuple(folder / str(n) for n in range(count)), pa.schema([]))
    buckets = exchange.into_buckets(
        pairs, count, folder, lambda name, task, arguments: read.extend(a[0] for a in arguments)
    )
    assert len(buckets) == count
    assert max(len(each.files) for each in read + buckets) <= exchange.FAN_OUT
    rounds = max(1, math.ceil(math.log(count, exchange.FAN_OUT)))
    assert len(read + buckets) <= 1.1 * rounds * count


@pytest.mark.slow
def test_rows_that_give_many_pairs_are_spread_over_more_buckets(small_tasks, monkeypatch):
    monkeypatch.setattr("prefdata.reading.rowwise.BATCH_ROWS", 50)
    replies = [row["chosen"] + str(n) for n, row in enumerate(random_pairs(30))]
    rows = [{"prompt": f"Q{n % 2}", "responses": replies, "scores": [*range(30)]} for n in range(3)]
    sizes, scatter = [], tasks.scatter
    monkeypatch.setattr(
        tasks, "scatter", lambda t, *rest: sizes.append(len(t)) or scatter(t, *rest)
    )
    pairs = prefdata.read(rows, pairing="all").dedup()
    assert texts(pairs) == [
        ([prompt], replies[better], replies[worse])
        for prompt in ("Q0", "Q1")
        for better in reversed(range(30))
        for worse in reversed(range(better))
    ]
    assert max(sizes) <= 100 and max(map(len, pairs.batches())) <= 60


@pytest.mark.slow
def test_small_files_read_together_as_they_do_apart(tmp_path, monkeypatch):
    for number in range(40):
        rows, path = random_pairs(3, seed=number), tmp_path / f"{number:02}.jsonl"
        rows[1] = pair(f"Same {number}?", "Same.", "Same.")
        if number % 10 == 3:
            pq.write_table(pa.Table.from_pylist(rows), path.with_suffix(".parquet"))
        elif number % 10 == 4:  # A habit of this file alone.
            sides = ("chosen", "rejected")
            write_jsonl(path, [r | {s: f"{r['prompt']} {r[s]}" for s in sides} for r in rows])
        else:
            lines = [json.dumps(row | {"source": number}) for row in rows]
            path.write_text("\n\n".join(lines) + "\n{broken" * (number == 17))

    def outcome():
        pairs, totals = prefdata.read(tmp_path, on_bad_row="skip").clean(), {}
        prefdata.inspect(pairs, progress=lambda name, _, total: totals.update({name: total}))
        return totals["Reading"], pairs.collect(), sorted(pairs.dropped().to_pylist(), key=str)

    tasks_together, *together = outcome()
    with pytest.raises(prefdata.PrefdataError, match=r"17\.jsonl, line 6: it is not valid JSON"):
        prefdata.read(tmp_path).collect()
    monkeypatch.setattr(pieces, "_SMALL_FILE_BYTES", 0)
    tasks_apart, *apart = outcome()
    assert together == apart and len(apart[0]) == 80
    assert (tasks_together, tasks_apart) == (13, 40)


@pytest.mark.slow
def test_evaluation_sets_have_the_same_bytes_with_any_workers(tmp_path, small_tasks):
    rows = random_pairs(200)
    rows += [row | {"chosen": "Brief."} for row in rows[:30]]  # Prompts that are in two buckets.
    sets = prefdata.evalset("all", write_jsonl(tmp_path / "pairs.jsonl", rows), sample=220)
    accounts = [sets.write(tmp_path / f"{n}.parquet", workers=n) for n in (1, 2)]
    assert (tmp_path / "1.parquet").read_bytes() == (tmp_path / "2.parquet").read_bytes()
    table = pq.read_table(tmp_path / "2.parquet").to_pylist()
    plain = {row["prompt_id"] for row in table if row["set"] == "plain"}
    assert accounts[0] == accounts[1] and accounts[1]["sets"]["prompts"]["rows"] == len(plain) < 220
