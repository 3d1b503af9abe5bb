"""Warnings that follow from the steps' counts, wherever the steps ran."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prefdata.tokens.cautions import OF_REPLIES

logger = logging.getLogger(__name__)

# Each follows its count. The name is a reason for dropping, or a figure.
_CAUTIONS = {
    "histories_differ": "pairs were dropped as histories_differ: their sides part before the last "
    "message. To compare all that follows the shared history, pass --responses trajectory",
    "ends_without_a_reply": "pairs were dropped as ends_without_a_reply. If a side ends with a "
    "tool's result or a user's turn, --responses trajectory compares what comes before that",
    "rendered_already": "pairs have text that is rendered already, which a chat template would "
    "wrap a second time. To take it as it is, pass --chat-template none",
    "of_an_evaluation_set": "pairs are rows of an evaluation set that prefdata made. A model that "
    "is trained on them can no longer be tested on it. Leave that input out of any training data",
    "weights_unused": "pairs have a column `weight` of yours, and are trained on with weight 1. To "
    "use it, pass --weight weight, or call weight('weight')",
    "drawn_from_two_sources": "pairs were drawn from more than one source. To have each once, "
    "call mix() with no shares, then dedup(), and then sample()",
    "measure_missing": "pairs lack a value of a measure that is balanced, and count as equal in it",
    **OF_REPLIES,
    "argument_not_read": "rows have chat_template_kwargs that the chat template never reads. Check "
    "the names, and the template",
    "truncated_before_the_answer": "replies are truncated within their reasoning, and have no "
    "answer left. Raise --max-length, or leave out --truncate",
}
# These matter only where they hold for most pairs.
_OF_MOST = {
    "near_duplicate_prompt": "pairs were dropped as near_duplicate_prompt. If their prompts share "
    "a template or a document, and ask different things, raise --near-similarity",
    "length_gap_too_wide": "pairs were dropped as length_gap_too_wide. Raise --balance-max-gap",
    "not_in_english": "pairs are not in English, and the length instruction is. Word it in their "
    "language, with --wording-less and --wording-more. {direction} is always English",
    "no_ending": "pairs have no ending, so a policy will not learn from them where to stop. To add "
    """one, pass your model's EOS token, as in --chat-template-kwargs '{"ending": "</s>"}'""",
    "template_writes_no_ending": "pairs have no ending, since the chat template closes a turn only "
    "by opening the next. A policy will not learn from them where to stop. Pass a --chat-template "
    "that writes, after the last reply, the token at which your model stops",
    "prompt_merges_with_reply": "pairs have a prompt whose last characters join the reply's first "
    "token, so the model is given other tokens at inference. End prompts before any space",
}


def cautions_of(counts: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """`counts` are steps' entries, as in a manifest."""
    found, among = Counter[str](), Counter[str]()
    for step in counts:
        own = Counter(step.get("dropped", {})) + Counter(step["figures"])
        found += own
        among.update(dict.fromkeys(own, step["in"] - sum(step.get("skipped", {}).values())))
    for name, caution in (_CAUTIONS | _OF_MOST).items():
        if found[name] > (among[name] / 2 if name in _OF_MOST else 0):
            yield f"{found[name]:,} {caution}"
    longer, shorter = found["chosen_reasons_longer"], found["chosen_reasons_shorter"]
    if abs(longer - shorter) > max(
        3 * (longer + shorter) ** 0.5, among["reasoning_left_whole"] / 10
    ):
        yield (
            f"POET left reasoning whole, and the chosen side's is longer in {longer:,} pairs and "
            f"shorter in {shorter:,}, so that bias stays. Add --balance"
        )
    if (largest := found["largest_near_group"]) > max(20, among["largest_near_group"] / 20):
        yield (
            f"{largest:,} prompts count as near duplicates of one another. If they only share a "
            "template, raise --near-similarity"
        )


def warn_of(counts: Iterable[Mapping[str, Any]]) -> None:
    for caution in cautions_of(counts):
        logger.warning("%s", caution)
