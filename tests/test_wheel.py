"""The wheel, installed outside the clone. It borrows this environment's other packages."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support import random_pairs, write_jsonl

ROOT = Path(__file__).parents[1]
PACKAGES = ("prefdata", "prefdata_train")


@pytest.mark.slow
def test_the_wheel_is_whole_and_runs(toy_tokenizer, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    source = tmp_path / "source"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    files = {str(file.relative_to(source)) for file in source.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = (sys.executable, "-m", "pip")
    built = run(*pip, "wheel", "--no-deps", source)
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("*.whl")
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert shipped == files >= {f"{name}/py.typed" for name in PACKAGES}

    venv.create(tmp_path / "env")
    programs = tmp_path / "env/bin"
    installed = run(*pip, "--python", programs / "python", "install", "--no-deps", wheel)
    assert installed.returncode == 0, installed.stderr
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("torch", "prefdata", "__editable__")):
            (packages / entry.name).symlink_to(entry)

    write_jsonl(tmp_path / "pairs.jsonl", random_pairs(20))
    for arguments in (
        ("inspect", "pairs.jsonl", "--html", "bias.html"),
        ("prepare", "pairs.jsonl", "--tokenizer", toy_tokenizer, "--rcbt", "--out", "shards"),
    ):
        done = run(programs / "prefdata", *arguments)
        assert done.returncode == 0, done.stderr
    refused = run(programs / "prefdata-train", "fit", "shards", "--model", "m", "--out", "run")
    assert refused.returncode == 1
    assert f'{programs / "python"} -m pip install "prefdata[train]"' in refused.stderr
