"""What we advise against a bias in length or in style.

`inspect`, `export`, the README and the manual all take it from here, and the tests follow it on the
testbed. Change it only with evidence from `python -m benchmarks.testbed`.
"""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from prefdata.support.terminal import for_a_shell
from prefdata.tokens.template import NO_TEMPLATE

_EVEN = "--pairing even"
_FOR_TOKENS = ("--chat-template-kwargs", "--reasoning", "--template-date", "--max-length")
_SWITCHES_FOR_TOKENS = ("--truncate", "--no-fastokens", "--allow-control-tokens")


def _line(*parts: str) -> str:
    return " ".join(filter(None, parts))


class Remedy(NamedTuple):
    goal: str
    prepare: str  # Flags.
    fit: str
    prefix: str = ""  # Of its folders, so that a user can follow two remedies side by side.

    def commands(self, pairs: Sequence[str] = ("PAIRS",), model: str = "MODEL") -> list[str]:
        """`pairs` is the input, with any flags that it needs."""
        source, model, shards = for_a_shell(pairs), shlex.quote(model), f"{self.prefix}shards"
        return [
            _line("prefdata prepare", source, "--tokenizer", model, self.prepare, "--out", shards),
            f"prefdata-train fit {shards} --model {model} {self.fit} --out {self.prefix}run",
        ]

    def as_text(self, pairs: Sequence[str]) -> str:
        """The command for a file that any trainer reads. Flags for tokens have no part in it."""
        words, kept = iter(pairs), []
        for word in words:
            if word == "--chat-template" and next(words) == NO_TEMPLATE:
                kept.append("--verbatim")
            elif word in _FOR_TOKENS:
                next(words)
            elif word != "--chat-template" and word not in _SWITCHES_FOR_TOKENS:
                kept.append(word)
        out = "cleaner" if any(word.endswith("clean.jsonl") for word in kept) else "clean"
        return _line(
            "prefdata prepare", for_a_shell(kept), self.prepare, f"--text --out {out}.jsonl"
        )

    def after(self, flags: Sequence[str]) -> "Remedy":
        return self._replace(prepare=_line(for_a_shell(flags), self.prepare))

    def and_style(self, measures: Sequence[str]) -> "Remedy":
        """Against length alone, a model takes up the styles among these measures."""
        if self.prepare == _EVEN:
            on = f" --pairing-on {','.join(measures)}" if measures else ""
            return self._replace(prepare=_EVEN + on)
        others = (flag for flag in self.prepare.split() if flag != "--balance")
        return self._replace(prepare=" ".join(["--balance-on", ",".join(measures), *others]))

    def within(self, column: str | None) -> "Remedy":
        """Where the values of a column lean differently, each is balanced by itself."""
        if not (column and "--balance" in self.prepare):
            return self
        return self._replace(prepare=f"{self.prepare} --balance-within {shlex.quote(column)}")


POLICY = Remedy("a policy", "--poet", "--objective dpo")
REWARD_MODEL = Remedy("a reward model", "--balance", "--objective reward", "reward-")
POLICY_WITH_LIMITS = Remedy("a policy that also follows word limits", "--poet --rcbt", POLICY.fit)
POLICY_THAT_REASONS = Remedy("a policy that reasons", "--balance", POLICY.fit)
REWARD_MODEL_OF_ALL_PAIRS = REWARD_MODEL._replace(
    goal="a reward model, where balancing would drop most pairs", prepare="--poet"
)
REWARD_MODEL_WITH_LIMITS = REWARD_MODEL._replace(
    goal="a reward model that also follows word limits", prepare="--balance --rcbt"
)
FROM_SCORES = tuple(each._replace(prepare=_EVEN) for each in (POLICY, REWARD_MODEL))
# With flags that other trainers have equivalents of.
WITHOUT_A_STOP_TERM = Remedy(
    "a policy, in a trainer with no stop term",
    "--balance",
    "--objective dpo --stop-weight 0 --nll-weight 1",
)
REMEDIES = (
    *(POLICY, POLICY_WITH_LIMITS, POLICY_THAT_REASONS, WITHOUT_A_STOP_TERM),
    *(REWARD_MODEL, REWARD_MODEL_OF_ALL_PAIRS, REWARD_MODEL_WITH_LIMITS),
    *(
        each.and_style(["words", "bold"])._replace(goal=f"{each.goal}, where bold text wins too")
        for each in (POLICY, WITHOUT_A_STOP_TERM, REWARD_MODEL)
    ),
)

# `--nll-weight 1`, as each of them spells it.
CROSS_ENTROPY_IN = {"trl": 'loss_type=["sigmoid", "sft"]', "llamafactory": "pref_ftx: 1"}


def for_another_trainer(cross_entropy: str, *, has_rcbt: bool) -> str:
    """What to tell a user who takes POET's pairs to a trainer with this `cross_entropy` setting."""
    problem = (
        "with no stop term, DPO on POET's pairs gave our tiny models, at high learning rates, "
        "longer replies that often never ended. Of other trainers, "
        "only prefdata.exports.trl.DPOTrainer has that term"
    )
    if has_rcbt:  # The cross-entropy would there reach prompts and rejected replies.
        return f"{problem}. With Rc-BT's pairs we know no substitute: use it, or check replies"
    return (
        f"{problem}. Here, prefer prepare {WITHOUT_A_STOP_TERM.prepare} to --poet, and add the "
        f"chosen side's cross-entropy with {cross_entropy}"
    )
