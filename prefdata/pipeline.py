"""The Python API: lazy, immutable pipelines of pairs as text."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, Literal

import polars as pl

from prefdata.engine.executors import Resources
from prefdata.engine.plan import Census, Plan, Step
from prefdata.engine.questions_in import questions_in
from prefdata.errors import PrefdataError, require, require_choice
from prefdata.exports.text_files import write_text_files
from prefdata.exports.text_formats import FORMATS, TRL, how_to_load
from prefdata.exports.text_rows import drop_uncarried
from prefdata.layouts import LAYOUTS, ROLES
from prefdata.layouts.options import ReadOptions
from prefdata.lazy import Pipeline, Rows, log_drops
from prefdata.llm.server import Server
from prefdata.scorers.functions import FunctionScorer
from prefdata.scorers.judge import Judge, planned_usage
from prefdata.sources.inputs import names_among
from prefdata.sources.selection import Selection
from prefdata.steps.balance import balance_pairs, count_cells, share_cells
from prefdata.steps.check_labels import check_labels, count_margins, share_scales
from prefdata.steps.clean import drop_unusable
from prefdata.steps.expressions import (
    Expression,
    columns_set_by,
    filter_rows,
    map_rows,
    removing,
    row_expression,
    runs_python,
    texts_among,
)
from prefdata.steps.functions import RowFunction
from prefdata.steps.lift import add_lift_pairs
from prefdata.steps.limit import apply_limit
from prefdata.steps.near import (
    MINHASH_VERSION,
    handle_near_duplicates,
    share_clusters,
    sign_prompts,
)
from prefdata.steps.overlap import Tested, drop_tested
from prefdata.steps.rcbt import add_rcbt_pairs, share_histogram, word_histogram
from prefdata.steps.sample import count_sources, share_sample, take_sample
from prefdata.steps.score import Scorer, add_scores
from prefdata.steps.settings import (
    BalanceSettings,
    CheckSettings,
    CleanSettings,
    LiftSettings,
    LimitSettings,
    NearSettings,
    PromptMatch,
    RcbtSettings,
    SampleSettings,
    SplitSettings,
    TokenizeAndLimitSettings,
    TokenizeInFullSettings,
    TokenizerSettings,
    TokenizeSettings,
)
from prefdata.steps.split import join_openings, list_openings, take_part
from prefdata.steps.tokenize import tokenize_pairs, tokenizer_for, tokenizing_context
from prefdata.steps.user_measures import (
    Definition,
    add_measure,
    count_tokens,
    parsed_measure,
    require_name,
    weigh_pairs,
)
from prefdata.steps.votes import drop_duplicates
from prefdata.support.arguments import checked, keywords_of, takes
from prefdata.support.keywords import in_python
from prefdata.support.settings import filled, part_of
from prefdata.support.storage import StrPath
from prefdata.support.terminal import Progress, printable
from prefdata.table.measures import COUNTED_FROM_TEXT, require_measure
from prefdata.table.schema import PROMPT_MAY_END_AT
from prefdata.tokenized import TokenizedPairs

logger = logging.getLogger(__name__)

OfAPair = Callable[[dict[str, Any]], Any]


@keywords_of(ReadOptions, Selection)
def read(
    *inputs: Any,
    layout: str | None = None,
    columns: Mapping[str, str] | None = None,
    winner_values: str | Sequence[object] = (),
    **settings: Any,
) -> "Pairs":
    """Start a pipeline from files, folders, globs, Hub data sets, frames, tables or lists of dicts.

    Formats and layouts are recognised by their content; `layout` and `columns` (from role to
    column name) override the guess. `config`, `split`, `revision` and `data_dir` pick part of a
    data set, as does a name such as "owner/name:split=test" for that input alone.
    With `responses="trajectory"`, a response is everything after the sides' shared history.
    """
    require_choice("layout", layout or "pairs", LAYOUTS)
    for role in columns or {}:
        require_choice("column role", role, ROLES)
    if isinstance(winner_values, str):
        winner_values = winner_values.split(",")
    options = dataclasses.replace(
        filled(ReadOptions, settings),
        layout=layout,
        columns=tuple(sorted((columns or {}).items())),
        winner_values=tuple(map(str, winner_values)),
    )
    return Pairs(Plan(inputs, filled(Selection, settings), options))


class Pairs(Rows):
    """Pairs as text. A step returns a new pipeline, and leaves this one as it is."""

    _NOT_YET = dict.fromkeys(
        ("poet", "pack", "to_trl"), "works on tokens. Call tokenize(MODEL) first"
    )

    @checked
    def inspect(self, **settings: Any) -> Any:
        """`prefdata.inspect` of these pairs."""
        return import_module("prefdata").inspect(self, **settings)

    @checked
    def head(self, n: int = 5) -> "Pairs":
        """The first `n` pairs. Only as much of the input is read as it takes to find them.

        So an earlier step that looks at all pairs, as `dedup` and `balance` do, sees only those.
        """
        options, step = self._head(n)
        return Pairs(dataclasses.replace(self._plan, options=options).then(step))

    @takes(CleanSettings)
    def clean(self, settings: CleanSettings) -> "Pairs":
        """Drop pairs with an empty prompt or response, identical responses, or equal scores.

        It also removes white space at the ends of a reply, unless the pairs were read verbatim.
        """
        return self._plain(Step("clean", drop_unusable, settings, selects=True))

    @checked
    def dedup(self) -> "Pairs":
        """Keep each pair once, with the label that over half of its rows give it."""
        if repeats(self._plan):
            logger.warning("dedup drops the copies that repeat=True made. Call it before them")
        maps = (step.context["expressions"] for step in self._plan.steps if step.name == "map")
        regroup: Any = "content" if any(map(texts_among, map(columns_set_by, maps))) else None
        return self._plain(Step("dedup", drop_duplicates, selects=True, regroup=regroup))

    @checked
    def filter(self, condition: "pl.Expr | str | OfAPair") -> "Pairs":
        """Keep the pairs for which a function, a polars expression or its SQL text is true.

        A function gets a pair as a dict, with `chosen_text`, `chosen_words` and so on beside it.
        """
        parsed: Expression
        if callable(condition):
            parsed = RowFunction(condition, "keep", is_a_test=True)
        else:
            parsed = row_expression(condition)
        step = Step("filter", filter_rows, context={"condition": parsed}, selects=True)
        return Pairs(self._plan.then(dataclasses.replace(step, runs_once=runs_python([parsed]))))

    @in_python()
    def map(
        self, *columns: "pl.Expr | str | OfAPair", **named: "pl.Expr | str | OfAPair"
    ) -> "Pairs":
        """Set columns as polars' `with_columns` does. Setting `chosen_text` rewrites that reply.

        A function gets a pair as in `filter`. It returns a dict of columns; if named, a value.
        """
        parsed = tuple(map(row_expression, columns))
        parsed += tuple(row_expression(value, name) for name, value in named.items())
        rewritten = texts_among(columns_set_by(parsed))
        require(
            not (rewritten and own_measures(self._plan)),
            "Rewrite the text before measure() and count_tokens(), whose numbers would be stale.",
        )
        require(
            not (rewritten - {"prompt"} and self._plan.last("balance")),
            "Rewrite the replies before balance(), or they may be balanced no longer.",
        )
        context = {"expressions": parsed, "word_counter": self._plan.options.word_counter}
        step = functools.partial(map_rows, reading=self._plan.options)
        return self._plain(Step("map", step, context=context, runs_once=runs_python(parsed)))

    @checked
    def drop_inexact(self, format: str) -> "Pairs":
        """Drop the pairs that this trainer would lose a part of. Do so before balancing."""
        require_choice("format", format, FORMATS)
        return self._plain(
            Step("drop_inexact", drop_uncarried, context={"format": format}, selects=True)
        )

    @checked
    def remove(self, phrase: str) -> "Pairs":
        """Take a stock opener or closer out of the replies, as in "opens:Sure" or "ends:Enjoy!".

        An opener takes the rest of a pleasantry with it, as in "Sure, I can help with that."
        """
        return self.map(*removing(phrase))

    @checked
    def measure(self, name: str, definition: Definition = None) -> "Pairs":
        """Add a measure of your own, as the columns `chosen_NAME` and `rejected_NAME`.

        Give a phrase, as in "opens:Sure", "ends:Enjoy!" or "has:sorry"; or a
        function of a reply's text; or a polars expression, or its SQL, of a reply's `text`,
        `reasoning` or other measures; or two columns, the chosen side's first; or nothing, if the
        data has those two already.
        """
        parsed = parsed_measure(name, definition)
        context = {"measure": name, "expressions": parsed}
        require(name not in own_measures(self._plan), f"These pairs have the measure {name!r}.")
        return self._plain(
            Step("measure", add_measure, context=context, runs_once=runs_python(parsed))
        )

    @takes(TokenizeInFullSettings)
    def count_tokens(self, settings: TokenizeInFullSettings) -> "Pairs":
        """Add the measure `tokens`: how many each side has, with this tokenizer and template."""
        plan, context = self._tokenizing(settings)
        own = part_of(settings, TokenizeSettings)
        return Pairs(plan)._plain(Step("count_tokens", count_tokens, own, context, is_costly=True))

    @checked
    def score(
        self, scorer: Callable[..., Any] | Server, name: str = "rm", *, cache: StrPath | None = None
    ) -> "Pairs":
        """Add a scorer's scores as the measure `name`. The first scorer pairs unlabelled replies.

        A scorer is a `Server`, or a function `f(prompts=..., completions=...)` of lists of chats,
        such as a `RewardModel`. Those two keep their scores on disk. For another function, name a
        file as `cache`, and delete it when the function changes.
        """
        require(
            not (cache and isinstance(scorer, Server)), "Give a Server its own `cache`, a folder."
        )
        own = Judge(scorer) if isinstance(scorer, Server) else FunctionScorer(scorer, name, cache)
        return with_scorer(self, own, name)

    @checked
    def dry_run(self) -> dict[str, int]:
        """The calls and tokens that scoring by a `Server` would take, with none made."""
        return planned_usage(self._plan)

    @takes(CheckSettings)
    def check_labels(self, settings: CheckSettings) -> "Pairs":
        """Drop the pairs whose chosen side the scorers put below the other, on average.

        It leaves held-out pairs as they are, so after a later `split` it checks only the others.
        """
        require(
            not any(step.name == "balance" for step in self._plan.all_steps),
            "Call check_labels() before balance(): scorers have their own taste for length.",
        )
        require(
            not any(step.context.get("part") == "eval" for step in self._plan.all_steps),
            "These pairs are held out, and a check would flatter any model that is like its "
            "scorers. Call check_labels() on the training pairs.",
        )
        census = Census.of(count_margins, share_scales, settings=settings)
        return self._plain(
            Step("check_labels", check_labels, settings, census=census, selects=True)
        )

    @checked
    def weight(self, weight: "pl.Expr | str | OfAPair") -> "Pairs":
        """Multiply each pair's weight in the loss by a column, a function or an expression."""
        if self._plan.last("balance"):
            logger.warning("weights can undo a balance. Call weight() first: balance() heeds them")
        parsed = row_expression(weight, "weight" if callable(weight) else None)
        step = Step("weight", weigh_pairs, context={"expression": parsed}, selects=True)
        return self._plain(dataclasses.replace(step, runs_once=runs_python([parsed])))

    @takes(SampleSettings)
    def sample(self, settings: SampleSettings) -> "Pairs":
        """Keep exactly `size` pairs, drawn at random. With `shares`, that share of each source.

        With shares and no size, it keeps the most that it can with no pair twice; or, if it may
        repeat, the fewest that leave no pair out.
        """
        census = Census.of(count_sources, share_sample, settings=settings)
        most = int(settings.size or 0) * settings.repeat
        step = Step("sample", take_sample, settings, census=census, selects=True, most_rows=most)
        return self._plain(step)

    @takes(NearSettings)
    def near_duplicates(self, settings: NearSettings) -> "Pairs":
        """Find prompts that are nearly the same, by MinHash, and drop or group them."""
        require(
            settings.action == "drop" or not (_split_depth(self._plan) or is_grouped(self._plan)),
            'Call near_duplicates("group") once, before split(), which keeps each group together.',
        )
        census = Census.of(sign_prompts, share_clusters, settings=settings)
        context = {"minhash": MINHASH_VERSION}
        return self._plain(
            Step("near_duplicates", handle_near_duplicates, settings, context, census, selects=True)
        )

    @checked
    def exclude_prompts(self, *inputs: Any, match: PromptMatch = "exact") -> "Pairs":
        """Drop pairs whose first user turn is in these evaluation sets, which it reads now.

        Name a set's split after it, as in "owner/name:split=test". With `match="ngrams"`, a pair
        also goes if over half of a test prompt's words lie in 8-grams that its user turns share.
        """
        context = tested_in(inputs, self._plan).context(match)
        pairs = Pairs(self._plan.with_reads(*names_among(inputs)))
        return pairs._plain(Step("exclude_prompts", drop_tested, context=context, selects=True))

    @takes(SplitSettings)
    def split(self, settings: SplitSettings) -> tuple["Pairs", "Pairs"]:
        """Return the training and the held-out pairs, which share no first user turn.

        The training pairs' shards also hold the held-out pairs, and those kept for fine-tuning.
        """
        depth = _split_depth(self._plan)
        census = Census.of(list_openings, join_openings, settings=settings, depth=depth)
        census = dataclasses.replace(census, only_with=PROMPT_MAY_END_AT)
        checks = [step for step in self._plan.all_steps if step.name == "check_labels"]
        earlier = self._plan.steps[: len(self._plan.steps) - len(checks)]
        require(
            all(step.name == "check_labels" for step in self._plan.steps[len(earlier) :])
            and len(checks) <= len(self._plan.steps),
            "Call split() before check_labels(), which must leave held-out pairs as they are.",
        )
        pairs = Pairs(dataclasses.replace(self._plan, steps=earlier))
        train, held_out = (
            pairs._plain(Step("split", take_part, settings, {"part": part, "depth": depth}, census))
            for part in ("train", "eval")
        )
        return Pairs(train._plan.then(*checks)), held_out

    @takes(BalanceSettings)
    def balance(self, settings: BalanceSettings) -> "Pairs":
        """Drop or weight pairs until the chosen side has more of each measure as often as less.

        That holds in each bin of gap in the first measure, and whatever the others show.
        """
        require_measures(self._plan, settings.measures)
        census = Census.of(count_cells, share_cells, settings=settings)
        return self._plain(Step("balance", balance_pairs, settings, census=census, selects=True))

    @takes(RcbtSettings)
    def rcbt(self, settings: RcbtSettings) -> "Pairs":
        """Add Rc-BT's pairs to each pair, which teach a model to follow word limits."""
        settings = dataclasses.replace(settings, both=settings.adds_both)
        if not (settings.chosen_share and settings.rejected_share):
            lesson = "bad" if settings.chosen_share else "good"
            logger.warning("one arm of Rc-BT alone only teaches that an instruction is %s", lesson)
        census = Census(word_histogram, share_histogram) if settings.draw == "corpus" else None
        step = Step("rcbt", add_rcbt_pairs, settings, census=census, augments=True)
        return Pairs(self._once(step))

    @takes(LiftSettings)
    def lift(self, settings: LiftSettings) -> "Pairs":
        """Add LIFT's pairs, which have one length instruction on both sides."""
        return Pairs(self._once(Step("lift", add_lift_pairs, settings, augments=True)))

    @takes(TokenizeAndLimitSettings)
    def tokenize(self, settings: TokenizeAndLimitSettings) -> "TokenizedPairs":
        """Apply the chat template and tokenizer of a Hub model or a folder, which it loads now.

        A tokenizer of transformers is taken as it is now, with its template and its added tokens.
        """
        plan, context = self._tokenizing(settings)
        step = Step("tokenize", tokenize_pairs, part_of(settings, TokenizeSettings), context)
        limit = Step("limit_length", apply_limit, part_of(settings, LimitSettings))
        return TokenizedPairs(plan.then(step), limit)

    @checked
    def write(
        self,
        out: StrPath,
        *,
        format: str = TRL,
        overwrite: bool = False,
        workers: int | None = 1,
        executor: Literal["local", "ray"] = "local",
        scratch: StrPath | None = None,
        progress: Progress | None = None,
    ) -> list[dict[str, Any]]:
        """Stream the pairs, in order, to a .jsonl or .parquet file, and return their `counts()`.

        The file appears whole or not at all. `workers=None` uses every core. With `format` as
        llamafactory, axolotl, openrlhf, ms-swift, nemo-rl or openai, it is laid out for that
        trainer, and the lines that load it there are printed.
        """
        resources = Resources(workers, executor, scratch, progress)
        counts = write_text_files(self._plan, None, out, overwrite, resources, format)[0].counts[
            :-1
        ]
        log_drops(self._plan, counts)
        if format != TRL:
            print(printable(how_to_load(format, str(out))))
        return counts

    def _tokenizing(self, settings: TokenizerSettings) -> tuple[Plan, dict[str, Any]]:
        tokenizer = tokenizer_for(settings)
        plan = self._plan.with_reads(settings.chat_template)
        if tokenizer.template.is_verbatim:
            plan = plan.reading(verbatim=True)
        return plan, tokenizing_context(tokenizer, plan.options)

    def _plain(self, step: Step) -> "Pairs":
        require(
            not self._plan.is_augmented,
            f"Call {step.name}() before rcbt() and lift(), whose pairs it would spoil.",
        )
        return Pairs(self._plan.then(step))


