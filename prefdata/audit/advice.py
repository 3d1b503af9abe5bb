"""A few sentences that follow from `inspect`'s figures, the most pressing first."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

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
from prefdata.support.terminal import for_a_shell
from prefdata.table.conversation import LENGTHS
from prefdata.table.measures import FORMATTING, MEASURES, measure_of
from prefdata.tokens.template import NO_TEMPLATE

Figures = dict[str, Any]

LEFT_TO_THE_USER = ("--check-labels", "--near-duplicates", "--map")  # No advised command has these.
_SLIGHT = 0.03  # A share this near to a half is not worth a method, however sure it is.
_NOTABLE = 0.01  # Of all pairs.
_WIDE = 0.2
_MOST = 0.8
_LARGE_GROUP = 0.05  # Of all pairs. Among many small groups, some lean each way by chance.
_FEWEST_BALANCED = 20
_TOO_FEW = " That is too few to train on: find more pairs that go against the bias."
_HELD_OUT = (
    "These are a prepared folder's held-out pairs, which are neither balanced nor cut. For the "
    "training pairs, inspect the folder by itself, with no flags for reading or selecting."
)
_ASKED_FOR = {name for name, reason in REASONS.items() if reason.is_asked_for}
_PARTS = {"reasoning_words": "reasoning", "answer_words": "answer"}


def advise(figures: Figures, pairs: Sequence[str] = ("PAIRS",), model: str = "MODEL") -> list[str]:
    """Lines after an item's first are commands, for the input `pairs` and the starting `model`."""
    if not figures["pairs"]:
        problem = "No pair is usable. Check the layout, and the reasons why pairs were dropped."
        return [problem, *_cautions(figures)]
    topics = (_cautions, _overlap, _faults, _tokens)
    pairs, remedies = as_prepared(figures, pairs), _remedies(figures)
    others = (f for f in figures["findings"] if f["kind"] in ("shortcut", "junk"))
    return [
        *([_HELD_OUT] if figures["held_out"] else []),
        *(each["sentence"] for each in others),
        *_length(figures),
        *_parts(figures),
        *_styles(figures),
        *_groups(figures),
        *_what_balancing_keeps(figures),
        *_pairing(figures),
        *_labels(figures),
        *(
            "\n".join([f"To remove the bias, for {remedy.goal}:", *remedy.commands(pairs, model)])
            for remedy in remedies
        ),
        *(item for topic in topics for item in topic(figures)),
    ]


def notes_on(figures: Figures) -> list[str]:
    """The advice that no finding gives, and that should not wait for the details."""
    topics = (_cautions, _pairing, _faults, *([_tokens] if figures["tokenizing"] else []))
    return [item for topic in topics for item in topic(figures)] if figures["pairs"] else []


def commands(figures: Figures, pairs: Sequence[str], model: str) -> dict[str, Any] | None:
    """The one that makes shards, for any objective; and the one that makes a file of text."""
    is_mended = (
        flags[0] not in LEFT_TO_THE_USER
        if (flags := each["remedy"]["flags"])
        else each["remedy"]["sentence"].startswith("prepare ")  # Which does it by itself.
        for each in figures["findings"]
    )
    if not any(is_mended) or figures["held_out"] or figures["prepared"]:
        return None
    pairs, mend = as_prepared(figures, pairs), figures["remedy"]
    remedies = _remedies(figures) or [Remedy("", for_a_shell(mend["flags"]), "")]
    of_text = remedies[-1]
    if "--poet" in of_text.prepare:  # A file of text cannot be cut.
        of_text = _mending(REWARD_MODEL, figures)
    keeps_any = mend["pairs"] or _is_best_paired_evenly(figures)
    text = of_text.as_text(pairs) if keeps_any else None
    return {"shards": remedies[0].commands(pairs, model)[0], "text": text}


def treatments(figures: Figures) -> list[str]:
    """The flags of each remedy that is advised; or with none, of the usual ones."""
    mend, remedies = figures["remedy"], _remedies(figures)
    if remedies and "--poet" in remedies[-1].prepare and mend["pairs"] >= _FEWEST_BALANCED:
        remedies.append(_mending(REWARD_MODEL, figures))
    usual = [REWARD_MODEL] if has_reasoning(figures) else [POLICY, REWARD_MODEL]
    if not remedies and mend["flags"]:
        return [for_a_shell(mend["flags"])]
    return list(dict.fromkeys(each.prepare for each in remedies or usual))


def as_prepared(figures: Figures, pairs: Sequence[str]) -> list[str]:
    is_rendered = figures["rendered"] > figures["pairs"] / 2 and "--chat-template" not in pairs
    return [*pairs, *excluding(figures, pairs), *["--chat-template", NO_TEMPLATE] * is_rendered]


class Lean(NamedTuple):
    """A bias in length or in a style."""

    measure: str
    sentence: str
    way: int  # 1 if the side with more wins.
    pairs: int  # That differ in it.
    level: float
    within: str | None
    is_overall: bool = True


