"""Tiny random models, a tokenizer for them, and made-up pairs."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

WORDS = "sun moon rain tree stone river bird cloud wind leaf snow hill the a is and".split()  # noqa: SIM905
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
VOCABULARY = 384

_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
# Windows and caps are small enough to act on every test sequence.
FAMILIES = {
    "llama": _GROUPED | {"attention_dropout": 0.3},
    "qwen2": {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen3": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 6},
    "gemma2": _GROUPED
    | {"sliding_window": 6, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _GROUPED
    | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
}


def make_tokenizer(words=WORDS, specials=("</s>", "<s>", "<pad>")):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=list(specials),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    instruction = "Answer the following instruction using words or less more user assistant"
    backend.train_from_iterator([" ".join(words), instruction], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="</s>", chat_template=TEMPLATE
    )


def make_config(family, **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        "bos_token_id": 1,
        "eos_token_id": 0,
        "pad_token_id": None,
    }
    return transformers.AutoConfig.for_model(
        family, **settings | FAMILIES.get(family, {}) | changes
    )


def make_model(family, kind="policy", seed=0, **changes):
    torch.manual_seed(seed)
    if kind == "policy":
        return transformers.AutoModelForCausalLM.from_config(make_config(family, **changes)).eval()
    config = make_config(family, num_labels=1, **changes)
    return transformers.AutoModelForSequenceClassification.from_config(config).eval()


def save_model(folder, family="llama", kind="policy", tokenizer=None, **changes):
    make_model(family, kind, **changes).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def make_rows(count, seed=0):
    """Every other row has earlier turns, and the chosen side is mostly the longer."""
    draw = random.Random(seed)

    def say(role, fewest, most):
        return {
            "role": role,
            "content": " ".join(draw.choices(WORDS, k=draw.randint(fewest, most))),
        }

    return [
        {
            "prompt": [say("user", 4, 8), say("assistant", 3, 6)] * (row % 2) + [say("user", 4, 8)],
            "chosen": [say("assistant", 6, 26)],
            "rejected": [say("assistant", 2, 14)],
        }
        for row in range(count)
    ]


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
