"""Every example in the manual is run, with tiny models in folders named as the Hub's are."""

import importlib
import inspect
import itertools
import json
import re
import shlex
import shutil
import string
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import prefdata
import prefdata.cli
import prefdata.transforms
import prefdata_train
import prefdata_train.cli
from prefdata import remedies
from prefdata.support.settings import flag, settings_of
from tests.evaluation.conftest import server  # noqa: F401
from tests.support import PYTHIA, SMOL, write_jsonl
from tests.train import tiny
from tests.train.test_recipes import steps  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
GUIDE = ROOT / "CONTRIBUTING.md"
PROGRAMS = {"prefdata": prefdata.cli, "prefdata-train": prefdata_train.cli}
EXAMPLE_SERVER = "http://127.0.0.1:8000/v1"


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


EXAMPLES = [
    pytest.param(page, number, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, (language, _) in enumerate(blocks(page))
    if language in ("sh", "python")
]


def run(line):
    program, *arguments = shlex.split(line) if isinstance(line, str) else line
    assert PROGRAMS[program].main(arguments) == 0, line


@pytest.fixture(scope="module")
def assumed(tmp_path_factory):
    """The files that the examples take for granted."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("assumed"))
        patch.setenv("PREFDATA_CACHE", str(folder.with_name("cache")))
        for name in (SMOL, "MODEL", "START"):
            tiny.save_model(folder / name)
        tiny.save_model(folder / PYTHIA, max_position_embeddings=2048)
        tiny.save_model(folder / "POLICY", seed=1)
        tiny.save_model(folder / "REWARD_MODEL", kind="reward")
        for name in ("examples", "recipes"):
            shutil.copytree(ROOT / name, folder / name)
        sample = folder / "examples/sample.jsonl"
        sample.write_text("".join(sample.read_text().splitlines(True)[::10]))
        rows = [row | {"source": "ab"[n % 2]} for n, row in enumerate(tiny.make_rows(60))]
        for name in ("pairs.jsonl", "more.jsonl", "test.jsonl"):
            write_jsonl(folder / name, rows)
        listed = [
            {
                "prompt": row["prompt"],
                "responses": [row["chosen"], row["rejected"], other["chosen"]],
            }
            for row, other in itertools.pairwise(rows[:30])
        ]
        write_jsonl(folder / "samples.jsonl", listed)
        write_jsonl(folder / "chat.jsonl", rows[:40])
        write_jsonl(folder / "code.jsonl", rows[40:])
        (data_set := folder / "HuggingFaceH4/ultrafeedback_binarized").mkdir(parents=True)
        write_jsonl(data_set / "train_prefs.jsonl", rows[:50])
        write_jsonl(data_set / "test_prefs.jsonl", rows[50:])
        run("prefdata prepare pairs.jsonl --tokenizer MODEL --rcbt --out shards")
        run("prefdata evalset all shards --out sets.parquet")
        run("prefdata evalset prompts shards --out alpaca.parquet")
        run("prefdata-train fit shards --model MODEL --objective reward --out runs/a")
        run("prefdata-train score REWARD_MODEL sets.parquet --out b.parquet")
        run("prefdata-train score runs/a/model sets.parquet --out a.parquet")
        for model, out in (("START", "start.jsonl"), ("POLICY", "tuned.jsonl")):
            run(f"prefdata-train generate {model} sets.parquet --max-new-tokens 8 --out {out}")
        run("prefdata-train score REWARD_MODEL samples.jsonl --add rm --out scored.jsonl")
        shutil.copy("start.jsonl", "before.jsonl")
        shutil.copy("tuned.jsonl", "after.jsonl")
    return folder


def make_room(name):
    """An example that writes a file does not expect to find it."""
    shutil.rmtree(name) if Path(name).is_dir() else Path(name).unlink(missing_ok=True)


def run_shell(code):
    variables = {}
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(string.Template(line).substitute(variables), comments=True)
        if not words:
            continue
        if assignment := re.fullmatch(r"([A-Z]+)=(.*)", words[0]):
            variables[assignment[1]] = assignment[2]
        elif words[0] == "pip":
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert set(re.findall(r"\[(\w+)\]", line)) <= project["optional-dependencies"].keys()
        elif words[0] == "python":  # A benchmark or a script, which takes minutes.
            path = words[2].replace(".", "/") if words[1] == "-m" else words[1].removesuffix(".py")
            (file,) = filter(Path.exists, (ROOT / f"{path}.py", ROOT / path / "__main__.py"))
            for option in re.findall(r"--[\w-]+", line):
                assert f'"{option}"' in file.read_text()
        elif words[0] in ("torchrun", "deepspeed"):  # For GPUs. Other tests use these launchers.
            prefdata_train.cli.build_parser().parse_args(words[words.index("prefdata_train") + 1 :])
        elif "check" in words or "--executor" in words:  # For a GPU or a cluster.
            PROGRAMS[words[0]].build_parser().parse_args(words[1:])
        elif any(word.startswith("recipes/") for word in words):  # At full size.
            run([*words, "--dry-run"])
        else:
            if "--out" in words:
                make_room(words[words.index("--out") + 1])
            run(words)


def run_python(code, names):
    for name in re.findall(r'(?:write\(|out=)"([^"]+)"', code):
        make_room(name)
    exec(code, names)
    if "GRPOTrainer" in code:
        assert names["trainer"].train().global_step == 1
    elif "trainer" in names:
        assert names["trainer"].train().training_loss > 0


def names_for_trl(code):
    """What a user of TRL has at hand."""
    datasets, transformers, trl = map(importlib.import_module, ("datasets", "transformers", "trl"))
    is_reward = "RewardTrainer" in code
    name = "REWARD_MODEL" if is_reward else "MODEL"
    loader = "AutoModelForSequenceClassification" if is_reward else "AutoModelForCausalLM"
    config = trl.RewardConfig if is_reward else trl.DPOConfig
    config, more = (
        (trl.GRPOConfig, {"max_completion_length": 4}) if "GRPO" in code else (config, {})
    )
    return {
        "dataset": datasets.Dataset.from_list(tiny.make_rows(8)),
        "model": getattr(transformers, loader).from_pretrained(name),
        "model_name": name,
        "args": config("trl", max_steps=1, use_cpu=True, bf16=False, report_to=[], **more),
    }


@pytest.mark.slow
@pytest.mark.parametrize(("page", "number"), EXAMPLES)
def test_an_example_runs(page, number, assumed, server, steps, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(shutil.copytree(assumed, tmp_path / "work"))
    monkeypatch.setenv("PREFDATA_CACHE", str(assumed.with_name("cache")))
    *earlier, (language, code) = blocks(page)[: number + 1]
    for kind, text in earlier:
        if kind == "toml":
            Path("recipe.toml").write_text(text)
    if language == "sh":
        if "mine.jsonl" in code:  # It reports what the example before it wrote.
            run_python(earlier[-1][1], {"my_reward": lambda chat: len(str(chat))})
        if page.stem == "checking-labels" and earlier:  # It reads what the first example wrote.
            run_shell(earlier[0][1].replace(EXAMPLE_SERVER, server.url))
        run_shell(code.replace(EXAMPLE_SERVER, server.url))
    else:
        names = names_for_trl(code) if "Trainer" in code else {}
        run_python(code, names | {"my_reward": lambda chat: len(str(chat))})


@pytest.mark.slow
def test_the_guides_layout_and_measure_work_as_written(tmp_path):
    layout, _, measure = (code for language, code in blocks(GUIDE) if language == "python")
    copy = shutil.copytree(ROOT / "prefdata", tmp_path / "prefdata")
    (copy / "layouts/revisions.py").write_text(layout)
    before, bold, after = (copy / "table/measures.py").read_text().partition('@_measure("bold')
    (copy / "table/measures.py").write_text(before + measure + bold + after)
    row = {"question": "Where?", "draft": "Somewhere.", "revised": "At https://example.org."}
    command = ["-m", "prefdata", "inspect", write_jsonl(tmp_path / "rows.jsonl", [row]), "--json"]
    figures = json.loads(subprocess.check_output([sys.executable, *command], cwd=tmp_path))
    assert figures["inputs"][0]["layout"] == "revisions"
    assert figures["measures"]["links"]["more"] == 1


@pytest.mark.parametrize("page", [*PAGES, GUIDE, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in (re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles)


@pytest.mark.parametrize("page", [*PAGES, GUIDE, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_flags_in_the_text_exist(page):
    commands = (each for cli in PROGRAMS.values() for each in cli.COMMANDS.values())
    keys = [key for command in commands for key in settings_of(command)]
    known = " ".join(["--recipe --version", *(f"{flag(k)} {flag('no_' + k)}" for k in keys), ""])
    known += "".join(
        file.read_text()
        for folder in ("benchmarks", "scripts", "examples")
        for file in (ROOT / folder).rglob("*.py")
    )
    flags = set(re.findall(r"`(--[a-z][\w-]*)", page.read_text())) - {"--help", "--help-all"}
    assert {each for each in flags if not re.search(rf"{each}(?![\w-])", known)} == set()


def test_the_manual_gives_the_advice_that_the_program_does():
    page = (ROOT / "docs/policy.md").read_text() + (ROOT / "docs/reward-model.md").read_text()
    for remedy in (remedies.POLICY, remedies.REWARD_MODEL):
        assert "\n".join(remedy.commands(["pairs.jsonl"])) in page
    for remedy in remedies.REMEDIES[1:7]:
        assert f"`{remedy.prepare}`" in page
    readme = (ROOT / "README.md").read_text()
    for command in remedies.POLICY.commands(["pairs.jsonl"], "MODEL"):
        assert command.replace("MODEL", "$MODEL") in readme
    exporting = (ROOT / "docs/other-trainers.md").read_text()
    for flags in (remedies.WITHOUT_A_STOP_TERM.prepare, *remedies.CROSS_ENTROPY_IN.values()):
        assert f"`{flags}`" in exporting


def test_the_reference_names_all_that_is_public():
    text = (ROOT / "docs/python.md").read_text()
    for program, cli in PROGRAMS.items():
        assert [name for name in cli.COMMANDS if f"`{program} {name}`" not in text] == []
    names = [*prefdata.__all__, *prefdata.transforms.__all__, *prefdata_train.__all__]
    for pipeline in (prefdata.Pairs, prefdata.TokenizedPairs, prefdata.PackedPairs):
        names += [name for name, _ in inspect.getmembers(pipeline) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"[`.]{name}`", text)] == []
