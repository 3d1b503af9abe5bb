"""The starting model: a tiny Llama with a token for each word, trained in plain PyTorch."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.testbed.world import GREETINGS, INSTRUCTION, LONGEST, MARKER, TOPICS, WORDS, World

STEPS, EXAMPLES, RATE = 900, 32, 1e-3
_SPECIAL = ["<end>", "<pad>", "<unk>", "<user>", "<assistant>"]
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} "
    "{% if m.role == 'assistant' %}<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def make_tokenizer(*more: str) -> transformers.PreTrainedTokenizerFast:
    limits = [INSTRUCTION.format(n, way) for n in range(1, 2 * LONGEST) for way in ("less", "more")]
    words = dict.fromkeys(
        [*_SPECIAL, *TOPICS, *WORDS, *GREETINGS, *" ".join(limits).split(), *more]
    )
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(_SPECIAL)
    roles = {"eos_token": "<end>", "pad_token": "<pad>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_TEMPLATE, **roles
    )


def train_start(world: World, seed: int, folder: Path) -> None:
    tokenizer = make_tokenizer(*[MARKER] * bool(world.marker_taste))
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": 0}
    config = transformers.LlamaConfig(num_hidden_layers=2, **sizes, **tokens)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    for _ in range(STEPS):
        examples = [world.example() for _ in range(EXAMPLES)]
        texts = [f"<user> {prompt} <assistant> {reply} <end>" for prompt, reply in examples]
        ids = tokenizer(texts, padding=True, return_tensors="pt")["input_ids"]
        # Prompts too, as in pretraining: Rc-DPO's joint scoring reads their probabilities.
        labels = ids.where(ids != tokenizer.pad_token_id, -100)
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
