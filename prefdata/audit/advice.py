"""A few sentences that follow from `inspect`'s figures, the most pressing first."""

import shlex
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from prefdata.formats.packs import SIDES
from prefdata.reasons import REASONS, warning
from prefdata.remedies import (
    FROM_SCORES,
    POLICY,
    POLICY_THAT_REASONS,
    REWARD_MODEL,
    REWARD_MODEL_OF_ALL_PAIRS,
    Remedy,
)
from prefdata.table.conversation import LENGTHS
from prefdata.table.measures import FORMATTING, MEASURES, measure_of
from prefdata.tokens.template import NO_TEMPLATE

Figures = dict[str, Any]

_SLIGHT = 0.03  # A share this near to a half is not worth a method, however sure it is.
_NOTABLE = 0.01  # Of all pairs.
_WIDE = 0.2
_MOST = 0.8
_LARGE_GROUP = 0.05  # Of all pairs. Among many small groups, some lean each way by chance.
_FEWEST_BALANCED = 20
_TOO_FEW = " That is too few to train on: find more pairs that go against the bias."
_HELD_OUT = (
    "A prepared folder gives its held-out pairs, which are neither balanced nor cut. To check what "
    "balancing left, inspect the file that prepare --text writes with the same flags."
)
_ASKED_FOR = {name for name, reason in REASONS.items() if reason.is_asked_for}
_PARTS = {"reasoning_words": "reasoning", "answer_words": "answer"}


def advise(figures: Figures, pairs: Sequence[str] = ("PAIRS",), model: str = "MODEL") -> list[str]:
    """Lines after an item's first are commands, for the input `pairs` and the starting `model`."""
    if not figures["pairs"]:
        problem = "No pair is usable. Check the layout, and the reasons why pairs were dropped."
        return [problem, *_cautions(figures)]
    topics = (_cautions, _overlap, _faults, _tokens)
    pairs = [*pairs, *_excluding(figures, pairs)]
    if figures["rendered"] > figures["pairs"] / 2 and "--chat-template" not in pairs:
        pairs = [*pairs, "--chat-template", NO_TEMPLATE]
    remedies = [] if figures["held_out"] else _remedies(figures)
    return [
        *([_HELD_OUT] if figures["held_out"] else []),
        *_length(figures),
        *_parts(figures),
        *_styles(figures),
        *_groups(figures),
        *_what_balancing_keeps(figures),
        *_pairing(figures),
        *_labels(figures),
        *(
            "\n".join([f"To remove the bias, for {remedy.goal}:", *remedy.commands(pairs, model)])
            for remedy in (each.within(figures["style"]["balance_within"]) for each in remedies)
        ),
        *(item for topic in topics for item in topic(figures)),
    ]


def shown_measures(figures: Figures) -> Figures:
    """With no reasoning, a reply is its answer, and the parts would only repeat `words`."""
    measures = figures["measures"]
    reasons = any(measures["reasoning_words"][f"{side}_total"] for side in SIDES)
    return {name: each for name, each in measures.items() if reasons or name not in _PARTS}


def shown_groups(figures: Figures) -> list[str]:
    """The columns, with `file` last, and left out where it only repeats `source`."""
    groups = figures["groups"]
    file, source = (
        sorted(str(group | {"value": None}) for group in groups.get(column, ()))
        for column in ("file", "source")
    )
    shown = (column for column in groups if column != "file" or file != source)
    return sorted(shown, key="file".__eq__)


def opposed(figures: Figures, column: str, measure: str) -> tuple[Figures, Figures] | None:
    """Two large groups that clearly lean in opposite ways: toward more, and toward fewer."""
    large = _large_groups(figures, column)
    more, fewer = ([group for group in large if _lean(group[measure]) == way] for way in (1, -1))
    return (more[0], fewer[0]) if more and fewer else None


