"""Install prefdata as a user would, into new environments outside the clone, and run the main job.

wheel   from a wheel of the clone's last commit
git     from that commit, with `pip install git+file://...`
lowest  with the lowest versions that pyproject.toml allows; also runs the tests that need no TRL
"""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from environment import ROOT, TORCH

MODEL = "EleutherAI/pythia-14m"
PREPARE = f"prefdata prepare sample.jsonl --tokenizer {MODEL} --chat-template plain --out shards"
FIT = f"prefdata-train fit shards --model {MODEL} --max-steps 2 --batch-size 4 --out run"
WITHOUT_TORCH = (
    "prefdata inspect sample.jsonl --html bias.html",
    f"{PREPARE} --poet --rcbt --eval-fraction 0.03",
    "prefdata verify shards",
    "prefdata evalset plain,length shards --out sets.parquet",
)
WITH_TORCH = (
    FIT,
    f"prefdata-train score run/model sets.parquet --reference {MODEL} --out scores.parquet",
    "prefdata report scores.parquet run --html report.html",
)
TEST_TOOLS = "pytest hypothesis psutil scipy statsmodels zstandard"
QUICK_TESTS = "pytest -q -m 'not slow' --ignore-glob '*test_trl.py'"


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder, self.programs = folder, folder / "env/bin"
        venv.create(folder / "env", with_pip=True)
        shutil.copy(ROOT / "examples/sample.jsonl", folder)

    def run(self, command: str, *, fails: bool = False, cwd: Path | None = None) -> str:
        """Return what the command said on standard error."""
        print(f"$ {command}", flush=True)
        program, *arguments = shlex.split(command)
        line = [self.programs / program, *arguments]
        done = subprocess.run(line, cwd=cwd or self.folder, capture_output=True, text=True)
        if bool(done.returncode) != fails:
            sys.exit(f"{done.stdout[-20_000:]}{done.stderr[-5000:]}\nExit status {done.returncode}")
        return done.stderr

    def install(self, *requirements: object) -> None:
        self.run(f"pip install --no-compile {shlex.join(map(str, requirements))}")


def check_package(source: str, environment: Environment) -> None:
    environment.install(source)
    environment.run("python -c 'import torch'", fails=True)
    for command in WITHOUT_TORCH:
        environment.run(command)
    advice = environment.run(FIT, fails=True).partition("Run: ")[2]
    if not advice:
        sys.exit("The missing extra's error gave no command.")
    environment.install(TORCH)
    environment.run(f"{advice} --no-compile")
    for command in WITH_TORCH:
        environment.run(command)


def check_wheel(environment: Environment) -> None:
    subprocess.run(["git", "clone", "--quiet", ROOT, environment.folder / "clone"], check=True)
    environment.run("pip wheel --no-deps ./clone")
    shutil.rmtree(environment.folder / "clone")
    (wheel,) = environment.folder.glob("*.whl")
    check_package(str(wheel), environment)


def check_git(environment: Environment) -> None:
    check_package(f"git+{ROOT.as_uri()}", environment)


def check_lowest(environment: Environment) -> None:
    """The library first, since the trainer lifts some of its bounds."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    others = extras.keys() - {"dev", "train"}
    environment.install("uv")
    install = f"uv pip install --python {environment.programs / 'python'}"
    lowest = f"{install} --resolution lowest-direct --editable"
    environment.run(f"{lowest} '{ROOT}[{','.join(others)}]'")
    environment.run(f"{install} {TEST_TOOLS}")
    environment.run(f"{install} --no-deps trl")  # For its chat templates alone.
    _require_lowest(environment, chain(project["dependencies"], *map(extras.get, others)))
    for command in WITHOUT_TORCH:
        environment.run(command)
    environment.run(f"{QUICK_TESTS} tests/tokens tests/transforms", cwd=ROOT)

    environment.run(f"{lowest} '{ROOT}[{','.join([*others, 'train'])}]' --upgrade")
    _require_lowest(environment, extras["train"])
    for command in WITH_TORCH:
        environment.run(command)
    environment.run(QUICK_TESTS, cwd=ROOT)


def _require_lowest(environment: Environment, requirements: Iterable[str]) -> None:
    """A bound that another package lifts is one that nothing has tested."""
    installed = {
        re.sub(r"[-_.]+", "-", folder.name.split("-")[0].lower()): folder.stem.split("-")[1]
        for folder in environment.folder.glob("env/lib/*/site-packages/*.dist-info")
    }
    for name, _, bound in (each.split(";")[0].partition(">=") for each in requirements):
        if not f"{installed[name.replace('.', '-')]}.".startswith(f"{bound}."):
            sys.exit(f"{name} is not installed at its bound, {bound}.")


if __name__ == "__main__":
    checks = {"wheel": check_wheel, "git": check_git, "lowest": check_lowest}
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("checks", nargs="+", choices=checks)
    for name in parser.parse_args().checks:
        with tempfile.TemporaryDirectory() as temporary:
            checks[name](Environment(Path(temporary)))
        print(f"{name}: passed")
