import pytest

import prefdata
from tests.support import drops, texts, words_in

ROWS_AND_PAIRS = {
    "pairs/oasst1_messages.jsonl.gz": (2022, 185),
    "pairs/oasst_trees.jsonl.gz": (100, 99),
    "pairs/hh_helpful.jsonl.gz": (2352, 2343),
    "pairs/ultrafeedback_flat.jsonl.gz": (1000, 1000),
    "pairs/ultrafeedback_binarized.jsonl": (16, 16),
    "pairs/sharegpt_en.json.gz": (300, 300),
    "pairs/sharegpt_zh.json.gz": (300, 300),
    "pairs/openai_dpo.jsonl.gz": (284, 284),
    "pairs/orca.csv": (100, 100),
    "pairs/ranked_zh.json.gz": (775, 775),
    "evals/llmbar_natural.json.gz": (100, 100),
    "evals/llmbar_neighbor.json.gz": (134, 134),
    "evals/rmbench_chat.json.gz": (129, 129 * 9),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS_AND_PAIRS)
def test_public_files_are_read_whole_with_no_options(real_data, name):
    (counts,) = prefdata.read(real_data / name).counts()
    assert (counts["in"], counts["out"]) == ROWS_AND_PAIRS[name]


def test_openassistants_published_length_bias(real_data):
    pairs = texts(prefdata.read(real_data / "pairs/oasst1_messages.jsonl.gz"))
    longer = sum(words_in(chosen) > words_in(rejected) for _, chosen, rejected in pairs)
    assert round(100 * longer / len(pairs), 1) == 63.8


def test_hh_loses_only_its_known_faults_and_shares_no_first_turn(real_data):
    pairs = prefdata.read(real_data / "pairs/hh_helpful.jsonl.gz").clean()
    assert drops(pairs) == {"histories_differ": 9, "empty_response": 4}
    train, held_out = ({p[0].lower() for p, _, _ in texts(part)} for part in pairs.split(0.3))
    assert held_out and not train & held_out
