"""A run from top to bottom: check everything, start the engine, take the steps, and save."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from prefdata.errors import PrefdataError, require
from prefdata.formats.shards import Shards, open_shards
from prefdata.support.settings import settings_of
from prefdata.support.terminal import on_sigterm
from prefdata.tokens.rows import Ids
from prefdata_train.checkpoint import RunFolder, restore_checkpoint, save_checkpoint, stored_names
from prefdata_train.config import DECIDING_GROUPS, FitSettings
from prefdata_train.data import Schedule, Split
from prefdata_train.engine import Engine, Ranks, engine_config
from prefdata_train.forward.parity import choose_layout
from prefdata_train.forward.scorer import Scorer
from prefdata_train.memory import (
    Footprint,
    check_disk,
    check_memory,
    device_bytes,
    naming_a_lack_of_memory,
)
from prefdata_train.method import Method, check_endings, choose_method, ending_to_remove
from prefdata_train.metrics import (
    Metrics,
    ProgressLog,
    describe_held_out,
    of_held_out,
    of_training,
    recorder,
    require_trackers,
    warn_of_a_fall,
)
from prefdata_train.model import (
    checkpoint_layers,
    choose_trained_parts,
    empty_model,
    ending_of,
    load_model,
    load_tokenizer,
    longest_input,
    model_fingerprint,
    starting_config,
)
from prefdata_train.objectives import HeadKind, Objective, implicit_reward
from prefdata_train.passes import RATIOS, Passes
from prefdata_train.reference import Data, Reference
from prefdata_train.saving import TrainedModel

logger = logging.getLogger(__name__)

_CPU_MICRO_BATCH_TOKENS = 1024
_EVAL_STEP_PAIRS = 64
_SAVE_ELSEWHERE = "`prefdata-train export` on the last checkpoint, which has all the steps"


class _Build(NamedTuple):
    """How the model is made, as `load_model` and `empty_model` take it."""

    kind: HeadKind
    precision: str
    trust: bool
    text_only: bool


@naming_a_lack_of_memory()
def train(settings: FitSettings, objective: str | Objective) -> dict[str, Any]:
    # Check all that can be checked without the model.
    ranks, folder = Ranks.join(), RunFolder(settings.out)
    ranks.first_does(folder.check_ownership)
    require_trackers(settings)
    config = engine_config(settings, ranks)
    precision = "bf16" if config["bf16"]["enabled"] else "fp32"
    shards = ranks.first_does(lambda: open_shards(settings.shards, checksums=True))
    manifest = shards.manifest
    method = choose_method(objective, settings, manifest)
    tokenizer = load_tokenizer(settings.model, manifest["tokenizer"], settings.trust_remote_code)
    is_new = not ranks.first_does(folder.has_work)
    unscored = ending_to_remove(settings, method, manifest, tokenizer, is_new=is_new)
    schedules = _schedules(settings, shards, method, unscored)
    if unscored and ranks.is_first:
        logger.info(
            "POET left an ending on the shorter side only, which would give its length away, so "
            "the model reads no endings. Pairs that this leaves empty or identical, and so out of "
            "the loss: %d.",
            schedules[0].split.weightless_pairs(),
        )
    default = manifest["pack_length"] if ranks.device.type == "cuda" else _CPU_MICRO_BATCH_TOKENS
    tokens = settings.micro_batch_tokens or default
    kind, stored = (
        method.objective.head,
        ranks.first_does(lambda: stored_names(folder.newest_checkpoint())),
    )
    text_only = not is_new and ranks.first_does(lambda: folder.stored_identity()["text_only"])
    build = _Build(kind, precision, settings.trust_remote_code, text_only)
    footprint = _footprint(settings, build, config, schedules, tokens, ranks, stored)
    if not ranks.first_does(folder.model.exists):
        ranks.first_does(lambda: check_memory(footprint, device_bytes(ranks.device)))
        ranks.first_does(lambda: check_disk(footprint, settings, schedules[0].length))

    # Load the model, and note what the run starts from.
    model, ending = _starting_model(settings, build, ranks, footprint.stage), None
    if kind == "policy":
        generation = getattr(model, "generation_config", None)
        ending = ranks.first_does(lambda: ending_of(tokenizer, generation, manifest))
    ranks.first_does(lambda: check_endings(settings, method, ending))
    fingerprint = ranks.first_does(lambda: model_fingerprint(model, folder.recorded_model()))
    inputs = {"shards": manifest["sha256"], "model": fingerprint, "precision": precision}
    resolved = inputs | {"max_grad_norm": config["gradient_clipping"], "text_only": text_only}

    with contextlib.ExitStack() as stack:
        stack.callback(folder.release)
        ranks.first_does(lambda: _claim(folder, settings, method, resolved))
        if ranks.first_does(folder.model.exists):
            logger.info("%s is finished already.", folder.path)
            return _result(folder, ranks)

        # Start the engine, and score the pairs while it holds the starting weights.
        choose_trained_parts(model, kind, settings, stored)
        if settings.gradient_checkpointing:
            checkpoint_layers(model)
        engine = Engine(
            Scorer(model, kind, footprint.tokens, ending), config, ranks, settings.weight_decay
        )
        stack.callback(engine.close)
        longest = max(schedule.split.longest_sequence for schedule in schedules)
        is_chosen = bool(settings.precision or settings.deepspeed_config or not is_new)
        engine.scorer.use(choose_layout(engine.scorer, longest, ranks.any, is_chosen))
        passes = Passes(engine, method, tokens)
        cache = Path(settings.reference_cache or folder.path / "reference")
        data, *held_out = [_with_reference(each, passes, cache, inputs) for each in schedules]
        if ranks.is_first and method.compares_replies and not (ending and held_out):
            logger.info(
                "This run will not log eval_ending_shift, which needs held-out pairs and a "
                "template that ends replies. `prefdata-train generate` shows whether they end."
            )

        # Train, from the last checkpoint if there is one.
        done = restore_checkpoint(engine, folder)
        with recorder(settings, folder, done, ranks.is_first) as record:
            _take_steps(settings, passes, data, next(iter(held_out), None), folder, done, record)

        # Save the weights in a fresh copy of the model.
        stack.enter_context(noting_sigterm())  # Saving is what SIGTERM would ask for.
        fresh, names = [], list(engine.trainable)
        reload = naming_a_lack_of_memory(_SAVE_ELSEWHERE)(TrainedModel)
        try:
            ranks.first_does(lambda: fresh.append(reload(settings, kind, resolved, names)))
            if ranks.is_first:
                fresh[0].take(engine.weights())
            else:
                collections.deque(engine.weights(), maxlen=0)  # Gathering one takes every rank.
            implicit = implicit_reward(method.objective)
            ranks.first_does(lambda: fresh[0].save(tokenizer, manifest, implicit, folder.model))
        except PrefdataError:
            save_checkpoint(engine, folder, data.schedule.length, settings.keep_checkpoints)
            raise
        return _result(folder, ranks)


def _take_steps(
    settings: FitSettings,
    passes: Passes,
    data: Data,
    held_out: Data | None,
    run: RunFolder,
    done: int,
    record: Callable[[Metrics], None],
) -> None:
    """Run the steps after `done`."""
    engine, ranks, total = passes.engine, passes.engine.ranks, data.schedule.length
    peak_rate = settings.learning_rate or passes.method.default_learning_rate
    progress = ProgressLog("Step", total, ranks.is_first, done)
    has_warned = False
    with noting_sigterm() as terminated:
        started = time.perf_counter()
        for number, (epoch, step, reference) in enumerate(data.steps(done), done + 1):
            outcome = passes.accumulate(step, reference)
            if not outcome.losses.isfinite().all():
                _stop("loss", number, step.fact("id")[~outcome.losses.isfinite().numpy()].tolist())
            rate = peak_rate * rate_factor(number, total, settings.warmup, settings.schedule)
            grad_norm = engine.step(rate)
            if not 0 <= grad_norm < math.inf:  # ZeRO reports an overflow as -1.
                _stop("gradient", number, step.fact("id").tolist())

            seconds, tokens = time.perf_counter() - started, int(step.sizes.sum())
            row = {"step": number, "epoch": epoch + 1, **of_training(outcome)}
            row |= {"grad_norm": grad_norm, "learning_rate": rate, "pairs": len(step.pairs)}
            row |= {"tokens": tokens, "tokens_per_second": tokens / seconds}
            progress.advance(f": loss {row['loss']:.4f}, {tokens / seconds:,.0f} tokens/s")

            if held_out and (number == total or _is_due(number, settings.eval_every)):
                outcomes = [passes.evaluate(part, known) for _, part, known in held_out.steps()]
                row |= of_held_out(outcomes)
                if ranks.is_first:
                    logger.info(describe_held_out(row))
                    if number == total or not has_warned:
                        has_warned = warn_of_a_fall(row, passes.method)
            record(row)
            must_exit = ranks.any(terminated.is_set())
            if must_exit or _is_due(number, settings.checkpoint_every):
                save_checkpoint(engine, run, number, settings.keep_checkpoints)
            if must_exit:
                if ranks.is_first:
                    logger.info("Saved step %d after SIGTERM. The same command resumes.", number)
                raise SystemExit(128 + signal.SIGTERM)
            started = time.perf_counter()


def _claim(
    folder: RunFolder, settings: FitSettings, method: Method, resolved: dict[str, Any]
) -> None:
    """Start a run in `folder`, or make sure that it holds one that leads to the same weights."""
    keys = (key for key, each in settings_of(FitSettings).items() if each.group in DECIDING_GROUPS)
    identity = {key: getattr(settings, key) for key in keys} | resolved | method.identity()
    del identity["rc_scoring"]  # `joint_scoring` stands for it.
    identity["learning_rate"] = settings.learning_rate or method.default_learning_rate
    identity["lora_alpha"] = settings.alpha_of_lora
    folder.claim(
        identity,
        vars(settings) | {"objective": method.objective.name, "started_in": str(Path.cwd())},
    )


def _schedules(
    settings: FitSettings, shards: Shards, method: Method, unscored: Ids
) -> list[Schedule]:
    """The training steps, and then the held-out ones if there are any."""
    split = Split(shards, method.split, unscored)
    schedules = [
        Schedule(split, settings.seed, settings.batch_size, settings.epochs, settings.max_steps)
    ]
    held_out = shards.manifest["splits"].get("eval")
    if held_out and held_out["pairs"] and settings.eval_pairs:
        steps = -(-settings.eval_pairs // _EVAL_STEP_PAIRS)
        # One seed for every run, so that runs are compared on the same pairs.
        schedules.append(
            Schedule(Split(shards, "eval", unscored), 0, settings.eval_pairs // steps, 1, steps)
        )
    return schedules


def _footprint(
    settings: FitSettings,
    build: _Build,
    config: dict[str, Any],
    schedules: list[Schedule],
    tokens: int,
    ranks: Ranks,
    stored: list[str],
) -> Footprint:
    """Try the model's outline, with no weights, against the data and the settings."""
    with torch.device("meta"):
        model = empty_model(starting_config(settings.model, build.kind, build.trust), *build)
        choose_trained_parts(model, build.kind, settings, stored)
    require(
        config["zero_optimization"]["stage"] < 3
        or not any(hasattr(part, "parameter_name") for part in model.modules()),
        "Under ZeRO-3, peft cannot adapt this model's experts or routers. Pass --zero 2, or take "
        "them out of --lora-targets.",
    )
    longest = max(schedule.split.longest_sequence for schedule in schedules)
    limit = longest_input(model) or longest
    require(
        longest <= limit,
        f"{settings.shards} has a sequence of {longest:,} tokens, and {settings.model} reads at "
        f"most {limit:,}. Prepare the data again with --max-length {limit}.",
    )
    largest = max(schedule.split.largest_group for schedule in schedules)
    return Footprint.of(
        model,
        config,
        tokens=max(tokens, largest),
        ranks=ranks.count,
        recomputes=settings.gradient_checkpointing,
        on_gpu=ranks.device.type == "cuda",
    )


