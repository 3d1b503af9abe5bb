"""What each part may import, shown by running it with the rest made unimportable."""

import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import prefdata
from tests.shards.test_verify import VERSION_1
from tests.support import random_pairs, write_jsonl

TRAINING = ["torch", "deepspeed", "prefdata_train", "datasets", "pandas", "ray", "openai"]
TABLES = ["polars", "transformers", "tokenizers", "fastokens", "jinja2", "orjson", "xxhash", "loky"]


def run_without(modules, code):
    block = f"""
import sys
class Missing:
    def find_spec(self, name, *_):
        if name in {modules!r}:
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, Missing())
"""
    run = subprocess.run([sys.executable, "-c", block + code], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_help_loads_no_heavy_library():
    code = "from prefdata.cli import main; main(['--help'])"
    assert "prepare" in run_without([*TRAINING, *TABLES, "numpy", "pyarrow"], code)


def test_reading_shards_needs_only_pyarrow_and_numpy():
    folder = str(VERSION_1 / "shards")
    code = f"import prefdata; print(next(prefdata.open_shards({folder!r}).pairs()).schema)"
    assert "chosen_prompt_ids" in run_without([*TRAINING, *TABLES, "msgspec", "rich"], code)


def test_the_trainer_imports_only_the_readers_and_plumbing():
    allowed = ("errors", "settings", "terminal", "storage", "spans", "shards", "evalsets.format")
    allowed += ("evalsets.results", "tokens.template_file")
    for path in Path(prefdata.__file__).parents[1].glob("prefdata_train/**/*.py"):
        for module in re.findall(r"(?:from|import) prefdata\.([\w.]+)", path.read_text()):
            is_settings = path.parent.name == "recipes" and module.startswith(
                ("commands", "llm.server")
            )
            assert module.startswith(allowed) or is_settings, f"{path} imports prefdata.{module}"


def test_imports_run_one_way():
    root, needs = Path(prefdata.__file__).parent, {}
    for path in root.rglob("*.py"):
        part = path.relative_to(root).parts[0].removesuffix(".py")
        imported = set(re.findall(r"(?:from|import) prefdata\.(\w+)", path.read_text()))
        needs[part] = needs.get(part, set()) | imported - {part}
        assert not re.search(r"(?:from|import) prefdata_train", path.read_text()), path
    order = list(graphlib.TopologicalSorter(needs).static_order())  # A cycle raises.
    assert order.index("shards") < order.index("engine") < order.index("commands")


@pytest.mark.slow
def test_preparing_needs_no_torch(toy_tokenizer, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", random_pairs(9))
    arguments = [
        "prepare",
        str(data),
        "--tokenizer",
        toy_tokenizer,
        "--rcbt",
        "--out",
        str(tmp_path / "out"),
    ]
    assert "Wrote" in run_without(TRAINING, f"from prefdata.cli import main; main({arguments!r})")
