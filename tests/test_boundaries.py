"""What each part may import, shown by running it with the rest made unimportable."""

import ast
import dataclasses
import graphlib
import inspect
import subprocess
import sys
import typing
from collections import Counter
from pathlib import Path

import pytest

import prefdata
import prefdata.cli
import prefdata_train
import prefdata_train.cli
from prefdata.layouts.options import ReadOptions
from prefdata.sources.selection import Selection
from prefdata.support.settings import settings_of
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


@pytest.mark.parametrize(
    ("package", "command"), [("prefdata", "prepare"), ("prefdata_train", "fit")]
)
def test_help_loads_no_heavy_library(package, command):
    code = f"from {package}.cli import main; main(['{command}', '--help'])"
    missing = {*TRAINING, *TABLES, "numpy", "pyarrow", "rich"} - {package}
    assert "--out" in run_without(missing, code)


def test_reading_shards_needs_only_pyarrow_and_numpy():
    folder = str(VERSION_1 / "shards")
    code = f"import prefdata; print(next(prefdata.open_shards({folder!r}).pairs()).schema)"
    assert "chosen_prompt_ids" in run_without([*TRAINING, *TABLES, "msgspec", "rich"], code)


def imports_by_module():
    """Every import of ours, be it at the top, inside a function or for type checkers alone."""
    root = Path(prefdata.__file__).parents[1]
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for package in ("prefdata", "prefdata_train")
        for path in (root / package).rglob("*.py")
    }
    found = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                inside = (f"{node.module}.{alias.name}" for alias in node.names)
                found[name] |= {each if each in files else node.module for each in inside}
    return {name: imported & files.keys() for name, imported in found.items()}


@pytest.mark.slow
def test_no_import_is_in_a_cycle():
    graphlib.TopologicalSorter(imports_by_module()).prepare()  # A cycle raises.


@pytest.mark.slow
def test_the_librarys_parts_import_one_way():
    needs = {}
    for module, imported in imports_by_module().items():
        if module.startswith("prefdata."):
            assert all(name.startswith("prefdata.") for name in imported), module
            part, parts = module.split(".")[1], {name.split(".")[1] for name in imported}
            needs[part] = needs.get(part, set()) | parts - {part}
    graphlib.TopologicalSorter(needs).prepare()
    assert needs["support"] == {"errors"} and needs["io"] == {"errors", "support"}
    assert needs["formats"] == {"errors", "io", "support"}


@pytest.mark.slow
def test_the_trainer_has_a_narrow_door_to_the_library():
    for module, imported in imports_by_module().items():
        if module.startswith("prefdata_train"):
            door = {"formats", "tokens", "support", "errors", "reasons", "stop_term", "recipes"}
            if module.startswith("prefdata_train.inference."):  # It reads and scores users' pairs.
                door |= {"evalsets", "sources", "commands", "scorers", "table"}
            used = {name.split(".")[1] for name in imported if name.startswith("prefdata.")}
            assert used <= door, module


@pytest.mark.slow
def test_no_module_would_replace_a_public_function():
    for package in (prefdata, prefdata_train):
        assert not {f"{package.__name__}.{n}" for n in package.__all__} & set(imports_by_module())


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


def test_two_settings_share_a_key_only_on_purpose():
    """They would get one flag and one value."""

    def keys(settings, prefix=""):
        hints = typing.get_type_hints(settings)
        for field in dataclasses.fields(settings):
            if "flag" in field.metadata:
                yield field.metadata["flag"].key or prefix + field.name
            elif field.metadata:
                inner = (*typing.get_args(hints[field.name]), hints[field.name])[0]
                yield from keys(inner, field.metadata["prefix"])

    for settings in (*prefdata.cli.COMMANDS.values(), *prefdata_train.cli.COMMANDS.values()):
        repeated = {key for key, count in Counter(keys(settings)).items() if count > 1}
        assert repeated <= {
            "seed",
            "wording",
            "word_counter",
            "eval_fraction",
            "balance",
            "split",
        }, settings


def test_read_takes_every_reading_option():
    options = settings_of(ReadOptions).keys() | settings_of(Selection).keys()
    assert options <= inspect.signature(prefdata.read).parameters.keys()
