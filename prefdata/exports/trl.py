"""TRL's `DPOTrainer`, taking token ids. Only this module needs TRL and torch."""

import functools
import itertools
import logging
from typing import Any

import pyarrow as pa

from prefdata.errors import PrefdataError, require
from prefdata.exports.sequences import Sequences, as_lists, is_rc, longest_side
from prefdata.formats.context import Context
from prefdata.formats.packs import CONTEXT_COLUMNS, SIDES, TOKEN_COLUMNS
from prefdata.remedies import CROSS_ENTROPY_IN, for_another_trainer
from prefdata.support.spans import Spans, numbers

try:
    import trl
except ModuleNotFoundError as error:
    raise PrefdataError("prefdata.exports.trl needs TRL. Run: pip install trl") from error

__all__ = ["DPOTrainer"]

logger = logging.getLogger(__name__)

# These depend on the two sides' summed log-probabilities only through their difference.
_JOINT_LOSSES = {"sigmoid", "hinge", "robust"}
_SAMPLE = 256


class DPOTrainer(trl.DPOTrainer):  # type: ignore[misc]
    """Trains on exactly the ids of `TokenizedPairs.to_dataset()`, or of a `parquet` export.

    Rc-BT's pairs are scored on prompt and response together. An `eval_dataset` may also be text.
    A trajectory's context is not scored.
    """

    _has_context = False

    # TRL makes its collator, prepares the data and may use both, all in its constructor.
    @property
    def data_collator(self) -> Any:
        return (
            functools.partial(_without_context, self._collator)
            if self._has_context
            else self._collator
        )

    @data_collator.setter
    def data_collator(self, collator: Any) -> None:
        self._collator = collator

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = [
            *dict.fromkeys([*self._signature_columns, *CONTEXT_COLUMNS])
        ]

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, dataset_name: str
    ) -> Any:
        if not set(TOKEN_COLUMNS) <= set(dataset.column_names or ()):
            require(
                dataset_name != "train",
                "The training set has no token ids. Pass tokenize(...).to_dataset(), or an export "
                "made with --format parquet.",
            )
            return super()._prepare_dataset(dataset, processing_class, args, dataset_name)
        self._has_context |= CONTEXT_COLUMNS[0] in dataset.column_names
        allows_joint = (
            set(args.loss_type) <= _JOINT_LOSSES
            and args.f_divergence_type == "reverse_kl"
            and args.ld_alpha is None
            and not args.use_weighting
        )
        if dataset_name == "train" and _is_poet(sample := dataset.with_format("arrow")[:_SAMPLE]):
            has_rcbt = bool(is_rc(sample).any())
            logger.warning(for_another_trainer(CROSS_ENTROPY_IN["trl"], has_rcbt=has_rcbt))
        with args.main_process_first(local=False):
            prepared = dataset.with_format("arrow").map(
                _as_trl_rows,
                batched=True,
                remove_columns=dataset.column_names,
                fn_kwargs={"max_length": args.max_length, "allows_joint": allows_joint},
            )
        return prepared.with_format(None)


def _is_poet(pairs: pa.Table) -> bool:
    """Whether some sides were cut, and the ordinary pairs' sides are all equally long."""
    if "chosen_uncut_length" not in pairs.column_names:
        return False
    pairs = pairs.filter(numbers(pairs["kind"]) == "original")
    held = {side: Spans.of(pairs[f"{side}_ids"]).sizes for side in SIDES}
    chosen, rejected = (Context.of(pairs, side).scored(held[side]) for side in SIDES)
    is_cut = held["chosen"] < numbers(pairs["chosen_uncut_length"])
    return bool((chosen == rejected).all() and is_cut.any())


def _without_context(collator: Any, examples: list[dict[str, Any]]) -> Any:
    """TRL's batch has every chosen side and then every rejected one, padded on the right."""
    batch = collator(examples)
    for row, (name, example) in enumerate(itertools.product(CONTEXT_COLUMNS, examples)):
        in_response = batch["completion_mask"][row, len(example["prompt_ids"]) :]
        for stretch in example.get(name, ()):
            in_response[stretch["start"] : stretch["stop"]] = 0
    return batch


def _as_trl_rows(pairs: pa.Table, *, max_length: int | None, allows_joint: bool) -> pa.Table:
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
    sides = {side: Sequences.of(pairs, side) for side in SIDES}
    scored = {f"{side}_ids": as_lists(sequences.scored) for side, sequences in sides.items()}
    context = {name: pairs[name] for name in CONTEXT_COLUMNS if name in pairs.column_names}
    return pa.table({"prompt_ids": as_lists(sides["chosen"].prompts)} | scored | context)
