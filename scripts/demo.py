"""Install prefdata, and run examples/compare.py: from a file of pairs to trained reward models."""

import sys

from environment import PYTHON, ROOT, install, run

if __name__ == "__main__":
    install("train")
    run(PYTHON, ROOT / "examples" / "compare.py", *sys.argv[1:])
