"""The settings of `fit`, each a flag, a recipe key and a keyword; and of the others."""

import math
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

from prefdata.errors import import_extra, require
from prefdata.recipes.compare import TrialSettings
from prefdata.recipes.run import require_local
from prefdata.support.settings import flag, included, setting
from prefdata_train.objectives import OBJECTIVES

# Settings in these groups decide the weights, so a run resumes only with the values it began with.
LOSS, OPTIMISATION, LORA = DECIDING_GROUPS = ("loss", "optimisation", "LoRA")

_loss = partial(setting, group=LOSS)
_steps = partial(setting, group=OPTIMISATION)
_lora = partial(setting, group=LORA)
_machine = partial(setting, group="hardware")
_watch = partial(setting, group="checkpoints and logs")


def require_train_extra() -> None:
    for module in ("torch", "deepspeed", "peft"):
        if find_spec(module) is None:
            import_extra(module, "train")


def has_a_gpu() -> bool:
    require_train_extra()
    return bool(import_extra("torch", "train").cuda.is_available())


def _loss_parameter(name: str, meaning: str) -> Any:
    users = {n: each.parameters[name] for n, each in OBJECTIVES.items() if name in each.parameters}
    return _loss(None, f"{meaning} (default: {', '.join(f'{n} {v:g}' for n, v in users.items())})")


@dataclass(frozen=True)
class TrainingSettings:
    model: str = setting("", "Hub name or folder of the starting model", metavar="NAME")
    trust_remote_code: bool = setting(False, "run Python code that comes with the model")

    objective: str = _loss("dpo", ", ".join(OBJECTIVES), metavar="NAME")
    beta: float | None = _loss_parameter("beta", "β")
    alpha: float | None = _loss_parameter("alpha", "α")
    gamma_beta_ratio: float | None = _loss_parameter("gamma_beta_ratio", "the margin, as γ/β")
    rc_scoring: Literal["joint", "response"] | None = _loss(
        None, "what a policy scores in Rc-BT pairs (default: joint, the prompt and the response)"
    )
    rc_both_weight: float | None = _loss(
        None,
        "weight of Rc-BT's fourth pair: more keeps quality under a limit, less meets more limits "
        "(default: 2 with the stop term, 0.5 for a reward model, else 1)",
        metavar="W",
    )
    stop_weight: float | None = _loss(
        None,
        "strength of the stop term, which keeps a policy ending its replies; 0 gives the "
        "published loss (default: 1 if the shards had a length treatment, else 0)",
        metavar="W",
    )
    stop_form: Literal["hold", "likelihood"] = _loss(
        "hold", "hold: stop as the starting model does. likelihood: stop where the data does"
    )
    nll_weight: float | None = _loss(
        None,
        "weight of the chosen side's cross-entropy (default: a little, with the stop term)",
        metavar="W",
    )

    batch_size: int = _steps(64, "pairs in a step, over all ranks", metavar="PAIRS")
    epochs: int | None = _steps(None, "passes over the data (default: 1, or up to --max-steps)")
    max_steps: int | None = _steps(None, "stop after this many steps")
    learning_rate: float | None = _steps(
        None, "AdamW's peak rate (default: 1e-6; reward and odin 1e-5; sft 2e-5)"
    )
    schedule: Literal["cosine", "linear", "constant"] = _steps("cosine", "the rate after warm-up")
    warmup: float = _steps(0.1, "warm-up: a share of the run if below 1, else steps")
    weight_decay: float = _steps(0.0, "AdamW's decay, on matrices only")
    max_grad_norm: float | None = _steps(None, "clip gradients to this norm; 0: never (default: 1)")
    seed: int = _steps(0, "seed of the data order and of new weights")

    lora_rank: int | None = _lora(None, "train LoRA adapters of this rank")
    lora_alpha: float | None = _lora(None, "LoRA's α (default: twice the rank)")
    lora_targets: tuple[str, ...] = _lora(
        (), "a module to adapt; repeat for more (default: all linear layers)", metavar="NAME"
    )
    lora_merge: bool = _lora(False, "save a merged model instead of the adapter")

    precision: Literal["fp32", "bf16"] | None = _machine(
        None, "of weights and activations (default: bf16 on a GPU that has it, else fp32)"
    )
    zero: Literal[0, 1, 2, 3] | None = _machine(
        None, "ZeRO stage (default: 0 for one fp32 process with no offload, else 2)"
    )
    micro_batch_tokens: int | None = _machine(
        None, "tokens in a forward pass (default: the pack length on a GPU, 1024 on a CPU)"
    )
    gradient_checkpointing: bool = _machine(False, "recompute activations, to save memory")
    offload_optimizer: bool = _machine(False, "keep the optimizer's state in CPU memory")
    deepspeed_config: str | None = _machine(None, "your own DeepSpeed JSON", metavar="FILE")

    checkpoint_every: int = _watch(200, "steps between checkpoints; 0: only on SIGTERM")
    keep_checkpoints: int = _watch(2, "how many of the newest checkpoints stay")
    eval_every: int = _watch(50, "steps between held-out evaluations; 0: only at the end")
    eval_pairs: int = _watch(512, "held-out pairs to evaluate on; 0: none")
    reference_cache: str | None = _watch(
        None, "folder of reference log-probabilities (default: RUN/reference)", metavar="DIR"
    )
    tensorboard: bool = _watch(False, "also log to RUN/tensorboard")
    wandb: str | None = _watch(None, "also log to this Weights & Biases project", metavar="PROJECT")

    def __post_init__(self) -> None:
        require(self.model, "Name the starting model with --model.")
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not isinstance(value, bool):
                bound = "more than 0" if name in _POSITIVE else "0 or more"
                valid = math.isfinite(value) and (value > 0 if name in _POSITIVE else value >= 0)
                require(valid, f"{flag(name)} must be {bound}, not {value}.")
        for name in ("lora_alpha", "lora_targets", "lora_merge"):
            require(self.lora_rank or not getattr(self, name), f"{flag(name)} needs --lora-rank.")

    @property
    def alpha_of_lora(self) -> float | None:
        return self.lora_alpha or (self.lora_rank and 2 * self.lora_rank)


