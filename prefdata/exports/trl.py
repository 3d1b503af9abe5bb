"""TRL's `DPOTrainer`, taking token ids. Only this module and `trl_stopping` need TRL and torch."""

import functools
import itertools
import logging
import math
import uuid
from collections.abc import Sized
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.errors import PrefdataError, require
from prefdata.exports.frames import RESPONSE_COLUMNS
from prefdata.exports.origins import PREPARATION
from prefdata.exports.sequences import Sequences, as_lists, is_rc, longest_side
from prefdata.formats.packs import CONTEXT_COLUMNS, SIDES
from prefdata.stop_term import BOTH_WEIGHT, ON_BY_DEFAULT, Ending, require_a_stop_token, stop_tokens
from prefdata.support.spans import numbers
from prefdata.table.schema import is_kind

try:
    import trl.trainer.utils

    from prefdata.exports import trl_stopping as stopping
except ModuleNotFoundError as error:
    raise PrefdataError("prefdata.exports.trl needs TRL. Run: pip install trl") from error

require(
    hasattr(getattr(trl.trainer.utils, "FusedCausalLMOutput", None), "score_log_probs"),
    "prefdata.exports.trl needs TRL 1.20 or later. Run: pip install --upgrade trl",
)

__all__ = ["DPOTrainer"]

logger = logging.getLogger(__name__)

# These depend on the two sides' summed log-probabilities only through their difference.
_JOINT_LOSSES = {"sigmoid", "hinge", "robust"}
_ROWS_AT_ONCE = 4096


class DPOTrainer(trl.DPOTrainer):  # type: ignore[misc]
    """Trains on exactly the ids of `TokenizedPairs.to_dataset()`, or of a `parquet` export.

    Pairs that had a length treatment get the stop term, as in `prefdata-train fit`; `stop_weight=0`
    leaves TRL's loss alone. Rc-BT's pairs are scored on prompt and response together, and a
    trajectory's context is not scored. An `eval_dataset` may also be text.
    """

    def __init__(self, *args: Any, stop_weight: float | None = None, **keywords: Any) -> None:
        require(
            stop_weight is None or 0 <= stop_weight < math.inf,
            f"stop_weight must be 0 or more, not {stop_weight}.",
        )
        self.stop_weight = stop_weight
        super().__init__(*args, **keywords)
        if self.stop_weight:
            require_a_stop_token(self._ending, "the training set", "stop_weight=0")

    # TRL makes its collator, prepares the data and may use both, all in its constructor.
    @property
    def data_collator(self) -> Any:
        return functools.partial(_collate, self._collator)

    @data_collator.setter
    def data_collator(self, collator: Any) -> None:
        self._collator = collator

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        ours = (*CONTEXT_COLUMNS, stopping.FACTS, stopping.START_ODDS)
        self._signature_columns: list[str] = [*dict.fromkeys([*self._signature_columns, *ours])]

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, dataset_name: str
    ) -> Any:
        if "chosen_prompt_ids" not in (dataset.column_names or ()):
            require(
                dataset_name != "train",
                "The training set has no token ids. Pass tokenize(...).to_dataset(), or an export "
                "made with --format parquet.",
            )
            return super()._prepare_dataset(dataset, processing_class, args, dataset_name)
        if dataset_name == "train" and self.stop_weight != 0:
            self._settle_the_stop_term(dataset)
        allows_joint = (
            set(args.loss_type) <= _JOINT_LOSSES
            and args.f_divergence_type == "reverse_kl"
            and args.ld_alpha is None
            and not args.use_weighting
        )
        settings = {"max_length": args.max_length, "allows_joint": allows_joint}
        with args.main_process_first(local=False):
            prepared = dataset.with_format("arrow").map(
                _as_trl_rows,
                batched=True,
                remove_columns=dataset.column_names,
                fn_kwargs=settings | {"stops": bool(self.stop_weight)},
            )
        return prepared.with_format(None)

    def _settle_the_stop_term(self, dataset: Any) -> None:
        require(
            PREPARATION in dataset.column_names,
            f"The stop term needs the column `{PREPARATION}`, which to_dataset() and `prefdata "
            "export --format parquet` write. Make the data set with one of those, or pass "
            "stop_weight=0.",
        )
        batches = dataset.select_columns(PREPARATION).with_format("arrow").iter(_ROWS_AT_ONCE)
        seen = batches if isinstance(dataset, Sized) else [next(batches)]  # A stream may not end.
        facts = [each for rows in seen for each in pl.Series(rows[PREPARATION]).unique().to_list()]
        if self.stop_weight is None:
            self.stop_weight = float(any(each["treats_length"] for each in facts))
            if self.stop_weight:
                logger.warning(ON_BY_DEFAULT, "stop_weight=0")  # A script would show no info.
        if self.stop_weight:
            endings = {(tuple(each["ending_ids"]), each["endings_dropped"]) for each in facts}
            require(
                len(endings) == 1,
                "The pairs were prepared with different endings, and the stop term needs one. "
                "Prepare them together, with prefdata.mix.",
            )
            ((self._ending_ids, self._endings_dropped),) = endings

    @functools.cached_property
    def _ending(self) -> Any:
        stops = stop_tokens(self._ending_ids, self._tokenizer, self.model.generation_config)
        return Ending.of(self._ending_ids, stops, is_stored=not self._endings_dropped)

    def _compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool) -> Any:
        if stopping.FACTS not in inputs:
            return super()._compute_loss(model, inputs, return_outputs)
        batch = stopping.StopBatch(inputs, self._ending, self.stop_weight or 0)
        with batch.watching(self.model, self.ref_model):
            result = super()._compute_loss(model, batch.inputs, return_outputs)
        loss = result[0] if return_outputs else result
        for name, (weights, values) in batch.terms(self.args).items():
            loss = loss + (weights * values).mean().to(loss)
            mean = self.accelerator.gather(values.detach()).mean().item()
            self._metrics["train" if self.model.training else "eval"][f"{name}_term"].append(mean)
        return (loss, result[1]) if return_outputs else loss

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        if stopping.FACTS not in dataset.column_names:
            return super()._precompute_ref_logps(dataset, name, batch_size)
        require_a_stop_token(self._ending, "the training set", "stop_weight=0")
        self._precompute_model_hash = uuid.uuid4().hex  # TRL's cache would skip the pass.
        self._start_odds: list[Any] = []
        dataset = super()._precompute_ref_logps(dataset, name, batch_size)
        odds, self._start_odds = self._start_odds, []
        return dataset.add_column(stopping.START_ODDS, pa.array(odds))

    def compute_ref_log_probs(self, model: Any, inputs: dict[str, Any]) -> Any:
        if stopping.FACTS not in inputs:
            return super().compute_ref_log_probs(model, inputs)
        batch = stopping.StopBatch(inputs, self._ending, self.stop_weight or 0)
        with batch.watching(model):
            logps = super().compute_ref_log_probs(model, batch.inputs)
        gather = self.accelerator.gather_for_metrics
        self._start_odds += gather(batch.odds_by_pair(), use_gather_object=True)
        return logps