def unequal(figures: Figures, column: str, measure: str) -> tuple[Figures, Figures] | None:
    """Two large groups that lean so unlike that, balanced together, they would be opposed."""
    large = [g for g in _large_groups(figures, column) if g[measure]["share"] is not None]
    both = product(large, large)
    return next(((a, b) for a, b in both if a[measure]["low"] - b[measure]["high"] > _SLIGHT), None)


def _large_groups(figures: Figures, column: str) -> list[Figures]:
    return [g for g in figures["groups"][column] if g["pairs"] >= _LARGE_GROUP * figures["pairs"]]


def favoured_styles(pairs: int, style: Figures) -> list[str]:
    """The measures beside length that have a clear effect of their own."""
    return [
        name
        for name, each in style["effects"].items()
        if name not in (*LENGTHS, "tokens")
        and each
        and each["pairs"] >= _NOTABLE * pairs
        and _lean({"share": each["wins"], "low": each["wins_low"], "high": each["wins_high"]})
    ]


def has_reasoning(figures: Figures) -> bool:
    reasoning = figures["measures"]["reasoning_words"]
    return bool(reasoning["more"] + reasoning["fewer"] >= 5 * _NOTABLE * figures["pairs"])


def _leans_with_reasoning(figures: Figures) -> bool:
    leans = (_lean(figures["measures"][name]) for name in ("words", *_PARTS))
    return has_reasoning(figures) and (any(leans) or bool(figures["style"]["balance_within"]))


def _remedies(figures: Figures) -> list[Remedy]:
    remedies = _remedies_for_pairs(figures)
    if not (remedies and _can_pair_evenly(figures)):
        return remedies
    if figures["with_three_replies"] < _MOST * figures["pairs"] and figures["pairing"] != "all":
        return remedies
    if figures["style"]["balance_within"]:  # One set of prices would leave each group uneven.
        return remedies
    return [each.and_style(figures["style"]["balance_on"]) for each in FROM_SCORES]


def _remedies_for_pairs(figures: Figures) -> list[Remedy]:
    words, style = figures["measures"]["words"], figures["style"]
    if style["balance_on"] and style["balanced_pairs"] >= _FEWEST_BALANCED:
        of_length = (POLICY_THAT_REASONS if has_reasoning(figures) else POLICY, REWARD_MODEL)
        return [remedy.and_style(style["balance_on"]) for remedy in of_length]
    if has_reasoning(figures):  # POET leaves reasoning whole, and balancing evens both parts.
        can_balance = figures["balanced_pairs"] >= _FEWEST_BALANCED
        return (
            [POLICY_THAT_REASONS, REWARD_MODEL]
            if _leans_with_reasoning(figures) and can_balance
            else []
        )
    if not (_lean(words) or style["balance_within"]):
        return []
    unmatched = sum(abs(gaps["more"] - gaps["fewer"]) for gaps in words["gaps"])
    return [POLICY, REWARD_MODEL_OF_ALL_PAIRS if unmatched > figures["pairs"] / 2 else REWARD_MODEL]


def _lean(comparison: Figures) -> int:
    """1 where the chosen side clearly has more, -1 where it clearly has fewer, and else 0."""
    if comparison["share"] is None or abs(comparison["share"] - 0.5) < _SLIGHT:
        return 0
    return int(comparison["low"] > 0.5) - int(comparison["high"] < 0.5)


def _length(figures: Figures) -> Iterator[str]:
    words = figures["measures"]["words"]
    if words["share"] is None:
        yield "Both sides of every pair have as many words, so there is no bias in words."
        return
    interval = f"{words['low']:.1%} to {words['high']:.1%}"
    if lean := _lean(words):
        winner, share = ("longer", words["share"]) if lean > 0 else ("shorter", 1 - words["share"])
        yield (
            f"The {winner} response wins {share:.1%} of the pairs of unequal length, so a model "
            "can score that well by counting words."
        )
    elif words["high"] - words["low"] > _WIDE:
        yield (
            "There are too few prompts to tell whether length decides: the longer response could "
            f"win anywhere from {interval} of the time."
        )
    else:
        yield (
            f"Overall, length says little about the label: the longer response wins {interval} "
            "of the pairs of unequal length."
        )


