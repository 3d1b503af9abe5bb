"""`prefdata prepare`."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from prefdata.commands.curating import TOKENS, with_measures
from prefdata.commands.running import RunSettings
from prefdata.commands.selecting import SelectSettings
from prefdata.errors import PrefdataError, require
from prefdata.exports.text_formats import FORMATS, TRL, how_to_load
from prefdata.steps.settings import (
    BalanceSettings,
    CheckSettings,
    LiftSettings,
    PackSettings,
    PoetSettings,
    RcbtSettings,
    SplitSettings,
    TokenizeAndLimitSettings,
    TokenizeInFullSettings,
    WordingFlags,
    seed_setting,
)
from prefdata.support.flags import spelled
from prefdata.support.settings import (
    changed_keys,
    flag,
    included,
    like,
    part_of,
    setting,
    settings_of,
    values_of,
)
from prefdata.support.terminal import for_a_shell, printable, progress_display

if TYPE_CHECKING:
    from prefdata.pipeline import Pairs
    from prefdata.support.storage import Location
    from prefdata.tokenized import PackedPairs

INTERRUPTED = "Interrupted. Run the same command again to resume."

_SELECT, _BALANCE, _TOKENS = "selecting pairs", "balancing", "tokenizing"
_POET, _RCBT, _LIFT = "POET", "Rc-BT", "LIFT"
_FOR_SHARDS = {"poet", "pack_length", "sft_fraction", *settings_of(TokenizeAndLimitSettings)}
_NAMES = ("inputs", "out", "exclude_prompts", "tokenizer", "chat_template")  # They may be paths.
_FOR_COUNTING = settings_of(TokenizeInFullSettings)


@dataclass(frozen=True)
class Settings:
    """Clean, split, debias, tokenize and pack pairs into shards.

    prefdata prepare pairs.jsonl --tokenizer MODEL --poet --out shards
    prefdata prepare pairs.jsonl --tokenizer MODEL --balance --out reward-shards
    prefdata prepare pairs.jsonl --balance --text --out clean.jsonl
    """

    COMMON = (
        "out",
        "text",
        "format",
        "column",
        "eval_fraction",
        "exclude_prompts",
        "tokenizer",
        "max_length",
        "poet",
        "balance",
        "rcbt",
    )

    out: str | None = setting(None, "a folder or an s3:// prefix (required)", metavar="DIR")
    text: bool = setting(
        False,
        "save text pairs, with no tokenizer, to the .jsonl or .parquet file that --out names. "
        "None are held out, unless --eval-fraction is given",
    )
    format: str = setting(TRL, "with --text, the trainer to lay them out for", choices=FORMATS)
    drop_inexact: bool = setting(False, "drop the pairs that this trainer would lose a part of")
    overwrite: bool = setting(False, "replace a finished output")
    card: str | None = setting(
        None, "also write a data card for the Hub, as in shards/README.md", metavar="FILE"
    )
    card_examples: int = setting(0, "show this many pairs in it, and so some of the data's text")
    seed: int = seed_setting()

    selection: SelectSettings = included(group=_SELECT)
    split: SplitSettings = included(group=_SELECT)
    asked_to_hold_out: float | None = setting(None, "", key="eval_fraction")
    filter_last: tuple[str, ...] = setting(
        (), "as --filter, but after near duplicates and --size", metavar="SQL", group=_SELECT
    )
    train_size: int | None = setting(
        None, "after the split, keep exactly this many training pairs, at random", group=_SELECT
    )
    augmented_only: bool = setting(False, "train on Rc-BT's or LIFT's pairs alone", group=_SELECT)

    check_labels: tuple[str, ...] = like(CheckSettings, "by", default=(), group=_SELECT)
    flip_labels: bool = like(CheckSettings, "flip", group=_SELECT)

    balance: bool = setting(
        False,
        "make the chosen side longer as often as shorter; --balance-on implies it",
        group=_BALANCE,
    )
    # The same flag again, to tell --no-balance from no flag at all.
    asked_to_balance: bool | None = setting(None, "", key="balance")
    balance_settings: BalanceSettings = included("balance_", group=_BALANCE)

    tokenize: TokenizeAndLimitSettings = included(group=_TOKENS)
    pack: PackSettings = included("pack_", group=_TOKENS)

    poet: bool = setting(False, "cut both responses to the shorter one's length", group=_POET)
    poet_settings: PoetSettings = included("poet_", group=_POET)
    rcbt: bool = setting(False, "add pairs that vary a length instruction", group=_RCBT)
    rcbt_settings: RcbtSettings = included("rcbt_", group=_RCBT)
    lift: bool = setting(False, "add pairs with one length instruction on both sides", group=_LIFT)
    lift_settings: LiftSettings = included("lift_", group=_LIFT)
    wordings: WordingFlags = included(group=_RCBT)

    running: RunSettings = included(group="running")

    def __post_init__(self) -> None:
        """A method's setting without the method would silently give the baseline."""
        methods = {
            "poet": self.poet,
            "rcbt": self.rcbt,
            "lift": self.lifts,
            "balance": self.balances,
        }
        require(self.check_labels or not self.flip_labels, "--flip-labels needs --check-labels.")
        require(self.text or self.format == TRL, "--format needs --text. For shards, see `export`.")
        require(
            self.format != TRL or not self.drop_inexact, "--drop-inexact needs another --format."
        )
        require(self.card or not self.card_examples, "--card-examples needs --card FILE.")
        for key in changed_keys(self):
            method = key.split("_")[0]
            idle = f"{flag(key)} does nothing without --{method}. Add that."
            require(key in methods or methods.get(method, True), idle)
            if method in ("wording", "augmented"):
                require(self.rcbt or self.lifts, f"{flag(key)} needs --rcbt or --lift.")
            if method == "exclude":
                require(self.selection.exclude_prompts, f"{flag(key)} needs --exclude-prompts.")
            is_idle = key in _FOR_SHARDS and getattr(self.tokenize, key, True)
            is_idle = is_idle and not (self.counts_tokens and key in _FOR_COUNTING)
            require(not (self.text and is_idle), f"{flag(key)} is for shards. Leave out --text.")

    @property
    def lifts(self) -> bool:
        return self.lift or self.lift_settings.plus

    @property
    def balances(self) -> bool:
        return bool(self.balance_settings.on) if self.asked_to_balance is None else self.balance

    @property
    def counts_tokens(self) -> bool:
        return TOKENS in (*self.selection.measures, *self.balance_settings.measures)


