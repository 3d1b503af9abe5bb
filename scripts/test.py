"""Install what the tests need, and run them. Other arguments go to pytest."""

import argparse
import os
import shutil

from environment import PYTHON, ROOT, VENV, install, run


def install_s3_server() -> None:
    """SeaweedFS is no Python package. Without it, the cluster test skips and says so."""
    tools = VENV / "tools"
    if not (shutil.which("weed") or (tools / "bin/weed").exists()) and shutil.which("micromamba"):
        run(
            "micromamba",
            "create",
            "--yes",
            "--quiet",
            "-p",
            tools,
            "-c",
            "conda-forge",
            "seaweedfs",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--quick", action="store_true", help="only the library's quick tests")
    parser.add_argument("--gpu", action="store_true", help="run only the tests that need a GPU")
    parser.add_argument("--lint", action="store_true", help="run ruff and mypy, and no test")
    arguments, rest = parser.parse_known_args()
    install("dev")
    if arguments.lint:
        for check in ("ruff check .", "ruff format --check .", "mypy"):
            run(PYTHON, "-m", *check.split(), cwd=ROOT)
        raise SystemExit
    if not (arguments.quick or arguments.gpu):
        install_s3_server()
    os.environ.update(OMP_NUM_THREADS="1", POLARS_MAX_THREADS="1", RAYON_NUM_THREADS="1")
    subset = ["-m", "not slow", "--ignore", "tests/train"] if arguments.quick else []
    if arguments.gpu:
        os.environ["PREFDATA_TESTS_GPU"], subset = "1", ["tests/train/test_cuda.py"]
    parallel = ["-n", min(os.cpu_count() or 1, 4), "--dist", "loadfile", "--no-loadscope-reorder"]
    run(PYTHON, "-m", "pytest", "-q", *parallel, *subset, *rest, cwd=ROOT)
