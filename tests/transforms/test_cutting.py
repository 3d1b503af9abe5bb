import pytest

import prefdata
from tests.support import drops, pair, random_pairs

SIDES = ("chosen_ids", "rejected_ids")


@pytest.fixture
def bare(tmp_path, toy_tokenizer):
    """Tokenize with no template around the text, so that each " fox" or " dog" is one token."""
    (tmp_path / "bare.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")

    def tokenize(prompt, chosen, rejected, **options):
        pairs = prefdata.read([pair(" the" * prompt, " fox" * chosen, " dog" * rejected)])
        return pairs.tokenize(toy_tokenizer, chat_template=tmp_path / "bare.jinja", **options)

    return tokenize


def lengths(pipeline):
    (row,) = pipeline.collect().to_pylist()
    return [len(row[name]) for name in ("chosen_prompt_ids", "rejected_prompt_ids", *SIDES)]


@pytest.mark.parametrize(("eos", "keep"), [("keep", 1), ("drop", 1), ("keep", 0.5), ("drop", 0.75)])
def test_poet_scores_the_first_k_tokens_of_both_sides(toy_tokenizer, eos, keep):
    tokenized = prefdata.read(random_pairs(50)).tokenize(toy_tokenizer)
    whole, cut = (
        tokenized.collect().to_pylist(),
        tokenized.poet(eos=eos, keep=keep).collect().to_pylist(),
    )
    for before, after in zip(whole, cut, strict=True):
        k = min(len(before[side]) for side in SIDES) - (2 if eos == "drop" else 0)  # <|im_end|>\n
        assert [after[side] for side in SIDES] == [
            before[side][: max(1, int(keep * k))] for side in SIDES
        ]
        assert eos == "keep" or all(1 not in after[side] for side in SIDES)


def test_the_keep_fraction_is_exact(bare):
    assert lengths(bare(1, 100, 120).poet(keep=0.29))[2:] == [29, 29]
    assert lengths(bare(1, 3, 9).poet(keep=0.1))[2:] == [1, 1]


@pytest.mark.parametrize("eos", ["keep", "drop"])
def test_a_pair_with_a_length_instruction_loses_at_most_its_ending(toy_tokenizer, tmp_path, eos):
    tokenized = prefdata.read(random_pairs(30)).rcbt().lift().tokenize(toy_tokenizer)
    whole, cut = (
        [r[side] for r in p.collect().to_pylist() if r["kind"] != "original" for side in SIDES]
        for p in (tokenized, tokenized.poet(eos=eos))
    )
    assert cut == [ids[:-2] if eos == "drop" else ids for ids in whole] and len(cut) > 120
    tokenized.poet(eos=eos).pack().write(tmp_path / "shards")
    assert prefdata.verify(tmp_path / "shards") == []


def test_sides_that_a_cut_makes_equal_are_dropped(toy_tokenizer):
    pairs = prefdata.read([pair("Q", "the fox", "the fox jumps")])
    assert not drops(pairs.tokenize(toy_tokenizer).poet())  # The shorter side keeps its ending.
    assert drops(pairs.tokenize(toy_tokenizer).poet(eos="drop")) == {"identical_after_cut": 1}
    room = len(pairs.tokenize(toy_tokenizer).collect()["chosen_prompt_ids"][0]) + 1
    assert drops(pairs.tokenize(toy_tokenizer, max_length=room, truncate=True)) == {
        "identical_after_cut": 1
    }


def test_the_length_limit(bare):
    assert drops(bare(8, 2, 2, max_length=6, truncate=True)) == {"prompt_too_long": 1}
    assert drops(bare(4, 40, 3, max_length=16)) == {"too_long": 1}
    assert lengths(bare(4, 12, 3, max_length=16)) == [4, 4, 12, 3]
    assert lengths(bare(4, 40, 3, max_length=16, truncate=True)) == [4, 4, 12, 3]
    assert lengths(bare(4, 40, 3, max_length=16).poet()) == [4, 4, 3, 3]


def test_rcbt_pairs_are_whole_or_all_go(toy_tokenizer):
    pairs = prefdata.read([pair("Q", " fox" * 300, " dog")]).rcbt()
    tokenized = pairs.tokenize(toy_tokenizer, max_length=200, truncate=True)
    assert tokenized.collect()["kind"].to_pylist() == ["original"]
    assert drops(tokenized) == {"too_long": 2, "rc_partner_dropped": 1}
