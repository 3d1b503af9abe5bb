"""No command replaces what it reads or what it did not write, and none trains on our outputs."""

import gzip
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prefdata
import prefdata_train.cli
from prefdata import PrefdataError
from prefdata.cli import main
from prefdata.support.storage import Location
from tests.engine.namespaces import unshare_command
from tests.evaluation import made
from tests.support import folder_hashes, pair, random_pairs, shard_pairs, texts, write_jsonl

PREFDATA = [sys.executable, "-m", "prefdata"]
SERVER = "--base-url http://127.0.0.1:9/v1 --model any"
ROWS = random_pairs(40)


@pytest.fixture(scope="module")
def originals(tmp_path_factory, toy_tokenizer):
    folder = tmp_path_factory.mktemp("originals")
    (folder / "data").mkdir()
    write_jsonl(folder / "data/mine.jsonl", ROWS)
    write_jsonl(folder / "other.jsonl", random_pairs(5, seed=1))
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "mine.parquet")
    shutil.copytree(toy_tokenizer, folder / "model")
    (folder / "chat.jinja").write_text("{% for m in messages %}{{ m.content }} {% endfor %}")
    held_out = prefdata.read(random_pairs(30, seed=2))
    prefdata.evalset("all", held_out).write(folder / "sets.parquet")
    held_out.split(0.3)[0].tokenize(toy_tokenizer).pack().write(folder / "shards")
    scores = made.scored(made.rows_of(folder / "sets.parquet"), made.longer)
    made.write_lines(folder / "scores.jsonl", scores)
    for name in ("replies", "baseline"):
        made.write_lines(folder / f"{name}.jsonl", [{"prompt": "Why?", "output": name}])
    (folder / "run").mkdir()
    made.write_lines(folder / "run/metrics.jsonl", [{"step": 1, "loss": 0.7}])
    (folder / "run/run.json").write_text("{}")
    return folder


