"""`Pairs.score` beside a batched, length-sorted loop in transformers. Needs an idle machine.

python -m benchmarks.scoring PAIRS_FILE
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch
import transformers

import prefdata
import prefdata_train
from benchmarks.measure import print_header, print_row

MODELS = {"EleutherAI/pythia-14m": 1000, "HuggingFaceTB/SmolLM2-135M-Instruct": 60}  # Pairs.
TEMPLATE_OF = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZES = (2, 4, 8, 16, 32)


@torch.inference_mode()
def loop(model: torch.nn.Module, tokenizer: Callable, chats: list, size: int) -> list[float]:
    ids = tokenizer.apply_chat_template(chats, return_dict=False)
    order, scores = sorted(range(len(ids)), key=lambda n: len(ids[n])), {}
    for start in range(0, len(order), size):
        places = order[start : start + size]
        batch = tokenizer.pad({"input_ids": [ids[n] for n in places]}, return_tensors="pt")
        scores |= zip(places, model(**batch, use_cache=False).logits[:, 0].tolist(), strict=True)
    return [scores[n] for n in range(len(ids))]


def timed(work: Callable[[], list[float]]) -> tuple[float, list[float]]:
    start = time.process_time()
    scores = work()
    return time.process_time() - start, scores


def compare(source: str, name: str, count: int, repeats: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = transformers.AutoTokenizer.from_pretrained(TEMPLATE_OF).chat_template
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=1, dtype=torch.float32, pad_token_id=tokenizer.pad_token_id
    ).eval()
    rows = prefdata.read(source).clean().dedup().head(count).collect()
    chats = [
        row["prompt"] + row[side] for side in ("chosen", "rejected") for row in rows.to_pylist()
    ]
    few = chats[:: 4 if count > 100 else 2]
    size = min(BATCH_SIZES, key=lambda n: timed(lambda: loop(model, tokenizer, few, n))[0])

    def ours() -> list[float]:
        reward = prefdata_train.RewardModel(model, tokenizer=tokenizer, ending="keep")
        scored = prefdata.read(rows).score(reward).collect()
        return scored["chosen_rm"].to_pylist() + scored["rejected_rm"].to_pylist()

    rounds = [
        (timed(lambda: loop(model, tokenizer, chats, size)), timed(ours)) for _ in range(repeats)
    ]
    torch.testing.assert_close(rounds[0][0][1], rounds[0][1][1], rtol=1e-3, atol=2e-2)
    ratios = [theirs[0] / own[0] for theirs, own in rounds]
    print_row(
        f"{name}, {count:,} pairs",
        f"{median(each[0][0] for each in rounds):.1f} (batches of {size})",
        f"{median(each[1][0] for each in rounds):.1f}",
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a file of pairs")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    torch.set_num_threads(1)
    print_header("Model", "The loop, CPU s", "prefdata, CPU s", "Speed over the loop's")
    for model_name, pairs in MODELS.items():
        compare(given.source, model_name, pairs, given.repeats)
