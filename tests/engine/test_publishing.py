import json
import shutil
import time

import pytest

import prefdata
from prefdata import PrefdataError
from prefdata.cli import main
from prefdata.engine import lease
from tests.support import CHATML, folder_hashes, random_pairs, save_toy_tokenizer, write_jsonl


def stop_late(phase, done, total):
    if phase == "Processing" and done == 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    "workers", [1, pytest.param(2, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow)]
)
def test_the_api_gives_the_commands_bytes_with_any_workers(job, tmp_path, workers):
    job.pipeline().write(tmp_path / "out", workers=workers, scratch=tmp_path / "scratch")
    assert folder_hashes(tmp_path / "out") == job.expected
    assert not folder_hashes(tmp_path / "scratch")


@pytest.mark.slow
@pytest.mark.parametrize("change", ["input", "recipe", "tokenizer", "template"])
def test_old_and_new_work_never_mix(job, tmp_path, change):
    data, template = shutil.copy(job.data, tmp_path), tmp_path / "chat.jinja"
    tokenizer, seed = shutil.copytree(job.tokenizer, tmp_path / "tokenizer"), 0
    template.write_text(CHATML)

    def write(name, **options):
        pairs = prefdata.read(data).rcbt(seed=seed).tokenize(tokenizer, chat_template=template)
        pairs.pack().write(tmp_path / name, **options)
        return folder_hashes(tmp_path / name)

    before = write("finished")
    with pytest.raises(KeyboardInterrupt):
        write("resumed", progress=stop_late)
    if change == "input":  # With the same size and time.
        (tmp_path / "pairs.jsonl").write_text(job.data.read_text().replace("fox", "owl"))
        shutil.copystat(job.data, data)
    elif change == "recipe":
        seed = 1
    elif change == "tokenizer":
        save_toy_tokenizer(tokenizer, "{{ bos_token }}" + CHATML, bos="<s>", limited=True)
    else:
        template.write_text("Chat\n" + CHATML)

    after = write("fresh")
    assert not {p for p in after if p.startswith("train/")} & before.keys()
    assert write("resumed") == after
    with pytest.raises(PrefdataError, match="overwrite=True"):
        write("finished")
    assert folder_hashes(tmp_path / "finished") == before
    assert write("finished", overwrite=True) == after


def test_an_input_that_changes_during_the_job_stops_it(job, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", random_pairs(5))
    packed = prefdata.read(data).tokenize(job.tokenizer).pack()
    with pytest.raises(PrefdataError, match="changed while"):
        packed.write(tmp_path / "out", progress=lambda *_: write_jsonl(data, random_pairs(6)))


@pytest.mark.slow
def test_overwriting_touches_only_what_prefdata_wrote(job, tmp_path):
    job.pipeline().write(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "train/mine.parquet").write_text("mine")
    other = job.arguments("--out", tmp_path, "--overwrite", "--workers", 1)
    assert main([*other, "--seed", "1"]) == 1  # A reader would take that file for a shard.
    (tmp_path / "train/mine.parquet").rename(tmp_path / "mine.parquet")

    before = folder_hashes(tmp_path)
    assert main([*other, "--max-length", "2"]) == 1
    assert folder_hashes(tmp_path) == before
    assert main([*other, "--seed", "1", "--eval-fraction", "0"]) == 0
    assert (tmp_path / "notes.txt").read_text() == (tmp_path / "mine.parquet").read_text() == "mine"
    assert not (tmp_path / "eval").exists() and prefdata.verify(tmp_path) == []


def test_another_tools_manifest_is_left_alone(job, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(PrefdataError, match="not written by prefdata"):
        job.pipeline().write(tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.json"]


def test_overwriting_repairs_a_damaged_output(job, tmp_path):
    job.pipeline().write(tmp_path)
    next((tmp_path / "train").iterdir()).write_text("damaged")
    job.pipeline().write(tmp_path, overwrite=True)
    assert folder_hashes(tmp_path) == job.expected


@pytest.mark.slow
def test_two_jobs_cannot_write_one_folder(job, tmp_path, capsys):
    statuses = []

    def start_another(phase, done, total):
        if phase == "Processing" and done == 1:
            statuses.append(main(job.arguments("--out", tmp_path, "--seed", 1, "--overwrite")))

    job.pipeline().write(tmp_path, progress=start_another)
    assert statuses == [1] and "Another job" in capsys.readouterr().err
    assert folder_hashes(tmp_path) == job.expected


def test_a_silent_lease_from_another_machine_expires(job, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.3)
    (tmp_path / "_prefdata_work/leases").mkdir(parents=True)
    holder = {"machine": "elsewhere", "pid": 1, "beat": time.time()}
    (tmp_path / "_prefdata_work/leases/other.json").write_text(json.dumps(holder))
    job.pipeline().write(tmp_path)
    assert folder_hashes(tmp_path) == job.expected


def test_a_job_that_lost_its_lease_does_not_commit(job, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 3600)

    def take_over(*_):
        shutil.rmtree(tmp_path / "_prefdata_work/leases", ignore_errors=True)

    with pytest.raises(PrefdataError, match="took over"):
        job.pipeline().write(tmp_path, progress=take_over)
    assert not (tmp_path / "manifest.json").exists()


def interrupted(job, out):
    def stop(phase, done, total):
        if (phase, done) == ("Processing", 1):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        job.pipeline().write(out, progress=stop)


def test_an_empty_receipt_counts_for_nothing(job, tmp_path):
    interrupted(job, tmp_path)
    next(tmp_path.glob("**/receipts/process-1/0.json")).write_text("")
    job.pipeline().write(tmp_path)
    assert folder_hashes(tmp_path) == job.expected


def test_a_job_whose_temporary_files_are_gone_starts_over(job, tmp_path):
    interrupted(job, tmp_path)
    next(tmp_path.glob("**/buckets-0/*/*.arrow")).unlink()
    with pytest.raises(PrefdataError, match="starts over"):
        job.pipeline().write(tmp_path)
    job.pipeline().write(tmp_path)
    assert folder_hashes(tmp_path) == job.expected


def test_a_worker_with_other_versions_is_refused(job, tmp_path, monkeypatch):
    def upgrade_the_worker(*_):
        monkeypatch.setattr("prefdata.engine.job._installed_versions", lambda: {"pyarrow": "0.1"})

    with pytest.raises(PrefdataError, match=r"has pyarrow 0\.1, and the job has"):
        job.pipeline().write(tmp_path, progress=upgrade_the_worker)
