"""Check prefdata beside other trainers, each in a new environment outside the clone.

resolve  each trainer's requirements can be met together with ours
NAME     that trainer is installed, less what needs a GPU, and its own loader reads our files
"""

import argparse
import re
import tempfile
from email import message_from_bytes
from pathlib import Path

from check_install import Environment
from environment import ROOT, TORCH

RELEASES = {
    "llamafactory": "0.9.5",
    "ms-swift": "4.6.0",
    "openrlhf": "0.11.2",
    "axolotl": "0.21.0",
    "verl": "0.9.1",
    "unsloth": "2026.10.9",
}
LOADED = ("llamafactory", "ms-swift", "openrlhf", "axolotl")
# No loader uses these. Most need CUDA.
LEFT_OUT = re.compile(
    r"torch(vision|audio|ao)?\b|flash|fla-|bitsandbytes|triton|xformers|liger|deepspeed|ray\b"
    r"|lm_eval|openenv|trackio"
)


def check_resolving(environment: Environment) -> None:
    environment.install("uv")
    # Its requirements are known only once it is compiled.
    (environment.folder / "overrides").write_text("flash-attn; sys_platform == 'none'")
    for name, release in RELEASES.items():
        (environment.folder / name).write_text(f"{name}=={release}\n{ROOT}")
        environment.run(f"uv pip compile {name} --python-version 3.12 --override overrides")


def check_loader(name: str, environment: Environment) -> None:
    environment.install(TORCH)
    environment.install("--no-deps", "--ignore-requires-python", f"{name}=={RELEASES[name]}")
    pattern = f"env/lib/*/site-packages/{name.replace('-', '_')}-*/METADATA"
    metadata = message_from_bytes(next(environment.folder.glob(pattern)).read_bytes())
    needed = (each for each in metadata.get_all("Requires-Dist", []) if "extra ==" not in each)
    environment.install("--editable", ROOT, *(x for x in needed if not LEFT_OUT.match(x)))
    environment.run(f"python -m tests.exports.loaders {name} {environment.folder}", cwd=ROOT)


if __name__ == "__main__":
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("checks", nargs="+", choices=("resolve", *LOADED))
    for check in parser.parse_args().checks:
        with tempfile.TemporaryDirectory() as temporary:
            new = Environment(Path(temporary))
            check_resolving(new) if check == "resolve" else check_loader(check, new)
        print(f"{check}: passed")