def _parts(figures: Figures) -> Iterator[str]:
    for name, part in _PARTS.items() if has_reasoning(figures) else ():
        if lean := _lean(measure := figures["measures"][name]):
            winner, share = (
                ("longer", measure["share"]) if lean > 0 else ("shorter", 1 - measure["share"])
            )
            yield f"The {winner} {part} wins {share:.1%} of the pairs in which its length differs."
    if _leans_with_reasoning(figures):
        kept = figures["balanced_pairs"]
        yield _keeping(figures, "both parts", kept)


def scorers_of(figures: Figures) -> list[str]:
    return list(figures["labels"]["scorers"]) if figures["labels"] else []


def _can_pair_evenly(figures: Figures) -> bool:
    return bool(figures["with_three_replies"] and figures["pairing"] != "even")


def _pairing(figures: Figures) -> Iterator[str]:
    if _can_pair_evenly(figures):
        yield (
            f"{figures['with_three_replies']:,} prompts have three replies or more. --pairing even "
            "picks each one's pair so that length does not predict the label, and drops no prompt."
        )


def _labels(figures: Figures) -> Iterator[str]:
    if not (labels := figures["labels"]) or not labels["disputed"]:
        return
    names, (before, after) = scorers_of(figures), labels["longer_wins"].values()
    advice = (
        f"The scores in {', '.join(names)} dispute {_pairs(labels['disputed'])}. To drop them, "
        f"prepare with --check-labels {','.join(names)}."
    )
    if before is not None and after is not None and abs(after - before) >= _NOTABLE:
        advice += f" The longer reply would then win {after:.1%}, and not {before:.1%}."
        advice += " So add --balance." if abs(after - 0.5) > abs(before - 0.5) else ""
    yield advice


def _cautions(figures: Figures) -> Iterator[str]:
    return (f"{caution}." for caution in figures["cautions"])


def _groups(figures: Figures) -> Iterator[str]:
    within, balanced = figures["style"]["balance_within"], figures["style"]["balance_on"] or LENGTHS
    for column, name in product(shown_groups(figures), shown_measures(figures)):
        if name not in ("tokens", *scorers_of(figures)) and (
            groups := opposed(figures, column, name)
        ):
            finding = f"runs both ways by {column}, which the overall figure hides"
        elif column == within and name in balanced and (groups := unequal(figures, column, name)):
            finding = f"differs by {column}, so balancing all pairs together would leave it in each"
        else:
            continue
        shares = (f"{each[name]['share']:.1%} in {_quoted(each['value'])}" for each in groups)
        yield (
            f"The bias {finding}: the response with more {measure_of(name).unit} wins "
            f"{' and '.join(shares)}."
        ) + (f" Balancing in each {within} leaves that in." if within not in (column, None) else "")


def _excluding(figures: Figures, given: Sequence[str] = ()) -> list[str]:
    """The flags that keep the evaluation sets' prompts out of training."""
    names = [each["name"] for each in figures["eval_sets"] if each["pairs"]]
    flags = [word for name in names for word in ("--exclude-prompts", name)]
    is_near = flags and figures["exclude_match"] != "exact" and "--exclude-match" not in given
    return flags + (["--exclude-match", figures["exclude_match"]] if is_near else [])


def _overlap(figures: Figures) -> Iterator[str]:
    for overlap in figures["eval_sets"]:
        if overlap["pairs"]:
            flags = shlex.join(_excluding(figures | {"eval_sets": [overlap]}))
            yield (
                f"{overlap['name']} shares prompts with {_pairs(overlap['pairs'])}, so scores on "
                f"it would flatter the model. Prepare with {flags}."
            )