def run(settings: Settings) -> None:
    if settings.card:
        require(settings.card != settings.out, "Give --card a file of its own.")
        _claimed_card(settings)
    card = _save_text(settings) if settings.text else _save_shards(settings)
    if settings.card:
        _claimed_card(settings).write_bytes(card().encode())
        print(printable(f"Wrote {settings.card}"))


def _claimed_card(settings: Settings) -> "Location":
    from prefdata.formats.own_files import Output, claim_output, made_as
    from prefdata.support.storage import Location

    file = Location.of(str(settings.card))
    is_ours = file.is_file() and made_as(file) == Output.CARD  # It follows the data.
    reads = (*settings.selection.reading.inputs, *settings.selection.exclude_prompts)
    return claim_output(str(settings.card), settings.overwrite or is_ours, Output.CARD, reads)


def _to_make_again(settings: Settings) -> list[str]:
    from prefdata.audit.card import public_name, public_names

    values, known = values_of(settings), settings_of(Settings)
    for key in filter(values.get, _NAMES):
        own = values[key]
        values[key] = public_names(own) if isinstance(own, tuple) else public_name(str(own))
    idle = {"card", "card_examples", "overwrite", *settings_of(RunSettings)}
    keys = [key for key in changed_keys(settings) if key not in idle]
    if settings.text and settings.asked_to_hold_out:  # Though it be the default for shards.
        keys = list(dict.fromkeys([*keys, "eval_fraction"]))
    return [for_a_shell(["prefdata", "prepare", *spelled((known[key] for key in keys), values)])]


def _from_the_card(settings: Settings, path: str) -> str:
    """Relative to the card if it lies below that, and else as if they were uploaded together."""
    start = str(settings.card).rpartition("/")[0]
    relative = posixpath.relpath(path, start or ".")
    is_below = not relative.startswith("..")
    return relative if is_below else posixpath.basename(path) if settings.text else "."


