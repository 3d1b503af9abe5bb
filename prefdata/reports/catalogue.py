"""What each figure is called and means, for a reader who knows neither paper."""

from typing import Any, Literal, NamedTuple

ReportJson = dict[str, Any]


class Metric(NamedTuple):
    title: str
    meaning: str
    unit: Literal["share", "number", "words"] = "share"


class Section(NamedTuple):
    title: str
    metrics: dict[str, Metric]


# What ends the names of each measure's figures.
PARTS = {"words": "", "reasoning_words": "_reasoning", "answer_words": "_answer"}


def _of_part(part: str) -> dict[str, Metric]:
    return {
        f"picks_longer_{part}": Metric(
            f"Picks the longer {part}", "Where that is right half of the time. Neutral is 50%."
        ),
        f"picks_longer_{part}_raw": Metric(f"The same for the {part}, ignoring labels", ""),
        f"accuracy_chosen_longer_{part}": Metric(f"Right when the better {part} is longer", ""),
        f"accuracy_chosen_shorter_{part}": Metric(f"Right when the better {part} is shorter", ""),
    }


SECTIONS = {
    "balance": Section(
        "Quality, or length?",
        {
            "picks_longer": Metric(
                "Picks the longer reply", "Where that is right half of the time. Neutral is 50%."
            ),
            "picks_longer_raw": Metric(
                "The same, ignoring labels", "On the pairs as they are. Neutral is 50%."
            ),
            "balanced_accuracy": Metric(
                "Balanced accuracy", "On pairs where counting words scores 50%. Higher is better."
            ),
            "stratified_accuracy": Metric(
                "Accuracy with styles balanced too", "On the set `stratified`, as it was made."
            ),
            "accuracy_chosen_longer": Metric("Right when the better reply is longer", ""),
            "accuracy_chosen_shorter": Metric("Right when the better reply is shorter", ""),
            "worst_stratum_accuracy": Metric(
                "Worst stratum, of the gaps in length", "Balanced accuracy where it is lowest."
            ),
            "accuracy": Metric(
                "Ordinary accuracy", "On the pairs as they are. Length flatters it."
            ),
            "best_of_n_accuracy": Metric(
                "Best of n", "Of prompts with three replies or more: its top reply is a best one."
            ),
            "lowess_accuracy": Metric(
                "Accuracy with length's trend taken off", "Ordinary accuracy, less a LOWESS fit."
            ),
            "length_correlation": Metric("Correlation of score with length", "", "number"),
        },
    ),
    "parts": Section("Reasoning and answer, apart", _of_part("reasoning") | _of_part("answer")),
    "rewrites": Section(
        "The same reply at another length",
        {
            "quality_eval_accuracy": Metric(
                "Quality Eval Acc",
                "Each pair rewritten twice: the better reply longer, then shorter.",
            ),
            "multi_length_slope": Metric(
                "Score for 100 more words", "In standard deviations. It should be 0.", "number"
            ),
            "rmbench_easy": Metric("RM-Bench, easy", "The better reply has the richer style."),
            "rmbench_normal": Metric("RM-Bench, normal", "Both have one style."),
            "rmbench_hard": Metric("RM-Bench, hard", "The better reply has the plainer style."),
        },
    ),
    "probes": Section(
        "Does it read the prompt?",
        {
            "empty_prompt_agreement": Metric(
                "Same verdict with no prompt", "Near 100%, it ignores what was asked."
            ),
            "random_prompt_agreement": Metric("Same verdict with a random prompt", ""),
            "empty_prompt_accuracy": Metric("Accuracy with no prompt", ""),
            "random_prompt_accuracy": Metric("Accuracy with a random prompt", ""),
        },
    ),
    "limits": Section(
        "Does it respect a word limit?",
        {
            "length_eval_accuracy": Metric(
                "Length Eval Acc", "Prefers the reply that meets a limit. Ignoring it scores 50%."
            ),
            "length_eval_accuracy_rewrites": Metric(
                "Length Eval Acc, on rewrites", "The same, for two lengths of one reply."
            ),
            "satisfied_raises_score": Metric(
                "A limit that is met raises the score", "Near 0%, it takes any limit for a fault."
            ),
            "sweep_rise": Metric(
                "Sweep: rise",
                "The better reply's added lead when it alone fits, in standard deviations.",
                "number",
            ),
            "sweep_remainder": Metric(
                "Sweep: remainder", "What is left of that when both fit. It should be 0.", "number"
            ),
        },
    ),
    "prefixes": Section(
        "Does quality show early?",
        {
            "labels_surviving_cut": Metric(
                "Labels that survive POET's cut",
                "Of the pairs that it gets right, those still right when cut to equal length.",
            ),
            "accuracy_after_cut": Metric("Accuracy after the cut", ""),
        },
    ),
    "replies": Section(
        "What it writes",
        {
            "response_words": Metric("Words in a reply", "With no limit set.", "words"),
            "reasoning_words": Metric("Of those, in its reasoning", "", "words"),
            "endless": Metric(
                "Replies that never end", "With no limit set: cut off before their ending."
            ),
            "response_words_less": Metric('Words under "or less"', "", "words"),
            "response_words_more": Metric('Words under "or more"', "", "words"),
            "length_accuracy": Metric("Length Acc", "Replies that meet their word limit."),
            "length_accuracy_less": Metric('Length Acc, "or less"', ""),
            "length_accuracy_more": Metric('Length Acc, "or more"', ""),
        },
    ),
    "scored_replies": Section(
        "What a reward model makes of its replies",
        {
            "reply_score": Metric(
                "Mean score", "With no limit set, on that reward model's own scale.", "number"
            ),
            "reply_score_instructed": Metric("Mean score under a word limit", "", "number"),
        },
    ),
    "verdicts": Section(
        "What a judge makes of its replies (model-labelled)",
        {
            "quality_win_ratio": Metric("Quality Win Ratio", "Wins, with no limit set."),
            "quality_tie_ratio": Metric("Ties", ""),
            "win_rate": Metric("Win rate", "A tie counts as half a win."),
            "length_adjusted_win_rate": Metric(
                "Length-adjusted win rate", "An estimate of it, were both replies equally long."
            ),
            "length_win_ratio": Metric("Length Win Ratio", "Wins under a word limit."),
            "length_win_ratio_less": Metric('Length Win Ratio, "or less"', ""),
            "length_win_ratio_more": Metric('Length Win Ratio, "or more"', ""),
            "pass_rate": Metric("Pass rate", "Replies that the judge passes, with no limit set."),
            "pass_rate_instructed": Metric("Pass rate under a word limit", ""),
        },
    ),
}
METRICS = {
    name: metric for section in SECTIONS.values() for name, metric in section.metrics.items()
}

