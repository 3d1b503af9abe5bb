"""Choose the fastest layout that gives the model's own scores and gradients."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefdata.errors import PrefdataError, require
from prefdata_train.forward.batches import Batch, make_groups
from prefdata_train.forward.scorer import Layout, Scorer

logger = logging.getLogger(__name__)

# Errors in scores and gradients, relative to their spread.
_TOLERANCE = {torch.float32: np.array([2e-3, 2e-2]), torch.bfloat16: np.array([0.05, 0.15])}
_STRETCH = 76  # Paths then span three blocks of 128, and a response crosses into the fourth.
_DESCRIPTIONS = {
    "segments": "one attention call for each segment",
    "flat": "flat sequences",
    "plain": "flat sequences and the model's own logits",
}


def is_out_of_memory(error: BaseException) -> bool:
    """Some kernels, and the CPU's allocator, say so only in words."""
    said = any(
        words in str(error) for words in ("out of memory", "allocate memory", "ALLOC_FAILED")
    )
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def choose_layout(
    scorer: Scorer,
    longest_sequence: int,
    on_any_rank: Callable[[bool], bool] = bool,
    is_precision_chosen: bool = True,
) -> Layout:
    """Set the scorer's layout, with a warning for each faster one that this model cannot use.

    No pass here is larger than one of training. Under ZeRO-3, all ranks must make the same passes.
    """
    layouts: list[Layout] = ["segments", "flat", "plain"]
    batches = [_probe(scorer.config, 1)]
    if scorer.device.type == "cuda":  # A short probe would never leave the mask's first block.
        layouts.insert(0, "flex")
        stretch = min(_STRETCH, (scorer.capacity - 12) // 7, (longest_sequence - 3) // 5)
        batches.append(_probe(scorer.config, max(1, stretch)))
    with _input_gradient(scorer.model) as inputs:
        scorer.use("plain")
        probes = [_Probe(scorer, batch, inputs) for batch in batches]
        if on_any_rank(any(probe.is_swamped for probe in probes)):
            swamped = "Rounding to bf16 swamps this model's scores."
            require(is_precision_chosen, f"{swamped} Pass --precision fp32, or bf16 to insist.")
            logger.warning("%s Prefer --precision fp32.", swamped)
        problem = None
        for layout in layouts:
            if problem:
                logger.warning("%s. Falling back to %s: slower.", problem, _DESCRIPTIONS[layout])
            try:
                scorer.use(layout)
                differences = [
                    probe.difference() for probe in probes[: None if scorer.is_packed else 1]
                ]
                problem = next(filter(None, differences), _blind_spot(scorer, longest_sequence))
            except Exception as error:  # A model or a GPU can refuse a layout in any way.
                if is_out_of_memory(error):  # The slower layouts need more.
                    raise
                problem = f"{type(error).__name__}: {str(error).strip().splitlines()[:1]}"
            if not on_any_rank(bool(problem)):
                return layout
            reason = problem or "on another rank"
            problem = f"The {layout!r} layout does not reproduce this model ({reason})"
    raise PrefdataError(f"{problem}. Choose a causal, decoder-only model, or --precision fp32.")


class _InputGradient:
    """A zero added to every embedding. Its gradient tests the backward pass in little memory."""

    def __init__(self) -> None:
        self.is_rounding = False  # Whether to move the input by one rounding error, too.
        self._zeros: list[Tensor] = []

    def __call__(self, module: Any, inputs: Any, embeddings: Tensor) -> Tensor:
        if embeddings.ndim < 3:  # A multimodal model looks up its image token.
            return embeddings
        self._zeros.append(torch.zeros_like(embeddings, requires_grad=True))
        return embeddings + self._zeros[-1] + self.is_rounding * embeddings[:, :1].detach() / 128

    def gradient(self, value: Tensor) -> Tensor:
        """[tokens, width], for the pass that was made last."""
        zero, self._zeros = self._zeros[-1], []
        return torch.autograd.grad(value, zero)[0].double().flatten(0, 1)


@contextlib.contextmanager
def _input_gradient(model: Any) -> Iterator[_InputGradient]:
    with (
        model.get_input_embeddings().register_forward_hook(inputs := _InputGradient()),
        torch.enable_grad(),
    ):
        yield inputs


class _Probe:
    """What the model itself gives for a batch, to hold a layout against."""

    def __init__(self, scorer: Scorer, batch: Batch, inputs: _InputGradient) -> None:
        self._scorer, self._batch, self._inputs = scorer, batch, inputs
        self._expected = _one_by_one(scorer, batch, inputs)
        self._allowed, self.is_swamped = _TOLERANCE[scorer.dtype], False
        if scorer.dtype == torch.bfloat16:
            inputs.is_rounding = True
            noise = _errors(_one_by_one(scorer, batch, inputs), self._expected)
            inputs.is_rounding, self._allowed = False, self._allowed + 4 * noise
            self.is_swamped = bool(noise[0] > 0.2)

    def difference(self) -> str | None:
        scores = self._scorer(self._batch).sides[..., 0]
        if self._scorer.kind == "policy":  # From sums over growing prefixes to single tokens.
            scores = scores.view(-1, 3, 2).diff(dim=1, prepend=0 * scores[::3, None])
        gradient = self._inputs.gradient(scores.sum()).sum(0)
        errors = _errors((scores.detach().flatten(), gradient), self._expected)
        leaks = self._scorer.is_packed and self._leaks()
        if not (errors <= self._allowed).all():
            return "scores differ by {:.1%}, and gradients by {:.1%}".format(*errors)
        return "a reply's score differs with tokens that it must not see" if leaks else None

    def _leaks(self) -> bool:
        """Rounding can hide a leak from any tolerance, but it cannot make a gradient exactly 0."""
        batch, found = self._batch, []
        for pair, side in itertools.product((2, 5), (0, 1)):
            gradient = self._inputs.gradient(self._scorer(batch).sides[pair, side, 0])
            own = batch.tokens_of(batch.path(batch.side_segments[pair, side]))
            found.append(np.delete(gradient.cpu().numpy(), own, axis=0).any())
        return any(found)


def _probe(config: Any, stretch: int) -> Batch:
    """Two trees, one of them three deep, with a pair for each prefix of each two responses.

    The prompts have 7 * `stretch` tokens in all, and at most 5 * `stretch` on one path.
    """
    ordinary = np.setdiff1d(np.arange(config.vocab_size), getattr(config, "pad_token_id", 0) or 0)
    random = np.random.default_rng(0)
    lengths = [2 * stretch, 3 * stretch, 3, 3, stretch, 3, stretch, 3]
    parents = [-1, 0, 1, 1, 0, 4, -1, 6]
    tokens = [random.choice(ordinary[:5000], length).tolist() for length in lengths]
    pairs = [(a, length, b, length) for a, b in ((2, 3), (5, 7)) for length in (1, 2, 3)]
    return Batch.of(make_groups(tokens, parents, pairs))


def _one_by_one(scorer: Scorer, batch: Batch, inputs: _InputGradient) -> tuple[Tensor, Tensor]:
    """Each side's reward, or its last token's log-probability, and the gradient of their sum."""
    values, gradients = [], []
    for segment, last in zip(batch.side_segments.flat, batch.last_tokens.flat, strict=True):
        tokens = batch.tokens_of(batch.path(segment))
        ids = torch.as_tensor(batch.tokens[tokens[tokens <= last]], device=scorer.device)
        if scorer.kind == "policy":
            value = scorer(ids[None, :-1])[0, -1].float().log_softmax(0)[ids[-1]]
        else:
            value = scorer(ids[None])[0, 0]
        gradients.append(inputs.gradient(value).sum(0))  # Which frees this sequence's activations.
        values.append(value.detach())
    return torch.stack(values).double(), torch.stack(gradients).sum(0)


def _errors(actual: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor]) -> Any:
    spreads = [(own - own.mean()).norm() + 1e-3 * own.norm() + 1e-12 for own in expected]
    gaps = [(ours - own).norm() for ours, own in zip(actual, expected, strict=True)]
    return (torch.stack(gaps) / torch.stack(spreads)).cpu().numpy()


def _blind_spot(scorer: Scorer, longest_sequence: int) -> str | None:
    """What a short probe cannot show: behaviour that starts at some length, and weak recurrence."""
    config = scorer.config
    if not scorer.is_packed:
        return None
    if not scorer.windows_seen:
        return "its attention cannot be replaced"
    layers = set(getattr(config, "layer_types", None) or ())
    if unknown := layers - {"full_attention", "sliding_attention"}:
        return f"it has {min(unknown)} layers"
    window = getattr(config, "sliding_window", None)
    slides = window and window < longest_sequence and layers != {"full_attention"}
    if slides and window not in scorer.windows_seen:
        return "it applies its sliding window through a mask"
    return None
