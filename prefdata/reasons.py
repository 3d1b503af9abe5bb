"""Each reason for dropping, changing or doubting a row, once: what it means, and what to do."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from prefdata.support.keywords import worded

logger = logging.getLogger(__name__)

EVENED = "evened/"  # Starts the figures of even pairing, as in `evened/more/words`.
_NEAR_A_HALF = 0.03


class Reason(NamedTuple):
    meaning: str  # Follows a count, and `of`.
    remedy: str = ""
    warns: Literal["never", "always", "if most"] = "never"
    of: str = "pairs"
    is_asked_for: bool = False  # The user's own step exists to do this.


def _chosen(meaning: str, remedy: str = "") -> Reason:
    return Reason(meaning, remedy, is_asked_for=True)


def _of_replies(meaning: str, remedy: str) -> Reason:
    return Reason(meaning, remedy, "always", "replies")


_NO_THINKING = """--chat-template-kwargs '{"enable_thinking": false}'"""

_OF_READING = {
    "bad_row": Reason("cannot be read"),
    "tie": Reason("are labelled as a tie"),
    "no_label": Reason("have no label"),
    "vote_discarded": Reason("are votes that were withdrawn"),
    "equal_scores": Reason(
        "have equal scores", "To trust the labels all the same, pass --keep-equal-scores"
    ),
    "fewer_than_two_ranked_responses": Reason("have no second reply with a rank or a score"),
    "margin_too_small": Reason(
        "have no two replies whose scores are that far apart", "Lower --min-margin", of="rows"
    ),
    "scorers_disagree": Reason("have no two replies that all the scorers order alike", of="rows"),
    "not_in_a_ranked_pair": Reason(
        "hold a message that pairing passed over", of="rows", is_asked_for=True
    ),
    "part_of_another_rows_pair": Reason("serve as a prompt or a rejected reply", of="rows"),
    "further_pairs_of_a_row": Reason("come from rows that give several pairs"),
    "further_replies_of_a_row": Reason("come from rows that list several", of="replies"),
    "later_turn": Reason(
        "come after the first turn", "To pair those too, pass --turns all", of="rows"
    ),
    "deleted": Reason("are marked as deleted"),
    "parent_missing_or_deleted": Reason("answer a message that is missing"),
    "repeated_message_id": Reason("repeat an earlier message's id"),
    "histories_differ": Reason(
        "were dropped as histories_differ: their sides part before the last message",
        "To compare all that follows the shared history, pass --responses trajectory",
        "always",
    ),
    "prompts_differ": Reason("have two sides that answer different prompts"),
    "ends_without_a_reply": Reason(
        "were dropped as ends_without_a_reply",
        "If a side ends with a tool's result or a user's turn, --responses trajectory compares "
        "what comes before that",
        "always",
    ),
    "blank_response_left_out": Reason("were made without a blank candidate"),
    "prompt_removed_from_responses": Reason("had replies that started with their prompt"),
    "speaker_marks_removed": Reason("had marks such as `Assistant:`"),
}
_OF_SELECTING = {
    "empty_prompt": Reason(
        "have no question", "If a column holds the prompt, name it with --column prompt=NAME"
    ),
    "empty_response": Reason("have an empty reply"),
    "identical_responses": Reason("have the same reply twice"),
    "white_space_around_a_reply": Reason("had space at an end of a reply"),
    "duplicate": Reason("repeat an earlier pair"),
    "outvoted": _chosen("go against the majority on their pair"),
    "contradictory_labels": Reason("are votes on a pair with no majority"),
    "scored_again": Reason("had older scores of that name"),
    "label_disputed": _chosen("have a label that the scorers dispute"),
    "label_flipped": Reason("have a label that all the scorers dispute"),
    "label_unchecked": Reason("have no score to check their label by, and are kept", "", "always"),
    "no_score": Reason(
        "got no score",
        "For a model, the account says why, under `skipped`. A judge also needs a second reply to "
        "compare with",
        "always",
        "replies",
    ),
    "one_score_for_all": Reason(
        "all got the same score",
        'A completion is a list of messages, so its text is completion[-1]["content"]',
        "always",
        "replies",
    ),
    "filtered_out": _chosen("fail your filter"),
    "trainer_would_misread": _chosen("have something that the trainer would lose or misread"),
    "filter_gave_null": Reason("have no value for your filter"),
    "prompt_in_eval_set": _chosen("ask a test set's question"),
    "prompt_overlaps_eval_set": _chosen("hold most of a test set's question"),
    "near_duplicate_prompt": Reason(
        "were dropped as near_duplicate_prompt",
        "If their prompts share a template or a document, and ask different things, raise "
        "--near-similarity",
        "if most",
    ),
    "grouped_by_prompt": Reason("were kept on one side with their near duplicates"),
    "largest_near_group": Reason("are in the largest group of near duplicates", of="prompts"),
    "weight_is_zero": _chosen("have a weight of 0"),
    "not_in_the_sample": _chosen("were not drawn"),
    "beyond_the_head": _chosen("come after the first ones"),
    "drawn_from_two_sources": Reason(
        "were drawn from more than one source",
        "To have each once, call mix() with no shares, then dedup(), and then sample()",
        "always",
    ),
    "eval": _chosen("are held out", "Lower --eval-fraction"),
    "sft": _chosen("are kept for fine-tuning", "Lower --sft-fraction"),
    "train": _chosen("are left for training"),
}
_OF_METHODS = {
    "length_balancing": _chosen("are removed so that longer and shorter replies win equally often"),
    "style_balancing": _chosen(
        "are removed so that replies with more and with less of a style win equally often",
        "Balance on fewer measures, or find pairs that go against the bias",
    ),
    "length_gap_too_wide": Reason(
        "were dropped as length_gap_too_wide", "Raise --balance-max-gap", "if most", "pairs", True
    ),
    "effective_pairs": Reason("would teach as much as the weighted ones", of="unweighted pairs"),
    "measure_missing": Reason(
        "lack a value of a measure that is balanced, and count as equal in it", "", "always"
    ),
    "prompt_states_a_length": Reason("ask for a length of their own"),
    "no_user_turn": Reason("have no turn of a user's to put a limit in"),
    "prompt_is_rendered": Reason("have a prompt that is rendered already"),
    "several_turns": Reason("have a side of several turns"),
    "tool_call": Reason("have a side that calls a tool"),
    "no_words": Reason("have an answer with no words"),
    "equal_length": Reason("have two sides of one length"),
    "chosen_not_shorter": Reason("have a chosen side that is not the shorter"),
    "chosen_20_words_or_less": Reason("have a chosen side of 20 words or less"),
    "gap_under_3_words": Reason("have sides that are under 3 words apart"),
    "gap_too_small": Reason("have sides that are too near in length"),
    "chosen_too_short": Reason("have a chosen side that is too short for this set"),
    "no_reference": Reason("have no answer to take a limit from"),
    "prompt_of_another_row": Reason("repeat an earlier prompt"),
    "rc_chosen": Reason("prefer a reply with no limit to itself under a limit that it breaks"),
    "rc_rejected": Reason("prefer a reply under a limit that it meets to itself with no limit"),
    "rc_both": Reason("keep their label under a limit that both replies meet"),
    "fell_back_to_near": Reason("were drawn near, as the data offered none", of="limits"),
    "not_in_english": Reason(
        "are not in English, and the length instruction is",
        "Word it in their language, with --wording-less and --wording-more. {direction} is always "
        "English",
        "if most",
    ),
    "rc_partner_dropped": Reason("go with an Rc-BT pair that was dropped"),
    "word_count_changed": Reason("lose words in tokenizing, so their limit may be false"),
    "cut": Reason("have a reply that was cut"),
    "identical_after_cut": Reason("differ only past the cut"),
    "no_answer": Reason("have a reply that reasons and gives no answer"),
    "reasoning_left_whole": Reason("have reasoning that POET left whole"),
    "left_without_an_answer": Reason("were left with no answer by POET", of="replies"),
}
_OF_TOKENIZING = {
    "too_long": Reason("pass the length limit", "Raise --max-length, or pass --truncate"),
    "prompt_too_long": Reason("have a prompt that fills the length limit", "Raise --max-length"),
    "exceeds_pack_length": Reason("do not fit a pack", "Raise --pack-length"),
    "identical_tokens": Reason("have two sides with the same tokens"),
    "control_token_in_text": Reason(
        "have one of the template's special tokens in their text",
        "If the text is rendered already, pass --chat-template none. If messages hold such tokens "
        "on purpose, pass --allow-control-tokens",
    ),
    "rendered_already": Reason(
        "have text that is rendered already, which a chat template would wrap a second time",
        "To take it as it is, pass --chat-template none",
        "always",
    ),
    "template_refused": Reason(
        "are refused by the chat template", "Pass a --chat-template that takes these conversations"
    ),
    "texts_by_tokenizers": Reason("were encoded by tokenizers, not fastokens", of="texts"),
    "of_an_evaluation_set": Reason(
        "are rows of an evaluation set that prefdata made. A model that is trained on them can no "
        "longer be tested on it",
        "Leave that input out of any training data",
        "always",
    ),
    "weights_unused": Reason(
        "have a column `weight` of yours, and are trained on with weight 1",
        "To use it, pass --weight weight",
        "always",
    ),
    "argument_not_read": Reason(
        "have chat_template_kwargs that the chat template never reads",
        "Check the names, and the template",
        "always",
        "rows",
    ),
    "no_ending": Reason(
        "have no ending, so a policy will not learn from them where to stop",
        """To add one, pass your model's EOS token, as in --chat-template-kwargs '{"ending": """
        """"</s>"}'""",
        "if most",
    ),
    "template_writes_no_ending": Reason(
        "have no ending, since the chat template closes a turn only by opening the next. A policy "
        "will not learn from them where to stop",
        "Pass a --chat-template that writes, after the last reply, the token at which your model "
        "stops",
        "if most",
    ),
    "prompt_merges_with_reply": Reason(
        "have a prompt whose last characters join the reply's first token, so the model is given "
        "other tokens at inference",
        "End prompts before any space",
        "if most",
    ),
    "lost_reasoning": Reason("lost their reasoning to the template", of="replies"),
    "empty_reasoning_in_prompt": Reason(
        "have no reasoning, and are trained as with thinking off", of="replies"
    ),
    "truncated_before_the_answer": _of_replies(
        "are truncated within their reasoning, and have no answer left",
        "Raise --max-length, or leave out --truncate",
    ),
    "lost_earlier_reasoning": _of_replies(
        "lost the reasoning of some turns, which the chat template strips",
        "Only another --chat-template can keep it",
    ),
    "reasoning_misplaced": _of_replies(
        "have their reasoning outside the template's own place for it",
        "If the template has a switch for thinking, turn it on with --chat-template-kwargs",
    ),
    "prompt_differs_at_inference": _of_replies(
        "follow another prompt than the model is given at inference, as when the template opens a "
        "think block there and the reply has none, or the reverse",
        "Make the two agree, with --chat-template-kwargs or another --chat-template",
    ),
    "empty_reasoning_scored": _of_replies(
        "have no reasoning, so the template gave them an empty think block, which is scored and "
        "teaches not to think",
        f"If the template can switch thinking off, as Qwen3's does with {_NO_THINKING}, that makes "
        "the block part of the prompt",
    ),
    "text_altered": _of_replies(
        "have text that the chat template changes or leaves out, as some do beside a tool call",
        "See them with `prefdata show`, or pass another --chat-template",
    ),
    "lost_system_text": _of_replies(
        "follow a system message whose text is lost: the chat template leaves it out",
        "Pass a --chat-template that prints it",
    ),
    "lost_tools": _of_replies(
        "follow tool definitions or calls that the chat template leaves out",
        "Pass a --chat-template that prints them",
    ),
}
REASONS = _OF_READING | _OF_SELECTING | _OF_METHODS | _OF_TOKENIZING


