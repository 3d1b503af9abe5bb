"""Other trainers' own loaders, on our files. `scripts/check_trainers.py` runs this beside each.

A loader gets the lines of configuration that we print. It returns each pair as two texts.
"""

import json
import os
import shlex
import subprocess
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import SimpleNamespace

import transformers
import yaml

import prefdata
from prefdata.cli import main
from prefdata.exports.text_formats import FORMATS
from tests.exports.chats import REFUSED, SHAPES, pair, say

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content or '' }}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUIET = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "GRADIO_ANALYTICS_ENABLED": "False"}
# `datasets` takes its types from the first 10 MB, so the unusual rows come after as much.
FILLER = [pair([say("user", f"Count {n}.")], say("assistant", "=" * 4000)) for n in range(2800)]


def save_model(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes, **heads)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def of_llamafactory(settings):
    # It imports this for audio, and that needs CUDA.
    sys.modules.setdefault("torchaudio", module_from_spec(ModuleSpec("torchaudio", None)))
    from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
    from llamafactory.hparams import get_train_args
    from llamafactory.model import load_tokenizer

    os.environ["ALLOW_EXTRA_ARGS"] = "0"
    settings |= {"model_name_or_path": "model", "output_dir": "run", "template": "qwen3"}
    settings |= {"use_cpu": True, "do_train": True, "report_to": "none", "max_steps": 1}
    model, data, training, *_ = get_train_args(settings)
    parts = load_tokenizer(model)
    template = get_template_and_fix_tokenizer(parts["tokenizer"], data)
    return get_dataset(template, model, data, training, "rm", **parts), settings


def llamafactory(lines, tokenizer):
    Path(lines[0].removeprefix("# ")).write_text(lines[1])
    sets, _ = of_llamafactory(yaml.safe_load("\n".join(lines[2:])))
    for row in sets["train_dataset"]:
        yield [tokenizer.decode(row[f"{side}_input_ids"]) for side in ("chosen", "rejected")]


def check_tokenized_llamafactory():
    """It trains on our ids as they are."""
    rows = [pair([say("user", f"Count {n}.")], say("assistant", "One, two.")) for n in range(40)]
    Path("few.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--tokenizer model --poet --eval-fraction 0.2 --out shards --overwrite"
    assert main(["prepare", "few.jsonl", *flags.split()]) == 0
    for kind, stage in {"dpo": "dpo", "reward": "rm"}.items():
        counts = prefdata.export("shards", format=f"llamafactory-{kind}", out=kind)
        unused = {"dataset": "unused", "eval_dataset": "unused", "eval_strategy": "epoch"}
        sets, settings = of_llamafactory({"stage": stage, "tokenized_path": kind} | unused)
        assert len(sets["train_dataset"]) == counts["pairs"]
        assert len(sets["eval_dataset"]) == counts["validation_pairs"]
        from llamafactory.train.tuner import run_exp

        run_exp(settings | {"finetuning_type": "full", "overwrite_output_dir": True})
        assert json.loads(Path("run/train_results.json").read_text())["train_loss"] > 0


def ms_swift(lines, tokenizer):
    from swift import get_processor, get_template, load_dataset

    template = get_template(get_processor("model", model_type="llama"), template_type="qwen3")
    template.set_mode("rlhf")
    for row in load_dataset(shlex.split(lines[0])[1], strict=True, shuffle=False)[0]:
        own = template.encode(row)
        texts = (tokenizer.decode(own[f"{side}_input_ids"]) for side in ("chosen", "rejected"))
        yield [f"{text} {own.get('margin')}" for text in texts]


def openrlhf(lines, tokenizer):
    from openrlhf.datasets import RewardDataset
    from openrlhf.datasets.utils import blending_datasets

    data = SimpleNamespace(chosen_key="chosen", rejected_key="rejected", apply_chat_template=True)
    strategy = SimpleNamespace(args=SimpleNamespace(data=data), print=print, is_rank_0=bool)
    rows = blending_datasets(shlex.split(lines[0])[1], strategy=strategy)
    for chosen, _, rejected, _, margin in RewardDataset(rows, tokenizer, 2048, strategy, None):
        yield [f"{tokenizer.decode(ids[0])} {margin}" for ids in (chosen, rejected)]


def axolotl(lines, tokenizer):
    from axolotl.utils.config import normalize_config, validate_config
    from axolotl.utils.data.rl import prepare_preference_datasets
    from axolotl.utils.dict import DictDefault

    settings = yaml.safe_load("\n".join(lines)) | {"base_model": "model", "learning_rate": 1e-6}
    settings |= {"micro_batch_size": 1, "gradient_accumulation_steps": 1, "dataset_num_proc": 1}
    normalize_config(settings := validate_config(DictDefault(settings)))
    for row in prepare_preference_datasets(settings, tokenizer)[0]:
        yield [row["prompt"] + row[side] for side in ("chosen", "rejected")]


def pieces_of(row, side):
    """What a side's text must show, in order."""
    yield from (tool["function"]["description"] for tool in row.get("tools", ()))
    for message in row["prompt"] + row[side]:
        yield from message.get("reasoning_content", "").split()
        yield from message["content"].split()
        for call in message.get("tool_calls", ()):
            yield from (call["function"]["name"], *call["function"]["arguments"].values())
    yield str(row.get("margin", ""))


def shows(text, pieces):
    for piece in pieces:
        if piece not in text:
            return False
        text = text[text.index(piece) + len(piece) :]
    return True


def check(name):
    shapes = {shape: row for shape, row in SHAPES.items() if shape not in REFUSED[name]}
    rows = [*FILLER, *shapes.values()]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    prefdata.read("in.jsonl").write("pairs.jsonl", format=name, overwrite=True)
    loader, lines = globals()[name.replace("-", "_")], FORMATS[name].configuration
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    loaded = list(loader(lines("pairs.jsonl", None), tokenizer))
    assert len(loaded) == len(rows), f"{len(loaded)} of {len(rows)} pairs were loaded"
    unusual = [texts for texts in loaded if "Count" not in texts[0]]
    for shape, row in shapes.items():
        sides = [list(pieces_of(row, side)) for side in ("chosen", "rejected")]
        assert any(all(map(shows, texts, sides)) for texts in unusual), (shape, unusual)


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    if not QUIET.items() <= os.environ.items():  # Once the tokenizer is here, nothing goes out.
        save_model(Path(folder, "model"))
        sys.exit(subprocess.call(sys.orig_argv, env=os.environ | QUIET))
    os.chdir(folder)
    check(name)
    if name == "llamafactory":
        check_tokenized_llamafactory()
