"""Each method as the flags that a user would type, and the size of its runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Group:
    """Methods that are compared with each other."""

    title: str
    pairs: int  # As labelled, before any are held out, added or dropped.
    rates: tuple[float, float]
    has_marker: bool = False  # Its labeller also likes a word that says nothing.


POLICIES = Group("Policies", 3000, (3e-4, 1e-4))
LIMITS = Group("Policies taught word limits", 6000, (5e-4, 2e-4))
REWARDS = Group("Reward models", 6000, (1e-3, 3e-4))
MARKED_POLICIES = Group("Policies, where the labeller likes a marker", 6000, (3e-4, 1e-4), True)
MARKED_REWARDS = Group("Reward models, where it likes a marker", 6000, (1e-3, 3e-4), True)


@dataclass(frozen=True)
class Method:
    group: Group
    prepare: str
    fit: str

    @property
    def batch_size(self) -> int:
        """Rc-BT makes three pairs of each."""
        return 48 if "--rcbt" in self.prepare else 16


_DROP, _CROSSED = "--poet --poet-eos drop", "--rcbt --rcbt-arms crossed"
_DPO, _SIMPO, _REWARD = "--objective dpo", "--objective simpo", "--objective reward"
_STOP, _NLL = " --stop-weight 1", " --nll-weight 1"
_BOTH = "--balance-on words,bold"
_BY_WEIGHT = f"{_BOTH} --balance-weighted"

METHODS = {
    "dpo": Method(POLICIES, "", _DPO),
    "dpo-stop": Method(POLICIES, "", _DPO + _STOP),
    "dpo-nll": Method(POLICIES, "", _DPO + _NLL),
    "rdpo": Method(POLICIES, "", "--objective rdpo"),
    "balanced": Method(POLICIES, "--balance", _DPO),
    "balanced-nll": Method(POLICIES, "--balance", _DPO + _NLL),
    "poet": Method(POLICIES, "--poet", _DPO),
    "poet-stop": Method(POLICIES, "--poet", _DPO + _STOP),
    "poet-nll": Method(POLICIES, "--poet", _DPO + _NLL),
    "poet-drop": Method(POLICIES, _DROP, _DPO),
    "poet-drop-stop": Method(POLICIES, _DROP, _DPO + _STOP),
    "simpo": Method(POLICIES, "", _SIMPO),
    "simpo-poet": Method(POLICIES, "--poet", _SIMPO),
    "simpo-poet-drop": Method(POLICIES, _DROP, _SIMPO),
    "simpo-poet-stop": Method(POLICIES, "--poet", _SIMPO + _STOP),
    "rc-dpo": Method(LIMITS, "--rcbt", _DPO),
    "rc-dpo-crossed": Method(LIMITS, _CROSSED, _DPO),
    "rc-dpo-poet-stop": Method(LIMITS, "--rcbt --poet", _DPO + _STOP),
    "rc-dpo-crossed-poet-stop": Method(LIMITS, f"{_CROSSED} --poet", _DPO + _STOP),
    "rc-dpo-crossed-poet-stop-beta": Method(
        LIMITS, f"{_CROSSED} --poet", f"{_DPO}{_STOP} --beta 0.3"
    ),
    "reward": Method(REWARDS, "", _REWARD),
    "reward-balanced": Method(REWARDS, "--balance", _REWARD),
    "reward-poet": Method(REWARDS, _DROP, _REWARD),
    "odin": Method(REWARDS, "", "--objective odin"),
    "rc-rm": Method(REWARDS, "--rcbt", _REWARD),
    "rc-rm-crossed": Method(REWARDS, _CROSSED, _REWARD),
    "rc-rm-balanced": Method(REWARDS, "--balance --rcbt", _REWARD),
    "rc-rm-crossed-balanced": Method(REWARDS, f"--balance {_CROSSED}", _REWARD),
    "rc-rm-poet": Method(REWARDS, f"--rcbt {_DROP}", _REWARD),
    "marker-dpo": Method(MARKED_POLICIES, "", _DPO),
    "marker-poet-stop": Method(MARKED_POLICIES, "--poet", _DPO + _STOP),
    "marker-both-poet-stop": Method(MARKED_POLICIES, f"{_BOTH} --poet", _DPO + _STOP),
    "marker-weighted-poet-stop": Method(MARKED_POLICIES, f"{_BY_WEIGHT} --poet", _DPO + _STOP),
    "marker-dpo-nll": Method(MARKED_POLICIES, "", _DPO + _NLL),
    "marker-balanced-nll": Method(MARKED_POLICIES, "--balance", _DPO + _NLL),
    "marker-both-nll": Method(MARKED_POLICIES, _BOTH, _DPO + _NLL),
    "marker-reward": Method(MARKED_REWARDS, "", _REWARD),
    "marker-reward-balanced": Method(MARKED_REWARDS, "--balance", _REWARD),
    "marker-reward-poet": Method(MARKED_REWARDS, _DROP, _REWARD),
    "marker-reward-both": Method(MARKED_REWARDS, _BOTH, _REWARD),
    "marker-reward-weighted": Method(MARKED_REWARDS, _BY_WEIGHT, _REWARD),
}
