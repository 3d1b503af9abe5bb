"""Options that might read a file, each with what would have to be true for it to be right."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from itertools import combinations
from os.path import commonprefix

from prefdata.io.fields import Field
from prefdata.io.limits import BadRow
from prefdata.io.values import label_of, number_of
from prefdata.layouts import LAYOUTS, match_roles
from prefdata.layouts.labels import is_flag_word, is_label_word, is_tie
from prefdata.layouts.options import ReadOptions
from prefdata.recognition.contents import Contents, holds_its_prompt, is_number
from prefdata.recognition.sample import SIDE_ROLES, Sample

_MOST_TEXTS = 20
_COUNTINGS: list[tuple[str, ...]] = [("0", "1"), ("1", "2")]
_PARTNERS = {"0": "1", "1": "0", "2": "1", "true": "false", "false": "true", "a": "b", "b": "a"}


@dataclass(frozen=True)
class Guess:
    conditions: tuple[str, ...]
    columns: Mapping[str, str] = field(default_factory=dict)
    winner_values: tuple[str, ...] = ()
    layout: str | None = None

    def applied_to(self, options: ReadOptions) -> ReadOptions:
        return replace(
            options,
            layout=self.layout or options.layout,
            columns=tuple(sorted({**dict(options.columns), **self.columns}.items())),
            winner_values=self.winner_values or options.winner_values,
        )

    def followed_by(self, later: "Guess") -> "Guess | None":
        """Both guesses, unless the later one takes back part of this one."""
        if self.columns.keys() & later.columns.keys() or (
            self.winner_values and later.winner_values
        ):
            return None
        return Guess(
            self.conditions + later.conditions,
            {**self.columns, **later.columns},
            self.winner_values or later.winner_values,
            self.layout or later.layout,
        )

    def __str__(self) -> str:
        flags = ["--layout", self.layout] if self.layout else []
        for role, name in self.columns.items():
            flags += ["--column", f"{role}={name}"]
        if values := ",".join(self.winner_values):  # Apart, a negative value would be a flag.
            flags += (
                [f"--winner-values={values}"] if values[0] == "-" else ["--winner-values", values]
            )
        return f"Pass {shlex.join(flags)} if {', and '.join(self.conditions)}."


def guess(condition: str, **columns: str) -> Guess:
    return Guess((condition,), columns)


def layouts(sample: Sample) -> Iterator[Guess]:
    """For columns that fit no layout, or whose contents do not suit their roles."""
    named = _named_roles(sample)
    yield from _ratings(sample)
    yield from _lists(sample, named)
    yield from _two_sides(sample, named)


def prompts(sample: Sample, among: Sequence[Contents]) -> Iterator[Guess]:
    texts = [each for each in among if each.is_chat or (each.is_side and each.is_prose)]
    for each in sorted(texts, key=lambda each: not each.is_named_as_prompt)[:3]:
        yield guess(f"`{each.name}` is the prompt", prompt=each.name)
    sides = sample.contents_of(*SIDE_ROLES)
    if any(side.all_are(holds_its_prompt) for side in sides) or start_alike(sides, 2):
        yield guess("the responses start with their prompt", prompt="")


def verdicts(sample: Sample, responses: Contents) -> Iterator[Guess]:
    """What might put a list of responses in order."""
    others = [each for each in sample.everything if each.name != responses.name]
    numbers = [e for e in others if e.all_list(lambda v: is_number(v) or is_flag_word(v))]
    for each in sorted(numbers, key=lambda each: not each.is_named_as_score)[:3]:
        if not each.is_named_as_rank:
            yield guess(f"a higher `{each.name}` is better", scores=each.name)
        is_unclear = not (each.is_named_as_score or each.all_list(is_flag_word))
        if each.is_named_as_rank or is_unclear:
            yield guess(f"a lower `{each.name}` is better", ranks=each.name)
        if (each.is_named_as_rank or is_unclear) and any(map(each.lists_places, (0, 1))):
            yield guess(f"`{each.name}` lists the responses' places, best first", order=each.name)
    labels = _labels(others)
    for label in labels:
        if not label.is_named_as_worse:
            yield guess(f"`{label.name}` names the best response", winner=label.name)
    if not any(each.is_named_as_score or each.is_named_as_worse for each in (*numbers, *labels)):
        off = {"winner": ""} if any(label.is_label for label in labels) else {}
        yield Guess((f"`{responses.name}` lists the best response first",), off, layout="ranked")


def meanings(sample: Sample) -> Iterator[Guess]:
    """What the values of a label might mean."""
    (label,) = sample.contents_of("winner")
    names = [f"`{each.name}`" for each in sample.contents_of("response_a", "response_b")]
    first, second = names or ("the first response", "the second")
    seen = sorted({label_of(value) for value in label.values if not is_tie(value)})
    if any(isinstance(value, list | dict) for value in label.values):
        return
    lists = (value for each in sample.contents_of("responses") for value in each.values)
    are_many = any(isinstance(value, list) and len(value) > 2 for value in lists)
    for values in _COUNTINGS if are_many else _readings(seen):
        spoken = [v.replace("<", "less than ").replace(">", "more than ") for v in values]
        tie = f" ({spoken[2]} is a tie)" if values[2:] else ""
        yield Guess((f"{spoken[0]} means {first} and {spoken[1]} {second}{tie}",), {}, values)
    if sample.layout == "ranked" and not sample.is_given("winner"):
        condition = f"`{label.name}` is no label, and the best response comes first"
        yield Guess((condition,), {"winner": ""}, layout="ranked")


def _readings(seen: list[str]) -> list[tuple[str, ...]]:
    if seen == ["1"]:
        return [("1", "0"), ("0", "1"), ("1", "2")]
    if len(seen) == 1 and seen[0] in _PARTNERS:
        seen = sorted([*seen, _PARTNERS[seen[0]]])
    if seen == ["0", "1", "2"]:
        return [("0", "1", "2"), ("1", "2", "0"), ("1", "0", "2")]
    numbers = [number_of(value, "") or 0.0 for value in seen] if all(map(is_number, seen)) else []
    is_scale = any(number < 0 or not number.is_integer() for number in numbers) or len(numbers) > 2
    if not is_scale:
        is_plain = len(seen) == 2 and not any(re.search(r"[,|]", value) for value in seen)
        return [(seen[0], seen[1]), (seen[1], seen[0])] if is_plain else []
    low, high = min(numbers), max(numbers)
    middle = f"{0 if low < 0 else 0.5 if high <= 1 else 1.5 if high <= 2 else (low + high) / 2:g}"
    scales: list[tuple[str, ...]] = [
        (f"{a}{middle}", f"{b}{middle}", middle) for a, b in ("<>", "><")
    ]
    return scales + ([("0", "1", "-1"), ("1", "0", "-1")] if seen == ["-1", "0", "1"] else [])


def _named_roles(sample: Sample) -> dict[str, Field]:
    """The roles that the columns' names suggest, in whichever layout."""
    named: dict[str, Field] = {}
    for layout in ("ranked", "winner", "pairs"):
        try:
            named |= match_roles(LAYOUTS[layout], tuple(sample.records[0]), sample.options)
        except BadRow:
            return {}
    return named