def leans_in(figures: Figures) -> Iterator[Lean]:
    style, measures = figures["style"], figures["measures"]
    within, of_parts = style["balance_within"], _PARTS if has_reasoning(figures) else {}

    def of(name: str, sentence: str, comparison: Figures, *, is_overall: bool = True) -> Lean:
        share, pairs = comparison["share"], comparison["more"] + comparison["fewer"]
        way, level = 1 if share > 0.5 else -1, max(share, 1 - share)
        return Lean(name, sentence, way, pairs, level, within, is_overall)

    for name in ("words", *of_parts):
        if _lean(measures[name]):
            yield of(name, _winner(measures[name], of_parts.get(name)), measures[name])
    for name in favoured_styles(figures["pairs"], style) if style["balance_on"] else ():
        wins = style["effects"][name]["wins"]
        sentence = (
            f"With all else equal, the reply with {'more' if wins > 0.5 else 'fewer'} "
            f"{measure_of(name).unit} wins {max(wins, 1 - wins):.1%} of the time."
        )
        yield of(name, sentence, measures[name] | {"share": wins})
    for column, name in product(shown_groups(figures), shown_measures(figures)):
        if name not in ("tokens", *scorers_of(figures)) and (
            groups := opposed(figures, column, name)
        ):
            sentence = _of_groups(f"runs both ways by {column}", name, groups)
            yield of(name, sentence, groups[0][name], is_overall=False)


def _winner(measure: Figures, part: str | None) -> str:
    winner = "longer" if measure["share"] > 0.5 else "shorter"
    share = max(measure["share"], 1 - measure["share"])
    if part:
        return f"The {winner} {part} wins {share:.1%} of the pairs in which its length differs."
    return (
        f"The {winner} response wins {share:.1%} of the pairs of unequal length, so a model can "
        "score that well by counting words."
    )


def _of_groups(finding: str, name: str, groups: tuple[Figures, Figures]) -> str:
    shares = (f"{each[name]['share']:.1%} in {_quoted(each['value'])}" for each in groups)
    return (
        f"The bias {finding}: the response with more {measure_of(name).unit} wins "
        f"{' and '.join(shares)}."
    )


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
    """For a policy, and then for a reward model."""
    mend, words = figures["remedy"], figures["measures"]["words"]
    if figures["held_out"] or figures["prepared"] or not mend["balance_on"]:
        return []
    can_balance = mend["pairs"] >= _FEWEST_BALANCED
    unmatched = sum(abs(gaps["more"] - gaps["fewer"]) for gaps in words["gaps"])
    if _is_best_paired_evenly(figures):
        remedies = list(FROM_SCORES)
    elif has_reasoning(figures):  # POET leaves reasoning whole, and balancing evens both parts.
        remedies = [POLICY_THAT_REASONS, REWARD_MODEL] * can_balance
    elif _needs_balancing(mend) and can_balance:
        remedies = [POLICY, REWARD_MODEL]
    else:
        is_costly = unmatched > figures["pairs"] / 2 or not can_balance
        figures = figures | {"remedy": mend | {"balance_on": []}}
        remedies = [POLICY, REWARD_MODEL_OF_ALL_PAIRS if is_costly else REWARD_MODEL]
    return [_mending(each, figures) for each in remedies]


def _needs_balancing(mend: Figures) -> bool:
    """Whether POET alone would not do. After a removal, only the balanced pairs were searched."""
    on = set(mend["balance_on"])
    return bool(on - set(LENGTHS) or (on and "--remove" in mend["flags"]))


def _mending(remedy: Remedy, figures: Figures) -> Remedy:
    mend = figures["remedy"]
    if _needs_balancing(mend):
        remedy = remedy.and_style(mend["balance_on"])
    return remedy.within(mend["balance_within"]).after(mend["flags"])


def _is_best_paired_evenly(figures: Figures) -> bool:
    """It cannot even each group by itself, or what a removal leaves."""
    mend = figures["remedy"]
    most = figures["with_three_replies"] >= _MOST * figures["pairs"] or figures["pairing"] == "all"
    is_plain = not mend["balance_within"] and "--remove" not in mend["flags"]
    return _can_pair_evenly(figures) and most and is_plain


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
    if _lean(words):
        yield _winner(words, None)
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
        if _lean(measure := figures["measures"][name]):
            yield _winner(measure, part)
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
        advice += " So balance them too." if abs(after - 0.5) > abs(before - 0.5) else ""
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
        yield _of_groups(finding, name, groups) + (
            f" Balancing in each {within} leaves that in." if within not in (column, None) else ""
        )


def excluding(figures: Figures, given: Sequence[str] = ()) -> list[str]:
    """The flags that keep the evaluation sets' prompts out of training."""
    shared = [each for each in figures["eval_sets"] if each["exact_pairs"] + each["near_pairs"]]
    flags = [word for each in shared for word in ("--exclude-prompts", each["name"])]
    is_near = any(each["near_pairs"] for each in shared) and "--exclude-match" not in given
    return flags + ["--exclude-match", "ngrams"] * is_near


def _overlap(figures: Figures) -> Iterator[str]:
    for overlap in figures["eval_sets"]:
        if pairs := overlap["exact_pairs"] + overlap["near_pairs"]:
            flags = for_a_shell(excluding(figures | {"eval_sets": [overlap]}))
            yield (
                f"{overlap['name']} shares prompts with {_pairs(pairs)}, so scores on it would "
                f"flatter the model. Prepare with {flags}."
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
        if not figures["prepared"]:
            yield "Add --tokenizer NAME to see what --max-length would drop and POET would cut."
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
