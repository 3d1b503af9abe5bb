"""A reward model as a function of prompts and completions."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from prefdata.errors import PrefdataError, import_extra, require
from prefdata.support.arguments import checked, keywords_of
from prefdata.tokens.template import ARGUMENTS, LoadedTokenizer
from prefdata_train.arguments import Model, StrPath, settings_for
from prefdata_train.inference.settings import OF_A_FILE, Loaded, ScoreSettings
from prefdata_train.inference.sources import reply_to_score

logger = logging.getLogger(__name__)

_REMEDIES = {
    "too_long": "Pass truncate=True to RewardModel",
    "control_token_in_text": "Pass allow_control_tokens=True to RewardModel",
    "rendered_already": 'Pass messages, or give RewardModel chat_template="none"',
    "no_output": "Pass text in place of None",
    "template_refused": "Check the order of its roles, or pass another chat_template",
}


class RewardModel:
    """Scores replies as `score` does. It is a reward function for TRL's `GRPOTrainer`."""

    @keywords_of(ScoreSettings, without=OF_A_FILE)
    def __init__(
        self,
        model: StrPath | Model,
        *,
        tokenizer: LoadedTokenizer | None = None,
        **given: Any,
    ) -> None:
        """Load a model by its name or folder, or take a loaded one."""
        self._start(*settings_for(ScoreSettings, given | {"model": model}, None, tokenizer))

    def _start(self, settings: ScoreSettings, loaded: Loaded) -> None:
        import_extra("torch", "train")
        from prefdata_train.inference.loading import fingerprint
        from prefdata_train.inference.row_scorer import RowScorer

        self._origin, self._scorer = (settings, loaded), RowScorer(settings, loaded)
        require(not self._scorer.is_policy, f"{settings.model} is a policy. Use score() for it.")
        self._scorer.load(0)
        self.__name__ = settings.name or "reward_model"  # TRL logs it under this name.
        self.truncated = 0  # How many completions have been cut so far.
        # For `Pairs.score`. What was loaded elsewhere may change, and so has no fingerprint.
        is_ours = loaded.model is None and loaded.tokenizer is None
        self.fingerprint = fingerprint(settings) if is_ours else None
        self.replies_at_once = 2 * self._scorer.rows_at_once

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that came from files is loaded from them again."""
        return reward_model_of, self._origin

    @checked
    def __call__(self, prompts: Any, completions: Any, **columns: Any) -> list[float]:
        """A float for each completion. Each prompt and completion is text or a list of messages.

        One prompt may stand for all. Of the `columns`, `tools` and `chat_template_kwargs` are used.
        """
        outcomes = self.outcomes(prompts, completions, **columns)
        for n, reason in enumerate(outcomes):
            if isinstance(reason, str):  # TRL would take a missing reward for 0.
                remedy = _REMEDIES.get(reason, "Check its text, and the model")
                raise PrefdataError(f"Completion {n} cannot be scored: {reason}. {remedy}.")
        return outcomes

    def outcomes(self, prompts: Any, completions: Any, **columns: Any) -> list[Any]:
        """The same, but with a reason in place of the score of a completion that has none."""
        from prefdata.scorers.functions import Unscored

        require(not _is_one(completions), "Pass the completions as a list, even if there is one.")
        given = {"prompt": [prompts] * len(completions) if _is_one(prompts) else prompts}
        given |= {name: columns[name] for name in ("tools", ARGUMENTS) if name in columns}
        for name, values in given.items():
            require(
                isinstance(values, Sequence) and len(values) == len(completions),
                f"Pass a list with one {name} for each of the {len(completions)} completions.",
            )
        rows = [
            reply_to_score(
                {"completion": completion} | {name: values[n] for name, values in given.items()},
                f"Completion {n}",
                verbatim=self._scorer.is_verbatim,
            )
            for n, completion in enumerate(completions)
        ]
        self._scorer.forget()
        results = self._scorer.score(rows)
        cut = sum(bool(result.get("truncated_tokens")) for result in results)
        if cut and not self.truncated:
            logger.warning("truncated %d completions. RewardModel.truncated keeps the count", cut)
        self.truncated += cut
        return [Unscored(r["skipped"]) if r["skipped"] else r["chosen_score"] for r in results]


def reward_model_of(settings: ScoreSettings, loaded: Loaded) -> RewardModel:
    model = RewardModel.__new__(RewardModel)
    model._start(settings, loaded)
    return model


def _is_one(value: Any) -> bool:
    """Whether it is one text or chat, and not a list of those."""
    require(
        isinstance(value, Sequence),
        f"Pass prompts and completions as lists, not as {type(value).__name__}.",
    )
    return isinstance(value, str) or bool(value and isinstance(value[0], Mapping))