def _styles(figures: Figures) -> Iterator[str]:
    style = figures["style"]
    for first, second in style["alike"]:
        yield (
            f"{first} and {second} nearly always differ together, so the fit cannot tell their "
            "effects apart. Leave one out with --on."
        )
    if favoured := favoured_styles(figures["pairs"], style):
        wins = {measure_of(name).unit: style["effects"][name]["wins"] for name in favoured}
        tastes = (
            f"{'more' if chance > 0.5 else 'fewer'} {unit} ({max(chance, 1 - chance):.1%})"
            for unit, chance in wins.items()
        )
        yield f"With all else equal, the winner tends to have {', '.join(tastes)}. " + (
            "A method for length alone leaves that in."
            if style["balance_on"]
            else "Yet the pairs are as even in that as balancing can make them."
        )
    if innocent := [
        MEASURES[name].unit
        for name in FORMATTING
        if (effect := style["effects"].get(name))
        and name not in favoured
        and effect["pairs"] >= _NOTABLE * figures["pairs"]
        and name not in style["balance_on"]
        and _lean(figures["measures"][name]) > 0
    ]:
        yield (
            f"The winner tends to have more {', '.join(innocent)}, but no clear effect is left of "
            "that once the other measures are held equal."
        )


def _what_balancing_keeps(figures: Figures) -> Iterator[str]:
    style = figures["style"]
    if style["balance_on"]:
        kept, within = style["balanced_pairs"], style["balance_within"]
        what = f"on {','.join(style['balance_on'])}{f' in each {within}' if within else ''}"
        yield _keeping(figures, what, kept)


def _keeping(figures: Figures, what: str, kept: int) -> str:
    verb = "change the weights, where dropping would keep" if figures["weighted"] else "keep"
    too_few = _TOO_FEW if kept < _FEWEST_BALANCED else ""
    return f"Balancing {what} would {verb} {_pairs(kept)} of {figures['pairs']:,}.{too_few}"


def _faults(figures: Figures) -> Iterator[str]:
    dropped = {why: count for why, count in figures["dropped"].items() if why not in _ASKED_FOR}
    if both_ways := dropped.get("contradictory_labels"):
        yield (
            f"{both_ways:,} rows are votes on pairs with no majority for either reply, and prepare "
            "drops them all."
        )
    total = sum(dropped.values())
    if total >= 5 * _NOTABLE * (total + figures["pairs"]):
        reason = max(dropped, key=dropped.__getitem__)
        meaning = warning(reason, dropped[reason]) if reason in REASONS else reason
        yield f"Reading and cleaning drop {total:,}. Check the commonest reason: {meaning}."


def _tokens(figures: Figures) -> Iterator[str]:
    tokenizing = figures["tokenizing"]
    if tokenizing is None:
        yield "Add --tokenizer NAME to see what --max-length would drop and what POET would cut."
        return
    pairs, limit, poet = tokenizing["pairs"], tokenizing["max_length"], tokenizing["poet"]
    if (lost := figures["pairs"] - pairs) >= _NOTABLE * figures["pairs"]:
        yield f"Tokenizing would drop {_pairs(lost)}: {', '.join(tokenizing['dropped'])}."
    if not pairs:
        return
    if (too_long := sum(limit["dropped"].values())) > _NOTABLE * pairs:
        yield (
            f"--max-length {limit['tokens']} would drop {too_long / pairs:.1%} of the pairs, or "
            f"{sum(limit['dropped_after_poet'].values()) / pairs:.1%} after POET. A limit of "
            f"{tokenizing['longer_side']['p99']} would keep at least 99%."
        )
    tokens = figures["measures"]["tokens"]
    share_cut = poet["tokens_cut"] / (tokens["chosen_total"] + tokens["rejected_total"])
    identical = poet["dropped"].get("identical_after_cut", 0)
    caution = (
        " Those differ only past the shorter side's end, so POET may not suit this data."
        if identical >= 5 * _NOTABLE * pairs
        else ""
    )
    yield (
        f"POET would cut {share_cut:.1%} of the response tokens, and leave "
        f"{_pairs(identical) if identical else 'no pair'} with identical sides.{caution}"
    )


def _pairs(count: int) -> str:
    return f"{count:,} pair{'' if count == 1 else 's'}"


def _quoted(value: str | None) -> str:
    return "rows with no value" if value is None else repr(value[:60])