def _ratings(sample: Sample) -> Iterator[Guess]:
    """Trying these shows whether any rows share a prompt."""
    numbers = [c for c in sample.columns if c.all_are(lambda v: is_number(v) or is_flag_word(v))]
    for each in sorted(numbers, key=lambda each: not (each.is_score or each.is_label))[:6]:
        if each.is_score or (each.could_be_label and not each.is_named_as_index):
            role, end = ("rank", "lower") if each.is_named_as_rank else ("score", "higher")
            condition = f"a {end} `{each.name}` marks the better of the rows with one prompt"
            yield guess(condition, **{role: each.name})


def _lists(sample: Sample, named: dict[str, Field]) -> Iterator[Guess]:
    sides = {named[role].column for role in ("chosen", "rejected") if role in named}
    lists = [e for e in sample.everything if e.is_responses and e.field.column not in sides]
    outermost = [e for e in lists if not any(e.name.startswith(f"{o.name}.") for o in lists)]
    for each in outermost[:2]:
        found = guess(f"`{each.name}` lists the responses", responses=each.name)
        if "prompt" in named:
            yield found
            continue
        others = [other for other in sample.everything if other.field.column != each.field.column]
        whole = each.all_list(holds_its_prompt)
        inside = [guess("they start with their prompt", prompt="")] if whole else []
        for prompt in [*inside, *prompts(sample, others)][:2]:
            yield from filter(None, [found.followed_by(prompt)])