def ordinary_pairs(source: Any, caller: str) -> Pairs:
    """For the library's own functions: a pipeline of plain text pairs, or any input of `read`."""
    pairs = source if isinstance(source, Pipeline) else read(source)
    if not isinstance(pairs, Pairs):
        raise PrefdataError(f"{caller}() takes pairs as text. Call it before tokenize().")
    require(
        not plan_of(pairs).is_augmented,
        f"{caller}() takes ordinary pairs. Call it before rcbt() and lift().",
    )
    return pairs


def with_scorer(pairs: Pairs, scorer: Scorer, name: str) -> Pairs:
    require_name(name)
    plan = plan_of(pairs)
    require(name not in own_measures(plan), f"These pairs have the measure {name!r}.")
    options = dataclasses.replace(plan.options, scorers=(*plan.options.scorers, name))
    context = {"measure": name, "scorer": scorer}
    step = Step("score", add_scores, context=context, runs_once=True, runs_here=True)
    return Pairs(dataclasses.replace(plan, options=options))._plain(step)


def plan_of(pairs: Pairs) -> Plan:
    """For the library's own functions, which add steps of theirs and run the plan themselves."""
    return pairs._plan


def own_measures(plan: Plan) -> list[str]:
    """The measures that steps have put into columns. A mix has those that all its parts have."""
    of_parts = list(map(own_measures, plan.parts)) or [[]]
    names = [name for name in of_parts[0] if all(name in part for part in of_parts)]
    names += [step.measure for step in plan.steps if step.measure]
    return sorted(dict.fromkeys(names), key="tokens".__eq__)


def own_styles(plan: Plan) -> list[str]:
    """A scorer's verdict is no style, and a model should agree with it."""
    return [name for name in own_measures(plan) if name not in plan.scorers]


def require_measures(plan: Plan, names: Sequence[str]) -> None:
    for name in names:
        require_measure(name, [*COUNTED_FROM_TEXT, *own_measures(plan)])


def repeats(plan: Plan) -> bool:
    return any(step.name == "sample" and step.settings.repeat for step in plan.all_steps)


def is_grouped(plan: Plan) -> bool:
    steps = plan.all_steps
    return any(s.name == "near_duplicates" and s.settings.action == "group" for s in steps)


def _split_depth(plan: Plan) -> int:
    own = sum(step.name == "split" for step in plan.steps)
    return own + max(map(_split_depth, plan.parts), default=0)


def tested_in(inputs: Sequence[Any], training: Plan) -> Tested:
    """The questions of test sets, each a pipeline or an input of `read`."""
    tables = (each.collect() if isinstance(each, Pairs) else each for each in inputs)
    return questions_in(tables, training)
