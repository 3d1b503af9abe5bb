"""Which of two replies is better, asked in both orders."""

import functools

from prefdata.llm.client import Client
from prefdata.llm.prompting import verdict_in

POINTS = {"win": 1.0, "tie": 0.5, "loss": 0.0}


def compared(client: Client, conversation: str, ours: str, theirs: str) -> tuple[str, str]:
    """How `ours` does when it is shown first, and when second. Identical replies need no call."""

    def ask(first: str, second: str, our_letter: str) -> str:
        if first == second:
            return "tie"
        texts = {"CONVERSATION": conversation, "A": first, "B": second}
        read = functools.partial(verdict_in, choices=("a", "b", "tie"))
        verdict = client.ask("compare", texts, read, stand_in="Verdict: tie")
        return {our_letter: "win", "tie": "tie"}.get(verdict, "loss")

    return ask(ours, theirs, "a"), ask(theirs, ours, "b")
