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
from pathlib import Path
from typing import Any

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
TEST_TOOLS = "pytest hypothesis psutil scipy statsmodels"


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
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = ",".join(project["optional-dependencies"].keys() - {"dev"})
    environment.install("uv")
    install = f"uv pip install --python {environment.programs / 'python'}"
    package = shlex.quote(f"{ROOT}[{extras}]")
    environment.run(f"{install} --resolution lowest-direct --editable {package}")
    environment.run(f"{install} {TEST_TOOLS}")
    environment.run(f"{install} --no-deps trl")  # For its chat templates alone.
    _require_lowest(environment, project)
    for command in (*WITHOUT_TORCH, *WITH_TORCH):
        environment.run(command)
    environment.run("pytest -q -m 'not slow' --ignore-glob '*test_trl.py'", cwd=ROOT)


def _require_lowest(environment: Environment, project: dict[str, Any]) -> None:
    """A bound that another package lifts is one that nothing has tested."""
    installed = {
        re.sub(r"[-_.]+", "-", folder.name.split("-")[0].lower()): folder.stem.split("-")[1]
        for folder in environment.folder.glob("env/lib/*/site-packages/*.dist-info")
    }
    for own in (project["dependencies"], *project["optional-dependencies"].values()):
        for name, _, bound in (requirement.partition(">=") for requirement in own):
            is_ours = own is not project["optional-dependencies"]["dev"]
            if is_ours and not f"{installed[name]}.".startswith(f"{bound}."):
                sys.exit(f"{name} {installed[name]} was installed, and its bound is {bound}.")


if __name__ == "__main__":
    checks = {"wheel": check_wheel, "git": check_git, "lowest": check_lowest}
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("checks", nargs="+", choices=checks)
    for name in parser.parse_args().checks:
        with tempfile.TemporaryDirectory() as temporary:
            checks[name](Environment(Path(temporary)))
        print(f"{name}: passed")