@pytest.fixture
def here(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    (tmp_path / "link.jsonl").symlink_to("data/mine.jsonl")
    (tmp_path / "snapshot").mkdir()  # As the Hub's cache has them.
    (tmp_path / "snapshot/train.jsonl").symlink_to("../other.jsonl")
    (tmp_path / "snapshot/more").symlink_to("../data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "line",
    [
        "inspect data/mine.jsonl --html data/mine.jsonl",
        "inspect data --html data/../data/mine.jsonl",
        "inspect 'data/*.jsonl' --html link.jsonl",
        "inspect snapshot --html snapshot/train.jsonl",
        "inspect snapshot --html other.jsonl",
        "inspect snapshot --html data/mine.jsonl",
        "inspect data:split=train --html data/mine.jsonl",
        "inspect data --eval-set other.jsonl --html other.jsonl",
        "inspect data --tokenizer model --html model/tokenizer.json",
        "inspect data --tokenizer model --chat-template chat.jinja --html chat.jinja",
        "evalset plain mine.parquet --out mine.parquet",
        "evalset plain . --out mine.parquet",
        "evalset length sets.parquet --out sets.parquet",
        "report sets.parquet name=scores.jsonl --html scores.jsonl",
        "report sets.parquet scores.jsonl --html sets.parquet",
        "report run --html run/metrics.jsonl",
        f"judge replies.jsonl --baseline baseline.jsonl {SERVER} --out replies.jsonl",
        f"judge replies.jsonl --baseline baseline.jsonl {SERVER} --out baseline.jsonl",
        "prepare data --tokenizer model --exclude-prompts shards --out shards",
        "score model sets.parquet --out sets.parquet",
        "score model replies.jsonl --out replies.jsonl",
        "score other/model sets.parquet --reference model --out model/tokenizer.json",
        "generate model sets.parquet --out sets.parquet",
        "generate model sets.parquet --out model/tokenizer_config.json",
    ],
)
def test_no_output_replaces_an_input(here, capsys, line):
    before, arguments = folder_hashes(here), [*shlex.split(line), "--overwrite"]
    program = prefdata_train.cli.main if arguments[0] in ("score", "generate") else main
    assert program(arguments) == 1
    said = capsys.readouterr().err
    assert any(words in said for words in ("also an input", "reads", "part of the output")), said
    assert folder_hashes(here) == before


def test_an_export_replaces_neither_linked_shards_nor_their_data(here):
    prefdata.read("data").tokenize("model").pack().write("own")
    shutil.move("own/train", "elsewhere")
    Path("own/train").symlink_to("../elsewhere")
    before = folder_hashes(here)
    for format, out in (("parquet", next(Path("own/train").iterdir())), ("jsonl", "link.jsonl")):
        with pytest.raises(PrefdataError, match="Choose another"):
            prefdata.export("own", format=format, out=out, overwrite=True)
    assert folder_hashes(here) == before


@pytest.mark.parametrize("name", ["data", "data/**", "data/**/*"])
def test_a_job_that_works_inside_its_data_folder_resumes(here, name):
    def stop(phase, done, total):
        if phase == "Processing":
            raise KeyboardInterrupt

    packed = prefdata.read(name).tokenize("model").pack()
    with pytest.raises(KeyboardInterrupt):
        packed.write("data/shards", scratch="data/tmp", progress=stop)
    assert list(Path("data/tmp").rglob("*.arrow"))
    shards = packed.write("data/shards", scratch="data/tmp")
    assert shards.manifest["counts"][0]["in"] == len(ROWS)


def test_a_set_that_is_tokenized_in_disguise_is_named(here, warned):
    Path("data/more.parquet.gz").write_bytes(gzip.compress(Path("sets.parquet").read_bytes()))
    prefdata.read("data").tokenize("model").collect()
    assert any("are rows of an evaluation set" in text for text in warned)


def test_a_set_that_is_read_through_its_folder_is_not_replaced(here):
    Path("only").mkdir()
    shutil.move("sets.parquet", "only")
    with pytest.raises(PrefdataError, match="also an input"):
        prefdata.evalset("plain", "only").write("only/sets.parquet", overwrite=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", ["inspect data --html data/page.html", "evalset all data --out data/sets.parquet"]
)
def test_an_output_in_the_data_folder_can_be_made_again(here, line):
    assert main(shlex.split(line)) == 0
    first = Path(line.split()[-1]).read_bytes()
    assert main([*shlex.split(line), "--overwrite"]) == 0
    assert Path(line.split()[-1]).read_bytes() == first


@pytest.fixture
def littered(here):
    """The data folder, with one output of each kind in it."""
    for name in ("sets.parquet", "shards", "run"):
        shutil.move(name, "data")
    for format, name in {
        "trl-dpo": "test.parquet",
        "trl-reward": "ids.parquet",
        "jsonl": "flat.jsonl",
        "llamafactory-dpo": "factory",
    }.items():
        prefdata.export("data/shards", format=format, out=f"data/{name}", split="eval")
    figures = prefdata.report("data/sets.parquet", "scores.jsonl")
    Path("data/report.json").write_text(json.dumps(figures, indent=1))
    return here


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["data", "data/*.*", "data/**", "data/**/*.parquet data/mine.jsonl"]
)
def test_our_outputs_are_not_trained_on(littered, capsys, name):
    status = main(["prepare", *name.split(), "--tokenizer", "model", "--out", "out"])
    said = capsys.readouterr().err
    if " " in name:
        assert status == 1 and "must not be trained on" in said
    else:
        assert status == 0 and "that prefdata wrote" in said
        assert prefdata.open_shards("out").manifest["counts"][0]["in"] == len(ROWS)


@pytest.mark.parametrize("names", [["sets.parquet"], ["data", "sets.parquet"], ["data", "shards"]])
def test_an_output_that_is_named_as_training_data_is_refused(here, names):
    with pytest.raises(PrefdataError, match="must not be trained on"):
        prefdata.read(*names).tokenize("model").pack().write("out")


def test_a_folder_of_sets_still_excludes_their_prompts(here):
    Path("tests").mkdir()
    for name in ("sets.parquet", "other.jsonl"):
        shutil.move(name, "tests")
    rows = [*ROWS, *random_pairs(30, seed=2), *random_pairs(5, seed=1)]
    assert texts(prefdata.read(rows).exclude_prompts("tests")) == texts(prefdata.read(ROWS))


@pytest.mark.parametrize("name", ["dataset_info.json", "state.json", "train/dataset_info.json"])
@pytest.mark.parametrize("beside_an_export", [False, True])
def test_an_export_leaves_the_users_list_of_data_sets(here, name, beside_an_export):
    if beside_an_export:
        prefdata.export("shards", format="llamafactory-dpo", out="factory")
    theirs = Path("factory", name)
    theirs.parent.mkdir(parents=True, exist_ok=True)
    theirs.write_text('{"mine": {"file_name": "mine.json"}}')
    before = folder_hashes("factory")
    with pytest.raises(
        PrefdataError, match=f"such as {name}.*`tokenized_path: .*factory/prefdata`"
    ):
        prefdata.export("shards", format="llamafactory-dpo", out="factory", overwrite=True)
    assert folder_hashes("factory") == before