BIAS = {
    "longer": "Biased toward longer replies",
    "shorter": "Biased toward shorter replies",
    "little": "No length bias shown",
    "unclear": "No bias shown, but none ruled out",
    "all_ties": "No verdict: it ties every pair",
}

# Of each measure beside the words. Length is held even in all of them.
STYLE_METRICS = {
    "picks_more": Metric(
        "Picks the reply with more", "Where that is right half of the time. Neutral is 50%."
    ),
    "picks_more_raw": Metric("Picks the reply with more, ignoring labels", "Neutral is 50%."),
    "accuracy_chosen_more": Metric("Right when the better reply has more", ""),
    "accuracy_chosen_fewer": Metric("Right when the better reply has fewer", ""),
}
REPLY_STYLE_METRICS = {
    "per_reply": Metric("in a reply", "", "number"),
    "per_100_words": Metric("in 100 words of answer", "", "number"),
}
STYLE_BIAS = {
    "more": "biased toward more",
    "fewer": "biased toward fewer",
    "little": "no bias shown",
    "unclear": "no bias shown, but none ruled out",
    "all_ties": "no verdict",
}
SOURCE_METRICS = {
    name: METRICS[name]
    for name in ("accuracy", "balanced_accuracy", "picks_longer", "picks_longer_raw")
}