def _save_shards(settings: Settings) -> Callable[[], str]:
    """Returns what makes the card."""
    require(settings.tokenize.tokenizer, "Name the model with --tokenizer NAME, or pass --text.")
    if not settings.out:
        raise PrefdataError("Name the folder to write with --out DIR.")

    from prefdata.audit.account import account_text

    packed = packed_pairs(settings)
    with progress_display() as progress:
        shards = packed.write(
            settings.out, overwrite=settings.overwrite, progress=progress, **vars(settings.running)
        )
    print(account_text(shards.manifest, settings.out))

    def card() -> str:
        from prefdata.audit.card import card_of

        folder = f"{_from_the_card(settings, str(settings.out))}/".removeprefix("./")
        return card_of(shards, _to_make_again(settings), settings.card_examples, folder)

    return card


def _save_text(settings: Settings) -> Callable[[], str]:
    from prefdata.audit.account import counts_text
    from prefdata.engine.executors import Resources
    from prefdata.exports.text_files import held_out_name, write_text_files
    from prefdata.pipeline import plan_of
    from prefdata.reading.first_pair import reading_lines

    require(settings.out, "Name a .jsonl or .parquet file with --out.")
    out, pairs, held_out = str(settings.out), selected_pairs(settings), None
    if settings.asked_to_hold_out:
        pairs, held_out = pairs.split(**vars(settings.split))
    plans = plan_of(_debiased(pairs, settings)), plan_of(held_out) if held_out else None
    with progress_display() as progress:
        resources = Resources(progress=progress, **vars(settings.running))
        results = write_text_files(*plans, out, settings.overwrite, resources, settings.format)
    print(*reading_lines(results[0].inputs), "", sep="\n")
    print(counts_text(results[0].counts, out))
    files = {"train": out}
    for held in results[1:]:
        files["test"] = held_out_name(out)
        print(printable(f"Wrote {held.counts[-1]['out']:,} held-out pairs to {files['test']}"))
    print(printable("\n" + how_to_load(settings.format, *files.values())))

    def card() -> str:
        from prefdata.audit.card import card_text
        from prefdata.pipeline import read

        return card_text(
            *(results[0].inputs, results[0].counts),
            {split: _from_the_card(settings, name) for split, name in files.items()},
            "Each row has a prompt, a chosen and a rejected reply, "
            f"as {FORMATS[settings.format].title} reads them.",
            how=_to_make_again(settings),
            examples=read(out)[: settings.card_examples] if settings.card_examples else (),
        )

    return card


def selected_pairs(settings: Settings) -> "Pairs":
    pairs = settings.selection.pairs(_counting(settings))
    for condition in settings.filter_last:
        pairs = pairs.filter(condition)
    return pairs.drop_inexact(settings.format) if settings.drop_inexact else pairs


def _counting(settings: Settings) -> dict[str, Any]:
    return vars(part_of(settings.tokenize, TokenizeInFullSettings))


def _debiased(pairs: "Pairs", settings: Settings) -> "Pairs":
    if settings.check_labels:
        pairs = pairs.check_labels(settings.check_labels, flip=settings.flip_labels)
    if settings.train_size is not None:
        pairs = pairs.sample(settings.train_size, seed=settings.seed)
    if settings.counts_tokens and TOKENS not in settings.selection.measures:
        pairs = with_measures(pairs, [TOKENS], _counting(settings))
    if settings.balances:
        pairs = pairs.balance(**vars(settings.balance_settings))
    wording = {"wording": settings.wordings.instead_of(settings.rcbt_settings.wording)}
    if settings.rcbt:
        pairs = pairs.rcbt(**vars(settings.rcbt_settings) | wording)
    if settings.lifts:
        pairs = pairs.lift(**vars(settings.lift_settings) | wording)
    if settings.augmented_only:
        pairs = pairs.filter("kind != 'original'")
    return pairs


def packed_pairs(settings: Settings) -> "PackedPairs":
    from prefdata.pipeline import Pairs, plan_of

    pairs, _ = selected_pairs(settings).split(**vars(settings.split))
    pairs = Pairs(replace(plan_of(pairs), may_hold_out_nothing=not settings.asked_to_hold_out))
    tokenized = _debiased(pairs, settings).tokenize(**vars(settings.tokenize))
    if settings.poet:
        tokenized = tokenized.poet(**vars(settings.poet_settings))
    return tokenized.pack(**vars(settings.pack))