def _two_sides(sample: Sample, named: dict[str, Field]) -> Iterator[Guess]:
    roles = {found.column: role for role, found in named.items()}
    shared = ("prompt", "input", "system", "tools")
    texts = [
        each
        for each in sample.everything
        if each.is_side
        and (roles.get(each.name) not in shared or each.all_are(holds_its_prompt))
        and (not each.is_label or roles.get(each.name) in SIDE_ROLES)
    ][:_MOST_TEXTS]
    # Where each side has a copy of the prompt, neither copy is a response.
    copies = [each for a, b in combinations(texts, 2) if a.values == b.values for each in (a, b)]
    if len(others := [each for each in texts if each not in copies]) > 1:
        texts = others
    if len(texts) < 2:
        return
    opener = None if "prompt" in named or copies else next((t for t in texts if t.is_prose), None)

    def likelihood(pair: tuple[Contents, Contents]) -> tuple[float, ...]:
        return (
            len({roles.get(each.field.column) for each in pair}.intersection(SIDE_ROLES)),
            sum(each.is_prose or each.is_chat for each in pair),
            -sum(each.is_named_as_prompt for each in pair),
            opener not in pair,
            likeness(pair[0].name, pair[1].name),
        )

    one, other = max(combinations(texts, 2), key=likelihood)
    if (one.is_prose or one.is_chat) != (other.is_prose or other.is_chat):
        return
    found = [roles.get(each.field.column) for each in (one, other)]
    if "chosen" in found or "rejected" in found:
        is_in_order = found[0] == "chosen" or found[1] == "rejected"
        yield _in_order(one, other, named) if is_in_order else _in_order(other, one, named)
        return
    if found[0] == "response_b" or found[1] == "response_a":
        one, other = other, one
    sides = _news({"response_a": one, "response_b": other}, named)
    rest = [each for each in sample.everything if each not in (one, other, *copies)]
    if "winner" in named and sample.known:
        yield guess(f"`{one.name}` is the first response and `{other.name}` the second", **sides)
        return
    scores = paired_scores(rest, one, other)
    labels = _labels([each for each in rest if not any(each in pair for pair in scores)])
    for label in labels:
        condition = f"`{label.name}` says which of `{one.name}` and `{other.name}` is better"
        if not label.is_named_as_worse:
            yield guess(condition, **sides, winner=label.name)
            continue
        for values in _readings(sorted({label_of(v) for v in label.values if not is_tie(v)})):
            condition = f"`{label.name}` is {values[0]} where `{one.name}` is the better"
            yield Guess((condition,), {**sides, "winner": label.name}, values)
    for a, b in scores:
        condition = (
            f"`{a.name}` scores `{one.name}` and `{b.name}` `{other.name}`, higher being better"
        )
        yield guess(condition, **sides, score_a=a.name, score_b=b.name)
    if not scores and not any(e.is_named_as_label or e.all_are(_is_word) for e in labels):
        for better, worse in ((one, other), (other, one)):
            if worse.is_named_as_worse or not better.is_named_as_worse:
                yield _in_order(better, worse, named)


def _is_word(label: object) -> bool:
    return is_label_word(label) and not is_number(label)


def _in_order(better: Contents, worse: Contents, named: dict[str, Field]) -> Guess:
    condition = f"`{better.name}` is always a better response than `{worse.name}`"
    return guess(condition, **_news({"chosen": better, "rejected": worse}, named))


def _news(roles: dict[str, Contents], named: dict[str, Field]) -> dict[str, str]:
    """The roles that the columns' names do not give already."""
    return {role: each.name for role, each in roles.items() if named.get(role) != each.field}


def _labels(among: Sequence[Contents]) -> list[Contents]:
    """Those that are named so; failing those, any whose values would do."""
    few = [each for each in among if len({label_of(value) for value in each.values}) <= 3]
    named = [e for e in among if e.is_label or (e.is_named_as_label and e in few and e.is_side)]
    others = (
        e for e in among if e.could_be_label and not (e.is_named_as_score or e.is_named_as_index)
    )
    return (named or [each for each in others if not each.name[-1].isdigit()])[:3]


def paired_scores(among: Sequence[Contents], *sides: Contents) -> list[tuple[Contents, Contents]]:
    """Numbers whose names differ as two responses' do, like `r_left` beside `text_left`."""
    marks = sides and _difference(*(side.name for side in sides))
    numbers = [each for each in among if each.all_are(is_number)][:_MOST_TEXTS]
    pairs = [(a, b) for a in numbers for b in numbers if _difference(a.name, b.name) == marks]
    return sorted(pairs, key=lambda pair: not pair[0].is_named_as_score)[:3]


def _difference(one: str, other: str) -> tuple[set[str], set[str]]:
    first, second = (set(re.findall(r"[^\W\d_]+|\d+", name.casefold())) for name in (one, other))
    return first - second, second - first


def likeness(one: str, other: str) -> float:
    return SequenceMatcher(None, one, other).ratio()


def start_alike(sides: Sequence[Contents], characters: int) -> bool:
    """Whether the two sides of most rows are texts that share this many first characters."""
    rows = list(zip(*(side.values for side in sides), strict=False))
    texts = (row for row in rows if all(isinstance(side, str) for side in row))
    return 2 * sum(len(commonprefix(row)) >= characters for row in texts) > len(rows)