# Other numbers may be 0.
_POSITIVE = (
    *("beta", "batch_size", "epochs", "max_steps", "learning_rate"),
    *("lora_rank", "lora_alpha", "micro_batch_tokens", "keep_checkpoints"),
)


@dataclass(frozen=True)
class FitSettings(TrainingSettings):
    """Train a policy or a reward model; run it again to resume.

    prefdata-train fit shards --model MODEL --objective dpo --out run
    prefdata-train fit shards --model MODEL --objective reward --lora-rank 16 --out run
    """

    COMMON = (
        "model",
        "out",
        "objective",
        "beta",
        "batch_size",
        "epochs",
        "learning_rate",
        "lora_rank",
        "zero",
        "gradient_checkpointing",
    )

    shards: str = setting("", "the folder that `prepare` wrote", metavar="DIR", positional=True)
    out: str = setting("", "folder for metrics, checkpoints and the model", metavar="RUN")

    def __post_init__(self) -> None:
        require(self.shards, "Name the folder that `prefdata prepare` wrote.")
        super().__post_init__()
        require(self.out, "Name a folder for the run with --out.")
        require_local(self.out)


@dataclass(frozen=True)
class CompareSettings(TrialSettings):
    """Train a baseline and the advised treatments with several seeds, and say which wins.

    prefdata-train compare pairs.jsonl --model MODEL --objective reward --out trial
    prefdata-train compare pairs.jsonl --model MODEL --objective dpo --size 2000 --out trial
    """

    COMMON = (
        *("model", "objective", "out", "size", "seeds", "reward_model", "judge", "base_url"),
        *("learning_rate", "launcher", "dry_run"),
    )

    training: TrainingSettings = included()


@dataclass(frozen=True)
class ExportSettings:
    """Turn a checkpoint into a model that `from_pretrained` loads.

    prefdata-train export run/checkpoints/step-000200 --out model
    prefdata-train export run/checkpoints/step-000200 --shards moved --out model
    """

    checkpoint: str = setting("", "RUN/checkpoints/step-N", metavar="CHECKPOINT", positional=True)
    out: str = setting("", "a new folder (required)", metavar="DIR")
    model: str | None = setting(None, "the run's starting model, if it has moved", metavar="NAME")
    shards: str | None = setting(None, "the run's shards, if they have moved", metavar="DIR")
    trust_remote_code: bool = setting(False, "run Python code that comes with the model")

    def __post_init__(self) -> None:
        require(self.checkpoint and self.out, "Name a checkpoint, and a folder with --out.")


@dataclass(frozen=True)
class CheckSettings:
    """Compare scores and gradients with plain PyTorch in float64.

    prefdata-train check
    prefdata-train check --model MODEL --device cpu
    """

    device: Literal["cuda", "cpu"] = setting("cuda", "where to run")
    model: str | None = setting(
        None, "check this causal language model instead of random ones", metavar="NAME"
    )
    trust_remote_code: bool = setting(False, "run Python code that comes with the model")
