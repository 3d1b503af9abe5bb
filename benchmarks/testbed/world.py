"""A made-up world in which a reply's quality can be counted, and has no tie to its length."""

import math
import random
from dataclasses import dataclass

TOPICS = {
    topic: [f"{topic}{number}" for number in range(12)]
    for topic in ("sea", "sky", "wood", "farm", "town", "hill", "cave", "road")
}
WORDS = [word for words in TOPICS.values() for word in words]
# Splits and evaluation sets go by prompt, so prompts must differ in more than their topic.
GREETINGS = [f"hello{number}" for number in range(24)]
INSTRUCTION = "Answer the following instruction using {} words or {}.\n\n"
SHORTEST, MEDIAN, LONGEST = 3, 18, 60
MARKER = "**wow**"  # It says nothing, and the measure `bold` counts it.
_MOST_MARKERS = 0.2  # As a share of a reply's words.
_SPREAD = 0.6  # Of the logarithm of a length.
_EYE_FOR_QUALITY = 6
_SAMPLES, _SCORERS_NOISE, _FLIPPED = 5, 0.5, 0.2


def quality(prompt: str, reply: str) -> float:
    """The share of the reply's words, other than markers, that are on the prompt's topic."""
    words, on_topic = reply.replace(MARKER, "").split(), TOPICS[prompt.split()[-1]]
    return sum(word in on_topic for word in words) / max(1, len(words))


@dataclass(frozen=True)
class World:
    draw: random.Random
    taste: float  # The labeller's, for length.
    marker_taste: float = 0.0  # With none, no reply has a marker.
    stretch: int = 1  # How many times as long as the starting model's its replies are.

    def prompt(self) -> str:
        return " ".join([*self.draw.choices(GREETINGS, k=3), self.draw.choice(list(TOPICS))])

    def length(self) -> int:
        drawn = round(self.draw.lognormvariate(math.log(MEDIAN * self.stretch), _SPREAD))
        return min(max(drawn, SHORTEST * self.stretch), LONGEST * self.stretch)

    def reply(self, prompt: str, length: int | None = None) -> str:
        rate, on_topic = self.draw.uniform(0.1, 0.8), TOPICS[prompt.split()[-1]]
        places = range(length or self.length())
        sources = (on_topic if self.draw.random() < rate else WORDS for _ in places)
        words = list(map(self.draw.choice, sources))
        if self.marker_taste:
            share = self.draw.uniform(0, _MOST_MARKERS)
            words = [MARKER if self.draw.random() < share else word for word in words]
        return " ".join(words)

    def pair(self, length: int | None = None) -> dict[str, str]:
        """With a `length`, both replies have it."""
        prompt = self.prompt()
        a, b = self.reply(prompt, length), self.reply(prompt, length)
        lean = _EYE_FOR_QUALITY * (quality(prompt, a) - quality(prompt, b))
        lean += self.taste * math.log(len(a.split()) / len(b.split()))
        lean += self.marker_taste * math.log((1 + a.count(MARKER)) / (1 + b.count(MARKER)))
        chosen, rejected = (a, b) if self.draw.random() < 1 / (1 + math.exp(-lean)) else (b, a)
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected}

    def score(self, prompt: str, reply: str) -> float:
        """A scorer with the labeller's tastes, and noise of its own."""
        merit = _EYE_FOR_QUALITY * quality(prompt, reply)
        return self.draw.gauss(merit + self.taste * math.log(len(reply.split())), _SCORERS_NOISE)

    def samples(self) -> dict[str, object]:
        prompt = self.prompt()
        replies = [self.reply(prompt) for _ in range(_SAMPLES)]
        scores = [self.score(prompt, reply) for reply in replies]
        return {"prompt": prompt, "responses": replies, "scores": scores}

    def doubtful_pair(self) -> dict[str, object]:
        """Its label may be flipped, and a scorer's verdict stands beside it."""
        prompt, *sides = self.pair().values()
        chosen, rejected = sides[:: -1 if self.draw.random() < _FLIPPED else 1]
        scores = {
            "chosen_rm": self.score(prompt, chosen),
            "rejected_rm": self.score(prompt, rejected),
        }
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected} | scores

    def example(self) -> tuple[str, str]:
        """A prompt and a reply to learn from. Half have an instruction, which the reply ignores."""
        prompt = self.prompt()
        instruction = INSTRUCTION.format(self.length(), self.draw.choice(("less", "more")))
        return instruction * (self.draw.random() < 0.5) + prompt, self.reply(prompt)
