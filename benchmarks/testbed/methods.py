"""Each method as the flags that a user would type, and the size of its runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Group:
    """Methods that are compared with each other."""

    title: str
    pairs: int  # As labelled, before any are held out, added or dropped.
    rates: tuple[float, ...]
    has_marker: bool = False  # Its labeller also likes a word that says nothing.
    stretch: int = 1  # How many times as long as the starting model's the labelled replies are.
    row: str = "pair"  # The world's method that makes one.

    @property
    def file(self) -> str:
        return f"{self.row}-{self.pairs}" + (f"-x{self.stretch}" if self.stretch > 1 else "")


POLICIES = Group("Policies", 3000, (3e-4, 1e-4))
LONG_POLICIES = Group("Policies, on replies twice as long as their own", 3000, (3e-4,), stretch=2)
LIMITS = Group("Policies taught word limits", 6000, (5e-4, 2e-4))
REWARDS = Group("Reward models", 6000, (1e-3, 3e-4))
MARKED_POLICIES = Group("Policies, where the labeller likes a marker", 6000, (3e-4, 1e-4), True)
MARKED_REWARDS = Group("Reward models, where it likes a marker", 6000, (1e-3, 3e-4), True)
SAMPLED_POLICIES = Group(
    "Policies, from five scored replies a prompt", 3000, (3e-4,), row="samples"
)
SAMPLED_REWARDS = Group("Reward models, from the same", 3000, (1e-3,), row="samples")
DOUBTFUL = Group(
    "Reward models, with a fifth of the labels flipped", 6000, (1e-3,), row="doubtful_pair"
)
OF_REWARDS = (REWARDS, MARKED_REWARDS, SAMPLED_REWARDS, DOUBTFUL)
AS_MANY = "AS_MANY"  # Stands for the number of pairs that the label check keeps.


@dataclass(frozen=True)
class Method:
    group: Group
    prepare: str
    fit: str

    @property
    def batch_size(self) -> int:
        """Rc-BT makes three or four pairs of each."""
        return 48 if "--rcbt" in self.prepare else 16


_DPO, _SIMPO, _REWARD = "--objective dpo", "--objective simpo", "--objective reward"
_OFF, _NLL, _SMALL_BETA = " --stop-weight 0", " --nll-weight 1", " --beta 0.01"
_LIKELIHOOD = " --stop-form likelihood"
_DROP, _PUBLISHED = "--poet --poet-eos drop", "--rcbt --rcbt-arms published"
_CROSSED_ALONE = "--rcbt --no-rcbt-both"
_BOTH = "--balance-on words,bold"
_BY_WEIGHT = f"{_BOTH} --balance-weighted"

METHODS = {
    "dpo": Method(POLICIES, "", _DPO),
    "dpo-stop": Method(POLICIES, "", _DPO + " --stop-weight 1"),
    "dpo-nll": Method(POLICIES, "", _DPO + _NLL),
    "rdpo": Method(POLICIES, "", "--objective rdpo"),
    "balanced": Method(POLICIES, "--balance", _DPO),
    "balanced-off": Method(POLICIES, "--balance", _DPO + _OFF),
    "balanced-nll": Method(POLICIES, "--balance", _DPO + _OFF + _NLL),
    "poet": Method(POLICIES, "--poet", _DPO),
    "poet-small-beta": Method(POLICIES, "--poet", _DPO + _SMALL_BETA),
    "poet-hold-alone": Method(POLICIES, "--poet", _DPO + " --nll-weight 0"),
    "poet-likelihood": Method(POLICIES, "--poet", _DPO + _LIKELIHOOD),
    "poet-likelihood-small-beta": Method(POLICIES, "--poet", _DPO + _LIKELIHOOD + _SMALL_BETA),
    "poet-published": Method(POLICIES, "--poet", _DPO + _OFF),
    "poet-nll": Method(POLICIES, "--poet", _DPO + _OFF + _NLL),
    "poet-drop": Method(POLICIES, _DROP, _DPO),
    "poet-drop-off": Method(POLICIES, _DROP, _DPO + _OFF),
    "simpo": Method(POLICIES, "", _SIMPO),
    "simpo-poet": Method(POLICIES, "--poet", _SIMPO),
    "simpo-poet-published": Method(POLICIES, "--poet", _SIMPO + _OFF),
    "simpo-poet-drop-off": Method(POLICIES, _DROP, _SIMPO + _OFF),
    "ipo-poet": Method(POLICIES, "--poet", "--objective ipo"),
    "dpo-norm-poet": Method(POLICIES, "--poet", "--objective dpo_norm"),
    "long-poet": Method(LONG_POLICIES, "--poet", _DPO),
    "long-poet-small-beta": Method(LONG_POLICIES, "--poet", _DPO + _SMALL_BETA),
    "long-poet-likelihood": Method(LONG_POLICIES, "--poet", _DPO + _LIKELIHOOD),
    "rc-dpo": Method(LIMITS, "--rcbt", _DPO),
    "rc-dpo-poet": Method(LIMITS, "--poet --rcbt", _DPO),
    "rc-dpo-published": Method(LIMITS, _PUBLISHED, _DPO + _OFF),
    "rc-dpo-crossed-off": Method(LIMITS, _CROSSED_ALONE, _DPO + _OFF),
    "rc-dpo-crossed-likelihood": Method(LIMITS, f"--poet {_CROSSED_ALONE}", _DPO + _LIKELIHOOD),
    "reward": Method(REWARDS, "", _REWARD),
    "reward-balanced": Method(REWARDS, "--balance", _REWARD),
    "reward-poet": Method(REWARDS, "--poet", _REWARD),
    "odin": Method(REWARDS, "", "--objective odin"),
    "rc-rm": Method(REWARDS, "--rcbt", _REWARD),
    "rc-rm-published": Method(REWARDS, _PUBLISHED, _REWARD),
    "rc-rm-poet": Method(REWARDS, "--poet --rcbt", _REWARD),
    "rc-rm-balanced": Method(REWARDS, "--balance --rcbt", _REWARD),
    "rc-rm-balanced-even": Method(REWARDS, "--balance --rcbt", _REWARD + " --rc-both-weight 1"),
    "rc-rm-balanced-crossed": Method(REWARDS, f"--balance {_CROSSED_ALONE}", _REWARD),
    "rc-rm-balanced-published": Method(REWARDS, f"--balance {_PUBLISHED}", _REWARD),
    "marker-dpo": Method(MARKED_POLICIES, "", _DPO),
    "marker-poet": Method(MARKED_POLICIES, "--poet", _DPO),
    "marker-both-poet": Method(MARKED_POLICIES, f"{_BOTH} --poet", _DPO),
    "marker-weighted-poet": Method(MARKED_POLICIES, f"{_BY_WEIGHT} --poet", _DPO),
    "marker-dpo-nll": Method(MARKED_POLICIES, "", _DPO + _NLL),
    "marker-balanced-nll": Method(MARKED_POLICIES, "--balance", _DPO + _OFF + _NLL),
    "marker-both-nll": Method(MARKED_POLICIES, _BOTH, _DPO + _OFF + _NLL),
    "marker-reward": Method(MARKED_REWARDS, "", _REWARD),
    "marker-reward-balanced": Method(MARKED_REWARDS, "--balance", _REWARD),
    "marker-reward-poet": Method(MARKED_REWARDS, _DROP, _REWARD),
    "marker-reward-both": Method(MARKED_REWARDS, _BOTH, _REWARD),
    "marker-reward-weighted": Method(MARKED_REWARDS, _BY_WEIGHT, _REWARD),
    "sampled-dpo": Method(SAMPLED_POLICIES, "", _DPO),
    "sampled-poet": Method(SAMPLED_POLICIES, "--poet", _DPO),
    "sampled-balanced": Method(SAMPLED_POLICIES, "--balance", _DPO),
    "sampled-even": Method(SAMPLED_POLICIES, "--pairing even", _DPO),
    "sampled-even-off": Method(SAMPLED_POLICIES, "--pairing even", _DPO + _OFF),
    "sampled-reward": Method(SAMPLED_REWARDS, "", _REWARD),
    "sampled-reward-poet": Method(SAMPLED_REWARDS, "--poet", _REWARD),
    "sampled-reward-balanced": Method(SAMPLED_REWARDS, "--balance", _REWARD),
    "sampled-reward-even": Method(SAMPLED_REWARDS, "--pairing even", _REWARD),
    "doubtful": Method(DOUBTFUL, "", _REWARD),
    "doubtful-subset": Method(DOUBTFUL, f"--size {AS_MANY}", _REWARD),
    "doubtful-checked": Method(DOUBTFUL, "--check-labels rm", _REWARD),
    "doubtful-balanced": Method(DOUBTFUL, "--balance", _REWARD),
    "doubtful-checked-balanced": Method(DOUBTFUL, "--check-labels rm --balance", _REWARD),
}