def gloss(name: str) -> str:
    """A few words to set beside a reason's name."""
    meaning = REASONS[name].meaning if name in REASONS else ""
    return re.split(r"[.,] ", re.sub(r"^were dropped as \w+:? ?", "", meaning))[0]


def warning(name: str, count: int) -> str:
    reason = REASONS[name]
    return ". ".join(filter(None, (f"{count:,} {reason.of} {reason.meaning}", reason.remedy)))


def warnings_of(counts: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """`counts` are steps' entries, as in a manifest."""
    found, among, counts = Counter[str](), Counter[str](), list(counts)
    for step in counts:
        own = Counter(step.get("dropped", {})) + Counter(step["figures"])
        found += own
        among.update(dict.fromkeys(own, step["in"] - sum(step.get("skipped", {}).values())))
    for name, reason in REASONS.items():
        fewest = {"always": 0, "if most": among[name] / 2, "never": math.inf}[reason.warns]
        if found[name] > fewest:
            yield warning(name, found[name])
    yield from _uneven(found, is_balanced=any(step.get("step") == "balance" for step in counts))
    longer, shorter = found["chosen_reasons_longer"], found["chosen_reasons_shorter"]
    by_chance = 3 * (longer + shorter) ** 0.5
    if abs(longer - shorter) > max(by_chance, among["reasoning_left_whole"] / 10):
        yield (
            f"POET left reasoning whole, and the chosen side's is longer in {longer:,} pairs and "
            f"shorter in {shorter:,}, so that bias stays. Add --balance"
        )
    if (largest := found["largest_near_group"]) > max(20, among["largest_near_group"] / 20):
        yield (
            f"{largest:,} prompts count as near duplicates of one another. If they only share a "
            "template, raise --near-similarity"
        )


def _uneven(figures: Counter[str], *, is_balanced: bool) -> Iterator[str]:
    """Where even pairing fell short, or later steps undid it."""

    def share(more: int, fewer: int, slack: float = 2) -> float | None:
        is_off = abs(more - fewer) > max(slack, 2 * _NEAR_A_HALF * (more + fewer))
        return more / (more + fewer) if is_off else None

    names = dict.fromkeys(key.split("/", 2)[2] for key in figures if key.startswith(EVENED))
    shares = {n: share(figures[f"{EVENED}more/{n}"], figures[f"{EVENED}fewer/{n}"]) for n in names}
    if shares.get("answer_words") == shares.get("words"):
        shares.pop("answer_words", None)
    for name, own in ((name, own) for name, own in shares.items() if own is not None):
        flag = "--balance" if name.endswith("words") else f"--balance-on {name}"
        yield (
            f"Even pairing came no nearer to a half than {own:.1%}: that is how often the chosen "
            f"side has more {name}. Too few prompts have a pair that leans the other way"
        ) + ("" if is_balanced else f". To drop what is left of the bias, add {flag}")
    longer, shorter = figures["chosen_longer_uncut"], figures["chosen_shorter_uncut"]
    left = share(longer, shorter, 3 * (longer + shorter) ** 0.5)
    if shares.get("words", 0) is None and left is not None and not is_balanced:
        yield (
            f"The pairs were even, but after later steps the chosen side has more tokens in "
            f"{left:.1%}. Add --balance"
        )


def warn_of(counts: Iterable[Mapping[str, Any]]) -> None:
    for each in warnings_of(counts):
        logger.warning("%s", worded(each))
