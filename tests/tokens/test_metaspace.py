"""Tokenizers in SentencePiece's style get the ids of `tokenizers` from fastokens."""

import itertools
import random

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

import prefdata
from benchmarks.stand_ins import learned_pieces, pieces_of
from prefdata.tokens.fast import FastTokenizer
from tests.support import WORDS, pair, random_pairs, trl_template
from tests.tokens.test_exactness import assert_exact

PIECES = [
    *WORDS[:6],
    *"    \n\n\t.'1é你🙂\x04\xa0\u3000",
    "e\u0301",
    "<s>",
    "<|end|>",
    "<",
    "<0x41>",
]


def random_texts(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randint(0, 12))) for _ in range(count)]


@pytest.fixture(scope="module")
def pieces():
    """Learned with no splitting, so that many pieces span spaces."""
    tokenizer = Tokenizer(models.BPE())
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=reserved, show_progress=False)
    texts = (text.replace(" ", "▁").replace("🙂", "") for text in random_texts(2000, seed=1))
    tokenizer.train_from_iterator(texts, trainer)
    return pieces_of(tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "split", "option"),
    [
        *itertools.product(
            ("first", "always", "never", "Gemma's"), (False, True), ("", "lstrip", "rstrip")
        ),
        *(("first", False, "normalized"), ("Gemma's", True, "normalized")),
    ],
)
def test_every_form_of_the_step(pieces, scheme, split, option):
    reference = Tokenizer(models.BPE(**pieces, byte_fallback=True, fuse_unk=True))
    if scheme != "Gemma's":
        reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)
    else:
        reference.normalizer = normalizers.Replace(" ", "▁")
        if split:
            reference.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    options = {"normalized": False} | ({option: True} if option else {})
    reference.add_tokens([AddedToken("<s>", normalized=False), AddedToken("<|end|>", **options)])
    texts = random_texts(3000, seed=0)
    ids, sizes = FastTokenizer(reference.to_str()).encode(texts)
    found = iter(ids.tolist())
    for text, size, expected in zip(texts, sizes, reference.encode_batch(texts), strict=True):
        assert list(itertools.islice(found, size)) == expected.ids, text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "template"), [("Llama", "mistral_v3"), ("Llama", "phi3"), ("Gemma", "gemma4")]
)
def test_whole_chats_take_the_fast_path_but_for_a_text_with_the_mark(
    tmp_path, warned, kind, template
):
    learned = learned_pieces([" ".join(WORDS)] * 3, 400)
    getattr(transformers, f"{kind}Tokenizer")(**learned).save_pretrained(tmp_path)
    pairs = prefdata.read([*random_pairs(50), pair(chosen="a▁b ▁")])
    assert len(assert_exact(pairs, str(tmp_path), trl_template(template))) == 51
    counts = pairs.tokenize(tmp_path, chat_template=trl_template(template)).counts()
    assert counts[1]["figures"]["texts_by_tokenizers"] == 1
    assert not [text for text in warned if "fastokens" in text]