def _starting_model(settings: FitSettings, build: _Build, ranks: Ranks, stage: int) -> Any:
    """On the CPU. Under ZeRO-3, only the first rank reads weights, for the engine to share."""
    torch.manual_seed(settings.seed)
    loaded = []

    def load() -> Any:
        loaded.append(load_model(settings.model, *build))
        return loaded[0].config

    if stage < 3:
        ranks.each_does(lambda: bool(load()))
        return loaded[0]
    config = ranks.first_does(load)
    return loaded[0] if loaded else empty_model(config, *build)


def _with_reference(
    schedule: Schedule, passes: Passes, cache: Path, inputs: dict[str, str]
) -> Data:
    method, scorer = passes.method, passes.engine.scorer
    holds, shows_the_shift = (
        method.terms.holds,
        schedule.split.name == "eval" and scorer.kind == "policy",
    )
    if not (method.objective.needs_reference or holds or shows_the_shift):
        return Data(schedule, None)
    depends_on: dict[str, Any] = inputs | {"joint": method.joint}
    if holds or shows_the_shift:
        depends_on["ending"] = dataclasses.astuple(scorer.ending)
    columns = len(scorer.columns if holds or shows_the_shift else RATIOS)
    reference = Reference(cache, schedule, depends_on, columns, odds=holds)
    _fill(reference, passes)
    return Data(schedule, reference)