def killed_at(write, number, arguments):
    """Run the command until its `write`th file is whole, but not yet in its place."""
    program = f"""
import itertools, os, pathlib, sys
from prefdata.cli import main
writes, replace = itertools.count(1), pathlib.Path.replace
def deadly(path, target):
    if next(writes) == {write}:
        os.kill(os.getpid(), {int(number)})
    return replace(path, target)
pathlib.Path.replace = deadly
sys.exit(main({arguments!r}))
"""
    return subprocess.run([sys.executable, "-c", program], capture_output=True).returncode


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "out", "write"),
    [("jsonl", "flat.jsonl", 1), *(("llamafactory-dpo", "factory", n) for n in (1, 2, 4, 7))],
)
def test_a_killed_export_runs_again_and_leaves_nothing_behind(here, format, out, write):
    arguments = ["export", "shards", "--format", format, "--out"]
    assert main([*arguments, f"calm/{out}"]) == 0
    assert killed_at(write, signal.SIGKILL, [*arguments, f"killed/{out}"]) == -signal.SIGKILL
    assert any(name.endswith(".partial") for name in folder_hashes("killed"))
    assert main([*arguments, f"killed/{out}"]) == 0
    assert folder_hashes("killed") == folder_hashes("calm")


def test_a_killed_overwrite_never_opens_as_a_mix_of_two_exports(here):
    arguments = ["export", "shards", "--out", "factory", "--overwrite", "--format"]
    assert main([*arguments, "llamafactory-dpo"]) == 0
    assert killed_at(2, signal.SIGKILL, [*arguments, "llamafactory-reward"])
    with pytest.raises(FileNotFoundError):
        datasets.load_from_disk("factory")


def test_sigterm_leaves_no_partial_file(here):
    assert killed_at(1, signal.SIGTERM, ["export", "shards", "--format=jsonl", "--out=a/b"]) == 143
    assert not folder_hashes("a")


def test_a_file_that_another_process_is_writing_is_left_alone(tmp_path):
    target = Location.of(tmp_path / "file")
    with target.create() as file:
        file.write(b"whole")
        target.discard_partials()
    assert target.read_bytes() == b"whole"


@pytest.mark.slow
def test_a_full_or_read_only_disk_is_explained(here):
    commands = [
        "export shards --format jsonl --out DISK/flat.jsonl",
        "export shards --format llamafactory-dpo --out DISK/factory",
        "evalset all data --out DISK/sets.parquet",
        "inspect data --html DISK/page.html",
        "inspect data --scratch DISK",
        "report sets.parquet scores.jsonl --html DISK/page.html",
        "prepare data --tokenizer model --out DISK/shards",
    ]
    script = (
        "mkdir full fixed; mount -t tmpfs -o size=4k none full; mount -t tmpfs -o ro none fixed"
    )
    for disk in ("full", "fixed"):
        for line in commands:
            script += f"; {shlex.join(PREFDATA)} {line.replace('DISK', disk)} 2>> {disk}.log"
    script += "; find full -type f > left"
    subprocess.run([*unshare_command("--mount"), "sh", "-c", script], check=True, timeout=300)
    for disk, cause in (("full", "the disk is full"), ("fixed", "the disk is read-only")):
        said = Path(f"{disk}.log").read_text()
        errors = [line for line in said.splitlines() if line.startswith("error: ")]
        assert len(errors) == len(commands) and "Errno" not in said and "Traceback" not in said
        assert all(cause in line and f"/{disk}" in line for line in errors), said
    assert not Path("left").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_the_limit_on_columns_counts_the_files_own(tmp_path, toy_tokenizer, suffix):
    def saved(columns):
        rows = [pair(**{f"c{n}": n for n in range(columns - 3)})]
        path = tmp_path / f"{columns}.{suffix}"
        write_jsonl(path, rows) if suffix == "jsonl" else pq.write_table(
            pa.Table.from_pylist(rows), path
        )
        return prefdata.read(path)

    assert saved(1000).collect()["c996"].to_pylist() == [996]
    assert shard_pairs(saved(1000).rcbt().tokenize(toy_tokenizer).pack().write(tmp_path / "out"))
    with pytest.raises(PrefdataError, match=f"1001.{suffix} has over 1000 columns"):
        saved(1001).collect()


@pytest.mark.slow
def test_the_address_of_rays_dashboard_is_explained(here):
    run = subprocess.run(
        [*PREFDATA, "prepare", "data", "--tokenizer", "model", "--executor=ray", "--out=out"],
        env=os.environ | {"RAY_ADDRESS": "http://127.0.0.1:9"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 1 and "HOST:PORT" in run.stderr and "Traceback" not in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("gap", ["\n", "\t", "\u2028"])
def test_a_models_name_stays_on_its_line(here, capsys, gap):
    printed = []
    for name in (f"one{gap}two", f"one{gap.encode('unicode_escape').decode()}two"):
        assert main(["report", "sets.parquet", f"{name}=scores.jsonl", f"{name}=run"]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