def _collate(collator: Any, examples: list[dict[str, Any]]) -> Any:
    """TRL's batch has every chosen side and then every rejected one, padded on the right."""
    batch = collator(examples)
    for row, (name, example) in enumerate(itertools.product(CONTEXT_COLUMNS, examples)):
        for stretch in example.get(name, ()):
            start, stop = (len(example["prompt_ids"]) + stretch[end] for end in ("start", "stop"))
            batch["completion_mask"][row, start:stop] = 0
    return batch | stopping.collated(examples)


def _as_trl_rows(
    pairs: pa.Table, *, max_length: int | None, allows_joint: bool, stops: bool
) -> pa.Table:
    usual = {new: old for old, new in RESPONSE_COLUMNS.items()}
    pairs = pairs.rename_columns([usual.get(name, name) for name in pairs.column_names])
    longest = longest_side(pairs)
    require(
        max_length is None or longest <= max_length,
        f"A side has {longest:,} tokens, which max_length={max_length} would cut. "
        "Set max_length=None in DPOConfig: prefdata has applied its own limit.",
    )
    require(
        (numbers(pairs["weight"]) == 1).all(),
        "Some pairs have a weight, and TRL has none. Use prefdata-train; or leave out weight(), "
        "balance(weighted=True) and rcbt(weight=...).",
    )
    require(
        "sft" not in pairs["kind"].to_pylist(),
        "These are fine-tuning examples, with no rejected side. Use the train split.",
    )
    require(
        allows_joint or not is_rc(pairs).any(),
        "Rc-BT's pairs are scored on their prompts too, which needs a loss on the difference of "
        f"summed log-probabilities. Use a loss_type among {sorted(_JOINT_LOSSES)}, and leave "
        "ld_alpha, use_weighting and f_divergence_type at their defaults.",
    )
    if stops:  # TRL has no weights, so the fourth pair comes that many times.
        times = np.where(is_kind(pairs, "rc_both"), BOTH_WEIGHT, 1)
        pairs = pairs.take(np.repeat(np.arange(len(pairs)), times))
    sides = {side: Sequences.of(pairs, side) for side in SIDES}
    scored = {f"{side}_ids": as_lists(sequences.scored) for side, sequences in sides.items()}
    context = {name: pairs[name] for name in CONTEXT_COLUMNS if name in pairs.column_names}
    facts = {stopping.FACTS: stopping.facts_of(pairs)} if stops else {}
    return pa.table({"prompt_ids": as_lists(sides["chosen"].prompts)} | scored | context | facts)