def _fill(reference: Reference, passes: Passes) -> None:
    """Score the steps that have a pair missing."""
    ranks, schedule = passes.engine.ranks, reference.schedule
    missing = ranks.first_does(reference.missing_steps)
    if not missing:
        return
    title = f"Reference log-probabilities ({schedule.split.name}): step"
    progress = ProgressLog(title, len(missing), ranks.is_first)
    for number, (_, step) in enumerate(schedule.steps()):
        if number in missing:
            ranks.first_does(functools.partial(reference.write, step, passes.score(step)))
            progress.advance()


def _result(folder: RunFolder, ranks: Ranks) -> dict[str, Any]:
    last = ranks.first_does(lambda: folder.history()[-1:])
    return {"model": str(folder.model), **(last[0] if last else {})}


def rate_factor(step: int, total: int, warmup: float, schedule: str) -> float:
    """The share of the peak rate for step number `step`, from 1. No step has a rate of zero."""
    warm = math.ceil(round(warmup * total, 6)) if warmup < 1 else int(warmup)
    if step <= warm:
        return step / warm
    past = (step - 1 - warm) / (total - warm)
    return {"cosine": (1 + math.cos(math.pi * past)) / 2, "linear": 1 - past}.get(schedule, 1.0)


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _stop(what: str, step: int, ids: list[str]) -> None:
    raise PrefdataError(
        f"The {what} is not finite at step {step}, on the pairs {', '.join(dict.fromkeys(ids))}. "
        "Look at those pairs, or train again with a lower --learning-rate and another --out."
    )


@contextlib.contextmanager
def noting_sigterm() -> Iterator[threading.Event]:
    terminated = threading.Event()
    with on_sigterm(terminated.set):
        yield terminated
